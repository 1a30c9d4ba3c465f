"""merge_states()."""

import numpy as np
import pytest
from assertions import FLOAT32_ARITHMETIC, assert_lse, assert_output, rounding
from cases import Case
from devices import BF16, FP16, FP32
from masks import offsets_of, random_sinks
from steps import Step

import fd_attention as fda


@pytest.mark.parametrize(
    ("parts", "dim", "dtype"), [(1, 8, BF16), (2, 128, FP16), (8, 520, BF16), (9, 72, FP32), (23, 64, BF16)]
)
def test_the_weighted_sum_is_rounded_once(device, parts, dim, dtype):
    rng = np.random.default_rng(parts)
    outs, lses = rng.standard_normal((parts, 37, 5, dim)).astype(dtype), rng.normal(200, 3, (parts, 37, 5))
    lses[rng.random(lses.shape) < 0.3], lses[:, 0] = -np.inf, -np.inf
    lses = lses.astype(FP32)
    want_lse = np.logaddexp.reduce(lses.astype(np.float64))
    weights = np.exp(lses - np.where(np.isinf(want_lse), 0, want_lse))[..., None]
    want, size = ((weights * x).sum(0) for x in (outs.astype(np.float64), abs(outs.astype(np.float64))))
    outs[np.isinf(lses)] = np.nan
    transposed = [device.tensor(x.T).T for x in lses]
    out, lse = map(device.numpy, fda.merge_states([*map(device.tensor, outs)], transposed))
    assert (out.dtype, lse.dtype) == (dtype, FP32)
    # A float32 log-sum-exp near 200, which further launches start from, is itself rounded.
    bound = rounding(dtype) * abs(want) + (FLOAT32_ARITHMETIC + (parts // 8) * 200 * rounding(FP32)) * size
    assert (abs(out - want) <= bound + float(np.finfo(FP16).smallest_subnormal) * (dtype == FP16)).all()
    np.testing.assert_allclose(lse, want_lse, rtol=4 * rounding(FP32))


def test_parts_of_the_keys_merge_into_the_whole(device):
    step = Step([(0, 90), (300, 1), (10, 3)], tokens=96)
    case = Case(step, sinks=random_sinks(8))
    t = case.upload(device)
    batch = fda.Batch(t.cu_seqlens_q, t.kv_lens, t.block_tables)
    case.write(t, batch)
    parts = []
    for start, end, sinks in ((0, 40, t.sinks), (40, 200, None), (200, 999, None)):
        ranges = device.tensor(offsets_of(step, lambda i, _, a=start, b=end: (a, np.minimum(i + 1, b))))
        parts.append(case.attend(t, batch, key_ranges=ranges, sinks=sinks))
    out, lse = map(device.numpy, fda.merge_states(*zip(*parts, strict=True)))
    want = case.dense.expected(device, case.dense.verify_write(device, t))
    assert_output(out, want, step, roundings=2)  # the parts are rounded too
    assert_lse(lse, want, step)


def test_bad_parts_are_named(cpu):
    out, lse = cpu.tensor(np.zeros((3, 2, 16), BF16)), cpu.tensor(np.zeros((3, 2), FP32))
    for outs, lses, error, message in (
        ([], [], ValueError, "0 outs and 0 lses"),
        ([out], [lse, lse], ValueError, "1 outs and 2 lses"),
        (out, lse, TypeError, "outs must be a list"),
        ([out, None], [lse, lse], TypeError, "outs must be a list of tensors"),
        ([out] * 9 + [out[:2]], [lse] * 10, ValueError, r"outs\[9\] has shape \[2, 2, 16\]"),
        ([out, out], [lse, lse.T], ValueError, r"lses\[1\] has shape \[2, 3\], but must be \[3, 2\]"),
        ([out], [out[..., 0]], TypeError, r"lses\[0\] has dtype bfloat16"),
        ([out[..., :12]], [lse], ValueError, "a multiple of 8"),
    ):
        with pytest.raises(error, match=f"merge_states: .*{message}"):
            fda.merge_states(outs, lses)
    assert [list(x.shape) for x in fda.merge_states([out[:0]], [lse[:0]])] == [[0, 2, 16], [0, 2]]
