"""Stores a step's keys and values in their pages."""

import functools

from fd_attention.core.batch import Batch, check_batch
from fd_attention.core.checks import Arguments, refuse_options
from fd_attention.core.layout import Layout, check_layout, model_dtypes
from fd_attention.core.plan import Prologue
from fd_attention.runtime import native
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.specs import Device

_CALL = "write_cache"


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
        k, v: [tokens, kv_heads, dim], in the cache's dtype.
        key_cache, value_cache: [pages, kv_heads, page_size, dim].
        k_scale, v_scale: for quantised caches, which this release refuses.
    """
    refuse_options(_CALL, k_scale=k_scale, v_scale=v_scale)
    records = native.binding().describe(k, v, key_cache, value_cache)
    layout = _check(records, check_batch(_CALL, batch)._device)
    batch._plan(_CALL, layout, k).write(k, v, key_cache, value_cache, Prologue())


@functools.lru_cache(maxsize=4096)
def _check(records: bytes, device: Device) -> Layout:
    arguments = Arguments(_CALL, records, "k v key_cache value_cache", device)
    k = arguments.expect("k", ("tokens", "kv_heads", "head_dim"), *model_dtypes(arguments))
    tokens, kv_heads, qk_dim = k.shape
    v_dim = arguments.expect("v", (tokens, kv_heads, "v_dim"), k.dtype).shape[2]
    if 0 in (kv_heads, v_dim):
        raise arguments.error(f"v has shape {[tokens, kv_heads, v_dim]}, with no head or no channel")
    layout = check_layout(arguments, k.dtype, tokens, qk_dim, kv_heads=kv_heads, v_dim=v_dim)
    arguments.expect_aligned("k")
    arguments.expect_aligned("v")
    return layout
