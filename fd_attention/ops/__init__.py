"""FastDeploy's attention ops, with their names, arguments and results, for Paddle or torch tensors."""

from fd_attention.ops._append import append_attention, append_attention_with_output
from fd_attention.ops._gather import gqa_rope_write_cache
from fd_attention.ops._mask import get_attn_mask_q
from fd_attention.ops._merge import merge_prefill_decode_output
from fd_attention.ops._tiles import get_block_shape_and_split_kv_block, pre_cache_len_concat

__all__ = [
    "append_attention",
    "append_attention_with_output",
    "get_attn_mask_q",
    "get_block_shape_and_split_kv_block",
    "gqa_rope_write_cache",
    "merge_prefill_decode_output",
    "pre_cache_len_concat",
]
