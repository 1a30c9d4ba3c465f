"""Prepares Paddle for saved models and static graphs once it is imported, whoever imports it and when."""

import contextlib
import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from fd_attention.runtime import tracing

_INSTALLERS = (
    ("saved", "install_for_programs"),
    ("saved", "install_for_predictors"),
    ("guards", "install"),
    ("hooks", "mark_calls"),
)


def install() -> None:
    tracing.register("tracer", "fd_attention.integrations.static.tracer")
    if sys.modules.get("paddle"):
        _prepare_paddle()
    else:
        sys.meta_path.insert(0, _AfterPaddle())


def mark_calls() -> None:
    tracing.mark = mark = sys.modules["paddle"].jit.not_to_static
    for function in tracing.as_written:
        mark(function)


def _prepare_paddle() -> None:
    for module, function in _INSTALLERS:
        # A Paddle that lacks a name must still import and run eagerly. Loading the op then raises for it.
        with contextlib.suppress(ImportError, AttributeError):
            getattr(importlib.import_module(f"fd_attention.integrations.static.{module}"), function)()


class _AfterPaddle(importlib.abc.MetaPathFinder):
    """Finds Paddle as the other finders do, and extends its loader."""

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "paddle":
            return None
        others = (x for x in sys.meta_path if hasattr(x, "find_spec") and not isinstance(x, _AfterPaddle))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_prepare(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve other modules too
                    _prepare_paddle()

            spec.loader.exec_module = execute_and_prepare  # type: ignore[method-assign]
        return spec
