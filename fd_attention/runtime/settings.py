"""The environment variables that the package reads. docs/building.md lists them for users."""

import os
import shlex
from pathlib import Path

import platformdirs

SHARING = ("never", "auto", "always")


def switch(name: str, default: bool = False) -> bool:
    """An on/off variable."""
    value = os.environ.get(name, "").lower()
    if value not in ("", "0", "1", "false", "true"):
        raise ValueError(f"{name}={value!r}: use 0 or 1")
    return value in ("1", "true") if value else default


def cache_dir() -> Path:
    folder = os.environ.get("FDA_CACHE_DIR") or platformdirs.user_cache_dir("fd_attention")
    return Path(folder).expanduser().absolute()  # dlopen would look for a bare file name elsewhere


def nvcc_flags() -> list[str]:
    """More arguments for nvcc, for tuning experiments."""
    return shlex.split(os.environ.get("FDA_NVCC_FLAGS", ""))


def forced_kernels() -> str:
    """The names of kernel families to use in place of the best ones, separated by commas."""
    return os.environ.get("FDA_KERNELS", "")


def sharing() -> str:
    """When sequences that begin with the same pages read them once."""
    value = os.environ.get("FDA_SHARE_PREFIXES") or "auto"
    if value not in SHARING:
        raise ValueError(f"FDA_SHARE_PREFIXES={value!r}: use never, auto or always")
    return value


def _count(name: str) -> int:
    """A variable that counts something, or 0 if it is unset."""
    value = os.environ.get(name)
    if value and not (value.isdecimal() and 1 <= int(value) <= 1024):
        raise ValueError(f"{name}={value!r}: use a whole number from 1 to 1024")
    return int(value or 0)


def cpu_threads() -> int:
    return _count("FDA_NUM_THREADS") or len(os.sched_getaffinity(0))


def max_sms() -> int:
    """The most SMs that attention may use, or 0 for all."""
    return _count("FDA_MAX_SMS")
