"""mla_attention(), dense and sparse, against the float64 reference."""

import numpy as np
import pytest
from cases import CALLER, MIXED, Step, assert_same_bits
from devices import BF16, FP16, FP32
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from latents import FORMATS, FP8_SCALE, SCALE, LatentCase, batch_for, decode_latents
from quantisation import FP8

import fd_attention as fda
from fd_attention.core.batch import AdapterBatch
from fd_attention.core.mla import operations
from fd_attention.core.plan import Lengths, LengthsForm, Metadata


@pytest.mark.parametrize("top_k", [None, 70])
@pytest.mark.parametrize("format", FORMATS)
def test_a_mixed_step_with_padding_is_right_from_every_cache(cpu, format, top_k):
    LatentCase(Step(MIXED, tokens=125), 8, format, top_k=top_k).check(cpu)


@pytest.mark.parametrize("top_k", [None, 40])
@pytest.mark.parametrize("heads", [1, 8, 16, 20, 64, 127, 128])
def test_any_number_of_heads_runs(cpu, heads, top_k):
    LatentCase([(130, 1), (62, 3), (0, 2)], heads, top_k=top_k).check(cpu)


@pytest.mark.parametrize("top_k", [None, 2100])
def test_long_rows_have_the_same_bits_with_any_number_of_threads(cpu, monkeypatch, top_k):
    case = LatentCase([(9000, 1), (1022, 4), (2047, 1), (5, 1)], 8, "fp8_ds_mla", FP32, top_k)
    want = case.check(cpu)
    for threads in ("1", "3"):
        monkeypatch.setenv("FDA_NUM_THREADS", threads)
        for got, wanted in zip(case.run(cpu), want, strict=True):
            assert_same_bits(got, wanted)


def test_an_invariant_token_has_the_same_bits_as_prefill_draft_and_decode(cpu):
    case = LatentCase([(1000, 60)], 12, dtype=FP32)
    want, q, pages = case.run(cpu, invariant=True), case.q, case.step.pages
    for first, count in [(0, 37), (22, 4), (23, 1), (24, 1), (59, 1)]:
        case.step, case.q = Step([(1000 + first, count)]), q[first : first + count]
        case.step.block_tables = pages
        for got, wanted in zip(case.run(cpu, invariant=True), want, strict=True):
            assert_same_bits(got, wanted[first : first + count])


def test_a_row_of_no_indices_is_zero(cpu):
    case = LatentCase([(40, 3)], top_k=1500)
    case.indices[1], case.indices[2, :1100] = -1, -1
    out, lse = case.check(cpu)
    assert not out[1].any() and np.isneginf(lse[1]).all() and out[2].any()


@pytest.mark.parametrize("lengths", [[], [(0, 0)], [(7, 0), (0, 0)]])
@pytest.mark.parametrize("tokens", [0, 2])
def test_a_step_of_empty_sequences_is_zeros(cpu, lengths, tokens):
    out, _ = LatentCase(Step(lengths, tokens=tokens), top_k=4).check(cpu)
    assert out.shape == (tokens, 16, 512) and not out.any()


def test_an_fp8_cache_may_have_its_own_dtype_and_a_tensor_for_its_scale(cpu):
    case = LatentCase([(70, 2)], format="fp8")
    want = case.run(cpu)[0]
    case.cache = case.cache.view(FP8)
    assert_same_bits(case.run(cpu, k_scale=cpu.tensor(np.float32([FP8_SCALE])))[0], want)


def test_the_result_may_overwrite_its_query(cpu):
    case = LatentCase([(1100, 20), (3, 1)])
    q = cpu.tensor(case.q)
    fda.mla_attention(q, cpu.tensor(case.cache), batch_for(cpu, case.step), scale=SCALE, out=q[:, :, :512])
    assert_same_bits(cpu.numpy(q)[:, :, :512], case.run(cpu)[0])


