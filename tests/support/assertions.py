"""How a cache or a result may differ from the reference, and what a failure says."""

import ml_dtypes
import numpy as np

FLOAT32_ARITHMETIC = 2.0**-17  # 128 roundings, for dot products, exponentials and long sums


def bits(array):
    return array.view(f"u{array.itemsize}")


def rounding(dtype):
    """The largest relative error of one rounding."""
    return float(ml_dtypes.finfo(dtype).eps) / 2


def key_rounding(device, format, dtype):
    """For the reference: a GPU rounds keys that have scales by channel to the model's dtype, int4's twice."""
    return device.is_gpu * {"int8_by_channel": 1, "int4": 2**0.5}.get(format, 0) * rounding(dtype)


def assert_same_bits(got, want, what="the result"):
    __tracebackhide__ = True
    assert (got.shape, got.dtype) == (want.shape, want.dtype), what
    differs = bits(got) != bits(want)
    if differs.any():
        at = tuple(np.argwhere(differs)[0].tolist())
        raise AssertionError(
            f"{what}: {differs.sum()} elements differ, first at {at}: {got[at]}, not {want[at]}"
        )


def assert_cache(name, got, want, step, excused=False):
    __tracebackhide__ = True
    differs = (bits(got) != bits(want)) & ~np.bool_(excused)
    if differs.any():
        page, head, offset, channel = at = tuple(np.argwhere(differs)[0].tolist())
        raise AssertionError(
            f"{name}: {differs.sum()} wrong elements in {differs.any(-1).sum()} rows, first on page {page}, "
            f"head {head}, offset {offset}, channel {channel}, which is {step.locate_slot(page, offset)}: "
            f"{got[at]}, not {want[at]}. {step}"
        )


def assert_written(name, got, before, step, exact, dtype, slack=0.0):
    """The Cache `got` is `before` with the step's tokens, and no other bit has changed.

    `exact` has a row for each of step.new_tokens(). A prologue's float32 arithmetic may move an element by
    `slack` before it is rounded to the model's dtype, so that a near tie falls either way.
    """
    __tracebackhide__ = True
    _, _, pages, offsets = step.new_tokens()
    want, own_scales, exact = before.copy(), None, exact.astype(np.float64)
    want.store(pages, offsets, exact.astype(dtype))
    if got.format == "fp8_by_token":
        own_scales, near = got.scale[pages, :, offsets], np.zeros(got.scale.shape, bool)
        low, high = (got.token_scales((abs(exact) + x).clip(0).astype(dtype)) for x in (-slack, slack))
        near[pages, :, offsets] = (low <= own_scales) & (own_scales <= high)
        assert_cache(f"{name}'s scales", got.scale[..., None], want.scale[..., None], step, near[..., None])
    near = np.zeros(got.data.shape, bool)
    if np.any(slack):
        low, high = (got.numbers(got.encode((exact + x).astype(dtype), own_scales)) for x in (-slack, slack))
        stored = got.numbers(got.data[pages, :, offsets])
        within = (low <= stored) & (stored <= high)
        near[pages, :, offsets] = within[..., ::2] & within[..., 1::2] if got.format == "int4" else within
    assert_cache(name, got.data, want.data, step, near)


def _assert_rows_within(name, error, bound, got, want, step):
    """Fails with the worst row, and with the tokens, heads and sequences that the failures cover."""
    __tracebackhide__ = True
    bad = ~(error <= bound)
    if not bad.any():
        return
    excess = np.nan_to_num(error / bound, nan=np.inf, posinf=np.inf)
    row, head = np.unravel_index(excess.argmax(), excess.shape)
    rows = np.flatnonzero(bad.any(1))
    seqs = np.unique(np.searchsorted(step.cu_seqlens_q, rows, "right") - 1)
    got_row, want_row = np.atleast_1d(got[row, head]), np.atleast_1d(want[row, head])
    channels = np.flatnonzero(~(abs(got_row - want_row) <= 4 * bound[row, head] / len(got_row) ** 0.5))
    with np.printoptions(threshold=24, edgeitems=8, precision=4, linewidth=200):
        raise AssertionError(
            f"{name}: {bad.sum()} of {bad.size} rows are wrong ({np.isnan(error).sum()} NaN). The worst is "
            f"head {head} of {step.locate_row(row)}: error {error[row, head]:.3g}, "
            f"{excess[row, head]:.3g} times its bound.\nshape {got.shape}; {step}\n"
            f"wrong sequences {seqs}, rows {rows}, heads {np.flatnonzero(bad.any(0))}\n"
            f"worst row: channels {channels}, got {got_row[:6]}, want {want_row[:6]}"
        )


def assert_output(out, want, step, roundings=1):
    """Every row is within one rounding of the output, plus `roundings` of each softmax weight.

    That is about 0.008 of a random row's norm in bfloat16. One wrong key in 300 moves a row by about 0.05.
    """
    __tracebackhide__ = True
    assert out.shape == want.out.shape
    _assert_output(out.astype(np.float64), want, step, out.dtype, roundings)


def _assert_output(got, want, step, dtype, roundings):
    __tracebackhide__ = True
    unit = rounding(dtype) + FLOAT32_ARITHMETIC
    underflow = max(float(ml_dtypes.finfo(dtype).smallest_subnormal), 1e-36) * got.shape[-1] ** 0.5
    bound = unit * (np.linalg.norm(want.out, axis=-1) + roundings * want.spread) + want.out_slack + underflow
    bound[np.isinf(want.lse)] = 1e-300  # padding is exactly 0
    _assert_rows_within("out", np.linalg.norm(got - want.out, axis=-1), bound, got, want.out, step)


def assert_quantised_output(codes, output, want, step, dtype, roundings=1):
    """The codes are what an Output makes of some result that assert_output() accepts. Padding is 0."""
    __tracebackhide__ = True
    exact = want.out.reshape(len(want.out), np.prod(want.out.shape[1:]))
    assert (codes.shape, codes.dtype) == (exact.shape, output.dtype)
    rows, source = step.new_tokens()[0], codes.astype(np.float64)
    source[rows] = output.nearest_source(codes[rows], exact[rows])
    _assert_output(source.reshape(want.out.shape), want, step, dtype, roundings)


def assert_lse(lse, want, step):
    __tracebackhide__ = True
    assert (lse.shape, lse.dtype) == (want.lse.shape, np.float32)
    finite = np.where(np.isinf(want.lse), 0, want.lse)
    error = np.where(lse == want.lse, 0, abs(lse - finite))
    bound = FLOAT32_ARITHMETIC * (4 + abs(finite)) + want.lse_slack
    _assert_rows_within("lse", error, bound, lse, want.lse, step)
