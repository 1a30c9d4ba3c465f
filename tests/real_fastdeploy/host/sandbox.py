"""Lets a FastDeploy source tree import on Paddle's CPU build, with no network. Call enter() before it does.

Left alone, FastDeploy looks up the host's address and reports its usage.
"""

import importlib.abc
import importlib.machinery
import os
import socket
import sys
import types
from pathlib import Path
from unittest import mock

OPS = "fastdeploy.model_executor.ops.gpu"
# What FastDeploy imports and attention never uses.
_UNUSED = """
    aistudio_sdk cupy cv2 datasets decord etcd3 fast_dataindex flashinfer gunicorn jieba modelscope moviepy
    opentelemetry orjson p2pstore paddlecodec pynvml sklearn torchcodec triton visualdl xlwt
"""
_BASE_CLASSES = ("Error", "Exporter", "Generator", "Handler", "Interface", "Processor")
_NETWORK = ("bind", "connect", "getaddrinfo", "gethostbyaddr", "gethostbyname", "sendto")


def enter(tree, work):
    """FastDeploy keeps its logs and other files in `work`."""
    folders = {name: Path(work, name) for name in ("FD_LOG_DIR", "FD_CONFIG_ROOT", "PPNLP_HOME")}
    folders["PROMETHEUS_MULTIPROC_DIR"] = Path(work, "metrics")
    for name, folder in folders.items():
        folder.mkdir(parents=True, exist_ok=True)
        os.environ[name] = str(folder)
    os.environ.update(DO_NOT_TRACK="1", FD_USAGE_STATS_SERVER="", FD_TRACE="off", HF_HUB_OFFLINE="1")
    sys.addaudithook(_refuse_network)
    socket.gethostbyname = lambda name: "127.0.0.1"
    _pretend_to_have_a_gpu()
    sys.meta_path.insert(0, _Finder(Path(work, "nothing")))
    sys.path.insert(0, str(tree))


def set_capability(major, minor=0):
    """Of the GPU that FastDeploy believes it has."""
    import paddle

    card = types.SimpleNamespace(
        major=major, minor=minor, name="none", multi_processor_count=132, total_memory=80 << 30
    )
    paddle.device.get_device_properties = paddle.device.cuda.get_device_properties = lambda *_: card
    paddle.device.cuda.get_device_capability = lambda *_: (major, minor)


def _refuse_network(event, _):
    if event.startswith("socket.") and event.removeprefix("socket.") in _NETWORK:
        raise OSError(f"{event} is off in this test")


def _pretend_to_have_a_gpu():
    import compiled_ops
    import paddle
    import paddle.incubate.nn.functional as fused

    def nothing(*_, **__):
        pass

    event = type("Event", (), dict.fromkeys(("__init__", "record", "synchronize", "wait"), nothing))
    for module in (paddle.device, paddle.device.cuda):
        module.Event, module.synchronize, module.empty_cache = event, nothing, nothing
    paddle.device.cuda.create_event = event
    paddle.Tensor.cuda = paddle.Tensor.pin_memory = lambda tensor, *_, **__: tensor
    paddle.version.cuda_archs = lambda: [90]
    set_capability(9)
    fused.fused_rms_norm = compiled_ops.rms_norm
    fused.fused_bias_act = paddle.nn.functional.swiglu = compiled_ops.swiglu


class _Hollow(types.ModuleType):
    """A package that has every name."""

    __version__ = "3.0.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(
            self, name, type(name, (Exception,), {}) if name.endswith(_BASE_CLASSES) else mock.MagicMock()
        )
        return getattr(self, name)


class _CompiledOps(types.ModuleType):
    """An op is looked up when it is called, so that stock attention's import, and fail if they ever run."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def op(*args, **keywords):
            function = getattr(sys.modules["compiled_ops"], name, None)
            if function is None:
                raise NotImplementedError(f"FastDeploy called its compiled op {name}")
            return function(*args, **keywords)

        op.__name__ = name
        return op


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, empty_folder):
        self._empty_folder = str(empty_folder)

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in _UNUSED.split() or f"{name}.".startswith(f"{OPS}."):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        if name == "fastdeploy.platforms":
            return _as_cuda(importlib.machinery.PathFinder.find_spec(name, path))
        return None

    def create_module(self, spec):
        return (_CompiledOps if spec.name == OPS else _Hollow)(spec.name)

    def exec_module(self, module):
        module.__path__ = [self._empty_folder]


def _as_cuda(spec):
    """Makes FastDeploy's own CUDA platform the current one, as soon as it is defined."""
    execute = spec.loader.exec_module

    def execute_and_choose(module):
        execute(module)
        platform = module.CUDAPlatform
        platform.available = platform.is_cuda = platform.is_cuda_alike = lambda *_: True
        platform.is_cpu = lambda _: False
        module._current_platform = platform()

    spec.loader.exec_module = execute_and_choose
    return spec
