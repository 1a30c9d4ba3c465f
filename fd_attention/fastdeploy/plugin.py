"""The entry point through which FastDeploy selects this backend. docs/fastdeploy.md has the set-up."""

import functools
import importlib
import logging
import os
from collections.abc import Callable
from typing import Any

from fd_attention.fastdeploy.backend import FlashAttentionBackend
from fd_attention.fastdeploy.host import ATTENTION, host_module, with_host_base
from fd_attention.runtime import settings

_VARIABLE, _NAME = "FD_ATTENTION_BACKEND", "FLASH_ATTN"
_log = logging.getLogger("fd_attention")


def register() -> None:
    """With FDA_ENABLE=1, puts FlashAttentionBackend in the place of FastDeploy's class of that name."""
    if not settings.switch("FDA_ENABLE") or host_module("fastdeploy") is None:
        return
    selector: Any = importlib.import_module(f"{ATTENTION}.attention_selecter")
    if not isinstance(selector._get_attn_backend, _CheckedSelection):
        selector._get_attn_backend = _CheckedSelection(selector._get_attn_backend)
    # Unset would mean FastDeploy's default backend. It reads the variable at each use; workers inherit it.
    os.environ[_VARIABLE] = os.environ.get(_VARIABLE) or _NAME
    _check_choice()
    backend = with_host_base(FlashAttentionBackend)
    for name in (ATTENTION, f"{ATTENTION}.flash_attn_backend"):
        vars(importlib.import_module(name))["FlashAttentionBackend"] = backend
    selector._get_attn_backend.cache_clear()
    _announce()


class _CheckedSelection:
    """FastDeploy's memoised choice, which now fails rather than give another backend.

    Some callers only log what a plugin raises, and would go on to serve with the stock kernels.
    """

    def __init__(self, select: Callable[..., Any]) -> None:
        self._select = select

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        _check_choice()
        backend = self._select(*args, **keywords)
        if not issubclass(backend, FlashAttentionBackend):
            raise RuntimeError(
                f"fd_attention: FDA_ENABLE=1, but FastDeploy selected {backend!r}; "
                "another plugin or this version of FastDeploy overrides the choice"
            )
        return backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._select, name)


def _check_choice() -> None:
    if (name := os.environ.get(_VARIABLE)) != _NAME:
        raise ValueError(
            f"fd_attention: FDA_ENABLE=1 conflicts with {_VARIABLE}={name}. Set that to {_NAME} or leave it "
            "unset, or unset FDA_ENABLE"
        )


@functools.cache
def _announce() -> None:
    """Makes the package's log visible. A backend names its kernels at its first step, on its own device."""
    if not _log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(process)d %(name)s: %(message)s"))
        _log.addHandler(handler)
    _log.setLevel(_log.level or logging.INFO)
    _log.info("%s=%s now selects fd_attention.FlashAttentionBackend", _VARIABLE, _NAME)
