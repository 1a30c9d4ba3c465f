"""The operators of attention: the write, attention, the two fused, and the write that keeps q or gathers."""

import dataclasses
from collections.abc import Mapping
from threading import get_ident
from typing import Any, NamedTuple

from fd_attention.core.batch import Batch
from fd_attention.core.batch_kind import BatchKind
from fd_attention.core.checks import Arguments, Caller
from fd_attention.core.operator import Call, Operator, Result, Shaped, Signature
from fd_attention.core.plan import Plan
from fd_attention.operators.attention.fp8_math import check_sequences
from fd_attention.operators.attention.operands import Operands, Options
from fd_attention.operators.attention.signature import check_call, fused_width
from fd_attention.runtime import abi, frameworks, gradients
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.tracing import copies


@abi.arguments("AttentionWork")
class _Work(NamedTuple):
    """What attention() in custom_ops/binding/attention.h is to do."""

    plan_settled: bool
    writes: bool
    lse: Tensor = None
    quantised: Tensor = None
    spare: Tensor = None
    out: Tensor = None
    scratch: Tensor = None  # for listed blocks


class _Attention(Operator):
    Operands, Options, caches = Operands, Options, ("key_cache", "value_cache")

    def check(self, arguments: Arguments, batch: BatchKind, options: Any) -> Signature:
        return check_call(arguments, batch, options, self.name)

    def writes(self, operands: Mapping[str, Shaped], options: Any) -> tuple[str, ...]:
        by_token = [
            name for name in ("k_scale", "v_scale") if name in operands and len(operands[name].shape) == 3
        ]
        return (*super().writes(operands, options), *by_token) if self.stored and options.stores else ()

    def rehearse(self, caller: Caller, batch: Batch, operands: Any, options: Any, out: Tensor = None) -> Call:
        call = super().rehearse(caller, batch, operands, options, out)
        if (tables := call.signature.launch.rope_tables) < batch._num_seqs:
            raise ValueError(
                f"{caller.call}: {caller.name_of('rope')} has tables for {tables} sequences, "
                f"but the step has {batch._num_seqs}"
            )
        if options.fp8_math:
            check_sequences(caller.call, caller.name_of("fp8_math"), batch._num_seqs)
        return call

    def _plan(self, caller: Caller, batch: Batch, call: Call, operands: Any) -> Plan:
        stores = operands.k is not None or (bool(self.stored) and len(operands.q.shape) == 2)
        layout = call.signature.layout
        return batch._plan(caller.call, layout, operands.key_cache, stores, operands.key_ranges)

    def _stored(self, operands: Any, options: Any) -> list[Tensor]:
        fused = [operands.q] * (operands.k is None)
        return super()._stored(operands, options) + fused if self.stored and options.stores else []


_STORED = (
    "k", "v", "key_cache", "value_cache", "k_scale", "v_scale", "k_write", "v_write", "k_zero", "v_zero",
    "input_scale", "bias", "rope", "k_norm",
)  # fmt: skip


def _run(plan: Plan, signature: Signature, operands: Operands, work: _Work) -> None:
    if operands.block_list is not None:
        if (key := ("lists", plan.metadata.table.shape[1])) not in plan.scratch:
            size = plan.binding.attention_scratch_bytes(
                *plan.opening, *work, signature.launch.numbers, *operands
            )
            plan.scratch[key] = frameworks.empty(plan.buffer, (size,), "uint8")
        work = work._replace(scratch=plan.scratch[key])
    plan.binding.attention(*plan.opening, *work, signature.launch.numbers, *operands)
    plan.settled = True


def _spare_q(signature: Signature, like: Tensor) -> Tensor:
    layout = signature.layout
    return frameworks.empty(like, (layout.tokens, layout.q_heads * layout.qk_dim), layout.dtype)


