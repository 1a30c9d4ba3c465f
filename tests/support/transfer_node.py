"""A server that both sends and receives, for the tests of faults: in this process, or in one to be killed."""

import multiprocessing
import os
import signal
import subprocess
import time

import numpy as np
import paddle

import fd_attention as fda
from fd_attention.transfer import CacheLayout, Receiver, Sender, _agent, _sender

LAYERS, PAGES, PAGE, PATIENCE = 3, 256, 16, 60
FREE = -1  # fills every page that nobody holds
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["paddle", "nixl", "fd_attention"])


class Node:
    """Requests are numbers, from which their pages' contents follow. It checks each page that it hands on."""

    def __init__(self, timeout):
        self.cache = np.full((LAYERS, 2, PAGES, 2, PAGE, 64), FREE, np.int32)
        layers = [list(map(paddle.from_dlpack, layer)) for layer in self.cache]
        layout = CacheLayout("test", page_size=layers[0][0].shape[2], by_head=layers)
        self.sender, self.receiver = Sender(layout, timeout=timeout), Receiver(layout, timeout=timeout)
        self.pool = fda.PagePool(PAGES, PAGE, prefix_reuse=False)
        self.sequences, self.transfers = {}, {}

    def close(self):
        self.sender.close()
        self.receiver.close()

    def receive(self, request, tokens):
        self.transfers[request] = self.receiver.receive(self._reserve(request, tokens), tokens)
        return self.transfers[request].ticket

    def send(self, request, tokens, ticket):
        self._reserve(request, tokens)
        self.transfers[request] = self.sender.send([ticket], tokens)

    def prefill(self, counts):
        """One step, after which each request has that many tokens."""
        rows = {r: self.sequences[r].pages for r in counts if r in self.sequences}
        with self.sender.step((self.transfers[r], pages, counts[r]) for r, pages in rows.items()):
            for layer in range(LAYERS):
                for request, pages in rows.items():
                    full = (
                        len(pages)
                        if counts[request] == len(self.sequences[request])
                        else counts[request] // PAGE
                    )
                    self.cache[layer][:, pages[:full]] = self._contents(request)[layer][:, :full]
                self.sender.layer_written(layer)

    def cancel(self, request):
        self.transfers[request].cancel()

    def outcome(self, request):
        """Waits for the end. Returns the error, or None."""
        assert self.transfers[request].wait(PATIENCE) != "running"
        return self.transfers[request].error

    def arrived(self, request):
        """Which pages hold the request's contents: [layers, pages]."""
        return (self.cache[:, :, self.sequences[request].pages] == self._contents(request)).all((1, 3, 4, 5))

    def reap(self):
        """Frees the pages that transfers have let go of. Returns how many are still held."""
        for request in [r for r in self.sequences if not self.transfers[r].holds_pages]:
            assert self.transfers[request].state == "failed" or self.arrived(request).all()
            self.cache[:, :, self.sequences[request].pages] = FREE
            self.pool.release(self.sequences.pop(request))
        held = [page for sequence in self.sequences.values() for page in sequence.pages]
        assert np.isin(np.flatnonzero((self.cache != FREE).any((0, 1, 3, 4, 5))), held).all(), "a late write"
        return PAGES - self.pool.num_free

    def freeze_at_next_write(self):
        """The worst moment for a stall: the sender has its grant, and has checked it."""
        write, _sender._JOINED_BYTES = _agent.Agent.write, 0  # a write for each layer

        def frozen(*args):
            _agent.Agent.write = write
            signal.raise_signal(signal.SIGSTOP)
            return write(*args)

        _agent.Agent.write = frozen

    def leave_a_child(self, how):
        """Starts a process that outlives this one, with all that it may inherit. Returns its id."""
        if how == "exec":
            return subprocess.Popen(["sleep", str(PATIENCE * 2)], close_fds=False).pid
        if not (pid := os.fork()):
            time.sleep(PATIENCE * 2)
            os._exit(0)
        return pid

    def _reserve(self, request, tokens):
        self.sequences[request] = fda.PagedSequence([0] * tokens)
        self.pool.reserve(self.sequences[request])
        return self.sequences[request].pages

    def _contents(self, request):
        places = np.arange(LAYERS * 2 * len(self.sequences[request].pages))
        return (request * 1000 + places).reshape(LAYERS, 2, -1, 1, 1, 1)


def _obey(pipe, timeout, environment):
    os.environ.clear()
    os.environ.update(environment)
    node = Node(timeout)
    while True:
        name, args = pipe.recv()
        pipe.send(getattr(node, name)(*args))


class RemoteNode:
    """Has a Node's methods. If one fails there, the process ends, and the call raises EOFError."""

    def __init__(self, timeout):
        self.pipe, other = _processes.Pipe()
        self.process = _processes.Process(target=_obey, args=(other, timeout, dict(os.environ)), daemon=True)
        self.process.start()
        self.pid = self.process.pid
        other.close()

    def __getattr__(self, name):
        def call(*args):
            self.pipe.send((name, args))
            return self.answer()

        return call

    def answer(self):
        assert self.pipe.poll(PATIENCE)
        return self.pipe.recv()

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        if not self.pipe.closed:
            self.process.kill()
            self.process.join()
            self.process.close()
            self.pipe.close()
