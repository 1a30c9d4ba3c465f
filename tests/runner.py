"""Drives FlashAttentionBackend as FastDeploy's model runner does, from buffers that outlive the steps."""

from types import SimpleNamespace

import numpy as np
import reference
from cases import FLOAT32_ARITHMETIC, Step, assert_cache, assert_output, assert_same_bits, rounding
from devices import BF16

import fd_attention as fda

_META_TENSORS = ("seq_lens_encoder", "seq_lens_decoder", "seq_lens_this_time", "cu_seqlens_q", "block_tables")


class ForwardMeta(SimpleNamespace):
    def __getattr__(self, name):
        return None  # as FastDeploy's does


def make_config(head_dim=128, page_size=64, causal=True):
    return SimpleNamespace(
        model_config=SimpleNamespace(
            max_model_len=8192, head_dim=head_dim, num_hidden_layers=3, start_layer_index=0, causal=causal
        ),
        cache_config=SimpleNamespace(block_size=page_size),
        speculative_config=SimpleNamespace(method=None, num_speculative_tokens=1, model_type="main"),
        parallel_config=SimpleNamespace(
            pd_disaggregation_mode="None",
            local_data_parallel_id=0,
            tensor_parallel_size=1,
            tensor_parallel_rank=0,
        ),
        enable_rope_3d_runtime=False,
    )


def rope_table(positions, pairs, repeat=1):
    """Unrelated angles, so that a wrong position or column shows in every channel; and a YaRN magnitude."""
    angles = np.random.default_rng(2).uniform(0, 2 * np.pi, (1, positions, 1, pairs)).astype(np.float32)
    return np.tile(np.stack([np.cos(angles), np.sin(angles)]) * np.float32(1.0625), repeat)


def random_norm(dim, eps=1e-6):
    q_weight, k_weight = np.random.default_rng(3).uniform(0.5, 1.5, (2, dim)).astype(np.float32)
    return {"q_norm_weight": q_weight, "k_norm_weight": k_weight, "rms_norm_eps": eps}


def random_bias(heads, dim, dtype=BF16):
    return np.random.default_rng(4).normal(0, 0.5, (heads[0] + 2 * heads[1]) * dim).astype(dtype)


