"""CUDA events and a side stream on the cache's GPU, from the driver.

Paddle makes its own on whichever GPU the thread last used. And in either framework, asking about one would
break a CUDA graph that another thread is capturing.
"""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from fd_attention.runtime import frameworks
from fd_attention.runtime.frameworks import Tensor

_NON_BLOCKING, _DISABLE_TIMING, _CAPTURE_MODE_RELAXED, _NOT_READY = 1, 2, 2, 600  # of cuda.h


class CudaError(RuntimeError):
    """The driver refused a call."""


class Event:
    """The end of the work now queued on `side`, or on the current stream of `like`'s framework and GPU."""

    def __init__(self, call: str, like: Tensor, side: "SideStream | None" = None) -> None:
        self._gpu, self._handle, self._passed = like.get_device(), c_void_p(), False
        cuda = frameworks.module_of(like).cuda  # ctypes takes its streams as they are
        stream = c_void_p(side.handle) if side else cuda.current_stream(f"cuda:{self._gpu}")
        with _on(self._gpu):
            _call("cuStreamIsCapturing", stream, byref(capturing := c_int()))
            if capturing.value:
                raise RuntimeError(
                    f"{call}: a CUDA graph is capturing the stream, and its replays would not repeat this "
                    "call. Make it outside the capture, as after each replay"
                )
            _call("cuEventCreate", byref(self._handle), _DISABLE_TIMING)
            weakref.finalize(self, _destroy, self._gpu, self._handle)
            _call("cuEventRecord", self._handle, stream)

    def has_passed(self) -> bool:
        """Any thread may ask."""
        if not self._passed:
            with _on(self._gpu):
                self._passed = _call("cuEventQuery", self._handle) != _NOT_READY
        return self._passed

    def wait(self) -> None:
        if not self._passed:
            with _on(self._gpu):
                _call("cuEventSynchronize", self._handle)
            self._passed = True


class SideStream:
    """One that runs beside every framework's streams."""

    def __init__(self, gpu: int) -> None:
        with _on(gpu):
            _call("cuStreamCreate", byref(stream := c_void_p()), _NON_BLOCKING)
        self._gpu, self.handle = gpu, stream.value or 0

    def wait_for(self, event: Event) -> None:
        with _on(self._gpu):
            _call("cuStreamWaitEvent", c_void_p(self.handle), event._handle, 0)

    def copy(self, target: int, source: int, size: int) -> None:
        """Between pinned host memory and the GPU's, in either direction."""
        with _on(self._gpu):
            _call("cuMemcpyAsync", c_void_p(target), c_void_p(source), c_size_t(size), c_void_p(self.handle))


side_stream = functools.cache(SideStream)


def _destroy(gpu: int, handle: c_void_p) -> None:
    with contextlib.suppress(CudaError), _on(gpu):  # a forked child has no CUDA, and nothing to free
        _call("cuEventDestroy_v2", handle)


@contextlib.contextmanager
def _on(gpu: int) -> Iterator[None]:
    """A block in which this thread's calls go to that GPU, and other streams' captures do not mind them."""
    with contextlib.ExitStack() as undo:
        _call("cuCtxPushCurrent_v2", _context(gpu))
        undo.callback(_call, "cuCtxPopCurrent_v2", byref(c_void_p()))
        mode = c_int(_CAPTURE_MODE_RELAXED)
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))
        undo.callback(_call, "cuThreadExchangeStreamCaptureMode", byref(mode))
        yield


@functools.cache
def _context(gpu: int) -> c_void_p:
    """The primary context, which is the one that the frameworks use."""
    _call("cuDeviceGet", byref(device := c_int()), gpu)
    _call("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), device)
    return context


def _call(function: str, *arguments: Any) -> int:
    status: int = getattr(_driver(), function)(*arguments)
    if status not in (0, _NOT_READY):
        _driver().cuGetErrorName(status, byref(name := c_char_p()))
        raise CudaError(f"{function} failed with {name.value.decode() if name.value else status}")
    return status


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
