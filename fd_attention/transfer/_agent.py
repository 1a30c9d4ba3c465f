"""Every call into NIXL. One thread at a time uses an agent."""

import ctypes
import json
import os
import threading
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np

from fd_attention.transfer import _descriptors
from fd_attention.transfer._layout import Ints

# UCX's own variables, such as UCX_NET_DEVICES, take precedence. A blocking connect to a host that is down
# would hold up every other peer.
_UCX_DEFAULTS = "NET_DEVICES=lo,TCP_CONN_NB=y"
_IDLE_MICROSECONDS = 100_000  # NIXL's thread wakes on traffic; its Python wrapper's 0 would spin on a core
_open: set["Agent"] = set()  # in a forked child, its parent's too
_changing = threading.RLock()  # a fork waits while an agent opens or closes its descriptors


class LinkError(Exception):
    """NIXL could not do something for a peer."""


class Agent:
    """A NIXL agent with one cache registered. `gpu` is -1 for host memory."""

    def __init__(self, call: str, spans: Sequence[tuple[int, int]], gpu: int) -> None:
        try:
            import nixl
        except ImportError as error:
            raise ImportError(f"{call} needs NIXL: pip install --no-deps nixl nixl-cu13") from error
        if any(agent._pid != os.getpid() for agent in list(_open)):
            raise RuntimeError(
                f"{call}: this process was forked from one with an open sender or receiver, which NIXL does "
                'not survive. Fork before making any, or start the process with "spawn" or "forkserver"'
            )
        self._pid: int = os.getpid()
        self._nixl, self._gpu, self.name = nixl, gpu, uuid.uuid4().hex
        self._errors = (RuntimeError, *(getattr(nixl, n) for n in dir(nixl) if n.endswith("Error")))
        self.peers: set[str] = set()
        self.broken: dict[str, str] = {}  # peers that can no longer be told anything, and why
        self._unheard: set[str] = set()  # peers for which UCX may open more sockets
        with _changing:
            before = _descriptors.snapshot()
            self._start(call, spans)
            self._connections = _descriptors.Connections(before)
            self._connections.close_on_exec()
            _open.add(self)

    def _start(self, call: str, spans: Sequence[tuple[int, int]]) -> None:
        nixl, gpu = self._nixl, self._gpu
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_MICROSECONDS
        self._agent = nixl.nixlAgent(self.name, config)
        try:
            backend = self._agent.createBackend("UCX", {"engine_config": _UCX_DEFAULTS})
            self.address: str = self._agent.getLocalMD().hex()  # enough for messages
            regions = [(address, size, max(gpu, 0), "") for address, size in spans]
            self._agent.registerMem(nixl.nixlRegDList(self._segment(gpu), regions), [backend])
        except self._errors as error:
            raise RuntimeError(f"{call}: NIXL could not start on this cache: {error}") from error
        self.metadata: str = self._agent.getLocalMD().hex()  # enough for writes

    def connect(self, peer: str, metadata: str) -> None:
        if peer not in self.peers:
            self.peers.add(peer)
            try:
                self._agent.loadRemoteMD(bytes.fromhex(metadata))
            except self._errors as error:
                self.broken[peer] = str(error)
            self._unheard.add(peer)
            self._connections.close_on_exec()

    def forget(self, peer: str) -> None:
        """Release its writes first."""
        self.peers.remove(peer)
        self._unheard.discard(peer)
        del self.broken[peer]
        empty = self._nixl.nixlXferDList(self._nixl.DRAM_SEG)
        if self._agent.checkRemoteMD(peer, empty) == self._nixl.NIXL_SUCCESS:  # NIXL drops some by itself
            self._agent.invalidateRemoteMD(peer)

    def tell(self, peer: str, *message: Any) -> None:
        if peer in self.peers and peer not in self.broken:
            try:
                self._agent.genNotif(peer, json.dumps(message), [])
            except self._errors as error:
                self.broken[peer] = str(error)

    def messages(self) -> list[tuple[str, list[Any]]]:
        notes = self._agent.getNotifs({}, [])
        if not self._unheard.isdisjoint(notes):
            self._unheard.difference_update(notes)
            self._connections.close_on_exec()
        return [(peer, json.loads(note)) for peer in notes for note in notes[peer]]

    def write(self, peer: str, gpu: int, sources: Ints, targets: Ints, sizes: Ints) -> Any:
        """Starts a write, and returns its handle."""
        lists = [
            self._nixl.nixlXferDList(
                self._segment(device), np.stack([addresses, sizes, np.full_like(sizes, max(device, 0))], 1)
            )
            for device, addresses in ((self._gpu, sources), (gpu, targets))
        ]
        handle = None
        try:
            handle = self._agent.createXferReq(self._nixl.NIXL_WRITE, *lists, peer, "", [])
            self._agent.postXferReq(handle, "")
        except self._errors as error:
            if handle is not None:
                self.release(handle)
            raise LinkError(error) from None
        return handle

    def has_landed(self, handle: Any) -> bool:
        try:
            return bool(self._agent.getXferStatus(handle) == self._nixl.NIXL_SUCCESS)
        except self._errors as error:
            raise LinkError(error) from None

    def release(self, handle: Any) -> None:
        self._agent.releaseXferReq(handle)

    def close(self) -> None:
        with _changing:
            _open.remove(self)
            del self._agent

    def _segment(self, gpu: int) -> Any:
        return self._nixl.DRAM_SEG if gpu < 0 else self._nixl.VRAM_SEG


def _leave_to_parent() -> None:
    _changing.release()
    for agent in _open:
        agent._connections.drop()
        # Never freed: its destructor would wait for a thread that is not here, and edit the parent's epolls.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(agent._agent))


os.register_at_fork(
    before=_changing.acquire, after_in_parent=_changing.release, after_in_child=_leave_to_parent
)
