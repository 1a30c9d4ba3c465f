"""Forks, truncation, accepted trees and swaps move every byte of a token, in every kind of cache."""

import numpy as np
import pytest
from assertions import assert_same_bits
from devices import BF16, FP32
from latents import index_views
from pools import computed, reserved
from quantisation import FP8

import fd_attention as fda
from fd_attention.operators import copy
from fd_attention.runtime import native

PAGES, PAGE = 12, 16
KINDS = {  # each one's dtype and shape, without pages
    "plain": (BF16, 2, PAGE, 64),
    "narrow": (BF16, 3, PAGE, 8),
    "fp8": (FP8, 2, PAGE, 64),
    "int4": (np.uint8, 1, PAGE, 16),
    "scales": (FP32, 2, PAGE),
    "half_scales": (BF16, PAGE, PAGE),
    "token_major": (BF16, PAGE, 2, 64),
    "latent": (BF16, PAGE, 576),
    "fp8_ds_mla": (np.uint8, 1, PAGE, 656),
    "index": (np.uint8, PAGE, 132),
}


class Model:
    def __init__(self, device):
        self.device, self.pool, self.owned = device, fda.PagePool(PAGES, PAGE), {}
        self.scramble()
        self.caches = [self.view(kind, tensor) for kind, tensor in self.owned.items()]

    def view(self, kind, tensor):
        return self.device.framework.swapaxes(tensor, 1, 2) if kind == "token_major" else tensor

    def scramble(self, seed=0):
        rng = np.random.default_rng(seed)
        for kind, (dtype, *shape) in KINDS.items():
            size = np.dtype(dtype).itemsize
            array = rng.integers(0, 64, (PAGES, *shape[:-1], shape[-1] * size), np.uint8).view(dtype)
            if kind in self.owned:
                self.device.assign(self.owned[kind], array)
            else:
                self.owned[kind] = self.device.tensor(array)

    def slots(self):
        """Each slot's bytes over all the caches: [pages, page_size, bytes]."""
        parts = []
        for kind, tensor in self.owned.items():
            array = self.device.numpy(tensor)
            for x in index_views(array) if kind == "index" else [array]:
                x = x.swapaxes(1, 2) if "scales" in kind or (x.ndim == 4 and kind != "token_major") else x
                parts.append(np.ascontiguousarray(x).reshape(PAGES, PAGE, -1).view(np.uint8))
        return np.concatenate(parts, -1)

    def tokens(self, sequence, count=None):
        pages = self.slots()[list(sequence._rows[0].pages)]
        return pages.reshape(-1, pages.shape[-1])[: count or sequence.num_cached]


@pytest.fixture
def model(device):
    return Model(device)


@pytest.fixture
def launches(monkeypatch):
    binding, calls = native.binding(), []
    move = binding.move_tokens
    monkeypatch.setattr(binding, "move_tokens", lambda *args: (calls.append(args), move(*args)))
    return calls


def test_a_fork_gets_the_cached_part_of_the_last_page_in_one_launch_and_nothing_else_changes(model, launches):
    parent, want = computed(model.pool, range(21)), model.slots()
    fork = model.pool.fork(parent, [model.caches[:3], None, model.caches, model.caches[0]])
    want[fork.pages[1], :5] = want[parent.pages[1], :5]
    assert_same_bits(model.slots(), want)
    assert (fork.pages[0], len(launches)) == (parent.pages[0], 1) and fork.pages[1] != parent.pages[1]


def test_truncation_into_a_shared_page_copies_it(model):
    parent = computed(model.pool, range(40))
    fork, want = model.pool.fork(parent, model.caches), model.tokens(parent)
    model.pool.truncate(fork, 19, model.caches)
    assert_same_bits(model.tokens(fork), want[:19])
    assert fork.pages[1] not in parent.pages and model.pool.num_free == PAGES - 4


def test_accepted_paths_move_into_place_across_pages_in_one_launch(model, launches):
    sequences = [computed(model.pool, [slot] * length) for slot, length in enumerate((13, 30))]
    for sequence in sequences:
        sequence.append(9)
        model.pool.reserve(sequence, drafts=6)
    tree, paths = fda.DraftTree(range(6), [-1, -1, 1, 2, 3, 0]), [[1, 2, 3, 4], [0, 5]]
    step = fda.Step(sequences, drafts=[tree, tree])
    want = [
        model.tokens(s, len(s) + 6)[[*range(len(s)), *(len(s) + node for node in path)]]
        for s, path in zip(sequences, paths, strict=True)
    ]
    step.commit(paths, [model.caches, model.caches])
    for sequence, rows in zip(sequences, want, strict=True):
        assert_same_bits(model.tokens(sequence), rows)
    assert len(launches) == 1


