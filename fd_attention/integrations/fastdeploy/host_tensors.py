"""Moves the ops' small int32 tensors between NumPy and their framework."""

import ctypes
import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fd_attention.core.checks import INT32_MAX, Arguments, describe, whole_number
from fd_attention.runtime import native
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.kernels import is_capturing
from fd_attention.runtime.specs import read_specs

Integers = NDArray[np.int64]


def count_entries(arguments: Arguments, name: str, least: int = 0, dtype: str = "int32") -> int:
    """Of a dense tensor of any shape."""
    count = math.prod(arguments[name].shape)
    arguments.expect_dense(name, count, dtype)
    if count < least:
        raise arguments.error(f"{name} has {count} entries, but needs at least {least}")
    return count


def read(call: str, **tensors: Tensor) -> list[Integers]:
    """Flat copies, which wait for the device. Each is cut to the size of the first."""
    arguments = describe(call, **tensors)
    first, like = next(iter(tensors.items()))
    size = count_entries(arguments, first)
    for name in tensors:
        count_entries(arguments, name, size)
    if is_capturing(arguments.device, like):
        raise RuntimeError(f"{call} reads {first} on the host, which a CUDA graph cannot capture")
    return [tensor.cpu().numpy().reshape(-1)[:size].astype(np.int64) for tensor in tensors.values()]


def read_lengths(call: str, new: Tensor, prompt: Tensor, cached: Tensor) -> list[Integers]:
    tensors = {"seq_lens_this_time": new, "seq_lens_encoder": prompt, "seq_lens_decoder": cached}
    arrays = read(call, **tensors)
    for name, array in zip(tensors, arrays, strict=True):
        if (bad := np.flatnonzero((array < 0) | (array >= 2**30))).size:
            raise ValueError(f"{call}: {name}[{bad[0]}] is {array[bad[0]]}, but must be from 0 to 2**30 - 1")
    return arrays


def host_view(call: str, name: str, tensor: Tensor, entries: int, dtype: str = "int32") -> NDArray[Any]:
    """The first entries of a tensor in host memory, in place. No stream is involved, even if it is pinned."""
    _check_host(call, name, native.binding().describe(tensor), entries, dtype)
    return np.asarray((getattr(ctypes, f"c_{dtype}") * entries).from_address(tensor.data_ptr()), dtype)


@functools.lru_cache(maxsize=256)
def _check_host(call: str, name: str, records: bytes, entries: int, dtype: str) -> None:
    spec = read_specs(call, records, {name: name}).get(name)
    if spec and spec.device.kind == "cuda":
        raise ValueError(f"{call}: {name} is on {spec.device}, but must be in host memory")
    count_entries(Arguments(call, records, name, spec.device if spec else None), name, entries, dtype)


def count_of(call: str, name: str, value: Any, low: int = 0) -> int:
    """A number that FastDeploy passes either as it is or as a tensor of one entry."""
    return whole_number(call, name, value.item() if hasattr(value, "item") else value, low)


def max_lengths(new: Integers, prompt: Integers, cached: Integers) -> Integers:
    """The six entries of max_len_tensor_cpu."""
    total, live = cached + new, new > 0
    columns = (new, prompt, cached, total[live], cached[live & (prompt <= 0)], total[live & (cached > 0)])
    return np.array([min(column.max(initial=0), INT32_MAX) for column in columns], np.int64)
