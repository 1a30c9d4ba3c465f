"""The few calls that differ between Paddle and torch. A framework is imported by whoever made the tensor."""

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

Tensor = Any  # paddle.Tensor or torch.Tensor
_constants: dict[tuple[Any, ...], Tensor] = {}
_constant_numbers = itertools.count()


@functools.cache
def _framework_name(tensor_type: type) -> str:
    """tvm-ffi's are the views that Paddle's tensors are inside the op of a static graph."""
    for name in ("paddle", "torch", "tvm_ffi"):
        if name in sys.modules and issubclass(tensor_type, sys.modules[name].Tensor):
            return name
    if tensor_type is getattr(sys.modules.get("paddle.pir"), "Value", None):  # of a graph under construction
        return "paddle"
    raise TypeError(f"expected a Paddle or torch tensor, got {tensor_type.__module__}.{tensor_type.__name__}")


def _framework(like: Tensor) -> tuple[Any, Any]:
    """The module of a tensor's framework, and the tensor's device as that framework names it."""
    name = _framework_name(like.__class__)
    if name != "paddle":
        return sys.modules[name], like.device
    return sys.modules[name], like.place if isinstance(like, sys.modules[name].Tensor) else None


def module_of(like: Tensor) -> Any:
    """For the functions that Paddle and torch have under one name."""
    return _framework(like)[0]


def check_tensor(like: Tensor) -> None:
    _framework_name(like.__class__)


def dtype_name(owner: Any) -> str:
    """The name of a tensor's, an array's or a config's dtype, without its framework's."""
    return str(getattr(owner, "dtype", None)).rpartition(".")[2]


def empty(like: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    """An uninitialised tensor of `like`'s framework and device, from that framework's allocator."""
    name = _framework_name(like.__class__)
    if name == "torch":  # naming the device, or passing the sizes as one tuple, takes half as long again
        sizes: Sequence[Any] = shape or [()]
        return like.new_empty(*sizes, dtype=getattr(sys.modules["torch"], dtype))
    if name == "tvm_ffi":
        return sys.modules[name].get_global_func("fd_attention.static.empty")(like, shape, dtype)
    return allocator(like, shape, dtype)()


def allocator(like: Tensor, shape: Sequence[int], dtype: str) -> Callable[[], Tensor]:
    """empty() with its arguments bound, for a result that every layer of a step allocates."""
    name = _framework_name(like.__class__)
    if name == "paddle":  # paddle.empty() takes three times as long to parse its arguments as to call this
        paddle = sys.modules[name]
        return functools.partial(paddle._C_ops.empty, list(shape), getattr(paddle, dtype), like.place)
    if name == "torch":
        return functools.partial(_no_elements(like.device, dtype).new_empty, *shape)
    return functools.partial(empty, like, shape, dtype)


@functools.cache
def _no_elements(device: Any, dtype: str) -> Tensor:
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=getattr(torch, dtype), device=device)


