"""A step's lengths and pages, which keep the plans made from them."""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

from fd_attention.core.checks import INT32_MAX, Arguments
from fd_attention.core.layout import Layout
from fd_attention.core.operands import Caller, Options
from fd_attention.core.plan import Lengths, LengthsForm, Metadata, Plan
from fd_attention.core.signature import BatchKind
from fd_attention.runtime import frameworks, native, tracing
from fd_attention.runtime.faults import FaultFlag, ThreadFlag, raise_pending
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.kernels import kernels_for
from fd_attention.runtime.specs import Device

MAX_SEQUENCES = 16384
_BATCH = Caller("Batch", new="cu_seqlens_q", kv="kv_lens", table="block_tables")
_BY_SLOT = (LengthsForm.SLOTS, LengthsForm.ROW_BY_SLOT)

# Once a process signals, this is told of each GPU plan of FastDeploy's slots, and of its context.
watch_slots: Callable[[Plan, int], None] | None = None


class Batch:
    """One step: for each sequence, its new tokens, its length and its pages.

    All three are int32 tensors on the device of q and the cache. Each call follows what they hold then, and
    so does each replay of a CUDA graph. Making a Batch raises ValueError, once, if a GPU has refused a
    sequence in one of this thread's earlier ones.

    Args:
        cu_seqlens_q: [sequences + 1], the running sum of new tokens, from 0. A sequence may have none.
            Rows of q past the last entry are padding.
        kv_lens: [sequences], tokens in the cache once this step's are written.
        block_tables: [sequences, width], each sequence's page ids in order. Entries past its length are
            ignored, and those wholly behind a window may be -1.
    """

    _is_fixed, _claims_slots = False, True

    def __init__(self, cu_seqlens_q: Tensor, kv_lens: Tensor, block_tables: Tensor) -> None:
        tracing.leave_sot(recursive=True)
        self._start(_BATCH, Lengths(LengthsForm.BATCH, cu_seqlens_q, kv_lens), Metadata(block_tables))

    def _start(
        self,
        caller: Caller,
        lengths: Lengths,
        metadata: Metadata,
        flags: dict[Device, FaultFlag] | None = None,
        family: str | None = None,
    ) -> None:
        tensors = (lengths.new, lengths.kv, lengths.key_starts, lengths.slots, lengths.positions, *metadata)
        if tracing.any_symbolic(tensors):  # each op of the graph starts a batch of its own when it runs
            self._lengths, self._metadata = lengths, metadata
            return
        records = native.binding().describe(*tensors)
        self._kind, self._num_seqs = _check(caller, records, lengths.form, lengths.select, lengths.key_rows)
        self._lengths, self._metadata, self._device = lengths, metadata, self._kind.device
        self._any = metadata.key_bounds if lengths.new is None else lengths.new
        self._kernels = kernels_for(self._device, self._any, family)
        if flags is None:
            raise_pending(caller.call)
            self._flag = (ThreadFlag if self._kernels.arch else FaultFlag)(self._kernels, self._device.number)
        else:
            self._flag = flags.get(self._device) or flags.setdefault(
                self._device, FaultFlag(self._kernels, self._device.number)
            )
        self._plans: tuple[int, dict[object, Plan]] = (0, {})
        self._repeats: dict[Options, Any] = {}  # for operations.write_and_attend()
        self._max_positions = INT32_MAX  # of the latest write_mla_cache()

    def check(self) -> None:
        """Raises ValueError, once, if the GPU has refused a sequence of this batch for bad metadata.

        It does not wait for the GPU: call it once you have read a result of the step. On the CPU the
        call that meets bad metadata raises by itself.
        """
        self._flag.raise_if_set("Batch.check")

    def _context(self) -> int:
        """Negative during a graph capture. It differs between captures, and between streams."""
        if not self._kernels.arch:
            return 0
        return native.binding().context(self._any, self._kernels.capture_id)

    def _plan(self, call: str, layout: Layout, cache: Tensor, writes: bool = False) -> Plan:
        context = self._context()
        planned_in, plans = self._plans
        if context != planned_in:
            plans = {}
            self._plans = (context, plans)
        on_gpu = self._kernels.arch
        is_kept = on_gpu and self._is_fixed
        claims = writes and self._claims_slots
        key = layout if is_kept else (layout, claims, threading.get_ident())  # no thread refills another's
        plan = plans.get(key)
        if plan is None:
            if context < 0:
                self._flag.keep_for_replays()
            plan = Plan(self._kernels, self._device, layout, self._num_seqs)
            is_shared = not (on_gpu or isinstance(self, AdapterBatch))  # perhaps, by threads that each raise
            plan.allocate(cache, self._metadata, FaultFlag(self._kernels, 0) if is_shared else self._flag)
        elif is_kept:
            return plan
        if not on_gpu or is_kept or self._may_have_changed(call, plan, cache, context < 0):
            plan.fill(self._lengths, claims)
        plan.raise_on_cpu(call)
        if on_gpu and self._lengths.form in _BY_SLOT and watch_slots:
            watch_slots(plan, context)
        plans[key] = plan
        return plan

    def _may_have_changed(self, call: str, plan: Plan, cache: Tensor, is_captured: bool) -> bool:
        """Any kernel may have written the tensors, so only a graph's layers share a plan: until a cache
        comes round again, or the framework has counted a write."""
        address = cache.data_ptr()
        if is_next_step := address in plan.served:
            plan.served.clear()
            if not is_captured:
                self._flag.raise_if_set(f"{call}, in an earlier call")
        plan.served.add(address)
        if not is_captured:
            return True
        counts = [
            frameworks.count_writes(t) for t in (self._lengths.new, self._lengths.kv, self._metadata.table)
        ]
        earlier, plan.versions = plan.versions, counts
        return counts != earlier or is_next_step


