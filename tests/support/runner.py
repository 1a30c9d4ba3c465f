"""Drives FlashAttentionBackend as FastDeploy's model runner does, from buffers that outlive the steps."""

import enum
import inspect
import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import reference
from assertions import assert_same_bits
from devices import BF16, FP16, FP32
from harness import Dense, Harness
from quantisation import FP8, Output
from steps import Step, blank_cache

import fd_attention as fda

_META_TENSORS = ("seq_lens_encoder", "seq_lens_decoder", "seq_lens_this_time", "cu_seqlens_q", "block_tables")
_MASKS = ("attn_mask", "attn_mask_offsets")
# FastDeploy's names as the test kit's. It has one name for both kinds of int8.
FORMATS = {
    "none": "plain",
    "cache_int8": "int8",
    "cache_int8_by_channel": "int8_by_channel",
    "cache_fp8": "fp8",
    "block_wise_fp8": "fp8_by_token",
    "cache_int4_zp": "int4",
}
_SCALES = {"write": "scale", "scale": "out_scale", "zero": "zp"}  # a Cache's fields as a layer's attributes
_ROLES = ("key", "value", "key_scale", "value_scale")
# An op's arguments as a layer's attributes, where the names differ.
_ATTRIBUTES = {
    "cache_quant_type": "cache_quant_type_str", "out_linear_in_scale": "out_scale",
    "k_quant_scale": "cache_k_scale", "cache_k_quant_scales": "cache_k_scale",
    "v_quant_scale": "cache_v_scale", "cache_v_quant_scales": "cache_v_scale",
    "k_dequant_scale": "cache_k_out_scale", "cache_k_dequant_scales": "cache_k_out_scale",
    "v_dequant_scale": "cache_v_out_scale", "cache_v_dequant_scales": "cache_v_out_scale",
    "mask_offset": "attn_mask_offsets", "qkv": "qkv0", "key_cache": "key0", "value_cache": "value0",
}  # fmt: skip

ForwardMode = enum.IntEnum("ForwardMode", "EXTEND DECODE MIXED NATIVE")  # as FastDeploy's


class ForwardMeta(SimpleNamespace):
    def __getattr__(self, name):
        setattr(self, name, None)  # as FastDeploy's does
        return None


def make_config(head_dim=128, page_size=64, causal=True, dtype="bfloat16", model_type="main"):
    return SimpleNamespace(
        model_config=SimpleNamespace(
            max_model_len=8192,
            head_dim=head_dim,
            num_hidden_layers=3,
            start_layer_index=0,
            causal=causal,
            dtype=dtype,
        ),
        cache_config=SimpleNamespace(block_size=page_size),
        speculative_config=SimpleNamespace(method=None, num_speculative_tokens=1, model_type=model_type),
        parallel_config=SimpleNamespace(
            pd_disaggregation_mode="None",
            local_data_parallel_id=0,
            tensor_parallel_size=1,
            tensor_parallel_rank=0,
        ),
        enable_rope_3d_runtime=False,
    )


def rope_table(positions, pairs, repeat=1, slots=None):
    """Unrelated angles, so that a wrong position or column shows in every channel; and a YaRN magnitude.

    With `slots` it is a rope_3d table, with other angles for each.
    """
    if slots is not None:
        table = rope_table(slots * positions, pairs, repeat)
        return np.moveaxis(table.reshape(2, 1, slots, positions, 1, pairs * repeat), 2, 0).copy()
    angles = np.random.default_rng(2).uniform(0, 2 * np.pi, (1, positions, 1, pairs)).astype(np.float32)
    return np.tile(np.stack([np.cos(angles), np.sin(angles)]) * np.float32(1.0625), repeat)


def random_norm(dim, eps=1e-6):
    q_weight, k_weight = np.random.default_rng(3).uniform(0.5, 1.5, (2, dim)).astype(np.float32)
    return {"q_norm_weight": q_weight, "k_norm_weight": k_weight, "rms_norm_eps": eps}


def random_bias(heads, dim, dtype=BF16):
    return np.random.default_rng(4).normal(0, 0.5, (heads[0] + 2 * heads[1]) * dim).astype(dtype)


