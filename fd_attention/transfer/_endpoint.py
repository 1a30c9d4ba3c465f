"""What the two sides share: a request's outcome, and the thread that drives NIXL.

A sender's rank writes to a receiver under a claim, which the sender numbers. Messages are JSON lists in NIXL
notifications: a word, that number, then the rest.

    the sender says                                  and the receiver answers
    claim    ticket, rank, time, ...: may I write?   grant   time: yes, for your timeout from then
    renew    time: may I go on?                      grant
    done     every write has landed                  thanks
    stopped  reason: no write is on its way          noted

The receiver may say `stop` instead, or at any time, with a reason. Both sides ignore a `ping`, and say
`bye` as they close.

A write is one-sided: nothing at the receiver can refuse it. So pages that were granted stay held until the
sender says `done` or `stopped`, or until its connection has broken and its last grant has run out too.
"""

import atexit
import collections
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from fd_attention.core.checks import positive_number
from fd_attention.runtime.cuda_driver import CudaError
from fd_attention.transfer._agent import Agent
from fd_attention.transfer._layout import CacheLayout

State = Literal["running", "done", "failed"]
_Self = TypeVar("_Self", bound="Endpoint")
IDLE_SECONDS = 0.05
_PING_SECONDS = 0.5  # NIXL tells of a broken connection only when something is sent on it
_CLOSE_SECONDS = 1.0
_endpoints: "weakref.WeakSet[Endpoint]" = weakref.WeakSet()


class Transfer:
    """One request's pages on their way, as one rank sees them. Made by receive() or send(); thread-safe."""

    def __init__(self, wake: threading.Event) -> None:
        self._wake, self._changed = wake, threading.Condition()
        self._state: State = "running"
        self._error: str | None = None
        self._ticket: bytes | None = None

    def __repr__(self) -> str:
        return f"<Transfer: {self._state}{': ' + self._error if self._error else ''}>"

    @property
    def state(self) -> State:
        """It changes once, from "running" to "done" (every byte is at the receiver) or to "failed"."""
        return self._state

    @property
    def error(self) -> str | None:
        """Why it failed."""
        return self._error

    @property
    def ticket(self) -> bytes | None:
        """At a receiver, what Sender.send() takes."""
        return self._ticket

    @property
    def holds_pages(self) -> bool:
        """While this is true, the pages must not be given to anyone else. It may outlast a failure.

        The same goes for a slot of states, which no step may continue from either.
        """
        return self._state == "running"

    def cancel(self) -> None:
        """Fails it here at once, and then at the other side. Does nothing if it has ended."""
        self._end("cancelled")
        self._wake.set()

    def wait(self, timeout: float | None = None) -> State:
        """Returns the state once it has ended, or after that many seconds."""
        with self._changed:
            self._changed.wait_for(lambda: self._state != "running", timeout)
        return self._state

    def _has_run(self, mark: Callable[[], bool]) -> bool:
        """Asks a mark of the cache's stream. If the GPU cannot say, this transfer fails, and no other."""
        try:
            return mark()
        except CudaError as error:
            self._end(f"the GPU's work on its pages could not be awaited: {error}")
            return False

    def _end(self, error: str | None = None) -> None:
        with self._changed:
            if self._state == "running":
                self._error = error
                self._state = "failed" if error else "done"
                self._changed.notify_all()


class Endpoint:
    """A subclass's state belongs to the thread. Other threads reach it through _submit()."""

    def __init__(self, layout: CacheLayout, timeout: float) -> None:
        name = type(self).__name__
        if not isinstance(layout, CacheLayout):
            raise TypeError(f"{name}: layout must be a CacheLayout, not {type(layout).__name__}")
        self._layout, self._timeout = layout, positive_number(name, "timeout", timeout)
        layout._check_unmoved(name)
        self._agent = Agent(name, layout._spans(), layout._place.gpu)
        self._calls: collections.deque[Callable[[], None]] = collections.deque()
        self._wake, self._lock = threading.Event(), threading.RLock()
        self._ending: str | None = None  # why it takes no more requests
        self._thread = threading.Thread(target=self._run, name=f"fd_attention {name}", daemon=True)
        self._thread.start()
        atexit.register(self.close)
        _endpoints.add(self)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Fails what is running, gives the peers a second to answer, and frees all that NIXL holds."""
        self._refuse_more("was closed")
        self._thread.join()
        atexit.unregister(self.close)

    def _refuse_more(self, reason: str) -> None:
        with self._lock:
            self._ending = self._ending or f"the {type(self).__name__.lower()} {reason}"
        self._wake.set()

    def _leave_to_parent(self) -> None:
        """In a forked child, which lacks the thread. That may have held any of the locks."""
        self._lock = threading.RLock()
        threading.Event.__init__(self._wake)  # in place, since the transfers share it
        self._refuse_more("belongs to the process that forked this one")
        self._run_calls()
        for transfer in self._transfers():
            transfer._changed = threading.Condition()
        self._fail_all()

    def _submit(self, call: str, function: Callable[[], None]) -> None:
        with self._lock:
            if self._ending:
                raise RuntimeError(f"{call}: {self._ending}")
            self._calls.append(function)
        self._wake.set()

    def _run(self) -> None:
        try:
            self._serve()
        except Exception as error:
            self._refuse_more(f"broke down: {error!r}")
            raise
        finally:
            self._run_calls()
            self._fail_all()
            self._shut_down()
            for peer in self._agent.peers:
                self._agent.tell(peer, "bye", None)
            self._agent.close()

    def _serve(self) -> None:
        agent, next_ping, deadline = self._agent, 0.0, None
        while deadline is None or (self._transfers() and time.monotonic() < deadline):
            news = self._wake.is_set()
            self._wake.clear()
            ending = self._ending
            self._run_calls()
            if ending and deadline is None:
                deadline, news = time.monotonic() + _CLOSE_SECONDS, True
                self._fail_all()
            for peer, (word, number, *rest) in agent.messages():
                if word == "bye" and peer in agent.peers:
                    agent.broken[peer] = "it was closed"
                self._hear(peer, word, number, *rest)
                news = True
            if time.monotonic() > next_ping:
                next_ping = time.monotonic() + _PING_SECONDS
                for peer in agent.peers:
                    agent.tell(peer, "ping", None)
            pause = self._advance(news)
            for peer, reason in list(agent.broken.items()):
                self._lose(peer, reason)
                agent.forget(peer)
            if pause:
                self._wake.wait(pause if deadline is None else 0.001)

    def _run_calls(self) -> None:
        while self._calls:
            self._calls.popleft()()

    def _fail_all(self) -> None:
        for transfer in self._transfers():
            transfer._end(self._ending)

    def _transfers(self) -> list[Transfer]:
        """Those that the thread is not finished with."""
        raise NotImplementedError

    def _hear(self, peer: str, word: str, number: int, *rest: Any) -> None:
        raise NotImplementedError

    def _advance(self, news: bool) -> float:
        """Does what is due, and returns how many seconds the thread may sleep."""
        raise NotImplementedError

    def _lose(self, peer: str, reason: str) -> None:
        """The connection has broken."""
        raise NotImplementedError

    def _shut_down(self) -> None:
        """The agent is about to go."""
        raise NotImplementedError


def _after_fork() -> None:
    for endpoint in _endpoints:
        endpoint._leave_to_parent()


os.register_at_fork(after_in_child=_after_fork)
