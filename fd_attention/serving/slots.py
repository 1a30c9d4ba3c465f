"""Reads and checks the arguments of a Step. A step of decodes costs a few list comprehensions."""

from types import NoneType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fd_attention.core.checks import whole_number
from fd_attention.serving.drafts import DraftTree, listed
from fd_attention.serving.pools import Allocator
from fd_attention.serving.sequences import PagedSequence
from fd_attention.serving.trees import Counts

_IDLE = PagedSequence([0])  # stands in an empty slot
_IDLE._num_cached = 1


class Slots(NamedTuple):
    """The arrays have an entry for each slot, which is 0 where that computes nothing."""

    numbers: list[int]  # of the slots that do
    sequences: list[Any]  # of those
    pool: Allocator | None
    cached: Counts
    counts: Counts  # of pending tokens
    is_ready: NDArray[np.bool_]
    is_prompt: NDArray[np.bool_]
    drafts: dict[int, DraftTree]
    num_drafts: Counts


def read_slots(sequences: Any, counts: Any, drafts: Any) -> Slots:
    given = listed("Step", "sequences", sequences)
    if not all(issubclass(kind, PagedSequence | NoneType) for kind in set(map(type, given))):
        slot = next(i for i, item in enumerate(given) if not isinstance(item, PagedSequence | None))
        raise TypeError(
            f"Step: sequences[{slot}] must be a PagedSequence or None, not {type(given[slot]).__name__}"
        )
    filled = [_IDLE if sequence is None else sequence for sequence in given]
    for slot in [slot for slot, sequence in enumerate(filled) if sequence._is_stray]:
        filled[slot]._check_original(f"Step: sequences[{slot}]")
    cached = np.array([sequence._num_cached for sequence in filled], np.int32)
    pending = np.array([len(sequence._tokens) for sequence in filled], np.int32) - cached
    new = pending if counts is None else _read_counts(_by_slot("counts", counts, given), pending)
    is_live = new > 0
    is_ready = is_live & (new == pending)
    trees = {} if drafts is None else _read_drafts(_by_slot("drafts", drafts, given), is_ready)

    num_drafts = np.zeros_like(new)
    num_drafts[list(trees)] = list(map(len, trees.values()))
    ends = (cached + new + num_drafts) * is_live
    for slot in np.flatnonzero(ends > [sequence._room for sequence in filled]).tolist():
        remedy = (
            "swap_in()"
            if filled[slot].is_swapped
            else "reserve(drafts=...)"
            if slot in trees
            else "reserve()"
        )
        raise ValueError(f"Step: sequences[{slot}] lacks pages for its tokens; call PagePool.{remedy}")
    numbers = np.flatnonzero(is_live).tolist()
    live = [filled[slot] for slot in numbers]
    _check_apart(numbers, live)
    is_prompt = is_live & (cached < [sequence._prefill_end for sequence in filled])
    pool = live[0]._pool if live else None
    return Slots(numbers, live, pool, cached * is_live, new, is_ready, is_prompt, trees, num_drafts)


def _by_slot(name: str, values: Any, sequences: list[Any]) -> list[Any]:
    if len(items := listed("Step", name, values)) != len(sequences):
        raise ValueError(f"Step: there are {len(sequences)} sequences, but {len(items)} {name}")
    return items


def _read_counts(counts: list[Any], pending: Counts) -> Counts:
    pairs = enumerate(zip(counts, pending.tolist(), strict=True))
    hint = ", its pending tokens"
    return np.array(
        [whole_number("Step", f"counts[{i}]", n, 0, most, hint) for i, (n, most) in pairs], np.int32
    )


def _read_drafts(drafts: list[Any], is_ready: NDArray[np.bool_]) -> dict[int, DraftTree]:
    trees = {}
    for slot, given in enumerate(drafts):
        if given is None:
            continue
        tree = given if isinstance(given, DraftTree) else DraftTree(listed("Step", f"drafts[{slot}]", given))
        if tree and not is_ready[slot]:
            raise ValueError(
                f"Step: drafts[{slot}] follow a sequence's last token, which is not in this step"
            )
        if tree:
            trees[slot] = tree
    return trees


def _check_apart(numbers: list[int], sequences: list[PagedSequence]) -> None:
    """By identity, since a subclass may define equality."""
    if len(set(map(id, sequences))) == len(sequences) and len({id(s._pool) for s in sequences}) < 2:
        return
    seen: dict[int, int] = {}
    for slot, sequence in zip(numbers, sequences, strict=True):
        if seen.setdefault(id(sequence), slot) != slot:
            raise ValueError(f"Step: slots {seen[id(sequence)]} and {slot} hold the same sequence")
        if sequence._pool is not sequences[0]._pool:
            raise ValueError(f"Step: slots {numbers[0]} and {slot} hold pages of different pools")
