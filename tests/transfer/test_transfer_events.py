"""The events that order a transfer after the cache's stream: on a stand-in for CUDA, and on a real GPU."""

import contextlib
import ctypes
import gc
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from fd_attention.runtime import cuda_driver
from fd_attention.transfer import CacheLayout, Receiver, Sender

PATIENCE = 20
ERRORS = {
    "INVALID_CONTEXT": 201, "INVALID_HANDLE": 400, "NOT_READY": 600, "STREAM_CAPTURE_UNSUPPORTED": 900,
    "CAPTURED_EVENT": 907,
}  # fmt: skip
HIGH = 1 << 40  # handles do not fit a C int


class Thread(threading.local):
    def __init__(self):
        self.contexts, self.mode = [], 0


class Cuda:
    """The rules of cuda.h for two GPUs with a stream each. Its functions are called through C."""

    def __init__(self):
        self.thread, self.events, self.numbers = Thread(), {}, itertools.count(2 * HIGH)
        self.busy, self.capturing, self.capture_is_broken = set(), None, False
        self.names = {code: f"CUDA_ERROR_{name}".encode() for name, code in ERRORS.items()}
        number, handle = ctypes.c_int, ctypes.c_void_p
        numbers, handles = ctypes.POINTER(number), ctypes.POINTER(handle)
        signatures = {
            "cuGetErrorName": (number, ctypes.POINTER(ctypes.c_char_p)),
            "cuDeviceGet": (numbers, number),
            "cuDevicePrimaryCtxRetain": (handles, number),
            "cuCtxPushCurrent_v2": (handle,),
            "cuCtxPopCurrent_v2": (handles,),
            "cuThreadExchangeStreamCaptureMode": (numbers,),
            "cuStreamIsCapturing": (handle, numbers),
            "cuEventCreate": (handles, number),
            "cuEventRecord": (handle, handle),
            "cuEventQuery": (handle,),
            "cuEventDestroy_v2": (handle,),
        }
        self.callbacks = {
            name: ctypes.CFUNCTYPE(number, *types)(lambda *a, f=name: ERRORS.get(getattr(self, f)(*a), 0))
            for name, types in signatures.items()
        }
        # Like a library's symbols, these know nothing of their arguments.
        self.library = SimpleNamespace(
            **{
                name: ctypes.CDLL(None)._FuncPtr(ctypes.cast(f, handle).value)
                for name, f in self.callbacks.items()
            }
        )

    def cuGetErrorName(self, code, name):
        name[0] = self.names[code]

    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = HIGH + device

    def cuCtxPushCurrent_v2(self, context):
        self.thread.contexts.append(context - HIGH)

    def cuCtxPopCurrent_v2(self, context):
        context[0] = HIGH + self.thread.contexts.pop()

    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self.thread.mode = self.thread.mode, mode[0]

    def cuStreamIsCapturing(self, stream, status):
        status[0] = self.capturing == stream - HIGH

    def cuEventCreate(self, event, flags):
        if not self.thread.contexts:
            return "INVALID_CONTEXT"
        event[0] = number = next(self.numbers)
        self.events[number] = SimpleNamespace(gpu=self.thread.contexts[-1], captured=False)

    def cuEventRecord(self, event, stream):
        if self.events[event].gpu != stream - HIGH:
            return "INVALID_HANDLE"
        self.events[event].captured = self.capturing == stream - HIGH

    def cuEventQuery(self, event):
        if self.events[event].captured:
            return "CAPTURED_EVENT"
        if self.capturing is not None and self.thread.mode == 0:  # a global capture, as torch's by default
            self.capture_is_broken = True
            return "STREAM_CAPTURE_UNSUPPORTED"
        return "NOT_READY" if self.events[event].gpu in self.busy else None

    def cuEventDestroy_v2(self, event):
        del self.events[event]

    @contextlib.contextmanager
    def capture(self, gpu):
        self.capturing = gpu
        try:
            yield
        finally:
            self.capturing = None
        assert not self.capture_is_broken


@pytest.fixture
def cuda(monkeypatch):
    """Paddle's own Python for devices, streams and events runs on it. The default device is gpu:0."""
    paddle, cuda = pytest.importorskip("paddle"), Cuda()

    class Place:
        def __init__(self, gpu):
            self.get_device_id = lambda: gpu

    class Stream:
        def __init__(self, gpu):
            self.place, self.cuda_stream = Place(gpu), HIGH + gpu

    class Event:
        """Paddle's CUDAEvent, which takes no device."""

        def __init__(self, **options):
            cuda.thread.contexts.append(0)
            cuda.cuEventCreate(handle := [None], 0)
            cuda.thread.contexts.pop()
            self.handle = handle[0]

        def record(self, stream):
            if error := cuda.cuEventRecord(self.handle, stream.cuda_stream):
                raise OSError(error)

        def query(self):
            if (error := cuda.cuEventQuery(self.handle)) not in (None, "NOT_READY"):
                raise OSError(error)
            return not error

    def layout(gpu):
        """Host memory to NIXL, and that GPU's to the events."""
        layout = CacheLayout("plain", page_size=16, by_head=[[cache := paddle.rand([4, 1, 16, 8])]])
        cache.get_device = lambda: gpu
        marker = CacheLayout("plain", page_size=16, by_head=[[cache]])
        layout._mark = lambda *call: in_gpu_build(marker._mark, *call)
        return layout

    def in_gpu_build(function, *args):
        with monkeypatch.context() as patch:
            for owner in (paddle, paddle.core):
                patch.setattr(owner, "is_compiled_with_cuda", lambda: True)
                patch.setattr(owner, "CUDAPlace", Place)
            patch.setattr(paddle.core, "CUDAStream", Stream)
            patch.setattr(paddle.core, "_get_current_stream", Stream)
            patch.setitem(paddle.device.current_stream.__globals__, "_create_event_base", Event)
            default = paddle.CPUPlace() if cuda.default == "cpu" else Place(0)
            patch.setattr(paddle.base.framework, "_global_expected_place_", default)
            return function(*args)

    cuda.layout, cuda.default = layout, "gpu:0"
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    monkeypatch.setattr(cuda_driver, "_driver", lambda: cuda.library)
    monkeypatch.setattr(cuda_driver, "_context", cuda_driver._context.__wrapped__)
    yield cuda
    gc.collect()  # its events go while it is still the driver
    assert not cuda.events and (cuda.thread.contexts, cuda.thread.mode) == ([], 0)


