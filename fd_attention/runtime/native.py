"""Loads the native libraries."""

import ctypes
import functools
from collections.abc import Callable

from fd_attention.runtime import compile_cache, libraries
from fd_attention.runtime.libraries import Library


class Binding:
    """The functions of custom_ops/binding.cc."""

    def __init__(self) -> None:
        import tvm_ffi  # not at the top: it imports torch when that is installed

        self._module = module = tvm_ffi.load_module(str(compile_cache.build(libraries.binding())))
        self.describe: Callable[..., bytes] = module["describe"]()
        self.plan_bytes: Callable[..., int] = module["plan_bytes"]()
        self.plan: Callable[..., None] = module["plan"]()
        self.run: Callable[..., None] = module["run"]()
        self.run_again: Callable[..., bool] = module["run_again"]()
        self.write_and_gather: Callable[..., None] = module["write_and_gather"]()
        self.mla: Callable[..., None] = module["mla"]()
        self.mla_scratch_bytes: Callable[..., int] = module["mla_scratch_bytes"]()
        self.context: Callable[..., int] = module["context"]
        self.mapped_words: Callable[..., int] = module["mapped_words"]
        for quick in (self.describe, self.context):
            quick.release_gil = False
        self.cpu_kernels: list[str] = str(module["cpu_kernels"]()).split()


binding = functools.cache(Binding)


@functools.cache
def _load(library: Library) -> ctypes.CDLL:
    return ctypes.CDLL(str(compile_cache.build(library)))


def address(library: Library, symbol: str) -> int:
    """Where one of a kernel library's entry points is, for the binding to call."""
    return ctypes.cast(getattr(_load(library), symbol), ctypes.c_void_p).value or 0
