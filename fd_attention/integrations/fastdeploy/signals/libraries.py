"""The two libraries of custom_ops/signals/, and their functions' types."""

import ctypes
import dataclasses
import functools
from ctypes import c_char_p, c_double, c_int, c_void_p
from typing import Any

from fd_attention.runtime import compile_cache, libraries
from fd_attention.runtime.libraries import Library

# The result, then the arguments.
_BOTH: dict[str, tuple[Any, ...]] = {
    "fda_begin_step": (c_char_p, c_int, c_void_p, c_void_p, c_int, c_int, c_void_p, c_void_p, c_int),
    "fda_land_layer": (c_char_p, c_int, c_void_p, c_int, c_void_p, c_int),
}
_GPU: dict[str, tuple[Any, ...]] = {
    "fda_withhold": (c_char_p, c_int, c_void_p, c_void_p, c_int, c_int, c_void_p, c_int),
}
_HOST: dict[str, tuple[Any, ...]] = {
    "fda_new_outbox": (c_void_p,),
    "fda_ring_bytes": (c_int,),
    "fda_reserve": (c_void_p, c_void_p, c_void_p, c_int),
    "fda_post": (None, c_void_p, c_void_p, c_int, c_int, c_int, c_void_p, c_void_p),
    "fda_deliver": (c_double, c_void_p),
    "fda_take_failure": (c_int, c_void_p),
}


def library(arch: int) -> Library:
    """The kernels for a GPU's architecture, or for 0 the host's library, which a GPU needs too."""
    if not arch:
        return Library("signals", "c++", ("signals/outbox.cc",), ("-pthread",))
    return dataclasses.replace(
        libraries.gpu_common(arch), name=f"signals_sm{arch}", sources=("signals/device.cu",)
    )


@functools.cache
def load(arch: int) -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(compile_cache.build(library(arch))))
    for name, (result, *arguments) in (_BOTH | (_GPU if arch else _HOST)).items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded
