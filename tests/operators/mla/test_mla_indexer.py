"""select_top_k(): the scores, the exact choice and its ties.

docs/contributing/indexer.md explains the GPU's cases.
"""

import numpy as np
import pytest
from devices import BF16, FP16, FP32
from harness import batch_for, batch_of
from latents import IndexCase, cos_sin_table, finest_dtype, index_views, quantise_index, turned
from quantisation import FP8_VALUES, to_fp8
from steps import MIXED, Step

import fd_attention as fda
from fd_attention.runtime import frameworks

HOPPER_PRECISION = 2.0**-12  # of a score, since each of its fp8 products is summed in 14 bits


def scored_rows(case, q=None, every=1):
    """Each row with its scores, and the size of the largest one's terms."""
    step, (codes, scales) = case.step, index_views(case.cache)
    for seq in step.live():
        slots = step.slots(seq, np.arange(step.kv_lens[seq]))
        keys, rows = (
            FP8_VALUES.astype(FP32)[codes.view(np.uint8)[slots]],
            range(*step.cu_seqlens_q[seq : seq + 2]),
        )
        key_scales = scales[slots]
        for first in range(0, len(rows), 32 * every):
            some = list(rows[first : first + 32 * every : every])
            query, query_scales = quantise_index((case.q if q is None else q)[some])
            products = (query.astype(FP32).reshape(-1, 128) @ keys.T).reshape(len(some), -1, len(keys))
            for row, own, weights in zip(
                some, products, case.weights[some].astype(FP32) * query_scales, strict=True
            ):
                count = step.cached[seq] + row - rows.start + 1
                yield (
                    row,
                    (weights @ np.maximum(own, 0) * key_scales)[:count],
                    (abs(weights) @ abs(own) * key_scales).max(),
                )


def assert_best(device, case, chosen, q=None):
    __tracebackhide__ = True
    if device.kernels != "sm90":
        return case.assert_best(chosen, q)
    for row, scores, size in scored_rows(case, q):
        if len(scores) > chosen.shape[1]:
            assert scores[chosen[row]].min() >= np.delete(scores, chosen[row]).max() - HOPPER_PRECISION * size


class ExactCase(IndexCase):
    """Small whole numbers, which a GPU scores with no rounding, and so does a CPU with 2, 8, 32 or 128 heads.

    Many scores tie. The cache has NaN wherever it has no key.
    """

    def __init__(self, step, heads=32, dtype=BF16):
        self.step = step = Step.of(step)
        rng = np.random.default_rng(step.seed)
        self.q = rng.integers(-3, 4, (step.tokens, heads, 128), np.int8).astype(dtype)
        self.weights = rng.integers(-2, 4, (step.tokens, heads)).astype(FP32 if step.seed % 2 else dtype)
        self.q[step.cu_seqlens_q[-1] :] = np.nan
        self.cache = np.full((step.num_pages, step.page_size, 132), 0xFF, np.uint8)
        (codes, scales), small = index_views(self.cache), to_fp8(np.arange(-3.0, 4)).view(np.uint8)
        pool = small[rng.integers(7, size=(2**15, 128))]
        for seq in step.live():
            slots = step.slots(seq, np.arange(step.kv_lens[seq]))
            codes.view(np.uint8)[slots] = pool[rng.integers(len(pool), size=step.kv_lens[seq])]
            scales[slots] = rng.integers(8, 16, step.kv_lens[seq])

    def verify(self, chosen, q=None, every=1):
        __tracebackhide__ = True
        step, top_k = self.step, chosen.shape[1]
        for rows in (slice(step.cu_seqlens_q[-1], None), *map(step.rows, step.refused)):
            assert (chosen[rows] == -1).all()
        for row, scores, _ in scored_rows(self, q, every):
            cut = np.partition(scores, -top_k)[-top_k] if len(scores) > top_k else -np.inf
            above = np.flatnonzero(scores > cut)
            want = np.sort(np.append(above, np.flatnonzero(scores == cut)[: top_k - len(above)]))
            want = np.pad(want, (0, top_k - len(want)), constant_values=-1)
            assert np.array_equal(chosen[row], want), (
                f"{step.locate_row(row)}: {(chosen[row] != want).sum()} differ"
            )

    def check(self, device, top_k, every=1):
        __tracebackhide__ = True
        self.verify(self.run(device, top_k), every=every)


@pytest.mark.parametrize(("heads", "dtype"), [(1, None), (20, FP16), (32, BF16), (64, BF16), (128, BF16)])
@pytest.mark.parametrize("top_k", [1, 32])
def test_each_token_gets_its_best_keys(device, heads, dtype, top_k):
    case = IndexCase(Step(MIXED, 16, tokens=125), heads, dtype or finest_dtype(device))
    assert_best(device, case, case.run(device, top_k))


@pytest.mark.parametrize("heads", [8, 32, 128])
def test_the_choice_is_exact(device, heads):
    ExactCase(Step(MIXED, 16, tokens=125), heads).check(device, 33)


def test_a_long_row_gets_the_same_keys_from_any_number_of_workers(device, monkeypatch):
    case = IndexCase([(9000, 1), (2047, 2)], 32)
    want = case.run(device, 2048)
    assert_best(device, case, want)
    for workers in ("1", "7"):
        monkeypatch.setenv("FDA_MAX_SMS" if device.is_gpu else "FDA_NUM_THREADS", workers)
        assert np.array_equal(case.run(device, 2048), want)


@pytest.mark.parametrize("heads", [20, 64, 128])
def test_a_tokens_choice_does_not_depend_on_its_step(device, heads):
    """The keys differ so little that the last bits of their scores decide."""
    whole, rng = IndexCase([(1500, 19)], heads), np.random.default_rng(0)
    whole.store(
        0,
        np.where(rng.random((1519, 128)) < 0.02, 2.0**-9, 0)
        + rng.standard_normal(128) * (np.arange(128) % 2),
    )
    want, q, weights, pages = whole.run(device, 700), whole.q, whole.weights, whole.step.pages
    for first, count in [(0, 1), (1, 2), (3, 3), (6, 5), (11, 8)]:
        whole.step = Step([(0, 0), (1500 + first, count)])
        whole.step.block_tables = np.concatenate([pages, pages])
        whole.q, whole.weights = q[first : first + count], weights[first : first + count]
        assert np.array_equal(whole.run(device, 700), want[first : first + count])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("short_table", [False, True])
def test_queries_turn_at_their_positions(device, interleaved, short_table):
    case = IndexCase([(150, 4), (0, 40)], 4, finest_dtype(device))
    table = cos_sin_table(154).astype(case.q.dtype if short_table else FP32)
    chosen = case.run(device, 16, cos_sin=device.tensor(table), interleaved=interleaved)
    q = turned(case.q, case.step.new_tokens()[1], table.astype(FP32), neox=not interleaved)
    assert_best(device, case, chosen, q)


@pytest.mark.parametrize("weight", [1, -1])
def test_the_lower_position_wins_a_tie(device, weight):
    """Keys that the ReLU drops score 0 or -0, and the others all score the same."""
    case = IndexCase([(499, 1)], 1)
    case.q[:], case.weights[:] = 1, weight
    best = np.arange(500) % 50 == 7
    case.store(0, np.where(best, weight, -weight)[:, None] * np.ones(128))
    assert case.run(device, 4)[0].tolist() == [7, 57, 107, 157]
    assert case.run(device, 13)[0].tolist() == [0, 1, 2, *np.flatnonzero(best)]


def test_a_short_row_takes_every_key_without_scoring_any(device):
    case = IndexCase([(6, 2)])
    case.cache[:], case.q[:] = 0xFF, np.nan
    assert case.run(device, 8).tolist() == [[*range(7), -1], [*range(8)]]


def test_the_result_goes_into_out(device):
    case, out = IndexCase([(30, 2)]), device.tensor(np.zeros((4, 8), np.int32))
    want = case.run(device, 8)
    case.run(device, 8, out=out[:2])
    assert np.array_equal(device.numpy(out), np.concatenate([want, 0 * want]))


def test_one_batch_replays_with_other_lengths(device):
    all_lengths = [[(1, 2)] * 3, [(900, 1), (0, 0), (60, 7)], [(0, 0)] * 3, [(63, 1), (64, 1), (300, 6)]]
    first, *others = (
        ExactCase(Step(lengths, tokens=8, width=15, num_pages=18, seed=2 * seed))
        for seed, lengths in enumerate(all_lengths)
    )
    assert_replays(device, first, others, 64)


def assert_replays(device, first, others, top_k, every=1):
    t = first.upload(device)
    batch = batch_of(t)
    replay = device.capture(  # as three layers do
        lambda: [first.launch(t, batch, top_k) for _ in range(3)]
    )
    for case in others:
        case.load_into(device, t)
        chosen, *later = map(device.numpy, replay())
        batch.check()
        case.verify(chosen, every=every)
        assert all(np.array_equal(layer, chosen) for layer in later)


@pytest.mark.parametrize(
    ("heads", "dtype"), [(1, BF16), (33, FP16), (64, BF16), (65, BF16), (127, FP16)], ids=str
)
def test_groups_of_every_size_end_anywhere_in_a_tile(gpu, heads, dtype):
    ends = [edge + offset for edge in (80, 128, 192) for offset in (-1, 0, 1, 2)]
    ExactCase(
        Step([(end - new, new) for end in ends for new in range(1, 10)], 16, seed=heads), heads, dtype
    ).check(gpu, 75)


@pytest.mark.parametrize("sms", [1, 78])
@pytest.mark.parametrize("page_size", [16, 32, 128, 1024])
def test_any_page_size_and_number_of_sms(gpu, monkeypatch, page_size, sms):
    monkeypatch.setenv("FDA_MAX_SMS", str(sms))
    ExactCase(Step([(9000, 1), (17, 3), (0, 0), (5000, 7), (90, 30)], page_size), 64).check(gpu, 100)


@pytest.mark.parametrize("sequences", [200, 1500])
def test_many_ragged_decodes(gpu, sequences):
    lengths = np.random.default_rng(0).integers((0, 0), (120_000 // sequences, 3), (sequences, 2))
    ExactCase(Step(map(tuple, lengths), 16), 8).check(gpu, 20)


@pytest.mark.parametrize("top_k", [1, 2048, 4095, 4097, 65_536])
def test_any_top_k(gpu, top_k):
    ExactCase([(70_000, 2), (top_k - 1, 3)], 8).check(gpu, top_k)


@pytest.mark.parametrize("top_k", [2048, 5000])
@pytest.mark.parametrize("scores", ["equal", "close", "rising", "falling"])
def test_scores_that_the_first_digits_do_not_tell_apart(gpu, scores, top_k):
    case = ExactCase([(20_000, 1)], 1)
    case.q[:], case.weights[:], (codes, scales) = 1, 1, index_views(case.cache)
    slots, steps = case.step.slots(0, np.arange(20_001)), np.arange(20_001)
    steps = {"equal": 0, "close": steps * 7919 % 50, "rising": steps, "falling": 30_000 - steps}[scores]
    codes[slots], scales[slots] = 1, 1 + steps * 2.0**-23
    case.check(gpu, top_k)


def test_a_million_keys(gpu):
    ExactCase([(2**20 + 77, 2)], 4).check(gpu, 2048)


def test_scores_that_outgrow_the_scratch_go_in_waves(gpu):
    """And the same graph then takes a step that fits, and more waves."""
    decodes = [(3000, 1), (10, 1), (40_000, 2)]
    long, short, longer = (
        ExactCase(Step([*decodes, chunk, *decodes], tokens=1600, width=800, num_pages=2300), 2)
        for chunk in [(33_000, 1500), (3000, 50), (45_000, 1590)]
    )
    assert_replays(gpu, short, [long, short, longer], 2048, every=3)


@pytest.mark.parametrize(("heads", "top_k", "sms"), [(64, 2048, 1000), (128, 4500, 5)])
def test_waves_with_many_heads(gpu, monkeypatch, heads, top_k, sms):
    monkeypatch.setenv("FDA_MAX_SMS", str(sms))
    ExactCase([(50_000, 1100)], heads).check(gpu, top_k, every=53)


@pytest.mark.parametrize("keys", [2**17, 2**20, 2**22])
def test_scratch_does_not_grow_with_the_context(gpu, monkeypatch, keys):
    sizes, empty = [], frameworks.empty
    monkeypatch.setattr(frameworks, "empty", lambda *args: sizes.append(np.prod(args[1])) or empty(*args))
    ExactCase(Step([(300, 9)], tokens=8192, width=keys // 64), 1).check(gpu, 64)
    assert 100 << 20 < sum(sizes) < 200 << 20


@pytest.mark.parametrize(("name", "index", "value"), [("block_tables", (2, 1), -1), ("kv_lens", 2, 2**30)])
def test_a_refused_sequence_has_no_keys_and_spoils_no_other(gpu, name, index, value):
    case = ExactCase(Step(MIXED, tokens=125))
    getattr(case.step, name)[index] = value
    case.step.refused.add(2)
    t = case.upload(gpu)
    batch = batch_of(t)
    case.verify(gpu.numpy(fda.select_top_k(t.q, t.weights, t.cache, batch, top_k=16)))
    with pytest.raises(ValueError, match="sequence 2 "):
        batch.check()


def test_a_query_of_nan_still_gets_distinct_keys(gpu):
    case = ExactCase([(6000, 3)])
    case.q[0], case.weights[1], case.weights[2] = np.nan, np.nan, -np.inf
    chosen = case.run(gpu, 100)
    assert (np.diff(chosen) > 0).all() and chosen.min() >= 0 and (chosen.max(1) <= 6000 + np.arange(3)).all()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: {"top_k": 0}, "top_k is 0"),
        (lambda t: {"weights": t["weights"][:, :8]}, "weights has shape"),
        (lambda t: {"q": t["q"][:, :, :64]}, "q has shape"),
        (lambda t: {"index_cache": t["index_cache"][:, ::2]}, "each page must be dense"),
    ],
)
def test_bad_input_is_refused_by_name(cpu, change, words):
    case = IndexCase([(5, 3)])
    given = {
        "q": cpu.tensor(case.q),
        "weights": cpu.tensor(case.weights),
        "index_cache": cpu.tensor(case.cache),
    }
    with pytest.raises(ValueError, match=words):
        fda.select_top_k(**given | {"top_k": 4} | change(given), batch=batch_for(cpu, case.step))