@pytest.mark.parametrize("staging_bytes", [1, 100_000, copy.STAGING_BYTES])
def test_a_swapped_sequence_returns_whole_to_a_cache_that_has_been_overwritten(
    model, monkeypatch, staging_bytes
):
    monkeypatch.setattr(copy, "STAGING_BYTES", staging_bytes)
    sequence = computed(model.pool, range(75))
    want = model.tokens(sequence)
    model.pool.swap_out(sequence, model.caches)
    assert (model.pool.num_free, sequence.pages, sequence.is_swapped) == (PAGES, [], True)

    model.pool.reserve(other := fda.PagedSequence([7] * PAGE * PAGES))
    model.scramble(1)
    model.pool.release(other)
    model.pool.swap_in(sequence, model.caches)
    sequence.append(1)
    assert fda.Step([sequence]).positions.tolist() == [75] and not sequence.is_arriving
    assert_same_bits(model.tokens(sequence), want)


def test_a_swap_brings_back_only_the_pages_that_are_no_longer_on_offer(model):
    sequence = computed(model.pool, range(75))
    want, pages = model.tokens(sequence), sequence.pages
    model.pool.swap_out(sequence, model.caches)
    model.pool.reserve(other := fda.PagedSequence([7] * PAGE * (PAGES - 2)))
    model.pool.release(other)
    model.scramble(1)
    want[:32] = model.slots()[pages[:2]].reshape(32, -1)
    model.pool.swap_in(sequence, model.caches)
    sequence._wait_for_arrival()
    assert_same_bits(model.tokens(sequence), want)


def test_a_swap_follows_the_queued_work_and_blocks_neither_the_host_nor_later_work(gpu):
    pool, cache = fda.PagePool(1024, 64), gpu.uninitialised((1024, 8, 64, 1024))  # 1 GiB
    pool.reserve(sequence := fda.PagedSequence([1] * 64 * 1024))
    fda.Step([sequence]).commit()
    for _ in range(2):  # the first round loads the kernel and pins the memory
        gpu.synchronize()
        gpu.delay()
        cache[:] = 3
        pool.swap_out(sequence, [cache])
        ((copying, _),) = pool._ledger._busy
        assert gpu.numpy(cache[:1, 0, 0, 0]) == 3  # waits for the compute stream
        ran_beside = not copying.is_done()
        pool.reserve(other := fda.PagedSequence([2] * 64 * 1024))
        cache[:] = 5
        pool.release(other)
        pool.swap_in(sequence, [cache])
        was_arriving = sequence.is_arriving
        sequence._wait_for_arrival()
        assert (cache == 3).all()
    assert ran_beside and was_arriving


@pytest.mark.parametrize(
    ("caches", "error", "message"),
    [
        (lambda c: c[0], TypeError, "must be a list of tensors"),
        (lambda c: [None], ValueError, "caches is empty"),
        (lambda c: [c[0], 0.5], TypeError, "Paddle or torch tensor"),
        (lambda c: [[c[1], c[0][1:]]], ValueError, r"caches\[0\]\[1\] has shape \[11, 2, 16, 64\]"),
        (lambda c: [c[0][:, :, :8]], ValueError, "the pool needs"),
        (lambda c: [c[0][..., ::2]], ValueError, "dense last axis"),
        (lambda c: [c[0], c[0][..., :8]], ValueError, "overlap"),
    ],
)
def test_bad_caches_are_refused_even_where_nothing_would_be_copied(best_cpu, caches, error, message):
    model = Model(best_cpu)
    sequence, pool, bad = computed(model.pool, range(32)), model.pool, caches(model.caches)
    for use in (pool.fork, pool.swap_out, lambda s, c: pool.truncate(s, 16, c)):
        with pytest.raises(error, match=message):
            use(sequence, bad)
    assert (sequence.num_cached, pool.num_free) == (32, PAGES - 2)


def test_a_swapped_sequence_takes_only_its_own_kind_of_caches_or_a_release(best_cpu):
    model = Model(best_cpu)
    sequence, pool = computed(model.pool, range(20)), model.pool
    with pytest.raises(ValueError, match="not swapped out"):
        pool.swap_in(sequence, model.caches)
    pool.swap_out(sequence, model.caches)
    sequence.append(1)
    for use in (pool.reserve, lambda s: pool.fork(s, model.caches), lambda s: fda.Step([s])):
        with pytest.raises(ValueError, match=r"swap_in\(\)"):
            use(sequence)
    with pytest.raises(ValueError, match="differ in number, shape or dtype"):
        pool.swap_in(sequence, model.caches[1:])
    pool.release(sequence)
    assert (sequence.is_swapped, sequence.num_cached, pool.reserve(sequence)) == (False, 0, 16)


