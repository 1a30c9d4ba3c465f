"""FlashInfer's cascade: a pass over each level of shared pages, one over the own keys, and merges.

Its MultiLevelCascadeAttentionWrapper cannot choose a level's kernel, and on Hopper takes one that suits
decodes badly. So the levels here are its paged prefill wrappers, joined by its merge. They are told the
families, and get each one's rows of q side by side, for free.
"""

import functools
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.peers import BF16, PAGED, SCALES, Attend, Peer, in_two_launches, workspace
from benchmarks.step import Step

_MOST_DRAFT_ROWS = 16


class Group(NamedTuple):
    """Sequences that read the same pages at these places of their tables."""

    members: Sequence[int]
    start: int
    stop: int


def _common(step: Step, members: Sequence[int]) -> int:
    """How many pages they all begin with, before any one's new tokens."""
    most = min(step.kv_lens[i] - step.q_lens[i] for i in members) // step.page_size
    pages = torch.stack([step.pages[i][:most] for i in members])
    return int((pages == pages[0]).all(0).cumprod(0).sum())


def find_families(step: Step) -> tuple[int, list[Group]]:
    """The number of pages that the whole step shares, and the families that go on together from there."""
    everyone = range(len(step.q_lens))
    trunk = _common(step, everyone) if len(everyone) > 1 else 0
    by_page: dict[int, list[int]] = {}
    for i in everyone:
        if (step.kv_lens[i] - step.q_lens[i]) // step.page_size > trunk:
            by_page.setdefault(int(step.pages[i][trunk]), []).append(i)
    return trunk, [Group(group, trunk, _common(step, group)) for group in by_page.values() if len(group) > 1]


def shared_levels(step: Step, nested: bool) -> list[list[Group]]:
    """Both the trunk and the families, or the one of them that saves more. Empty if there are not so many."""
    trunk, families = find_families(step)
    whole = [Group(range(len(step.q_lens)), 0, trunk)] if trunk else []
    if nested:
        return [whole, families] if whole and families else []
    choices = (whole, [family._replace(start=0) for family in families])
    best = max(choices, key=lambda level: sum((len(group.members) - 1) * group.stop for group in level))
    return [best] if best else []


def decode_rows(step: Step) -> int:
    """The new tokens of the step's decodes, drafts included, or 0 if it has none."""
    return statistics.mode([rows for rows in step.q_lens if rows <= _MOST_DRAFT_ROWS] or [0])


def side_by_side(step: Step, prefills_apart: bool = False) -> Step:
    """The step with its families first, each together. With `prefills_apart`, its leading prefills stay."""
    longest, count = decode_rows(step), len(step.q_lens)
    first = sum(rows > longest for rows in step.q_lens) if prefills_apart else 0
    if first == count:
        return step
    order = [first + i for family in find_families(step.part(first, count))[1] for i in family.members]
    return step.reordered(list(dict.fromkeys([*range(first), *order, *range(count)])))


def _level(step: Step, groups: Sequence[Group], backend: str, is_own: bool) -> Callable[[Tensor, int], Any]:
    """The output and log-sum-exp of the groups' rows, which are the first of q."""
    import flashinfer

    rows = [sum(step.q_lens[i] for i in group.members) for group in groups]
    pages = [step.pages[group.members[0]][group.start : group.stop] for group in groups]
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        workspace(step.device, "wrappers"), "HND", backend=backend
    )
    wrapper.plan(
        step.ints(itertools.accumulate(rows, initial=0)),
        step.ints(itertools.accumulate(map(len, pages), initial=0)),
        torch.cat(pages).to(step.device),
        step.last_page_lens if is_own else step.ints([step.page_size] * len(groups)),
        step.q_heads, step.kv_heads, step.head_dim, step.page_size,
        causal=is_own and max(rows) > 1, q_data_type=BF16, kv_data_type=step.kv_dtype,
    )  # fmt: skip
    out, scale = step.new_output()[: sum(rows)], SCALES[step.workload.kv_dtype]
    return lambda q, call: wrapper.run(
        q[: len(out)], step.cache(call), k_scale=scale, out=out, return_lse=True
    )


def cascade(step: Step, backend: str = "fa2", nested: bool = False) -> Attend | None:
    """For a step from side_by_side(). `backend` is the shared levels'; the own keys always take fa2."""
    import flashinfer

    formats = SCALES if backend == "fa2" else ["bf16"]
    levels = shared_levels(step, nested)
    if not levels or step.workload.kv_dtype not in formats or step.v_dim != step.head_dim:
        return None
    starts = {i: group.stop for level in levels for group in level for i in group.members}
    tails = [Group([i], starts.get(i, 0), len(pages)) for i, pages in enumerate(step.pages)]
    own, shared = _level(step, tails, "fa2", True), [_level(step, level, backend, False) for level in levels]
    scale = SCALES[step.workload.kv_dtype]

    def attend(q: Tensor, call: int) -> Tensor:
        out, lse = own(q, call)
        for level in shared:
            part, part_lse = level(q, call)
            flashinfer.merge_state_in_place(out[: len(part)], lse[: len(part)], part, part_lse)
        return out.mul_(scale) if scale else out

    return attend


def beside_prefills(peer: Peer, step: Step) -> Attend | None:
    """The Hopper kernel for the prefills, and `peer` for the decodes with their drafts."""
    return in_two_launches(PAGED["fi_hopper"], peer, step, decode_rows(step))


CASCADES: dict[str, Peer] = {
    "fi_cascade": cascade,
    "fi_cascade_hopper": functools.partial(cascade, backend="fa3"),
    "fi_cascade_nested": functools.partial(cascade, nested=True),
}
MIXED_CASCADES: dict[str, Peer] = {  # for a step from side_by_side(prefills_apart=True)
    f"fi_hopper+{name}": functools.partial(beside_prefills, peer) for name, peer in CASCADES.items()
}
