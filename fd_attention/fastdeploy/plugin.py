"""The entry point through which FastDeploy selects these backends. docs/fastdeploy.md has the set-up."""

import functools
import importlib
import logging
import os
from collections.abc import Callable
from typing import Any

from fd_attention.fastdeploy.backend import FlashAttentionBackend
from fd_attention.fastdeploy.dsa import DSAAttentionBackend
from fd_attention.fastdeploy.host import ATTENTION, host_module, with_host_base
from fd_attention.fastdeploy.mla import MLAAttentionBackend
from fd_attention.runtime import settings

_VARIABLE, _DEFAULT = "FD_ATTENTION_BACKEND", "FLASH_ATTN"
# With the module that has FastDeploy's class of the same name.
_BACKENDS: dict[str, tuple[type, str]] = {
    _DEFAULT: (FlashAttentionBackend, "flash_attn_backend"),
    "MLA_ATTN": (MLAAttentionBackend, "mla_attention_backend"),
    "DSA_ATTN": (DSAAttentionBackend, "dsa_attention_backend"),
}
_log = logging.getLogger("fd_attention")


def register() -> None:
    """With FDA_ENABLE=1, puts the chosen backend in the place of FastDeploy's class of that name."""
    if not settings.switch("FDA_ENABLE") or host_module("fastdeploy") is None:
        return
    selector: Any = importlib.import_module(f"{ATTENTION}.attention_selecter")
    if not isinstance(selector._get_attn_backend, _CheckedSelection):
        selector._get_attn_backend = _CheckedSelection(selector._get_attn_backend)
    # Unset would mean FastDeploy's default backend. It reads the variable at each use; workers inherit it.
    choice = os.environ[_VARIABLE] = os.environ.get(_VARIABLE) or _DEFAULT
    backend, module = _chosen()
    for name in (f"{ATTENTION}.{module}", ATTENTION):
        vars(importlib.import_module(name))[backend.__name__] = with_host_base(backend)
    selector._get_attn_backend.cache_clear()
    _announce(choice)


class _CheckedSelection:
    """FastDeploy's memoised choice, which now fails rather than give another backend.

    Some callers only log what a plugin raises, and would go on to serve with the stock kernels.
    """

    def __init__(self, select: Callable[..., Any]) -> None:
        self._select = select

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        ours, _ = _chosen()
        backend = self._select(*args, **keywords)
        if not issubclass(backend, ours):
            raise RuntimeError(
                f"fd_attention: FDA_ENABLE=1, but FastDeploy selected {backend!r}; "
                "another plugin or this version of FastDeploy overrides the choice"
            )
        return backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._select, name)


def _chosen() -> tuple[type, str]:
    if (name := os.environ.get(_VARIABLE, "")) not in _BACKENDS:
        raise ValueError(
            f"fd_attention: FDA_ENABLE=1 conflicts with {_VARIABLE}={name}. Set that to one of "
            f"{', '.join(_BACKENDS)} or leave it unset, or unset FDA_ENABLE"
        )
    return _BACKENDS[name]


@functools.cache
def _announce(choice: str) -> None:
    """Makes the package's log visible. A backend names its kernels at its first step, on its own device."""
    if not _log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(process)d %(name)s: %(message)s"))
        _log.addHandler(handler)
    _log.setLevel(_log.level or logging.INFO)
    _log.info("%s=%s now selects fd_attention.%s", _VARIABLE, choice, _BACKENDS[choice][0].__name__)
