"""mla_attention(), dense and sparse, against the float64 reference.

A GPU works in tiles of 64 rows (token * heads + head) by 64 keys. It cuts the step into equal shares for its
SMs, and merges the rows that this splits. test_mla_gpu.py has the larger steps that reach each case of that.
"""

import contextlib

import numpy as np
import pytest
from assertions import assert_same_bits
from devices import BF16, FP16, FP32
from harness import CALLER, batch_of, slots_batch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from latents import (
    FORMATS,
    FP8_SCALE,
    LatentCase,
    cos_sin_table,
    fastdeploy_indices,
    finest_dtype,
    positions_of,
)
from prefixes import random_prefixes
from quantisation import FP8
from steps import MIXED, Step

import fd_attention as fda
from fd_attention.operators.mla import operators


@pytest.mark.parametrize("top_k", [None, 70])
@pytest.mark.parametrize("format", FORMATS)
def test_a_mixed_step_with_padding_is_right_from_every_cache(device, format, top_k):
    LatentCase(Step(MIXED, tokens=125), 8, format, top_k=top_k).check(device)


@pytest.mark.parametrize("top_k", [None, 40])
@pytest.mark.parametrize("heads", [1, 8, 16, 20, 64, 96, 127, 128])
def test_any_number_of_heads_runs(device, heads, top_k):
    LatentCase([(130, 1), (62, 3), (0, 2)], heads, top_k=top_k).check(device)


@pytest.mark.parametrize("top_k", [None, 2100])
def test_long_rows_have_the_same_bits_with_any_number_of_threads(cpu, monkeypatch, top_k):
    case = LatentCase([(9000, 1), (1022, 4), (2047, 1), (5, 1)], 8, "fp8_ds_mla", FP32, top_k)
    want = case.check(cpu)
    for threads in ("1", "3"):
        monkeypatch.setenv("FDA_NUM_THREADS", threads)
        for got, wanted in zip(case.run(cpu), want, strict=True):
            assert_same_bits(got, wanted)


def test_an_invariant_token_has_the_same_bits_as_prefill_draft_and_decode(device):
    case = LatentCase([(1000, 60)], 12, dtype=finest_dtype(device))
    want, q, pages = case.run(device, invariant=True), case.q, case.step.pages
    for first, count in [(0, 37), (22, 4), (23, 1), (24, 1), (59, 1)]:
        case.step, case.q = Step([(1000 + first, count)]), q[first : first + count]
        case.step.block_tables = pages
        for got, wanted in zip(case.run(device, invariant=True), want, strict=True):
            assert_same_bits(got, wanted[first : first + count])


def test_a_row_of_no_indices_is_zero(device):
    case = LatentCase([(40, 3)], top_k=1500)
    case.indices[1], case.indices[2, :1100] = -1, -1
    out, lse = case.check(device)
    assert not out[1].any() and np.isneginf(lse[1]).all() and out[2].any()


@pytest.mark.parametrize("top_k", [None, 4])
@pytest.mark.parametrize("lengths", [[], [(0, 0)], [(7, 0), (0, 0)]])
@pytest.mark.parametrize("tokens", [0, 2])
def test_a_step_of_empty_sequences_is_zeros(device, lengths, tokens, top_k):
    out, _ = LatentCase(Step(lengths, tokens=tokens), top_k=top_k).check(device)
    assert out.shape == (tokens, 16, 512) and not out.any()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("dtype", "size_log2"), [(BF16, -60), (BF16, 60), (FP16, -9), (FP16, 12)], ids=str)
def test_latents_may_be_tiny_or_huge(device, format, dtype, size_log2):
    case = LatentCase([(70, 2)], 4, format, dtype, size=2.0**size_log2)
    keys = case.keys(0)
    keys[3], keys[5, 128:256] = 0, 0  # whose scales in fp8_ds_mla are the least that there are
    case.store(0, keys)
    case.check(device)


def test_an_fp8_cache_may_have_its_own_dtype_and_a_tensor_for_its_scale(device):
    case = LatentCase([(70, 2)], format="fp8")
    want = case.run(device)[0]
    case.cache = case.cache.view(FP8)
    for dtype in (FP32, BF16):
        assert_same_bits(case.run(device, k_scale=device.tensor(np.array([FP8_SCALE], dtype)))[0], want)


def test_the_result_may_overwrite_its_query(device):
    case = LatentCase([(1100, 20), (3, 1)])
    t = case.upload(device)
    case.launch(t, batch_of(t), out=t.q[:, :, :512])
    assert_same_bits(device.numpy(t.q)[:, :, :512], case.run(device)[0])


