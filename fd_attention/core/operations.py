"""What the core does with a layer's operands. Each checks, plans if it must, and makes one native call."""

from fd_attention.core.batch import Batch
from fd_attention.core.layout import Layout
from fd_attention.core.operands import Caller, Operands, Options
from fd_attention.core.overlap import check_apart
from fd_attention.core.plan import Plan
from fd_attention.core.signature import check_call
from fd_attention.runtime import frameworks, gradients, native, tracing
from fd_attention.runtime.frameworks import Tensor


def _prepare(
    caller: Caller, batch: Batch, operands: Operands, options: Options, work: str, out: Tensor = None
) -> tuple[Plan, Layout, bytes, bytes]:
    records = native.binding().describe(*operands, out)
    layout, numbers, rope_tables = check_call(caller, records, batch._kind, options, work)
    if rope_tables < batch._num_seqs:
        raise ValueError(
            f"{caller.call}: {caller.name_of('rope')} has tables for {rope_tables} sequences, "
            f"but the step has {batch._num_seqs}"
        )
    return batch._plan(caller.call, layout, operands.key_cache, work == "write"), layout, numbers, records


def _refuse_gradient(caller: Caller, batch: Batch, t: Operands, writes: bool, *results: Tensor) -> None:
    stored = (
        t._replace(q=t.q if t.k is None else None, q_norm=None, sinks=None, slopes=None) if writes else ()
    )
    gradients.refuse(caller.call, results, t, (t.key_cache, t.value_cache), stored, batch)


def _check_apart(caller: Caller, out: Tensor, t: Operands, twin: str = "") -> None:
    inputs = {caller.name_of(field): x for field, x in zip(t._fields, t, strict=True) if x is not None}
    check_apart(caller.call, caller.name_of("out"), out, inputs, twin)


def write(caller: Caller, batch: Batch, operands: Operands, options: Options) -> None:
    """Stores k and v as they are."""
    if tracing.is_traced(operands.k):
        tracing.tracer.write(caller, batch, operands, options)
        return
    if tracing.copies:
        tracing.refuse_copies(caller.call, operands.key_cache, operands.value_cache)
    plan, _, numbers, _ = _prepare(caller, batch, operands, options, "write")
    plan.run(True, numbers, operands)
    plan.raise_on_cpu(caller.call)
    if gradients.are_due(operands.key_cache, operands):
        _refuse_gradient(caller, batch, operands, True)


def attend(
    caller: Caller, batch: Batch, operands: Operands, options: Options, out: Tensor = None, lse: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Attends a finished q to what the cache holds. Returns out, and the log-sum-exp if asked for."""
    if tracing.is_traced(operands.q):
        out, sums = tracing.tracer.attend(caller, batch, operands, options, out, lse)
        return out, sums
    plan, layout, numbers, _ = _prepare(caller, batch, operands, options, "attend", out)
    rows = (layout.tokens, layout.q_heads)
    if out is None:
        out = frameworks.empty(operands.q, (*rows, layout.v_dim), layout.dtype)
    else:
        _check_apart(caller, out, operands, twin=caller.name_of("q"))
    sums = frameworks.empty(operands.q, rows, "float32") if lse else None
    plan.run(False, numbers, operands, out, sums)
    plan.raise_on_cpu(caller.call)
    if gradients.are_due(operands.key_cache, operands):
        _refuse_gradient(caller, batch, operands, False, out, sums)
    return out, sums


def write_and_attend(
    caller: Caller, batch: Batch, operands: Operands, options: Options, out: Tensor = None
) -> Tensor:
    """The prologue, the write and attention: [tokens, heads * v_dim], quantised if options.output says so."""
    if tracing.copies:
        tracing.refuse_copies(caller.call, operands.key_cache, operands.value_cache)
    # A step's layers mostly differ in addresses alone. Leaving that test to the native call saves a fifth
    # of the host's time.
    if out is None and (earlier := batch._repeats.get(options)):
        allocate, repeat = earlier
        result = allocate()
        if repeat(result, None, None, None, *operands):
            if gradients.are_due(operands.key_cache, operands):
                _refuse_gradient(caller, batch, operands, options.stores, result)
            return result
    plan, layout, numbers, records = _prepare(caller, batch, operands, options, "write_attend", out)
    shape = (layout.tokens, layout.q_heads * layout.v_dim)
    if out is None:
        out = frameworks.empty(operands.q, shape, options.output[0] if options.output else layout.dtype)
    else:
        _check_apart(caller, out, operands)
    spare = None
    if layout.qk_dim != layout.v_dim or layout.sink_keys or not batch._kind.plain_mask:  # q must outlive it
        spare = frameworks.empty(operands.q, (layout.tokens, layout.q_heads * layout.qk_dim), layout.dtype)
    if options.output:
        plan.run(True, numbers, operands, frameworks.empty(operands.q, shape, layout.dtype), None, out, spare)
    else:
        plan.run(True, numbers, operands, out, spare=spare)
        if batch._kernels.arch and batch._is_fixed and layout.tokens and spare is None:
            repeat = plan.repeater(records, batch._kernels.capture_id, batch._plans[0], numbers)
            batch._repeats[options] = (frameworks.allocator(batch._any, shape, layout.dtype), repeat)
    plan.raise_on_cpu(caller.call)
    if gradients.are_due(operands.key_cache, operands):
        _refuse_gradient(caller, batch, operands, options.stores, out)
    return out


def write_and_gather(
    caller: Caller, batch: Batch, operands: Operands, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    """The prologue and the write of a fused q, for a batch that has key_starts.

    Returns:
        The fused rows after the prologue, and k and v [key_rows, kv_heads, dim]: each sequence's earlier
        tokens, dequantised, and then its new ones. Rows that belong to no live sequence are 0.
    """
    if tracing.copies:
        tracing.refuse_copies(caller.call, operands.key_cache, operands.value_cache)
    plan, layout, numbers, _ = _prepare(caller, batch, operands, options, "write_gather")
    width = (layout.q_heads + 2 * layout.kv_heads) * layout.qk_dim
    finished = frameworks.zeros(operands.q, (layout.tokens, width), layout.dtype)
    shape = (batch._lengths.key_rows, layout.kv_heads, layout.qk_dim)
    k, v = (frameworks.zeros(operands.q, shape, layout.dtype) for _ in range(2))
    plan.write_and_gather(numbers, finished, k, v, operands)
    plan.raise_on_cpu(caller.call)
    if gradients.are_due(operands.key_cache, operands):
        _refuse_gradient(caller, batch, operands, True, finished, k, v)
    return finished, k, v