@settings(max_examples=15, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    lengths=st.lists(st.tuples(st.integers(0, 150), st.integers(0, 12)), max_size=4),
    page_size=st.sampled_from([16, 64, 256]),
    heads=st.integers(1, 50),
    format=st.sampled_from(FORMATS),
    dtype=st.sampled_from([BF16, FP16, FP32]),
    top_k=st.none() | st.integers(1, 140),
)
def test_any_step_is_right(cpu, lengths, page_size, heads, format, dtype, top_k):
    LatentCase(Step(lengths, page_size), heads, format, dtype, top_k).check(cpu)


@pytest.mark.parametrize("index", [41, 64, 2**31 - 1, -2])
def test_an_index_outside_its_sequence_is_refused(cpu, index):
    case = LatentCase([(100, 1), (40, 1)], top_k=8)
    case.indices[1, 5] = index
    with pytest.raises(ValueError, match=r"mla_attention: sequence 1 .* neither -1 nor one of its keys"):
        case.run(cpu)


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


def test_a_gpu_is_refused(gpu):
    with pytest.raises(NotImplementedError, match="MLA has no GPU kernels"):
        LatentCase([(5, 3)]).run(gpu)


def slots_batch(device, step, **lengths):
    new, cached, table, prompt = map(device.tensor, (step.new, step.cached, step.block_tables, step.prompt))
    return AdapterBatch(
        CALLER, Lengths(LengthsForm.SLOTS, new, cached, **lengths), Metadata(table, prompt=prompt), {}
    )


@pytest.mark.parametrize("format", FORMATS)
def test_a_gather_gives_each_live_sequences_keys(cpu, format):
    case = LatentCase([(70, 5), (9, 0), (0, 3)], format=format, dtype=FP32)
    batch = slots_batch(cpu, case.step, key_starts=cpu.tensor(np.int32([0, 75, 84])), key_rows=90)
    k_scale = FP8_SCALE if format == "fp8" else None
    got = operations.gather("test", cpu.tensor(case.q), cpu.tensor(case.cache), batch, k_scale)
    want = np.zeros((90, 576), np.float32)
    want[:75], want[84:87] = (decode_latents(format, case.cache[case.slots(seq)]) for seq in (0, 2))
    assert_same_bits(cpu.numpy(got), want)


def fastdeploy_indices(case):
    step, indices = case.step, case.indices.copy()
    for seq in step.live():
        own = case.indices[step.rows(seq)]
        pages, offsets = step.slots(seq, own)
        named = own + step.cu_seqlens_q[seq] if step.prompt[seq] else pages * step.page_size + offsets
        indices[step.rows(seq)] = np.where(own < 0, -1, named)
    return indices


def positions_of(device, case, indices):
    tensors = map(device.tensor, (case.q, indices, case.cache))
    return device.numpy(operations.positions_of("test", *tensors, slots_batch(device, case.step)))


def test_rows_and_slots_become_positions(cpu):
    case = LatentCase(Step([(200, 1), (0, 30), (0, 0), (70, 3)], tokens=36), top_k=50)
    got = positions_of(cpu, case, fastdeploy_indices(case))
    assert np.array_equal(got[:34], case.indices[:34]) and (got[34:] == -1).all()


@pytest.mark.parametrize(
    "wrong", ["neighbour's row", "neighbour's slot", "past the end", "no page", "negative"]
)
def test_a_row_or_slot_that_is_not_the_sequences_is_refused(cpu, wrong):
    case = LatentCase([(200, 1), (0, 30), (70, 1)], top_k=5)
    indices, pages = fastdeploy_indices(case), case.step.pages
    row, index = {
        "neighbour's row": (1, 31),
        "neighbour's slot": (31, pages[0, 1] * 64),
        "past the end": (31, pages[2, 1] * 64 + 7),
        "no page": (31, case.step.num_pages * 64),
        "negative": (31, -2),
    }[wrong]
    indices[row, 2] = index
    with pytest.raises(ValueError, match=f"sequence {1 + (row > 1)} .* one of its keys"):
        positions_of(cpu, case, indices)
