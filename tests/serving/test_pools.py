"""What forks, windows, chunks, drafts and buffers cost and refuse. test_traffic.py checks their results."""

from types import SimpleNamespace

import numpy as np
import pytest
from devices import BF16
from pools import computed, reserved

import fd_attention as fda
from fd_attention.serving import buffers as buffers_module

PAGE = 16


def zeros(device, *shape):
    return device.tensor(np.zeros(shape, BF16))


def reusable(pool, tokens):
    count = pool.reserve(sequence := fda.PagedSequence([*tokens, 0]), 1)
    pool.release(sequence)
    return count


@pytest.fixture
def caches(best_cpu):
    return [zeros(best_cpu, 64, 1, PAGE, 8) for _ in "kv"]


def test_eight_samples_hold_their_prompt_once_and_keep_their_class(caches):
    class Request(fda.PagedSequence):
        name = None

    pool, first = fda.PagePool(24, PAGE), Request(range(256))
    first.name = "kept"
    pool.reserve(first)
    fda.Step([first]).commit()
    samples = [first, *(pool.fork(first, caches) for _ in range(7))]
    for token, sample in enumerate(samples):
        sample.append(token)
        pool.reserve(sample)
    assert fda.Step(samples).token_ids.tolist() == list(range(8))
    assert pool.num_free == 0 and {sample.name for sample in samples} == {"kept"}


def test_a_fork_keeps_its_salts_and_a_truncation_drops_the_later_ones(caches):
    pool, sequence = fda.PagePool(16, PAGE), fda.PagedSequence(range(20), salt="adapter")
    sequence.add_salt("image", 18)
    fork = pool.fork(sequence, caches)
    pool.truncate(fork, 18, caches)
    for token in range(18, 32):
        fork.append(token)
    pool.reserve(fork)
    fda.Step([fork]).commit()
    assert (reusable(pool, range(32)), pool.reserve(fda.PagedSequence(range(33), salt="adapter"))) == (0, 32)


