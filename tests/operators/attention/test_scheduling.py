"""Steps that reach each way of cutting work up.

On a GPU, sequences of up to 16 rows (tokens times group size) take the decode path and the rest 128-row
tiles. Work is cut into a share for each SM, and a row's pieces merge, in two levels when there are over 16.
"""

import numpy as np
import pytest
from assertions import assert_same_bits
from cases import Case
from masks import random_sinks
from steps import Step
from variants import GPU_KERNELS

_rng = np.random.default_rng(0)


def _decodes(count, longest):
    return [(int(cached), 1) for cached in _rng.integers(1, longest, count)]


STEPS = {
    "one_long_decode": ([(40_000, 1)], (8, 1)),
    "one_long_draft": ([(20_000, 4)], (4, 1)),
    "short_and_long_decode": ([(0, 1), (4095, 1)], (8, 2)),
    "few_tokens_over_16k": ([(16_384, 64)], (3, 1)),
    "300_decodes": (_decodes(300, 100), (4, 2)),
    "1200_mostly_empty": (
        [x if i % 7 in (2, 3) else (0, 0) for i, x in enumerate(_decodes(1200, 60))],
        (4, 1),
    ),
    "1100_with_prompts": ([(i % 40, (1, 0, 0, 9, 0)[i % 5]) for i in range(1100)], (2, 1)),
    "chunk_among_decodes": ([*_decodes(20, 1000), (4096, 512), *_decodes(20, 1000)], (2, 1)),
    "40_prompts": ([(0, int(new)) for new in _rng.integers(1, 120, 40)], (6, 2)),
    "long_prompt": ([(0, 1500)], (2, 1)),
    "more_tiles_than_sms": ([(0, 200), (30, 170)], (64, 8)),
}


@pytest.mark.parametrize("name", STEPS)
def test_large_steps(device, name):
    lengths, heads = STEPS[name]
    Case(lengths, heads, dim=64 if heads[0] > 8 else 128).check(device)


@pytest.mark.parametrize(("dtype", "dim", "v_dim"), GPU_KERNELS, ids=str)
def test_every_kernel_merges_both_kinds_of_rows(device, dtype, dim, v_dim):
    step = Step([(6000, 1), (3000, 40), (0, 70), (2000, 3), (9, 1)], page_size=32, tokens=120)
    Case(step, (4, 1), dim, v_dim, dtype, sinks=random_sinks(4, mean=7)).check(device)


@pytest.mark.parametrize("rows", [8, 9, 16, 17, 64, 65, 128, 129])
@pytest.mark.parametrize("rows_are", ["tokens", "heads"])
def test_row_counts_at_the_edges_of_tiles(device, rows, rows_are):
    new, group = (rows, 1) if rows_are == "tokens" else (1, rows)
    Case([(0, new), (127, new), (1300, new)], (2 * group, 2)).check(device)


@pytest.mark.parametrize("new", [1, 4, 20])
def test_lengths_at_the_edges_of_tiles(device, new):
    ends = [edge + offset for edge in (32, 64, 128, 192, 256, 512) for offset in (-1, 0, 1)]
    Case([(end - new, new) for end in ends], (4, 1)).check(device)


@pytest.mark.parametrize("window", [100, 1024, 5001])
@pytest.mark.parametrize("lengths", [[(9000, 1)], [(9000, 4), (700, 1)], [(7000, 150), (6000, 1)]], ids=str)
def test_windows_over_split_keys(device, lengths, window):
    step = Step(lengths, page_size=16)
    step.expire(window)
    Case(step, (4, 1), dim=64, window=window, sinks=random_sinks(4)).check(device)


def test_non_causal_rows_over_split_keys(device):
    Case([(5000, 2), (4000, 70)], (4, 1), causal=False).check(device)


def test_drafts_with_a_window_and_wide_heads(device):
    Case([(end - 8, 8) for end in range(1020, 1161, 20)], (2, 1), dim=256, window=1024).check(device)


def test_repeated_runs_give_the_same_bits(device):
    case = Case([(9000, 1), (2500, 60), (0, 130), *[(100 + 37 * i, 1) for i in range(20)]], (4, 1))
    first, tensors = case.check(device), case.upload(device)
    device.poison = None  # scratch keeps what the run before left in it
    for out, lse in [case.launch(tensors) for _ in range(30 if device.is_gpu else 2)]:
        assert_same_bits(device.numpy(out), first.out, "out")
        assert_same_bits(device.numpy(lse), first.lse, "lse")


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_thread_counts(cpu, monkeypatch, threads):
    monkeypatch.setenv("FDA_NUM_THREADS", str(threads))
    Case([(9000, 1), (1500, 40), (0, 70), (3, 1)], (4, 1), dim=64, sinks=random_sinks(4, mean=7)).check(cpu)
    Case([(9000, 2)], (4, 1), dim=64, window=5000).check(cpu)


@pytest.mark.parametrize("sms", [1, 7, 78])  # an H20 has 78
@pytest.mark.parametrize(
    "name", ["one_long_decode", "few_tokens_over_16k", "chunk_among_decodes", "40_prompts"]
)
def test_any_number_of_sms_gives_the_right_result(gpu, monkeypatch, name, sms):
    monkeypatch.setenv("FDA_MAX_SMS", str(sms))
    Case(*STEPS[name]).check(gpu)


def test_the_number_of_cpu_threads_changes_no_bit(cpu, monkeypatch):
    case, results = Case([(6000, 1), (3000, 40), (0, 70)], (4, 1)), []
    for threads in ("1", "2", "7"):
        monkeypatch.setenv("FDA_NUM_THREADS", threads)
        results.append(cpu.numpy(case.launch(case.upload(cpu))[0]))
    for result in results[1:]:
        assert_same_bits(result, results[0])
