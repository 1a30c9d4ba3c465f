"""Loads the native libraries."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from fd_attention.runtime import compile_cache, libraries
from fd_attention.runtime.abi import Address
from fd_attention.runtime.libraries import Library


class Binding:
    """Has as attributes the functions that custom_ops/binding.cc exports."""

    describe: Callable[..., bytes]
    context: Callable[..., int]
    mapped_words: Callable[..., int]

    def __init__(self) -> None:
        import tvm_ffi  # not at the top: it imports torch when that is installed

        self._module = tvm_ffi.load_module(str(compile_cache.build(libraries.binding())))
        for quick in (self.describe, self.context):
            quick.release_gil = False  # type: ignore[union-attr]
        self.cpu_kernels: list[str] = str(self.cpu_families()).split()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, self._module.get_function(name)())


binding = functools.cache(Binding)


@functools.cache
def _load(library: Library) -> ctypes.CDLL:
    return ctypes.CDLL(str(compile_cache.build(library)))


def address(library: Library, symbol: str) -> Address:
    """Where one of a kernel library's entry points is, for the binding to call."""
    return Address(ctypes.cast(getattr(_load(library), symbol), ctypes.c_void_p).value or 0)