def _output(operands: Mapping[str, Shaped], options: Options, flat: bool) -> Result:
    q = operands["q"]
    if options.sizes:
        sizes: tuple[int, ...] = options.sizes[0], options.v_dim or options.sizes[2]
    else:  # a static graph asks before any check
        stored = operands["value_cache"].shape[-1:] if "value_cache" in operands else ()
        sizes = (*q.shape[1:2], *(dim * (2 if options.cache_format == "int4" else 1) for dim in stored))
    dtype = options.output[0] if options.output else options.compute_dtype if q.dtype == "int32" else None
    return Result((*q.shape[:1], *([sizes[0] * sizes[1]] if flat else sizes)), dtype or q.dtype)


_MOST_REPEATS = 8  # kinds of layer, for one operator and thread


class _Repeating(_Attention):
    """A step's layers mostly differ in addresses alone. Then the native call repeats an earlier layer's."""

    def __call__(
        self, caller: Caller, batch: Batch, operands: Any, options: Any, out: Tensor = None, lse: bool = False
    ) -> list[Tensor]:
        if batch._repeats and out is None and not lse:
            return [self.output(caller, batch, operands, options), None]
        return super().__call__(caller, batch, operands, options, out, lse)

    def output(self, caller: Caller, batch: Batch, tensors: tuple[Tensor, ...], options: Any) -> Tensor:
        """The result, if any, of a call with no `out` or `lse`, on the fields of Operands."""
        for earlier in batch._repeats.get((self, get_ident()), ()):
            if earlier[0] is not options and earlier[0] != options:  # hashing them would take longer
                continue
            _, first, kind, allocate, repeat, table, positions, pick_given = earlier
            if (
                type(rows := tensors[first]) is kind
                and not copies
                and repeat(*tensors + (result := allocate(), table, positions))  # noqa: RUF005
            ):
                if gradients.are_due(rows, pick_given(tensors)):
                    results = [] if result is None else [result]
                    self._refuse_gradient(caller, batch, Operands._make(tensors), options, results)
                return result
            break
        results = super().__call__(caller, batch, Operands._make(tensors), options)
        return results[0] if results else None

    def _launched(
        self, caller: Caller, batch: Batch, plan: Plan, call: Call, operands: Any, options: Any
    ) -> None:
        if (batch._kernels.arch and not batch._keeps_plans) or (
            batch._guard and batch._guard.wants_every_call
        ):
            return
        signature, first = call.signature, int(operands.q is None)
        if signature.launch.quantises or operands.block_list is not None or self._needs_spare(signature):
            return
        repeat = plan.binding.attention_again(
            plan.buffer, *plan.header, signature.launch.numbers, batch._kernels.capture_id, call.records,
            bool(self.stored),
        )  # fmt: skip
        if not batch._keeps_plans:
            repeat = plan.planning_before(caller.call, repeat)
        rows = operands[first]
        allocate = frameworks.allocator(rows, *call.results[0][:2]) if call.results else lambda: None
        read = plan.metadata.table, plan.metadata.positions  # a plain mask reads no other metadata
        latest = options, first, type(rows), allocate, repeat, *read, call.pick_given
        key = self, get_ident()
        batch._repeats[key] = latest, *batch._repeats.get(key, ())[: _MOST_REPEATS - 1]

    def _needs_spare(self, signature: Signature) -> bool:
        """Whether q may have to be kept apart from `out`."""
        return bool(signature.launch.rereads_q)


class Write(_Repeating):
    """Stores k and v as they are."""

    name, stored = "write", _STORED

    def launch(self, plan: Plan, signature: Signature, operands: Any, results: list[Tensor]) -> None:
        _run(plan, signature, operands, _Work(plan.settled, True))


