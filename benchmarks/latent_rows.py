"""What the benchmarks of MLA and of its indexer share: their pages, their graphs' size and their command."""

import argparse
import math
from collections.abc import Callable, Collection

import torch
from torch import Tensor

import fd_attention as fda
from benchmarks.runner import matching
from benchmarks.step import CALLS, COLD_BYTES
from benchmarks.tables import padded, shuffled_pages
from benchmarks.workloads import Sequences, Workload
from fd_attention.core.batch import Batch

PAGE_SIZE = 64


def shuffled_table(sequences: Sequences, device: str, prefixes: Sequences = ()) -> tuple[Tensor, int]:
    """A page table for these fields of a Workload, and the number of its pages."""
    rows, num_pages = shuffled_pages(Workload("", sequences, page_size=PAGE_SIZE, prefixes=prefixes))
    return padded(rows, device), num_pages


def calls_and_copies(flops: float, num_bytes: float, graph_flops: float) -> tuple[int, int]:
    """The calls of a graph of about `graph_flops` at most, and the copies of a cache that keep L2 cold."""
    calls = min(CALLS, max(2, int(graph_flops / flops)))
    return calls, min(calls, max(2, math.ceil(COLD_BYTES / num_bytes)))


def batch_planned_once(cu_q: Tensor, lens: Tensor, table: Tensor) -> fda.Batch:
    """A capture keeps the plan of the call before it."""
    batch = Batch.fixed(cu_q, lens, table)
    vars(batch)["_context"] = lambda: 0
    return batch


def run_rows(
    parser: argparse.ArgumentParser,
    rows: Collection[str],
    example: str,
    peer_time: str,
    run_row: Callable[[str, argparse.Namespace], bool],
) -> int:
    """Adds the options that both have to `parser`, runs the chosen rows, and returns the exit status."""
    parser.add_argument("--rows", nargs="+", default=["*"], metavar="GLOB", help=f"such as {example!r}")
    parser.add_argument("--seconds", type=float, default=0.05, help="of replays, for each contender of a row")
    options = parser.parse_args()
    for pattern in options.rows:
        if not matching(rows, [pattern]):
            parser.error(f"{pattern!r} matches none of {' '.join(rows)}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device, and torch finds none")
    print(f"{torch.cuda.get_device_name()}; microseconds; x is {peer_time} over ours")
    passed = [run_row(name, options) for name in matching(rows, options.rows)]
    return int(not all(passed))
