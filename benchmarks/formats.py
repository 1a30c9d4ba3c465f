"""Quantised caches as a calibrated model would leave them, made and read back with torch alone."""

from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_SCALE = 6 / 448  # for the whole tensor, which is the one form that the peers take


class Stored(NamedTuple):
    """K or V. Scales are bfloat16, as FastDeploy's are."""

    format: str  # as Workload.kv_dtype
    codes: Tensor  # [copies, pages, kv_heads, page_size, dim], with half of dim for int4
    scale: Tensor | float | None = None  # a number, [kv_heads], [kv_heads, dim], or codes.shape[:-1]
    write: Tensor | None = None  # the integer formats' reciprocal of it
    zero: Tensor | None = None

    def scale_of(self, copy: int) -> Tensor | float | None:
        return self.scale[copy] if self.format == "fp8_by_token" else self.scale  # type: ignore[index]

    def read(self, copy: int, pages: Tensor) -> Tensor:
        """The float32 values that these pages stand for."""
        codes, scale = self.codes[copy][pages], self.scale_of(copy)
        if not isinstance(scale, Tensor):
            return codes.float() * (scale or 1)
        if self.format == "fp8_by_token":
            return codes.float() * scale[pages, ..., None]
        if self.zero is None:
            return (codes.float() - 128) * _over_pages(scale)
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        return (nibbles.float() - 8 - _over_pages(self.zero)) * _over_pages(scale)


def _over_pages(by_head_or_channel: Tensor) -> Tensor:
    return by_head_or_channel.reshape(len(by_head_or_channel), 1, -1)


def store(format: str, values: Tensor, generator: torch.Generator) -> Stored:
    """`values` are bfloat16 from the standard normal distribution, and are overwritten."""
    heads, _, dim = values.shape[-3:]

    def uniform(low: float, high: float) -> Tensor:
        shape = (heads,) if format == "int8" else (heads, dim)
        return values.new_empty(shape).uniform_(low, high, generator=generator)

    if format == "bf16":
        return Stored(format, values)
    if format == "fp8":
        return Stored(format, values.div_(FP8_SCALE).clamp_(-448, 448).to(FP8), FP8_SCALE)
    if format == "fp8_by_token":
        scale = values.abs().amax(-1) / 448
        return Stored(format, values.div_(scale[..., None]).clamp_(-448, 448).to(FP8), scale)
    if format in ("int8", "int8_by_channel"):
        write = 127 / uniform(4, 6)  # the standard deviations that the codes reach
        codes = values.mul_(_over_pages(write)).round_().clamp_(-127, 127).add_(128).byte()
        return Stored(format, codes, 1 / write, write)
    if format == "int4":
        write, zero = 7.5 / uniform(2.3, 3.3), uniform(-1.5, 0.5)
        codes = values.mul_(_over_pages(write)).add_(_over_pages(zero)).round_().clamp_(-8, 7).add_(8).byte()
        return Stored(format, codes[..., ::2] | codes[..., 1::2] << 4, 1 / write, write, zero)
    raise ValueError(f"there is no cache format named {format!r}")
