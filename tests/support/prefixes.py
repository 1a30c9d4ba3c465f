"""Steps whose sequences begin with the same pages, and the evidence that those were read once."""

import contextlib
import os
from unittest import mock

import numpy as np
from assertions import bits
from devices import FP32
from steps import Step


def random_prefixes(rng, others, members, stretches=(40, 128, 130, 200, 256, 300), levels=4):
    """Lengths and Step's `shared`: `members` under a random tree of prefixes, shuffled among the `others`.

    Those share too, at random and as far as they reach.
    """
    ends = 128 + np.cumsum([0, *rng.choice(stretches, levels - 1)]) + rng.choice([0, 0, 50, 130])
    ends = ends[: rng.integers(1, levels + 1)]
    own = rng.choice([0, 1, 20, 150], members)
    lengths = [*zip(ends[-1] + own, rng.choice([1, 1, 1, 1, 2, 4, 8, 0], members), strict=True), *others]
    places = rng.permutation(len(lengths))
    groups, shared = [[seq for seq in range(len(lengths)) if seq < members or rng.random() < 0.5]], []
    for level, end in enumerate(ends):
        if level or members > 4:
            sides = rng.random(len(lengths)) < 0.7
            groups = [[seq for seq in group if sides[seq] == side] for group in groups for side in (0, 1)]
        shared += [(places[group], end) for group in groups]
    return [tuple(map(int, lengths[seq])) for seq in np.argsort(places)], shared


def one_prefix(keys, members, page_size=64, **options):
    """Each member is (its own cached keys, new)."""
    lengths = [(keys + own, new) for own, new in members]
    return Step(lengths, page_size, shared=[(range(len(lengths)), keys)], **options)


def decodes(count, most_own=90):
    return [(i * 37 % most_own, 1) for i in range(count)]


def nested(keys, branches, order=None, page_size=64, **options):
    """A decode at each leaf of a tree. A level's prefixes end at keys[level], and have so many branches."""
    count = int(np.prod(branches))
    places = np.arange(count) if order is None else np.random.default_rng(order).permutation(count)
    shared = [
        (members, end)
        for level, end in enumerate(keys)
        for members in np.split(places, int(np.prod(branches[:level])))
    ]
    return Step([(keys[-1] + own, new) for own, new in decodes(count)], page_size, shared=shared, **options)


def with_own_pages(step):
    """A Step of the same lengths that shares nothing, and for each of its pages the one of `step` to copy."""
    apart = Step(step.lengths, step.page_size, tokens=step.tokens, seed=step.seed)
    sources, held = np.zeros(apart.num_pages, int), apart.pages >= 0
    sources[apart.pages[held]] = step.pages[held]
    return apart, sources


@contextlib.contextmanager
def never_sharing():
    with mock.patch.dict(os.environ, FDA_SHARE_PREFIXES="never"):
        yield


def does_share(device, make_case, all_sms=False):
    """Whether the result has other bits than with `never`, as sums that are cut elsewhere do.

    A GPU's rounded weights show that in 16 bits, unless splits cut the keys at the same places. On the CPU it
    takes make_case(dtype=FP32).
    """
    case = make_case() if device.is_gpu else make_case(dtype=FP32)
    with mock.patch.dict(os.environ, {} if all_sms else {"FDA_MAX_SMS": "1"}):
        out, _ = case.run(device)
        with never_sharing():
            return (bits(out) != bits(case.run(device)[0])).any()


# For attention with 4 or 8 query heads to a KV head, and MLA with 8 or 16 heads.
STEPS = {
    "two_members": lambda: one_prefix(700, [(3, 1), (70, 2)]),
    "no_own_history": lambda: one_prefix(256, [(0, 1)] * 5),
    "75_members": lambda: one_prefix(256, decodes(75, 20), 16),
    "drafts": lambda: one_prefix(384, [(9, 4), (0, 2), (120, 8), (61, 5), (5, 1), (30, 16), (1, 3)]),
    "shuffled_prefixes": lambda: nested([0, 300], [4, 3], order=1, tokens=15),
    "three_levels": lambda: nested([256, 384, 640], [2, 2, 2], order=2),
    "five_levels": lambda: nested([128, 256, 384, 512, 640], [2, 1, 2, 2, 2], order=3),
    "unlike_reaches": lambda: Step(
        [(130, 1), (900, 1), (300, 1), (890, 1), (520, 1), (100, 1), (700, 2)], shared=[([1, *range(7)], 900)]
    ),
    "a_chunk_and_a_prompt_among_them": lambda: Step(
        [(300, 70), (310, 1), (0, 40), (256, 1), (200, 1), (400, 3), (290, 1)],
        shared=[([0, 1, 3, 5, 6], 256)],
    ),
    "one_middle_page_differs": lambda: Step(
        [(800 + i, 1) for i in range(6)],
        shared=[(range(6), 320), ([0, 2, 4], 384), (range(6), range(384, 768))],
    ),
    "only_the_first_page_differs": lambda: Step(
        [(400 + i, 1) for i in range(6)], shared=[([0, 1, 2, 5], 64), (range(6), range(64, 384))]
    ),
    "an_empty_first_member": lambda: one_prefix(384, [(5, 0), *decodes(4), (0, 0), (7, 2)]),
    "pages_of_16": lambda: nested([208, 400], [2, 3], page_size=16),
    "pages_of_48": lambda: nested([240, 432], [2, 3], page_size=48),
    "pages_of_544": lambda: nested([544, 1088], [2, 2], page_size=544),
}


def replayed_steps():
    """Of one shape: with a prefix, with others, with none, and with some again."""
    shapes = {"tokens": 12, "width": 14, "num_pages": 90}
    return [
        one_prefix(256, decodes(8), **shapes),
        nested([128, 384, 640], [2, 2, 2], order=1, seed=1, **shapes),
        Step([(300 + 40 * i, 1) for i in range(8)], seed=2, **shapes),
        Step([(0, 0)] * 8, seed=3, **shapes),
        Step(
            [(600, 1), (0, 0), (530, 3), (0, 2)] * 2, seed=4, shared=[([0, 6], 512), ([2, 4], 256)], **shapes
        ),
    ]
