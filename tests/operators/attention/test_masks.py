"""Soft cap, ALiBi, draft trees and key ranges: each alone, then together and with each cache format."""

import numpy as np
import pytest
from assertions import assert_same_bits
from cases import Case
from devices import BF16, FP16, FP32
from masks import alibi_slopes, offsets_of, random_offsets, random_sinks, random_trees, tree_of
from quantisation import QUANTISED
from steps import DECODES, MIXED, Step

STEPS = {"decodes": DECODES, "drafts": [(130, 3), (7, 2)], "prefill": [(70, 75), (0, 150)], "mixed": MIXED}
each_kind = pytest.mark.parametrize("lengths", STEPS.values(), ids=STEPS)
SPLIT = [(6000, 1), (4000, 20), (2500, 3)]
each_form = pytest.mark.parametrize("form", ["key_ranges", "offsets"])  # ours, and FastDeploy's


def keys_seen(device, lengths, **options):
    """Runs one sequence of up to 128 keys with equal scores and one-hot values, which name what a row saw."""
    case = Case(lengths, **options)
    [(cached, new)] = case.step.lengths
    case.fill("q", 0)
    pages, offsets = case.step.slots(0, np.arange(cached))
    case.value_cache[pages, :, offsets], case.v[:] = np.split(np.eye(128)[: cached + new, None], [cached])
    out = device.numpy(case.launch(case.upload(device))[0]).astype(FP32)
    assert np.isfinite(out).all()
    np.testing.assert_array_equal(out, out[:, :1].repeat(out.shape[1], 1), "heads differ")
    return [np.flatnonzero(row[0]).tolist() for row in out]


@each_kind
@pytest.mark.parametrize("cap", [1.5, 50.0])
def test_soft_cap(device, lengths, cap):
    Case(lengths, (4, 2), soft_cap=cap).check(device)


@pytest.mark.parametrize("cap", [1e-3, 1e4, 1e30])
def test_a_cap_far_from_the_scores(device, cap):
    Case(MIXED, (4, 2), soft_cap=cap).check(device)


@pytest.mark.parametrize("key", [-128, 128])
def test_the_cap_takes_huge_scores_and_leaves_hidden_keys_hidden(device, key):
    case = Case(MIXED, (4, 2), soft_cap=30.0)
    case.fill("q", 128)
    case.fill("k", key)
    case.check(device)


@each_kind
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_alibi(device, lengths, dtype):
    Case(lengths, (6, 2), alibi_slopes=alibi_slopes(6, dtype)).check(device)


@pytest.mark.parametrize("causal", [True, False])
def test_slopes_of_any_sign_and_keys_on_either_side(device, causal):
    slopes = np.array([0, -0.01, 4, -1], FP32)
    Case(MIXED, (4, 2), alibi_slopes=slopes, causal=causal).check(device)


def test_the_cap_comes_after_the_scale_and_spares_the_bias_and_the_sink(device):
    options = {"scale": 0.3, "soft_cap": 2.0, "alibi_slopes": alibi_slopes(8), "sinks": random_sinks(8)}
    Case(MIXED, window=100, **options).check(device)


@pytest.mark.parametrize(
    "options", [{"soft_cap": 2.0}, {"alibi_slopes": alibi_slopes(4)}], ids=["cap", "alibi"]
)
def test_adjusted_scores_over_split_keys(device, options):
    Case(SPLIT, (4, 1), sinks=random_sinks(4), **options).check(device)


def test_alibi_keeps_its_precision_far_into_a_sequence(device):
    step = Step([(1_000_000, 1), (999_990, 20)], page_size=1024, num_pages=2000)
    step.pages %= 3  # only the last page of each is within the window
    step.pages[:, 976], step.num_pages = [0, 1], 3
    step.block_tables = step.pages.copy()
    step.expire(100)
    Case(step, (4, 1), alibi_slopes=alibi_slopes(4) * FP32.type(2.7), window=100).check(device)


@pytest.mark.parametrize("heads", [(2, 1), (8, 1)], ids=["few_rows", "many_rows"])
def test_a_draft_sees_the_history_and_its_ancestors(device, heads):
    seen = keys_seen(device, Step([(62, 5)], drafts=5), heads=heads, tree=tree_of([-1, 0, 0, 1, 2])[None])

    assert seen == [[*range(63), *own] for own in ([], [63], [64], [63, 65], [64, 66])]


