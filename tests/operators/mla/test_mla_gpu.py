"""Steps that reach each way in which a GPU cuts up, splits and merges MLA's work."""

import numpy as np
import pytest
from assertions import assert_same_bits
from devices import BF16, FP16
from harness import batch_for, batch_of
from latents import FORMATS, SCALE, LatentCase
from steps import MIXED, Step

import fd_attention as fda

_rng = np.random.default_rng(0)
RAGGED = [(2500, 1), (0, 0), (700, 4), (0, 21), (63, 2), (1, 1), (1290, 3), (9, 0), (130, 1)]
STEPS = {  # lengths and heads
    "one_long_decode": ([(20_000, 1)], 16),
    "one_long_draft": ([(9000, 2)], 128),
    "chunk_over_a_prefix": ([(1500, 50)], 20),
    "prompt": ([(0, 300)], 8),
    "prompt_of_one_head": ([(0, 200), (100, 130)], 1),
    "more_tiles_than_sms": ([(0, 70), (30, 20)], 128),
    "300_decodes": ([(int(cached), 1) for cached in _rng.integers(0, 90, 300)], 8),
    "1200_mostly_empty": ([(i % 70, i % 11 == 3) for i in range(1200)], 16),
}


@pytest.mark.parametrize("top_k", [None, 130])
@pytest.mark.parametrize("name", STEPS)
def test_large_steps(gpu, name, top_k):
    LatentCase(*STEPS[name], top_k=top_k).check(gpu)


@pytest.mark.parametrize("top_k", [None, 333])
@pytest.mark.parametrize("heads", [16, 96])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_every_kernel_splits_and_merges_a_ragged_step(gpu, format, dtype, heads, top_k):
    LatentCase(Step(RAGGED, tokens=36), heads, format, dtype, top_k).check(gpu)


@pytest.mark.parametrize("top_k", [None, 200])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("page_size", [16, 32, 128, 1024])
def test_any_page_size(gpu, page_size, format, top_k):
    LatentCase(Step([(1100, 1), (17, 3), (0, 9), (79, 2)], page_size), 8, format, top_k=top_k).check(gpu)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("heads", "new"), [(8, 1), (16, 4), (64, 2), (20, 7)])
def test_lengths_at_the_edges_of_tiles(gpu, heads, new, format):
    ends = [edge + offset for edge in (16, 64, 128, 192, 256) for offset in (-1, 0, 1)]
    LatentCase([(end - new, new) for end in ends], heads, format).check(gpu)


@pytest.mark.parametrize("top_k", [1, 63, 64, 65, 128, 129, 2048, 2051])
@pytest.mark.parametrize(("heads", "format"), [(16, "fp8_ds_mla"), (128, "fp8_ds_mla"), (64, "plain")])
def test_any_number_of_indices(gpu, heads, format, top_k):
    LatentCase([(600, 1), (0, 2)], heads, format, top_k=top_k).check(gpu)


@pytest.mark.parametrize("top_k", [None, 700])
@pytest.mark.parametrize("heads", [8, 128])
@pytest.mark.parametrize("sms", [1, 2, 7, 78])  # an H20 has 78
def test_any_number_of_sms_gives_the_right_result(gpu, monkeypatch, sms, heads, top_k):
    monkeypatch.setenv("FDA_MAX_SMS", str(sms))
    LatentCase([(1500, 1), (0, 0), (200, 3), (0, 5), (64, 1)], heads, top_k=top_k).check(gpu)


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(("heads", "format"), [(16, "plain"), (16, "fp8"), (128, "fp8_ds_mla")])
def test_whole_tiles_and_rows_may_have_no_index(gpu, heads, format, invariant):
    case = LatentCase([(300, 4), (0, 3)], heads, format, top_k=600)
    for row, (start, stop) in enumerate([(0, 600), (0, 64), (64, 600), (128, 448), (0, 599), (1, 600)]):
        case.indices[row] = abs(case.indices[row]) % 3
        case.indices[row, start:stop] = -1
    case.check(gpu, invariant=invariant)


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(("format", "dtype"), [("plain", BF16), ("plain", FP16), ("fp8", FP16)], ids=str)
@pytest.mark.parametrize("top_k", [None, 1000])
def test_scores_that_peak_rise_or_fall(gpu, top_k, format, dtype, invariant):
    """By head, they are random and sharp, or change by up to 60 from one tile of keys to the next."""
    case = LatentCase([(1000, 2)], 16, format, dtype, top_k)
    keys = case.keys(0)
    keys[:, -1] = np.linspace(-6, 6, len(keys))
    case.store(0, keys)
    case.q[:, :4] *= dtype.type(30)
    case.q[:, 4:, -1] = [sign * gain for gain in (3, 10, 30, 60, 100, 600) for sign in (1, -1)]
    if top_k:
        case.indices.sort()
    case.check(gpu, invariant=invariant)


@pytest.mark.parametrize("top_k", [None, 150])
@pytest.mark.parametrize(("name", "index", "value"), [("block_tables", (2, 1), -1), ("kv_lens", 2, 2**30)])
def test_a_refused_sequence_is_zeros_and_spoils_no_other(gpu, name, index, value, top_k):
    case = LatentCase(Step(MIXED, tokens=125), 20, top_k=top_k)
    getattr(case.step, name)[index] = value
    case.step.refused.add(2)
    t = case.upload(gpu)
    batch = batch_of(t)
    case.verify(gpu, t, case.launch(t, batch))
    with pytest.raises(ValueError, match=r"sequence 2 has bad metadata.*output rows are 0"):
        batch.check()


