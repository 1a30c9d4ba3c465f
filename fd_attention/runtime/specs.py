"""What a check needs to know of a tensor, whichever framework made it."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

# What describe() in custom_ops/binding.cc writes in place of a tensor's axes, and DLPack's codes.
_NONE, _NOT_A_TENSOR = -1, -2
_DTYPES = {0: "int{}", 1: "uint{}", 4: "bfloat{}", 5: "complex{}", 6: "bool", 10: "float8_e4m3fn"}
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


def read_specs(call: str, records: bytes, names: Mapping[str, str]) -> dict[str, Spec]:
    """The described arguments by field, given each one's name in order. Those that were None are left out."""
    words, specs = iter(memoryview(records).cast("q")), {}
    for field, name in names.items():
        ndim = next(words)
        if ndim == _NOT_A_TENSOR:
            raise TypeError(f"{call}: {name} must be a Paddle or torch tensor")
        if ndim != _NONE:
            code, bits, device_kind, device_number, misalignment, *axes = itertools.islice(
                words, 5 + 2 * ndim
            )
            specs[field] = Spec(
                name,
                tuple(axes[::2]),
                tuple(axes[1::2]),
                _DTYPES.get(code, "float{}").format(bits),
                bits // 8,
                Device(_DEVICE_KINDS.get(device_kind, f"DLPack device {device_kind}"), device_number),
                misalignment,
            )
    return specs
