"""A step's plan for one kind of layer. Its arguments have been checked."""

import enum
import functools
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from fd_attention.core.layout import Layout
from fd_attention.runtime import abi, frameworks, native, settings
from fd_attention.runtime.abi import Address
from fd_attention.runtime.faults import FaultFlag
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.kernels import Kernels
from fd_attention.runtime.specs import Device


@abi.enumeration
class LengthsForm(enum.IntEnum):
    """custom_ops/rules/abi.h has the meanings. Saved models hold these numbers."""

    BATCH = 0
    SLOTS = 1
    PACKED = 2
    SINGLETON = 3
    ROW_BY_SLOT = 4


@abi.enumeration
class Select(enum.IntEnum):
    ALL = 0
    PREFILL = 1
    DECODE = 2


@abi.enumeration
class Replan(enum.IntEnum):
    ALWAYS = 0
    KEEPING_RANGES = 1
    IF_RANGES_DIFFER = 2


@abi.arguments("LengthsArguments")
class Lengths(NamedTuple):
    """What only the planner reads: Lengths in custom_ops/rules/abi.h, and the slots of PlanArgs."""

    form: int
    new: Tensor = None  # its `q`
    kv: Tensor = None
    select: int = Select.ALL  # by Metadata.prompt
    key_starts: Tensor = None
    key_rows: int = 0
    slots: Tensor = None


@abi.arguments("Metadata")
class Metadata(NamedTuple):
    """What kernels read too: the page table, the tensors of Mask in custom_ops/rules/abi.h, and positions."""

    table: Tensor = None
    offsets: Tensor = None  # Mask::ranges
    tree: Tensor = None
    prompt: Tensor = None
    key_bounds: Tensor = None
    positions: Tensor = None


@abi.record("Planner")
class _Planner(NamedTuple):
    plan_bytes: Address
    plan: Address
    device: int
    workers: int  # threads on the CPU. On a GPU the most SMs to use, or 0 for all
    num_seqs: int
    sharing: Annotated[str, abi.Enum("Sharing", settings.SHARING)]


@functools.lru_cache(maxsize=4096)
def _header(
    kernels: Kernels, device: int, workers: int, num_seqs: int, sharing: str, layout: Layout
) -> tuple[tuple[bytes, bytes], int]:
    """The constants of a plan's native calls, and the size of its buffer."""
    planner = _Planner(kernels.entry("plan_bytes"), kernels.entry("plan"), device, workers, num_seqs, sharing)
    header = abi.pack_once(planner), layout.packed
    return header, native.binding().plan_bytes(*header)


class Plan:
    """The device's account of one step for one kind of layer. Its buffer holds the kernels' scratch too.

    Attributes:
        opening: the first arguments of each native call on it, which Planned in binding/plan.h reads.
        settled: an earlier launch on the stream has already waited for the plan.
        scratch: an operator's own tensors, which the step's layers share.
        prepared: the keys of those that a layer has filled in since the plan was made.
    """

    def __init__(self, kernels: Kernels, device: Device, layout: Layout, num_seqs: int) -> None:
        self.binding = native.binding()
        workers = settings.max_sms() if kernels.arch else settings.cpu_threads()
        self.header, self.num_bytes = _header(
            kernels, device.number, workers, num_seqs, settings.sharing(), layout
        )
        self.num_seqs, self.tokens = num_seqs, layout.tokens
        self._on_gpu, self.settled = bool(kernels.arch), False
        self.scratch: dict[Any, Tensor] = {}
        self.prepared: set[Any] = set()
        # For a Batch that follows its tensors: their counts of writes, and the caches served.
        self.versions: object = None
        self.served: set[int] = set()

    def allocate(self, like: Tensor, flag: FaultFlag) -> None:
        """The framework's allocator keeps the buffer to one stream, and in place for a graph's replays."""
        self.buffer, self.flag = frameworks.empty(like, (self.num_bytes,), "uint8"), flag

    def fill(
        self, lengths: Lengths, metadata: Metadata, claims_slots: bool = False, replan: Replan = Replan.ALWAYS
    ) -> None:
        """With `claims_slots`, two tokens for one slot are a fault."""
        self.metadata, self.settled = metadata, False
        self.opening = (self.buffer, *self.header, *metadata)
        self.prepared.clear()
        self._filling = (*self.opening, *lengths, self.flag.address, self.flag.tag, claims_slots, replan)
        self.binding.plan(*self._filling)

    def planning_before(self, call: str, repeat: Callable[..., bool]) -> Callable[..., bool]:
        """For the CPU, which plans in every call. The plan may not be that of the next call's shapes, so its
        fault only makes the result false, and the call is checked in full."""
        fill, flag = functools.partial(self.binding.plan, *self._filling), self.flag

        def plan_and_repeat(*tensors: Tensor) -> bool:
            fill()
            if flag.is_set:
                flag.clear()
                return False
            is_done = repeat(*tensors)
            flag.raise_if_set(call)
            return is_done

        return plan_and_repeat

    def raise_on_cpu(self, call: str) -> None:
        """For a fault of the latest native call. A GPU's come later, and are for the batch to raise."""
        if not self._on_gpu:
            self.flag.raise_if_set(call)
