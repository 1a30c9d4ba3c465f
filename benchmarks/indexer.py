"""Times select_top_k beside DeepGEMM's scores and torch.topk on a Hopper GPU: python -m benchmarks.indexer

The peer is pip install sgl-deep-gemm==0.1.3. It gets for free its queries turned and quantised, a prompt's
keys without pages, and the masking of scores past a token's end, and its results come in no order. Both
plan outside their CUDA graphs.

The exit status is 1 if a result is wrong, or a row is below its `must`.
"""

import argparse
import functools
import itertools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fd_attention as fda
from benchmarks.formats import FP8
from benchmarks.latent_rows import PAGE_SIZE, batch_planned_once, calls_and_copies, run_rows, shuffled_table
from benchmarks.results import OURS
from benchmarks.timing import Graph, Run, time_graphs
from benchmarks.workloads import Sequences

TOP_K = 2048
MISS_LIMIT = 0.005  # fp8 products on Hopper keep 14 bits, which swaps a few keys at the cut
_PEER, _SCORES = "deep_gemm+topk", "deep_gemm"
_GRAPH_FLOPS = 8e12  # a graph has fewer than CALLS calls if they would pass this


class Shape(NamedTuple):
    """`must` and `target` are the least that the peer's time over ours may be, and our aim for it."""

    sequences: Sequences  # (count, new tokens, total tokens): decodes by rising length, then a prompt
    heads: int = 64
    must: float = 0
    target: float = 0


_RAGGED = [(4, 1, int(1000 * 1.12**i)) for i in range(32)]  # from 1,000 to 33,555
ROWS = {
    "decode_128x16k": Shape([(128, 1, 16384)], must=1.15, target=1.5),
    "prefill_4k_of_32k": Shape([(1, 4096, 32768)], must=1.15, target=1.5),
    "more_decode_4x128k": Shape([(4, 1, 131072)]),
    "more_decode_8x8k": Shape([(8, 1, 8192)]),
    "more_decode_128x16k_h32": Shape([(128, 1, 16384)], 32),
    "more_drafts_64x2x32k": Shape([(64, 2, 32768)]),
    "more_ragged_decodes": Shape(_RAGGED),
    "more_ragged_mix": Shape([*_RAGGED, (1, 1000, 20000)]),
    "more_prefill_8k": Shape([(1, 8192, 8192)]),
    "more_prefill_2k_of_128k": Shape([(1, 2048, 131072)]),
}


class IndexStep:
    """A row's tensors. Call i reads copy i % copies of the cache, so that L2 is cold."""

    def __init__(self, shape: Shape, device: str = "cuda") -> None:
        random: dict[str, Any] = {"device": device, "generator": torch.Generator(device).manual_seed(0)}
        ints = functools.partial(torch.tensor, dtype=torch.int32, device=device)
        sequences = [(new, total) for count, new, total in shape.sequences for _ in range(count)]
        self.new, self.lengths = map(list, zip(*sequences, strict=True))
        self.owners = [
            (seq, total - i) for seq, (new, total) in enumerate(sequences) for i in range(new)[::-1]
        ]
        self.key_counts = ints([keys for _, keys in self.owners])
        self.cu_q, self.lens = ints([0, *itertools.accumulate(self.new)]), ints(self.lengths)
        self.table, num_pages = shuffled_table([(1, 1, total) for total in self.lengths], device)

        self.bytes = sum(self.lengths) * 132
        self.flops = 2 * 128 * shape.heads * sum(keys for _, keys in self.owners)
        self.calls, self.copies = calls_and_copies(self.flops, self.bytes, _GRAPH_FLOPS)
        codes = torch.randn(self.copies, num_pages, PAGE_SIZE * 128, dtype=torch.bfloat16, **random).mul_(100)
        scales = 2.0 ** torch.randint(-7, -5, (self.copies, num_pages, PAGE_SIZE), **random)
        parts = [part.view(torch.uint8) for part in (codes.clamp_(-448, 448).to(FP8), scales)]
        self.caches = torch.cat(parts, -1).unflatten(-1, (PAGE_SIZE, 132))

        self.q = torch.randn(len(self.owners), shape.heads, 128, dtype=torch.bfloat16, **random)
        self.weights = torch.randn(self.q.shape[:2], **random)
        angles = torch.rand(max(self.lengths), 32, **random) * math.tau
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        (a, b, rest), (cos, sin) = (
            self.q.float().split([32, 32, 64], -1),
            self.cos_sin[self.key_counts - 1, None].chunk(2, -1),
        )
        turned = torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)
        q_scales = 2 ** (turned.abs().amax(-1) / 448).log2().ceil()
        self.q_codes, self.scaled_weights = (turned / q_scales[..., None]).to(FP8), self.weights * q_scales

    def keys(self, call: int, seq: int) -> tuple[Tensor, Tensor]:
        """The codes and the scales."""
        pages = self.caches[call % self.copies, self.table[seq]].flatten(1)
        codes, scales = (part.contiguous() for part in pages.split(PAGE_SIZE * 128, 1))
        length = self.lengths[seq]
        return codes.view(FP8).view(-1, 128)[:length], scales.view(torch.float32).flatten()[:length]

    def missed(self, chosen: Tensor, token: int) -> float:
        """The share of a token's best keys, by float32 scores, that a graph's last call left out."""
        seq, count = self.owners[token]
        codes, scales = (part[:count].float() for part in self.keys(self.calls - 1, seq))
        scores = (codes @ self.q_codes[token].float().T).relu() @ self.scaled_weights[token] * scales
        return 1 - float(torch.isin(scores.topk(min(TOP_K, count)).indices, chosen[token]).float().mean())


