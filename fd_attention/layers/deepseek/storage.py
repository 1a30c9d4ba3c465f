"""W_UK and W_UV in fp8 or MXFP4. Both are storage only: a product takes them in the model's dtype."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fd_attention.core.layout import FP8
from fd_attention.layers.deepseek.algebra import rows_of
from fd_attention.runtime import frameworks, tracing
from fd_attention.runtime.frameworks import Tensor

FORMATS = ("auto", "fp8", "mxfp4")
GROUP = 32  # input channels that share a scale in MXFP4
_FP8_MAX = 448
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def layout(format: str, shape: tuple[int, int, int], dtype: str) -> dict[str, tuple[tuple[int, ...], str]]:
    """The shape and dtype of each tensor of a weight [heads, out, in], by the suffix of its name."""
    if format == "auto":
        return {"": (shape, dtype)}
    if format == "fp8":
        return {"": (shape, "uint8"), "_scale": ((1,), "float32")}
    return {"": ((*shape[:2], shape[2] // 2), "uint8"), "_scale": ((*shape[:2], shape[2] // GROUP), "uint8")}


def encode(format: str, weight: NDArray[np.float32], heads: slice, like: Tensor) -> dict[str, Any]:
    """The arrays of layout() for some of the heads. A code is the same however many ranks there are."""
    own = weight[heads]
    if format == "auto":
        return {"": own}
    if format == "fp8":
        scale = np.array([max(abs(weight).max(), 1e-10)], np.float32) / np.float32(_FP8_MAX)
        framework = frameworks.module_of(like)
        scaled = frameworks.from_numpy(like, np.clip(own / scale, -_FP8_MAX, _FP8_MAX, order="C"), host=True)
        return {"": scaled.to(getattr(framework, FP8)).view(framework.uint8).numpy(), "_scale": scale}
    groups = own.reshape(*own.shape[:2], -1, GROUP)
    # The largest value lands in [3.5, 7), of which what lies above 6 saturates.
    largest = abs(groups).max(-1, keepdims=True)
    fraction, exponent = np.frexp(np.maximum(largest, np.finfo(np.float32).tiny))
    exponent = np.clip(exponent - 3 + (fraction >= 0.875), -127, 127)
    sizes, middles = np.ldexp(abs(groups), -exponent), (_E2M1[1:] + _E2M1[:-1]) / 2
    below, above = np.searchsorted(middles, sizes), np.searchsorted(middles, sizes, "right")
    codes = (np.where(below % 2, above, below) + 8 * np.signbit(groups)).astype(np.uint8).reshape(own.shape)
    return {"": codes[..., ::2] | codes[..., 1::2] << 4, "_scale": (exponent[..., 0] + 127).astype(np.uint8)}


def decode(
    format: str, codes: Tensor, scale: Tensor | None, like: Tensor, constant: Callable[..., Tensor]
) -> Tensor:
    """In `like`'s dtype. constant(make) is the array make() on its device."""
    if format == "auto":
        return codes
    if format == "fp8" and tracing.any_symbolic((codes,)):  # a graph has no views
        return (rows_of(constant(_e4m3), codes.flatten().int()).reshape(codes.shape) * scale).type_as(like)
    if format == "fp8":
        return (codes.view(getattr(frameworks.module_of(codes), FP8)).float() * scale).type_as(like)
    assert scale is not None
    pairs, powers = (
        rows_of(constant(table), x.flatten().int()) for table, x in ((_pairs, codes), (_powers, scale))
    )
    return (pairs.reshape([-1, GROUP]) * powers[:, None]).reshape([*codes.shape[:2], -1]).type_as(like)


def _e4m3() -> NDArray[np.float32]:
    """The value of each byte that encode() gives."""
    exponent, units = np.divmod(np.arange(128), 8)
    values = np.where(exponent, np.ldexp(8.0 + units, exponent - 10), units / 512)
    return np.append(values, -values).astype(np.float32)


def _pairs() -> NDArray[np.float32]:
    """The two values of each byte."""
    values, byte = np.append(_E2M1, -_E2M1), np.arange(256)
    return np.stack([values[byte & 15], values[byte >> 4]], -1)


def _powers() -> NDArray[np.float32]:
    return np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)
