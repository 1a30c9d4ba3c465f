"""scratch_bytes() says beforehand what a step takes."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from assertions import assert_same_bits
from cases import Case
from devices import BF16, available_devices
from paths import SUPPORT
from steps import Step

import fd_attention as fda
from fd_attention.runtime import frameworks

LAYER = {"heads": 8, "kv_heads": 2, "head_dim": 128}


@pytest.mark.parametrize(
    "options", [{}, {"block_sparse": fda.BlockSparse(16, 2, 4)}], ids=["dense", "blocks"]
)
@pytest.mark.parametrize("lengths", [[(0, 1), (9, 99)], [(5000, 1), (3000, 99)]])
def test_a_step_takes_what_was_said_whatever_its_lengths(device, monkeypatch, lengths, options):
    said = fda.scratch_bytes(device.tensor(np.zeros(1, BF16)), tokens=100, sequences=2, **LAYER, **options)
    sizes, empty = [], frameworks.empty
    monkeypatch.setattr(frameworks, "empty", lambda *args: sizes.append(args[1:]) or empty(*args))

    Case(lengths, **options).check(device)

    buffer = max(shape[0] for shape, dtype in sizes if dtype == "uint8")
    assert buffer == said if device.is_gpu else buffer < said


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


def test_the_largest_usual_step_stays_under_256_mib(device, monkeypatch):
    monkeypatch.setenv("FDA_NUM_THREADS", "64")
    like = device.tensor(np.zeros(1, BF16))
    size = fda.scratch_bytes(like, tokens=2**19, sequences=16384, heads=128, kv_heads=16, head_dim=256)
    assert size < 256 * 2**20


@pytest.mark.parametrize("wrong", [{"tokens": -1}, {"sequences": 10**6}, {"head_dim": 100}, {"kv_heads": 9}])
def test_a_wrong_size_is_refused_by_name(device, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        fda.scratch_bytes(device.tensor(np.zeros(1, BF16)), **{"tokens": 1, "sequences": 1, **LAYER, **wrong})
