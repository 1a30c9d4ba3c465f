"""A step's lengths and pages, which keep the plans made from them."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from fd_attention.core.batch_kind import check_tensors, kind_of_device
from fd_attention.core.checks import INT32_MAX, Caller
from fd_attention.core.layout import Layout
from fd_attention.core.plan import Lengths, LengthsForm, Metadata, Plan, Replan, Select
from fd_attention.core.steps import Faults
from fd_attention.runtime import frameworks, native, tracing
from fd_attention.runtime.faults import FaultFlag, ThreadFlag, raise_pending
from fd_attention.runtime.frameworks import Tensor

NO_LENGTHS = -1  # the form of an unplanned batch
CALLER = Caller("Batch", new="cu_seqlens_q", kv="kv_lens", table="block_tables")


class Guard(Protocol):
    """The maker of a batch, if it holds each layer to what it knows of the step on the host."""

    wants_every_call: bool  # otherwise it is not told of one that repeats an earlier layer's

    @property
    def step(self) -> object:
        """One for all the batches of a step."""

    def planning(
        self, call: str, layout: Layout, cache: Tensor, writes: bool
    ) -> contextlib.AbstractContextManager[None]: ...

    def noting_refusal(self) -> contextlib.AbstractContextManager[None]: ...

    def check_entries(self, call: str, cache: Tensor, ratio: int) -> None: ...

    def check_states(
        self, call: str, states: Mapping[str, Tensor], slots: Tensor, has_journal: bool
    ) -> None: ...


class Batch:
    """One step: for each sequence, its new tokens, its length and its pages.

    All are tensors on the device of q and the cache. Each call follows what they hold then, and so does each
    replay of a CUDA graph. Making a Batch raises ValueError, once, if a GPU has refused a sequence in one of
    this thread's earlier ones.

    Args:
        cu_seqlens_q: int32 [sequences + 1], the running sum of new tokens, from 0. A sequence may have none.
            Rows of q past the last entry are padding.
        kv_lens: int32 [sequences], tokens in the cache once this step's are written.
        block_tables: int32 [sequences, width], each sequence's page ids in order. Entries past its length are
            ignored. So are those wholly behind a window or a chunk, unless there are sink tokens.
        positions: int32 or int64 [tokens], or [axes, tokens] for M-RoPE. Only RoPE reads them. By default a
            token's place in its sequence, or in a tree that of its depth.
        tree: bool [sequences, n, n], true where new token i sees new token j, itself included. It hides keys
            on top of a call's other masks. A sequence with more than n new tokens has no tree.
    """

    # The other constructors are for this package's adapters. They make a *fixed* batch, which its maker
    # replaces when the tensors change, so that a GPU plans once for all layers.
    _is_fixed, _claims_slots, _keeps_plans = False, True, False
    _guard: Guard | None = None
    _on_plan: Callable[[Plan, int], None] | None = None

    def __init__(
        self,
        cu_seqlens_q: Tensor,
        kv_lens: Tensor,
        block_tables: Tensor,
        *,
        positions: Tensor | None = None,
        tree: Tensor | None = None,
    ) -> None:
        tracing.leave_sot(recursive=True)
        lengths = Lengths(LengthsForm.BATCH, cu_seqlens_q, kv_lens)
        self._start(CALLER, lengths, Metadata(block_tables, tree=tree, positions=positions))

    @classmethod
    def of(
        cls,
        caller: Caller,
        lengths: Lengths,
        metadata: Metadata,
        faults: Faults | None = None,
        *,
        family: str | None = None,
        guard: Guard | None = None,
        on_plan: Callable[[Plan, int], None] | None = None,
        claims_slots: bool = False,
    ) -> "Batch":
        """From any form that the planner reads. core/batch_kind.py has their shapes.

        Args:
            faults: by default the thread's, which its next Batch raises.
            family: of the GPU kernels to use.
            on_plan: is told of each plan that a GPU makes, and of its context.
            claims_slots: two tokens for one slot are a fault.
        """
        batch = cls.__new__(cls)
        batch._is_fixed, batch._claims_slots = True, claims_slots
        batch._guard, batch._on_plan = guard, on_plan
        batch._start(caller, lengths, metadata, faults, family)
        return batch

    @classmethod
    def fixed(
        cls,
        cu_seqlens_q: Tensor,
        kv_lens: Tensor,
        block_tables: Tensor,
        guard: Guard | None = None,
        tree: Tensor = None,
    ) -> "Batch":
        """From the tensors of Batch(), which will not change."""
        lengths = Lengths(LengthsForm.BATCH, cu_seqlens_q, kv_lens)
        return cls.of(CALLER, lengths, Metadata(block_tables, tree=tree), guard=guard)

    @classmethod
    def packed(
        cls,
        caller: Caller,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        keys: int,
        faults: Faults | None = None,
        prompt: Tensor = None,
        family: str | None = None,
    ) -> "Batch":
        """Over contiguous K and V of so many rows. With `prompt`, only the sequences where it is above 0."""
        select = Select.ALL if prompt is None else Select.PREFILL
        lengths = Lengths(LengthsForm.PACKED, cu_seqlens_q, None, select, cu_seqlens_k, keys)
        return cls.of(caller, lengths, Metadata(prompt=prompt), faults, family=family)

    @classmethod
    def unplanned(cls, caller: Caller, like: Tensor) -> "Batch":
        """Only a device, for an operator that knows no sequences."""
        batch = cls.__new__(cls)
        batch._caller, batch._lengths, batch._metadata = caller, Lengths(NO_LENGTHS), Metadata()
        if not tracing.any_symbolic((like,)):
            batch._kind = kind_of_device(caller, like)
        return batch

    cu_seqlens_q = property(lambda self: self._lengths.new)
    kv_lens = property(lambda self: self._lengths.kv)
    block_tables = property(lambda self: self._metadata.table)
    positions = property(lambda self: self._metadata.positions)
    tree = property(lambda self: self._metadata.tree)

    def check(self) -> None:
        """Raises ValueError, once, if the GPU has refused a sequence of this batch for bad metadata.

        It does not wait for the GPU: call it once you have read a result of the step. On the CPU the
        call that meets bad metadata raises by itself.
        """
        with self._guard.noting_refusal() if self._guard else contextlib.nullcontext():
            self._flag.raise_if_set("Batch.check")

    def _start(
        self,
        caller: Caller,
        lengths: Lengths,
        metadata: Metadata,
        faults: Faults | None = None,
        family: str | None = None,
    ) -> None:
        self._caller, self._lengths, self._metadata, self._faults = caller, lengths, metadata, faults
        self._repeats: dict[Any, Any] = {}  # by operator and thread
        self._max_positions = INT32_MAX  # of the latest write_mla_cache()
        tensors = (lengths.new, lengths.kv, lengths.key_starts, lengths.slots, *metadata)
        if tracing.any_symbolic(tensors):  # each op of the graph starts a batch of its own when it runs
            return
        self._any = metadata.key_bounds if lengths.new is None else lengths.new
        self._kind, self._num_seqs = check_tensors(caller, lengths, tensors, self._any, family)
        self._device, self._kernels = self._kind.device, self._kind.kernels
        on_gpu = bool(self._kernels.arch)
        if faults is None:
            raise_pending(caller.call)
            self._flag = (ThreadFlag if on_gpu else FaultFlag)(self._kernels, self._device.number)
        else:
            self._flag = faults.flag(self._kernels, self._device)
        # The CPU plans in microseconds, and so checks each call, a repeated one too.
        self._keeps_plans = self._is_fixed and on_gpu
        self._plans: tuple[int, dict[object, Plan]] = (0, {})

    def _with(self, lengths: Lengths, metadata: Metadata) -> "Batch":
        """A fixed batch of other tensors, or of some of these, that reports to the same owner."""
        batch = Batch.of(
            self._caller, lengths, metadata, self._faults, guard=self._guard, on_plan=self._on_plan
        )
        batch._claims_slots = self._claims_slots
        return batch

    def _context(self) -> int:
        """Negative during a graph capture. It differs between captures, and between streams."""
        if not self._kernels.arch:
            return 0
        return native.binding().context(self._any, self._kernels.capture_id)

    def _plan(self, call: str, layout: Layout, cache: Tensor, writes: bool, ranges: Tensor = None) -> Plan:
        """`ranges` are a call's own. A GPU plans for them again only if it finds that they have changed."""
        if self._guard is None:
            return self._current_plan(call, layout, cache, writes, ranges)
        with self._guard.planning(call, layout, cache, writes):
            return self._current_plan(call, layout, cache, writes, ranges)

    def _current_plan(self, call: str, layout: Layout, cache: Tensor, writes: bool, ranges: Tensor) -> Plan:
        context, on_gpu = self._context(), self._kernels.arch
        planned_in, plans = self._plans
        if context != planned_in:
            plans = {}
            self._plans = (context, plans)
        is_kept = self._keeps_plans and ranges is None
        claims = writes and self._claims_slots
        # A call is several launches on the plan's scratch, between which another thread's could come.
        thread = threading.get_ident()
        key = (layout, thread) if is_kept else (layout, thread, claims, ranges is None)
        plan = plans.get(key)
        if plan is None:
            if context < 0:
                self._flag.keep_for_replays()
            plan = Plan(self._kernels, self._device, layout, self._num_seqs)
            is_shared = not on_gpu and self._faults is None  # perhaps, by threads that each raise
            plan.allocate(cache, FaultFlag(self._kernels, 0) if is_shared else self._flag)
        elif is_kept:
            return plan
        if on_gpu and not self._is_fixed:
            is_stale = self._may_have_changed(call, plan, cache, context < 0)
        else:
            is_stale = not self._keeps_plans or key not in plans
        if ranges is not None:
            replan = Replan.KEEPING_RANGES if is_stale else Replan.IF_RANGES_DIFFER
            plan.fill(
                self._lengths,
                self._metadata._replace(offsets=ranges),
                claims,
                Replan.ALWAYS if claims else replan,
            )
        elif is_stale:
            plan.fill(self._lengths, self._metadata, claims)
        plan.raise_on_cpu(call)
        if on_gpu and self._on_plan:
            self._on_plan(plan, context)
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
        tensors = (self._lengths.new, self._lengths.kv, *self._metadata)
        counts = [frameworks.count_writes(tensor) for tensor in tensors if tensor is not None]
        earlier, plan.versions = plan.versions, counts
        return counts != earlier or is_next_step


def check_batch(call: str, batch: Any, name: str = "batch") -> Batch:
    if not isinstance(batch, Batch):
        raise TypeError(f"{call}: {name} must be a fd_attention.Batch, not {type(batch).__name__}")
    return batch
