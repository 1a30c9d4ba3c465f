"""Heads of up to 64 under a window of up to 128, for which a GPU has a kernel of its own."""

import pytest
from cases import Case
from devices import BF16, FP16
from harness import batch_of
from masks import random_sinks
from steps import MIXED, Step


def check(gpu, case):
    case.check_without_lse(gpu, case.check(gpu).want)


@pytest.mark.parametrize("window", [1, 15, 16, 17, 49, 127, 128, 129])
def test_any_window(gpu, window):
    step = Step([*MIXED, (500, 150), (143, 2)], 16, tokens=280)
    step.expire(window)
    check(gpu, Case(step, (16, 2), 64, window=window, sinks=random_sinks(16)))


@pytest.mark.parametrize("group", [2, 3, 4, 5, 7, 8, 16, 17, 70])
def test_any_ratio_of_heads(gpu, group):
    check(gpu, Case([*MIXED, (333, 100)], (2 * group, 2), 64, window=128))


@pytest.mark.parametrize(("dtype", "dim", "v_dim"), [(FP16, 64, 64), (BF16, 40, 56), (FP16, 8, 8)], ids=str)
@pytest.mark.parametrize("page_size", [48, 544])
def test_any_heads_and_pages_with_a_chunk(gpu, dtype, dim, v_dim, page_size):
    check(gpu, Case(Step([*MIXED, (500, 150)], page_size), (8, 2), dim, v_dim, dtype, window=100, chunk=130))


@pytest.mark.parametrize("group", [8, 9, 15])
def test_units_of_256_rows_and_many_for_each_worker(gpu, monkeypatch, group):
    monkeypatch.setenv("FDA_MAX_SMS", "1")
    lengths = [(143, 300), *((17 * i, 1) for i in range(40)), (0, 65)]
    check(gpu, Case(lengths, (2 * group, 2), 64, window=128, sinks=random_sinks(2 * group)))


@pytest.mark.parametrize("page", [None, 2**31 - 1, -(2**31)])  # the kernel prefetches before it knows
def test_a_refused_sequence_leaves_the_others_right(gpu, page):
    step = Step(MIXED)
    end = 4 if page and page < 0 else 3  # a write takes a negative id before its new tokens as expired
    step.block_tables[1:3, 2:end] = page or step.num_pages
    step.refused = {1, 2}
    case = Case(step, (8, 2), 64, window=128)
    t = case.upload(gpu)
    batch = batch_of(t)
    case.verify(gpu, t, case.launch(t, batch))
    with pytest.raises(ValueError, match="page id"):
        batch.check()
