"""Times CUDA graphs against one another."""

import functools
import gc
import os
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch

from benchmarks.step import CALLS

Run = Callable[[int], Any]  # from the number of the call, 0 to CALLS - 1
_MIN_ROUNDS, _MAX_ROUNDS = 5, 60
_HOPELESS_RATIO, _LONG_CALL_US = 1.4, 150


def without_sharing(run: Run) -> Run:
    """Around every call, since the setting is read when a plan is made, which a capture does anew."""

    def unshared(call: int) -> Any:
        with mock.patch.dict(os.environ, FDA_SHARE_PREFIXES="never"):
            return run(call)

    return unshared


class Graph:
    """Calls of a function that has run once before. `output` is the last call's."""

    calls = CALLS

    def __init__(self, run: Run, calls: int = CALLS, first: int = 0) -> None:
        self._run, self.calls = run, calls  # the function owns tensors that the graph reads
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # Not torch.cuda.graph(): that hands all cached memory back to the driver before each capture.
        with torch.cuda.stream(_capture_stream()):
            gc.disable()  # collecting another graph would end the capture
            self._graph.capture_begin()
            try:
                for call in range(first, first + calls):
                    self.output = run(call)
            finally:
                gc.enable()
                self._graph.capture_end()

    def replay(self) -> None:
        self._graph.replay()


class Eager(Graph):
    """In place of a graph, for a function that waits for the GPU. Its time includes the host's delays."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.output = run(0)

    def replay(self) -> None:
        for call in range(CALLS):
            self.output = self._run(call)


@functools.cache
def _capture_stream() -> Any:
    return torch.cuda.Stream()


@functools.cache
def _l2_filler() -> torch.Tensor:
    return torch.zeros(32 << 20, dtype=torch.float32, device="cuda")


def _replay(graphs: Mapping[str, Graph], order: Sequence[str]) -> dict[str, float]:
    """Median microseconds a call. All replays are queued at once, so the GPU never waits for a launch."""
    events: dict[str, list[tuple[Any, Any]]] = {name: [] for name in order}
    for name in order:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        _l2_filler().sum()  # evicts what the last graph read
        start.record()
        graphs[name].replay()
        end.record()
        events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in pairs) * 1e3 / graphs[name].calls
        for name, pairs in events.items()
    }


def time_graphs(
    graphs: Mapping[str, Graph], seconds: float = 0.1, groups: Mapping[str, str] | None = None
) -> dict[str, float]:
    """Median microseconds a call, from about `seconds` of replays of each graph, and at least five.

    A card at its power limit is slower after a hungry kernel, so every round takes the graphs in a new
    order. A long graph that is far behind the best of its group keeps the time of its first replay.
    """
    if not graphs:
        return {}
    first = _replay(graphs, list(graphs))
    group = groups or {name: name for name in graphs}
    best = {name: min(us for rival, us in first.items() if group[rival] == group[name]) for name in graphs}
    names = [name for name in graphs if first[name] < max(_HOPELESS_RATIO * best[name], _LONG_CALL_US)]
    replay_seconds = statistics.mean(first[name] * graphs[name].calls for name in names) / 1e6
    rounds = max(_MIN_ROUNDS, min(_MAX_ROUNDS, round(seconds / replay_seconds)))
    rng = random.Random(0)
    return first | _replay(graphs, [name for _ in range(rounds) for name in rng.sample(names, len(names))])


def time_calls(runs: Mapping[str, Run], seconds: float = 0.1) -> dict[str, float]:
    """Median microseconds a call of each function, with no check of what it computes."""
    for run in runs.values():
        run(0)
    return time_graphs({name: Graph(run) for name, run in runs.items()}, seconds)