@pytest.mark.parametrize(
    ("page_size", "shape", "copied"),
    [
        (256, (2, 256), np.s_[:, :139]),
        (512, (2, 512), np.s_[:, :139]),
        (256, (64, 256), np.s_[:34]),
        (512, (4, 512), np.s_[:1]),
        (1024, (1024, 1024), np.s_[:139]),
        (2048, (2048, 2048), np.s_[:139]),
    ],
    ids=["scales_256", "scales_512", "entries_256", "entries_512", "pending_1024", "pending_2048"],
)
def test_scales_and_rows_as_wide_as_a_page_are_told_apart(device, page_size, shape, copied):
    pool, want = fda.PagePool(2, page_size), np.random.default_rng(0).random((2, *shape), FP32)
    keys, cache = device.tensor(np.zeros((2, 2, page_size, 16), np.uint8)), device.tensor(want.copy())
    parent = computed(pool, range(139))
    fork = pool.fork(parent, [keys, cache])
    want[fork.pages[0]][copied] = want[parent.pages[0]][copied]
    assert_same_bits(device.numpy(cache), want)


def test_entries_that_cannot_be_told_from_scales_are_refused(best_cpu):
    pool, keys = fda.PagePool(2, 512), best_cpu.tensor(np.zeros((2, 4, 512, 16), np.uint8))
    scales, entries = (best_cpu.tensor(np.zeros((2, 4, 512), FP32)) for _ in range(2))
    with pytest.raises(ValueError, match=r"caches\[1\] .* may be scales by token or compressed entries"):
        pool.fork(computed(pool, range(139)), [keys, scales, entries])


@pytest.mark.parametrize("shape", [(4, 256, 32), (2, 256, 64)], ids=["by_head", "by_channel"])
def test_scales_beside_a_whole_fused_cache_are_not_taken_for_entries(best_cpu, shape):
    pool, fused = fda.PagePool(2, 256), best_cpu.tensor(np.zeros((2, *shape), np.uint8))
    scales = [best_cpu.tensor(np.zeros((2, 2, 256), FP32)) for _ in "kv"]
    with pytest.raises(ValueError, match="List a fused cache as its keys and its values"):
        pool.fork(computed(pool, range(139)), [fused, scales])


def test_a_token_major_cache_is_not_taken_for_summaries(best_cpu):
    pool, shapes = fda.PagePool(2, 64), ((2, 2, 64, 8), (2, 64, 2, 8))
    with pytest.raises(ValueError, match=r"caches\[1\] has shape \[2, 64, 2, 8\], but the pool needs"):
        pool.fork(computed(pool, range(5)), [best_cpu.tensor(np.zeros(shape, BF16)) for shape in shapes])


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_later_layer_s_token_major_cache_is_known_too(best_cpu, as_on_a_gpu):
    pool, owned = (
        fda.PagePool(2, PAGE),
        [best_cpu.tensor(np.zeros((2, PAGE, PAGE, 8), BF16)) for _ in range(4)],
    )
    views = [best_cpu.framework.swapaxes(x, 1, 2) for x in owned]
    step, rows = fda.Step([parent := reserved(pool, range(5))]), best_cpu.tensor(np.ones((5, PAGE, 8), BF16))
    (batch := step.batch(views[0]))._keeps_plans = as_on_a_gpu
    for layer in (views[:2], views[2:]):
        fda.write_cache(rows, rows, *layer, batch)
    step.commit()
    with pytest.raises(ValueError, match=r"caches\[2\] has strides"):
        pool.fork(parent, views[:2] + owned[2:])


def test_a_token_major_cache_with_as_many_heads_as_slots_is_copied_only_as_the_layers_see_it(best_cpu):
    pool, owned = fda.PagePool(2, PAGE), [best_cpu.tensor(np.zeros((2, PAGE, PAGE, 8), BF16)) for _ in "kv"]
    views, rows = [best_cpu.framework.swapaxes(x, 1, 2) for x in owned], np.ones((5, PAGE, 8), BF16)
    step = fda.Step([parent := reserved(pool, range(5))])
    fda.write_cache(best_cpu.tensor(rows), best_cpu.tensor(rows), *views, step.batch(views[0]))
    step.commit()
    with pytest.raises(ValueError, match="list the view that they take"):
        pool.fork(parent, owned)
    page = pool.fork(parent, views).pages[0]
    assert_same_bits(best_cpu.numpy(owned[0])[page, :5], rows)


def test_a_group_refuses_one_pools_caches_in_anothers_list(best_cpu):
    group = fda.PoolGroup(fda.PagePool(2, PAGE), fda.PagePool(2, PAGE, window=8))
    full, near = ([best_cpu.tensor(np.zeros((2, 1, PAGE, 8), BF16)) for _ in "kv"] for _ in range(2))
    step, rows = fda.Step([parent := reserved(group, range(5))]), best_cpu.tensor(np.ones((5, 1, 8), BF16))
    for pool, own in zip(group.pools, (full, near), strict=True):
        fda.write_cache(rows, rows, *own, step.batch(own[0], pool=pool))
    step.commit()
    for caches in ([near, full], [full + near, near]):
        with pytest.raises(ValueError, match="is another pool's cache"):
            group.fork(parent, caches)
    group.fork(parent, [full, near])
