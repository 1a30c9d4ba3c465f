"""No call has a gradient. Where one would be due, a result gets an autograd node whose backward raises.

That node replaces the tensor's history, and a cache never gets one. So a buffer that serves step after step
holds the graph of one step.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from fd_attention.runtime import frameworks
from fd_attention.runtime.frameworks import Tensor

_DIFFERENTIABLE = ("float16", "bfloat16", "float32", "float64")
_MARK = "_fd_attention_refuses_gradient"
# The caches that hold something which needs a gradient: by address, and then by the identity of an object
# that keeps the address taken. That is the cache, or a batch, which also has the tensors that were stored.
_stored: dict[int, dict[int, Sequence[Tensor]]] = {}


class _Modes(dict[type, tuple[Callable[[], bool], bool]]):
    """For a class of tensor: whether autograd is on, and whether it is Paddle's."""

    def __missing__(self, kind: type) -> tuple[Callable[[], bool], bool]:
        self[kind] = bool, False  # the views in a static graph's op have no autograd
        for name in ("paddle", "torch"):
            if sys.modules.get(name) and issubclass(kind, sys.modules[name].Tensor):
                self[kind] = sys.modules[name].is_grad_enabled, name == "paddle"
        return self[kind]


_modes = _Modes()


def are_due(like: Tensor, operands: Sequence[Tensor]) -> bool:
    """Whether refuse() may have work to do. Every eager layer asks, so this is quick."""
    is_enabled, is_paddle = _modes[type(like)]
    if not is_enabled():
        return False
    try:
        if is_paddle:
            for x in operands:
                if x is not None and not x.stop_gradient:
                    return True
        else:
            for x in operands:
                if x is not None and x.requires_grad:
                    return True
    except AttributeError:  # a tensor of the other framework
        return True
    return bool(_stored)


def refuse(
    call: str,
    results: Sequence[Tensor],
    operands: Sequence[Tensor],
    caches: Sequence[Tensor] = (),
    stored: Sequence[Tensor] = (),
    batch: Any = None,
) -> None:
    """After a call, makes backward raise through its results, and through later calls that read its writes.

    Args:
        results: changed in place. Any tensor here and below may be None.
        operands: all that the call read, its caches too.
        caches, stored: what it wrote to, and the operands that went into those.
        batch: keeps `stored` for its later calls, so that a gradient asked for those alone is refused too.
    """
    if kept := [x for x in stored if _needs_gradient(x)]:
        for cache in (x for x in caches if x is not None):
            _remember(cache.data_ptr(), _root(cache), ())
            if batch is not None:
                _remember(cache.data_ptr(), batch, (cache, *kept))
    given = [x for x in operands if x is not None]
    writes = [owners for x in given if (owners := _stored.get(x.data_ptr()))] if _stored else []
    given += [x for owners in writes for x in owners.get(id(batch), ())]
    sources = [x for x in given if _needs_gradient(x)]
    if sources or writes:
        for result in results:
            if result is not None and frameworks.dtype_name(result) in _DIFFERENTIABLE:
                _mark(call, result, sources)


def _needs_gradient(x: Tensor) -> bool:
    return bool(getattr(x, "requires_grad", False))


def _root(x: Tensor) -> Tensor:
    """Only torch tells what a view is of."""
    base = None if frameworks.is_paddle(x) else x._base
    return x if base is None else base


def _remember(address: int, owner: Any, tensors: Sequence[Tensor]) -> None:
    owners = _stored.setdefault(address, {})
    if id(owner) not in owners:
        weakref.finalize(owner, _forget, address, id(owner))
    owners[id(owner)] = tensors


def _forget(address: int, owner: int) -> None:
    owners = _stored.get(address, {})
    owners.pop(owner, None)
    if not owners:
        _stored.pop(address, None)


def _mark(call: str, result: Tensor, sources: Sequence[Tensor]) -> None:
    framework, root = frameworks.module_of(result), _root(result)
    anchor = framework.empty([1], device="cpu")  # a node needs one input that needs a gradient
    anchor.requires_grad = True
    inputs = [anchor]
    for x in sources:
        if frameworks.module_of(x) is not framework:
            continue
        if _root(x) is not root:
            inputs.append(x)
        elif not hasattr(root, _MARK):  # an alias, since a leaf may not be an input and the output
            inputs.append(root[None])
    setattr(root, _MARK, True)
    node = _node(framework)
    node.apply(call, lambda: root, *inputs)
    if root is result:
        return
    views = framework._C._autograd
    if views._get_creation_meta(result) == views.CreationMeta.DEFAULT:
        framework.autograd.graph.increment_version(root)  # each view then takes up its root's history
    else:  # such as a part of split(), which torch would refuse to use after that
        node.apply(call, lambda: result, root)


@functools.cache
def _node(framework: Any) -> Any:
    autograd = framework.autograd
    base: Any = autograd.PyLayer if framework.__name__ == "paddle" else autograd.Function

    class NoGradient(base):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, call: str, result: Callable[[], Tensor], *sources: Tensor) -> Tensor:
            """The result is no argument, or its earlier history would be kept."""
            context.call = call
            return result()

        @staticmethod
        def backward(context: Any, *_: Tensor) -> NoReturn:
            raise NotImplementedError(
                f"{context.call} has no gradient: fd_attention is for inference. Train with the framework's "
                "own attention, or call this under no_grad() to treat its result as a constant"
            )

    return NoGradient
