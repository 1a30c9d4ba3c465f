"""Sequences that begin with the same pages, which are read once for all of them.

Sharing starts at 128 common keys, and goes in multiples of 128.
"""

from functools import partial

import numpy as np
import pytest
import reference
from assertions import assert_output, assert_same_bits
from cases import Case, FusedCase
from devices import BF16, FP16
from harness import batch_of
from latents import finest_dtype
from masks import alibi_slopes, offsets_of, random_forests, random_sinks, random_trees
from prefixes import (
    STEPS,
    decodes,
    does_share,
    nested,
    never_sharing,
    one_prefix,
    replayed_steps,
    with_own_pages,
)
from quantisation import QUANTISED
from steps import Step

import fd_attention as fda

long = pytest.mark.long
MEMBERS = [(9, 4), (0, 1), (120, 2), (61, 1), (5, 1), (200, 3)]


@pytest.fixture(autouse=True)
def _always(monkeypatch):
    monkeypatch.setenv("FDA_SHARE_PREFIXES", "always")


@pytest.fixture
def check(device):
    """A Case of these arguments is right, and shares."""

    def check(*args, **options):
        Case(*args, **options).check(device)
        assert does_share(device, partial(Case, *args, **options))

    return check


@pytest.mark.parametrize("name", STEPS)
def test_any_arrangement_of_pages(check, name):
    check(STEPS[name]())


@pytest.mark.parametrize("heads", [(4, 4), (7, 1), (16, 1), (34, 2)], ids=str)
def test_any_ratio_of_heads(check, heads):
    check(one_prefix(300, [*decodes(9), (4, 2), (50, 3)]), heads)


@pytest.mark.parametrize(
    ("dtype", "dim", "v_dim"), [(FP16, 64, 64), (BF16, 192, 128), (BF16, 256, 256), (BF16, 72, 104)], ids=str
)
def test_any_size_of_heads(check, dtype, dim, v_dim):
    check(one_prefix(256, MEMBERS), dim=dim, v_dim=v_dim, dtype=dtype)


@pytest.mark.parametrize("members", [MEMBERS[:2], MEMBERS * 2], ids=["few_rows", "many_rows"])
@pytest.mark.parametrize("format", QUANTISED)
def test_every_cache_format(check, format, members):
    check(one_prefix(256, members), format=format, sinks=random_sinks(8))


OPTIONS = {
    "sinks": lambda step: {"sinks": random_sinks(8, mean=7)},
    "soft_cap": lambda step: {"soft_cap": 1.5},
    "alibi": lambda step: {"alibi_slopes": alibi_slopes(8) / 16},
    "not_causal": lambda step: {"causal": False},
    "window": lambda step: {"window": 500},
    "two_sided_window": lambda step: {"window": 500, "causal": False},
    "chunk": lambda step: {"chunk": 450},
    "tree": lambda step: {"sees": random_forests(step)},
    "tree_window_alibi": lambda step: {
        "sees": random_forests(step),
        "window": 600,
        "alibi_slopes": alibi_slopes(8) / 16,
    },
    "fastdeploy_tree": lambda step: {"tree": random_trees(step)},
    "ranges_that_end_early": lambda step: {"key_ranges": offsets_of(step, lambda i, _: (0, i - i % 5 * 128))},
    "ranges_that_begin_late": lambda step: {
        "key_ranges": offsets_of(step, lambda i, n: ((n > 800) * 200, i + 1))
    },
    "sink_keys": lambda step: {
        "offsets": offsets_of(step, lambda i, _: (0, i + 1)),
        "window": 500,
        "sink_keys": 5,
    },
}


@pytest.mark.parametrize("name", OPTIONS)
def test_masks_and_score_options(check, name):
    step = one_prefix(768, MEMBERS)
    check(step, **OPTIONS[name](step))


@pytest.mark.parametrize("page_size", [16, 48])
def test_pages_may_have_expired_behind_a_window(check, page_size):
    """The windows begin before, on and after key 512, from which the first four share."""
    members = [(60, 1), (0, 1), (95, 16), (111, 1), (112, 1), (200, 3), (230, 1), (520, 1)]
    step = one_prefix(1000, members, page_size)
    step.expire(600)
    check(step, window=600)


def test_a_head_that_only_the_first_tokens_see(check):
    """With 16 heads to a token, the last ones of a draft are in a tile that has no key before the prefix."""
    check(one_prefix(510, [(0, 4), (1, 4), (0, 4)], 16, drafts=1), (16, 1), window=386)


def test_the_write_s_rope_and_norm_reach_every_piece(device):
    FusedCase(nested([128, 384], [2, 3]), rope=(64, True), norm=True).check(device)


def test_the_result_may_overwrite_its_query(device):
    case = Case(STEPS["three_levels"](), window=600)
    t = case.upload(device)
    case.launch(t, out=t.q)
    assert_same_bits(device.numpy(t.q), case.check(device).out)


@pytest.mark.parametrize(("array", "index", "value"), [("block_tables", (0, 6), 10**6), ("kv_lens", 0, -1)])
def test_the_first_member_may_be_refused(device, array, index, value):
    """The CPU raises at once, and a GPU answers the others."""
    case = Case(one_prefix(384, MEMBERS))
    getattr(case.step, array)[index] = value
    case.step.refused.add(0)
    t = case.upload(device)
    batch = batch_of(t)
    with pytest.raises(ValueError, match="sequence 0 has bad metadata"):
        case.verify(device, t, case.launch(t, batch))
        batch.check()


@pytest.mark.parametrize(
    ("count", "heads"), [(70, (128, 16)), pytest.param(700, (64, 8), marks=long)], ids=str
)
def test_members_may_have_more_tokens_than_there_are_slots(check, count, heads):
    check(one_prefix(128, [(i % 7, 4) for i in range(count)], 16), heads, dim=64)


