"""Paged attention for LLM inference on PaddlePaddle. Importing it loads no framework and probes no device."""

from fd_attention.core.attention import paged_attention
from fd_attention.core.batch import Batch
from fd_attention.core.scratch import scratch_bytes
from fd_attention.core.write import write_cache
from fd_attention.fastdeploy.backend import FlashAttentionBackend, FlashAttentionMetadata
from fd_attention.serving.pages import OutOfPagesError, PagedSequence, PagePool
from fd_attention.serving.step import Step

__all__ = [
    "Batch",
    "FlashAttentionBackend",
    "FlashAttentionMetadata",
    "OutOfPagesError",
    "PagePool",
    "PagedSequence",
    "Step",
    "paged_attention",
    "scratch_bytes",
    "write_cache",
]