@pytest.mark.parametrize("top_k", [None, 90])
@pytest.mark.parametrize("format", FORMATS)
def test_every_tensor_may_be_a_view(device, format, top_k):
    """Heads come before tokens in q and out, as a batched matrix product leaves them."""
    case = LatentCase(Step([(300, 1), (60, 9)], 32, tokens=11), 20, format, top_k=top_k)
    t, width = case.upload(device), case.cache.shape[2]
    t.q = device.tensor(np.tile(case.q.swapaxes(0, 1), 2)).swapaxes(0, 1)[:, :, 576:]
    t.cache = device.tensor(np.tile(case.cache, (1, 2, 2)))[:, 32:, :width]
    if top_k:
        t.indices = device.tensor(np.pad(case.indices, [(0, 0), (1, 2)], constant_values=-7))[:, 1:-2]
    whole = device.tensor(np.ones((20, 11, 520), BF16))
    case.launch(t, batch_of(t), out=whole.swapaxes(0, 1)[:, :, 8:])
    beside, out = np.split(device.numpy(whole).swapaxes(0, 1), [8], -1)
    assert_same_bits(out, case.run(device)[0])
    assert (beside == 1).all()


@settings(max_examples=15, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    lengths=st.lists(st.tuples(st.integers(0, 150), st.integers(0, 12)), max_size=4),
    page_size=st.sampled_from([16, 64, 256]),
    heads=st.integers(1, 50),
    format=st.sampled_from(FORMATS),
    dtype=st.sampled_from([BF16, FP16, FP32]),
    top_k=st.none() | st.integers(1, 140),
)
def test_any_step_is_right(device, lengths, page_size, heads, format, dtype, top_k):
    dtype = finest_dtype(device) if dtype == FP32 else dtype
    LatentCase(Step(lengths, page_size), heads, format, dtype, top_k).check(device)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.long] * (seed >= 6)) for seed in range(60)]
)
def test_any_step_with_shared_pages_is_right(device, monkeypatch, seed):
    rng = np.random.default_rng(seed)

    def of(*choices):
        return choices[rng.integers(len(choices))]

    monkeypatch.setenv("FDA_SHARE_PREFIXES", of("always", "always", "always", "auto"))
    others = [(of(0, 70, 300), of(0, 1, 12)) for _ in range(of(0, 1, 2))]
    lengths, shared = random_prefixes(rng, others, of(2, 3, 5, 7))
    tokens = sum(new for _, new in lengths) + of(0, 3)
    step = Step(lengths, of(16, 48, 64, 256), tokens=tokens, seed=seed, shared=shared)
    heads, dtype = of(1, 5, 8, 16, 16, 20, 50, 128), of(BF16, FP16, finest_dtype(device))
    case = LatentCase(step, heads, of(*FORMATS), dtype, top_k=of(*[None] * 7, 90))
    case.check(device, invariant=rng.random() < 0.1)


@pytest.mark.parametrize("index", [41, 64, 2**31 - 1, -2, -(2**31)])
def test_an_index_outside_its_sequence_is_refused(device, index):
    case = LatentCase([(100, 1), (40, 1)], top_k=8)
    case.indices[1, 5] = -1
    t = case.upload(device)
    batch, spoilt = batch_of(t), case.indices.copy()
    spoilt[1, 5] = index
    device.assign(t.indices, spoilt)
    outcome = "counted as -1" if device.is_gpu else "Nothing was written"
    with pytest.raises(ValueError, match=f"sequence 1 .* neither -1 nor one of its keys.*{outcome}"):
        case.verify(device, t, case.launch(t, batch))
        batch.check()
    batch.check()


def test_what_the_write_refuses_for_its_rope_table_is_not_attended(device):
    case = LatentCase([(10, 2), (39, 2)])
    case.step.refused.add(1)
    t, table = case.upload(device), device.tensor(cos_sin_table(40))
    batch, rows = batch_of(t), t.q[:, 0]
    with contextlib.nullcontext() if device.is_gpu else pytest.raises(ValueError, match="RoPE table"):
        fda.write_mla_cache(rows[:, :512], rows[:, 512:], device.tensor(case.cache), batch, cos_sin=table)
    with pytest.raises(ValueError, match=r"sequence 1 .* RoPE table"):
        case.verify(device, t, case.launch(t, batch))
        batch.check()