def test_a_tree_neither_hides_its_root_nor_shows_later_tokens(device):
    hides_all, hides_none = np.ones((1, 3, 3), bool), np.zeros((1, 3, 3), bool)

    assert keys_seen(device, [(2, 3)], tree=hides_all) == [[0, 1, 2]] * 3
    assert keys_seen(device, [(2, 3)], tree=hides_none) == [[0, 1, 2], [0, 1, 2, 3], [0, 1, 2, 3, 4]]


@pytest.mark.parametrize("heads", [(2, 1), (8, 2)], ids=["few_rows", "many_rows"])
def test_a_siblings_value_changes_no_bit_of_the_other_branch(device, heads):
    case = Case(Step([(62, 5)], drafts=5), heads, tree=tree_of([-1, 0, 0, 1, 2])[None])
    before = case.check(device).out
    case.v[1] = 100
    after = case.check(device).out

    assert_same_bits(after[[0, 2, 4]], before[[0, 2, 4]])
    assert (after[[1, 3]] != before[[1, 3]]).any(-1).all()


def test_a_prompt_ignores_the_tree_and_may_be_longer(device):
    step = Step([(60, 4), (60, 4), (0, 4), (60, 1), (60, 70)])
    step.prompt[1] = 4
    Case(step, tree=np.ones((5, 4, 4), bool)).check(device)


@pytest.mark.parametrize(("size", "heads"), [(4, (4, 1)), (7, (4, 2)), (33, (3, 1)), (150, (2, 1))], ids=str)
def test_trees_across_tiles_and_pages(device, size, heads):
    step = Step([(1, size), (62, size), (0, 0), (127, size - 1), (255, 2), (300, 1)], 16, drafts=size)
    Case(step, heads, sees=~random_trees(step, size)).check(device)
    Case(step, heads, tree=random_trees(step, size)).check(device)


@pytest.mark.parametrize("window", [None, 2, 3000])
def test_trees_with_windows_over_split_keys(device, window):
    step = Step([(6000, 4), (4090, 12), (9, 3)], drafts=12)
    step.expire(window)
    Case(step, (4, 1), sees=~random_trees(step, 12), window=window).check(device)
    Case(step, (4, 1), tree=random_trees(step, 12), window=window).check(device)


@pytest.mark.parametrize("heads", [(2, 1), (8, 1)], ids=["few_rows", "many_rows"])
@pytest.mark.parametrize("causal", [True, False])
def test_offsets_replace_the_causal_rule(device, causal, heads):
    offsets = np.array(
        [[0, 3], [62, 66], [5, 5], [1, 2], [-7, 2], [64, 2**31 - 1], [9, 3], [70, 90]], np.int32
    )
    seen = keys_seen(device, [(60, 8)], heads=heads, offsets=offsets, causal=causal)

    assert seen == [[0, 1, 2], [62, 63, 64, 65], [], [1], [0, 1], [64, 65, 66, 67], [], []]


def test_a_window_spares_the_sink_keys_without_offsets(device):
    assert keys_seen(device, [(70, 2)], window=3, sink_keys=2) == [[0, 1, 68, 69, 70], [0, 1, 69, 70, 71]]
    Case(Step([(0, 300), (700, 1), (129, 4), (2, 3)]), (4, 1), window=30, sink_keys=5).check(device)


def test_a_window_ends_at_the_offset_and_spares_the_sink_keys(device):
    offsets = np.array([[0, 70], [10, 20], [10, 14], [10, 11]], np.int32)

    assert keys_seen(device, [(70, 4)], offsets=offsets, window=3) == [
        [67, 68, 69], [17, 18, 19], [11, 12, 13], [10]
    ]  # fmt: skip
    assert keys_seen(device, [(70, 4)], offsets=offsets, window=3, sink_keys=2) == [
        [0, 1, 67, 68, 69], [10, 11, 17, 18, 19], [10, 11, 12, 13], [10]
    ]  # fmt: skip


