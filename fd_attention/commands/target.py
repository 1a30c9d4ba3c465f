"""A framework and one of its devices, as the commands use them."""

import contextlib
import importlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fd_attention.integrations.fastdeploy.backend import FlashAttentionBackend
from fd_attention.runtime import frameworks, native, settings
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.kernels import choose_family, gpu_families
from fd_attention.runtime.specs import Device

FRAMEWORKS = ("paddle", "torch")
_REMEDIES = {
    "paddle": "Run `pip install paddlepaddle`, or for a GPU install paddlepaddle-gpu from Paddle's site",
    "torch": "Run `pip install torch`",
}


class Target:
    """The CPU, or the first visible GPU."""

    def __init__(self, framework: Any, is_gpu: bool) -> None:
        self.framework, self.is_gpu, self.is_paddle = framework, is_gpu, framework.__name__ == "paddle"
        self._like = framework.zeros([1], device="cuda:0" if is_gpu else "cpu")
        self.arch = frameworks.gpu_arch(self._like, 0) if is_gpu else 0
        self._stream = framework.cuda.Stream() if is_gpu else None  # it must outlive the tensors made on it

    def __str__(self) -> str:
        device = f"{self.framework.cuda.get_device_name(0)} (sm_{self.arch})" if self.is_gpu else "the CPU"
        return f"{self.framework.__name__} on {device}"

    def families(self) -> list[str]:
        return gpu_families(self.arch) if self.is_gpu else native.binding().cpu_kernels

    def chosen_family(self) -> str:
        return choose_family(
            Device("cuda" if self.is_gpu else "cpu", 0), self.arch, settings.forced_kernels()
        )

    def tensor(self, array: Any, dtype: str) -> Tensor:
        return frameworks.from_numpy(self._like, np.asarray(array)).to(getattr(self.framework, dtype))

    def numpy(self, tensor: Tensor) -> NDArray[np.float64]:
        return np.asarray(tensor.to(self.framework.float32).cpu().numpy(), np.float64)

    def synchronize(self) -> None:
        if self.is_gpu:
            self.framework.cuda.synchronize()

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[None]:
        self.synchronize()
        with self.framework.cuda.stream(self._stream):
            yield
            self.synchronize()

    def capture(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """A CUDA graph's replay(), and the result that it fills. The function has run before."""
        graphs = importlib.import_module("paddle.device.cuda.graphs" if self.is_paddle else "torch.cuda")
        graph = graphs.CUDAGraph()
        # Paddle captures its own stream, as FastDeploy does. torch's default stream cannot be captured.
        with contextlib.nullcontext() if self.is_paddle else self.side_stream():
            graph.capture_begin()
            try:
                return graph.replay, function()
            finally:
                graph.capture_end()


def find_targets(names: list[str] | None) -> list[Target]:
    """Of these frameworks, or else of all that are installed. A framework's GPU comes before its CPU."""
    installed = [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
    if missing := [name for name in names or installed or FRAMEWORKS[:1] if name not in installed]:
        raise ValueError(f"{missing[0]} is not installed. {_REMEDIES[missing[0]]}")
    targets = []
    for framework in map(importlib.import_module, names or installed):
        targets += [Target(framework, True)] if framework.cuda.device_count() else []
        targets.append(Target(framework, False))
    return targets


@contextlib.contextmanager
def variable(name: str, value: str) -> Iterator[None]:
    """Sets an environment variable of ours, for which empty is the same as unset."""
    before, os.environ[name] = os.environ.get(name, ""), value
    try:
        yield
    finally:
        os.environ[name] = before


def new_backend(heads: int, kv_heads: int, head_dim: int, page_size: int) -> FlashAttentionBackend:
    config = SimpleNamespace(model_config=None, cache_config=SimpleNamespace(block_size=page_size))
    return FlashAttentionBackend(config, kv_heads, heads, head_dim)
