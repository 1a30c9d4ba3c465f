"""Keeps UCX's connections out of child processes, where they would stay open after this one has died.

UCX neither lists its sockets nor closes them on a fork or an exec. But it watches each of them with epoll,
and Linux lists what an epoll descriptor watches.
"""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

_EPOLL = "anon_inode:[eventpoll]"


def snapshot() -> dict[int, str]:
    """This process's descriptors, and what each is."""
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found


class Connections:
    """Those of the UCX worker that has started since the snapshot `before`, and those it makes later."""

    def __init__(self, before: dict[int, str]) -> None:
        now = snapshot()
        new = {fd for fd, target in now.items() if before.get(fd) != target}
        watched = {fd: _watched(fd).keys() for fd, target in now.items() if target == _EPOLL}
        # A TCP interface has an epoll for its connections, inside the one that has the listeners. An event
        # loop that another thread has opened meanwhile is not nested like that.
        inner = new & watched.keys() & set().union(*watched.values())
        self._epolls = inner | {fd for fd in watched if watched[fd] & inner}
        self._adapters = [fd for fd in new if now[fd].startswith("/dev/infiniband/")]

    def close_on_exec(self) -> None:
        for fd in self._sockets():
            with contextlib.suppress(OSError):  # UCX has just closed it
                os.set_inheritable(fd, False)

    def drop(self) -> None:
        """In a forked child. The numbers stay taken, since UCX still knows them."""
        with open(os.devnull, "rb") as null:
            for fd in [*self._sockets(), *self._adapters]:
                os.dup2(null.fileno(), fd, inheritable=False)
        self._epolls, self._adapters = set(), []  # its own children have nothing to drop

    def _sockets(self) -> Iterator[int]:
        for epoll in self._epolls:
            for fd, inode in _watched(epoll).items():
                try:
                    status = os.fstat(fd)
                except OSError:
                    continue
                # A child shares the epoll with its parent, where the number may be another file's by now.
                if stat.S_ISSOCK(status.st_mode) and status.st_ino == inode:
                    yield fd


def _watched(epoll: int) -> dict[int, int]:
    """Inodes by descriptor."""
    try:
        text = Path(f"/proc/self/fdinfo/{epoll}").read_text()
    except FileNotFoundError:  # another thread's, which has closed it
        return {}
    return {int(fd): int(inode, 16) for fd, inode in re.findall(r"tfd: *(\d+) .* ino:(\w+)", text)}
