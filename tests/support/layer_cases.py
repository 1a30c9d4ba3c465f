"""A step with a prologue and its reference, for write_and_attend() and for PagedAttention."""

from types import SimpleNamespace

import numpy as np
import reference
from cases import FLOAT32_ARITHMETIC, Case, assert_lse, assert_output, assert_written, key_rounding, rounding

import fd_attention as fda
from fd_attention.layers.paged import PagedAttentionImpl

POSITIONS = 400  # in the RoPE table
EPS = {"q_norm": 0.05, "k_norm": 0.2}  # large, so that swapping or dropping them shows


def make_layer(device, *args, **options):
    """The Paddle layer, or for torch's tensors the class that holds all its logic."""
    if device.framework.__name__ == "paddle":
        return fda.PagedAttention(*args, **options)
    return PagedAttentionImpl(*args, **options).forward


class LayerCase(Case):
    """Positions are unrelated to the tokens' places. `rope` is (rotary_dim, neox). `axes` are Rope's."""

    def __init__(self, step, rope=None, norm=False, weight_dtype=np.float32, axes=None, **options):
        super().__init__(step, **options)
        step, rng, (_, _, dim) = self.step, np.random.default_rng(7), self.q.shape
        rows, _, pages, offsets = step.new_tokens()
        self.slot_mapping = np.full(step.tokens, -1, np.int64)
        self.slot_mapping[rows] = pages * step.page_size + offsets
        self.position = np.random.default_rng(step.seed).integers(POSITIONS, size=step.tokens)
        self.position[:1], self.axes, self.eps, self.norm_after_rope = POSITIONS - 1, axes, EPS, False
        if axes:
            self.position = rng.integers(POSITIONS, size=(max(axes) + 1, step.tokens))
        self.weights, self.neox = {}, bool(rope and rope[1])
        if rope:
            angles = np.outer(np.arange(POSITIONS), 1e4 ** -np.linspace(0, 1, rope[0] // 2))
            self.weights["table"] = np.hstack([np.cos(angles), np.sin(angles)]).astype(weight_dtype)
        if norm:
            self.weights |= {name: rng.uniform(0.3, 1.7, dim).astype(weight_dtype) for name in EPS}

    def arrays(self):
        return (
            super().arrays() | self.weights | {"slot_mapping": self.slot_mapping, "position": self.position}
        )

    def layer(self, device, t, **changes):
        given = self._arguments(t, {})
        options = {
            "alibi_slopes": given.get("alibi_slopes"),
            "sliding_window": given.get("window"),
            "kv_cache_dtype": {"plain": "bf16"}.get(self.format, self.format.partition("_")[0]),
            "logits_soft_cap": given.get("soft_cap"),
            "sinks": given.get("sinks"),
            "v_head_dim": self.dims[1],
        }
        options |= {
            name: given[name]
            for name in ("invariant", "causal", "sink_tokens", "chunk", "block_sparse")
            if name in given
        }
        if "table" in self.weights:
            options["rotary_emb"] = SimpleNamespace(cos_sin_cache=t.table, is_neox_style=self.neox)
        for name in EPS.keys() & self.weights.keys():
            options[name] = SimpleNamespace(weight=getattr(t, name), eps=self.eps[name])
        _, heads, dim = self.q.shape
        return make_layer(
            device, heads, dim, given.get("scale", dim**-0.5), self.k.shape[1], **options | changes
        )

    def kv_cache(self, t):
        given, names = self.public_arguments(t, {}), ("k_scale", "v_scale", "k_zero", "v_zero")
        return t.key_cache, t.value_cache, *map(given.get, names[: 4 if self.format == "int4" else 2])

    @staticmethod
    def metadata(t, **changes):
        fields = {name: getattr(t, name) for name in ("cu_seqlens_q", "block_tables", "slot_mapping")}
        return SimpleNamespace(**fields | {"context_lens": t.kv_lens} | changes)

    def call(self, attention, t, **changes):
        arguments = {
            "layer": None, "query": t.q, "key": t.k, "value": t.v, "kv_cache": self.kv_cache(t),
            "attn_metadata": self.metadata(t), "position": t.position,
        }  # fmt: skip
        return attention(**arguments | {"key_ranges": getattr(t, "key_ranges", None)} | changes)

    def batch(self, t):
        return fda.Batch(
            t.cu_seqlens_q, t.kv_lens, t.block_tables, positions=t.position, tree=getattr(t, "sees", None)
        )

    def fused(self, t, batch=None, **changes):
        """write_and_attend(), which has one eps."""
        self.eps = dict.fromkeys(EPS, EPS["q_norm"])
        options = {name: getattr(t, name, None) for name in EPS} | {"norm_eps": EPS["q_norm"]}
        if "table" in self.weights:
            options["rope"] = fda.Rope(t.table, neox=self.neox, axes=self.axes)
        options |= self.public_arguments(t, {"norm_after_rope": self.norm_after_rope} | changes)
        return fda.write_and_attend(
            t.q, t.k, t.v, t.key_cache, t.value_cache, batch or self.batch(t), **options
        )

    def finished(self, side):
        """q or k in float64, after the norm and RoPE."""
        x, name = getattr(self, side).astype(np.float64), f"{side}_norm"

        def normed(x):
            has_norm = name in self.weights
            return (
                reference.rms_norm(x, self.weights[name].astype(np.float64), self.eps[name])
                if has_norm
                else x
            )

        x = x if self.norm_after_rope else normed(x)
        if "table" in self.weights:
            halves, at = (
                np.stack(np.split(self.weights["table"], 2, -1)),
                self.position.clip(0, POSITIONS - 1),
            )
            columns = np.arange(halves.shape[2])
            rows = halves[:, at[self.axes].T, columns] if at.ndim == 2 else halves[:, at]
            x = reference.rope(x, np.arange(len(x)), rows[:, None, :, None], self.neox)
        return normed(x) if self.norm_after_rope else x

    def stored(self, device, t):
        scales = [device.numpy(x) if self.format == "fp8_by_token" else None for x in self.kv_cache(t)[2:4]]
        caches = map(device.numpy, (t.key_cache, t.value_cache))
        return [before.holding(*now) for before, *now in zip(self.caches, caches, scales, strict=True)]

    def verify_write(self, device, t):
        __tracebackhide__ = True
        caches, rows = self.stored(device, t), self.step.new_tokens()[0]
        k = self.finished("k")[rows]
        slack = bool(self.weights) * FLOAT32_ARITHMETIC / 8 * abs(k).max(initial=0)
        assert_written("k_cache", caches[0], self.caches[0], self.step, k, self.q.dtype, slack)
        assert_written("v_cache", caches[1], self.caches[1], self.step, self.v[rows], self.q.dtype)
        return caches

    def verify_output(self, device, caches, out, lse=None):
        __tracebackhide__ = True
        out, (tokens, heads, _), dim = device.numpy(out), self.q.shape, self.dims[1]
        assert (out.shape, out.dtype) == (
            (tokens, heads * dim) if lse is None else (tokens, heads, dim),
            self.q.dtype,
        )
        options = {name: value for name, value in self.options.items() if name != "invariant"}
        options["key_rounding"] = key_rounding(device, self.format, self.q.dtype)
        q = self.finished("q").astype(self.q.dtype)
        want = reference.attention(q, *(cache.values() for cache in caches), self.step, **options)
        # The prologue's float32 may round a near tie in q the other way.
        assert_output(out.reshape(want.out.shape), want, self.step, roundings=1 + bool(self.weights))
        if lse is not None:
            ties = bool(self.weights) * 4 * rounding(self.q.dtype)  # such a tie moves a score too
            assert_lse(device.numpy(lse), want._replace(lse_slack=want.lse_slack + ties), self.step)

    def verify(self, device, t, out, lse=None):
        __tracebackhide__ = True
        self.verify_output(device, self.verify_write(device, t), out, lse)

    def check(self, device):
        __tracebackhide__ = True
        t = self.upload(device)
        self.verify(device, t, self.call(self.layer(device, t), t))
        assert_no_fault()

    def check_fused(self, device):
        __tracebackhide__ = True
        t = self.upload(device)
        batch = self.batch(t)
        self.verify(device, t, *self.fused(t, batch, return_lse=True))
        batch.check()


def assert_no_fault():
    with fda.forward_context(None):
        pass
