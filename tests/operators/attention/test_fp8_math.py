"""fp8_math: a sequence with 256 new tokens or more has q and its weights rounded to e4m3.

Most cases have a q that e4m3 holds exactly, so that only the weights' rounding is left in their bounds.
"""

import numpy as np
import pytest
import reference
from assertions import assert_lse, assert_output, assert_same_bits, rounding
from cases import Case, FusedCase, LayerCase, make_layer
from devices import BF16, FP16
from harness import batch_of
from masks import random_sinks
from quantisation import FP8, to_fp8
from runner import Runner, random_cache
from steps import Step

import fd_attention as fda

MIXED = [(200, 1), (0, 0), (301, 530), (70, 3), (0, 256), (90, 255), (63, 1), (1000, 273)]


@pytest.fixture
def hopper(gpu):
    if gpu.kernels != "sm90":
        pytest.skip("only Hopper's kernels have fp8 products")
    return gpu


def as_codes(q):
    """Each row as e4m3's values, of which 448 is one, times a power of two near the row's own step."""
    q = q.astype(np.float64)
    step = abs(q).max(-1, keepdims=True) / 448
    return to_fp8(q / step).astype(np.float64) * 2 ** np.round(np.log2(step))


def exact_case(step, kind=Case, heads=(4, 2), **options):
    case = kind(step, heads=heads, format="fp8", fp8_math=True, **options)
    case.q = as_codes(case.q).astype(case.q.dtype)
    return case


def long_rows(step):
    return np.repeat(step.new >= 256, step.new).nonzero()[0]


def errors(out, want):
    return np.linalg.norm(out.astype(np.float64) - want, axis=-1) / np.linalg.norm(want, axis=-1)


def verify(device, dense, t, out, lse=None, rounds_q=False):
    """Short sequences keep the bounds of the quantised kernel. Returns the others' mean error."""
    __tracebackhide__ = True
    step, caches = dense.step, dense.verify_write(device, t)
    want, rows = dense.expected(device, caches), long_rows(step)
    # A product keeps 13 bits of each term. Rounding a channel of q moves a score as rounding that of k would.
    inputs = dense.q.astype(dense.dtype), *(cache.values() for cache in caches), step
    loose = reference.attention(*inputs, **dense.options, key_rounding=rounding(FP8) if rounds_q else 2**-11)
    want.out_slack[rows] = (loose.out_slack + rounding(FP8) * want.spread)[rows]
    want.lse_slack[rows] = loose.lse_slack[rows] + rounding(FP8) / 2
    out = device.numpy(out).reshape(want.out.shape)
    if lse is not None:
        assert_lse(device.numpy(lse), want, step)
    assert_output(out, want, step, roundings=1 + ("q" in dense.computed))
    rows = rows[np.isfinite(want.lse[rows, 0])]
    return errors(out[rows], want.out[rows]).mean() if len(rows) else None


def check(device, case, **options):
    __tracebackhide__ = True
    t = case.upload(device)
    batch = batch_of(t)
    error = verify(device, case.dense, t, *case.launch(t, batch), **options)
    batch.check()
    return error


@pytest.mark.parametrize("page_size", [16, 48, 64, 256])
def test_long_sequences_beside_short_ones_and_padding(hopper, page_size):
    case = exact_case(Step(MIXED, page_size, tokens=1330), sinks=random_sinks(4))
    assert 0.01 < check(hopper, case) < 0.027  # e4m3's rounding is 0.027 of a value, in root mean square


@pytest.mark.parametrize(
    ("dtype", "dim", "v_dim", "heads"),
    [
        (FP16, 64, 64, (6, 2)),
        (FP16, 48, 48, (2, 2)),
        (BF16, 80, 80, (7, 1)),
        (BF16, 128, 64, (4, 2)),
        (BF16, 144, 144, (4, 2)),
        (BF16, 192, 192, (6, 2)),
        (BF16, 192, 128, (4, 4)),
        (BF16, 208, 208, (6, 2)),
        (BF16, 256, 256, (6, 2)),
    ],
    ids=str,
)
def test_any_size_of_heads(hopper, dtype, dim, v_dim, heads):
    assert check(hopper, exact_case(MIXED, heads=heads, dim=dim, v_dim=v_dim, dtype=dtype)) < 0.027