@pytest.mark.parametrize(("length", "offered"), [(48, 48), (47, 32), (32, 32), (5, 0)])
def test_truncated_tokens_are_no_longer_offered(caches, length, offered):
    pool = fda.PagePool(8, PAGE)
    pool.truncate(sequence := computed(pool, range(50)), length, caches)
    assert (reusable(pool, range(50)), sequence.num_cached, len(sequence.pages)) == (
        offered,
        length,
        -(-length // PAGE),
    )


@pytest.mark.parametrize(("path", "offered"), [([], 0), ([0], 0), ([0, 1], 16)])
def test_only_accepted_drafts_are_offered(path, offered):
    pool = fda.PagePool(4, PAGE)
    step = fda.Step([sequence := reserved(pool, range(14), drafts=3)], drafts=[[14, 15, 16]])
    assert reusable(pool, range(17)) == 0
    step.commit([path])
    assert (reusable(pool, range(17)), sequence.token_ids) == (offered, list(range(14 + len(path))))


def test_match_follows_the_chosen_tokens_down_each_tree():
    pool, tree = fda.PagePool(8, PAGE), fda.DraftTree([7, 8, 8, 9, 9], [-1, -1, -1, 0, 2])
    sequences = [reserved(pool, [slot] * 3, drafts=5) for slot in range(4)]
    step = fda.Step(sequences, [3, 1, 3, 3], drafts=[tree, None, None, [4, 5, 6]])
    assert step.sampled_rows.tolist() == [2, 3, 4, 5, 6, 7, 11, 14, 15, 16, 17]
    assert step.match(np.array([8, 0, 1, 9, 2, 3, 6, 4, 0, 6, 1])) == ([[2, 4], [], [0]], [3, 6, 0])


def test_a_twin_of_a_running_sequences_prefix_may_be_evicted():
    pool = fda.PagePool(6, PAGE)
    first, second = reserved(pool, range(33)), reserved(pool, range(33))
    fda.Step([first, second], [33, 33]).commit()
    pool.release(first)
    pool.release(reserved(pool, [9] * 48))
    assert reusable(pool, range(32)) == 32


def test_prompts_of_one_step_compute_their_common_pages_once_and_then_hold_them_once():
    pool = fda.PagePool(16, PAGE)
    sequences = [reserved(pool, x) for x in (range(40), [*range(20), *[1] * 20], range(32), range(50))]
    step = fda.Step(sequences)
    assert step.positions.tolist() == [*range(40), *range(16, 40), *range(16, 32), *range(32, 50)]
    assert [s.num_cached for s in sequences] == [0] * 4
    step.commit()
    assert ([s.num_pending for s in sequences], pool.num_free) == ([0] * 4, 16 - 8)


@pytest.mark.parametrize("reason", ["counts", "off", "no_reuse", "pages_read", "salt"])
def test_a_step_has_a_row_for_every_token_where_its_caller_may_count_on_that(reason):
    pool = fda.PagePool(8, PAGE, prefix_reuse=reason != "no_reuse")
    sequences = [reserved(pool, range(40)) for _ in "ab"]
    fda.Step(sequences)  # never run
    if reason == "pages_read":
        fda.Step(sequences, [0, 40])
        assert sequences[1].pages == [3, 4, 5]
    if reason == "salt":
        sequences[1].add_salt("image", 3)
    step = fda.Step(
        sequences, [40, 40] if reason == "counts" else None, share_prefixes=False if reason == "off" else None
    )
    assert len(step.token_ids) == 80


@pytest.mark.parametrize("slot", [0, 1], ids=["lender", "borrower"])
def test_a_salt_added_after_prompts_were_matched_outdates_their_step(slot):
    pool = fda.PagePool(8, PAGE)
    step = fda.Step(sequences := [reserved(pool, range(40)) for _ in "ab"])
    sequences[slot].add_salt("image", 3)
    with pytest.raises(ValueError, match="salts changed"):
        step.commit()
    assert len(fda.Step(sequences).token_ids) == 80


def test_pages_read_during_a_step_are_those_that_it_writes():
    pool = fda.PagePool(8, PAGE)
    step = fda.Step(sequences := [reserved(pool, range(40)) for _ in "ab"])
    assert sequences[1].pages == [0, 1, 5]
    step.commit()
    assert sequences[1].pages == [0, 1, 5]


def test_a_layer_that_takes_no_notice_of_shared_prompts_is_refused(best_cpu, caches):
    pool = fda.PagePool(8, PAGE)
    step = fda.Step([reserved(pool, range(20)) for _ in "ab"])
    for rows, causal in ((40, True), (24, False)):
        with pytest.raises(ValueError, match=r"share 16 tokens.*share_prefixes=False"):
            fda.paged_attention(zeros(best_cpu, rows, 1, 8), *caches, step.batch(caches[0]), causal=causal)
    mask = np.zeros((2, 4, 4), bool)
    mask[1] = ~np.tri(4, dtype=bool)
    mask[1, 3, 2] = True
    with pytest.raises(ValueError, match="tree among prompts that share"):
        step.forward_meta(caches).attn_mask = mask


@pytest.mark.parametrize(("causal", "reused"), [(True, PAGE), (False, 0)])
def test_a_page_whose_keys_depend_on_later_tokens_is_not_offered(best_cpu, caches, causal, reused):
    pool, q = fda.PagePool(8, PAGE), zeros(best_cpu, 20, 1, 8)
    step = fda.Step([reserved(pool, range(20))])
    fda.write_and_attend(q, q, q, *caches, step.batch(caches[0]), causal=causal)
    step.commit()
    assert reusable(pool, range(PAGE)) == reused


def test_chunks_take_pages_as_they_go_and_find_what_others_have_computed_meanwhile():
    pool = fda.PagePool(12, PAGE)
    late = reserved(pool, range(100), 20)
    fda.Step([late], [20]).commit()
    assert pool.num_free == 10
    computed(pool, range(70))
    assert (pool.reserve(late, 10), late.num_cached, len(late.pages)) == (44, 64, 5)
    assert (pool.reserve(late, 1000), len(late.pages), pool.num_free) == (0, 7, 12 - 8)


def test_a_window_of_128_serves_100_000_tokens_from_a_pool_of_1_024(cpu_or_gpu):
    """q is 0, so a row is the mean of its window's values."""
    pool, sequence = fda.PagePool(64, PAGE, window=128), fda.PagedSequence(range(99_900))
    caches = [cpu_or_gpu.tensor(np.full((64, 1, PAGE, 64), np.nan, np.float16)) for _ in "kv"]
    values = np.random.default_rng(0).integers(0, 100, 100_000).astype(np.float16)
    means = np.convolve(values.astype(float), np.ones(128))[:100_000] / np.arange(1, 100_001).clip(max=128)
    with pytest.raises(fda.OutOfPagesError, match="may in chunks"):
        pool.reserve(sequence)
    while sequence.num_cached < 100_000:
        if not sequence.num_pending:
            sequence.append(0)
        pool.reserve(sequence, 850)
        step = fda.Step([sequence], [min(sequence.num_pending, 850)])
        v = np.tile(values[step.positions, None, None], 64)
        q, v = cpu_or_gpu.tensor(0 * v), cpu_or_gpu.tensor(v)
        out = fda.write_and_attend(q, v, v, *caches, step.batch(caches[0]), window=128)
        np.testing.assert_allclose(cpu_or_gpu.numpy(out)[:, 0, 0], means[step.positions], rtol=2**-10)
        step.commit()
    assert pool.num_free >= 64 - 9


def test_a_group_reuses_a_prefix_as_far_as_the_windowed_pool_has_the_window():
    full, windowed = fda.PagePool(32, PAGE), fda.PagePool(4, PAGE, window=20)
    group, first = fda.PoolGroup(full, windowed), fda.PagedSequence(range(128))
    while first.num_pending:
        group.reserve(first, 32)
        fda.Step([first], [32]).commit()
    assert [page >= 0 for page in group.pages(first)[1]] == [False] * 4 + [True] * 4
    group.release(first)
    assert [reusable(group, range(length)) for length in (127, 95)] == [112, 0]


@pytest.mark.parametrize(
    "options", [{}, {"window": 21}, {"window": [20, None]}, {"window": 8, "sink_tokens": 4}]
)
def test_a_layer_that_sees_beyond_the_pools_window_is_refused_at_once(best_cpu, caches, options):
    step = fda.Step([reserved(fda.PagePool(4, PAGE, window=20), [1])])
    q, batch = zeros(best_cpu, 1, 2, 8), step.batch(caches[0])
    fda.paged_attention(q, *caches, batch, chunk=16)
    with pytest.raises(ValueError, match="keeps a window of 20"):
        fda.paged_attention(q, *caches, batch, **options)


@pytest.mark.parametrize("buffered", [False, True])
def test_the_backend_verifies_a_steps_trees_beside_prompts_and_chains(cpu_or_gpu, buffered):
    """q is 0 and V is the token's id, so a row is the mean of the ids that it sees."""
    config = SimpleNamespace(
        model_config=SimpleNamespace(head_dim=128), cache_config=SimpleNamespace(block_size=PAGE)
    )
    pool, backend = fda.PagePool(8, PAGE), fda.FlashAttentionBackend(config, 1, 1, 128)
    caches, turn = [zeros(cpu_or_gpu, 8, 1, PAGE, 128) for _ in "kv"], computed(pool, [0])
    for _ in range(5):
        turn.append(0)
    slots = [
        reserved(pool, [2], drafts=3),
        None,
        reserved(pool, [6] * 7),
        turn,
        reserved(pool, [4], drafts=1),
    ]
    step = source = fda.Step(slots, drafts=[fda.DraftTree([4, 8, 20], [-1, -1, 1]), None, None, None, [8]])
    if buffered:
        source = fda.StepBuffers(pool, caches[0], slots=6, tokens=20, length=32, drafts=3, trees=True)
        source.load(step)
    meta, qkv = source.forward_meta(caches), np.zeros((20, 384), BF16)
    qkv[:18, 256:] = step.token_ids[:, None]
    backend.init_attention_metadata(meta)
    out = backend.forward(
        None, None, None, cpu_or_gpu.tensor(qkv), None, None, SimpleNamespace(layer_id=0), meta
    )
    assert cpu_or_gpu.numpy(out)[:, 0].tolist() == [2, 3, 5, 10, *[6] * 7, *[0] * 5, 4, 6, 0, 0]
    with pytest.raises(ValueError, match="makes its own attn_mask"):
        meta.attn_mask = None


def test_a_load_writes_only_the_page_ids_that_are_new(best_cpu, monkeypatch):
    pool, sizes = fda.PagePool(8192, PAGE), []
    sequences = [computed(pool, [slot] * 16_000) for slot in range(4)]
    buffers = fda.StepBuffers(pool, zeros(best_cpu, 1), slots=4, tokens=4, length=17_000)
    patch = buffers_module.patch
    monkeypatch.setattr(
        buffers_module, "patch", lambda *a: (sizes.append(sum(len(x) for _, x in a[2])), patch(*a))
    )
    for _ in range(18):
        for sequence in sequences:
            sequence.append(1)
            pool.reserve(sequence)
        buffers.load(step := fda.Step(sequences))
        step.commit()
    assert [size - sizes[1] for size in sizes] == [4 * 4 * 1001, *[0] * 15, 4 * 4, 0]
    assert best_cpu.numpy(buffers.batch().block_tables)[:, :1002].tolist() == [s.pages for s in sequences]


@pytest.mark.parametrize("buffered", [False, True])
def test_a_committed_step_is_read_but_not_written(best_cpu, caches, buffered):
    pool, q = fda.PagePool(8, PAGE), zeros(best_cpu, 3, 1, 8)
    fda.write_cache(q, q, *caches, fda.Step([reserved(pool, range(5, 8))]).batch(caches[0]))
    step, buffers = (
        fda.Step([reserved(pool, range(3))]),
        fda.StepBuffers(pool, q, slots=1, tokens=3, length=9),
    )
    buffers.load(step)
    batch = buffers.batch() if buffered else step.batch(caches[0])
    batch._keeps_plans = True  # as on a GPU
    fda.write_cache(q, q, *caches, batch)
    assert batch._repeats
    step.commit()
    for stale in (batch, buffers.batch()):
        fda.paged_attention(q, *caches, stale)
        with pytest.raises(ValueError, match="the step is committed"):
            fda.write_cache(q + 1, q + 1, *caches, stale)
    assert not best_cpu.numpy(caches[0]).any()


def test_a_batch_of_buffers_does_not_bring_its_plans_to_the_next_load(best_cpu, caches):
    pool, q = fda.PagePool(8, PAGE), zeros(best_cpu, 3, 1, 8)
    buffers = fda.StepBuffers(pool, q, slots=1, tokens=3, length=9)
    for _ in range(2):
        buffers.load(fda.Step([reserved(pool, range(3))]))
        (batch := buffers.batch())._keeps_plans = True  # as on a GPU
        fda.paged_attention(q, *caches, batch)
    assert batch._repeats
    buffers.load(fda.Step([reserved(pool, range(2))]))
    with pytest.raises(ValueError, match=r"StepBuffers.batch\(\) after each load"):
        fda.paged_attention(q, *caches, batch)
    fda.paged_attention(q, *caches, buffers.batch())


def loaded(pool, like, step, **sizes):
    fda.StepBuffers(pool, like, **{"slots": 2, "tokens": 9, "length": 32, "drafts": 2} | sizes).load(step)


def drafted(sequence, parents=(-1, -1)):
    return fda.Step([sequence], drafts=[fda.DraftTree([5, 6], parents)])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p, s, c: fda.PagePool(4, 16, window=0), ValueError, "window is 0"),
        (lambda p, s, c: p.reserve(s, 0), ValueError, "tokens is 0"),
        (lambda p, s, c: p.reserve(s, drafts=1.0), TypeError, "drafts must be a whole number"),
        (lambda p, s, c: p.truncate(s, 0, c), ValueError, "length is 0, but must be from 1 to 3"),
        (lambda p, s, c: fda.PoolGroup([p]), TypeError, "one or more PagePools"),
        (lambda p, s, c: fda.PoolGroup(p, p), ValueError, "given twice"),
        (lambda p, s, c: fda.PoolGroup(p, fda.PagePool(4, 32)), ValueError, "must agree in page_size"),
        (lambda p, s, c: fda.PagePool(4, 16, window=8).reserve(s), ValueError, "fda.PoolGroup"),
        (lambda p, s, c: fda.Step([s]).batch(c[0], pool=fda.PagePool(4, 16)), ValueError, "pool must be one"),
        (lambda p, s, c: fda.DraftTree([1, 2], [-1]), ValueError, "2 token_ids, but 1 parents"),
        (lambda p, s, c: fda.DraftTree([1, 2], [1, -1]), ValueError, r"parents\[0\] is 1"),
        (lambda p, s, c: fda.Step([s], drafts=[7]), TypeError, r"drafts\[0\] must be a list"),
        (lambda p, s, c: fda.Step([s], [2], drafts=[[7]]), ValueError, "not in this step"),
        (lambda p, s, c: fda.Step([s], drafts=[[7] * 14]), ValueError, r"reserve\(drafts="),
        (lambda p, s, c: drafted(s).commit([[0, 1]], c), ValueError, "no path from the root"),
        (lambda p, s, c: drafted(s).commit([[0]]), TypeError, "caches must be a list"),
        (lambda p, s, c: drafted(s).commit([], c), ValueError, "1 ready sequences, but 0 paths"),
        (lambda p, s, c: drafted(s).match([1]), ValueError, "3 sampled_rows, but 1 tokens"),
        (lambda p, s, c: loaded(p, c[0], fda.Step([s, None, None])), ValueError, "slots=3"),
        (lambda p, s, c: loaded(p, c[0], fda.Step([s]), tokens=2), ValueError, "tokens=3"),
        (lambda p, s, c: loaded(p, c[0], drafted(s, None), length=4), ValueError, "length=5"),
        (lambda p, s, c: loaded(p, c[0], drafted(s)), ValueError, "trees=True and drafts=4"),
        (lambda p, s, c: loaded(fda.PagePool(4, 16), c[0], fda.Step([s])), ValueError, "another pool"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(caches, call, error, message):
    pool = fda.PagePool(4, PAGE)
    sequence = reserved(pool, [1, 2, 3])
    with pytest.raises(error, match=message):
        call(pool, sequence, caches)
    assert (pool.num_free, sequence.token_ids, sequence.num_cached) == (3, [1, 2, 3], 0)
