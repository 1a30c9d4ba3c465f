"""The few calls that differ between Paddle and torch. A framework is imported by whoever made the tensor."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

Tensor = Any  # paddle.Tensor or torch.Tensor


@functools.cache
def _framework_name(tensor_type: type) -> str:
    for name in ("paddle", "torch"):
        if name in sys.modules and issubclass(tensor_type, sys.modules[name].Tensor):
            return name
    raise TypeError(f"expected a Paddle or torch tensor, got {tensor_type.__module__}.{tensor_type.__name__}")


def _framework(like: Tensor) -> tuple[Any, Any]:
    """The module of a tensor's framework, and the tensor's device as that framework names it."""
    name = _framework_name(like.__class__)
    return sys.modules[name], like.place if name == "paddle" else like.device


def check_tensor(like: Tensor) -> None:
    _framework_name(like.__class__)


def empty(like: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    """An uninitialised tensor of `like`'s framework and device, from that framework's allocator."""
    framework, device = _framework(like)
    return framework.empty(shape, dtype=getattr(framework, dtype), device=device)


def zeros(like: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    framework, device = _framework(like)
    return framework.zeros(shape, dtype=getattr(framework, dtype), device=device)


def from_numpy(like: Tensor, array: Any) -> Tensor:
    """A copy of the array, in `like`'s framework and on its device."""
    framework, device = _framework(like)
    return framework.tensor(array, device=device)


def gpu_arch(like: Tensor, device_number: int) -> int:
    """The compute capability as one number: 90 for an H100."""
    framework, _ = _framework(like)
    cuda = framework.device.cuda if framework.__name__ == "paddle" else framework.cuda
    major, minor = cuda.get_device_capability(device_number)
    return int(major * 10 + minor)
