"""The traces' steps, their sample and their sums, on the CPU."""

import functools
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("torch")

from benchmarks import traces
from benchmarks.results import OURS, UNSHARED, Result, Row
from benchmarks.runner import OUR_ERROR_LIMIT
from benchmarks.serving_loop import BUDGET, PAGE_SIZE, TRAFFIC, serve
from benchmarks.step import CALLS


@functools.cache
def short(name):
    return list(serve(TRAFFIC[name]._replace(slots=16, steps=150)))


@pytest.mark.parametrize("name", TRAFFIC)
def test_a_trace_keeps_its_budget_mixes_steps_and_shares_pages(name):
    steps = short(name)
    for step in steps:
        assert step.new.sum() <= BUDGET and (step.new[step.prefills :] == 1 + TRAFFIC[name].drafts).all()
        assert len(step.page_ids) == (-(-step.total // PAGE_SIZE)).sum() and step.page_ids.min() >= 0
    assert 0 < sum(step.is_mixed for step in steps) < len(steps)
    assert len(set(steps[-1].page_ids)) < len(steps[-1].page_ids)


def test_a_seed_decides_the_trace():
    def last(seed):
        return list(serve(TRAFFIC["samples"]._replace(slots=8, steps=10), seed))[-1].workload("last")

    assert last(1) == last(1) != last(2)


@pytest.mark.parametrize("name", ["chat", "documents"])
def test_the_weighted_sample_estimates_the_sum_of_a_cost_that_ignores_sharing(name):
    steps = short(name)
    costs = np.array([traces.floor_us(step) + len(step.page_ids) * 0.05 for step in steps])
    weights = traces.sample(steps, 24)
    estimate = sum(costs[number] * weight for number, weight in weights.items())
    assert len(weights) <= 24 and estimate == pytest.approx(costs.sum(), rel=0.05)


def test_ours_matches_the_reference_on_a_step_whose_prompts_lend_pages():
    workload = replace(short("samples")[0].workload("first"), q_heads=2, kv_heads=1, head_dim=64)
    contenders = traces.contenders([], 4, workload, "cpu").values()
    assert [c.step.error(c.prepare(c.step)(CALLS - 1)) < OUR_ERROR_LIMIT for c in contenders] == [True, True]


def test_the_sums_take_each_step_s_best_peer_and_skip_a_contender_that_failed():
    def row(first, second, failed=None):
        peers = {"first": Result("paged", first), "second": Result("paged", second)}
        own = {OURS: Result(OURS, 100), "ours_unshared": Result(UNSHARED, 150, failed=failed)}
        return Row("trace_chat", "step", "bf16", 1, own | peers)

    assert traces.figures([(row(200, 900), 10), (row(900, 400, "wrong"), 30)]) == {
        "ours (ms)": 4,
        "FlashInfer's best (ms)": 14,
        "FlashInfer's best over ours": 3.5,
    }
