"""The framework's share of the layer. All but the products are computed in float32."""

from collections.abc import Sequence

from fd_attention.layers.weights import linear
from fd_attention.runtime import frameworks, tracing
from fd_attention.runtime.frameworks import Tensor


def by_head(x: Tensor, weight: Tensor) -> Tensor:
    """x [tokens, heads, in] by each head's own weight [heads, out, in]."""
    return linear(x.permute(1, 0, 2), weight).permute(1, 0, 2)


def joined(parts: Sequence[Tensor], axis: int = -1) -> Tensor:
    return frameworks.module_of(parts[0]).cat(list(parts), axis)


def rows_of(x: Tensor, rows: Tensor) -> Tensor:
    """x[rows]. On the CPU, Paddle indexes neither 16-bit float, and has this call only for bfloat16."""
    framework = frameworks.module_of(x)
    if x.dtype == framework.float16 and tracing.any_symbolic((x,)):  # a graph has no views
        return rows_of(x.float(), rows).type_as(x)
    if x.dtype == framework.float16:
        return rows_of(x.view(framework.bfloat16), rows).view(x.dtype)
    return framework.index_select(x, 0, rows)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    # The weight comes first: Paddle 3.3's oneDNN predictor is wrong where a slice's last use is a product.
    return (wide * weight.float() * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).type_as(x)


def turned(x: Tensor, cos_sin: Tensor) -> Tensor:
    """x [tokens, heads, 64] in interleaved pairs, by each token's own row of the table."""
    cos, sin = cos_sin[:, None].chunk(2, -1)
    wide = x.float()
    a, b = wide[..., ::2], wide[..., 1::2]
    return frameworks.module_of(x).stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2).type_as(x)
