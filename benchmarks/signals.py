"""Times what signalling adds to a 32-layer prefill of 2,048 tokens on a GPU: python -m benchmarks.signals

A layer is attention alone, or attention between the matrix products of an 8-billion-parameter model. A reader
empties the queue meanwhile. The exit status is 1 if signalling adds 2% or more to the model.
"""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.layer import LayerStep, Model
from benchmarks.runner import OUR_ERROR_LIMIT
from benchmarks.step import CALLS
from benchmarks.timing import Graph, time_graphs
from benchmarks.workloads import Workload
from fd_attention.integrations.fastdeploy.signals.outbox import outbox

MODES = ("None", "per_chunk", "per_query")
_LIMIT = 0.02
_IPC_CREAT_EXCL, _IPC_RMID = 0o3000, 0


class Prefill(Model):
    """Its layers may have the matrix products of a model between them."""

    def __init__(self, step: LayerStep, mode: str, with_products: bool) -> None:
        super().__init__(step, mode)
        width = step.q_heads * step.head_dim
        # The output projection, the gate and up ones, the down one, and the next layer's qkv.
        shapes = [(width, width), (width, 7 * width), (7 * width // 2, width), (width, step.qkv.shape[1])]
        self._weights = [step.random(*shape) * shape[0] ** -0.5 for shape in shapes if with_products]

    def layer(self, call: int) -> Any:
        x = out = super().layer(call)
        for weight in self._weights:
            x = x[:, : len(weight)] @ weight
        return out


class _Replays(Graph):
    """As in FastDeploy, each step begins outside the graph, if there is one."""

    def __init__(self, prefill: Prefill, graphed: bool) -> None:
        self._prefill, self._graphed = prefill, False
        self.replay()
        if graphed:
            super().__init__(prefill.layer)
        self._graphed = graphed

    def replay(self) -> None:
        self._prefill.begin()
        if self._graphed:
            super().replay()
        else:
            for call in range(CALLS):
                self.output = self._prefill.layer(call)


@contextlib.contextmanager
def prefill_instance() -> Iterator[list[int]]:
    """Turns signals on, to a queue and segments of our own. Gives the layer counters that have been read."""
    libc, key, name = ctypes.CDLL(None, use_errno=True), 0x7DA00000 + os.getpid(), f"benchmark{os.getpid()}"
    if (queue := libc.msgget(key, _IPC_CREAT_EXCL | 0o600)) < 0:
        raise OSError(ctypes.get_errno(), f"cannot make a queue with key {key:#x}")
    counters, message = [], (ctypes.c_int32 * 1540)()

    def read() -> None:
        while libc.msgrcv(queue, message, ctypes.c_size_t(6152), ctypes.c_long(0), 0) > 0:
            counters.append(message[3])

    threading.Thread(target=read).start()
    variables = {"FLAGS_fmt_write_cache_completed_signal": "1", "FDA_SIGNAL_QUEUE_KEY": str(key)}
    try:
        with mock.patch.dict(os.environ, variables, ENABLE_EP_DP="1", SHM_UUID=name):
            yield counters
            outbox().flush("benchmark")
    finally:
        libc.msgctl(queue, _IPC_RMID, None)
        for word in ("layer", "step"):
            Path(f"/dev/shm/splitwise_complete_prefilled_{word}_tprank0_dprank0_{name}").unlink(
                missing_ok=True
            )


def main() -> int:
    step, worst = LayerStep(Workload("prefill_2k", [(1, 2048, 2048)])), 0.0
    print(f"{torch.cuda.get_device_name()}; microseconds a layer, and what each mode adds")
    with prefill_instance() as counters:
        for name, with_products in (("attention", False), ("model", True)):
            for graphed in (False, True):
                graphs = {mode: _Replays(Prefill(step, mode, with_products), graphed) for mode in MODES}
                times = time_graphs(graphs, seconds=1)
                if max(step.error(graph.output) for graph in graphs.values()) > OUR_ERROR_LIMIT:
                    raise RuntimeError(f"{name}: the result is wrong")
                added = {mode: times[mode] / times["None"] - 1 for mode in MODES[1:]}
                shares = "  ".join(f"{mode} {share:+.2%}" for mode, share in added.items())
                print(f"{name:9}  {'graph' if graphed else 'eager'}  {times['None']:7.1f}  {shares}")
                worst = max(worst, *added.values()) if with_products else worst
    if not counters or counters != [i % CALLS for i in range(len(counters))]:
        raise RuntimeError("the reader did not see each layer once and in order")
    return int(worst >= _LIMIT)


if __name__ == "__main__":
    sys.exit(main())
