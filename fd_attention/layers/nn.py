"""The layers as Paddle's, so that their norms, tables and sinks are part of a model's state."""

import paddle

from fd_attention.layers.paged import PagedAttentionImpl


class PagedAttention(PagedAttentionImpl, paddle.nn.Layer):  # type: ignore[misc]
    __doc__ = PagedAttentionImpl.__doc__