@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize(
    "options",
    [{}, {"window": 1}, {"window": 100}, {"window": 700}, {"chunk": 450}, {"causal": False}],
    ids=str,
)
def test_equal_weights_show_that_each_row_sees_exactly_its_keys(hopper, monkeypatch, options, dim):
    """They lose nothing in e4m3, so the usual bounds hold. Few SMs give each many items."""
    monkeypatch.setenv("FDA_MAX_SMS", "3")
    step = Step([(1003, 600), (900, 1), (5, 300)], 16)
    if "window" in options:
        step.expire(options["window"])
    case = Case(step, (4, 2), dim, format="fp8", fp8_math=True, **options)
    case.fill("q", 0)
    case.check(hopper)


def test_a_window_over_expired_pages(hopper):
    step = Step([(1003, 600), (900, 1), (5, 300)], 16)
    step.expire(100)
    assert check(hopper, exact_case(step, window=100, scale_dtype=np.float32)) < 0.027


def test_q_is_scaled_by_token_and_head(hopper):
    """One scale for these rows would leave most of them 0."""
    case = Case(MIXED, (4, 2), format="fp8", fp8_math=True, sizes=(2.0**-20, 1))
    case.q[::7, 1] *= 2.0**-30
    case.q[::5, 2] = 0
    assert check(hopper, case, rounds_q=True) < 0.038  # two roundings


@pytest.mark.parametrize("dim", [128, 256])
def test_a_prompt_that_is_split_over_the_gpu(hopper, dim):
    assert check(hopper, exact_case([(6000, 260)], heads=(4, 1), dim=dim)) < 0.027


@pytest.mark.parametrize("dim", [128, 256])
def test_rows_whose_scores_are_all_far_below_zero(hopper, dim):
    """The kernel compares scores as integers, which orders negative ones the other way."""
    case = exact_case([(400, 300)], heads=(2, 1), dim=dim, scales=(0.25, 1 / 64))
    case.k[:, :, 0], case.q[:, :, 0] = 96, abs(case.q).max(-1)
    case.q[::3, :, 0] *= -1
    check(hopper, case)


def test_scores_that_keep_rising(hopper):
    """Each tile then moves the maxima."""
    case = exact_case([(0, 700)], heads=(2, 1), scales=(0.25, 1 / 64))
    case.k[:, :, 0], case.q[:, :, 0] = np.arange(700)[:, None] / 7, abs(case.q).max(-1)
    check(hopper, case)


@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.long
def test_a_dominant_key_and_131072_others_lose_no_more_than_1024(hopper, monkeypatch, dim):
    """Key 3 has about half of each row's weight, and the values are positive, so small terms must add up.

    One SM takes a row's keys unsplit.
    """
    monkeypatch.setenv("FDA_MAX_SMS", "1")

    def error_at(keys):
        step = Step([(keys - 256, 256)], 256)
        case = Case(step, (1, 1), dim, format="fp8", fp8_math=True, scales=(1 / 16, 1 / 64))
        case.q[..., 0], case.k[..., 0], case.key_cache[..., 0] = 8, 0, 0
        dominant = np.eye(1, dim) * (np.log(keys) + 0.5) * dim**0.5 / 8
        case.caches[0].store(*step.slots(0, np.array([3])), dominant[None].astype(BF16))
        case.value_cache.view(np.uint8)[:] &= 0x7F
        pages, offsets = step.slots(0, np.arange(keys))
        k, v = (cache[pages, :, offsets] for cache in case.caches_after())
        rows = np.arange(0, 256, 8)
        want = reference.attend(case.q[rows], k, v, np.arange(keys) > rows[:, None] + keys - 256)
        return errors(case.run(hopper)[0][rows], want.out).mean()

    assert error_at(131072) <= 1.5 * error_at(1024) < 0.01


def test_a_prompt_that_shares_a_prefix_with_decodes(hopper, monkeypatch):
    monkeypatch.setenv("FDA_SHARE_PREFIXES", "always")
    step = Step([(400, 600), (390, 1), (500, 2), (384, 1)], shared=[(range(4), 384)])
    assert 0.01 < check(hopper, exact_case(step)) < 0.027


