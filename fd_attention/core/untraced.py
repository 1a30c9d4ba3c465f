"""For the calls that have no op in a static graph."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from fd_attention.core.checks import UnsupportedOptionError
from fd_attention.runtime import tracing

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def between_graphs(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """SOT ends its graph and runs the function eagerly. A full graph refuses it."""

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        tracing.leave_sot(recursive=True)
        if tracing.any_symbolic((*args, *kwargs.values())):
            raise UnsupportedOptionError(
                f"{function.__qualname__} runs under SOT, but not in a full static graph"
            )
        return function(*args, **kwargs)

    return call
