"""scratch_bytes() says beforehand what a step takes."""

import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest
from assertions import assert_same_bits
from cases import Case
from devices import BF16, available_devices
from paths import SUPPORT
from runner import Runner
from steps import Step

import fd_attention as fda
from fd_attention.operators.attention import scratch
from fd_attention.runtime import frameworks

LAYER = {"heads": 8, "kv_heads": 2, "head_dim": 128}


def call_bytes(tokens, heads, kv_heads, head_dim):
    """What a call may take besides its plans, in bfloat16: q and the result again, and int4's four scales."""
    return 2 * tokens * heads * head_dim * 2 + 4 * kv_heads * head_dim * 4


@pytest.fixture
def allocations(monkeypatch):
    """The dtype and bytes of each tensor that the package makes. The CPU kernels' heap counts as nothing."""
    made, empty, full = [], frameworks.empty, frameworks.full

    def noted(tensor):
        made.append((frameworks.dtype_name(tensor), math.prod(tensor.shape) * tensor.element_size()))
        return tensor

    monkeypatch.setattr(frameworks, "empty", lambda *args: noted(empty(*args)))
    monkeypatch.setattr(frameworks, "full", lambda *args: noted(full(*args)))
    monkeypatch.setattr(scratch, "_AttendBytes", lambda address: lambda *sizes: 0)
    return made


@pytest.mark.parametrize(
    "options", [{}, {"block_sparse": fda.BlockSparse(16, 2, 4)}], ids=["dense", "blocks"]
)
@pytest.mark.parametrize("lengths", [[(0, 1), (9, 99)], [(5000, 1), (3000, 99)]])
def test_a_step_s_two_plans_take_what_was_said_whatever_its_lengths(device, allocations, lengths, options):
    said = fda.scratch_bytes(device.tensor(np.zeros(1, BF16)), tokens=100, sequences=2, **LAYER, **options)

    Case(lengths, **options).check(device)

    write, attend = (size for dtype, size in allocations if dtype == "uint8")
    assert write + attend == said - call_bytes(100, **LAYER)


