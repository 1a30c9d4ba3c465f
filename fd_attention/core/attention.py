"""Attention over a paged cache."""

from fd_attention.core import operations
from fd_attention.core.batch import Batch, check_batch
from fd_attention.core.blocks import BlockSparse, check_pattern
from fd_attention.core.checks import positive_number
from fd_attention.core.layout import check_window
from fd_attention.core.operands import Caller, Operands, Options, split_scale
from fd_attention.runtime import tracing
from fd_attention.runtime.frameworks import Tensor

_CALLER = Caller("paged_attention", slopes="alibi_slopes")


def paged_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: Batch,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    block_sparse: BlockSparse | None = None,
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
        block_sparse: a pattern of blocks that hides more keys. Needs `causal`.
        sinks: [heads], float32 or q's dtype: one more logit in each softmax, with no value.
        alibi_slopes: [heads], float32 or q's dtype. Adds slope * (key's position - token's position).
        soft_cap: a scaled score z becomes soft_cap * tanh(z / soft_cap), before ALiBi.
        k_scale, v_scale: for float8_e4m3fn caches, as in write_cache().
        invariant: a token's result has the same bits in any batch, and as prefill, decode or draft.
        return_lse: also return the natural log-sum-exp, float32 [tokens, heads], sink included.
        out: where to put the result; it may be q itself.

    Returns:
        out [tokens, heads, v_dim], or (out, lse). Padding rows are 0, with a log-sum-exp of -inf.
    """
    if tracing.is_traced(q):
        tracing.leave_sot(recursive=True)
    call = _CALLER.call
    (k_tensor, k_number), (v_tensor, v_number) = split_scale(k_scale), split_scale(v_scale)
    operands = Operands(
        q, None, None, key_cache, value_cache, k_tensor, v_tensor, sinks=sinks, slopes=alibi_slopes
    )
    options = Options(
        k_scale=k_number,
        v_scale=v_number,
        causal=bool(causal),
        window=check_window(call, window, causal) or None,
        blocks=check_pattern(call, block_sparse),
        scale=None if scale is None else positive_number(call, "scale", scale),
        soft_cap=None if soft_cap is None else positive_number(call, "soft_cap", soft_cap),
        invariant=bool(invariant),
    )
    out, lse = operations.attend(_CALLER, check_batch(call, batch), operands, options, out, return_lse)
    return (out, lse) if return_lse else out