class Attend(_Repeating):
    """Attends a finished q to what the cache holds: [tokens, heads, v_dim]."""

    name, has_lse = "attend", True

    def results(self, operands: Mapping[str, Shaped], options: Any, key_rows: int) -> tuple[Result, ...]:
        return (_output(operands, options, False),)

    def out_may_be(self, options: Any) -> str:
        return "q"

    def launch(self, plan: Plan, signature: Signature, operands: Any, results: list[Tensor]) -> None:
        (out, lse), q = results, operands.q
        copies_q = signature.launch.rereads_q and out.data_ptr() == q.data_ptr()
        spare = _spare_q(signature, q) if copies_q else None
        _run(plan, signature, operands, _Work(plan.settled, copies_q, lse, None, spare, out))


class WriteAndAttend(_Repeating):
    """The prologue, the write and attention. The result is quantised if options.output says so."""

    name, stored, has_lse = "write_and_attend", _STORED, True

    def results(self, operands: Mapping[str, Shaped], options: Any, key_rows: int) -> tuple[Result, ...]:
        return (_output(operands, options, options.flat),)

    def out_may_be(self, options: Any) -> str:
        return "" if options.flat else "q"  # an adapter leaves its host's inputs unchanged

    def launch(self, plan: Plan, signature: Signature, operands: Any, results: list[Tensor]) -> None:
        (out, lse), layout, quantised = results, signature.layout, None
        if signature.launch.quantises:
            shape = (layout.tokens, layout.q_heads * layout.v_dim)
            quantised, out = out, frameworks.empty(operands.q, shape, layout.dtype)
        spare = _spare_q(signature, operands.q) if self._needs_spare(signature) else None
        _run(plan, signature, operands, _Work(plan.settled, True, lse, quantised, spare, out))

    def _needs_spare(self, signature: Signature) -> bool:
        """Otherwise the write leaves the finished q in `out`."""
        return bool(signature.launch.rereads_q) or signature.layout.qk_dim != signature.layout.v_dim


class WriteAndKeepQ(_Attention):
    """The prologue and the write of a fused q. Its result is the finished q, [tokens, heads, dim]."""

    name, stored = "write_and_keep_q", _STORED

    def check(self, arguments: Arguments, batch: BatchKind, options: Any) -> Signature:
        """Attention is to follow, so every page is checked before any is written."""
        layout, launch = super().check(arguments, batch, options)
        return Signature(dataclasses.replace(layout, attends=True, may_share=False), launch)

    def results(self, operands: Mapping[str, Shaped], options: Any, key_rows: int) -> tuple[Result, ...]:
        (tokens, _), dtype, _ = _output(operands, options._replace(output=None), True)
        return (Result((tokens, options.sizes[0], options.sizes[2]), dtype),)

    def launch(self, plan: Plan, signature: Signature, operands: Any, results: list[Tensor]) -> None:
        _run(plan, signature, operands, _Work(plan.settled, True, spare=results[0]))


class WriteAndGather(_Attention):
    """The prologue and the write of a fused q, for a batch that has key_starts.

    Its results are the fused rows after the prologue, and k and v [key_rows, kv_heads, dim]: each sequence's
    earlier tokens, dequantised, and then its new ones. Rows that belong to no live sequence are 0.
    """

    name, stored = "write_and_gather", _STORED

    def results(self, operands: Mapping[str, Shaped], options: Any, key_rows: int) -> tuple[Result, ...]:
        (heads, kv_heads, dim), ((tokens, _), dtype, _) = options.sizes, _output(operands, options, True)
        keys = Result((key_rows, kv_heads, dim), dtype, zeroed=True)
        return Result((tokens, fused_width(heads, kv_heads, dim, dim)), dtype, zeroed=True), keys, keys

    def launch(self, plan: Plan, signature: Signature, operands: Any, results: list[Tensor]) -> None:
        plan.binding.write_and_gather(*plan.opening, *results, signature.launch.numbers, *operands)


write, attend, write_and_attend, write_and_gather = Write(), Attend(), WriteAndAttend(), WriteAndGather()
write_and_keep_q = WriteAndKeepQ()