@pytest.mark.parametrize("count", [1400, pytest.param(4096, marks=long)])
def test_thousands_of_sequences(check, count):
    places = np.random.default_rng(0).permutation(count)
    lengths = [(256 + i % 9, int(i % 50 > 0)) for i in range(count)]
    shared = [(members, 128) for members in np.array_split(places, 5)]
    shared += [(members, 256) for group, _ in shared for members in np.array_split(group, 7)]
    check(Step(lengths, 16, shared=shared), (2, 1), dim=64)


@long
def test_more_sequences_than_may_share(device):
    make_case = partial(Case, one_prefix(128, decodes(4097, 9), 16), (2, 1), dim=64)
    make_case().check(device)
    assert not does_share(device, make_case)


@pytest.mark.parametrize("sms", [1, 7])
@pytest.mark.parametrize("name", ["75_members", "three_levels", "a_chunk_and_a_prompt_among_them"])
def test_any_number_of_sms(gpu, monkeypatch, name, sms):
    monkeypatch.setenv("FDA_MAX_SMS", str(sms))
    Case(STEPS[name]()).check(gpu)


def test_a_long_prefix_of_many_members_is_shared_by_default(device, check, monkeypatch):
    monkeypatch.delenv("FDA_SHARE_PREFIXES")
    count, keys, heads = (64, 8192, (16, 4)) if device.is_gpu else (24, 4096, (4, 1))
    check(one_prefix(keys, decodes(count)), heads)


def test_a_short_prefix_of_two_is_not_shared_by_default(device, monkeypatch):
    monkeypatch.delenv("FDA_SHARE_PREFIXES")
    assert not does_share(device, partial(Case, one_prefix(128, [(900, 1), (700, 1)])), all_sms=True)


def test_shared_pages_are_right_when_they_are_never_read_once(device):
    with never_sharing():
        Case(STEPS["three_levels"]()).check(device)


def test_invariant_mode_has_the_same_bits_with_shared_and_with_copied_pages(device):
    case = Case(nested([256, 1152], [2, 3]), dtype=finest_dtype(device), invariant=True)
    shared = case.check(device)
    case.step, sources = with_own_pages(case.step)
    case.key_cache, case.value_cache = case.key_cache[sources], case.value_cache[sources]
    for got, want in zip(case.run(device), (shared.out, shared.lse), strict=True):
        assert_same_bits(got, want)


def test_every_run_has_the_same_bits_with_any_number_of_threads(device, monkeypatch):
    case = Case(nested([1536, 1792, 1920], [2, 3, 4], order=0), (8, 1), dtype=finest_dtype(device))
    first = case.run(device)
    for threads in ("1", "2", "3", "7"):
        monkeypatch.setenv("FDA_NUM_THREADS", threads)
        for got, want in zip(case.run(device), first, strict=True):
            assert_same_bits(got, want)


def test_an_unknown_setting_is_refused(device, monkeypatch):
    monkeypatch.setenv("FDA_SHARE_PREFIXES", "1")
    with pytest.raises(ValueError, match="FDA_SHARE_PREFIXES='1': use never, auto or always"):
        Case([(5, 1)]).run(device)


@pytest.mark.parametrize("window", [None, 400])
def test_one_batch_replays_with_other_prefixes(device, window):
    first, *others = (Case(step, window=window) for step in replayed_steps())
    t = first.upload(device)
    batch = batch_of(t)
    replay = device.capture(lambda: first.launch(t, batch))
    for case in [*others, first]:
        case.load_into(device, t)
        replayed = case.verify(device, t, replay())
        batch.check()
        assert_same_bits(replayed.out, case.run(device)[0], "a replay beside an eager run")


def test_a_pool_s_forks_and_reused_prompts(device, monkeypatch):
    """Two questions after one system prompt, and three samples of each. Tokens stand for their q, k and v."""
    monkeypatch.setenv("FDA_MAX_SMS", "1")  # as in does_share()
    rng, pool, dtype = np.random.default_rng(0), fda.PagePool(80, 16), finest_dtype(device)
    q, k, v = (rng.standard_normal((99, heads, 128)).astype(dtype) for heads in (8, 2, 2))
    caches = [device.tensor(np.full((80, 2, 16, 128), np.nan, dtype)) for _ in "kv"]

    def attend(step):
        rows = (device.tensor(x[step.token_ids]) for x in (q, k, v))
        return device.numpy(fda.write_and_attend(*rows, *caches, step.batch(caches[0])))

    def advance(sequences):
        for sequence in sequences:
            pool.reserve(sequence)
        out = attend(step := fda.Step(sequences))
        with never_sharing():
            apart = attend(step)
        want = reference.empty(len(sequences), 8, 128)
        for i, sequence in enumerate(sequences):
            ids = sequence.token_ids
            want.put([i], reference.attend(q[ids[-1:]], k[ids], v[ids], np.zeros((1, len(ids)), bool)))
        for got in (out, apart):
            assert_output(got[step.last_rows], want, Step([(len(each) - 1, 1) for each in sequences]))
        step.commit()
        return (out != apart).any()

    system = rng.integers(99, size=270).tolist()
    prompts = [fda.PagedSequence(system + rng.integers(99, size=size).tolist()) for size in (150, 125)]
    advance(prompts)
    samples = [*prompts, *(pool.fork(prompt, caches) for prompt in prompts * 2)]
    for _ in range(3):
        for sample in samples:
            sample.append(int(rng.integers(99)))
        assert advance(samples), "nothing was shared"
        pool.release(samples.pop(0))
