"""What each cache format and a quantised output hold, in NumPy, sharing no code with the product."""

import dataclasses

import ml_dtypes
import numpy as np

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
QUANTISED = ("int8", "int8_by_channel", "fp8", "fp8_by_token", "int4")
FP8_VALUES = np.arange(256, dtype=np.uint8).view(FP8).astype(np.float64)  # by code


def to_fp8(x):
    return np.clip(x, -448, 448).astype(FP8)


@dataclasses.dataclass
class Cache:
    """Keys or values. A stored number stands for (number - zero) * scale."""

    format: str
    data: np.ndarray  # [pages, kv_heads, page_size, dim]; fp8 may be uint8; int4 has dim / 2 bytes
    scale: np.ndarray | float | None = None  # [kv_heads], [kv_heads * dim] or [pages, kv_heads, page_size]
    write: np.ndarray | None = None  # multiplies what is written; without it, that is divided by the scale
    zero: np.ndarray | None = None

    @property
    def is_by_token(self):
        return self.format == "fp8_by_token"

    def _by_head(self, name):
        """As float32 that broadcasts over [..., kv_heads, dim]."""
        x = np.asarray(1 if getattr(self, name) is None else getattr(self, name), np.float32)
        return x.reshape(self.data.shape[1], -1) if x.ndim else x

    def numbers(self, data=None):
        """The stored numbers, unscaled, with one for each channel."""
        data = self.data if data is None else data
        if self.format == "plain":
            return data
        if self.format.startswith("fp8"):
            return FP8_VALUES.take(data.view(np.uint8))
        if self.format == "int4":
            return np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], 2 * data.shape[-1]) - 8.0
        return data - 128.0

    def values(self):
        """[pages, kv_heads, page_size, dim]: exactly what the cache stands for."""
        if self.format == "plain":
            return self.data
        values, by_token = self.numbers(), self.is_by_token
        if self.zero is not None:
            values -= self._by_head("zero")[:, None].astype(np.float64)
        scale = self.scale[..., None] if by_token else np.atleast_2d(self._by_head("scale"))[:, None]
        with np.errstate(invalid="ignore"):  # in unused slots
            values *= scale.astype(np.float64)
        return values

    def token_scales(self, x):
        return (abs(x.astype(np.float32)).max(-1) / np.float32(448)).astype(self.scale.dtype)

    def encode(self, x, token_scales=None):
        """What is stored for x [tokens, kv_heads, dim], which has the model's dtype. It rises with x."""
        if self.format == "plain":
            return x
        x = x.astype(np.float32)
        with np.errstate(over="ignore"):
            if self.format.startswith("fp8"):
                if self.write is not None:
                    return to_fp8(x * self._by_head("write")).view(self.data.dtype)
                by_token = self.is_by_token
                scale = token_scales.astype(np.float32)[..., None] if by_token else self._by_head("scale")
                return to_fp8(x / np.maximum(scale, np.float32(1e-12))).view(self.data.dtype)
            if self.write is None:
                product = x / self._by_head("scale")
            else:
                product = (x * self._by_head("write")).astype(self.write.dtype).astype(np.float32)
        if self.format != "int4":
            return (np.clip(np.rint(product), -127, 127) + 128).astype(np.uint8)
        halves = (np.clip(np.rint(product + self._by_head("zero")), -8, 7) + 8).astype(np.uint8)
        return halves[..., ::2] | halves[..., 1::2] << 4

    def store(self, pages, offsets, x):
        token_scales = None
        if self.is_by_token:
            self.scale[pages, :, offsets] = token_scales = self.token_scales(x)
        self.data[pages, :, offsets] = self.encode(x, token_scales)

    def holding(self, data, scale=None):
        """The same format with other contents. `scale` counts only if it is by token."""
        return dataclasses.replace(self, data=data, scale=scale if self.is_by_token else self.scale)

    def copy(self):
        return self.holding(self.data.copy(), np.copy(self.scale))


@dataclasses.dataclass
class Output:
    """Attention's result [tokens, heads * dim] as int8 or fp8."""

    dtype: np.dtype
    scale: float
    lowest: float
    highest: float
    shift: np.ndarray | float = 0.0
    smooth: np.ndarray | float = 1.0

    @property
    def gain(self):
        return (448 if self.dtype == FP8 else 127) * self.scale * np.asarray(self.smooth, np.float64)

    def scaled(self, x):
        return (x + np.asarray(self.shift, np.float64)) * self.gain

    def round(self, scaled):
        clamped = np.clip(scaled, self.lowest, self.highest)
        return to_fp8(clamped) if self.dtype == FP8 else np.rint(clamped).astype(np.int8)

    def nearest_source(self, codes, x):
        """Of the results that quantise to these codes, those nearest to x. NaN for an impossible code."""
        levels = FP8_VALUES[np.isfinite(FP8_VALUES)] if self.dtype == FP8 else np.arange(-128.0, 128)
        levels = np.unique(self.round(levels).astype(np.float64))
        edges = np.concatenate([[-np.inf], (levels[1:] + levels[:-1]) / 2, [np.inf]])
        codes, scaled = codes.astype(np.float64), self.scaled(x)
        level = np.searchsorted(levels, codes).clip(max=len(levels) - 1)
        slack = 2.0**-22 * abs(scaled)  # four roundings to float32
        source = np.clip(scaled, edges[level] - slack, edges[level + 1] + slack)
        return np.where(levels[level] == codes, x + (source - scaled) / self.gain, np.nan)