class Runner:
    """A model of a few layers, each given as a dict of its attributes.

    `rope` is a table or None. By default it turns whole heads and ends at the step's last position.
    """

    def __init__(self, device, step, layers=({},), heads=(8, 2), dim=128, dtype=BF16, causal=True, rope=...):
        step = step if isinstance(step, Step) else Step(step)
        self.device, self.heads, self.dim, self.dtype, self.causal = device, heads, dim, dtype, causal
        self.rope = rope_table(step.kv_lens.max(initial=1), dim // 2) if rope is ... else rope
        self.rotary_embs = self._tensor(self.rope)
        self.backend = fda.FlashAttentionBackend(
            make_config(dim, step.page_size, causal),
            kv_num_heads=heads[1],
            num_heads=heads[0],
            head_dim=dim,
            encoder_block_shape_q=64,
            decoder_block_shape_q=16,
        )
        defaults = {"use_neox_rotary_style": False, "qkv_bias": None, "sliding_window": 0, "out_scale": -1}
        self.options = [defaults | layer for layer in layers]
        self.layers = [
            SimpleNamespace(layer_id=i, **{name: self._tensor(value) for name, value in options.items()})
            for i, options in enumerate(self.options)
        ]
        self.step, self.arrays = step, self.make_arrays(step)
        self.tensors = {name: device.tensor(array) for name, array in self.arrays.items()}
        self.meta = self.new_meta()

    def _tensor(self, value):
        return self.device.tensor(value) if isinstance(value, np.ndarray) else value

    def make_arrays(self, step):
        rng = np.random.default_rng(step.seed)
        prompt = np.where((step.cached == 0) | (step.new > 4), step.new, 0).astype(np.int32)
        metadata = (prompt, step.cached, step.new, step.cu_seqlens_q, step.block_tables)
        arrays = dict(zip(_META_TENSORS, metadata, strict=True))
        width = (self.heads[0] + 2 * self.heads[1]) * self.dim
        for i, options in enumerate(self.options):
            arrays[f"qkv{i}"] = step.random_rows(rng, (width,), self.dtype)
            for name in (f"key{i}", f"value{i}"):
                window = options["sliding_window"]
                arrays[name] = step.random_history(rng, self.heads[1], self.dim, self.dtype, window)
        return arrays

    def new_meta(self, **fields):
        tensors = {name: self.tensors[name] for name in _META_TENSORS}
        caches = [self.tensors[f"{role}{i}"] for i in range(len(self.layers)) for role in ("key", "value")]
        return ForwardMeta(**tensors, caches=caches, rotary_embs=self.rotary_embs, forward_mode=3, **fields)

    def load(self, step, **overrides):
        """Puts another step of the same shapes into the same buffers."""
        self.step, self.arrays = step, self.make_arrays(step) | overrides
        for name, array in self.arrays.items():
            self.device.assign(self.tensors[name], array)

    def forward(self):
        return [
            self.backend.forward(None, None, None, self.tensors[f"qkv{i}"], None, None, layer, self.meta)
            for i, layer in enumerate(self.layers)
        ]

    def run(self):
        self.backend.init_attention_metadata(self.meta)
        return self.forward()

    def check(self):
        """Runs the step and verifies it. No sequence may have been refused."""
        __tracebackhide__ = True
        outs = self.verify(self.run())
        self.backend.init_attention_metadata(self.new_meta())
        return outs

    def verify(self, outs):
        __tracebackhide__ = True
        return [self._verify_layer(i, self.device.numpy(out)) for i, out in enumerate(outs)]

    def assert_untouched(self):
        for name, array in self.arrays.items():
            assert_same_bits(self.device.numpy(self.tensors[name]), array, name)

    def _prologue(self, i, rows, positions):
        """The exact q, k and v of these rows."""
        options, (q_heads, kv_heads) = self.options[i], self.heads
        qkv = self.arrays[f"qkv{i}"][rows].astype(np.float64)
        if options["qkv_bias"] is not None:
            qkv += options["qkv_bias"].astype(np.float64)
        qkv = qkv.reshape(len(rows), q_heads + 2 * kv_heads, self.dim)
        q, k, v = np.split(qkv, [q_heads, q_heads + kv_heads], axis=1)

        def finish(x, weight):
            if self.rope is not None and not self.meta.rope_already_applied:
                x = reference.rope(x, positions, self.rope, options["use_neox_rotary_style"])
            if weight is not None and not options.get("qk_norm_before_rope"):
                x = reference.rms_norm(x, weight, options.get("rms_norm_eps", 1e-6))
            return x

        return finish(q, options.get("q_norm_weight")), finish(k, options.get("k_norm_weight")), v

    def _verify_layer(self, i, out):
        __tracebackhide__ = True
        step, options = self.step, self.options[i]
        assert (out.shape, out.dtype) == ((step.tokens, self.heads[0] * self.dim), self.dtype)
        assert_same_bits(self.device.numpy(self.tensors[f"qkv{i}"]), self.arrays[f"qkv{i}"], "qkv")
        rows, positions, pages, offsets = step.new_tokens()
        exact_q, *exact_kv = self._prologue(i, rows, positions)

        caches = []
        for name, exact in zip((f"key{i}", f"value{i}"), exact_kv, strict=True):
            got, want = self.device.numpy(self.tensors[name]), self.arrays[name].copy()
            want[pages, :, offsets] = exact.astype(self.dtype)
            # Computed in float32 and rounded once, so a near tie may fall either way.
            bound = rounding(self.dtype) * abs(exact) + FLOAT32_ARITHMETIC / 8 * abs(exact).max(initial=0)
            near = np.zeros(got.shape, bool)
            near[pages, :, offsets] = abs(got[pages, :, offsets].astype(np.float64) - exact) <= bound
            assert_cache(name, got, want, step, excused=near)
            caches.append(got)

        q = np.zeros((step.tokens, self.heads[0], self.dim), self.dtype)
        q[rows] = exact_q.astype(self.dtype)
        window, sinks = options["sliding_window"], options.get("sinks")
        want = reference.attention(q, *caches, step, causal=self.causal, window=window, sinks=sinks)
        assert_output(out.reshape(q.shape), want, step, roundings=2)  # the second for such ties in q
        return out
