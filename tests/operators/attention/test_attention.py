"""What write_cache and paged_attention compute. Case.check() verifies the caches, the output and the lse."""

import numpy as np
import pytest
import reference
from assertions import assert_lse, assert_output, assert_same_bits, rounding
from cases import Case
from devices import BF16, FP16, FP32
from harness import batch_of
from masks import random_sinks
from steps import DECODES, MIXED, Step

import fd_attention as fda


@pytest.mark.parametrize(
    "lengths",
    [[(0, 1)], [(99, 1)], DECODES, [(0, 16)], [(0, 64)], [(0, 300)], [(256, 128)], [(130, 3), (7, 2)], MIXED],
    ids=["token", "decode", "decodes", "short_prompt", "page", "prompt", "chunk", "drafts", "mixed"],
)
def test_each_kind_of_step(device, lengths):
    Case(lengths).check(device)


@pytest.mark.parametrize("dim", [8, 16, 24, 40, 56, 64, 72, 80, 96, 112, 128, 136, 160, 192, 200, 248, 256])
def test_head_sizes(device, dim):
    Case(MIXED, dim=dim).check(device)


@pytest.mark.parametrize(("dim", "v_dim"), [(192, 128), (136, 72), (64, 128), (8, 120), (128, 80), (24, 56)])
def test_values_of_another_size_than_keys(device, dim, v_dim):
    Case([*MIXED, (1500, 1)], dim=dim, v_dim=v_dim).check(device)


@pytest.mark.parametrize("dim", [32, 64, 88, 128, 256])
def test_float16(device, dim):
    Case([*MIXED, (1500, 1)], dim=dim, dtype=FP16).check(device)


@pytest.mark.parametrize(("dim", "v_dim"), [(8, 8), (64, 64), (72, 200), (128, 128), (256, 8)])
def test_float32(cpu, dim, v_dim):
    Case([*MIXED, (1500, 1)], dim=dim, v_dim=v_dim, dtype=FP32).check(cpu)


@pytest.mark.parametrize("page_size", [16, 32, 64, 128, 256, 512, 1024])
@pytest.mark.parametrize("dim", [64, 128])
def test_page_sizes(device, page_size, dim):
    Case(Step([*MIXED, (1100, 1), (1000, 50)], page_size), heads=(4, 2), dim=dim).check(device)


@pytest.mark.parametrize(
    "heads",
    [
        *((2 * group, 2) for group in (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)),
        (24, 1),
        (28, 4),
        (71, 1),
        (130, 1),
        (33, 33),
    ],
    ids=str,
)
def test_head_ratios(device, heads):
    Case([(0, 19), (200, 1), (120, 21), (65, 2), (0, 1)], heads, dim=64).check(device)


@pytest.mark.parametrize("cached", [1, 63, 64, 65, 127, 129])
def test_a_chunk_after_an_unaligned_prefix(device, cached):
    Case([(cached, 130)]).check(device)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_non_causal_rows_see_their_whole_sequence(device, dim):
    Case([*MIXED, (0, 150), (700, 3)], dim=dim, causal=False).check(device)


@pytest.mark.parametrize("scale", [0.001, 0.25])
def test_scale(device, scale):
    Case(MIXED, scale=scale).check(device)


@pytest.mark.parametrize(
    "step",
    [
        Step([(0, 0), (9, 1), (0, 0), (70, 1)]),
        Step([(50, 0), (9, 1), (70, 0)]),
        Step([(0, 0)] * 3, tokens=4),
        Step([(0, 0)] * 3),
        Step([], tokens=4),
        Step([]),
    ],
    ids=["some", "waiting", "all_with_padding", "no_tokens", "no_sequences_with_padding", "nothing"],
)
def test_empty_sequences(device, step):
    Case(step).check(device)


@pytest.mark.parametrize(("lengths", "tokens"), [(DECODES[:3], 8), (MIXED, 500)], ids=["decodes", "mixed"])
def test_padding_rows_are_zero_and_never_written(device, lengths, tokens):
    Case(Step(lengths, tokens=tokens), sinks=random_sinks(8)).check(device)


def test_a_prompt_in_chunks_leaves_the_same_cache(device):
    whole = Case([(0, 150)])
    tensors, want = whole.upload(device), whole.check(device).want
    outs = []
    for begin, end in [(0, 37), (37, 137), (137, 149), (149, 150)]:
        lengths = (device.tensor(np.array(x, np.int32)) for x in ([0, end - begin], [end]))
        batch, caches = fda.Batch(*lengths, tensors.block_tables), (tensors.key_cache, tensors.value_cache)
        fda.write_cache(tensors.k[begin:end], tensors.v[begin:end], *caches, batch)
        outs.append(device.numpy(fda.paged_attention(tensors.q[begin:end], *caches, batch)))

    assert_same_bits(device.numpy(tensors.key_cache), whole.caches_after()[0])
    assert_output(np.concatenate(outs), want, whole.step)


def test_sequences_may_share_the_pages_of_a_prefix(device):
    step = Step([(128, 1), (128, 40), (140, 2)])
    step.pages[:, :2] = step.block_tables[:, :2] = step.pages[0, :2].copy()
    Case(step).check(device)