def random_cache(format, kv_heads, dim, dtype=BF16):
    """The attributes of a layer whose cache has one of FORMATS."""
    layer = {"cache_quant_type_str": format.removesuffix("_by_channel")}
    if format not in ("none", "block_wise_fp8"):
        for seed, side in enumerate("kv"):
            cache = blank_cache(FORMATS[format], (1, kv_heads, 1, dim), dtype, stock=True, seed=seed)
            scales = {f"cache_{side}_{name}": getattr(cache, field) for field, name in _SCALES.items()}
            layer |= {name: scale for name, scale in scales.items() if scale is not None}
    return layer


def random_int32_input(heads, dim):
    scale = 2 ** np.random.default_rng(5).uniform(-16, -12, (heads[0] + 2 * heads[1]) * dim)
    return {"qkv_scale": scale.astype(FP32)}


def random_output(kind, heads, dim, dtype=BF16):
    """The attributes of a layer whose output is "int8" or "fp8". The largest results are clamped."""
    rng, bound = np.random.default_rng(6), {"int8": 127.0, "fp8": 448.0}[kind]
    return {
        "out_scale": 0.75,
        "quant_max_bound": bound,
        "quant_min_bound": -bound,
        "linear_shift": rng.normal(0, 0.2, heads[0] * dim).astype(dtype),
        "linear_smooth": rng.uniform(0.5, 2, heads[0] * dim).astype(dtype),
    }


def meta_arrays(step):
    arrays = (step.prompt, step.cached, step.new, step.cu_seqlens_q, step.block_tables)
    return dict(zip(_META_TENSORS, arrays, strict=True))


class Resident(Harness):
    """A step that stays on one device, as a model runner's buffers do. `tensors` has them by name."""

    arrays = None  # a dict that a test may edit

    def settle(self, device, step, arrays):
        self.device, self.step, self.arrays = device, step, arrays
        self.tensors = vars(self.upload(device))

    @property
    def t(self):
        return SimpleNamespace(**self.tensors)

    def assert_untouched(self):
        __tracebackhide__ = True
        super().assert_untouched(self.device, self.t)


