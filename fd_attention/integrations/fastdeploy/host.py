"""Finds FastDeploy, which is optional and slow to import."""

import functools
import importlib
from types import ModuleType

ATTENTION = "fastdeploy.model_executor.layers.attention"


def host_module(name: str) -> ModuleType | None:
    """A module of FastDeploy's, or None if it does not import."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def with_host_base(backend: type) -> type:
    """The class, or where FastDeploy imports a subclass that is also its AttentionBackend."""
    module = host_module(f"{ATTENTION}.base_attention_backend")
    if module is None or issubclass(backend, module.AttentionBackend):
        return backend
    return _joined(backend, module.AttentionBackend)


@functools.cache
def _joined(backend: type, base: type) -> type:
    return type(
        backend.__name__, (backend, base), {"__module__": backend.__module__, "__doc__": backend.__doc__}
    )
