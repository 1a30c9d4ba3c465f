"""The numbers of a mask, as custom_ops/rules/mask.h takes them."""

import ctypes
import functools
import numbers
from typing import Any, NamedTuple

from fd_attention.runtime import abi
from fd_attention.runtime.abi import Address
from fd_attention.runtime.kernels import Kernels

NO_WINDOW = 2**30  # the longest sequence
Window = int | tuple[int | None, ...] | None  # for all query heads, or for each


@abi.record("MaskRule")
class MaskRule(NamedTuple):
    """Mask in custom_ops/rules/abi.h has the meanings. Each number is 0 for none."""

    causal: bool = True
    window: int = 0
    chunk: int = 0
    sink_keys: int = 0
    follows_ranges: bool = False
    head_windows: Address = Address(0)  # from head_windows()


def check_window(call: str, window: Any, name: str = "window") -> int | None:
    """None and -1 mean no window."""
    if window is None:
        return None
    if isinstance(window, bool) or not isinstance(window, numbers.Integral):
        raise TypeError(f"{call}: {name} must be a whole number or None, not {type(window).__name__}")
    keys = int(window)
    if keys < 1 and keys != -1:
        raise ValueError(f"{call}: {name} is {keys}, but must be at least 1, or None for no window")
    return None if keys == -1 else min(keys, NO_WINDOW)


def check_windows(call: str, window: Any, name: str = "window") -> Window:
    """One window, or a list of them, which is returned as a tuple."""
    if not isinstance(window, list | tuple):
        return check_window(call, window, name)
    return tuple(check_window(call, each, f"{name}[{head}]") for head, each in enumerate(window))


@functools.cache
def head_windows(kernels: Kernels, device_number: int, windows: tuple[int, ...], kv_heads: int) -> Address:
    """Mask::head_windows in host memory, which the plan copies. A graph may replay that, so it stays."""
    size = len(windows) // kv_heads
    groups = [windows[first : first + size] for first in range(0, len(windows), size)]
    table = [*windows, *(extreme(group) for group in groups for extreme in (max, min))]
    address = kernels.host_words(device_number, (len(table) + 1) // 2)
    ctypes.memmove(address, (ctypes.c_int * len(table))(*table), 4 * len(table))
    return address