def test_one_batch_serves_unlike_layers(device):
    step = Step(MIXED)
    batch = batch_of(Case(step).upload(device))
    for layer in [{}, {"window": 20}, {}, {"causal": False}, {"heads": (3, 1), "dim": 64}, {"window": 21}]:
        case = Case(step, **layer)
        tensors = case.upload(device)
        case.verify(device, tensors, case.launch(tensors, batch))


@pytest.mark.parametrize("window", [1, 2, 16, 63, 64, 65, 128, 129, 5000])
def test_windows(device, window):
    Case([*MIXED, (100, 200)], heads=(4, 2), window=window).check(device)


@pytest.mark.parametrize("window", [-1, 2**40, np.int64(5000)])
def test_an_unlimited_window_is_no_window(device, window):
    case = Case(MIXED)
    tensors = case.upload(device)
    case.verify(device, tensors, case.launch(tensors, window=window))


@pytest.mark.parametrize(("cached", "new"), [(0, 10), (6, 4), (9, 1)])
def test_a_window_of_four_sees_four_keys(device, cached, new):
    case = Case([(cached, new)], window=4)
    case.fill("q", 0)
    case.value_cache[0, :, :cached] = np.arange(cached)[:, None]
    case.v[:] = np.arange(cached, 10)[:, None, None]

    assert (case.check(device).out[-1] == 7.5).all()


@pytest.mark.parametrize("lengths", [[(199, 1)], [(190, 10)], [(500, 150), (55, 1), (56, 1)]], ids=str)
def test_pages_behind_the_window_are_never_followed(device, lengths):
    step = Step(lengths, page_size=16)
    step.expire(40)
    Case(step, window=40).check(device)


@pytest.mark.parametrize(
    ("dtype", "sinks_dtype"), [(BF16, FP32), (BF16, BF16), (FP16, FP32), (FP16, FP16)], ids=str
)
@pytest.mark.parametrize("window", [None, 50])
def test_sinks(device, dtype, sinks_dtype, window):
    Case(MIXED, dtype=dtype, window=window, sinks=random_sinks(8, sinks_dtype)).check(device)


def test_extreme_sinks_stay_finite(device):
    sinks = np.array([100, -100, -np.inf, 0, 1e4, -1e4, 30, 100], np.float32)
    Case([*MIXED, (3000, 1)], sinks=sinks).check(device)


@pytest.mark.parametrize(("cached", "window"), [(1023, 128), (1023, None), (8191, 4096), (16383, None)])
@pytest.mark.parametrize("heads", [(4, 1), (32, 1)], ids=str)
def test_a_sink_counts_once_however_the_keys_are_split(device, cached, window, heads):
    sinks = np.full(heads[0], np.log(window or cached + 1), np.float32)
    case = Case([(cached, 1)], heads, dim=64, window=window, sinks=sinks)
    case.fill("q", 0)
    case.fill("v", 1)

    assert (case.check(device).out == 0.5).all()


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("key", [-128, 128])
def test_hidden_keys_lose_to_any_score(device, dtype, key):
    case = Case([*MIXED, (1500, 1)], dtype=dtype)
    case.fill("q", 128)
    case.fill("k", key)
    case.check(device)  # equal scores: the mean of the visible values


@pytest.mark.parametrize("position", [3, 1000, 1999])
@pytest.mark.parametrize("new", [1, 40])
def test_one_dominant_key_anywhere(device, position, new):
    case = Case([(2000, new)], heads=(4, 1))
    case.fill("q", 1)
    page, offset = case.step.slots(0, position)
    case.key_cache[page, :, offset] = 16  # a score of 181, whose exponential overflows float32
    result = case.check(device)

    assert (result.out == case.value_cache[page, 0, offset]).all()


@pytest.mark.parametrize("heads", [(8, 2), (32, 1)], ids=str)
def test_partial_results_merge_without_rounding(device, heads):
    case = Case([(8191, 1)], heads)
    case.v += BF16.type(4)
    case.value_cache += BF16.type(4)
    result = case.check(device)

    exact = result.want.out
    weights_noise = 3 * rounding(BF16) * result.want.spread[..., None] / 128**0.5  # 1/20 of a last place
    best = abs(exact.astype(BF16).astype(np.float64) - exact)
    assert (abs(result.out.astype(np.float64) - exact) - best - 2 * weights_noise).max() <= 0


def test_without_lse_the_result_is_one_tensor_of_the_same_framework(device):
    case = Case(MIXED)
    t = case.upload(device)
    with_lse, _ = case.launch(t)
    out = fda.paged_attention(t.q, t.key_cache, t.value_cache, batch_of(t))

    assert isinstance(out, device.framework.Tensor)
    assert_same_bits(device.numpy(out), device.numpy(with_lse))
    for name in "qkv":
        assert_same_bits(device.numpy(getattr(t, name)), getattr(case, name), name)


def test_the_checks_notice_one_wrong_key_in_500():
    case = Case([(499, 1)])
    key_cache, value_cache = case.caches_after()
    want = reference.attention(case.q, key_cache, value_cache, case.step)
    assert_output(want.out.astype(BF16), want, case.step)
    key_cache[0, :, 7] = key_cache[0, :, 8]
    wrong = reference.attention(case.q, key_cache, value_cache, case.step)

    with pytest.raises(AssertionError, match=r"token 0 of sequence 0 \(499\+1\)"):
        assert_output(wrong.out.astype(BF16), want, case.step)
    with pytest.raises(AssertionError, match="lse"):
        assert_lse(wrong.lse.astype(np.float32), want, case.step)