RULES = {  # of a row's position i and its sequence's length n
    "causal": lambda i, n: (0, i + 1),
    "everything": lambda i, n: (0, n),
    "image_blocks": lambda i, n: (0, i // 50 * 50 + 50),
    "documents": lambda i, n: (i // 45 * 45, i + 1),
    "only_later": lambda i, n: (i + 1, n),
    "falling": lambda i, n: (n - i - 1, n - i + 20),
    "one_far_row": lambda i, n: (np.where(i % 71 == 1, 0, i), np.where(i % 71 == 2, n, i + 1)),
    "odd_rows_blind": lambda i, n: (0, (i + 1) * (1 - i % 2)),
    "nothing": lambda i, n: (n // 2, n // 2),
    "extremes": lambda i, n: np.array([-(2**31), 2**31 - 1])[[i % 2, i // 2 % 2],],
}


@each_form
@pytest.mark.parametrize("rule", RULES)
def test_offsets(device, rule, form):
    step = Step([*MIXED, (100, 200)], tokens=325)
    Case(step, (4, 2), **{form: offsets_of(step, RULES[rule])}).check(device)


@each_form
@pytest.mark.parametrize("rule", ["odd_rows_blind", "nothing"])
def test_a_row_that_sees_only_the_sink_is_zero_and_has_its_lse(device, rule, form):
    step = Step([*MIXED, (3001, 1)])
    Case(step, (4, 2), sinks=random_sinks(4), **{form: offsets_of(step, RULES[rule])}).check(device)


@pytest.mark.parametrize(("window", "sink_keys"), [(None, 0), (30, 0), (30, 4), (1, 70), (500, 2**31 - 1)])
@pytest.mark.parametrize("lengths", [MIXED, SPLIT], ids=["mixed", "split"])
def test_random_offsets_with_windows_and_sink_keys(device, lengths, window, sink_keys):
    step = Step(lengths)
    Case(step, (4, 1), offsets=random_offsets(step), window=window, sink_keys=sink_keys).check(device)


@each_form
def test_rows_that_see_nothing_of_most_splits(device, form):
    step = Step(SPLIT)
    offsets = offsets_of(step, lambda i, n: (i * 997 % n, i * 997 % n + i % 3))
    Case(step, (4, 1), **{form: offsets}).check(device)


@each_form
def test_offsets_for_a_long_prompt_among_many_sequences(device, form):
    step = Step([*[(i % 40, i % 3) for i in range(300)], (0, 1100)], page_size=16)
    Case(step, (1, 1), dim=72, **{form: random_offsets(step)}).check(device)


def everything(step, heads):
    masks = {"tree": random_trees(step), "offsets": random_offsets(step), "window": 60, "sink_keys": 3}
    return {"soft_cap": 4.0, "alibi_slopes": alibi_slopes(heads) / 8, "sinks": random_sinks(heads), **masks}


@pytest.mark.parametrize("format", ["plain", *QUANTISED])
def test_the_cap_and_alibi_follow_a_formats_scales(device, format):
    Case(MIXED, (4, 2), format=format, soft_cap=2.0, alibi_slopes=alibi_slopes(4)).check(device)


@pytest.mark.parametrize("format", ["plain", *QUANTISED])
def test_everything_together(device, format):
    step = Step([*MIXED, (2500, 4), (3, 4)], page_size=16, tokens=130)
    Case(step, (4, 2), format=format, **everything(step, 4)).check(device)


@pytest.mark.parametrize(
    ("dtype", "dims", "format", "invariant"),
    [
        (BF16, (128, 128), "plain", True),
        (BF16, (40, 64), "plain", True),
        (BF16, (256, 200), "plain", True),
        (BF16, (192, 128), "fp8_by_token", False),
        (FP16, (48, 64), "int8_by_channel", False),
        (FP16, (64, 64), "fp8_by_token", True),
    ],
    ids=str,
)
def test_everything_together_in_other_kernels(device, dtype, dims, format, invariant):
    step = Step([*MIXED, (2500, 4), (3, 4)], page_size=32, tokens=130)
    Case(step, (3, 1), *dims, dtype, format=format, invariant=invariant, **everything(step, 3)).check(device)
