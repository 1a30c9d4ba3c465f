"""Refuses a result that shares memory with what its kernel reads."""

import functools
from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

from fd_attention.runtime import native
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.specs import Spec, read_specs


def check_apart(call: str, name: str, out: Tensor, inputs: Mapping[str, Tensor], twin: str = "") -> None:
    """`out` may lie row for row on the input that `twin` names. Inputs may be None."""
    inputs = {key: tensor for key, tensor in inputs.items() if tensor is not None}
    out_spec, *specs = _specs(call, native.binding().describe(out, *inputs.values()), (name, *inputs))
    start = out.data_ptr()
    for spec, tensor in zip(specs, inputs.values(), strict=True):
        if spec is None or out_spec is None:
            continue
        (theirs, their_bytes), (ours, our_bytes) = spec, out_spec
        offset = tensor.data_ptr() - start
        if not -their_bytes < offset < our_bytes:
            continue
        if theirs.name == twin and not offset and theirs.strides == ours.strides:
            continue
        if np.shares_memory(_outline(start, ours), _outline(start + offset, theirs)):
            remedy = f"Pass {twin} itself, or" if theirs.name == twin else "Pass"
            raise ValueError(f"{call}: {name} overlaps {theirs.name}. {remedy} memory of its own")


@functools.lru_cache(maxsize=1024)
def _specs(call: str, records: bytes, names: tuple[str, ...]) -> list[tuple[Spec, int] | None]:
    """Each tensor that has elements, and the bytes that it spans."""
    specs = read_specs(call, records, {name: name for name in names})
    return [(spec, _span(spec)) if (spec := specs.get(name)) and all(spec.shape) else None for name in names]


def _span(spec: Spec) -> int:
    last = sum((size - 1) * stride for size, stride in zip(spec.shape, spec.strides, strict=True))
    return (last + 1) * spec.item_bytes


def _outline(address: int, spec: Spec) -> NDArray[np.void]:
    """An array for its addresses alone, which may be a GPU's."""
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{spec.item_bytes}",
        "shape": spec.shape,
        "strides": tuple(stride * spec.item_bytes for stride in spec.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
