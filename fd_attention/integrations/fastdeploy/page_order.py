"""Converts quantised pages between this package's plain order and that of FastDeploy's own kernels.

FastDeploy lays a page out for its tensor-core loads: K as a matrix of tokens by channels, V as its transpose,
and each permuted. The order here is derived from its source, and was not compared with a build's bytes.
"""

import functools
from typing import Any

import numpy as np

from fd_attention.integrations.fastdeploy.layer import CONFIG_FORMATS, LAYER_FORMATS, format_of
from fd_attention.runtime import frameworks
from fd_attention.runtime.frameworks import Tensor

_PAGE_SIZE, _HEAD_DIM = 64, 128  # the only sizes for which the order is known


def pages_to_stock_order(key_pages: Tensor, value_pages: Tensor, quant_type: str) -> tuple[Tensor, Tensor]:
    """Copies of quantised pages, in the order that FastDeploy's own backends read.

    Args:
        key_pages, value_pages: uint8 [..., 64, 128], or [..., 64, 64] for int4: a whole cache or any of its
            pages. NumPy arrays, or Paddle or torch tensors, which are converted on the host.
        quant_type: the format, as the config or a layer names it. Scales are the same in both orders.

    FastDeploy's kernels OR later tokens into a page, so zero the unused tail of one that they will append to.
    """
    return _convert("pages_to_stock_order", key_pages, value_pages, quant_type, to_stock=True)


def pages_from_stock_order(key_pages: Tensor, value_pages: Tensor, quant_type: str) -> tuple[Tensor, Tensor]:
    """The inverse of pages_to_stock_order()."""
    return _convert("pages_from_stock_order", key_pages, value_pages, quant_type, to_stock=False)


def _convert(
    call: str, keys: Tensor, values: Tensor, quant_type: str, to_stock: bool
) -> tuple[Tensor, Tensor]:
    format = format_of(call, "quant_type", quant_type, CONFIG_FORMATS | LAYER_FORMATS)
    if format == "plain":
        raise ValueError(f"{call}: quant_type is {quant_type!r}, and unquantised pages need no conversion")
    packed = format == "int4"

    def convert(name: str, pages: Tensor, transposed: bool) -> Tensor:
        array = _host_bytes(call, name, pages, _HEAD_DIM // 2 if packed else _HEAD_DIM)
        codes = np.stack([array & 15, array >> 4], -1) if packed else array
        places = _stock_places(packed, transposed)
        codes = codes.reshape(-1, places.size).take(np.argsort(places) if to_stock else places, axis=1)
        result = (codes[:, ::2] | codes[:, 1::2] << 4 if packed else codes).reshape(array.shape)
        return result if isinstance(pages, np.ndarray) else frameworks.from_numpy(pages, result)

    return convert("key_pages", keys, False), convert("value_pages", values, True)


def _host_bytes(call: str, name: str, pages: Tensor, row_bytes: int) -> Any:
    if not isinstance(pages, np.ndarray):
        frameworks.check_tensor(pages)
    if (dtype := frameworks.dtype_name(pages)) != "uint8":
        raise TypeError(f"{call}: {name} has dtype {dtype}, but must be uint8; pass a view as that")
    if tuple(pages.shape)[-2:] != (_PAGE_SIZE, row_bytes):
        raise ValueError(
            f"{call}: {name} has shape {list(pages.shape)}, but must be [..., {_PAGE_SIZE}, {row_bytes}]: "
            f"the stock order is known only for pages of {_PAGE_SIZE} tokens and a head_dim of {_HEAD_DIM}"
        )
    return pages if isinstance(pages, np.ndarray) else pages.cpu().numpy()


@functools.cache
def _stock_places(packed: bool, transposed: bool) -> Any:
    """For each code of a plain page, its index among the stock page's codes, low halves of bytes first."""
    tokens, channels = np.indices((_PAGE_SIZE, _HEAD_DIM))
    row, column, columns = (channels, tokens, _PAGE_SIZE) if transposed else (tokens, channels, _HEAD_DIM)
    # A tile has 16 rows of 32 bytes. Its columns come in runs of 16, each shuffled for one thread's load.
    in_run = column % 8 // 2 * 4 + column // 8 % 2 * 2 + column % 2
    run, row_half = column // 16, row // 8 % 2
    if not packed:
        stock_row = row // 16 * 16 + run % 2 * 8 + row % 8
        return (stock_row * columns + run // 2 * 32 + row_half * 16 + in_run).ravel()
    stock_row = row // 16 * 16 + run // 2 % 2 * 8 + row % 8
    byte = stock_row * (columns // 2) + run // 4 * 32 + run % 2 * 16 + in_run
    return (2 * byte + row_half).ravel()
