"""Runs a file of FastDeploy's own tests, with its attention ops replaced by ours."""

import os

import binding
import compiled_ops
import paddle
import paddle.incubate.nn.functional as fused
import pytest

_GPU_FLAG = "FLAGS_flash_attn_version"
_NARROW = ("float16", "bfloat16")
# What the tests' references call, and Paddle's CPU build may lack in 16 bits.
_REFERENCE_OPS = """
    abs add divide einsum matmul max multiply rand randn softmax tile tril triu uniform where
    __add__ __matmul__ __mul__ __neg__ __rmul__ __rtruediv__ __sub__ __truediv__
"""


def run(path, sizes):
    """Returns, by test: its outcome, the message of a failure or a skip, and those of our ops that it called.

    `sizes` are attributes of the test classes, which keep these values whatever setUp() assigns.
    """
    _run_gpu_tests_on_the_cpu()
    session = _Session(sizes, binding.bind())
    # FastDeploy's conftest.py kills processes to free ports.
    options = ["--noconftest", "-c", os.devnull, "-p", "no:cacheprovider", "--import-mode=importlib"]
    status = pytest.main([*options, "--rootdir", os.path.dirname(path), "--tb=short", path], [session])
    assert status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), status
    return session.results


class _Session:
    def __init__(self, sizes, called):
        self.sizes, self.called, self.results = sizes, called, {}

    def pytest_runtest_setup(self, item):
        self.called.clear()
        for name, value in self.sizes.items():
            setattr(item.cls, name, property(lambda _, value=value: value, lambda *_: None))

    def pytest_runtest_logreport(self, report):
        name = report.nodeid.partition("::")[2]
        # A test's own report must not hide a subtest's failure.
        if not report.passed or (report.when == "call" and name not in self.results):
            message = report.longrepr.reprcrash.message if report.failed else str(report.longrepr)
            self.results[name] = {"outcome": report.outcome, "message": message, "ops": sorted(self.called)}


def _run_gpu_tests_on_the_cpu():
    set_flags = paddle.set_flags
    paddle.set_flags = lambda flags: set_flags({name: flags[name] for name in flags.keys() - {_GPU_FLAG}})
    paddle.CUDAPlace = lambda _: paddle.CPUPlace()
    paddle.set_device = paddle.device.set_device = lambda _: paddle.CPUPlace()
    fused.fused_rms_norm = compiled_ops.rms_norm
    for owner in (paddle, paddle.Tensor, paddle.nn.functional):
        for name in _REFERENCE_OPS.split():
            if hasattr(owner, name):
                setattr(owner, name, _in_float32(getattr(owner, name)))


def _in_float32(function):
    """Computes in float32 and rounds the result, as a GPU's 16-bit kernels do."""

    def call(*args, **keywords):
        narrow = []

        def widen(value):
            is_tensor = isinstance(value, paddle.Tensor)
            dtype = value.dtype if is_tensor else value
            if not isinstance(dtype, str | paddle.dtype) or str(dtype).removeprefix("paddle.") not in _NARROW:
                return value
            narrow.append(dtype)
            return value.astype("float32") if is_tensor else "float32"

        result = function(*map(widen, args), **{name: widen(value) for name, value in keywords.items()})
        return result.astype(narrow[0]) if narrow else result

    return call
