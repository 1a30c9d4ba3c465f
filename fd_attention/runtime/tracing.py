"""Tells whether paddle.jit.to_static is following a call, and then gives way to fd_attention/static/."""

import importlib
import sys
from typing import Any

from fd_attention.runtime.frameworks import Tensor

_this = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    """SOT runs this as it is, whereas an import in a function would break its graph.

    `tracer` is the module, which imports Paddle. `leave_sot(recursive=True)` makes SOT end its graph and run
    the calling function unsimulated; anywhere else it does nothing. Host code needs it, since SOT fails on
    some dictionaries and turns a NamedTuple into a tuple.
    """
    if name == "tracer":  # kept, since every eager layer on Paddle asks for it
        return globals().setdefault(name, importlib.import_module("fd_attention.static.tracer"))
    if name == "leave_sot":
        return getattr(sys.modules.get("paddle.jit.sot.psdb"), "fallback", dict)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def is_traced(tensor: Tensor) -> bool:
    """Whether to_static is following the call that got this tensor. It is quick, and SOT can simulate it."""
    return hasattr(tensor, "stop_gradient") and _this.tracer.is_traced(tensor)


def any_symbolic(tensors: tuple[Tensor, ...]) -> bool:
    """Whether one is a value of a graph under construction, which has no memory."""
    return "paddle" in sys.modules and sys.modules["paddle"].pir.Value in map(type, tensors)
