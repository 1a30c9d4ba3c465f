"""The process's one sequence of steps, which every backend and op shares, as in FastDeploy."""

import atexit
import collections
import functools
import math
import os
import threading
import time
from typing import NamedTuple

from fd_attention.core.checks import INT32_MAX, Arguments
from fd_attention.core.plan import Plan
from fd_attention.integrations.fastdeploy.signals import destinations, libraries
from fd_attention.integrations.fastdeploy.signals.destinations import Destination, Word
from fd_attention.runtime import native
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.kernels import Kernels, is_capturing, kernels_for
from fd_attention.runtime.specs import Device

NEXT_LAYER, _NO_LENGTHS = -1, -1  # as in custom_ops/signals/progress.h
_WITHHELD = -1  # as in custom_ops/signals/outbox.cc
_FIELDS = "seq_lens_this_time seq_lens_encoder seq_lens_decoder"
_EVERY_LAYER = range(INT32_MAX)


class Side:
    """The CPU or one GPU, as the writer of a step's progress."""

    def __init__(self, device: Device, kernels: Kernels | None = None) -> None:
        self.device, self.ring, self._kernels = device, 0, kernels
        self.library = libraries.load(kernels.arch if kernels else 0)
        if kernels:
            words = -(-libraries.load(0).fda_ring_bytes() // 8)
            self.ring = kernels.host_words(device.number, words)
            self._ignore_capture = native.address(libraries.library(kernels.arch), "fda_ignore_capture")

    def context(self, like: Tensor) -> int | None:
        return native.binding().context(like, self._kernels.capture_id) if self._kernels else None

    def run(self, function: str, like: Tensor, *arguments: int | None) -> None:
        """On the current stream of the framework that `like` is from."""
        stream = native.binding().context(like, self._ignore_capture) if self._kernels else 0
        if error := getattr(self.library, function)(self.device.number, stream, *arguments):
            raise RuntimeError(f"fd_attention: {error.decode()}")


_side = functools.cache(Side)


class Slots(NamedTuple):
    """A step's checked lengths. With a size of _NO_LENGTHS they only say where its layers run."""

    side: Side
    prompt: Tensor = None
    cached: Tensor = None
    size: int = _NO_LENGTHS

    def unread(self) -> "Slots":
        return self._replace(size=_NO_LENGTHS)

    def address(self, tensor: Tensor) -> int:
        return tensor.data_ptr() if self.size > 0 else 0


def slots_of(call: str, new: Tensor, prompt: Tensor, cached: Tensor) -> Slots:
    device, size = _check(call, native.binding().describe(new, prompt, cached))
    kernels = kernels_for(device, new) if device.kind == "cuda" else None
    return Slots(_side(device, kernels), prompt, cached, size)


@functools.lru_cache(maxsize=1024)
def _check(call: str, records: bytes) -> tuple[Device, int]:
    arguments = Arguments(call, records, _FIELDS)
    sizes = {name: math.prod(arguments[name].shape) for name in _FIELDS.split()}
    slots = sizes["seq_lens_this_time"]
    for name, size in sizes.items():
        arguments.expect_dense(name, size, "int32")
        if size < slots:
            raise arguments.error(f"{name} has {size} slots, but seq_lens_this_time has {slots}")
    return arguments.device, slots


class _Thread(threading.local):
    """The GPU plans that this thread has made since its last announcement, and their contexts."""

    def __init__(self) -> None:
        self.plans: collections.deque[tuple[Plan, int]] = collections.deque(maxlen=8)  # a layer makes fewer


class Outbox:
    """custom_ops/signals/outbox.cc, and the calls that feed it from either side."""

    def __init__(self) -> None:
        self._host = libraries.load(0)
        self._handle = self._host.fda_new_outbox()
        self._lock = threading.Lock()
        self.destination: Destination | None = None  # the current step's, unless that is silent
        self._layers, self._queue_name = _EVERY_LAYER, ""
        self._slots = Slots(_side(Device("cpu", 0), None))
        self._thread = _Thread()

    def begin(
        self, call: str, destination: Destination | None, slots: Slots | None, layers: range = _EVERY_LAYER
    ) -> None:
        """Starts a step, behind the stream's earlier work. One with no destination announces nothing.

        With no slots it starts where the last layer ran, and each of its layers must bring them.
        """
        with self._lock:
            slots = slots or self._slots.unread()
            self._thread.plans.clear()
            if is_capturing(slots.side.device, slots.prompt):
                raise RuntimeError(
                    f"{call}: a step's signals cannot be started in a CUDA graph. Capture the layers alone, "
                    "and start the step before each replay"
                )
            self._check(call)
            self._begin(call, destination, slots, layers)
            self._check(call)

    def withhold_refused(self, slots: Slots, by_slot: bool = True) -> None:
        """Keeps from the reader the prompts that this thread's new plans refuse.

        Without `by_slot` their sequences are not the step's slots, and one refusal withholds every prompt.
        """
        while self._thread.plans:
            plan, context = self._thread.plans.popleft()
            if slots.side.context(plan.buffer) == context:
                prompt = plan.metadata.prompt
                sizes = (plan.num_seqs, plan.tokens, None if prompt is None else prompt.data_ptr())
                slots.side.run("fda_withhold", plan.buffer, plan.buffer.data_ptr(), *sizes, by_slot)

    def announce(self, call: str, layer: int, slots: Slots) -> None:
        """Announces the layers up to this one, once the stream's earlier work has finished."""
        with self._lock:
            if layer >= self._layers.stop:
                raise ValueError(f"{call}: layer {layer} is past the step's last, {self._layers.stop - 1}")
            if slots.side is not self._slots.side:
                self._follow(call, slots)
            self.withhold_refused(slots)
            slots.side.run("fda_land_layer", slots.prompt, layer, slots.address(slots.prompt), slots.size)
            if not slots.side.ring:
                self._host.fda_deliver(self._handle)

    def is_sending_to(self, words: Destination) -> bool:
        return self.destination is not None and self.destination.layer == words.layer

    def flush(self, call: str) -> None:
        """Waits until the reader's queue has taken every layer that has landed."""
        while self._check(call):
            time.sleep(0.001)

    def _begin(self, call: str, destination: Destination | None, slots: Slots, layers: range) -> None:
        step, span = None, (layers.start, layers.stop)
        while destination and not (step := self._host.fda_reserve(self._handle, slots.side.ring, span[0])):
            self._check(call)
            time.sleep(0.001)
        lengths = slots.address(slots.prompt), slots.address(slots.cached), slots.size
        slots.side.run("fda_begin_step", slots.prompt, step, *span, *lengths)
        self.destination, self._slots, self._layers = destination, slots, layers
        if destination:
            words = destination.layer.address, destination.step.address
            self._host.fda_post(self._handle, step, *span, destination.queue, *words)
            if destination.queue >= 0:
                self._queue_name = destination.name

    def _follow(self, call: str, slots: Slots) -> None:
        """Moves a step that began with no tensor to the device of its layers."""
        if self.destination and self._slots.size != _NO_LENGTHS:
            raise ValueError(
                f"{call}: this layer is on {slots.side.device}, but the step whose signals are under way "
                f"began on {self._slots.side.device}"
            )
        if is_capturing(slots.side.device, slots.prompt):
            self._slots = slots.unread()  # the next step, which precedes any replay, begins there
        else:
            same_step = self.destination and self.destination._replace(step=Word())
            self._begin(call, same_step, slots.unread(), self._layers)

    def _check(self, call: str) -> bool:
        """Raises for what has gone wrong since the last check. Returns whether a full queue holds us up."""
        blocked_seconds = self._host.fda_deliver(self._handle)
        if (failure := self._host.fda_take_failure(self._handle)) == _WITHHELD:
            raise ValueError(f"{call}: an earlier step was not announced, as a prompt of it had bad metadata")
        if failure < 0:
            raise ValueError(
                f"{call}: a step with {-failure} prefill slots was not announced, as a message holds 512"
            )
        if failure:
            raise OSError(
                failure,
                f"{call}: signals were lost, as {self._queue_name} was removed or is closed to this user "
                f"({os.strerror(failure)})",
            )
        if blocked_seconds > (timeout := destinations.timeout_seconds()):
            raise TimeoutError(
                f"{call}: {self._queue_name} is full, and nothing has read it for {timeout:g} s "
                "(FDA_SIGNAL_TIMEOUT). Is FastDeploy's cache messager running, and is that its key? "
                "FDA_SIGNAL_QUEUE_KEY sets another"
            )
        return bool(blocked_seconds >= 0)


_outbox: Outbox | None = None
_creation = threading.Lock()


def outbox() -> Outbox:
    global _outbox
    with _creation:
        _outbox = _outbox or Outbox()
        return _outbox


def note_plan(plan: Plan, context: int) -> None:
    """For each GPU plan of a step's slots, so that a process which signals withholds what that refuses."""
    if _outbox:
        _outbox._thread.plans.append((plan, context))


@atexit.register
def _flush_at_exit() -> None:
    if _outbox:
        _outbox.flush("fd_attention, at exit")


def _forget_in_child() -> None:
    """A child has no thread for its parent's outbox, and must not send that one's signals again."""
    global _outbox, _creation
    _outbox, _creation = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)