def test_a_refused_prompt_leaves_the_others_right(hopper):
    step = Step(MIXED)
    step.block_tables[2, 3], step.refused = step.num_pages, {2}
    case = exact_case(step)
    t = case.upload(hopper)
    batch = batch_of(t)
    assert verify(hopper, case.dense, t, *case.launch(t, batch)) < 0.027
    with pytest.raises(ValueError, match="sequence 2"):
        batch.check()


def test_a_graph_replays_with_other_lengths(hopper):
    steps = [(0, 300), (9, 1), (5, 280)], [(40, 2), (700, 1), (0, 0)], [(3, 1), (100, 590), (20, 9)]
    cases = [exact_case(Step(lengths, tokens=600, width=12, num_pages=30)) for lengths in steps]
    t = cases[1].upload(hopper)
    cases[1].launch(t)
    replay = hopper.capture(lambda: cases[1].launch(t))
    for case in cases:
        case.load_into(hopper, t)
        error = verify(hopper, case.dense, t, *replay())
        assert error is None if case is cases[1] else error > 0.01


def test_the_fused_call_in_place_and_a_later_layer_give_the_same_bits(hopper):
    case = exact_case(MIXED, FusedCase)
    t = case.upload(hopper)
    batch = fda.Batch.fixed(t.cu_seqlens_q, t.kv_lens, t.block_tables)
    first, second = (case.fused(t, batch) for _ in range(2))
    assert verify(hopper, case.dense, t, first) > 0.01
    for out in (second, case.fused(t, batch, out=t.q)):
        assert_same_bits(hopper.numpy(out), hopper.numpy(first))


def test_the_layer(hopper):
    case = LayerCase(MIXED, (64, True), norm=True, format="fp8", fp8_math=True)
    t = case.upload(hopper)
    assert 0.01 < verify(hopper, case.dense, t, case.call(case.layer(hopper, t), t), rounds_q=True) < 0.05


def test_the_backend(hopper, monkeypatch):
    monkeypatch.setenv("FDA_FP8_MATH", "1")
    runner = Runner(hopper, MIXED, [random_cache("cache_fp8", 2, 128)] * 2)
    for i, out in enumerate(runner.run()):
        assert 0.01 < verify(hopper, runner.dense(i), runner.t, out, rounds_q=True) < 0.05


def assert_refuses(device, case, message):
    __tracebackhide__ = True
    t = case.upload(device)
    with pytest.raises(NotImplementedError, match=f"write_and_attend: fp8_math {message}"):
        case.fused(t, fp8_math=True)
    case.assert_untouched(device, t)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "plain"}, "needs an fp8 cache .* is unquantised"),
        ({"format": "int8"}, "needs an fp8 cache .* is int8"),
        ({"format": "fp8_by_token"}, "needs an fp8 cache with scales by tensor or head"),
        ({"invariant": True}, "is not supported with invariant"),
        ({"soft_cap": 30.0}, "is not supported with soft_cap"),
        ({"alibi_slopes": np.ones(2, np.float32)}, "is not supported with alibi_slopes"),
        ({"key_ranges": np.zeros((2, 2), np.int32)}, "is not supported with key_ranges"),
        ({"window": 8, "sink_tokens": 2}, "is not supported with sink_tokens"),
        ({"block_sparse": fda.BlockSparse(16, 2, 4)}, "is not supported with block_sparse"),
        ({"window": [8, None]}, "is not supported with a window for each head"),
        ({"chunk": 8, "causal": False}, "is not supported with a window or chunk with causal=False"),
        ({"sees": np.ones((1, 2, 2), bool)}, "is not supported with a tree"),
    ],
)
def test_other_options_are_refused_by_name(cpu_or_gpu, options, message):
    assert_refuses(cpu_or_gpu, FusedCase([(3, 2)], heads=(2, 1), **{"format": "fp8"} | options), message)


def test_other_kernels_refuse_it(device):
    if device.kernels == "sm90":
        case, message = FusedCase(Step([(0, 0)] * 1024 + [(0, 1)]), format="fp8"), "serves .* not 1025"
    else:
        case, message = FusedCase([(3, 2)], format="fp8"), f"needs Hopper's .* not the {device.kernels} ones"
    assert_refuses(device, case, message)


def test_the_layer_refuses_another_cache_when_it_is_built(best_cpu):
    with pytest.raises(NotImplementedError, match="PagedAttention: fp8_math needs an fp8 cache"):
        make_layer(best_cpu, 2, 64, 1.0, 1, fp8_math=True)
