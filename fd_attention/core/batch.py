"""A step's lengths and pages, which keep the plans made from them."""

import functools
from typing import Any

from fd_attention.core.checks import Arguments
from fd_attention.core.layout import Layout
from fd_attention.core.plan import Plan
from fd_attention.runtime import native
from fd_attention.runtime.faults import FaultFlag
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.kernels import kernels_for
from fd_attention.runtime.specs import Device

MAX_SEQUENCES = 16384


class Batch:
    """One step: for each sequence, its new tokens, its length and its pages.

    All three are int32 tensors on the device of q and the cache. Make a new Batch for each step, and leave
    the tensors alone meanwhile: a Batch plans once for each kind of layer. A CUDA graph plans again on every
    replay, from what the tensors hold then.

    Args:
        cu_seqlens_q: [sequences + 1], the running sum of new tokens, from 0. A sequence may have none.
            Rows of q past the last entry are padding.
        kv_lens: [sequences], tokens in the cache once this step's are written.
        block_tables: [sequences, width], each sequence's page ids in order. Entries past its length are
            ignored, and those wholly behind a window may be -1.
    """

    def __init__(self, cu_seqlens_q: Tensor, kv_lens: Tensor, block_tables: Tensor) -> None:
        device, num_seqs = _check(native.binding().describe(cu_seqlens_q, kv_lens, block_tables))
        self._start((False, cu_seqlens_q, kv_lens), block_tables, device, num_seqs, None)

    def _start(
        self,
        lengths: tuple[bool, Tensor, Tensor],  # Lengths in custom_ops/rules/abi.h
        block_tables: Tensor,
        device: Device,
        num_seqs: int,
        flag: FaultFlag | None,
    ) -> None:
        self._lengths, self._block_tables = lengths, block_tables
        self._device, self._num_seqs = device, num_seqs
        self._kernels = kernels_for(device, block_tables)
        self._flag = flag or FaultFlag(self._kernels, device.number)
        self._plans: tuple[int, dict[Layout, Plan]] = (0, {})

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
        return native.binding().context(self._block_tables, self._kernels.capture_id)

    def _plan(self, call: str, layout: Layout, like: Tensor) -> Plan:
        context = self._context()
        planned_in, plans = self._plans
        if context != planned_in:
            plans = {}
            self._plans = (context, plans)
        plan = plans.get(layout)
        if plan is not None and self._kernels.arch:
            return plan
        if context < 0:
            self._flag.keep_for_replays()
        if plan is None:
            plan = Plan(self._kernels, self._device, layout, self._num_seqs)
            plan.allocate(like, self._block_tables)
        plan.fill(self._lengths, self._flag)  # on every CPU call: cheap, and no stale length reaches memory
        if not self._kernels.arch:
            self._flag.raise_if_set(call)
        plans[layout] = plan
        return plan


def check_batch(call: str, batch: Any) -> Batch:
    if not isinstance(batch, Batch):
        raise TypeError(f"{call}: batch must be a fd_attention.Batch, not {type(batch).__name__}")
    return batch


def check_sequence_count(arguments: Arguments, num_seqs: int) -> None:
    if num_seqs > MAX_SEQUENCES:
        raise arguments.error(f"{num_seqs} sequences exceed the limit of {MAX_SEQUENCES} in a step")


@functools.lru_cache(maxsize=4096)
def _check(records: bytes) -> tuple[Device, int]:
    arguments = Arguments("Batch", records, "cu_seqlens_q kv_lens block_tables")
    (num_seqs,) = arguments.expect("kv_lens", ("sequences",), "int32").shape
    arguments.expect("cu_seqlens_q", (num_seqs + 1,), "int32", hint=", one more than kv_lens")
    arguments.expect("block_tables", (num_seqs, "width"), "int32", hint=", a row for each of kv_lens")
    check_sequence_count(arguments, num_seqs)
    return arguments.device, num_seqs
