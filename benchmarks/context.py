"""Times each rank's share of a context-parallel layer, in turn on one GPU: python -m benchmarks.context

The speed-up is a projection: one card's time, over the slowest share, the merge and the exchange. That
is not run, but taken to be two all-gathers at --gbps into each card, with --latency-us for each.
"""

import argparse

import torch
from tabulate import tabulate

import fd_attention as fda
from benchmarks.timing import Graph, Run, time_graphs
from fd_attention.distributed.shard import Shard

PAGE_SIZE = 64
ROWS = {"decode": 1, "4 drafts": 5, "a chunk of 512": 512}


class Layer:
    """One cache stands for every rank's, since only the time counts."""

    def __init__(self, kind: str, context: int, device: str = "cuda") -> None:
        self.is_mla, self.context, self.device = kind == "MLA", context, device
        pages = context // PAGE_SIZE
        shapes = [(pages, PAGE_SIZE, 576)] if self.is_mla else [(pages, 8, PAGE_SIZE, 128)] * 2
        self.caches = [self._random(*shape) for shape in shapes]

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def runs(self, rows: int, ranks: int) -> tuple[dict[str, Run], int]:
        """Of one card, each rank and the merge. Also the bytes that a rank receives."""
        shapes = [(16, 576), (512,), (64,)] if self.is_mla else [(32, 128), (8, 128), (8, 128)]
        q, k, v = (self._random(rows, *shape) for shape in shapes)
        batch, step = self._step(rows, 1).batch(self.caches[0]), self._step(rows, ranks)

        def alone(_: int) -> object:
            if not self.is_mla:
                return fda.write_and_attend(q, k, v, self.caches[0], self.caches[1], batch)
            fda.write_mla_cache(k, v, self.caches[0], batch)
            return fda.mla_attention(q, self.caches[0], batch, scale=0.1)

        def share(shard: Shard) -> Run:
            if self.is_mla:
                return lambda _: shard.write_and_attend_mla(q, k, v, self.caches[0], scale=0.1)
            return lambda _: shard.write_and_attend(q, k, v, self.caches[0], self.caches[1])

        runs = {f"rank {rank}": share(Shard(step, self.caches[0], rank, ranks)) for rank in range(ranks)}
        outs, lses = zip(*(run(0) for run in runs.values()), strict=True)
        received = (ranks - 1) * (outs[0].nbytes + lses[0].nbytes)
        return runs | {"alone": alone, "merge": lambda _: fda.merge_states(outs, lses)}, received

    def _step(self, rows: int, ranks: int) -> fda.Step[fda.PagedSequence]:
        pool = fda.PagePool(self.context // PAGE_SIZE // ranks, PAGE_SIZE, prefix_reuse=False, ranks=ranks)
        pool.reserve(sequence := fda.PagedSequence([0] * self.context))
        fda.Step([sequence], [self.context - rows]).commit()
        return fda.Step([sequence])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=8, choices=[2, 4, 8, 16])
    parser.add_argument("--context", type=int, default=1024, help="in units of 1,024 tokens")
    parser.add_argument("--gbps", type=float, default=300, help="two thirds of an H100's NVLink, one way")
    parser.add_argument("--latency-us", type=float, default=15)
    options, table = parser.parse_args(), []
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device, and torch finds none")
    for kind in ("GQA", "MLA"):
        layer = Layer(kind, 1024 * options.context)
        for name, rows in ROWS.items():
            runs, received = layer.runs(rows, options.ranks)
            for run in runs.values():
                run(0)
            us = time_graphs({who: Graph(run, 2 if rows > 64 else 16) for who, run in runs.items()}, 0.02)
            alone, merge = us.pop("alone"), us.pop("merge")
            spread = max(us.values()) + merge + received / options.gbps / 1e3 + 2 * options.latency_us
            table.append(
                [kind, name, alone, min(us.values()), max(us.values()), merge, received / 1e3, alone / spread]
            )
    headers = (
        "layer",
        "step",
        "one card",
        "quickest rank",
        "slowest rank",
        "merge",
        "kB received",
        "projected speed-up",
    )
    print(torch.cuda.get_device_name(), tabulate(table, headers, "github", ".1f"), sep="; microseconds\n")


if __name__ == "__main__":
    main()
