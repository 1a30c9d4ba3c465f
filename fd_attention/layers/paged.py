"""ATOM's PagedAttentionImpl, on the tensors of either framework. Its metadata and modules are duck-typed."""

import numbers
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fd_attention.core import operations, tensors
from fd_attention.core.checks import UnsupportedOptionError, positive_number, refuse_options, whole_number
from fd_attention.core.formats import are_by_token
from fd_attention.core.layout import MAX_HEADS, PAGE_SIZES, check_head_and_page, check_window
from fd_attention.core.operands import Caller, Operands, Options, split_scale
from fd_attention.core.overlap import check_apart
from fd_attention.core.untraced import between_graphs
from fd_attention.layers import context
from fd_attention.runtime import frameworks
from fd_attention.runtime.frameworks import Tensor

_CALL = "PagedAttention"
_SPLIT = Caller(
    _CALL, new="cu_seqlens_q", kv="context_lens", table="block_tables", slots="slot_mapping",
    positions="position", q="query", k="key", v="value", out="output", key_cache="k_cache",
    value_cache="v_cache", rope="rotary_emb.cos_sin_cache", q_norm="q_norm.weight", k_norm="k_norm.weight",
    q_eps="q_norm.eps", k_eps="k_norm.eps", slopes="alibi_slopes", soft_cap="logits_soft_cap",
)  # fmt: skip
_FUSED = Caller(_CALL, **_SPLIT.names | {"q": "qkv"})
_CACHE_FIELDS = ("k_cache", "v_cache", "k_scale", "v_scale")
# The scales of the fp8 caches that hold none, by their owner's name and their address, for sharing layers.
_owners_scales: dict[tuple[str, int], list[Any]] = {}


