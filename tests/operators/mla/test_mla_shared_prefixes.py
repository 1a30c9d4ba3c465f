"""Dense MLA over sequences that begin with the same pages, which are read once for all of them."""

from functools import partial

import numpy as np
import pytest
from assertions import assert_same_bits
from devices import FP16
from harness import batch_of
from latents import FORMATS, LatentCase, finest_dtype
from prefixes import (
    STEPS,
    decodes,
    does_share,
    nested,
    one_prefix,
    replayed_steps,
    with_own_pages,
)
from steps import Step

long = pytest.mark.long
MEMBERS = [(9, 2), (0, 1), (120, 1), (61, 1)]


@pytest.fixture(autouse=True)
def _always(monkeypatch):
    monkeypatch.setenv("FDA_SHARE_PREFIXES", "always")


@pytest.fixture
def check(device):
    """A LatentCase of these arguments is right, and shares."""

    def check(*args, **options):
        LatentCase(*args, **options).check(device)
        assert does_share(device, partial(LatentCase, *args, **options))

    return check


@pytest.mark.parametrize("name", STEPS)
def test_any_arrangement_of_pages(check, name):
    check(STEPS[name](), 8)


@pytest.mark.parametrize("heads", [1, 16, 20])
def test_few_heads_share(check, heads):
    check(one_prefix(300, [*decodes(16 // heads + 5), (4, 2)]), heads)


@pytest.mark.parametrize("heads", [64, 96, 128])
def test_many_heads_are_right_whether_they_share_or_not(device, heads):
    LatentCase(one_prefix(256, MEMBERS), heads).check(device)


@pytest.mark.parametrize("format", FORMATS)
def test_every_cache_format(check, format):
    check(one_prefix(256, MEMBERS), format=format, dtype=FP16)


@pytest.mark.parametrize("keys", [1152, 2304])
def test_a_prefix_and_its_tails_may_be_long(check, keys):
    check(one_prefix(keys, [(1100, 1), (0, 2), (5, 1)]), 8)


def test_chosen_keys_are_not_shared(device):
    make_case = partial(LatentCase, one_prefix(256, MEMBERS), top_k=200)
    make_case().check(device)
    assert not does_share(device, make_case)


def test_the_result_may_overwrite_its_query(device):
    case = LatentCase(STEPS["three_levels"]())
    t = case.upload(device)
    case.launch(t, batch_of(t), out=t.q[:, :, :512])
    assert_same_bits(device.numpy(t.q)[:, :, :512], case.check(device)[0])


@pytest.mark.parametrize(("array", "index", "value"), [("block_tables", (0, 6), 10**6), ("kv_lens", 0, -1)])
def test_the_first_member_may_be_refused(device, array, index, value):
    """The CPU raises at once, and a GPU answers the others."""
    case = LatentCase(one_prefix(384, MEMBERS))
    getattr(case.step, array)[index] = value
    case.step.refused.add(0)
    t = case.upload(device)
    batch = batch_of(t)
    with pytest.raises(ValueError, match="sequence 0 has bad metadata"):
        case.verify(device, t, case.launch(t, batch))
        batch.check()


@pytest.mark.parametrize("count", [130, pytest.param(900, marks=long)])
def test_members_may_have_more_tokens_than_there_are_slots(check, count):
    check(one_prefix(128, [(i % 7, 2) for i in range(count)], 16))


@long
def test_over_a_thousand_sequences(check):
    places = np.random.default_rng(0).permutation(1400)
    shared = [(members, 128) for members in np.array_split(places, 30)]
    check(Step([(128 + i % 9, int(i % 50 > 0)) for i in range(1400)], 16, shared=shared), 2)


@pytest.mark.parametrize("sms", [1, 7])
@pytest.mark.parametrize("name", ["75_members", "three_levels", "a_chunk_and_a_prompt_among_them"])
def test_any_number_of_sms(gpu, monkeypatch, name, sms):
    monkeypatch.setenv("FDA_MAX_SMS", str(sms))
    LatentCase(STEPS[name]()).check(gpu)


def test_a_long_prefix_of_many_members_is_shared_by_default(device, check, monkeypatch):
    monkeypatch.delenv("FDA_SHARE_PREFIXES")
    count, keys = (64, 8192) if device.is_gpu else (10, 2048)
    check(one_prefix(keys, decodes(count)), 8)


def test_invariant_mode_has_the_same_bits_with_shared_and_with_copied_pages(device):
    case = LatentCase(nested([256, 1152], [2, 2]), 8, dtype=finest_dtype(device))
    shared = case.check(device, invariant=True)
    case.step, sources = with_own_pages(case.step)
    case.cache = case.cache[sources]
    for got, want in zip(case.run(device, invariant=True), shared, strict=True):
        assert_same_bits(got, want)


def test_every_run_has_the_same_bits_with_any_number_of_threads(device, monkeypatch):
    case = LatentCase(nested([1536, 1792], [3, 4], order=0), dtype=finest_dtype(device))
    first = case.run(device)
    for threads in ("1", "2", "3", "7"):
        monkeypatch.setenv("FDA_NUM_THREADS", threads)
        for got, want in zip(case.run(device), first, strict=True):
            assert_same_bits(got, want)


def test_one_batch_replays_with_other_prefixes(device):
    first, *others = (LatentCase(step, 8) for step in replayed_steps())
    t = first.upload(device)
    batch = batch_of(t)
    replay = device.capture(lambda: first.launch(t, batch))
    for case in [*others, first]:
        case.load_into(device, t)
        out, _ = case.verify(device, t, replay())
        batch.check()
        assert_same_bits(out, case.run(device)[0], "a replay beside an eager run")
