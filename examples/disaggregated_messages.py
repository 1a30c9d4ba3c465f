"""Messages between the example's processes, over ZeroMQ. Sending never waits for the other side."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import zmq

ROUTER = "router"
Message = tuple[Any, ...]


class Mailbox:
    """A process's socket, in a folder that only this user can open: messages are pickled."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name, self.context = folder, name, zmq.Context()
        self.context.setsockopt(zmq.SNDHWM, 0)  # queues have no limit, but --max-batch bounds the requests
        self.inbox = self.context.socket(zmq.PULL)
        self.inbox.bind(f"ipc://{folder / name}")
        self.outboxes: dict[str, zmq.Socket[bytes]] = {}
        self.lock = threading.Lock()

    def send(self, to: str, *message: Any) -> None:
        """Any thread may call it."""
        with self.lock:
            if to not in self.outboxes:
                self.outboxes[to] = self.context.socket(zmq.PUSH)
                self.outboxes[to].connect(f"ipc://{self.folder / to}")
            self.outboxes[to].send_pyobj((self.name, message))

    def receive(self, seconds: float) -> Iterator[tuple[str, Message]]:
        """What has come, and from whom. It waits that long for the first message."""
        while self.inbox.poll(int(seconds * 1000)):
            yield self.inbox.recv_pyobj()
            seconds = 0

    def close(self) -> None:
        self.context.destroy(linger=0)


class Heartbeat(contextlib.AbstractContextManager["Heartbeat"]):
    """Tells the router that this process advances. A start may take minutes, so until then running counts."""

    def __init__(self, mailbox: Mailbox, interval: float) -> None:
        self.mailbox, self.interval = mailbox, interval
        self.progress: bool | None = None  # since the last beat; None while it starts
        self.ended = threading.Event()
        self.thread = threading.Thread(target=self.run)
        self.thread.start()

    def __exit__(self, *exception: object) -> None:
        self.ended.set()
        self.thread.join()

    def note_progress(self) -> None:
        self.progress = True

    def run(self) -> None:
        while not self.ended.wait(self.interval):
            if self.progress is not False:
                self.mailbox.send(ROUTER, "alive")
            if self.progress:
                self.progress = False
