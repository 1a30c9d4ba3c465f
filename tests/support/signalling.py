"""A prefill instance with a queue and segments of its own, which are removed after the test."""

import contextlib
import json
import os
import random
import select
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import messager
import numpy as np
import pytest
from runner import Runner, rope_table
from steps import Step

import fd_attention as fda
from fd_attention.integrations.fastdeploy.signals.outbox import outbox

MODES = ["per_chunk", "per_query"]
SWITCH = "FLAGS_fmt_write_cache_completed_signal"
LAYERS, PATIENCE_SECONDS = 3, 60
RANK = 3  # of replica 1, in which it is the second of two


class Instance:
    def __init__(self, monkeypatch):
        self.monkeypatch, self.keys, self.paths = monkeypatch, [], []
        self.queue_id = self.unused(lambda number: messager.queue_key(number, RANK), 1025, 8000)
        self.key, self.device_id = self.keys[0], 10**8 + os.getpid()
        self.words = self.make_words(f"{RANK}.{self.device_id}")
        monkeypatch.setenv(SWITCH, "1")
        monkeypatch.setenv("INFERENCE_MSG_QUEUE_ID", str(self.queue_id))
        # CUDA has read this variable by now, or stops at the first entry that is no device.
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"{self._first_visible()},{self.device_id}")

    @staticmethod
    def _first_visible():
        return os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0] or "0"

    def unused(self, key_of, low, high):
        """A number whose key had no queue. It now has ours."""
        while True:
            number = random.SystemRandom().randrange(low, high)
            if messager.find_queue(key_of(number), messager.IPC_CREAT | messager.IPC_EXCL | 0o600) >= 0:
                self.keys.append(key_of(number))
                return number

    def make_words(self, suffix):
        words = messager.Words(suffix)
        self.paths += words.paths
        return words

    def remove(self):
        for key in self.keys:
            messager.libc.msgctl(messager.find_queue(key), messager.IPC_RMID, None)
        for path in self.paths:
            path.unlink(missing_ok=True)

    def runner(self, device, step, mode, layers=({},) * LAYERS, route=None, dim=64, **settings):
        """A Runner whose backend signals. Settings are named section__field."""
        runner = Runner(device, step, layers, (2, 1), dim, rope=rope_table(320, dim // 2))
        runner.config.model_config.num_hidden_layers = len(layers)
        vars(runner.config.parallel_config).update(
            pd_disaggregation_mode=mode,
            local_data_parallel_id=1,
            tensor_parallel_size=2,
            tensor_parallel_rank=1,
        )
        for path, value in settings.items():
            section, name = path.split("__")
            setattr(getattr(runner.config, section), name, value)
        runner.backend = fda.FlashAttentionBackend(runner.config, 1, 2, dim, route=route)
        return runner

    def messages(self, device, key=None):
        """All that the work so far sends."""
        device.synchronize()
        messages = []
        with ThreadPoolExecutor(1) as pool:
            flushing, done = pool.submit(outbox().flush, "test"), False
            while not done:
                done = flushing.done()
                messages += iter(lambda: messager.receive(key or self.key), None)
                time.sleep(0.0002)
            flushing.result()
        return messages

    def heard(self, device, mode):
        """The layers that the work since the last call has announced, of a single step."""
        messages = self.messages(device)
        if mode == "per_chunk":
            assert self.words.get() == (-1, -1)
            return [counter for counter, _ in messages]
        assert not messages
        (step, layer), (last_step, last_layer) = self.words.get(), getattr(self, "_last", (-1, -1))
        self._last = step, layer
        return list(range(last_layer + 1 if step == last_step else 0, layer + 1))

    @contextlib.contextmanager
    def reader(self, mode, *files):
        """Runs messager.py. Gives a function that waits for its next event."""
        command = [sys.executable, messager.__file__, mode, str(RANK), str(self.device_id), *files]
        with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:

            def line():
                assert select.select([process.stdout], [], [], PATIENCE_SECONDS)[0], "no signal came"
                return process.stdout.readline()

            try:
                assert line() == b"ready\n"
                yield lambda: json.loads(line())
            finally:
                process.kill()


@pytest.fixture(name="instance")
def instance_fixture(monkeypatch):
    instance = Instance(monkeypatch)
    yield instance
    instance.remove()
    with contextlib.suppress(OSError):  # for signals that the test left unread
        outbox().flush("test")
    outbox().begin("test", None, None)


def prefills(step):
    """A message's list for this step."""
    return [(int(slot), step.cached[slot], step.prompt[slot]) for slot in np.flatnonzero(step.prompt)]


def shaped(lengths):
    """One of many steps with the same shapes, for the same buffers."""
    return Step([*lengths, *[(0, 0)] * (4 - len(lengths))], tokens=48, width=4, num_pages=12)


def wait_for(function):
    """Its first result that is true."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := function()):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return result
