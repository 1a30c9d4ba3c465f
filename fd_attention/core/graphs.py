"""How a public call behaves under paddle.jit.to_static."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from fd_attention.core.checks import UnsupportedOptionError
from fd_attention.runtime import tracing

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def in_graphs(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """A full graph calls it as it is written, with symbolic values, and each of its operators becomes an op.

    Under SOT it runs eagerly between two graphs, for which it must begin with tracing.leave_sot().
    """
    tracing.as_written.append(function)
    if tracing.mark:
        tracing.mark(function)
    return function


def between_graphs(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """For a call that reads the host. SOT runs it eagerly between two graphs. A full graph refuses it."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        tracing.leave_sot(recursive=True)
        if tracing.any_symbolic((*args, *kwargs.values())):
            # to_static has rewritten and renamed the function by now.
            owner = f"{type(args[0]).__name__}." if "self" in signature.parameters else ""
            name = owner + function.__name__.removeprefix("_orig_")
            raise UnsupportedOptionError(f"{name} runs under SOT, but not in a full static graph")
        return function(*args, **kwargs)

    call.__signature__ = signature  # type: ignore[attr-defined]  # to_static ignores __wrapped__
    return call
