"""Tells whether paddle.jit.to_static is following a call, and then gives way to a registered module.

An eager call needs none of Paddle's JIT names: where one is missing, nothing is being traced with it.
A module with __getattr__ is slow to give any attribute, so an eager layer's path imports its names directly.
"""

import importlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

from fd_attention.runtime.frameworks import Tensor

_this = sys.modules[__name__]
# The addresses of the living tensors that a graph has returned in place of a view, with the op that copied.
copies: dict[int, tuple[weakref.ref[Tensor], str]] = {}
_registered: dict[str, str] = {}
# The functions that a full graph is to call as they are written, and what marks one so once Paddle is there.
as_written: list[Callable[..., Any]] = []
mark: Callable[[Callable[..., Any]], object] | None = None


def register(name: str, module: str) -> None:
    """Makes a module that imports Paddle an attribute of this one, to be imported when it is first asked for.

    `tracer` takes the calls of operators.
    """
    _registered[name] = module


def __getattr__(name: str) -> Any:
    """SOT runs this as it is, whereas an import in a function would break its graph.

    `leave_sot(recursive=True)` makes SOT end its graph and run the calling function unsimulated; anywhere
    else it does nothing. Host code needs it, since SOT fails on some dictionaries and turns a NamedTuple into
    a tuple. `in_sot()` is true only while SOT simulates.
    """
    if name in _registered:
        return globals().setdefault(name, importlib.import_module(_registered[name]))
    if name == "leave_sot":
        return getattr(sys.modules.get("paddle.jit.sot.psdb"), "fallback", dict)
    if name == "in_sot":  # kept, like the next, since every eager layer on Paddle asks for it
        found = getattr(sys.modules.get("paddle.base.dygraph.base"), "in_sot_simulation_mode", bool)
    elif name == "Value":
        found = getattr(sys.modules.get("paddle.pir"), "Value", None)
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, found) if "paddle" in sys.modules else found


def is_traced(tensor: Tensor) -> bool:
    """Whether to_static is following the call that got this tensor. It is quick, and SOT can simulate it."""
    return hasattr(tensor, "stop_gradient") and (_this.in_sot() or type(tensor) is _this.Value)


def any_symbolic(tensors: tuple[Tensor, ...]) -> bool:
    """Whether one is a value of a graph under construction, which has no memory."""
    return "paddle" in sys.modules and _this.Value in map(type, tensors)


def in_graph_of(like: Tensor, layer: Any, tensor: Tensor) -> Tensor:
    """A tensor that a layer uses. If `like` is symbolic, it is a parameter that is saved with the layer."""
    return _this.tracer.parameter(layer, tensor) if any_symbolic((like,)) else tensor


def refuse_copies(call: str, *caches: Tensor) -> None:
    """Before a write. SOT hands a slice across a graph break as a copy."""
    for cache in caches:
        if not (hasattr(cache, "stop_gradient") and (found := copies.get(cache.data_ptr()))):
            continue
        copy, maker = found[0](), found[1]
        if copy is not None and copy.data_ptr() == cache.data_ptr():  # or it has let go of that memory
            raise ValueError(
                f"{call}: a cache comes from {maker}, which copies in a static graph, so the write would be "
                "lost. Make each cache an argument or a buffer of its own"
            )
