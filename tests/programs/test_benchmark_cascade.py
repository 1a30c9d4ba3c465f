"""The levels that the benchmarks give FlashInfer's cascade, with its two calls done by torch on the CPU."""

import itertools
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")

import torch

from benchmarks import attention, peers
from benchmarks.cascade import CASCADES, MIXED_CASCADES
from benchmarks.runner import PEER_ERROR_LIMITS
from benchmarks.step import CALLS, Step
from benchmarks.workloads import Workload

FAMILIES = Workload("families", [(5, 1, 300)], 4, 2, 32, prefixes=[(3, 200)])  # one has no relative
NESTED = replace(FAMILIES, sequences=[(5, 3, 300)], prefixes=[(1, 64), (3, 200)])
ONE_LEVEL = ["fi_cascade", "fi_cascade_hopper"]


class PagedPrefill:
    def __init__(self, workspace, layout, backend):
        pass

    def plan(self, cu_q, cu_pages, pages, last, q_heads, kv_heads, dim, page_size, causal, **dtypes):
        self.rows, self.pages = list(itertools.pairwise(cu_q.tolist())), pages.split(cu_pages.diff().tolist())
        self.lens, self.group, self.causal = (
            (cu_pages.diff() - 1) * page_size + last,
            q_heads // kv_heads,
            causal,
        )

    def run(self, q, cache, out, k_scale=None, return_lse=False):
        assert len(q) == len(out) == self.rows[-1][1]
        lse = torch.empty(q.shape[:2])
        for (start, stop), pages, keys in zip(self.rows, self.pages, self.lens.tolist(), strict=True):
            k, v = (x[pages].float().transpose(0, 1).flatten(1, 2)[:, :keys] for x in cache)
            k, v = (x.repeat_interleave(self.group, 0) for x in (k, v))
            scores = (
                torch.einsum("thd,hnd->htn", q[start:stop].float(), k) * (k_scale or 1) / q.shape[2] ** 0.5
            )
            if self.causal:
                scores += torch.full(scores.shape[1:], -torch.inf).triu(keys - (stop - start) + 1)
            out[start:stop], lse[start:stop] = (
                (scores.softmax(-1) @ v).transpose(0, 1),
                scores.logsumexp(-1).T,
            )
        return (out, lse) if return_lse else out


def merge_state_in_place(out, lse, other, other_lse):
    out.copy_(out.float().lerp(other.float(), (other_lse - lse).sigmoid()[..., None]))
    lse.copy_(lse.logaddexp(other_lse))


@pytest.mark.parametrize(
    ("workload", "names"),
    [
        (replace(FAMILIES, prefixes=()), []),
        (FAMILIES, ONE_LEVEL),
        (replace(FAMILIES, kv_dtype="fp8", prefixes=[(1, 200)]), ["fi_cascade"]),
        (NESTED, list(CASCADES)),
        (replace(NESTED, sequences=[(1, 40, 290), *NESTED.sequences]), [*CASCADES, *MIXED_CASCADES]),
        (replace(NESTED, sequences=[(1, 70, 70), *NESTED.sequences]), [*ONE_LEVEL, *MIXED_CASCADES]),
    ],
)
def test_each_cascade_that_suits_a_step_matches_its_reference(workload, names, monkeypatch):
    flashinfer = SimpleNamespace(
        BatchPrefillWithPagedKVCacheWrapper=PagedPrefill, merge_state_in_place=merge_state_in_place
    )
    monkeypatch.setitem(sys.modules, "flashinfer", flashinfer)
    for module in (peers, sys.modules["benchmarks.cascade"]):
        monkeypatch.setattr(module, "workspace", lambda device, owner: None)
    contenders = attention.peer_contenders(CASCADES | MIXED_CASCADES, Step(workload, "cpu"))
    errors = {
        name: c.step.error(run(CALLS - 1)) for name, c in contenders.items() if (run := c.prepare(c.step))
    }
    assert list(errors) == names and all(error < PEER_ERROR_LIMITS["bf16"] for error in errors.values()), (
        errors
    )
