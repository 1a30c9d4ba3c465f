"""The page pool and a step's metadata."""

import contextlib
import copy
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pools import computed, reserved

import fd_attention as fda

PAGE = 16


def zeros(device, *shape):
    return device.tensor(np.zeros(shape, np.float16))


def cached_then_released(pool, tokens):
    pool.release(computed(pool, tokens))


@pytest.mark.parametrize(("length", "pages"), [(1, 1), (16, 1), (17, 2), (32, 2), (33, 3)])
def test_a_sequence_holds_just_the_pages_it_needs_until_released(length, pages):
    pool = fda.PagePool(4, PAGE)
    sequence = reserved(pool, np.arange(length))
    assert len(set(sequence.pages)) == pages == 4 - pool.num_free

    pool.release(sequence)
    pool.release(sequence)
    assert (pool.num_free, sequence.pages, sequence.token_ids) == (4, [], list(range(length)))


@pytest.mark.parametrize(("done", "reused"), [(0, 0), (15, 0), (16, 16), (31, 16), (40, 32)])
def test_only_full_pages_that_were_committed_are_shared(done, reused):
    pool = fda.PagePool(8, PAGE)
    first = computed(pool, range(40), done)
    fda.Step([first])  # planned, but never run
    second = fda.PagedSequence(range(50))

    assert pool.reserve(second) == second.num_cached == reused
    assert set(first.pages) & set(second.pages) == set(second.pages[: reused // PAGE])


def test_a_fully_cached_prompt_computes_its_last_token_in_a_page_of_its_own():
    pool = fda.PagePool(4, PAGE)
    first = computed(pool, range(32))
    second = reserved(pool, range(32))

    assert second.pages[0] == first.pages[0] and second.pages[1] != first.pages[1]
    assert fda.Step([second]).ready == [second]


def test_equal_tokens_after_another_start_are_not_shared():
    pool = fda.PagePool(16, PAGE)
    computed(pool, [1] * 16 + [2] * 16)
    computed(pool, [3] * 16 + [4] * 16)
    assert reserved(pool, [1] * 16 + [4] * 17).num_cached == 16
    assert reserved(pool, [2] * 17).num_cached == 0


def reused_by(pool, sequence):
    count = pool.reserve(sequence)
    fda.Step([sequence]).commit()
    return count


def test_only_sequences_of_one_salt_share_pages():
    pool = fda.PagePool(64, PAGE)
    salts = [None, "", b"", "a", b"a", "b", "\ud800"]
    for reused in (0, 32):
        for salt in salts:
            assert reused_by(pool, fda.PagedSequence(range(40), salt=salt)) == reused, salt


@pytest.mark.parametrize(
    ("images", "reused"),
    [
        ({20: "cat", 48: "dog"}, 64),
        ({48: "dog", 20: "cat"}, 64),
        ({20: "cat", 48: "dog", 64: "eel"}, 64),
        ({20: "cat", 48: "dog", 63: "eel"}, 48),
        ({20: "cat", 48: "eel"}, 48),
        ({20: "cat"}, 48),
        ({20: "eel", 48: "dog"}, 16),
        ({21: "cat", 48: "dog"}, 16),
        ({}, 16),
        ({15: "cat"}, 0),
    ],
)
def test_the_pages_before_the_first_salt_that_differs_are_shared(images, reused):
    pool = fda.PagePool(16, PAGE)
    for salts, expected in (({20: "cat", 48: "dog"}, 0), (images, reused)):
        sequence = fda.PagedSequence(range(70))
        for start, salt in salts.items():
            sequence.add_salt(salt, start)
        assert reused_by(pool, sequence) == expected


def test_a_later_turn_is_salted_from_its_image_on_and_keeps_that_when_resumed():
    pool = fda.PagePool(16, PAGE)
    chat = computed(pool, range(20))
    with pytest.raises(ValueError, match=r"start is 19, but 20 tokens are cached"):
        chat.add_salt("cat", 19)
    chat.add_salt("cat", len(chat))
    for token in range(20, 50):
        chat.append(token)
    reused_by(pool, chat)
    pool.release(chat)

    assert reserved(pool, range(50)).num_cached == 16
    assert pool.reserve(chat) == 48


COPIES = [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
each_copy = pytest.mark.parametrize("duplicate", COPIES, ids=["copy", "deepcopy", "pickle"])


@each_copy
def test_a_copy_cannot_free_extend_or_write_the_originals_pages(duplicate):
    pool = fda.PagePool(4, PAGE)
    original = computed(pool, range(20), 16)
    for twin in (duplicate(original), duplicate(duplicate(original))):
        assert twin.token_ids == original.token_ids
        for use in (pool.release, pool.reserve, lambda sequence: fda.Step([sequence])):
            with pytest.raises(ValueError, match="is a copy of a sequence that held pages"):
                use(twin)
    assert (pool.num_free, original.pages, original.num_cached) == (2, [0, 1], 16)


@each_copy
def test_a_copy_of_a_sequence_without_pages_is_a_sequence_of_its_own(duplicate):
    pool, original = fda.PagePool(8, PAGE), fda.PagedSequence(range(40))
    twin = duplicate(original)
    twin.append(7)
    twin.add_salt("cat", 16)
    reused_by(pool, twin)
    assert (len(original), original.pages) == (40, [])
    assert reused_by(pool, original) == 16
    assert reserved(pool, range(40)).num_cached == 32


@each_copy
def test_a_step_and_its_copy_commit_once(duplicate):
    sequence = reserved(fda.PagePool(4, PAGE), range(20))
    step = fda.Step([sequence], [4])
    twin = duplicate(step)
    step.commit()
    with pytest.raises(ValueError, match="make a new Step"):
        twin.commit()
    assert sequence.num_cached == 4


def test_nothing_is_shared_without_prefix_reuse():
    pool = fda.PagePool(8, PAGE, prefix_reuse=False)
    first = computed(pool, range(40))
    assert not set(reserved(pool, range(40)).pages) & set(first.pages)


def test_a_shared_page_is_held_until_its_last_holder_is_released():
    pool = fda.PagePool(3, PAGE)
    first, second = computed(pool, range(17)), reserved(pool, range(17))
    pool.release(first)
    assert pool.num_free == 1
    assert not set(reserved(pool, [9]).pages) & set(second.pages)


def test_released_pages_are_reused_until_evicted_oldest_first_and_from_the_end():
    pool = fda.PagePool(5, PAGE)
    old, new = list(range(32)), list(range(100, 132))
    cached_then_released(pool, old)
    cached_then_released(pool, new)
    pool.release(reserved(pool, [7] * 32))  # takes the one blank page, and evicts one

    for tokens, reused in ((old, 16), (new, 32)):
        sequence = fda.PagedSequence([*tokens, 0])
        assert pool.reserve(sequence) == reused
        pool.release(sequence)


def test_running_out_of_pages_changes_nothing():
    pool = fda.PagePool(4, PAGE)
    cached_then_released(pool, range(32))
    running = computed(pool, [5] * 32)
    late = fda.PagedSequence(range(33))  # two pages to reuse, and none for its last token
    with pytest.raises(fda.OutOfPagesError, match=r"needs 3 more of the 4 pages, but has 2 free") as caught:
        pool.reserve(late)

    assert caught.value.fits_alone
    assert (late.pages, late.num_cached, pool.num_free, running.num_cached) == ([], 0, 2, 32)
    pool.release(running)
    assert pool.reserve(late) == 32


def test_a_running_sequence_that_cannot_grow_keeps_its_place():
    pool = fda.PagePool(2, PAGE)
    first, second = computed(pool, range(16)), computed(pool, [3])
    first.append(16)
    with pytest.raises(fda.OutOfPagesError):
        pool.reserve(first)

    pool.release(second)
    pool.reserve(first)
    assert fda.Step([first]).positions.tolist() == [16]


def test_a_sequence_longer_than_the_pool_is_told_that_waiting_cannot_help():
    with pytest.raises(fda.OutOfPagesError, match=r"needs 3 pages of 16.*never fit") as caught:
        reserved(fda.PagePool(2, PAGE), range(33))
    assert not caught.value.fits_alone


def test_forward_meta_follows_fastdeploys_slot_states(device):
    pool = fda.PagePool(16, PAGE)
    decode = computed(pool, range(20))
    decode.append(77)
    chunk, last_of_prompt = computed(pool, range(100, 140), 10), computed(pool, [8, 9], 1)
    hit, waiting = reserved(pool, range(19)), fda.PagedSequence([1])
    step = fda.Step([chunk, None, decode, waiting, hit, last_of_prompt], [4, 0, 1, 0, 3, 1])
    caches = [zeros(device, 16, 1, PAGE, 8)] * 2
    meta = step.forward_meta(caches)

    expected = {
        "seq_lens_encoder": [4, 0, 0, 0, 3, 1],
        "seq_lens_decoder": [10, 0, 20, 0, 16, 1],
        "seq_lens_this_time": [4, 0, 1, 0, 3, 1],
        "cu_seqlens_q": [0, 4, 4, 5, 5, 8, 9],
        "batch_id_per_token": [0, 0, 0, 0, 2, 4, 4, 4, 5],
        "block_tables": [[2, 3, 4], [-1] * 3, [0, 1, -1], [-1] * 3, [0, 6, -1], [5, -1, -1]],
    }
    for name, values in expected.items():
        tensor = getattr(meta, name)
        assert (tensor.dtype, tensor.tolist()) == (device.framework.int32, values), name
    assert (
        meta.ids_remove_padding.tolist() == step.token_ids.tolist() == [110, 111, 112, 113, 77, 16, 17, 18, 9]
    )
    assert step.positions.tolist() == [10, 11, 12, 13, 20, 16, 17, 18, 1]
    assert (step.ready, step.last_rows.tolist()) == ([decode, hit, last_of_prompt], [4, 7, 8])


@pytest.mark.parametrize("slots", [[], [None, None]])
def test_a_step_may_be_empty(device, slots):
    step = fda.Step(slots)
    meta = step.forward_meta([zeros(device, 1, 1, PAGE, 8)] * 2)
    step.commit()
    assert (meta.cu_seqlens_q.tolist(), step.ready) == ([0] * (len(slots) + 1), [])


@pytest.mark.parametrize("seed", range(6))
def test_under_random_traffic_every_token_sees_its_own_history_and_no_page_leaks(device, seed):
    """V is a number made from a token's whole prefix and q is 0, so a row is the mean over its history."""
    rng = random.Random(seed)
    pool = fda.PagePool(rng.randint(5, 8), PAGE)
    key_cache, value_cache = (device.tensor(np.full((8, 1, PAGE, 64), np.nan, np.float16)) for _ in "kv")
    stems = [[rng.randrange(3) for _ in range(64)] for _ in range(2)]
    live, reused, refused = [], 0, 0

    def values(sequence):
        tokens = tuple(sequence.token_ids)
        return np.array([hash(tokens[: n + 1]) % 2001 - 1000 for n in range(len(tokens))], float)

    for _ in range(100):
        if len(live) < 5:
            live.append(fda.PagedSequence(rng.choice(stems)[: rng.choice([1, 15, 16, 17, 32, 33, 48, 64])]))
        slots = [None]
        for sequence in live:
            before = (pool.num_free, sequence.pages, sequence.num_cached)
            try:
                reused += pool.reserve(sequence)
                slots.append(sequence)
            except fda.OutOfPagesError:
                assert (pool.num_free, sequence.pages, sequence.num_cached) == before
                refused += 1
        assert len({page for s in live for page in s.pages}) == pool.num_pages - pool.num_free
        rng.shuffle(slots)
        counts = [min(s.num_pending, rng.choice([0, 1, 16, 23, 64])) if s else 0 for s in slots]
        step = fda.Step(slots, counts)

        written, means = [], []
        for sequence, count in zip(slots, counts, strict=True):
            if count:
                history, new = values(sequence), slice(sequence.num_cached, sequence.num_cached + count)
                written += list(history[new])
                means += list((history.cumsum() / np.arange(1, len(history) + 1))[new])
        if written:
            v = np.tile(np.array(written, np.float16)[:, None, None], 64)
            v, q = device.tensor(v), zeros(device, *v.shape)
            batch = step.batch(key_cache)
            fda.write_cache(q, v, key_cache, value_cache, batch)
            out = fda.paged_attention(q, key_cache, value_cache, batch)
            np.testing.assert_allclose(device.numpy(out)[:, 0, 0], means, rtol=2**-10, atol=1e-3)
        if rng.random() < 0.9:  # else the step failed, and is forgotten
            step.commit()
            for sequence in step.ready:
                sequence.append(rng.randrange(3))
        if rng.random() < 0.4:
            pool.release(sequence := rng.choice(live))
            if rng.random() < 0.7:  # else it was preempted
                live.remove(sequence)

    for sequence in live:
        pool.release(sequence)
    assert reused and refused
    assert sorted(reserved(pool, [9] * pool.num_pages * PAGE).pages) == list(range(pool.num_pages))


def test_threads_that_share_a_pool_lose_no_page():
    pool, interval = fda.PagePool(24, PAGE), sys.getswitchinterval()

    def serve(seed):
        rng = random.Random(seed)
        for _ in range(500):
            cached_then_released(pool, [rng.randrange(9)] * 65)

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(serve, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert sorted(reserved(pool, [9] * 24 * PAGE).pages) == list(range(24))


@pytest.mark.parametrize("change", ["commit", "release"])
def test_a_stale_step_is_refused_and_advances_no_sequence(change):
    pool = fda.PagePool(4, PAGE)
    bystander, sequence = reserved(pool, [1, 2]), reserved(pool, [3, 4])
    step = fda.Step([bystander, sequence])
    if change == "commit":
        fda.Step([sequence], [1]).commit()
    else:
        pool.release(sequence)
        pool.reserve(sequence)

    for use in (step.commit, lambda: step.batch(None), lambda: step.forward_meta([None])):
        with pytest.raises(ValueError, match="slot 1 was committed or released"):
            use()
    assert bystander.num_cached == 0


@pytest.mark.parametrize("shape", [(3, 1, PAGE, 8), (4, 1, 2 * PAGE, 8), (4,)])
def test_a_cache_unlike_the_pool_is_refused(device, shape):
    step = fda.Step([reserved(fda.PagePool(4, PAGE), [1])])
    with pytest.raises(ValueError, match=r"the pool needs \[4 or more, kv_heads, 16, head_dim\]"):
        step.batch(zeros(device, *shape))


@pytest.mark.parametrize("index", range(8))
@pytest.mark.parametrize(("pages", "page_size"), [(3, PAGE), (4, 2 * PAGE)])
def test_every_cache_and_scale_of_every_layer_must_fit_the_pool(best_cpu, index, pages, page_size):
    step = fda.Step([reserved(fda.PagePool(4, PAGE), [1])])
    tails = [(8,), (8,), (), ()] * 2
    caches = [zeros(best_cpu, 4, 2, PAGE, *tail) for tail in tails]
    meta = step.forward_meta(caches)
    caches = [*caches[:index], zeros(best_cpu, pages, 2, page_size, *tails[index]), *caches[index + 1 :]]
    for use in (step.forward_meta, lambda caches: setattr(meta, "caches", caches)):
        with pytest.raises(ValueError, match=rf"caches\[{index}\] has shape .* the pool needs"):
            use(caches)


def test_latent_caches_fit_the_pool(best_cpu):
    step = fda.Step([reserved(fda.PagePool(4, PAGE), [1])])
    caches = [zeros(best_cpu, 4, PAGE, 576), zeros(best_cpu, 4, 1, PAGE, 132)]
    assert step.forward_meta(caches).caches is caches


@pytest.mark.parametrize(
    ("field", "shape", "needed"),
    [("rotary_embs", lambda n: (2, 1, n, 1, 4), 20), ("attn_mask_offsets", lambda n: (n,), 8)],
)
def test_a_table_too_short_for_the_step_is_refused_on_the_host(best_cpu, field, shape, needed):
    step, caches = (
        fda.Step([computed(fda.PagePool(4, PAGE), range(20), 16)]),
        [zeros(best_cpu, 4, 1, PAGE, 8)],
    )
    meta, short = step.forward_meta(caches), zeros(best_cpu, *shape(needed - 1))
    setattr(meta, field, zeros(best_cpu, *shape(needed)))
    with pytest.raises(ValueError, match=f"{field} has {needed - 1} .* needs {needed}"):
        setattr(meta, field, short)
    if field == "rotary_embs":
        with pytest.raises(ValueError, match="rotary_embs has 19 positions"):
            step.forward_meta(caches, short)


@pytest.mark.parametrize(
    ("rows", "pages", "page_size", "message"),
    [(40, 3, PAGE, "has 3 pages of 16"), (40, 4, 32, "has 4 pages of 32"), (39, 4, PAGE, "has 39 rows")],
)
def test_a_step_with_a_refused_layer_is_not_committed(cpu_or_gpu, rows, pages, page_size, message):
    pool = fda.PagePool(4, PAGE)
    sequence = reserved(pool, range(40))
    step = fda.Step([sequence])
    first, later = zeros(cpu_or_gpu, 2, 4, 1, PAGE, 64), zeros(cpu_or_gpu, 2, pages, 1, page_size, 64)
    batch, x = step.batch(first[0]), zeros(cpu_or_gpu, 40, 1, 64)
    fda.write_cache(x, x, first[0], first[1], batch)
    with pytest.raises(ValueError, match=f"write_cache: .*{message}"):  # at once, on a GPU too
        fda.write_cache(x[:rows], x[:rows], later[0], later[1], batch)
    with pytest.raises(ValueError, match=f"Step.commit: .*{message}"):
        step.commit()
    assert sequence.num_cached == 0
    pool.release(sequence)
    assert pool.reserve(sequence) == 0


@pytest.mark.parametrize("checked", [False, True])
def test_a_step_whose_batch_has_a_fault_is_never_committed(cpu_or_gpu, checked):
    pool = fda.PagePool(8, PAGE)
    sequence = reserved(pool, range(40))
    step, caches = fda.Step([sequence]), zeros(cpu_or_gpu, 2, 8, 1, PAGE, 64)
    batch, x = step.batch(caches[0]), zeros(cpu_or_gpu, 40, 1, 64)
    cpu_or_gpu.assign(batch._metadata.table, np.int32([[0, 1, 99]]))
    refusal = pytest.raises(ValueError, match="a page id outside the cache")
    with contextlib.nullcontext() if cpu_or_gpu.is_gpu and not checked else refusal:
        fda.write_cache(x, x, caches[0], caches[1], batch)
        cpu_or_gpu.synchronize()
        if checked:
            batch.check()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"Step.commit: .*a page id outside the cache"):
            step.commit()
    assert sequence.num_cached == reserved(pool, range(40)).num_cached == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda pool, s: fda.PagePool(0, 16), ValueError, "num_pages is 0"),
        (lambda pool, s: fda.PagePool(4.0, 16), TypeError, "num_pages must be a whole number"),
        (lambda pool, s: fda.PagePool(4, 8), ValueError, "page_size of 8"),
        (lambda pool, s: fda.PagePool(4, 40), ValueError, "multiple of 16"),
        (lambda pool, s: fda.PagePool(4, 16, prefix_reuse="no"), TypeError, "prefix_reuse"),
        (lambda pool, s: fda.PagedSequence([]), ValueError, "at least one token"),
        (lambda pool, s: fda.PagedSequence("hello"), TypeError, "not str"),
        (lambda pool, s: fda.PagedSequence([[1, 2]]), TypeError, "not list"),
        (lambda pool, s: fda.PagedSequence([1], salt=7), TypeError, "salt must be str or bytes, not int"),
        (lambda pool, s: s.add_salt(None, 0), TypeError, "salt must be str or bytes"),
        (lambda pool, s: s.add_salt("a", 4), ValueError, "start is 4, but must be from 0 to 3"),
        (lambda pool, s: s.append(-1), ValueError, "token_id is -1"),
        (lambda pool, s: pool.reserve([1]), TypeError, "must be a PagedSequence"),
        (lambda pool, s: fda.PagePool(4, 16).reserve(s), ValueError, "another pool"),
        (lambda pool, s: fda.PagePool(4, 16).release(s), ValueError, "another pool"),
        (lambda pool, s: fda.Step(s), TypeError, "sequences must be a list"),
        (lambda pool, s: fda.Step([[1]]), TypeError, r"sequences\[0\] must be"),
        (lambda pool, s: fda.Step([s], [1, 1]), ValueError, "1 sequences, but 2 counts"),
        (lambda pool, s: fda.Step([s], [4]), ValueError, r"counts\[0\] is 4, but must be from 0 to 3"),
        (lambda pool, s: fda.Step([s, None], [1, 1]), ValueError, r"counts\[1\] is 1"),
        (lambda pool, s: fda.Step([s, s]), ValueError, "same sequence"),
        (lambda pool, s: fda.Step([fda.PagedSequence([1])]), ValueError, "call PagePool.reserve"),
        (lambda pool, s: fda.Step([s, reserved(fda.PagePool(4, 16), [1])]), ValueError, "different pools"),
        (lambda pool, s: fda.Step([s]).forward_meta([]), TypeError, "caches must be a list"),
        (lambda pool, s: fda.Step([s]).batch(np.zeros((4, 1, 16, 8))), TypeError, "Paddle or torch"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, error, message):
    pool = fda.PagePool(4, PAGE)
    sequence = reserved(pool, [1, 2, 3])
    with pytest.raises(error, match=message):
        call(pool, sequence)
    assert (pool.num_free, sequence.token_ids, sequence.num_cached) == (3, [1, 2, 3], 0)


def test_a_token_past_the_last_page_needs_another_reserve():
    sequence = computed(fda.PagePool(4, PAGE), range(16))
    sequence.append(1)
    with pytest.raises(ValueError, match="lacks pages"):
        fda.Step([sequence])
