"""What a check needs to know of a tensor, whichever framework made it."""

import struct
from typing import NamedTuple

# The record that describe() in custom_ops/binding.cc writes, and DLPack's codes.
_MAX_AXES = 6
_RECORD = struct.Struct(f"{6 + 2 * _MAX_AXES}q")
_NONE, _NOT_A_TENSOR = -1, -2
_DTYPE_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_DEVICE_KINDS = {1: "cpu", 2: "cuda", 3: "pinned host memory"}


class Device(NamedTuple):
    kind: str
    number: int

    def __str__(self) -> str:
        return f"cuda:{self.number}" if self.kind == "cuda" else self.kind


class Spec(NamedTuple):
    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; 0 on an axis of size 1
    dtype: str
    item_bytes: int
    device: Device
    misalignment_bytes: int  # past a 16-byte boundary


def read_specs(call: str, records: bytes, names: str) -> dict[str, Spec]:
    """The described arguments by their space-separated names. Those that were None are left out."""
    specs = {}
    for name, record in zip(names.split(), _RECORD.iter_unpack(records), strict=True):
        ndim, code, bits, device_kind, device_number, misalignment, *axes = record
        if ndim == _NOT_A_TENSOR:
            raise TypeError(f"{call}: {name} must be a Paddle or torch tensor")
        if ndim > _MAX_AXES:
            raise ValueError(f"{call}: {name} has {ndim} axes, which is too many")
        if ndim != _NONE:
            specs[name] = Spec(
                name,
                tuple(axes[:ndim]),
                tuple(axes[_MAX_AXES : _MAX_AXES + ndim]),
                f"{_DTYPE_KINDS.get(code, 'float')}{bits}",
                bits // 8,
                Device(_DEVICE_KINDS.get(device_kind, f"DLPack device {device_kind}"), device_number),
                misalignment,
            )
    return specs
