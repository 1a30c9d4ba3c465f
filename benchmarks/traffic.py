"""The shapes of real traffic that the grid lacks: shared prefixes, drafts, small batches and windows."""

import random
from dataclasses import replace
from typing import Any

from benchmarks.workloads import MAIN, Workload, ragged_decodes


def _short(keys: int) -> str:
    return str(keys) if keys % 1024 else f"{keys // 1024}k"


def families(
    name: str, count: int, size: int, shared: int, own: int, new: int = 1, **fields: Any
) -> Workload:
    """`count` families of `size` sequences, each with `new` tokens among its `own` keys."""
    name = f"{name}_{count}x{size}_{_short(shared)}+{_short(own)}"
    return Workload(name, [(count * size, new, shared + own)], prefixes=[(count, shared)], **fields)


def _ragged(count: int, size: int, shared: int, own: int) -> Workload:
    """`own` is the median."""
    rng = random.Random(own)
    totals = [shared + 1 + int(own * rng.lognormvariate(0, 0.9)) for _ in range(count * size)]
    return replace(families("ragged", count, size, shared, own), sequences=[(1, 1, kv) for kv in totals])


def _with_chunk(new: int, total: int, *shape: int) -> Workload:
    """The chunk is of the first family, if it starts past the prefix."""
    workload = families(f"chunk{new}", *shape)
    return replace(workload, sequences=[(1, new, total), *workload.sequences])


def _nested(count: int, size: int, system: int, question: int, own: int) -> Workload:
    """One system prompt, `count` questions, and `size` samples of each."""
    name = f"nested_{count}x{size}_{_short(system)}+{_short(question)}+{_short(own)}"
    prefixes = [(1, system), (count, system + question)]
    return Workload(name, [(count * size, 1, system + question + own)], prefixes=prefixes)


def _shared_sweep() -> list[Workload]:
    # Families, their size, shared keys and own keys.
    marginal = [(1, 2, 20000, 30), (1, 2, 1000, 1000), (1, 3, 5000, 200), (1, 4, 600, 100), (1, 8, 2000, 500)]
    marginal += [(1, 16, 128, 30), (1, 24, 700, 700), (1, 48, 256, 2000), (1, 200, 128, 300)]
    marginal += [(1, 100, 400, 1500), (3, 5, 1500, 300), (5, 7, 900, 4000), (10, 3, 500, 500)]
    marginal += [(20, 2, 3000, 1000), (50, 2, 256, 256), (64, 3, 1000, 100), (30, 6, 128, 1000)]
    clear = [
        (1, 200, 1500, 60),
        (1, 17, 20000, 400),
        (2, 33, 5000, 150),
        (7, 9, 3000, 600),
        (33, 4, 2000, 30),
    ]
    ragged = [(1, 60, 1000, 600), (1, 150, 300, 200), (6, 10, 4000, 300), (24, 2, 1200, 900)]
    ratios = [(8, 8), (28, 4), (8, 1), (64, 8), (32, 2)]
    drafts = [(1, 6, 3000, 300, 2), (1, 40, 512, 900, 4), (8, 8, 1000, 500, 3), (12, 2, 6000, 100, 6)]
    chunks = [(512, 6000, 1, 48, 3000, 400), (2000, 2000, 4, 12, 1000, 1000), (40, 9000, 2, 6, 8000, 200)]
    return [
        *(families("decode", *shape) for shape in marginal + clear),
        *(_ragged(*shape) for shape in ragged),
        *(
            families(f"heads{q}_{kv}", *shape, q_heads=q, kv_heads=kv)
            for q, kv in ratios
            for shape in ((2, 20, 4000, 300), (6, 4, 700, 700))
        ),
        *(
            families(f"d{dim}", *shape, q_heads=q, kv_heads=kv, head_dim=dim)
            for q, kv, dim in ((64, 8, 64), (16, 2, 256))
            for shape in ((1, 40, 6000, 200), (9, 3, 1000, 600), (1, 70, 256, 1000))
        ),
        *(families(f"draft{shape[-1]}", *shape) for shape in drafts),
        *(_with_chunk(*shape) for shape in chunks),
        _nested(6, 5, 300, 700, 400),
        _nested(20, 3, 3000, 200, 100),
    ]


SHARED = [
    families("system", 1, 64, 8192, 256),
    families("document", 1, 32, 32768, 512),
    families("rollouts", 16, 8, 2048, 1024),
    families("agents", 4, 32, 16384, 2048),
    families("short", 1, 128, 512, 1024),
    _nested(16, 8, 4096, 1024, 256),
    families("draft4", 8, 8, 4096, 512, new=4),
    families("fp8", 1, 64, 8192, 256, kv_dtype="fp8"),
]
SHARED_SWEEP = _shared_sweep()
OFF_GRID = [
    Workload("ernie300b_tp4_2_drafts", [(64, 2, 4096)], 16, 2),
    Workload("ernie300b_tp4_4_drafts", [(64, 4, 4096)], 16, 2),
    Workload("qwen235b_2_drafts", [(32, 2, 8192)], 64, 4),
    Workload("qwen_next_3_drafts", [(32, 3, 8192)], 16, 2, 256),
    Workload("glm45_tp8_3_drafts", [(64, 3, 4096)], 12, 1),
    *(
        Workload(f"decode_{count}x{_short(keys)}_{heads}_on_1", [(count, 1, keys)], heads, 1)
        for count, keys, heads in ((4, 2048, 12), (1, 8192, 12), (16, 1024, 12), (2, 512, 8), (8, 4096, 16))
    ),
    Workload("turns_32x40_of_6k", [(32, 40, 6000)]),
    MAIN["mixed_512_chunk_64_decodes"],
]
WINDOWS = [  # gpt-oss's windowed layers
    Workload(name, sequences, 64, 8, 64, window=128, has_sinks=True)
    for name, sequences in (
        ("prefill_1x8k_window", [(1, 8192, 8192)]),
        ("decode_128x4k_window", [(128, 1, 4096)]),
        ("decode_128_ragged_window", ragged_decodes(128)),
    )
]
PLANNED = [  # only their plans are timed
    Workload(f"256x32k_{name}", [(256, 1, 32768)], prefixes=prefixes)
    for name, prefixes in (
        ("unshared", []),
        ("one_family", [(1, 32512)]),
        ("nested", [(1, 8192), (4, 24576), (32, 32512)]),
    )
]
