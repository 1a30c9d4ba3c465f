"""FastDeploy's attention ops, with their names, arguments and results, for Paddle or torch tensors."""

from fd_attention.integrations.fastdeploy.ops.append import append_attention, append_attention_with_output
from fd_attention.integrations.fastdeploy.ops.gather import gqa_rope_write_cache
from fd_attention.integrations.fastdeploy.ops.mask import get_attn_mask_q
from fd_attention.integrations.fastdeploy.ops.merge import merge_prefill_decode_output
from fd_attention.integrations.fastdeploy.ops.signals import (
    init_kv_signal_per_query,
    init_signal_layerwise,
    open_shm_and_get_meta_signal,
)
from fd_attention.integrations.fastdeploy.ops.tiles import (
    get_block_shape_and_split_kv_block,
    pre_cache_len_concat,
)

__all__ = [
    "append_attention",
    "append_attention_with_output",
    "get_attn_mask_q",
    "get_block_shape_and_split_kv_block",
    "gqa_rope_write_cache",
    "init_kv_signal_per_query",
    "init_signal_layerwise",
    "merge_prefill_decode_output",
    "open_shm_and_get_meta_signal",
    "pre_cache_len_concat",
]