class FixedBatch(Batch):
    """One that its maker replaces when the tensors change, so that a GPU plans once for all layers."""

    _is_fixed, _claims_slots = True, False


class AdapterBatch(FixedBatch):
    """A batch in any of the forms that the planner reads. _check() below has their shapes."""

    def __init__(
        self,
        caller: Caller,
        lengths: Lengths,
        metadata: Metadata,
        flags: dict[Device, FaultFlag],
        family: str | None = None,
    ) -> None:
        """`flags` outlive the batch, and `family` names the GPU kernels to use."""
        self._start(caller, lengths, metadata, flags, family)


def check_batch(call: str, batch: Any) -> Batch:
    if not isinstance(batch, Batch):
        raise TypeError(f"{call}: batch must be a fd_attention.Batch, not {type(batch).__name__}")
    return batch


@functools.lru_cache(maxsize=4096)
def _check(caller: Caller, records: bytes, form: int, select: int, key_rows: int) -> tuple[BatchKind, int]:
    fields = f"new kv key_starts slots positions {' '.join(Metadata._fields)}"
    arguments = Arguments(caller.call, records, fields, names=caller.names)
    if form in (LengthsForm.SLOTS, LengthsForm.ROW_BY_SLOT):
        num_seqs = _check_slots(arguments, bool(select) or "tree" in arguments)
    elif form == LengthsForm.BATCH:
        (num_seqs,) = arguments.expect("kv", ("sequences",), "int32").shape
        kv = arguments["kv"].name
        arguments.expect("new", (num_seqs + 1,), "int32", hint=f", one more than {kv}")
        arguments.expect("table", (num_seqs, "width"), "int32", hint=f", a row for each of {kv}")
    elif form == LengthsForm.PACKED:
        num_seqs = max(arguments.expect("new", ("sequences + 1",), "int32").shape[0] - 1, 0)
        for name in ("new", "key_starts"):
            arguments.expect(name, (num_seqs + 1,), "int32")
    else:
        num_seqs = 1
        bounds = arguments.expect("key_bounds", (1, 1, key_rows, "2 or 4"), "int32")
        if bounds.shape[3] not in (2, 4):
            raise arguments.error(f"{bounds.name} has {bounds.shape[3]} bounds for each key, not 2 or 4")
        arguments.expect_dense("key_bounds", key_rows * bounds.shape[3], "int32")
    if num_seqs > MAX_SEQUENCES:
        raise arguments.error(f"{num_seqs} sequences exceed the limit of {MAX_SEQUENCES} in a step")
    for name, dtypes in (("slots", "int32 int64"), ("positions", "int32 int64"), ("offsets", "int32")):
        if name in arguments:
            arguments.expect_dense(name, math.prod(arguments[name].shape), *dtypes.split())
    plain = not any(name in arguments for name in ("offsets", "tree", "key_bounds"))
    contiguous = form in (LengthsForm.PACKED, LengthsForm.SINGLETON)
    return BatchKind(arguments.device, contiguous, "offsets" in arguments, plain), num_seqs


def _check_slots(arguments: Arguments, needs_prompt: bool) -> int:
    """Each tensor may have more slots than the first."""
    by_slot = ["new", "kv"] + ["prompt"] * (needs_prompt or "prompt" in arguments)
    by_slot += ["key_starts"] * ("key_starts" in arguments)
    for name in by_slot:
        spec = arguments.expect(
            name, ("slots", 1) if len(arguments[name].shape) == 2 else ("slots",), "int32"
        )
        arguments.expect_dense(name, spec.shape[0], "int32")
    arguments.expect("table", ("slots", "width"), "int32")
    if "tree" in arguments:
        slots, drafts, _ = arguments.expect("tree", ("slots", "drafts", "drafts"), "bool").shape
        arguments.expect("tree", (slots, drafts, drafts), "bool")
        arguments.expect_dense("tree", slots * drafts * drafts, "bool")
    first = arguments["new"]
    for name in (*by_slot, "table", *["tree"] * ("tree" in arguments)):
        if (spec := arguments[name]).shape[0] < first.shape[0]:
            raise arguments.error(
                f"{spec.name} has {spec.shape[0]} slots, but {first.name} has {first.shape[0]}"
            )
    return first.shape[0]