@contextlib.contextmanager
def endpoints(cuda, gpu):
    pytest.importorskip("nixl")
    with Sender(cuda.layout(gpu)) as sender, Receiver(cuda.layout(gpu)) as receiver:
        yield sender, receiver


def begin(sender, receiver, page=2):
    incoming = receiver.receive([page], 16)
    with sender.step([(sender.send([incoming.ticket], 16), [1], 16)]):
        sender.layer_written(0)
    return incoming


def assert_arrives(incoming, sender, receiver, page=2):
    assert incoming.wait(PATIENCE) == "done", incoming.error
    source, target = (end._layout._tensors[0].numpy() for end in (sender, receiver))
    np.testing.assert_array_equal(target[page], source[1])


@pytest.mark.parametrize(("default", "gpu"), [("gpu:0", 1), ("cpu", 0), ("cpu", 1)])
def test_a_transfer_waits_for_the_caches_gpu_whatever_the_default_device(cuda, default, gpu):
    cuda.default, cuda.busy = default, {0, 1}
    with endpoints(cuda, gpu) as ends:
        incoming = begin(*ends)
        assert incoming.wait(0.1) == "running"
        cuda.busy.remove(gpu)
        assert_arrives(incoming, *ends)


def test_a_call_in_a_capture_is_refused_and_changes_nothing(cuda):
    with endpoints(cuda, 0) as (sender, receiver):
        with cuda.capture(0), pytest.raises(RuntimeError, match=r"Receiver\.receive: a CUDA graph"):
            receiver.receive([2], 16)
        incoming = receiver.receive([2], 16)
        with cuda.capture(0):
            sender.layer_written(0)  # a dummy run
        with sender.step([(sender.send([incoming.ticket], 16), [1], 16)]):
            with cuda.capture(0), pytest.raises(RuntimeError, match="layer_written: a CUDA graph"):
                sender.layer_written(0)
            sender.layer_written(0)
        assert_arrives(incoming, sender, receiver)


@pytest.mark.parametrize("side", [0, 1], ids=["sender", "receiver"])
def test_a_capture_and_a_transfer_under_way_leave_each_other_alone(cuda, side):
    with endpoints(cuda, 0) as ends:
        ends[1 - side]._layout._mark = lambda *call: lambda: True
        cuda.busy.add(0)
        incoming = begin(*ends)
        with cuda.capture(0):
            time.sleep(0.1)
            cuda.busy.clear()
            assert_arrives(incoming, *ends)


@pytest.mark.parametrize("side", [0, 1], ids=["receiver", "sender"])
def test_an_event_that_a_capture_caught_fails_its_own_transfer_alone(cuda, side):
    """As when another thread begins the capture just after the check."""
    with endpoints(cuda, 0) as ends:
        cuda.busy.add(0)
        incoming = begin(*ends)
        cuda.events[sorted(cuda.events)[side]].captured = True
        cuda.busy.clear()
        assert incoming.wait(PATIENCE) == "failed" and "CUDA_ERROR_CAPTURED_EVENT" in incoming.error
        assert_arrives(begin(*ends, page=3), *ends, page=3)


def gpu_layout(gpu):
    return CacheLayout("plain", page_size=16, by_head=[[gpu.tensor(np.zeros((4, 1, 16, 8), np.float16))]])


def test_an_event_passes_with_the_current_stream_as_any_thread_sees_it(gpu):
    layout = gpu_layout(gpu)
    layout._mark("warm-up")
    with ThreadPoolExecutor(1) as thread:
        with gpu.busy_side_stream():
            has_passed = layout._mark("test")
            assert not thread.submit(has_passed).result()
        assert thread.submit(has_passed).result()


def test_a_real_capture_refuses_an_event_and_survives_another_threads_question(gpu):
    layout, counter = gpu_layout(gpu), gpu.tensor(np.zeros(1, np.float32))
    earlier, refusals = [layout._mark("test") for _ in range(3)], []

    def step():
        counter.add_(1)
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(lambda: earlier.pop()()).result()  # it destroys the event too
        try:
            layout._mark("test")
        except RuntimeError as error:
            refusals.append(str(error))

    gpu.capture(step)()  # two warm-ups, the capture and a replay
    assert len(refusals) == 1 and "test: a CUDA graph is capturing" in refusals[0]
    assert gpu.numpy(counter) == 3