def ours(step: IndexStep) -> Run:
    batch = batch_planned_once(step.cu_q, step.lens, step.table)
    out = step.lens.new_empty(len(step.q), TOP_K)
    return lambda call: fda.select_top_k(
        step.q,
        step.weights,
        step.caches[call % step.copies],
        batch,
        top_k=TOP_K,
        cos_sin=step.cos_sin,
        out=out,
    )


def deep_gemm_scores(step: IndexStep) -> list[Callable[[int], Tensor]]:
    """A function for the decodes and one for the prompt, where the step has them."""
    import deep_gemm

    parts: list[Callable[[int], Tensor]] = []
    decodes = sum(new <= 2 for new in step.new)
    rows = sum(step.new[:decodes])
    if decodes:
        q, counts = (x[:rows].unflatten(0, (decodes, -1)) for x in (step.q_codes, step.key_counts))
        plan = deep_gemm.get_paged_mqa_logits_metadata(counts, PAGE_SIZE, deep_gemm.get_num_sms())
        parts.append(
            lambda call: deep_gemm.fp8_paged_mqa_logits(
                q, step.caches[call % step.copies, :, :, None], step.scaled_weights[:rows], counts,
                step.table[:decodes], plan, step.lengths[decodes - 1],
            )
        )  # fmt: skip
    if rows < len(step.q):
        keys, ends = [step.keys(call, decodes) for call in range(step.copies)], step.key_counts[rows:]
        starts = torch.zeros_like(ends)
        parts.append(
            lambda call: deep_gemm.fp8_mqa_logits(
                step.q_codes[rows:], keys[call % step.copies], step.scaled_weights[rows:], starts, ends
            )
        )
    return parts


def peer_runs(step: IndexStep) -> dict[str, Run]:
    parts = deep_gemm_scores(step)
    return {
        _PEER: lambda call: [part(call).topk(TOP_K, sorted=False).indices for part in parts][-1],
        _SCORES: lambda call: [part(call) for part in parts][-1],
    }


def _run_row(name: str, alone: bool, seconds: float) -> bool:
    """Prints the row, and says whether it passed."""
    step = IndexStep(shape := ROWS[name])
    graphs = {}
    for who, run in ({OURS: ours(step)} | ({} if alone else peer_runs(step))).items():
        run(0)
        graphs[who] = Graph(run, step.calls)
        graphs[who].output.fill_(-1)  # it may still hold the eager call's result
    times = time_graphs(graphs, seconds)
    us, missed = (
        times[OURS],
        max(step.missed(graphs[OURS].output, token) for token in (0, len(step.q) // 2, -1)),
    )
    line = f"{name:<24} ours {us:7.1f} {step.flops / us / 1e6:4.0f} TFLOP/s {step.bytes / us / 1e6:.2f} TB/s"
    line += f" missed {missed:.4f}"
    failures = ["WRONG"] * (missed > MISS_LIMIT)
    if not alone:
        ratio = times[_PEER] / us
        line += f" | x{ratio:.3f}" + f" must {shape.must:.2f} target {shape.target:.2f}" * bool(shape.must)
        line += f" | {_PEER} {times[_PEER]:.1f} {_SCORES} {times[_SCORES]:.1f}"
        failures += ["WRONG PEER"] * (step.missed(graphs[_PEER].output, -1) > MISS_LIMIT)  # it needs no mask
        failures += ["BELOW ITS MUST"] * (ratio < shape.must)
    print(line, *failures, sep=" | ", flush=True)
    return not failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--alone", action="store_true", help="without the peer")
    return run_rows(
        parser,
        ROWS,
        "decode*",
        f"the time of {_PEER}",
        lambda name, options: _run_row(name, options.alone, options.seconds),
    )


if __name__ == "__main__":
    sys.exit(main())
