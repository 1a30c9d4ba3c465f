"""Times block-sparse attention, MLA, the indexer, long contexts and shared prefixes on the CPU.

Run it as python -m benchmarks.cpu_variants. The tests check these kernels' results; this checks only MLA's
and shared prefixes' against their baselines.
"""

import argparse
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from tabulate import tabulate
from torch.nn.functional import scaled_dot_product_attention

import fd_attention as fda
from benchmarks.cpu import DIM, KV_HEADS, PAGE_SIZE, Q_HEADS, best_times
from fd_attention.runtime import settings

Row = tuple[str, Callable[..., object], str, Callable[..., object]]  # a workload, ours, and a baseline
TABLES = ("contexts", "sparse", "prefixes", "sweep")


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def step(sequences: int, q_len: int, kv_len: int) -> tuple[fda.Batch, torch.Tensor]:
    table = torch.randperm(sequences * -(-kv_len // PAGE_SIZE), dtype=torch.int32).view(sequences, -1)
    starts = torch.arange(sequences + 1, dtype=torch.int32) * q_len
    return fda.Batch(starts, torch.full((sequences,), kv_len, dtype=torch.int32), table), table


def paged(sequences: int, q_len: int, kv_len: int) -> Callable[..., object]:
    batch, table = step(sequences, q_len, kv_len)
    keys, values = (random(table.numel(), KV_HEADS, PAGE_SIZE, DIM) for _ in "kv")
    return functools.partial(
        fda.paged_attention, random(sequences * q_len, Q_HEADS, DIM), keys, values, batch
    )


def block_sparse() -> Iterator[Row]:
    """With the parameters of Phi-3-small."""
    for name, lengths in (("prefill 1 x 8k", (1, 8192, 8192)), ("decode 4 x 32k", (4, 1, 32768))):
        dense = paged(*lengths)
        for homo_head in (False, True):
            sparse = functools.partial(dense, block_sparse=fda.BlockSparse(64, 16, 8, homo_head=homo_head))
            yield f"block-sparse {name}{', homo_head' * homo_head}", sparse, "our dense", dense


def mla(heads: int, top_k: int | None, sequences: int = 8, kv_len: int = 8192) -> Row:
    """torch gets contiguous float32 keys, chosen beforehand, with the heads as query rows."""
    batch, table = step(sequences, 1, kv_len)
    q, cache = random(sequences, heads, 576), random(table.numel(), PAGE_SIZE, 576)
    keys, indices = cache[table.long()].view(sequences, 1, kv_len, 576).float(), None
    if top_k:
        indices = torch.rand(sequences, kv_len).topk(top_k).indices.sort().values.int()
        keys = keys.take_along_dim(indices[:, None, :, None].long(), 2)
    ours = functools.partial(fda.mla_attention, q, cache, batch, scale=0.05, indices=indices)
    theirs = functools.partial(
        scaled_dot_product_attention, q[:, None].float(), keys, keys[..., :512], scale=0.05
    )
    torch.testing.assert_close(torch.as_tensor(ours()).float(), theirs()[:, 0], rtol=2**-8, atol=1e-5)
    return f"MLA decode 8 x 8k, {heads} heads" + f", top {top_k}" * bool(top_k), ours, "torch SDPA", theirs


def indexer(sequences: int = 8, kv_len: int = 16384, top_k: int = 2048) -> Row:
    """torch gets contiguous float32 keys."""
    (prompts, table), tokens = step(sequences, kv_len, kv_len), sequences * kv_len
    latents, cache = (torch.empty(table.numel(), PAGE_SIZE, size, dtype=torch.uint8) for size in (656, 132))
    rows = random(tokens, 512)
    fda.write_mla_cache(rows, rows[:, :64], latents, prompts, index_k=rows[:, :128], index_cache=cache)
    q, weights, batch = random(sequences, 64, 128), torch.randn(sequences, 64), step(sequences, 1, kv_len)[0]
    keys = rows[:, :128].float().view(sequences, kv_len, 128)
    ours = functools.partial(fda.select_top_k, q, weights, cache, batch, top_k=top_k)
    return (
        f"indexer decode 8 x 16k, top {top_k}", ours,
        "torch matmul and topk", lambda: (weights[:, None] @ (q.float() @ keys.mT).relu_()).topk(top_k),
    )  # fmt: skip


class Shared(NamedTuple):
    """Decodes that begin with one prefix. No KV heads stands for MLA."""

    members: int
    prefix: int
    own: int = 128
    heads: int = Q_HEADS
    kv_heads: int = KV_HEADS

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads} heads" if self.kv_heads else f"MLA, {self.heads} heads"
        return f"{self.members} x ({self.prefix} shared + {self.own}), {heads}"


PREFIXES = [
    Shared(32, 4096),
    Shared(32, 16384),
    Shared(32, 4096, heads=8),
    Shared(32, 0, 1024),
    *(Shared(32, 4096, heads=heads, kv_heads=0) for heads in (8, 16, 128)),
]
SWEEP = [
    Shared(members, prefix, 192, *heads)
    for heads in [(4, 4), (8, 4), (16, 4), (7, 1), (16, 1), (16, 0), (128, 0)]
    for members, prefix in itertools.product((2, 3, 7, 20, 64), (128, 704, 3008))
]


def shared(case: Shared) -> Row:
    """With the default of FDA_SHARE_PREFIXES, and with `never`. A batch keeps the value of its first call."""
    members, common, own = case.members, case.prefix // PAGE_SIZE, case.own // PAGE_SIZE
    pages = torch.randperm(common + members * own, dtype=torch.int32)
    table = torch.cat([pages[:common].expand(members, -1), pages[common:].view(members, own)], 1)
    starts = torch.arange(members + 1, dtype=torch.int32)
    kv_lens = torch.full((members,), case.prefix + case.own, dtype=torch.int32)
    attend: Callable[..., object]
    if case.kv_heads:
        caches = (random(len(pages), case.kv_heads, PAGE_SIZE, DIM) for _ in "kv")
        attend = functools.partial(fda.paged_attention, random(members, case.heads, DIM), *caches)
    else:
        q, cache = random(members, case.heads, 576), random(len(pages), PAGE_SIZE, 576)
        attend = functools.partial(fda.mla_attention, q, cache, scale=0.05)
    auto, never = (functools.partial(attend, fda.Batch(starts, kv_lens, table)) for _ in range(2))
    results = []
    for sharing, call in (("never", never), ("auto", auto)):
        with mock.patch.dict(os.environ, FDA_SHARE_PREFIXES=sharing):
            results.append(call())
    torch.testing.assert_close(*results, rtol=2**-7, atol=2**-9)
    return str(case), auto, "never", never


def peak_growth_mib(call: Callable[..., object]) -> float:
    def peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")  # lowers the peak to what is resident now
    before = peak()
    call()
    return (peak() - before) / 1024


def contexts(repeats: int) -> Iterator[tuple[object, ...]]:
    for q_len in (1, 128):
        for kv_len in (13_000, 40_000, 130_000):
            call = paged(1, q_len, kv_len)
            growth, time = peak_growth_mib(call), best_times({"ours": call}, repeats)["ours"]
            yield q_len, kv_len, time, time * 1e3 / kv_len / q_len, growth


def compare(rows: Iterable[Row], repeats: int) -> None:
    """Short calls are repeated more often, since waking a thread is a large and varying part of them."""
    lines = []
    for name, ours, baseline, theirs in rows:
        calls = {"ours": ours, "theirs": theirs}
        times = best_times(calls, max(repeats, round(20 * repeats / best_times(calls, 1)["ours"])))
        lines.append((name, times["ours"], baseline, times["theirs"], times["theirs"] / times["ours"]))
    print(
        tabulate(lines, ["workload", "ms", "baseline", "ms", "ratio"], "github", floatfmt=".2f"), end="\n\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    args = parser.parse_args()
    repeats = max(args.repeats, 1)
    torch.manual_seed(0)
    torch.set_num_threads(settings.cpu_threads())
    paged(1, 64, 4096)()  # loads the kernels and starts their threads
    if "contexts" in args.tables:
        headers = ["new tokens", "context", "ms", "us for a token and key", "peak memory added, MiB"]
        print(tabulate(contexts(repeats), headers, "github", floatfmt=".2f"), end="\n\n")
    if "sparse" in args.tables:
        compare([*block_sparse(), mla(16, None), mla(128, None), mla(128, 2048), indexer()], repeats)
    for name, cases in (("prefixes", PREFIXES), ("sweep", SWEEP)):
        if name in args.tables:
            compare(map(shared, cases), repeats)


if __name__ == "__main__":
    main()
