"""Times mla_attention beside its peers on a Hopper GPU: python -m benchmarks.mla

The peers are FlashMLA and FA3, which gets its keys without pages: pip install sgl-flash-mla==1.0.0
fa3-fwd==0.0.3. Where a peer cannot read our cache it gets the same values in bfloat16, and where it needs 64
heads it gets a padded q, both for free. Every contender plans outside its CUDA graph.

The rows `shared*` have families that share a prefix. Their one rival is ours under FDA_SHARE_PREFIXES=never.

The exit status is 1 if a result is wrong, or a row is below its `must`.
"""

import argparse
import functools
import itertools
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fd_attention as fda
from benchmarks.formats import FP8
from benchmarks.latent_rows import PAGE_SIZE, batch_planned_once, calls_and_copies, run_rows, shuffled_table
from benchmarks.results import OURS
from benchmarks.runner import OUR_ERROR_LIMIT, PEER_ERROR_LIMITS
from benchmarks.timing import Graph, Run, time_graphs, without_sharing
from benchmarks.workloads import Sequences, ragged_decodes

SCALE, FP8_SCALE = 576**-0.5, 2.0**-6
_DISTINCT_TOKENS = 2**14  # of which the caches are made, since encoding gigabytes takes long
_GRAPH_FLOPS = 5e12  # a graph has fewer than CALLS calls if they would pass this


class Shape(NamedTuple):
    """`must` and `target` are the least that the best peer's time over ours may be, and our aim for it."""

    sequences: Sequences  # (count, new tokens, total tokens)
    heads: int
    format: str = "plain"
    top_k: int = 0
    must: float = 0
    target: float = 0
    invariant: bool = False
    prefixes: Sequences = ()  # as in Workload


def _families(count: int, size: int, shared: int, own: int, heads: int) -> tuple[str, Shape]:
    shape = Shape([(count * size, 1, shared + own)], heads, must=0.97, target=1, prefixes=[(count, shared)])
    return f"shared_{count}x{size}_{shared}+{own}_h{heads}", shape


_DECODES, _RAGGED = [(128, 1, 4096)], ragged_decodes(200)
_sparse = functools.partial(Shape, format="fp8_ds_mla", top_k=2048)
ROWS = {
    "dense_128x4k_h16": Shape(_DECODES, 16, must=0.95, target=1),
    "dense_128x4k_h128": Shape(_DECODES, 128, must=0.95, target=1),
    "dense_128x2x4k_h128": Shape([(128, 2, 4096)], 128, must=0.95, target=1),
    "dense_4x32k_h16": Shape([(4, 1, 32768)], 16, must=0.95, target=1.15),
    "sparse_128x2_h128": _sparse([(128, 2, 16384)], 128, must=1, target=1.25),
    "sparse_128x1_h64": _sparse([(128, 1, 16384)], 64, must=1, target=1.25),
    "sparse_8x1_h128": _sparse([(8, 1, 16384)], 128, must=1, target=1.25),
    "sparse_128x1_h16": _sparse([(128, 1, 16384)], 16, must=1.2, target=1.8),
    "sparse_prefill_h128": Shape([(1, 4096, 32768)], 128, top_k=2048, must=0.9, target=1.05),
    "more_dense_ragged_h16": Shape(_RAGGED, 16),
    "more_dense_ragged_h128": Shape(_RAGGED, 128),
    "more_dense_h8": Shape(_DECODES, 8),
    "more_dense_h32": Shape(_DECODES, 32),
    "more_dense_fp8_h16": Shape(_DECODES, 16, "fp8"),
    "more_dense_fp8_ds_mla_h16": Shape(_DECODES, 16, "fp8_ds_mla"),
    "more_dense_fp8_ds_mla_h128": Shape(_DECODES, 128, "fp8_ds_mla"),
    "more_dense_invariant_h16": Shape(_DECODES, 16, invariant=True),
    "more_sparse_invariant_h128": _sparse([(128, 1, 16384)], 128, invariant=True),
    "more_sparse_prefill_h16": Shape([(1, 2048, 32768)], 16, top_k=2048),
} | dict(
    _families(*family, heads)
    for heads in (16, 32, 128)
    # The last three are near break-even.
    for family in [
        (1, 64, 8192, 256), (4, 32, 16384, 2048), (16, 8, 2048, 1024),
        (1, 128, 512, 1024), (24, 2, 3000, 500), (1, 4, 2000, 200),
    ]
)  # fmt: skip


def _encode(format: str, x: Tensor) -> tuple[Tensor, Tensor]:
    """Float32 tokens as a cache stores them, and the values that it then stands for."""
    if format == "plain":
        return x.bfloat16(), x.bfloat16().float()
    if format == "fp8":
        codes = (x / FP8_SCALE).clamp(-448, 448).to(FP8)
        return codes.view(torch.uint8), codes.float() * FP8_SCALE
    tiles, rope = x[:, :512].unflatten(1, (4, 128)), x[:, 512:].bfloat16()
    scales = tiles.abs().amax(-1, keepdim=True) / 448
    codes = (tiles / scales).to(FP8)
    stored = torch.cat([part.flatten(1).view(torch.uint8) for part in (codes, scales, rope)], 1)
    return stored, torch.cat([(codes.float() * scales).flatten(1), rope.float()], 1)