def zeros(like: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    framework, device = _framework(like)
    return framework.zeros(shape, dtype=getattr(framework, dtype), device=device)


def host_bytes(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Uninitialised uint8 on the host, and pinned if `like` is on a GPU."""
    framework, device = _framework(like)
    if not on_gpu(like):
        return empty(like, shape, "uint8")
    device = device if is_paddle(like) else "cpu"  # Paddle names the GPU that it is pinned for
    return framework.empty(list(shape), dtype=framework.uint8, device=device, pin_memory=True)


def full(like: Tensor, shape: Sequence[int], value: float) -> Tensor:
    """In float32."""
    framework, device = _framework(like)
    return framework.full(shape, value, dtype=framework.float32, device=device)


def as_float32(tensor: Tensor) -> Tensor:
    return tensor.astype("float32") if is_paddle(tensor) else tensor.float()


def arange(like: Tensor, count: int) -> Tensor:
    framework, device = _framework(like)
    return framework.arange(count, dtype=framework.int32, device=device)


def from_numpy(like: Tensor, array: Any, host: bool = False) -> Tensor:
    """A copy of the array, in `like`'s framework, and on its device or else the host.

    An upload takes its turn on that device's current stream.
    """
    framework, device = _framework(like)
    if host or not (is_paddle(like) and on_gpu(like)):
        return framework.tensor(array, device="cpu" if host else device)
    # paddle.tensor() copies on the legacy stream, which overtakes the kernels on a stream_guard's that still
    # read the memory's last tenant. It also puts an array of one element on the default device.
    if is_capturing(like):
        raise ValueError(
            "a CUDA graph cannot capture an upload from the host: make a step's metadata, and run the model "
            "once, before the capture"
        )
    source = framework.tensor(array, device="cpu")  # pageable, so CUDA has staged it when copy_() returns
    target = allocator(like, source.shape, dtype_name(source))()
    target.copy_(source, False)
    return target


def constant(like: Tensor, make: Callable[..., Any], *arguments: Any) -> Tensor:
    """The array make(*arguments) on `like`'s device. It is uploaded once, and kept for graphs."""
    framework, device = _framework(like)
    if device is None:  # the graph takes it as a parameter
        with framework.base.dygraph.guard():
            return constant(framework.zeros([0]), make, *arguments)
    key = (str(framework), str(device), make, arguments)
    if key not in _constants:
        tensor = from_numpy(like, make(*arguments))
        if is_paddle(like) and on_gpu(like):  # any stream may read it. torch's upload has waited already
            framework.device.current_stream(f"gpu:{device.gpu_device_id()}").synchronize()
        if is_paddle(like):  # a static graph tells its parameters apart by name
            tensor.name = f"fd_attention_constant_{next(_constant_numbers)}"
        _constants.setdefault(key, tensor)
    return _constants[key]


# These two copy between dense matrices of one dtype, as integers: Paddle has few kernels for narrow floats.
def copy_columns(target: Tensor, source: Tensor, count: int) -> None:
    uint8, size = _framework(target)[0].uint8, count * target.element_size()
    if target.shape[0]:  # Paddle cannot view an empty matrix
        target.view(uint8)[:, :size] = source.view(uint8)[:, :size]


def copy_rows(target: Tensor, source: Tensor, chosen: Tensor) -> None:
    """`chosen` is bool [rows]. A row's size is a multiple of 4 bytes."""
    framework, _ = _framework(target)
    words = target.view(framework.int32)
    words[:] = framework.where(chosen[:, None], source.view(framework.int32), words)


def count_writes(tensor: Tensor) -> int:
    """The writes in place that its framework has counted. Each misses some, such as Paddle's copy_()."""
    if is_paddle(tensor):
        return int(tensor.inplace_version)
    return 0 if tensor.is_inference() else int(tensor._version)


def is_paddle(tensor: Tensor) -> bool:
    return _framework_name(tensor.__class__) == "paddle"


def on_gpu(tensor: Tensor) -> bool:
    """A graph under construction is for the default device."""
    framework, place = _framework(tensor)
    if framework.__name__ != "paddle":
        return bool(tensor.is_cuda)
    return bool(framework.get_device().startswith("gpu") if place is None else place.is_gpu_place())


def is_capturing(like: Tensor) -> bool:
    """Whether `like` is on a GPU and its framework is capturing a CUDA graph. This loads no kernels."""
    return on_gpu(like) and module_of(like).cuda.is_current_stream_capturing()


def _cuda(framework: Any) -> Any:
    return framework.device.cuda if framework.__name__ == "paddle" else framework.cuda


def gpu_arch(like: Tensor, device_number: int) -> int:
    """The compute capability as one number: 90 for an H100."""
    name = "torch" if _framework_name(like.__class__) == "torch" else "paddle"
    major, minor = _cuda(sys.modules[name]).get_device_capability(device_number)
    return int(major * 10 + minor)


def current_gpu_arch() -> int:
    """That of the current GPU of Paddle, or else of torch, whichever is imported. 0 if there is none."""
    for name in ("paddle", "torch"):
        if name in sys.modules and _cuda(sys.modules[name]).device_count():
            major, minor = _cuda(sys.modules[name]).get_device_capability()
            return int(major * 10 + minor)
    return 0
