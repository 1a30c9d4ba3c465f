"""Checks a call's two caches and their scales, and tells their format."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fd_attention.core.checks import INT32_MAX, Arguments
from fd_attention.core.layout import CONTIGUOUS, PAGE_SIZES, check_head_and_page
from fd_attention.core.operands import Options

FP8 = "float8_e4m3fn"
LAYOUT_HINT = "; the layout is [pages, kv_heads, page_size, head_dim]"
_STORAGE = {"int8": ("uint8",), "fp8": (FP8, "uint8"), "fp8_by_token": (FP8, "uint8"), "int4": ("uint8",)}
_SCALES = ("scale", "write", "zero")
# The tensors that each encoding must have, and those that it may.
_NEEDED = {"none": (), "int8": _SCALES[:2], "fp8": (), "fp8_by_token": _SCALES[:1], "int4": _SCALES}
_ALLOWED = _NEEDED | {"fp8": _SCALES[:2]}


class Cache(NamedTuple):
    format: str  # one of FORMATS
    kv_heads: int
    qk_dim: int
    v_dim: int
    page_size: int
    num_pages: int


def head_dim_multiple(format: str) -> int:
    """What a head's size must be a multiple of, in a format or an encoding."""
    return {"plain": 8, "none": 8, "int4": 32}.get(format, 16)


def are_by_token(call: str, k_scale_shape: Sequence[int], v_scale_shape: Sequence[int]) -> bool:
    by_token = len(k_scale_shape) == 3
    if by_token != (len(v_scale_shape) == 3):
        raise ValueError(f"{call}: k_scale and v_scale must both be [pages, kv_heads, page_size], or neither")
    return by_token


def check_contiguous(arguments: Arguments, dtype: str, qk_dim: int) -> Cache:
    rows, kv_heads, _ = arguments.expect("key_cache", ("keys", "kv_heads", qk_dim), dtype).shape
    v_dim = arguments.expect("value_cache", (rows, kv_heads, "v_dim"), dtype).shape[2]
    if not (1 <= rows <= CONTIGUOUS and kv_heads):
        raise arguments.error(f"there are {rows} keys of {kv_heads} heads, but must be from 1 to 2**30")
    for name, dim in (("key_cache", qk_dim), ("value_cache", v_dim)):
        check_head_and_page(f"{arguments.call}: {arguments[name].name}", dim, PAGE_SIZES[0])
        arguments.expect_aligned(name, written=True)  # TMA takes no overlapping axes
    return Cache("plain", kv_heads, qk_dim, v_dim, CONTIGUOUS, rows)


def check_paged(
    arguments: Arguments, options: Options, dtype: str, kv_heads: int | None, qk_dim: int, v_dim: int | None
) -> Cache:
    encoding = options.encoding or _encoding_of(arguments)
    storage, packing = _STORAGE.get(encoding, (dtype,)), 2 if encoding == "int4" else 1
    hint = LAYOUT_HINT + ", with two channels to a byte" * (packing - 1)
    shape = ("pages", kv_heads or "kv_heads", options.page_size or "page_size", qk_dim // packing)
    keys = arguments.expect("key_cache", shape, *storage, hint=hint)
    num_pages, kv_heads, page_size, _ = keys.shape
    value_shape = (num_pages, kv_heads, page_size, v_dim // packing if v_dim else "v_dim")
    v_dim = arguments.expect("value_cache", value_shape, keys.dtype, hint=hint).shape[3] * packing
    if not (1 <= num_pages <= INT32_MAX and kv_heads):
        raise arguments.error(f"key_cache has {num_pages} pages of {kv_heads} heads, but needs at least one")
    for name, dim in (("key_cache", qk_dim), ("value_cache", v_dim)):
        check_head_and_page(f"{arguments.call}: {name}", dim, page_size, hint)
        if dim % (multiple := head_dim_multiple(encoding)):
            raise arguments.error(
                f"{name} has a head_dim of {dim}, but {encoding} needs a multiple of {multiple}"
            )
        arguments.expect_aligned(name, written=True)
    cache = Cache("plain" if encoding == "none" else encoding, kv_heads, qk_dim, v_dim, page_size, num_pages)
    if encoding == "int8" and math.prod(arguments["k_scale"].shape) != kv_heads:
        cache = cache._replace(format="int8_by_channel")
    _check_scales(arguments, options, dtype, encoding, cache)
    return cache


def _encoding_of(arguments: Arguments) -> str:
    if arguments["key_cache"].dtype != FP8:
        return "none"
    shapes = (arguments[name].shape if name in arguments else () for name in ("k_scale", "v_scale"))
    return "fp8_by_token" if are_by_token(arguments.call, *shapes) else "fp8"


def _check_scales(arguments: Arguments, options: Options, dtype: str, encoding: str, cache: Cache) -> None:
    for side, dim, number in (("k", cache.qk_dim, options.k_scale), ("v", cache.v_dim, options.v_scale)):
        for kind in _SCALES:
            name = f"{side}_{kind}"
            given = name in arguments or (kind == "scale" and number is not None)
            if given and kind not in _ALLOWED[encoding]:
                raise arguments.error(
                    f"{arguments.name_of(name)} is not supported with a cache of "
                    f"{dtype if encoding == 'none' else encoding}"
                )
            if name not in arguments and kind not in _NEEDED[encoding]:
                continue
            if encoding == "fp8_by_token":
                arguments.expect_floats(name, (cache.num_pages, cache.kv_heads, cache.page_size), dtype)
                arguments.expect_aligned(name, written=True)
            elif cache.format in ("int8_by_channel", "int4"):
                arguments.expect_dense(
                    name, cache.kv_heads * dim, "float32", dtype, hint=": kv_heads * head_dim"
                )
                if arguments[name].misalignment_bytes % 4:
                    raise arguments.error(
                        f"{arguments[name].name} must start on a 4-byte boundary; pass a copy"
                    )
            else:
                arguments.expect_dense(name, cache.kv_heads, "float32", dtype, hint=": one for each KV head")