class LatentStep:
    """A row's tensors. Call i reads copy i % copies of the cache and of the indices, so that L2 is cold."""

    def __init__(self, shape: Shape, device: str = "cuda") -> None:
        self.shape, self.device = shape, device
        random: dict[str, Any] = {"device": device, "generator": torch.Generator(device).manual_seed(0)}
        lengths = [(new, total) for count, new, total in shape.sequences for _ in range(count)]
        self.new, self.lengths = lengths[0][0], [total for _, total in lengths]  # all have as many new tokens
        self.tokens = self.new * len(lengths)
        self.cu_q, self.cu_kv, self.lens = (
            torch.tensor(list(values), dtype=torch.int32, device=device)
            for values in (
                range(0, self.tokens + 1, self.new),
                itertools.accumulate(self.lengths, initial=0),
                self.lengths,
            )
        )
        self.table, num_pages = shuffled_table(shape.sequences, device, shape.prefixes)
        self.q = torch.randn(self.tokens, shape.heads, 576, dtype=torch.bfloat16, **random)
        stored, self._values = _encode(shape.format, torch.randn(_DISTINCT_TOKENS, 576, **random))

        keys = min(self.tokens * shape.top_k or math.inf, sum(self.lengths))
        pairs = self.tokens * shape.top_k or self.new * keys - self.tokens * (self.new - 1) // 2
        repeated = PAGE_SIZE * (sum(-(-total // PAGE_SIZE) for total in self.lengths) - num_pages)
        self.bytes = (keys - repeated) * stored[0].nbytes + 2 * self.tokens * shape.heads * (576 + 512)
        self.flops = 2 * pairs * shape.heads * (576 + 512)
        self.calls, self.copies = calls_and_copies(self.flops, self.bytes, _GRAPH_FLOPS)
        self._ids = torch.randint(_DISTINCT_TOKENS, (self.copies, num_pages, PAGE_SIZE), **random)
        self.caches = stored.view(torch.int64)[self._ids].view(stored.dtype)
        self.indices = None
        if shape.top_k:  # distinct, and in no order
            draws = torch.rand(self.copies, self.tokens, min(self.lengths), **random)
            self.indices = draws.topk(shape.top_k).indices.int()

    def slots(self, seqs: Tensor | int, positions: Tensor) -> Tensor:
        return self.table[seqs, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE

    @functools.cached_property
    def bf16_caches(self) -> Tensor:
        return self.caches if self.shape.format == "plain" else self._values.bfloat16()[self._ids]

    def error(self, out: Tensor) -> float:
        """Of a graph's last call on the first, middle and last tokens, against float32."""
        copy, tokens, want = (self.calls - 1) % self.copies, [0, self.tokens // 2, self.tokens - 1], []
        for token in tokens:
            seq, place = divmod(token, self.new)
            causal = torch.arange(self.lengths[seq] - self.new + place + 1, device=self.device)
            slots = self.slots(seq, causal if self.indices is None else self.indices[copy, token])
            keys = self._values[self._ids[copy].flatten()[slots]]
            want.append((self.q[token].float() @ keys.T * SCALE).softmax(-1) @ keys[:, :512])
        return distance(out[tokens], torch.stack(want))


def distance(got: Tensor, want: Tensor) -> float:
    """The worst relative error of a token."""
    norm = functools.partial(torch.linalg.vector_norm, dim=(1, 2), dtype=torch.float32)
    return float((norm(got - want) / norm(want)).nan_to_num(math.inf, math.inf).max())


def ours(step: LatentStep) -> Run:
    batch, shape = batch_planned_once(step.cu_q, step.lens, step.table), step.shape
    out = step.q.new_empty(step.tokens, shape.heads, 512)
    return lambda call: fda.mla_attention(
        step.q, step.caches[call % step.copies], batch, scale=SCALE, invariant=shape.invariant, out=out,
        indices=None if step.indices is None else step.indices[call % step.copies],
        k_scale=FP8_SCALE if shape.format == "fp8" else None,
    )  # fmt: skip


def flash_mla(step: LatentStep) -> Run:
    import flash_mla

    heads, copies, plan = step.shape.heads, step.copies, flash_mla.get_mla_metadata()[0]

    def decode(q: Tensor, cache: Tensor, *pages: Tensor | None, **options: Any) -> Tensor:
        out, _ = flash_mla.flash_mla_with_kvcache(
            q.unflatten(0, (-1, step.new)), cache[:, :, None], *pages, 512, plan, use_legacy=True, **options
        )
        return out.flatten(0, 1)[:, :heads]

    if step.indices is None:
        return lambda call: decode(
            step.q, step.bf16_caches[call % copies], step.table, step.lens, causal=True
        )
    q = torch.nn.functional.pad(step.q, (0, 0, 0, -heads % 64))
    seqs = torch.arange(step.tokens, device=step.device)[:, None] // step.new
    slots = step.slots(seqs, step.indices)
    if step.shape.format == "fp8_ds_mla":
        slots = slots.unflatten(1, (-1, step.new))
        return lambda call: decode(q, step.caches[call % copies], None, None, indices=slots[call % copies])
    caches = step.bf16_caches.view(copies, -1, 1, 576)
    return lambda call: flash_mla.flash_mla_sparse_fwd(
        q, caches[call % copies], slots[call % copies, :, None], SCALE, use_legacy=True
    )[0][:, :heads]


def fa3(step: LatentStep) -> Run | None:
    import fa3_fwd_interface

    if step.indices is not None:
        return None
    seqs = torch.repeat_interleave(step.lens, output_size=sum(step.lengths))
    slots = step.slots(seqs, torch.arange(len(seqs), device=step.device) - step.cu_kv[seqs])
    flat = step.bf16_caches.flatten(1, 2).view(torch.int64)[:, slots].view(torch.bfloat16)
    v, k = flat[:, :, None].split([512, 64], -1)
    qv, q = (part.contiguous() for part in step.q.split([512, 64], -1))
    options: dict[str, Any] = {"softmax_scale": SCALE, "causal": True, "num_splits": 0}
    if len(set(step.lengths)) > 1:
        options |= {"cu_seqlens_q": step.cu_q, "cu_seqlens_k": step.cu_kv}
        options |= {"max_seqlen_q": step.new, "max_seqlen_k": max(step.lengths)}
    else:
        q, qv, k, v = (x.unflatten(-3, (len(step.lengths), -1)) for x in (q, qv, k, v))
    # The function inside its custom op, whose first call would spend seconds on importing torch's compiler.
    forward, copies = fa3_fwd_interface._flash_attn_forward._init_fn, step.copies
    return lambda call: forward(q, k[call % copies], v[call % copies], qv=qv, **options)[0].flatten(0, -3)


PEERS: dict[str, Callable[[LatentStep], Run | None]] = {"flash_mla": flash_mla, "fa3": fa3}


class Measured(NamedTuple):
    us: float
    error: float  # against float32, on a few tokens
    apart: float  # from the first peer's result, on every token

    def is_right(self, name: str) -> bool:
        limit = PEER_ERROR_LIMITS["bf16"]
        return self.error <= (limit if name in PEERS else OUR_ERROR_LIMIT) and self.apart <= limit


def capture(step: LatentStep, run: Run) -> Graph:
    run(0)
    graph = Graph(run, step.calls)
    graph.output.fill_(math.nan)  # it may still hold the eager call's result
    return graph


def measure(step: LatentStep, graphs: Mapping[str, Graph], seconds: float = 0.05) -> dict[str, Measured]:
    """Times the graphs in turns, and checks what they leave."""
    times = time_graphs(graphs, seconds)
    first = graphs[next(name for name in (*PEERS, *graphs) if name in graphs)].output
    return {
        name: Measured(times[name], step.error(graph.output), distance(graph.output, first))
        for name, graph in graphs.items()
    }


def rivals(step: LatentStep, peers: list[str]) -> dict[str, Run | None]:
    if step.shape.prefixes:
        return {"unshared": without_sharing(ours(step))}
    return {peer: PEERS[peer](step) for peer in peers}


def _run_row(name: str, peers: list[str], seconds: float) -> bool:
    """Prints the row, and says whether it passed."""
    step = LatentStep(shape := ROWS[name])
    runs = {OURS: ours(step)} | rivals(step, peers)
    results = measure(step, {who: capture(step, run) for who, run in runs.items() if run}, seconds)
    failures = [f"WRONG {who} {result}" for who, result in results.items() if not result.is_right(who)]
    us, error, _ = results.pop(OURS)
    line = f"{name:<27} ours {us:7.1f} {step.flops / us / 1e6:3.0f} TFLOP/s {step.bytes / us / 1e6:.2f} TB/s"
    line += f" err {error:.4f}"
    if results:
        ratio = min(result.us for result in results.values()) / us
        line += f" | x{ratio:.3f}" + f" must {shape.must:.2f} target {shape.target:.2f}" * bool(shape.must)
        line += " | " + " ".join(f"{peer} {result.us:.1f}" for peer, result in results.items())
        failures += ["BELOW ITS MUST"] * (ratio < shape.must)
    print(line, *failures, sep=" | ", flush=True)
    return not failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="none if empty")
    return run_rows(
        parser,
        ROWS,
        "sparse*",
        "the best peer's time",
        lambda name, options: _run_row(name, options.peers, options.seconds),
    )


if __name__ == "__main__":
    sys.exit(main())
