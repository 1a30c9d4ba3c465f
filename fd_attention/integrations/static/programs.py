"""Reads from a program what its runs must be checked for."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from paddle.autograd.backward_utils import ValueDict, ValueSet

OP = "custom_op.fd_attention_"
_DETACH = "pd_op.share_data_"
# Each gives a view in eager mode.
_VIEWS = frozenset(
    f"pd_op.{name}"
    for name in (
        "slice", "strided_slice", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "split",
        "split_with_num", "unbind", "view_shape", "view_dtype", "as_strided",
    )
)  # fmt: skip


class Uses(NamedTuple):
    """By position among a program's inputs, or among its outputs."""

    caches: list[int]  # the inputs that an op of ours writes
    stored: list[int]  # those on which such a write depends
    sources: list[int]  # those on which any op of ours depends
    results: list[int]  # the outputs that depend on one
    copies: list[tuple[int, int, str]]  # an output that eager mode makes a view, its input, and its op


def uses_of(program: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> Uses:
    ops, places = program.global_block().ops, ValueDict()
    for index, value in enumerate(inputs):
        places[value] = index
    views = [(index, *_viewed(value)) for index, value in enumerate(outputs)]
    copies = [(index, places[root], maker) for index, root, maker in views if maker and root in places]
    ours = [op for op in ops if any(inner.name() == OP for inner in _within(op))]
    if not ours:
        return Uses([], [], [], [], copies)
    caches = ValueSet([cache for op in ours for cache in written(op)])
    stored, sources = _before(ops, [op for op in ours if list(written(op))]), _before(ops, ours)
    after = ValueSet([value for op in ours for value in op.results()])
    for op in ops:
        if op.name() != _DETACH and any(value in after for value in _operands(op)):
            after.update(op.results())
    among_inputs = _positions(inputs, caches), _positions(inputs, stored), _positions(inputs, sources)
    return Uses(*among_inputs, _positions(outputs, after), copies)


def written(op: Any) -> Iterator[Any]:
    """The caches that an op writes, or that those in its branches or loop do."""
    for inner in _within(op):
        if inner.name() == OP:
            yield from (cache for cache in inner.operands_source()[1:] if cache.initialized())


def _within(op: Any) -> Iterator[Any]:
    yield op
    for block in op.blocks():
        for inner in block.ops:
            yield from _within(inner)


def _operands(op: Any) -> list[Any]:
    return [value for inner in _within(op) for value in inner.operands_source() if value.initialized()]


def _before(ops: Sequence[Any], last: Sequence[Any]) -> Any:
    values = ValueSet([value for op in last for value in _operands(op)])
    for op in reversed(ops):
        if op.name() != _DETACH and any(value in values for value in op.results()):
            values.update(_operands(op))
    return values


def _positions(values: Sequence[Any], chosen: Any) -> list[int]:
    return [index for index, value in enumerate(values) if value in chosen]


def _viewed(value: Any) -> tuple[Any, str | None]:
    """The value that eager mode would give a view of, and the op that does so, if any."""
    maker = None
    while (op := value.get_defining_op()) is not None and (
        op.name() in _VIEWS or op.name() == "builtin.split"
    ):
        value, maker = op.operand_source(0), op.name()
    return value, maker
