"""Times a decode step's bookkeeping on the host, with no model: python -m benchmarks.books

A step is reserve() for each sequence, Step(), its tensors, commit() and append(). Times are the mean over 64
steps, or 16 without buffers, in which each sequence fills whole pages, and the best of three such runs.
"""

import argparse
import importlib
import time
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

import fd_attention as fda

PAGE_SIZE, STEPS, RUNS = 16, 64, 3
ROWS = {
    "256 x 4k": [4096] * 256,
    "256 x 32k": [32768] * 256,
    "256 x 128k": [131072] * 256,
    "2,560 x 4k": [4096] * 2560,
    "1 x 1M": [2**20],
    "1,999 x 100": [100] * 1999,
    "those two together": [2**20, *[100] * 1999],
}


def step_ms(framework: Any, device: str, lengths: Sequence[int], buffered: bool) -> float:
    most = PAGE_SIZE + STEPS * RUNS + 2
    pool = fda.PagePool(sum(-(-(length + most) // PAGE_SIZE) for length in lengths), PAGE_SIZE)
    # One page stands for all, as nothing reads the cache.
    cache = framework.zeros([1, 1, PAGE_SIZE, 1], device=device)
    cache = framework.as_strided(cache, [pool.num_pages, 1, PAGE_SIZE, 1], [0, 0, 1, 1])
    sequences = []
    for slot, length in enumerate(lengths):
        sequences.append(sequence := fda.PagedSequence([slot]))
        sequence._tokens *= length + slot % PAGE_SIZE
        pool.reserve(sequence)
        fda.Step([sequence], [len(sequence) - 1]).commit()
    sizes: dict[str, Any] = {"slots": len(lengths), "tokens": len(lengths), "length": max(lengths) + most}
    buffers = fda.StepBuffers(pool, cache, **sizes) if buffered else None

    def run(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            for sequence in sequences:
                pool.reserve(sequence)
            step = fda.Step(sequences)
            if buffers:
                buffers.load(step)
                buffers.batch()
            else:
                step.batch(cache)
            step.commit()
            for sequence in step.ready:
                sequence.append(7)
        return (time.perf_counter() - start) * 1e3 / steps

    run(1)
    return min(run(STEPS if buffered else STEPS // 4) for _ in range(RUNS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--framework", choices=["paddle", "torch"], default="paddle")
    parser.add_argument("--device", default="cpu", help="as the framework names it")
    options = parser.parse_args()
    framework = importlib.import_module(options.framework)
    table = [
        [name, *(step_ms(framework, options.device, lengths, buffered) for buffered in (True, False))]
        for name, lengths in ROWS.items()
    ]
    print(tabulate(table, ["Decodes", "`StepBuffers`, ms", "`Step.batch`, ms"], "github", ".2f"))


if __name__ == "__main__":
    main()
