"""Times paged attention on the CPU beside torch's scaled_dot_product_attention, on the same threads.

Ours reads shuffled pages, and torch contiguous keys and values. Each ratio is against torch's faster dtype.
"""

import argparse
import functools
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from tabulate import tabulate
from torch.nn.functional import scaled_dot_product_attention

import fd_attention
from fd_attention.runtime import settings

Q_HEADS, KV_HEADS, DIM, PAGE_SIZE = 32, 8, 128, 64
Call = Callable[[], torch.Tensor]


class Workload(NamedTuple):
    sequences: int
    q_len: int  # 1 or kv_len
    kv_len: int


class Mode(NamedTuple):
    """How our kernels are run."""

    dtype: torch.dtype
    fp8_cache: bool
    invariant: bool


WORKLOADS = {
    "prefill_1x2k": Workload(1, 2048, 2048),
    "decode_16x2k": Workload(16, 1, 2048),
    "decode_1x16k": Workload(1, 1, 16384),
}


def ours(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mode: Mode) -> Call:
    """Takes [sequences, heads, tokens, dim], as torch does, and returns a call with a result like torch's."""
    sequences, _, kv_len, _ = k.shape
    q_len = q.shape[2]
    pages = sequences * kv_len // PAGE_SIZE
    table = torch.randperm(pages, dtype=torch.int32).view(sequences, -1)
    starts = torch.arange(sequences + 1, dtype=torch.int32)
    kv_lens = torch.full((sequences,), kv_len, dtype=torch.int32)
    q, k, v = (x.transpose(1, 2).flatten(0, 1).contiguous() for x in (q, k, v))
    stored = torch.float8_e4m3fn if mode.fp8_cache else k.dtype
    caches = [torch.empty(pages, KV_HEADS, PAGE_SIZE, DIM, dtype=stored) for _ in "kv"]
    fd_attention.write_cache(k, v, caches[0], caches[1], fd_attention.Batch(starts * kv_len, kv_lens, table))
    batch = fd_attention.Batch(starts * q_len, kv_lens, table)

    def call() -> torch.Tensor:
        out = fd_attention.paged_attention(q, caches[0], caches[1], batch, invariant=mode.invariant)
        return torch.as_tensor(out).unflatten(0, (sequences, q_len)).transpose(1, 2)

    return call


def sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Call:
    return functools.partial(scaled_dot_product_attention, q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)


def sdpa_folded(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Call:
    """Decode with a group's heads passed as the rows of one head, which spares torch reading keys again."""
    rows = q.view(len(q), KV_HEADS, -1, DIM)
    return lambda: scaled_dot_product_attention(rows, k, v).reshape(q.shape)


def best_times(calls: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Each contender's best time in milliseconds. They take turns, so noise hits all and caches stay cold."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(repeats):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            best[name] = min(best[name], (time.perf_counter() - start) * 1e3)
    return best


def measure(workload: Workload, mode: Mode, repeats: int) -> dict[str, float]:
    sequences, q_len, kv_len = workload
    shapes = [(Q_HEADS, q_len), (KV_HEADS, kv_len), (KV_HEADS, kv_len)]
    # Values that every dtype holds almost or quite exactly, so that all contenders share one answer.
    narrow = [torch.randn(sequences, *shape, DIM).bfloat16() for shape in shapes]
    if mode.fp8_cache:
        narrow[1:] = [x.to(torch.float8_e4m3fn).bfloat16() for x in narrow[1:]]
    wide = [x.float() for x in narrow]
    q, k, v = (x.to(mode.dtype) for x in narrow)
    calls = {
        "ours": ours(q, k, v, mode),
        "torch float32": sdpa(*wide),
        "torch bfloat16": sdpa(*narrow),
    }
    if q_len == 1:
        calls |= {"folded float32": sdpa_folded(*wide), "folded bfloat16": sdpa_folded(*narrow)}

    expected = calls["torch float32"]()
    for name, call in calls.items():
        result = call()
        # By rows: kernels that round softmax weights to bfloat16 are not exact in a row's small elements.
        error = float(((result.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
        if not error <= torch.finfo(result.dtype).eps + 1e-5:
            raise AssertionError(f"{name} on {workload}: the worst row has a relative error of {error:.2g}")
    return best_times(calls, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16", help="ours"
    )
    parser.add_argument("--fp8-cache", action="store_true", help="ours reads fp8 pages")
    parser.add_argument("--invariant", action="store_true", help="ours runs in invariant mode")
    parser.add_argument("--repeats", type=int, default=10)
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    torch.manual_seed(0)
    torch.set_num_threads(settings.cpu_threads())

    mode = Mode(getattr(torch, args.dtype), args.fp8_cache, args.invariant)
    rows = []
    for name in args.workloads:
        times = measure(WORKLOADS[name], mode, args.repeats)
        row: dict[str, object] = {"workload": name, **times}
        for peer in ("torch", "folded"):
            if f"{peer} float32" in times:
                row[f"x {peer}"] = min(times[f"{peer} float32"], times[f"{peer} bfloat16"]) / times["ours"]
        rows.append(row)
    setting = args.dtype + " from an fp8 cache" * args.fp8_cache + " and invariant mode" * args.invariant
    print(
        f"Milliseconds, best of {args.repeats}. {Q_HEADS}/{KV_HEADS} heads of {DIM}, ours in {setting} on "
        f"{settings.forced_kernels() or 'the best'} kernels, {settings.cpu_threads()} threads, "
        f"torch {torch.__version__}.\n"
    )
    print(tabulate(rows, headers="keys", tablefmt="github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
