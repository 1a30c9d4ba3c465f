"""Where signals go: FastDeploy's queue and its two shared words, and the variables that name them."""

import contextlib
import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from fd_attention.runtime import settings

_IPC_CREAT = 0o1000
_KEY_FOLDER = "/opt/"
_libc = ctypes.CDLL(None, use_errno=True)
_Value = TypeVar("_Value")


class Word(NamedTuple):
    address: int = 0
    descriptor: int = -1


class Destination(NamedTuple):
    """A queue for per_chunk, or the two words for per_query."""

    name: str
    queue: int = -1
    layer: Word = Word()
    step: Word = Word()


# By inode. None is ever unmapped, since a step that is under way may still write it.
_words: dict[int, Word] = {}


def signals_are_on() -> bool:
    """FastDeploy sets this on a prefill instance."""
    return settings.switch("FLAGS_fmt_write_cache_completed_signal")


def timeout_seconds() -> float:
    return _setting("FDA_SIGNAL_TIMEOUT", "30", float, lambda seconds: seconds > 0, "seconds, above 0")


def open_queue(rank: int) -> Destination:
    """Looks the key up on every call, and so follows a reader that has made its queue anew."""
    key = _queue_key(rank)
    name = f"the System V queue with key {key:#010x}"
    queue = _libc.msgget(ctypes.c_int32(key), 0)  # so that only its own permissions count, if it exists
    if queue < 0:
        queue = _libc.msgget(ctypes.c_int32(key), _IPC_CREAT | _permissions())
    if queue < 0:
        raise OSError(ctypes.get_errno(), f"cannot open {name}: {os.strerror(ctypes.get_errno())}")
    return Destination(name, queue)


def open_words(rank: int, device_id: int | str) -> Destination:
    """Likewise looks the names up on every call."""
    suffix = f"{rank}.{device_id}"
    if os.environ.get("ENABLE_EP_DP") == "1":
        suffix = f"tprank0_dprank{rank}_{os.environ.get('SHM_UUID', '')}"
    if "/" in suffix:
        raise ValueError(f"SHM_UUID or CUDA_VISIBLE_DEVICES puts a slash into a segment's name: {suffix!r}")
    layer, step = (f"/dev/shm/splitwise_complete_prefilled_{word}_{suffix}" for word in ("layer", "step"))
    return Destination(layer, layer=_open_word(layer), step=_open_word(step))


def _open_word(path: str) -> Word:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    except FileNotFoundError:
        permissions = _permissions()
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_CREAT, permissions)
        os.fchmod(descriptor, permissions)  # whatever the umask
    status = os.fstat(descriptor)
    if status.st_size < 4:
        os.ftruncate(descriptor, 4)
    if status.st_ino in _words:
        os.close(descriptor)
    else:
        memory = mmap.mmap(descriptor, 4)
        # The view is leaked, or Python would unmap the word at exit under the outbox's thread.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(view := ctypes.c_int32.from_buffer(memory)))
        _words[status.st_ino] = Word(ctypes.addressof(view), descriptor)
    return _words[status.st_ino]


def _queue_key(rank: int) -> int:
    if os.environ.get("FDA_SIGNAL_QUEUE_KEY"):
        return _setting(
            "FDA_SIGNAL_QUEUE_KEY",
            "",
            lambda keys: int(keys.split(",")[rank], 0),
            lambda key: 0 < key < 2**32,
            f"keys from 1 to 0xffffffff with commas between, one for each rank up to {rank}",
        )
    # A worker has imported FastDeploy. Any other process is left without it.
    if getattr(sys.modules.get("fastdeploy"), "__version__", "").startswith("2.4."):
        return int(_libc.ftok(_KEY_FOLDER.encode(), 1024 + rank)) % 2**32
    queue_id = _setting("INFERENCE_MSG_QUEUE_ID", "1024", int, lambda number: number >= 0, "a whole number")
    folder = os.stat(_KEY_FOLDER)
    return (folder.st_dev & 0xF) << 28 | (folder.st_ino & 0xFF) << 20 | (queue_id << (4 + rank)) & 0xFFFFF


def _permissions() -> int:
    return _setting(
        "FDA_SIGNAL_PERMISSIONS", "600", lambda text: int(text, 8), lambda mode: mode & ~0o66 == 0o600,
        "600, 660, 666 or the like",
    )  # fmt: skip


def _setting(
    name: str, default: str, parse: Callable[[str], _Value], fits: Callable[[_Value], bool], hint: str
) -> _Value:
    text = os.environ.get(name) or default
    with contextlib.suppress(ValueError, IndexError):
        if fits(value := parse(text)):
            return value
    raise ValueError(f"{name}={text!r}: use {hint}")