class PagedAttentionImpl:
    """The q/k norm, RoPE, the cache write and causal attention, for prefill, decode and draft rows alike.

    Args:
        num_heads, num_kv_heads: this rank's.
        scale: multiplies the scores.
        alibi_slopes: a number for each head, or a tensor [heads].
        sliding_window: a token sees this many keys, its own included. None or -1 for all.
        kv_cache_dtype: "bf16" or "auto" for caches in the dtype of the query, or "fp8".
        logits_soft_cap: a scaled score z becomes cap * tanh(z / cap). None or 0 for no cap.
        attn_type: None or "decoder".
        kv_sharing_target_layer_name: an earlier layer's layer_num, or a name that holds it ("layer_3"). This
            layer then attends to that one's cache, with that one's scales, and writes nothing.
        sinks: [heads], one more logit in each softmax, with no value.
        rotary_emb: has `cos_sin_cache` [positions, rotary_dim], cosines then sines, and `is_neox_style`.
        q_norm, k_norm: RMS norms that have `weight` [head_dim] and `eps`. They come before RoPE.
        invariant: as in paged_attention().
        mla_modules, kwargs: an error if set.
    """

    def __init__(
        self,
        num_heads: int,
        head_dim: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: Sequence[float] | Tensor | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "bf16",
        logits_soft_cap: float | None = None,
        attn_type: str | None = None,
        kv_sharing_target_layer_name: int | str | None = None,
        layer_num: int = 0,
        mla_modules: Any = None,
        sinks: Tensor | None = None,
        rotary_emb: Any = None,
        q_norm: Any = None,
        k_norm: Any = None,
        *,
        invariant: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__()  # the framework's layer, if a subclass has one
        refuse_options(_CALL, mla_modules=mla_modules, **kwargs)
        if getattr(attn_type, "value", attn_type) not in (None, "decoder"):
            raise UnsupportedOptionError(
                f"{_CALL}: attn_type is {attn_type!r}, but must be 'decoder' or None"
            )
        if kv_cache_dtype not in ("bf16", "auto", "fp8"):
            raise ValueError(f"{_CALL}: kv_cache_dtype is {kv_cache_dtype!r}, not 'bf16', 'auto' or 'fp8'")
        self.num_heads = whole_number(_CALL, "num_heads", num_heads, 1, MAX_HEADS)
        self.num_kv_heads = whole_number(_CALL, "num_kv_heads", num_kv_heads, 1, self.num_heads)
        if num_heads % num_kv_heads:
            raise ValueError(f"{_CALL}: num_heads={num_heads} is no multiple of num_kv_heads={num_kv_heads}")
        self.head_dim = whole_number(_CALL, "head_dim", head_dim, 0)
        check_head_and_page(f"{_CALL}: the layer", self.head_dim, PAGE_SIZES[0])
        self.layer_num = whole_number(_CALL, "layer_num", layer_num, 0)
        self.scale = positive_number(_CALL, "scale", scale)
        self.sliding_window = check_window(_CALL, sliding_window, True) or -1
        self.logits_soft_cap = (
            None
            if logits_soft_cap in (None, 0)
            else positive_number(_CALL, "logits_soft_cap", logits_soft_cap)
        )
        self.kv_cache_dtype, self.invariant = kv_cache_dtype, bool(invariant)
        self.kv_sharing_target_layer_name = _target_name(kv_sharing_target_layer_name, self.layer_num)

        _check_module("rotary_emb", rotary_emb, "cos_sin_cache", "is_neox_style")
        for name, norm in (("q_norm", q_norm), ("k_norm", k_norm)):
            _check_module(name, norm, "weight", "eps")
            refuse_options(_CALL, **{f"{name}.bias": getattr(norm, "bias", None)})
        # Read again by every forward(), since weights are loaded, cast and moved after a model is built.
        self.sinks, self.rotary_emb, self.q_norm, self.k_norm = sinks, rotary_emb, q_norm, k_norm
        if isinstance(alibi_slopes, list | tuple | np.ndarray):
            alibi_slopes = _check_slopes(alibi_slopes, self.num_heads)
        self.alibi_slopes = alibi_slopes

    @between_graphs
    def forward(
        self,
        layer: Any,
        query: Tensor | None,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Any = None,
        attn_metadata: Any = None,
        position: Tensor | None = None,
        q_scale: Tensor | None = None,
        qkv: Tensor | None = None,
        output: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Returns [tokens, heads * head_dim], or `output`. Padding rows are 0, and the inputs are unchanged.

        Args:
            layer: may be None. Its `_k_scale` and `_v_scale` serve an fp8 cache that has no scales.
            query, key, value: [tokens, heads, head_dim] or [tokens, heads * head_dim].
            kv_cache: (k_cache, v_cache), (k_cache, v_cache, k_scale, v_scale), an object with those
                attributes, or both caches in one tensor. Each is [pages, kv_heads, page_size, head_dim].
                By default it comes from forward_context(), as does attn_metadata.
            attn_metadata: has `cu_seqlens_q`, `context_lens` and `block_tables`, as a Batch takes them. It
                may have `slot_mapping` [tokens], where -1 is padding, and `is_dummy_run`.
            position: [tokens], for RoPE. By default a token's place in its sequence.
            qkv: [tokens, (heads + 2 * kv_heads) * head_dim], read if query, key or value is None.
            output: where to put the result, apart from the inputs.
            q_scale, kwargs: an error if set.
        """
        refuse_options(_CALL, q_scale=q_scale, **kwargs)
        step = context.current.get()
        if attn_metadata is None:
            if step is None:
                raise ValueError(f"{_CALL}: pass attn_metadata, or call the layer within forward_context()")
            attn_metadata = step.attn_metadata
        q, k, v = self._inputs(query, key, value, qkv)
        if context.is_dummy_run(_CALL, attn_metadata, q):
            if output is not None:  # any other run leaves this to the core
                check_apart(_CALL, "output", output, {"query": q, "key": k, "value": v})
            return tensors.zeros(_CALL, q, self.num_heads, self.head_dim, output)

        k_cache, v_cache, *scales = self._cache(layer, kv_cache, step)
        (k_tensor, k_number), (v_tensor, v_number) = map(self._split_scale, scales)
        by_token = are_by_token(_CALL, getattr(k_tensor, "shape", ()), getattr(v_tensor, "shape", ()))
        rotary_emb, q_norm, k_norm = self.rotary_emb, self.q_norm, self.k_norm
        batch = context.batch_of(
            _SPLIT, self.layer_num, attn_metadata, None if rotary_emb is None else position
        )
        operands = Operands(
            q, k, v, k_cache, v_cache, k_tensor, v_tensor,
            rope=getattr(rotary_emb, "cos_sin_cache", None),
            q_norm=getattr(q_norm, "weight", None), k_norm=getattr(k_norm, "weight", None),
            sinks=self.sinks, slopes=self._slopes(q),
        )  # fmt: skip
        options = Options(
            (self.num_heads, self.num_kv_heads, self.head_dim),
            encoding="none" if self.kv_cache_dtype != "fp8" else "fp8_by_token" if by_token else "fp8",
            stores=self.kv_sharing_target_layer_name is None,
            k_scale=k_number, v_scale=v_number, window=self.sliding_window, scale=self.scale,
            soft_cap=self.logits_soft_cap, invariant=self.invariant,
            rope_form="joined", neox=bool(getattr(rotary_emb, "is_neox_style", False)), norm_first=True,
            q_eps=getattr(q_norm, "eps", 1.0), k_eps=getattr(k_norm, "eps", 1.0),
        )  # fmt: skip
        return operations.write_and_attend(_FUSED if q is qkv else _SPLIT, batch, operands, options, output)

    def _inputs(
        self, query: Tensor, key: Tensor, value: Tensor, qkv: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v as the core takes them: all three, a fused q, or q alone if nothing is to be stored."""
        heads, kv_heads, dim = self.num_heads, self.num_kv_heads, self.head_dim
        shares = self.kv_sharing_target_layer_name is not None
        if qkv is not None and (query is None or (not shares and (key is None or value is None))):
            tensors.check_shape(_CALL, "qkv", qkv, "tokens", (heads + 2 * kv_heads) * dim)
            if not shares:
                return qkv, None, None
            query = qkv[:, : heads * dim]
        q = tensors.by_head(_CALL, "query", query, heads, dim)
        if shares:
            return q, None, None
        k = tensors.by_head(_CALL, "key", key, kv_heads, dim)
        return q, k, tensors.by_head(_CALL, "value", value, kv_heads, dim)

    def _cache(self, layer: Any, kv_cache: Any, step: context.ForwardContext | None) -> Sequence[Any]:
        """The four _CACHE_FIELDS."""
        name = self.kv_sharing_target_layer_name or f"layer_{self.layer_num}"
        if kv_cache is None:
            if step is None or name not in step.kv_caches:
                raise ValueError(f"{_CALL}: pass kv_cache, or give forward_context() a cache named {name!r}")
            kv_cache = step.kv_caches[name]
        fields = _cache_fields(kv_cache)
        if self.kv_cache_dtype != "fp8":
            return fields
        tensors.check_shape(_CALL, "k_cache", fields[0], "pages", "kv_heads", "page_size", "head_dim")
        key, owns = (name, fields[0].data_ptr()), self.kv_sharing_target_layer_name is None
        if fields[2] is not None or fields[3] is not None:
            if owns:
                _owners_scales.pop(key, None)
            return fields
        scales = [getattr(layer, side, None) for side in ("_k_scale", "_v_scale")]
        if owns:
            _owners_scales[key] = scales
        return (*fields[:2], *(scales if owns else _shared_scales(name, _owners_scales.get(key), scales)))

    def _split_scale(self, scale: Any) -> tuple[Tensor | None, float | None]:
        """A tensor of one element is repeated on its device: reading it would wait for the GPU."""
        if hasattr(scale, "tile") and list(scale.shape) in ([], [1]):
            scale = scale.float().reshape([1]).tile([self.num_kv_heads])
        return split_scale(scale)

    def _slopes(self, like: Tensor) -> Tensor | None:
        slopes = self.alibi_slopes
        return frameworks.constant(like, np.array, slopes, "float32") if isinstance(slopes, tuple) else slopes


def _shared_scales(owner: str, owners: list[Any] | None, own: list[Any]) -> list[Any]:
    for mine, theirs in zip(own, owners or (None, None), strict=True):
        both_numbers = isinstance(mine, numbers.Real) and isinstance(theirs, numbers.Real)
        if not (mine is None or mine is theirs or (both_numbers and mine == theirs)):
            raise ValueError(
                f"{_CALL}: `layer` has fp8 scales of its own, but those of {owner} apply: pass None for "
                "`layer`, or put them in kv_cache"
            )
    if owners is None:
        raise ValueError(
            f"{_CALL}: the fp8 scales of {owner} are not known: run it first on this same kv_cache, or put "
            "them in kv_cache"
        )
    return owners


def _target_name(target: int | str | None, layer_num: int) -> str | None:
    if target is None:
        return None
    name = "kv_sharing_target_layer_name"
    if isinstance(target, str):
        found = re.findall(r"[0-9]+", target)
        if len(found) != 1:
            raise ValueError(f"{_CALL}: {name} is {target!r}, but must hold one layer_num, as 'layer_3' does")
        target = int(found[0])
    if whole_number(_CALL, name, target, 0) >= layer_num:
        raise ValueError(f"{_CALL}: {name} is layer {target}, which is not before layer_num={layer_num}")
    return f"layer_{target}"


def _check_module(name: str, module: Any, *attributes: str) -> None:
    missing = [attribute for attribute in attributes if getattr(module, attribute, None) is None]
    if module is not None and missing:
        raise TypeError(f"{_CALL}: {name}, a {type(module).__name__}, has no {' and no '.join(missing)}")


def _check_slopes(slopes: Any, heads: int) -> tuple[float, ...]:
    if len(slopes) != heads or not all(isinstance(s, numbers.Real) and abs(float(s)) < 1e30 for s in slopes):
        raise ValueError(f"{_CALL}: alibi_slopes must be {heads} finite numbers, one for each head")
    return tuple(map(float, slopes))


def _cache_fields(kv_cache: Any) -> Sequence[Any]:
    if hasattr(kv_cache, "k_cache"):
        return [getattr(kv_cache, name, None) for name in _CACHE_FIELDS]
    if isinstance(kv_cache, list | tuple):
        if len(kv_cache) not in (2, 4):
            raise ValueError(
                f"{_CALL}: kv_cache has {len(kv_cache)} items, but must be (k_cache, v_cache) or "
                "(k_cache, v_cache, k_scale, v_scale)"
            )
        return (*kv_cache, None, None)[:4]
    tensors.check_shape(_CALL, "kv_cache", kv_cache, 2, "pages", "kv_heads", "page_size", "head_dim")
    return kv_cache[0], kv_cache[1], None, None
