"""Quantised caches. FastDeploy's checkpoints bring static scales; here a calibration pass finds them."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import paddle
from chat import Chat
from llama import Llama
from numpy.typing import NDArray

import fd_attention as fda

CALIBRATION_TOKENS = 2048  # RoPE turns keys, so their ranges hold for about this many positions


class Format(NamedTuple):
    quant_type: str  # FastDeploy's cache_quant_type_str
    bound: int = 0  # the largest stored value, if the scales are static
    by_channel: bool = False

    @property
    def is_static(self) -> bool:
        return self.bound > 0


FORMATS = {
    "plain": Format("none"),
    "int8": Format("cache_int8", 127),
    "int8_by_channel": Format("cache_int8", 127, by_channel=True),
    "fp8": Format("cache_fp8", 448),
    "fp8_by_token": Format("block_wise_fp8"),
    "int4": Format("cache_int4_zp", 7, by_channel=True),
}


def needs_calibration(name: str, file: Path | None) -> bool:
    if file and not FORMATS[name].is_static:
        raise ValueError(f"--calibration is for static scales, which {name} does not have")
    return FORMATS[name].is_static


def calibrate(model: Llama, chat: Chat, dtype: str, file: Path | None = None) -> NDArray[Any]:
    """Runs a text on a plain cache. Returns what that held: [layers, K and V, low and high, heads, dim]."""
    text = file.read_text("utf-8") if file else topics["execmodel"]
    if not text.strip():
        raise ValueError(f"{file} has no text to calibrate on")
    tokens = chat.encode(text)[: min(CALIBRATION_TOKENS, model.max_len)]
    page_size = model.backend.block_size
    pool = fda.PagePool(-(-len(tokens) // page_size), page_size, states=model.new_states(1))
    pool.reserve(sequence := fda.PagedSequence(tokens))
    use_format(model, "plain", dtype)
    caches = model.new_caches(pool.num_pages, dtype)
    model(fda.Step([sequence]), caches)

    ranges = []
    for cache in caches:
        pages = cache.astype("float32").numpy()[list(sequence.pages)]
        values = np.concatenate(list(pages), axis=1)[:, : len(tokens)]  # [heads, tokens, dim]
        ranges.append([values.min(1), values.max(1)])
    return np.array(ranges).reshape(len(model.layers), 2, 2, *ranges[0][0].shape)


def use_format(model: Llama, name: str, dtype: str, ranges: Any = None) -> None:
    """Gives the layers the attributes that FastDeploy's cache quantiser would. Make new caches after it."""
    cache_format = FORMATS[name]
    for index, layer in enumerate(model.layers):
        layer.cache_quant_type_str = cache_format.quant_type
        for side, letter in enumerate("kv"):
            scales = static_scales(cache_format, *ranges[index, side]) if cache_format.is_static else {}
            for kind in ("scale", "out_scale", "zp"):
                tensor = paddle.to_tensor(scales[kind].ravel()).astype(dtype) if kind in scales else None
                setattr(layer, f"cache_{letter}_{kind}", tensor)


def static_scales(cache_format: Format, low: NDArray[Any], high: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """`scale` multiplies what is written, and `out_scale` what is read."""
    least = 0.01  # keeps a scale finite in float16
    if cache_format.quant_type == "cache_int4_zp":
        scale = 15 / np.maximum(high - low, least)
        return {"scale": scale, "out_scale": 1 / scale, "zp": -8 - low * scale}
    largest = np.maximum(-low, high).clip(least)
    scale = cache_format.bound / (largest if cache_format.by_channel else largest.max(-1))
    return {"scale": scale, "out_scale": 1 / scale}