@pytest.mark.parametrize(
    ("dim", "v_dim", "options"),
    [(192, 128, {}), (128, 128, {"window": 30, "sink_tokens": 4}), (128, 128, {"window": [9, None] * 4})],
    ids=["narrow v", "sink tokens", "windows by head"],
)
@pytest.mark.parametrize("fused", [False, True])
def test_a_copy_of_q_and_scales_by_channel_are_within_what_was_said(
    device, allocations, fused, dim, v_dim, options
):
    sizes = (8, dim), (2, dim), (2, v_dim), (8, v_dim)
    q, k, v, out = (device.tensor(np.ones((100, *size), BF16)) for size in sizes)
    caches = [device.tensor(np.zeros((2, 2, 64, n // 2), np.uint8)) for n in (dim, v_dim)]
    batch = fda.Batch(*(device.tensor(np.int32(x)) for x in ([0, 100], [100], [[0, 1]])))
    said = fda.scratch_bytes(q, tokens=100, sequences=1, heads=8, kv_heads=2, head_dim=dim, v_dim=v_dim)

    options = {"cache_format": "int4", "out": q if dim == v_dim else out, **options}
    if fused:
        fda.write_and_attend(q, k, v, *caches, batch, **options)
    else:
        fda.write_cache(k, v, *caches, batch, cache_format="int4")
        fda.paged_attention(q, *caches, batch, **options)

    assert (("bfloat16", 100 * 8 * dim * 2) in allocations) == (fused or dim == v_dim)
    assert sum(size for _, size in allocations) <= said


def test_a_quantised_output_beside_a_copy_of_q_is_within_what_was_said(device, allocations):
    layer = {"out_scale": 0.5, "quant_max_bound": 127, "quant_min_bound": -127, "sliding_window": 30}
    runner = Runner(device, [(0, 1), (9, 99)], [layer], model={"sink_size": 4})
    said = fda.scratch_bytes(runner.t.qkv0, tokens=100, sequences=2, **LAYER)

    runner.backend.forward_mixed(None, None, None, runner.t.qkv0, None, None, runner.layers[0], runner.meta)

    assert allocations.count(("bfloat16", 100 * 8 * 128 * 2)) == 2
    assert sum(size for dtype, size in allocations if dtype != "int8") <= said


def peak_memory(call, threads=4, **step):
    """What a call took, and what scratch_bytes() said. The kernels are the same under any framework."""
    cpu = next(iter(available_devices().values()))()
    script = SUPPORT / "peak_memory.py"
    command = [sys.executable, script, cpu.framework.__name__, json.dumps({"call": call, **step})]
    environment = os.environ | {"FDA_NUM_THREADS": str(threads), "FDA_KERNELS": cpu.kernels}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.long
@pytest.mark.parametrize(
    "step",
    [
        {"sequences": 16384, "cached": 0, "new": 1, "kv_heads": 128},
        {"sequences": 4096, "cached": 0, "new": 1, "kv_heads": 128, "invariant": True},
        {"sequences": 4096, "cached": 0, "new": 1, "pattern": (16, 2, 4)},
    ],
    ids=["dense", "invariant", "blocks"],
)
def test_many_tiles_take_no_memory_each(step):
    taken, said = peak_memory("attend", heads=128, **step)
    assert taken <= min(said, 2 * 2**20)


@pytest.mark.long
@pytest.mark.parametrize(
    "step",
    [
        {"cached": 16384, "new": 96, "heads": 128},
        {"cached": 10000, "new": 96, "heads": 128, "invariant": True},
        {"cached": 2**22, "new": 1, "heads": 1, "invariant": True},
        {"cached": 4096, "new": 256, "heads": 128, "threads": 64},
    ],
    ids=["splits", "segments", "one_row", "threads"],
)
def test_partial_results_and_threads_take_no_more_than_was_said(step):
    taken, said = peak_memory("attend", sequences=1, **step)
    assert 2**20 < taken <= said


@pytest.mark.long
@pytest.mark.parametrize("sequences", [40, 4096])
def test_shared_prefixes_take_no_more_than_was_said(monkeypatch, sequences):
    monkeypatch.setenv("FDA_SHARE_PREFIXES", "always")
    taken, said = peak_memory("attend", sequences=sequences, cached=2**19 // sequences, new=1, heads=64)
    assert 2**20 < taken <= said


@pytest.mark.long
def test_mla_s_parts_take_a_fixed_amount(monkeypatch):
    monkeypatch.setenv("FDA_SHARE_PREFIXES", "always")  # it would not pay with every instruction set
    taken, _ = peak_memory("mla", threads=2, sequences=2000, cached=512, new=1, heads=8)
    assert 8 * 2**20 < taken <= (2 * 4 + 18) * 2**20


@pytest.mark.long
def test_mla_takes_a_fixed_amount_for_each_thread():
    taken, _ = peak_memory("mla", threads=2, sequences=64, cached=2048, new=1, heads=128)
    assert taken <= 2 * 4 * 2**20


@pytest.mark.long
def test_the_indexer_takes_no_memory_for_each_token():
    taken, _ = peak_memory("select", sequences=16384, cached=0, new=16, heads=1)
    assert taken <= 16384 * 16 * 16 + 2**20  # the plan fills 16 bytes for each token


@pytest.mark.parametrize(
    "options",
    [{}, {"invariant": True}, {"block_sparse": fda.BlockSparse(16, 2, 4)}],
    ids=["dense", "invariant", "blocks"],
)
def test_a_step_with_more_tiles_than_are_listed(cpu, options):
    """The first two sequences are costly enough to be listed. The others are decodes, prompts and empty."""
    light = [(1100, 1), (0, 0), (0, 0), (3, 200), *((i % 40, i % 3) for i in range(420)), (0, 40), (0, 0)]
    lengths = [(2500, 192), (9000, 1), *light]
    Case(Step(lengths, 16, tokens=860), (32, 32), dim=8, **options).check(cpu)


def test_a_tile_has_the_same_bits_listed_or_not(cpu):
    case = Case(Step([(1100, 1), (0, 40), (3000, 500), *[(5, 1)] * 300], 16), (32, 32), dim=8, invariant=True)
    t = case.upload(cpu)
    crowded, _ = case.launch(t)
    alone, _ = case.attend(t, fda.Batch(t.cu_seqlens_q[:3], t.kv_lens[:2], t.block_tables[:2]))
    assert_same_bits(cpu.numpy(crowded)[:41], cpu.numpy(alone)[:41])


def test_the_largest_usual_step_s_plans_and_kernels_stay_under_256_mib(device, monkeypatch, request):
    if device.kernels == "amx":
        request.applymarker(
            pytest.mark.xfail(reason="its taller tiles take 332 MiB on 64 threads", strict=True)
        )
    monkeypatch.setenv("FDA_NUM_THREADS", "64")
    like = device.tensor(np.zeros(1, BF16))
    size = fda.scratch_bytes(like, tokens=2**19, sequences=16384, heads=128, kv_heads=16, head_dim=256)
    assert size - call_bytes(2**19, 128, 16, 256) < 256 * 2**20


@pytest.mark.parametrize("wrong", [{"tokens": -1}, {"sequences": 10**6}, {"head_dim": 100}, {"kv_heads": 9}])
def test_a_wrong_size_is_refused_by_name(device, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        fda.scratch_bytes(device.tensor(np.zeros(1, BF16)), **{"tokens": 1, "sequences": 1, **LAYER, **wrong})