@pytest.mark.parametrize("entry", [0, 127, 332])
@pytest.mark.parametrize(("heads", "format"), [(16, "fp8_ds_mla"), (20, "fp8"), (128, "plain")])
def test_a_bad_index_in_any_tile_is_flagged_and_not_read(gpu, heads, format, entry):
    case = LatentCase([(100, 2), (39, 2), (300, 1)], heads, format, top_k=333)
    case.indices[3, entry] = 41  # a slot of its last page, which holds NaN
    t, case.indices[3, entry] = case.upload(gpu), -1
    batch = batch_of(t)
    case.verify(gpu, t, case.launch(t, batch))
    with pytest.raises(ValueError, match=r"sequence 1 .* counted as -1"):
        batch.check()


@pytest.mark.parametrize("top_k", [None, 500])
@pytest.mark.parametrize(("heads", "format"), [(8, "plain"), (20, "fp8"), (96, "fp8_ds_mla"), (128, "plain")])
def test_an_invariant_token_has_the_same_bits_in_any_step(gpu, monkeypatch, heads, format, top_k):
    whole = LatentCase([(300, 1), (1016, 12), (0, 5)], heads, format, top_k=top_k)
    want, keys = whole.check(gpu, invariant=True), whole.cache[whole.slots(1)]
    for first, count, page_size, sms in [(0, 1, 16, 132), (7, 1, 64, 1), (8, 1, 256, 7), (5, 4, 64, 78)]:
        monkeypatch.setenv("FDA_MAX_SMS", str(sms))
        cached = 1028 - count if top_k else 1016 + first  # indices may name any of the keys
        part = LatentCase(Step([(cached, count)], page_size), 1, format)
        rows = slice(1 + first, 1 + first + count)
        part.q, part.indices = whole.q[rows], top_k and whole.indices[rows]
        part.cache[part.slots(0)] = keys[: part.step.kv_lens[0]]
        for got, wanted in zip(part.run(gpu, invariant=True), want, strict=True):
            assert_same_bits(got, wanted[rows])


@pytest.mark.parametrize("top_k", [None, 1000])
@pytest.mark.parametrize(("heads", "format"), [(16, "plain"), (128, "plain"), (128, "fp8_ds_mla")])
def test_layers_queued_back_to_back_give_the_same_bits(gpu, heads, format, top_k):
    """They share a plan and its scratch, and alternate between two sets of queries."""
    cases = [LatentCase([(3000, 1), (500, 4), (0, 3), (70, 1)], heads, format, top_k=top_k) for _ in range(2)]
    cases[1].q = -cases[1].q
    wanted, tensors = [case.run(gpu) for case in cases], [case.upload(gpu) for case in cases]
    batch, gpu.poison = batch_of(tensors[0]), None  # no other kernel between the product's own
    with gpu.busy_side_stream():
        queued = [cases[i % 2].launch(tensors[i % 2], batch) for i in range(20)]
    for i, results in enumerate(queued):
        for got, want in zip(results, wanted[i % 2], strict=True):
            assert_same_bits(gpu.numpy(got), want, f"layer {i}")


def test_one_batch_serves_dense_and_sparse_layers_of_any_top_k(gpu):
    cases = [LatentCase([(2000, 1), (100, 3)], top_k=top_k) for top_k in (None, 700, 64, None, 700)]
    tensors = [case.upload(gpu) for case in cases]
    batch = batch_of(tensors[0])
    for case, t in zip(cases, tensors, strict=True):
        case.verify(gpu, t, case.launch(t, batch))


@pytest.mark.parametrize("heads", [64, 128])
def test_flash_mla_reads_a_cache_that_we_wrote_and_agrees(gpu, heads):
    flash_mla = pytest.importorskip("flash_mla")
    if gpu.framework.__name__ != "torch" or gpu.framework.cuda.get_device_capability() != (9, 0):
        pytest.skip("this peer needs torch and a Hopper GPU")
    case = LatentCase([(700, 2), (90, 2), (1500, 2)], heads, "fp8_ds_mla", top_k=256)
    step, t = case.step, case.upload(gpu)
    t.cache = gpu.tensor(np.zeros_like(case.cache))  # the peer may load any slot in place of a -1
    latents = gpu.tensor(np.concatenate([case.keys(seq) for seq in step.live()]).astype(BF16))
    prompts = Step([(0, length) for length in step.kv_lens])
    fda.write_mla_cache(latents[:, :512], latents[:, 512:], t.cache, batch_for(gpu, prompts))
    case.cache = gpu.numpy(t.cache)
    ours, our_lse = case.verify(gpu, t, case.launch(t, batch_of(t)))

    positions = case.indices.reshape(3, 2, -1)
    pages, offsets = step.slots(np.arange(3)[:, None, None], positions)
    slots = gpu.tensor(np.where(positions < 0, -1, pages * 64 + offsets).astype(np.int32))
    out, lse = flash_mla.flash_mla_with_kvcache(
        t.q.unflatten(0, (3, 2)), t.cache[:, :, None], None, None, 512, flash_mla.get_mla_metadata()[0],
        softmax_scale=SCALE, indices=slots, use_legacy=True,
    )  # fmt: skip
    ours, theirs = ours.astype(np.float64), gpu.numpy(out.flatten(0, 1)).astype(np.float64)
    assert (np.linalg.norm(ours - theirs, axis=-1) < 0.02 * np.linalg.norm(ours, axis=-1)).all()
    assert abs(our_lse - gpu.numpy(lse.transpose(1, 2).flatten(0, 1))).max() < 0.02
