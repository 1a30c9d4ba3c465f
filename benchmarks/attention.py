"""Times paged_attention beside its peers on a Hopper GPU: python -m benchmarks.attention

Suites:
  main     workloads.json
  pages16  its bf16 rows with pages of 16, against our own pages of 64
  heads    head sizes 64, 256, and 192 with a V of 128
  sm80     our mma.sync kernels against FlashInfer's
  sweep    lengths, batch sizes and head ratios off the grid, for cliffs

Each contender is a CUDA graph of 32 calls. Ours plans once in it, FlashInfer plans outside it.
"""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from unittest import mock

import fd_attention as fda
from benchmarks import workloads
from benchmarks.peers import PEERS
from benchmarks.results import OURS
from benchmarks.runner import Contender, Runner, make_parser, peer_kind
from benchmarks.step import Step
from benchmarks.timing import Run
from benchmarks.workloads import Workload

SUITES = {  # workloads and peers
    "main": (list(workloads.MAIN.values()), list(PEERS)),
    "pages16": (workloads.BF16, []),
    "heads": (workloads.HEADS, ["fa3", "fa3_varlen", "cudnn", "fi_hopper", "fi_fa2", "fi_decode", "fi_xqa"]),
    "sm80": (workloads.BF16, ["fi_fa2", "fi_decode", "fi_persistent"]),
    "sweep": (workloads.SWEEP, list(PEERS)),
}


def ours(step: Step, kernels: str | None = None) -> Run | None:
    if step.workload.kv_dtype != "bf16":
        return None
    with mock.patch.dict(os.environ, {"FDA_KERNELS": kernels} if kernels else {}):
        batch = fda.Batch(step.cu_q, step.lens, step.table)
    out = step.new_output()
    return lambda call: fda.paged_attention(step.q, *step.cache(call), batch, out=out)


def peer(name: str, step: Step) -> Run | None:
    attend = PEERS[name](step)
    return functools.partial(attend, step.q) if attend else None


def contenders(suite: str, peers: Sequence[str], workload: Workload) -> dict[str, Contender]:
    step = Step(workload)
    if suite == "pages16":
        small_pages = Step(replace(workload, page_size=16))
        return {OURS: Contender(OURS, small_pages, ours), "ours_pages64": Contender("paged", step, ours)}
    prepare = functools.partial(ours, kernels="sm80" if suite == "sm80" else None)
    return {OURS: Contender(OURS, step, prepare)} | {
        name: Contender(peer_kind(name), step, functools.partial(peer, name))
        for name in peers
        if name in SUITES[suite][1]
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["main"])
    options = parser.parse_args()
    runner = Runner(options, [workload for suite in options.suites for workload in SUITES[suite][0]])
    for suite in options.suites:
        runner.run_suite(suite, SUITES[suite][0], functools.partial(contenders, suite, runner.peers))
    runner.finish()


if __name__ == "__main__":
    main()
