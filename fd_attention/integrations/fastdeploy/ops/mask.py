"""get_attn_mask_q: a ragged batch's mask as FlashMask's bounds."""

import numpy as np

from fd_attention.core.graphs import between_graphs
from fd_attention.integrations.fastdeploy.host_tensors import count_of, read
from fd_attention.runtime import frameworks
from fd_attention.runtime.frameworks import Tensor


@between_graphs
def get_attn_mask_q(
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, attn_mask_kv: Tensor = None, kv_token_num: int = 0
) -> Tensor:
    """int32 [1, 1, kv_token_num, 2]: (end, first) for each key, which rows first <= t < end see.

    `end` is that of its slot's rows. `first` is the first of them whose end offset in attn_mask_kv lies past
    the key, or else by the causal rule, aligned bottom right. As in FastDeploy, start offsets play no part.
    """
    call = "get_attn_mask_q"
    return key_bounds(
        call, cu_seqlens_q, cu_seqlens_k, attn_mask_kv, count_of(call, "kv_token_num", kv_token_num)
    )


def key_bounds(
    call: str, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, offsets: Tensor, keys: int, causal: bool = True
) -> Tensor:
    key_sums, row_sums = read(call, cu_seqlens_k=cu_seqlens_k, cu_seqlens_q=cu_seqlens_q)
    for name, sums in (("cu_seqlens_q", row_sums), ("cu_seqlens_k", key_sums)):
        if not len(sums) or sums[0] or (np.diff(sums) < 0).any():
            raise ValueError(f"{call}: {name} must start at 0 and never decrease")
    if offsets is not None:
        ends = read(call, attn_mask_kv=offsets)[0][1::2]
        if len(ends) < row_sums[-1]:
            raise ValueError(f"{call}: attn_mask_kv has offsets for {len(ends)} rows, not all {row_sums[-1]}")
    bounds = np.zeros((keys, 2), np.int32)  # which hides a key of no slot from every row
    for slot in np.flatnonzero(np.diff(key_sums)):
        (first, end), (first_key, end_key) = row_sums[slot : slot + 2], key_sums[slot : slot + 2]
        own = bounds[first_key:end_key]
        positions = np.arange(len(own))
        own[:, 0] = end
        if offsets is not None:
            own[:, 1] = first + np.searchsorted(np.maximum.accumulate(ends[first:end]), positions, "right")
        else:
            own[:, 1] = np.maximum(first, end - (end_key - first_key) + positions) if causal else first
    return frameworks.from_numpy(cu_seqlens_k, bounds[None, None])
