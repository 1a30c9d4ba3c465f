"""Times the gated delta rule on the CPU beside transformers' torch code, on the same threads.

Both get bfloat16 inputs and float32 states. They take turns, and each ratio is of their best times.
"""

import argparse
import importlib
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from tabulate import tabulate

import fd_attention as fda
from benchmarks.cpu import best_times
from fd_attention.runtime import settings

DIM, CACHED = 128, 100
_PEERS = {  # by whether the gates are by channel: the model, its chunked form and its recurrent one
    False: ("qwen3_5", "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    True: ("kimi_linear", "chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"),
}


class Workload(NamedTuple):
    sequences: int
    q_len: int
    key_heads: int = 16
    heads: int = 32
    by_channel: bool = False
    depth: int = 0  # of our journal. transformers keeps no state from which to roll back


WORKLOADS = {
    "prefill_1x2k": Workload(1, 2048),
    "prefill_8x256": Workload(8, 256),
    "prefill_1x8k_2/8": Workload(1, 8192, 2, 8),
    "decode_1": Workload(1, 1),
    "decode_8": Workload(8, 1),
    "decode_64": Workload(64, 1),
    "drafts_64x4": Workload(64, 4, depth=4),
    "kda_prefill_1x512": Workload(1, 512, 32, by_channel=True),
    "kda_decode_8": Workload(8, 1, 32, by_channel=True),
}


def contenders(w: Workload) -> dict[str, Callable[[], torch.Tensor]]:
    rows = w.sequences, w.q_len
    q, k, v = (torch.randn(*rows, heads, DIM).bfloat16() for heads in (w.key_heads, w.key_heads, w.heads))
    g, beta = -0.1 * torch.rand(*rows, w.heads, *[DIM] * w.by_channel), torch.rand(*rows, w.heads)
    initial = torch.randn(w.sequences, w.heads, DIM, DIM) / DIM**0.5

    model, chunked, recurrent = _PEERS[w.by_channel]
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    peer = getattr(module, recurrent if w.q_len <= max(w.depth, 1) else chunked)
    options = {"initial_state": initial, "output_final_state": True, "use_qk_l2norm_in_kernel": True}

    states, starts = initial.clone(), torch.arange(w.sequences + 1, dtype=torch.int32)
    slots, inputs = starts[:-1], (q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))
    gates = g.flatten(0, 1), beta.flatten(0, 1)
    lengths = torch.full_like(slots, CACHED + w.q_len)
    batch = fda.Batch(starts * w.q_len, lengths, slots.new_empty(w.sequences, 0))
    journal = fda.DeltaJournal(states, w.depth) if w.depth else None
    if journal:
        journal.lengths[:] = CACHED

    def ours() -> torch.Tensor:
        out = fda.delta_attention(*inputs, *gates, states, slots, batch, journal=journal)
        if journal:  # every draft is accepted, which leaves the most to replay
            lengths.add_(w.q_len)
        return out.unflatten(0, rows)

    return {"ours": ours, "transformers": lambda: peer(q, k, v, g=g, beta=beta, **options)[0]}


def measure(workload: Workload, repeats: int) -> dict[str, float]:
    calls = contenders(workload)
    ours, theirs = (call().float() for call in calls.values())
    error = float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max())
    if not error <= torch.finfo(torch.bfloat16).eps:
        raise AssertionError(f"on {workload}, the worst row differs from transformers' by {error:.2g}")
    return best_times(calls, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=10)
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    torch.manual_seed(0)
    torch.set_num_threads(settings.cpu_threads())
    rows = []
    for name in args.workloads:
        times = measure(WORKLOADS[name], args.repeats)
        rows.append({"workload": name, **times, "ratio": times["transformers"] / times["ours"]})
    print(
        f"Milliseconds, best of {args.repeats} interleaved rounds. Heads of {DIM}, "
        f"{settings.forced_kernels() or 'the best'} kernels, {settings.cpu_threads()} threads, "
        f"torch {torch.__version__}, transformers {sys.modules['transformers'].__version__}.\n"
    )
    print(tabulate(rows, headers="keys", tablefmt="github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
