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


def empty(like: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    """An uninitialised tensor of `like`'s framework and device, from that framework's allocator."""
    name = _framework_name(type(like))
    framework = sys.modules[name]
    device = like.place if name == "paddle" else like.device
    return framework.empty(shape, dtype=getattr(framework, dtype), device=device)


def gpu_arch(like: Tensor, device_number: int) -> int:
    """The compute capability as one number: 90 for an H100."""
    name = _framework_name(type(like))
    cuda = sys.modules[name].device.cuda if name == "paddle" else sys.modules[name].cuda
    major, minor = cuda.get_device_capability(device_number)
    return int(major * 10 + minor)
