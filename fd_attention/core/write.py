"""Stores a step's keys and values in their pages."""

from fd_attention.core import operations
from fd_attention.core.batch import Batch, check_batch
from fd_attention.core.operands import Caller, Operands, Options, split_scale
from fd_attention.runtime import tracing
from fd_attention.runtime.frameworks import Tensor

_CALLER = Caller("write_cache")


def write_cache(
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: Batch,
    *,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Writes each sequence's new tokens at the end of its length, in place. Padding rows are not written.

    Args:
        k, v: [tokens, kv_heads, dim].
        key_cache, value_cache: [pages, kv_heads, page_size, dim], in the dtype of k or in float8_e4m3fn.
        k_scale, v_scale: an fp8 cache holds x / scale. A number (1 by default) or a tensor [kv_heads], above
            0. Or both are [pages, kv_heads, page_size], and this call fills in each token's. Tensors have
            float32 or the dtype of k.
    """
    if tracing.is_traced(k):
        tracing.leave_sot(recursive=True)
    (k_tensor, k_number), (v_tensor, v_number) = split_scale(k_scale), split_scale(v_scale)
    operands = Operands(None, k, v, key_cache, value_cache, k_tensor, v_tensor)
    options = Options(k_scale=k_number, v_scale=v_number)
    operations.write(_CALLER, check_batch(_CALLER.call, batch), operands, options)
