"""A step's plan, and the native calls that use it. Their arguments have been checked."""

import enum
import functools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fd_attention.core.layout import Layout
from fd_attention.core.operands import Operands
from fd_attention.runtime import frameworks, native, settings
from fd_attention.runtime.faults import FaultFlag
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.kernels import Kernels, Mla
from fd_attention.runtime.specs import Device

_HEADER = struct.Struct("8q3i")  # PlanHeader in custom_ops/binding/arguments.h, up to its layout

# As their namesakes in custom_ops/rules/abi.h.
LengthsForm = enum.IntEnum("LengthsForm", "BATCH SLOTS PACKED SINGLETON ROW_BY_SLOT", start=0)
Select = enum.IntEnum("Select", "ALL PREFILL DECODE", start=0)


class Lengths(NamedTuple):
    """What only the planner reads: Lengths in custom_ops/rules/abi.h, then two fields of PlanArgs."""

    form: int
    new: Tensor = None  # its `q`
    kv: Tensor = None
    select: int = Select.ALL  # by Metadata.prompt
    key_starts: Tensor = None
    key_rows: int = 0
    slots: Tensor = None
    positions: Tensor = None


class Metadata(NamedTuple):
    """What attention reads too: the page table, and the tensors of Mask in custom_ops/rules/abi.h."""

    table: Tensor = None
    offsets: Tensor = None
    tree: Tensor = None
    prompt: Tensor = None
    key_bounds: Tensor = None


class Plan:
    """The device's account of one step for one kind of layer. Its buffer holds the kernels' scratch too."""

    def __init__(self, kernels: Kernels, device: Device, layout: Layout, num_seqs: int) -> None:
        self._binding = native.binding()
        attend = kernels.attend(layout.variant) if layout.attends and not layout.is_latent else (0, 0)
        workers = settings.max_sms() if kernels.arch else settings.cpu_threads()
        self._header = (
            _HEADER.pack(*kernels.common, *attend, device.number, workers, num_seqs) + layout.packed
        )
        self.num_bytes = self._binding.plan_bytes(self._header)
        self.num_seqs, self.tokens = num_seqs, layout.tokens
        self._on_gpu, self._settled = bool(kernels.arch), False
        self._mla_scratch: dict[tuple[Mla, int], Tensor] = {}
        self._scheduled: set[tuple[Mla, int]] = set()
        # For a Batch that follows its tensors: their counts of writes, and the caches served.
        self.versions: object = None
        self.served: set[int] = set()

    def allocate(self, like: Tensor, metadata: Metadata, flag: FaultFlag) -> None:
        """The framework's allocator keeps the buffer to one stream, and in place for a graph's replays."""
        self.buffer = frameworks.empty(like, (self.num_bytes,), "uint8")
        self.metadata, self._flag = metadata, flag
        self._opening = (self.buffer, self._header, *metadata)

    def fill(self, lengths: Lengths, claims_slots: bool = False) -> None:
        """With `claims_slots`, two tokens for one slot are a fault."""
        self._settled = False
        self._scheduled.clear()
        self._binding.plan(*self._opening, *lengths, self._flag.address, self._flag.tag, claims_slots)

    def raise_on_cpu(self, call: str) -> None:
        """For a fault of the latest native call. A GPU's come later, and are for the batch to raise."""
        if not self._on_gpu:
            self._flag.raise_if_set(call)

    def run(
        self,
        writes: bool,
        numbers: bytes,
        operands: Operands,
        out: Tensor = None,
        lse: Tensor = None,
        quantised: Tensor = None,
        spare: Tensor = None,
    ) -> None:
        """The write leaves the finished q in `spare`, or else in `out`."""
        if self.tokens:
            results = (out, lse, quantised, spare)
            self._binding.run(*self._opening, self._settled, writes, numbers, *results, *operands)
            self._settled = True

    def repeater(self, records: bytes, capture_id: int, context: int, numbers: bytes) -> Callable[..., bool]:
        """A function of out, three Nones and Operands. It writes and attends if nothing has changed but
        their addresses, and says whether it did."""
        again = self._binding.run_again
        return functools.partial(again, records, capture_id, context, *self._opening, True, True, numbers)

    def run_mla(self, entry: Mla, top_k: int, numbers: bytes, operands: Sequence[Tensor]) -> None:
        """A step's layers share the scratch, in which the first of them may leave its schedule."""
        if not self.tokens:
            return
        arguments = (*self._opening, self._flag.address, self._flag.tag, numbers, *operands)
        scratch = self._mla_scratch.get((entry, top_k))
        prepared = scratch is not None and (entry, top_k) in self._scheduled
        if entry.scratch_bytes and scratch is None:
            num_bytes = self._binding.mla_scratch_bytes(entry.scratch_bytes, *arguments)
            scratch = frameworks.empty(self.buffer, (num_bytes,), "uint8")
        self._binding.mla(entry.function, scratch, prepared, *arguments)
        self._mla_scratch[entry, top_k] = scratch
        self._scheduled.add((entry, top_k))

    def write_and_gather(
        self, numbers: bytes, finished: Tensor, k: Tensor, v: Tensor, operands: Operands
    ) -> None:
        if self.tokens:
            self._binding.write_and_gather(*self._opening, numbers, finished, k, v, *operands)