@pytest.mark.parametrize("top_k", [None, 100])
def test_one_batch_replays_with_other_lengths_and_indices(device, top_k):
    all_lengths = [[(1, 2)] * 3, [(900, 1), (0, 0), (60, 7)], [(0, 0)] * 3, [(63, 1), (64, 1), (300, 4)]]
    first, *others = (
        LatentCase(Step(lengths, tokens=8, width=15, num_pages=18, seed=seed), 20, top_k=top_k)
        for seed, lengths in enumerate(all_lengths)
    )
    t = first.upload(device)
    batch = batch_of(t)
    replay = device.capture(lambda: [first.launch(t, batch) for _ in range(2)])  # as two layers do
    for case in others:
        case.load_into(device, t)
        layers = [list(map(device.numpy, results)) for results in replay()]
        batch.check()
        for eager, *replayed in zip(case.check(device), *layers, strict=True):
            for got in replayed:
                assert_same_bits(got, eager, "a replay beside an eager run")


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda c: {"q": c.q[..., :512]}, ValueError, r"q has shape \[3, 16, 512\]"),
        (lambda c: {"q": c.q.repeat(9, 1)}, ValueError, "144 heads"),
        (lambda c: {"cache": c.cache.astype(FP16)}, TypeError, "latent_cache has dtype float16"),
        (lambda c: {"cache": c.cache[:, :24]}, ValueError, "page_size of 24"),
        (lambda c: {"cache": c.cache[:, None]}, ValueError, "latent_cache has shape"),
        (lambda c: {"indices": c.indices[:2]}, ValueError, "indices has shape"),
        (lambda c: {"indices": c.indices[:, :0]}, ValueError, "indices has 0"),
        (lambda c: {"indices": c.indices.astype(np.int64)}, TypeError, "indices has dtype int64"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(cpu, change, error, words):
    case = LatentCase([(5, 3)], top_k=4)
    vars(case).update(change(case))
    with pytest.raises(error, match=words):
        case.run(cpu)


@pytest.mark.parametrize(("format", "k_scale"), [("plain", 2.0), ("fp8_ds_mla", 2.0), ("fp8", 0.0)])
def test_a_scale_that_cannot_apply_is_refused(cpu, format, k_scale):
    with pytest.raises(ValueError, match="k_scale"):
        LatentCase([(5, 3)], format=format).run(cpu, k_scale=k_scale)


def test_a_gpu_refuses_float32(gpu):
    with pytest.raises(TypeError, match="q has dtype float32"):
        LatentCase([(5, 3)], dtype=FP32).run(gpu)


@pytest.mark.parametrize("format", FORMATS)
def test_a_gather_gives_each_live_sequences_keys(device, format):
    case = LatentCase([(70, 5), (9, 0), (0, 3)], format=format, dtype=finest_dtype(device))
    batch = slots_batch(device, case.step, key_starts=device.tensor(np.int32([0, 75, 84])), key_rows=90)
    k_scale = FP8_SCALE if format == "fp8" else None
    got = operators.gather(CALLER, device.tensor(case.q), device.tensor(case.cache), batch, k_scale)
    want = np.zeros((90, 576), np.float32)
    want[:75], want[84:87] = case.keys(0), case.keys(2)
    assert_same_bits(device.numpy(got), want.astype(case.q.dtype))


def test_rows_and_slots_become_positions(device):
    case = LatentCase(Step([(200, 1), (0, 30), (0, 0), (70, 3)], tokens=36), top_k=50)
    got = positions_of(device, case, fastdeploy_indices(case), slots_batch(device, case.step))
    assert np.array_equal(got[:34], case.indices[:34]) and (got[34:] == -1).all()


@pytest.mark.parametrize(
    "wrong", ["neighbour's row", "neighbour's slot", "past the end", "no page", "negative"]
)
def test_a_row_or_slot_that_is_not_the_sequences_is_refused(device, wrong):
    case = LatentCase([(200, 1), (0, 30), (70, 1)], top_k=5)
    indices, pages = fastdeploy_indices(case), case.step.pages
    row, index = {
        "neighbour's row": (1, 31),
        "neighbour's slot": (31, pages[0, 1] * 64),
        "past the end": (31, pages[2, 1] * 64 + 7),
        "no page": (31, case.step.num_pages * 64),
        "negative": (31, -2),
    }[wrong]
    indices[row, 2], case.indices[row, 2], batch = index, -1, slots_batch(device, case.step)
    with pytest.raises(ValueError, match=f"sequence {1 + (row > 1)} .* one of its keys"):
        assert np.array_equal(positions_of(device, case, indices, batch), case.indices)
        batch.check()
