"""On Hopper a quantised cache's long prompts are widened ahead, into the model's dtype.

So the right result of such a sequence is attention over its keys and values, each rounded to that dtype.
int4's values are rounded up or down so that their mean is exact, which counts as one more rounding of each.
"""

import numpy as np
import pytest
import reference
from assertions import assert_lse, assert_output, assert_same_bits
from cases import Case, FusedCase
from devices import BF16, FP16
from harness import batch_of
from masks import random_sinks
from quantisation import QUANTISED
from steps import Step

import fd_attention as fda

BESIDE_OTHERS = [(200, 1), (0, 0), (301, 530), (70, 3), (0, 411), (90, 9), (63, 1)]


@pytest.fixture
def hopper(gpu, monkeypatch):
    """With few SMs, short prompts take long enough to be worth it."""
    if gpu.kernels != "sm90":
        pytest.skip("only Hopper's kernels widen ahead")
    monkeypatch.setenv("FDA_MAX_SMS", "2")
    return gpu


def verify(device, case, t, results, widened):
    """The other sequences keep the bounds of the quantised kernel."""
    __tracebackhide__ = True
    dense = case.dense
    caches = dense.verify_write(device, t)
    want = dense.expected(device, caches)
    k, v = (cache.values() for cache in caches)
    dithers, rows = case.format == "int4", np.zeros(case.step.tokens, bool)
    rounded = [x.astype(np.float32).astype(dense.dtype).astype(np.float64) for x in (k, v)]
    ahead = reference.attention(
        dense.q.astype(dense.dtype), rounded[0], v if dithers else rounded[1], case.step, **dense.options
    )
    ahead.spread[:] *= 1 + dithers
    for seq in widened:
        rows[case.step.rows(seq)] = True
    for part, other in zip(want, ahead, strict=True):
        part[rows] = other[rows]
    out, lse = map(device.numpy, results)
    assert_lse(lse, want, case.step)
    assert_output(out, want, case.step)


def check(device, case, widened):
    __tracebackhide__ = True
    t = case.upload(device)
    verify(device, case, t, case.launch(t), widened)


@pytest.mark.parametrize("page_size", [16, 48, 64])
@pytest.mark.parametrize("format", QUANTISED)
def test_every_format_beside_decodes_and_padding(hopper, format, page_size):
    check(
        hopper, Case(Step(BESIDE_OTHERS, page_size, tokens=970), format=format, sinks=random_sinks(8)), [2, 4]
    )


@pytest.mark.parametrize(
    ("dtype", "dim", "format"),
    [
        (FP16, 64, "fp8"),
        (FP16, 32, "int4"),
        (BF16, 80, "int8"),
        (BF16, 160, "int4"),
        (BF16, 256, "fp8_by_token"),
    ],
    ids=str,
)
def test_any_size_of_heads(hopper, dtype, dim, format):
    check(hopper, Case(BESIDE_OTHERS, (6, 2), dim, dtype=dtype, format=format), [2, 4])


@pytest.mark.parametrize(
    "options", [{"window": 100}, {"window": 700}, {"chunk": 450}, {"causal": False}], ids=str
)
@pytest.mark.parametrize(("dtype", "dim"), [(BF16, 128), (FP16, 64)], ids=str)
def test_plain_masks(hopper, options, dtype, dim):
    step = Step([(1003, 600), (900, 1), (5, 300)], 16)
    if "window" in options:
        step.expire(options["window"])
    check(hopper, Case(step, dim=dim, dtype=dtype, format="fp8", **options), [0, 2])


def test_a_prompt_that_shares_a_prefix_with_decodes(hopper, monkeypatch):
    monkeypatch.setenv("FDA_SHARE_PREFIXES", "always")
    step = Step([(400, 600), (390, 1), (500, 2), (384, 1)], shared=[(range(4), 384)])
    check(hopper, Case(step, format="fp8_by_token"), [0])


def test_a_sequence_that_the_rows_have_no_room_for_is_widened_by_tile(hopper):
    """The rows are no more than the pool's, which these two overfill by sharing pages."""
    step = Step([(1024, 300), (1024, 300)], shared=[([0, 1], 1024)])
    check(hopper, Case(step, format="fp8_by_token"), [0])


@pytest.mark.parametrize("format", ["fp8_by_token", "int4"])
def test_a_split_prompt_on_the_whole_gpu(hopper, monkeypatch, format):
    monkeypatch.delenv("FDA_MAX_SMS")
    check(hopper, Case([(6000, 520)], (8, 1), format=format), [0])


def test_a_refused_prompt_leaves_the_others_right(hopper):
    step = Step(BESIDE_OTHERS)
    step.block_tables[2, 3], step.refused = step.num_pages, {2}
    case = Case(step, format="int8")
    t = case.upload(hopper)
    batch = batch_of(t)
    verify(hopper, case, t, case.launch(t, batch), [4])
    with pytest.raises(ValueError, match="sequence 2"):
        batch.check()


def test_the_fused_call_and_a_later_layer_give_the_same_bits(hopper):
    case = FusedCase(BESIDE_OTHERS, format="int4")
    t = case.upload(hopper)
    batch = batch_of(t)
    first, second = (hopper.numpy(case.launch(t, batch)[0]) for _ in range(2))
    assert_same_bits(second, first)
    verify(hopper, case, t, case.launch(t, batch), [2, 4])


def test_scratch_bytes_has_room_for_it(hopper):
    layer = {"tokens": 600, "sequences": 300, "heads": 8, "kv_heads": 2, "head_dim": 128}
    like = hopper.tensor(np.zeros(1, BF16))
    assert fda.scratch_bytes(like, **layer, quantised=False) < 224 * 2**20 < fda.scratch_bytes(like, **layer)
