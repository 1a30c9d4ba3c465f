"""Merges attention's results over disjoint sets of keys."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fd_attention.core.batch import Batch
from fd_attention.core.batch_kind import BatchKind
from fd_attention.core.checks import Arguments, Caller
from fd_attention.core.graphs import in_graphs
from fd_attention.core.layout import DTYPES
from fd_attention.core.operator import UNPLANNED, Operator, Result, Shaped, Signature
from fd_attention.runtime import frameworks, native, settings, tracing
from fd_attention.runtime.frameworks import Tensor

_PARTS = 8  # in one launch, as kMaxMergedParts in custom_ops/rules/merge.h
_MAX_ELEMENTS = 2**34  # the GPU counts chunks of 8 in 32 bits
_FIELDS = [f"{name}{part}" for part in range(_PARTS) for name in ("out", "lse")]


class _Options(NamedTuple):
    dtype: str = "float32"  # of the result


class Merge(Operator):
    name, caches, has_lse = "merge", (), True
    Operands, Options = collections.namedtuple("Operands", _FIELDS, defaults=[None] * len(_FIELDS)), _Options

    def check(self, arguments: Arguments, batch: BatchKind, options: Any) -> Signature:
        first = arguments.expect("out0", ("tokens", "heads", "dim"), *DTYPES)
        tokens, heads, dim = first.shape
        if dim % 8 or not dim or tokens * heads * dim > _MAX_ELEMENTS:
            raise arguments.error(
                f"{first.name} has shape {list(first.shape)}, but needs a dim that is a multiple of 8, "
                "and at most 2**34 elements"
            )
        for part in range(sum(field in arguments for field in _FIELDS[::2])):
            arguments.expect(f"out{part}", first.shape, *DTYPES)
            arguments.expect_aligned(f"out{part}")
            if (lse := arguments.expect_dtype(f"lse{part}", "float32")).shape != (tokens, heads):
                raise arguments.error(
                    f"{lse.name} has shape {list(lse.shape)}, but must be [{tokens}, {heads}]"
                )
        return Signature(UNPLANNED, batch.kernels.entry("merge") if tokens * heads else None)

    def results(self, operands: Mapping[str, Shaped], options: Any, key_rows: int) -> tuple[Result, ...]:
        return (Result(operands["out0"].shape, options.dtype),)

    def launch(self, plan: Any, signature: Signature, operands: Any, results: list[Tensor]) -> None:
        if signature.launch:
            native.binding().merge(*results, signature.launch, settings.cpu_threads(), *operands)


_merge = Merge()
_callers: dict[int, Caller] = {}  # by the first part of a launch


@in_graphs
def merge_states(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Attention over the union of disjoint sets of keys, from its results over each. It sums in float32.

    Args:
        outs: each [tokens, heads, dim], where dim is a multiple of 8. The result has the dtype of the first.
        lses: each one's natural log-sum-exp, float32 [tokens, heads]. Where that is -inf, its out is not
            read. At most one may include a sink.

    Returns:
        (out, lse). A row that saw no key in any part is 0, with a log-sum-exp of -inf.
    """
    tracing.leave_sot(recursive=True)
    for name, given in (("outs", outs), ("lses", lses)):
        if not isinstance(given, list | tuple) or any(x is None for x in given):
            raise TypeError(f"merge_states: {name} must be a list of tensors")
    if not len(outs) == len(lses) > 0:
        raise ValueError(
            f"merge_states: there are {len(outs)} outs and {len(lses)} lses, but each part needs both"
        )
    # Each further launch takes the float32 result so far as its first part.
    merged = [outs[0], lses[0]]
    for first in range(0, max(len(outs) - 1, 1), _PARTS - 1):
        own = range(first + 1, min(first + _PARTS, len(outs)))
        operands = Merge.Operands(*merged, *(x for part in own for x in (outs[part], lses[part])))
        options = _Options(frameworks.dtype_name(outs[0]) if own.stop == len(outs) else "float32")
        caller = _caller(first)
        merged = _merge(caller, Batch.unplanned(caller, outs[0]), operands, options, lse=True)
    return merged[0], merged[1]


def _caller(first: int) -> Caller:
    if first not in _callers:
        names = {
            f"{name}{i}": f"{name}s[{i and first + i}]" for i in range(_PARTS) for name in ("out", "lse")
        }
        _callers[first] = Caller("merge_states", **names, like="outs[0]")
    return _callers[first]