class Runner(Resident):
    """A model of a few layers, each given as a dict of its attributes.

    `rope` is a table or None. By default it turns whole heads and ends at the step's last position. One of
    six axes turns rope_3d on. `tree` is [slots, drafts, drafts], and `offsets` has a pair for each token.
    Which slots are prompts comes from step.prompt. `model` has more fields of the model's config, and a test
    that sets its windows says in `windows`, `sink_keys` and `full_heads` what they should be.
    """

    def __init__(
        self, device, step, layers=({},), heads=(8, 2), dim=128, dtype=BF16, causal=True, rope=..., *,
        tree=None, offsets=None, invariant=False, route=None, model_type="main", model=None,
    ):  # fmt: skip
        step = Step.of(step)
        self.device, self.heads, self.dim, self.dtype, self.causal = device, heads, dim, dtype, causal
        self.rope = rope_table(step.kv_lens.max(initial=1), dim // 2) if rope is ... else rope
        self.rotary_embs = self._tensor(self.rope)
        self.config = make_config(dim, step.page_size, causal, dtype.name, model_type)
        vars(self.config.model_config).update(model or {})
        self.v_dim = (model or {}).get("v_head_dim", dim)
        self.windows, self.sink_keys, self.full_heads = {}, 0, 0
        self.norm_first, self._may_expire = False, not model
        self.config.enable_rope_3d_runtime = np.ndim(self.rope) == 6
        with mock.patch.dict(os.environ, {"FD_DETERMINISTIC_MODE": "1"} if invariant else {}):
            self.backend = fda.FlashAttentionBackend(
                self.config,
                kv_num_heads=heads[1],
                num_heads=heads[0],
                head_dim=dim,
                encoder_block_shape_q=64,
                decoder_block_shape_q=16,
                route=route,
            )
        defaults = {"use_neox_rotary_style": False, "qkv_bias": None, "sliding_window": 0, "out_scale": -1}
        self.options = [defaults | layer for layer in layers]
        self.layers = [
            SimpleNamespace(layer_id=i, **{name: self._tensor(value) for name, value in options.items()})
            for i, options in enumerate(self.options)
        ]
        masks = zip(_MASKS, (tree, offsets if offsets is None else offsets.reshape(-1)), strict=True)
        self.masks = {name: mask for name, mask in masks if mask is not None}
        self.settle(device, step, self.make_arrays(step))
        self.meta = self.new_meta()

    def _tensor(self, value):
        return self.device.tensor(value) if isinstance(value, np.ndarray) else value

    def _window(self, i):
        return self.windows.get(i, max(self.options[i]["sliding_window"] or 0, 0))

    def _blank_cache(self, i, side, step):
        """Layer i's keys (side 0) or values, with the layer's scales."""
        options = self.options[i]
        format = FORMATS[options.get("cache_quant_type_str", "none")]
        if format == "int8" and options["cache_k_scale"].size != self.heads[1]:
            format = "int8_by_channel"
        shape = (step.num_pages, self.heads[1], step.page_size, self.v_dim if side else self.dim)
        cache = blank_cache(format, shape, self.dtype, stock=True)
        if format not in ("plain", "fp8_by_token"):
            for field, name in _SCALES.items():
                setattr(cache, field, options.get(f"cache_{'kv'[side]}_{name}"))
        return cache

    def make_arrays(self, step):
        rng, arrays = np.random.default_rng(step.seed), meta_arrays(step) | self.masks
        width = sum(self.heads) * self.dim + self.heads[1] * self.v_dim
        for i, options in enumerate(self.options):
            if (scale := options.get("qkv_scale")) is None:
                arrays[f"qkv{i}"] = step.random_rows(rng, (width,), self.dtype)
            else:
                numbers = step.random_rows(rng, (width,), FP32, 1e4) / scale
                arrays[f"qkv{i}"] = np.rint(numbers).astype(np.int32)
            # FastDeploy's masks need finite hidden keys.
            window = self._window(i) if self._may_expire and not self.masks else None
            for side, role in enumerate(_ROLES[:2]):
                cache = step.fill_history(rng, self._blank_cache(i, side, step), self.dtype, window)
                arrays[f"{role}{i}"] = cache.data
                if cache.is_by_token:
                    arrays[f"{role}_scale{i}"] = cache.scale
        return arrays

    def caches(self):
        """Layer i's are at 2i or, with scale caches, at 4i. Layers of both kinds cannot share a list."""
        names = [f"{role}{i}" for i in range(len(self.layers)) for role in _ROLES]
        return [self.tensors[name] for name in names if name in self.tensors]

    def new_meta(self, **fields):
        tensors = {name: self.tensors[name] for name in (*_META_TENSORS, *self.masks)}
        common = {"caches": self.caches(), "rotary_embs": self.rotary_embs, "forward_mode": ForwardMode.MIXED}
        return ForwardMeta(**tensors | common | fields)

    def load(self, step, **overrides):
        """Puts another step of the same shapes into the same buffers."""
        self.step, self.arrays = step, self.make_arrays(step) | overrides
        step.prompt = self.arrays["seq_lens_encoder"]
        self.load_into(self.device, self.t)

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
        return [self.verify_layer(i, out) for i, out in enumerate(outs)]

    def verify_layer(self, i, out):
        __tracebackhide__ = True
        assert_same_bits(self.device.numpy(self.tensors[f"qkv{i}"]), self.arrays[f"qkv{i}"], "qkv")
        return self.dense(i).verify(self.device, self.t, out).out

    def _turns(self, rows, positions):
        """These rows' entries of the RoPE table."""
        if self.rope is None or self.meta.rope_already_applied:
            return None
        step = self.step
        if (trees := self.arrays.get("attn_mask")) is not None:
            stand = np.zeros(step.tokens, int)
            for seq in step.live():
                (cached, new), tree = step.lengths[seq], None if step.prompt[seq] > 0 else trees[seq]
                stand[step.rows(seq)] = reference.key_positions(cached, new, tree)[cached:]
            positions = stand[rows]
        if self.rope.ndim == 6:
            slots = np.searchsorted(step.cu_seqlens_q, rows, "right") - 1
            return self.rope[slots, :, 0, positions, 0].swapaxes(0, 1)
        return self.rope[:, 0, :, 0][:, positions]

    def _exact_qkv(self, i):
        """After the prologue, with 0 in the rows that no live sequence owns."""
        options, (q_heads, kv_heads), tokens = self.options[i], self.heads, self.step.tokens
        rows, positions, *_ = self.step.new_tokens()
        qkv = np.zeros(self.arrays[f"qkv{i}"].shape)
        qkv[rows] = self.arrays[f"qkv{i}"][rows]
        if options.get("qkv_scale") is not None:
            qkv[rows] *= options["qkv_scale"]
        if options["qkv_bias"] is not None:
            qkv[rows] += options["qkv_bias"].astype(np.float64)
        q, k, v = np.split(qkv, [q_heads * self.dim, (q_heads + kv_heads) * self.dim], axis=1)
        q, k = q.reshape(tokens, q_heads, self.dim), k.reshape(tokens, kv_heads, self.dim)
        turns, neox = self._turns(rows, positions), options["use_neox_rotary_style"]
        has_norm = self.norm_first or not options.get("qk_norm_before_rope")  # else the model has applied it
        for x, name in ((q, "q_norm_weight"), (k, "k_norm_weight")):
            weight, eps = options.get(name) if has_norm else None, options.get("rms_norm_eps", 1e-6)
            x[rows] = reference.prologue(x[rows], turns, neox, weight, eps, self.norm_first)
        return q, k, v.reshape(tokens, kv_heads, self.v_dim)

    def _output(self, i):
        options = self.options[i]
        if options["out_scale"] <= 0:
            return None
        numbers = [options[name] for name in ("out_scale", "quant_min_bound", "quant_max_bound")]
        if numbers[2] == 448:
            return Output(FP8, *numbers)
        shift, smooth = options.get("linear_shift"), options.get("linear_smooth")
        return Output(
            np.dtype("int8"), *numbers, 0 if shift is None else shift, 1 if smooth is None else smooth
        )

    def dense(self, i):
        given, caches = self.options[i].get, {}
        for side, role in enumerate(_ROLES[:2]):
            names = f"{role}{i}", f"{role}_scale{i}"
            caches[names] = self._blank_cache(i, side, self.step).holding(*map(self.arrays.get, names))
        options = {
            "causal": self.causal, "window": self._window(i), "sink_keys": self.sink_keys,
            "tree": self.arrays.get("attn_mask"), "offsets": self.arrays.get("attn_mask_offsets"),
            "sinks": given("sinks"), "alibi_slopes": given("alibi_slopes"),
            "soft_cap": given("logits_soft_cap"),
        }  # fmt: skip
        more = {"computed": "qkv", "full_heads": self.full_heads, "output": self._output(i)}
        return Dense(self.step, self.dtype, *self._exact_qkv(i), caches, options, **more)


def bind(op, runner, prefill=1, decode=1, **given):
    """A call of the op on the runner's one layer, whose tile buffers have one entry of garbage."""
    device, t = runner.device, runner.tensors
    known = t | vars(runner.layers[0])
    known |= {
        "rotary_embs": runner.rotary_embs,
        "rope_3d": np.ndim(runner.rope) == 6,
        "causal": runner.causal,
    }
    known["compute_type"] = {BF16: "bf16", FP16: "fp16", FP32: "fp32"}[runner.dtype]
    known["set_max_lengths"] = device.tensor(
        np.array([0, prefill, 0, 0, decode, 0, 0, 0], np.int32), host=True
    )
    if "key_scale0" in t:
        known |= {"cache_k_scale": t["key_scale0"], "cache_v_scale": t["value_scale0"]}
    known |= {name: device.tensor(x) if isinstance(x, np.ndarray) else x for name, x in given.items()}
    garbage = device.tensor(np.array([-12345], np.int32))
    arguments = [
        known.get(name, known.get(_ATTRIBUTES.get(name), garbage if p.default is p.empty else p.default))
        for name, p in inspect.signature(op).parameters.items()
    ]
    return lambda: op(*arguments)
