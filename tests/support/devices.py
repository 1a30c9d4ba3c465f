"""Moves NumPy arrays to and from each framework and device that this machine has."""

import contextlib
import functools
import gc
import importlib
import importlib.util
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from quantisation import FP8

BF16, FP16, FP32 = np.dtype(ml_dtypes.bfloat16), np.dtype("float16"), np.dtype("float32")
_AVX512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx2", "fma", "f16c"}
_CPU_FEATURES = {
    "amx": _AVX512 | {"avx512_bf16", "amx_tile", "amx_bf16"},
    "avx512": _AVX512,
    "avx2": {"avx2", "fma", "f16c"},
    "portable": set(),
}


class Device:
    def __init__(self, framework, kernels):
        self.framework, self.kernels = framework, kernels
        self.is_gpu = kernels not in _CPU_FEATURES
        self.rounds_weights = self.is_gpu or kernels == "amx"  # of the softmax, to 16 bits
        # For the product's new tensors: each float, and each byte of any other dtype. None leaves them.
        self.poison = (float("nan"), 0xFF)

    def poisoned(self, tensor, dtype):
        if self.poison is None or 0 in tensor.shape:
            return tensor
        if dtype in ("float16", "bfloat16", "float32", "float64"):
            return self._filled(tensor, self.poison[0])
        if dtype == "float8_e4m3fn":
            return self._filled(tensor.view(self.framework.uint8), self.poison[1]).view(tensor.dtype)
        return self._filled(tensor, np.full(8, self.poison[1], np.uint8).view(dtype)[0].item())

    def assign(self, tensor, array):
        """Overwrites the tensor where it lies."""
        tensor.copy_(self.tensor(array))

    def capture(self, function):
        """Returns replay(), which gives the function's results. On the CPU that is the function itself."""
        return self._capture(function) if self.is_gpu else function


class TorchDevice(Device):
    def tensor(self, array, host=False):
        torch, array = self.framework, np.array(array, order="C")
        if array.dtype == BF16:
            tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        elif array.dtype == FP8:
            tensor = torch.from_numpy(array.view(np.uint8)).view(torch.float8_e4m3fn)
        else:
            tensor = torch.from_numpy(array)
        return tensor.to("cuda" if self.is_gpu and not host else "cpu", copy=True)

    def numpy(self, tensor):
        torch, tensor = self.framework, tensor.to("cpu", copy=True)
        if tensor.dtype == torch.float8_e4m3fn:
            return tensor.view(torch.uint8).numpy().view(FP8)
        return (
            tensor.view(torch.int16).numpy().view(BF16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
        )

    def synchronize(self):
        if self.is_gpu:
            self.framework.cuda.synchronize()

    def delay(self):
        """Queues about 50 ms of work."""
        self.framework.cuda._sleep(100_000_000)

    @contextlib.contextmanager
    def busy_side_stream(self):
        """Runs the block on a new stream, behind a delay."""
        cuda = self.framework.cuda
        cuda.synchronize()
        with cuda.stream(cuda.Stream()):
            self.delay()
            yield
        cuda.synchronize()

    def uninitialised(self, shape):
        return self.framework.empty(shape, dtype=self.framework.float16, device="cuda")

    def release_memory(self):
        self.framework.cuda.empty_cache()

    def _filled(self, tensor, value):
        return tensor.fill_(value)

    def _capture(self, function):
        if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING"):  # as under memcheck
            pytest.skip("only torch's caching allocator can allocate in a capture")
        cuda = self.framework.cuda
        graph, stream = cuda.CUDAGraph(), cuda.Stream()
        cuda.synchronize()
        with cuda.stream(stream):
            return _captured(self, graph, function)


class PaddleDevice(Device):
    def tensor(self, array, host=False):
        paddle, array = self.framework, np.array(array, order="C")
        place = paddle.CUDAPlace(0) if self.is_gpu and not host else paddle.CPUPlace()
        if array.dtype == FP8:
            codes = paddle.to_tensor(array.view(np.uint8), place=place)
            return codes.view(paddle.float8_e4m3fn)
        return paddle.to_tensor(array.view(np.uint16) if array.dtype == BF16 else array, place=place)

    def numpy(self, tensor):
        if tensor.dtype == self.framework.float8_e4m3fn:
            return np.array(tensor.numpy()).view(FP8)
        array = tensor.clone().numpy()
        return array.view(BF16) if array.dtype == np.uint16 else array

    def synchronize(self):
        if self.is_gpu:
            self.framework.device.synchronize()

    def delay(self):
        """Queues 4 TFLOP of work."""
        slow = self.framework.zeros([4096, 4096], "float32")
        for _ in range(30):
            slow = slow @ slow

    @contextlib.contextmanager
    def busy_side_stream(self):
        """Runs the block on a new stream, behind a delay."""
        paddle = self.framework
        self.synchronize()
        self._stream = paddle.cuda.Stream()  # it must outlive the tensors made on it
        with paddle.cuda.stream(self._stream):
            self.delay()
            yield
        self.synchronize()

    def uninitialised(self, shape):
        return self.framework.empty(shape, dtype="float16", device="gpu:0")

    def release_memory(self):
        self.framework.device.cuda.empty_cache()

    def _filled(self, tensor, value):
        # fill_ refuses NaN.
        return self.framework.full(tensor.shape, value, tensor.dtype, device=tensor.place)

    def _capture(self, function):
        """Paddle captures its own stream, as FastDeploy does."""
        graph = importlib.import_module("paddle.device.cuda.graphs").CUDAGraph()
        return _captured(self, graph, function)


def _captured(device, graph, function):
    # Warmed up on the capturing stream, where a reused plan would go unnoticed most easily.
    function()
    function()
    device.synchronize()
    gc.disable()  # collecting an earlier test's graph would break the capture
    graph.capture_begin()
    try:
        results = function()
    finally:
        graph.capture_end()
        gc.enable()

    def replay():
        graph.replay()
        return results

    return replay


def _gpu_kernels(framework):
    cuda = framework.cuda if framework.__name__ == "torch" else framework.device.cuda
    capability = tuple(cuda.get_device_capability(0)) if cuda.device_count() else (0, 0)
    return ["sm90"] * (capability == (9, 0)) + ["sm80"] * (capability >= (8, 0))


def available_devices():
    """Makers of devices by test id. The first framework gets every CPU family, a second only the best."""
    features = set(Path("/proc/cpuinfo").read_text().split())
    cpu_kernels = [name for name, needs in _CPU_FEATURES.items() if needs <= features]
    devices = {}
    for name, kind in (("paddle", PaddleDevice), ("torch", TorchDevice)):
        if importlib.util.find_spec(name):
            framework = importlib.import_module(name)
            for kernels in (cpu_kernels[:1] if devices else cpu_kernels) + _gpu_kernels(framework):
                devices[f"{name}-{kernels}"] = functools.partial(kind, framework, kernels)
    if not devices:
        raise pytest.UsageError("the tests need paddlepaddle or torch")
    return devices
