"""The layers as Paddle's, so that their norms, tables and sinks are part of a model's state."""

import paddle

from fd_attention.layers.blocksparse import LocalStridedBlockSparseAttnImpl
from fd_attention.layers.paged import PagedAttentionImpl


class PagedAttention(PagedAttentionImpl, paddle.nn.Layer):  # type: ignore[misc]
    __doc__ = PagedAttentionImpl.__doc__


class LocalStridedBlockSparseAttn(LocalStridedBlockSparseAttnImpl, paddle.nn.Layer):  # type: ignore[misc]
    __doc__ = LocalStridedBlockSparseAttnImpl.__doc__
