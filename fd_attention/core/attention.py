"""Attention over a paged cache."""

import functools

from fd_attention.core.batch import Batch, check_batch
from fd_attention.core.checks import Arguments, positive_number, refuse_options
from fd_attention.core.layout import MAX_ROWS_BYTES, Layout, check_layout, check_window, model_dtypes
from fd_attention.runtime import frameworks, native
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.specs import Device

_CALL = "paged_attention"


def paged_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: Batch,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    soft_cap: float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    invariant: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends each new token to its sequence's keys, which must be in the cache already, its own included.

    Args:
        q: [tokens, heads, head_dim]. Query head h reads KV head h // (heads / kv_heads).
        key_cache: [pages, kv_heads, page_size, head_dim].
        value_cache: [pages, kv_heads, page_size, v_dim].
        causal: a token sees the keys up to its own. Otherwise it sees its whole sequence.
        scale: multiplies the scores; head_dim ** -0.5 by default.
        window: a token sees this many keys, its own included. Needs `causal`.
        sinks: [heads], float32 or q's dtype: one more logit in each softmax, with no value.
        alibi_slopes, soft_cap, k_scale, v_scale, invariant: refused in this release.
        return_lse: also return the natural log-sum-exp, float32 [tokens, heads], sink included.
        out: where to put the result; it may be q itself.

    Returns:
        out [tokens, heads, v_dim], or (out, lse). Padding rows are 0, with a log-sum-exp of -inf.
    """
    refuse_options(
        _CALL,
        alibi_slopes=alibi_slopes,
        soft_cap=soft_cap,
        k_scale=k_scale,
        v_scale=v_scale,
        invariant=bool(invariant),
    )
    records = native.binding().describe(q, key_cache, value_cache, sinks, out)
    device = check_batch(_CALL, batch)._device
    layout = _check(records, device, bool(causal), check_window(_CALL, window, causal))
    scale = layout.qk_dim**-0.5 if scale is None else positive_number(_CALL, "scale", scale)

    plan = batch._plan(_CALL, layout, q)
    if out is None:
        out = frameworks.empty(q, (layout.tokens, layout.q_heads, layout.v_dim), layout.dtype)
    lse = frameworks.empty(q, (layout.tokens, layout.q_heads), "float32") if return_lse else None
    plan.attend(q, key_cache, value_cache, scale, sinks, out, lse)
    return (out, lse) if return_lse else out


def check_sinks(arguments: Arguments, layout: Layout) -> None:
    if "sinks" in arguments:
        arguments.expect("sinks", (layout.q_heads,), *dict.fromkeys(("float32", layout.dtype)))


@functools.lru_cache(maxsize=4096)
def _check(records: bytes, device: Device, causal: bool, window: int) -> Layout:
    arguments = Arguments(_CALL, records, "q key_cache value_cache sinks out", device)
    q = arguments.expect("q", ("tokens", "heads", "head_dim"), *model_dtypes(arguments))
    tokens, q_heads, qk_dim = q.shape
    layout = check_layout(arguments, q.dtype, tokens, qk_dim, q_heads=q_heads, causal=causal, window=window)
    arguments.expect_aligned("q", max_bytes=MAX_ROWS_BYTES)
    check_sinks(arguments, layout)
    if "out" in arguments:
        arguments.expect("out", (tokens, q_heads, layout.v_dim), q.dtype)
        arguments.expect_aligned("out", written=True, max_bytes=MAX_ROWS_BYTES)
    return layout
