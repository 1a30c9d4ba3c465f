"""Paged attention for LLM inference on PaddlePaddle. Importing it loads no framework and probes no device."""

from fd_attention.core.attention import paged_attention
from fd_attention.core.batch import Batch
from fd_attention.core.write import write_cache
from fd_attention.fastdeploy.backend import FlashAttentionBackend, FlashAttentionMetadata

__all__ = [
    "Batch",
    "FlashAttentionBackend",
    "FlashAttentionMetadata",
    "paged_attention",
    "write_cache",
]
