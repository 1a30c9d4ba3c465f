"""What an operator declares, and the one way in which every call of it runs."""

import functools
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple, Protocol

from fd_attention.core.batch import Batch
from fd_attention.core.batch_kind import BatchKind
from fd_attention.core.checks import Arguments, Caller
from fd_attention.core.layout import Layout
from fd_attention.core.overlap import check_apart
from fd_attention.core.plan import Plan
from fd_attention.runtime import frameworks, gradients, native, tracing
from fd_attention.runtime.frameworks import Tensor

OPERATORS: dict[str, "Operator"] = {}  # by name
UNPLANNED = Layout("float32", "plain", 0, 0, 0, 0, 0, 0, 0)  # of an operator that knows no sequences


class Shaped(Protocol):
    """A tensor's description, or a static graph's value. In the latter a size may be -1."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    zeroed: bool = False  # for a kernel that leaves some rows unwritten


class Signature(NamedTuple):
    """What a call's shapes and options come to."""

    layout: Layout
    launch: Any  # for the operator's own launch()


class Call(NamedTuple):
    """A call that has been checked."""

    signature: Signature
    results: tuple[Result, ...]
    records: bytes  # that describe its operands
    pick_given: Callable[[Any], tuple[Tensor, ...]]  # those that are not None


class Operator:
    """One kind of call on a Batch. A subclass declares it, and its one instance is called.

    Dispatch, the checks of `out`, the refusal of gradients and the op of static graphs follow from this.
    """

    name: ClassVar[str]  # saved models hold it
    # Two NamedTuples with a default for each field: tensors, of which a call's first has a row for each
    # token, and constants that JSON can hold.
    Operands: ClassVar[Any]
    Options: ClassVar[Any]
    caches: ClassVar[tuple[str, ...]]  # operands, of which a call's first tells a step's layers apart
    stored: ClassVar[tuple[str, ...]] = ()  # the operands that it writes to those, if it does
    has_lse: ClassVar[bool] = False

    def __init__(self) -> None:
        OPERATORS[self.name] = self

    def check(self, arguments: Arguments, batch: BatchKind, options: Any) -> Signature:
        """Raises for what it cannot serve, and then loads its kernels. It runs once for equal arguments."""
        raise NotImplementedError

    def results(self, operands: Mapping[str, Shaped], options: Any, key_rows: int) -> tuple[Result, ...]:
        """What a call returns, without any log-sum-exp. A caller's `out` stands for the first."""
        return ()

    def launch(self, plan: Plan, signature: Signature, operands: Any, results: list[Tensor]) -> None:
        """The native call, for a step that has tokens. With has_lse, the last result is that or None."""
        raise NotImplementedError

    def writes(self, operands: Mapping[str, Shaped], options: Any) -> tuple[str, ...]:
        """The operands that a call changes in place."""
        return tuple(name for name in self.caches if name in operands) if self.stored else ()

    def out_may_be(self, options: Any) -> str:
        """The one operand that `out` may lie on, row for row."""
        return ""

    def __call__(
        self, caller: Caller, batch: Batch, operands: Any, options: Any, out: Tensor = None, lse: bool = False
    ) -> list[Tensor]:
        """Checks, plans if it must, and launches. Returns the results, and with has_lse that or None."""
        for rows in operands:
            if rows is not None:
                break
        if tracing.is_traced(rows):
            return tracing.tracer.call(self, caller, batch, operands, options, out, lse)  # type: ignore[no-any-return]
        call = self.rehearse(caller, batch, operands, options, out)
        signature, made = call.signature, call.results
        plan: Any = None if signature.layout is UNPLANNED else self._plan(caller, batch, call, operands)
        results = [] if out is None else [out]
        for shape, dtype, zeroed in made if out is None else made[1:]:
            results.append((frameworks.zeros if zeroed else frameworks.empty)(rows, shape, dtype))
        if self.has_lse:
            results.append(frameworks.empty(rows, made[0].shape[:2], "float32") if lse else None)
        if plan is None or plan.tokens:
            self.launch(plan, signature, operands, results)
        if plan is not None:
            plan.raise_on_cpu(caller.call)
            if plan.tokens and out is None and not lse:
                self._launched(caller, batch, plan, call, operands, options)
        if gradients.are_due(rows, call.pick_given(operands)):
            self._refuse_gradient(caller, batch, operands, options, results)
        return results

    def rehearse(self, caller: Caller, batch: Batch, operands: Any, options: Any, out: Tensor = None) -> Call:
        """Raises for all that the host can know to be wrong with a call."""
        if tracing.copies and self.stored:
            tracing.refuse_copies(caller.call, *(getattr(operands, name) for name in self.caches))
        call = _check(self, caller, native.binding().describe(*operands, out), batch._kind, options)
        if out is not None:
            inputs = {caller.name_of(name): x for name, x in zip(operands._fields, operands, strict=True)}
            twin = caller.name_of(self.out_may_be(options))
            check_apart(caller.call, caller.name_of("out"), out, inputs, twin)
        return call

    def _plan(self, caller: Caller, batch: Batch, call: Call, operands: Any) -> Plan:
        return batch._plan(caller.call, call.signature.layout, self.cache_of(operands), bool(self.stored))

    def _launched(
        self, caller: Caller, batch: Batch, plan: Plan, call: Call, operands: Any, options: Any
    ) -> None:
        """After a launch with no `out` or `lse`."""

    def cache_of(self, operands: Any) -> Tensor:
        for name in self.caches:
            if (cache := getattr(operands, name)) is not None:
                return cache
        return None

    def _refuse_gradient(
        self, caller: Caller, batch: Batch, operands: Any, options: Any, results: list[Tensor]
    ) -> None:
        caches = [getattr(operands, name) for name in self.caches]
        gradients.refuse(caller.call, results, operands, caches, self._stored(operands, options), batch)

    def _stored(self, operands: Any, options: Any) -> list[Tensor]:
        return [getattr(operands, name) for name in self.stored]


@functools.lru_cache(maxsize=4096)
def _check(operator: Operator, caller: Caller, records: bytes, batch: BatchKind, options: Any) -> Call:
    """`records` describe the operands, and then `out`."""
    names = operator.Operands._fields
    arguments = Arguments(caller.call, records, " ".join((*names, "out")), batch.device, caller.names)
    signature = operator.check(arguments, batch, options)
    given = [index for index, name in enumerate(names) if name in arguments]
    pick = itemgetter(*given) if given[1:] else itemgetter(slice(given[0], given[0] + 1))
    results = operator.results(arguments.specs, options, batch.key_rows)
    return Call(signature, results, records, pick)


forget_checks = _check.cache_clear
