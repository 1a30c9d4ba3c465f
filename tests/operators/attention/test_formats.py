"""Quantised caches, from the write alone to everything at once.

The write is checked bit for bit, and attention over the values that the cache then holds. So no bound here
allows for a format's own error.
"""

import numpy as np
import pytest
from assertions import assert_output, assert_same_bits, bits
from cases import Case
from devices import BF16, FP16, FP32
from harness import batch_of
from masks import alibi_slopes, random_sinks
from quantisation import FP8_VALUES, QUANTISED, Cache
from steps import DECODES, MIXED, Step
from variants import GPU_KERNELS, GPU_VARIANTS

every_format = pytest.mark.parametrize("format", QUANTISED)
ROWS = {"decode": [(199, 1)], "draft": [(130, 3)], "prefill": [(70, 75)]}


def check_write(device, case):
    tensors = case.upload(device)
    case.write(tensors, batch_of(tensors))
    return case.dense.verify_write(device, tensors)


def with_unit_scales(case):
    for cache in case.caches:
        for array, value in ((cache.scale, 1), (cache.write, 1), (cache.zero, 0)):
            if np.ndim(array) == 1:
                array[:] = value
    return case


@pytest.mark.parametrize(
    ("format", "codes", "values"),
    [
        ("int8", [130, 126, 255, 1], [1, -1, 63.5, -63.5]),
        ("int4", [0x8C, 0x0F], [1.5, -0.5, 3, -4.5]),
        ("fp8", [0x42, 0xBC, 0x7E, 0xFE], [1.25, -0.75, 224, -224]),
        ("fp8_by_token", [0x32, 0xAC, 0x7E, 0xFE], [1.25, -0.75, 896, -896]),
    ],
)
def test_the_reference_on_a_worked_example(format, codes, values):
    half, two, one = (np.full(4 if format == "int4" else 1, x, BF16) for x in (0.5, 2, 1))
    scales = {"int8": (half, two), "int4": (half, two, one), "fp8": (0.5,)}.get(format, [one[None, None]])
    cache = Cache(format, np.zeros((1, 1, 1, len(codes)), np.uint8), *scales)
    cache.store([0], [0], np.array([[[1.25, -0.75, 896, -896]]], BF16))

    assert cache.data.ravel().tolist() == codes
    assert cache.values().ravel().tolist() == values


@pytest.mark.parametrize(("dtype", "scale_dtype"), [(BF16, BF16), (FP16, FP16), (BF16, FP32)], ids=str)
@every_format
def test_the_write(device, format, dtype, scale_dtype):
    check_write(device, Case(Step(MIXED, tokens=125), dtype=dtype, format=format, scale_dtype=scale_dtype))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("scales", ["unit", "random"])
@pytest.mark.parametrize("format", ["int8", "int8_by_channel", "fp8", "stock_fp8", "int4"])
def test_every_input_is_rounded_to_even_and_clamped(device, format, scales, dtype):
    case = Case(
        [(0, 256)], (2, 2), dtype=dtype, format=format.removeprefix("stock_"), stock="stock" in format
    )
    bits(case.k)[...] = np.arange(2**16).reshape(case.k.shape)
    case.k[bits(case.k) & 0x7FFF > bits(np.array(np.inf, dtype))] = 0  # NaN
    case.v = case.k[::-1, :, ::-1]
    check_write(device, with_unit_scales(case) if scales == "unit" else case)


@pytest.mark.parametrize(
    "lengths", [[(i % 70, 1) for i in range(256)], [(0, 256)]], ids=["decode", "prefill"]
)
@every_format
def test_every_code_is_read_back_exactly(device, format, lengths):
    """Each row sees one key, so its output is a value, and its lse is the channel of k that q picks."""
    case = with_unit_scales(Case(Step(lengths, 16), (8, 1), format=format, window=1, scale=1.0))
    numbers = {"fp8": FP8_VALUES[np.isfinite(FP8_VALUES)], "int4": np.arange(-8, 8)}.get(
        format.removesuffix("_by_token"), np.arange(-127, 128)
    )
    rng, tokens = np.random.default_rng(0), np.arange(256)
    for x in (case.k, case.v):
        x[:, 0] = numbers[(tokens[:, None] + rng.permutation(128)) % len(numbers)]
        x[tokens, 0, tokens % 127] = numbers.max()  # which makes a token's own scale 1
    channels = rng.integers(128, size=(256, 8))
    case.q[...] = np.eye(128)[channels]
    picked = np.take_along_axis(case.k[:, 0], channels, 1).astype(np.float64)
    assert set(picked.ravel()) == set(case.v.astype(np.float64).ravel()) == set(numbers)
    result = case.check(device)

    np.testing.assert_array_equal(result.out.astype(FP32), case.v.astype(FP32).repeat(8, 1))
    np.testing.assert_allclose(result.lse, picked, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize(
    "lengths",
    [[(0, 1)], [(63, 1)], DECODES, [(130, 3), (7, 2)], [(0, 64)], [(0, 300)], [(256, 128)], MIXED],
    ids=["token", "decode", "decodes", "drafts", "page", "prompt", "chunk", "mixed"],
)
@every_format
def test_each_kind_of_step(device, format, lengths):
    Case(lengths, format=format).check(device)


@every_format
def test_float32_scales(device, format):
    Case(MIXED, format=format, scale_dtype=FP32).check(device)


@pytest.mark.parametrize("format", ["fp8", "fp8_by_token"])
def test_fp8_as_fastdeploy_stores_it(device, format):
    Case(MIXED, format=format, stock=True).check(device)


@pytest.mark.parametrize(
    "scales",
    [(0.25, 0.5), (None, None), (None, 0.03), (np.array([0.25, 0.01], FP32), 0.5)],
    ids=["numbers", "none", "only_v", "tensor_and_number"],
)
def test_fp8_scales_of_each_kind(device, scales):
    Case(MIXED, format="fp8", scales=scales).check(device)


@pytest.mark.parametrize("new", [1, 4, 20])
@every_format
def test_lengths_at_the_edges_of_tiles(device, format, new):
    ends = [edge + offset for edge in (32, 64, 128, 256) for offset in (-1, 0, 1)]
    Case([(end - new, new) for end in ends], (4, 1), format=format).check(device)


@pytest.mark.parametrize("page_size", [16, 32, 128, 256, 512, 1024])
@every_format
def test_page_sizes(device, format, page_size):
    edge = max(page_size, 256)
    step = Step([(edge + 6, 1), (edge - 14, 20), (15, 3)], page_size)
    Case(step, (4, 2), dim=128 if device.is_gpu else 32, format=format).check(device)


@every_format
def test_chunks_after_unaligned_prefixes(device, format):
    Case([(cached, 130) for cached in (1, 63, 64, 65, 127, 129)], (2, 1), format=format).check(device)


@pytest.mark.parametrize("heads", [(3, 3), (14, 2), (16, 1), (71, 1)], ids=str)
@every_format
def test_head_ratios(device, format, heads):
    Case([(0, 9), (200, 1), (65, 2), (60, 17)], heads, format=format).check(device)


@pytest.mark.parametrize(
    ("format", "dtype", "dim", "v_dim"),
    [
        *((format, BF16, *dims) for format in QUANTISED[:-1] for dims in [(80, 112), (96, 96)]),
        ("int4", BF16, 96, 96),
        ("int4", BF16, 128, 96),
        ("int4", FP16, 32, 32),
        ("fp8", FP16, 16, 48),
        ("fp8", BF16, 208, 240),
    ],
    ids=str,
)
def test_head_sizes_below_the_kernels(device, format, dtype, dim, v_dim):
    Case(MIXED, (4, 2), dim, v_dim, dtype, format=format).check(device)


@every_format
def test_float32_models(cpu, format):
    Case(MIXED, (4, 2), 160, 32, FP32, format=format).check(cpu)


@pytest.mark.parametrize("step", [Step([(0, 0), (9, 1), (70, 0), (5, 20)], tokens=30), Step([])], ids=str)
@every_format
def test_padding_and_empty_sequences(device, format, step):
    Case(step, format=format).check(device)


@pytest.mark.parametrize("new", [1, 3, 32])
@every_format
def test_stale_codes_and_scales_never_reach_the_result(device, format, new):
    step = Step([(end - new, new) for end in (32, 48, 64, 96, 301)], tokens=5 * new + 3)
    device.poison = (0.0, 0)
    clean = Case(step, (4, 1), unused=0, format=format).check(device)
    for value, byte in [(np.nan, 0xFF), (np.inf, 0x7F)]:
        device.poison, case = (value, byte), Case(step, (4, 1), unused=value, format=format)
        out, lse = map(device.numpy, case.launch(case.upload(device)))

        assert_same_bits(out, clean.out, f"out, with {value}")
        assert_same_bits(lse, clean.lse, f"lse, with {value}")


@pytest.mark.parametrize("window", [40, 129])
@every_format
def test_windows_and_sinks(device, format, window):
    step = Step([(199, 1), (190, 10), (500, 70), (56, 3), (0, 50)], page_size=16)
    step.expire(window)
    Case(step, (4, 2), format=format, window=window, sinks=random_sinks(4)).check(device)


@every_format
def test_non_causal_rows(device, format):
    Case(MIXED, (4, 2), format=format, causal=False).check(device)


@pytest.mark.parametrize("lengths", [[(9000, 1)], [(5000, 20), (0, 1), (3000, 3)]], ids=["decode", "mixed"])
@every_format
def test_long_sequences_are_split_and_merged(device, format, lengths):
    dim = 128 if device.is_gpu else 32
    Case(lengths, (4, 1), dim, format=format, sinks=random_sinks(4, mean=7)).check(device)


@pytest.mark.parametrize("format", ["int8_by_channel", "fp8_by_token", "int4"])
def test_more_work_than_workers_with_each_heads_own_scales(device, monkeypatch, format):
    monkeypatch.setenv("FDA_MAX_SMS", "3")
    Case([(40 * i, (1, 1, 20, 3)[i % 4]) for i in range(10)], (6, 3), format=format).check(device)


@pytest.mark.parametrize("format", ["fp8_by_token", "int4"])
def test_caches_and_scales_may_be_views(device, format):
    case = Case(MIXED, format=format)
    t = case.upload(device)
    for names in [("key_cache", "value_cache"), *[("k_scale", "v_scale")] * (format == "fp8_by_token")]:
        pool = np.stack([case.arrays[name] for name in names], 2)  # [pages, kv_heads, 2, ...]
        pool = device.tensor(pool)
        vars(t).update({name: pool[:, :, side] for side, name in enumerate(names)})
    case.verify(device, t, case.launch(t))


def test_codes_and_scales_beyond_32_bit_offsets(device, tmp_path):
    """Pages of 2**14 bytes in a pool of 4 GiB, each with its scales."""
    count, pages = 2**18 + 4, np.array([[2**17, 2**18, 2**17 + 2], [2**18 + 2, -1, -1]], np.int32)
    if device.is_gpu:
        pool = device.uninitialised((count, 2, 64, 64)).view(device.framework.uint8)
    else:  # a sparse file: only the pages that are touched take memory
        pool = device.framework.from_dlpack(
            np.memmap(tmp_path / "pool", "u1", "w+", shape=(count, 2, 64, 128))
        )
        (tmp_path / "pool").unlink()
    case = Case(Step([(0, 150), (0, 3)], width=3), format="fp8_by_token", stock=True)
    want, t = case.check(device), case.upload(device)
    t.key_cache, t.value_cache, t.block_tables = pool[:-1], pool[1:], device.tensor(pages)
    t.k_scale, t.v_scale = (device.tensor(np.zeros((count - 1, 2, 64), BF16)) for _ in "kv")

    assert_same_bits(device.numpy(case.launch(t)[0]), want.out)
    del pool, t
    if device.is_gpu:
        device.release_memory()


@pytest.mark.parametrize("rows", ROWS)
def test_fp8_clamps_to_448(device, rows):
    case = Case(ROWS[rows], format="fp8", scales=(1.0, 1.0), window=1)
    case.v[..., ::2], case.v[..., 1::2] = 1000, -1000
    out = case.check(device).out

    assert (out[..., ::2] == 448).all() and (out[..., 1::2] == -448).all()


@pytest.mark.parametrize("window", [1, None])
def test_a_token_of_zeros_reads_back_as_zeros(device, window):
    case = Case(MIXED, format="fp8_by_token", window=window)
    case.k[::2] = case.v[::2] = 0
    out = case.check(device).out

    assert not out[:: 2 if window else len(out)].any()


@pytest.mark.parametrize("sizes", [(1e-7, 1e9), (1e9, 1e-7)], ids=["tiny_k_huge_v", "huge_k_tiny_v"])
@every_format
def test_tiny_and_huge_scales(device, format, sizes):
    """With q as far the other way: bfloat16 has a range that float16 lacks."""
    Case(MIXED, (4, 2), format=format, sizes=sizes).check(device)


@pytest.mark.parametrize("sizes", [(2**-9, 2**11), (2**11, 2**-9)], ids=["tiny_k_huge_v", "huge_k_tiny_v"])
@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_tiny_and_huge_scales_in_float16(device, format, sizes):
    Case(MIXED, (4, 2), 64, dtype=FP16, format=format, scale_dtype=FP32, sizes=sizes).check(device)


@pytest.mark.parametrize("format", ["fp8", "int8", "int8_by_channel"])
@pytest.mark.parametrize("size", [6, 200])
def test_later_keys_may_outweigh_the_first_by_any_factor(device, monkeypatch, format, size):
    """The larger size overflows even float32 under the first tile's maximum."""
    monkeypatch.setenv("FDA_MAX_SMS", "1")  # so that nothing is split
    case = Case([(1024, 40)], (4, 1), format=format)
    case.q *= size
    case.check(device)


@pytest.mark.parametrize("rows", ROWS)
def test_tokens_of_very_unlike_sizes(device, rows):
    """Each value is twice the one before, over 24 tokens: a row must keep what a later token dwarfs."""
    case = Case(ROWS[rows], format="fp8_by_token", window=8)
    [(cached, new)] = case.step.lengths
    sizes = 2.0 ** (np.arange(cached + new) % 24 - 12)
    pages, offsets = case.step.slots(0, np.arange(cached))
    case.caches[1].scale[pages, :, offsets] *= sizes[:cached, None].astype(BF16)
    case.v *= sizes[cached:, None, None].astype(BF16)
    case.check(device)


@pytest.mark.parametrize("format", ["int8_by_channel", "int4"])
def test_channels_of_very_unlike_sizes(device, format):
    case = Case(MIXED, (4, 2), format=format)
    sizes = (2.0 ** np.random.default_rng(0).integers(-12, 13, (2, 128))).astype(BF16)
    case.caches[0].scale *= sizes.ravel()
    case.k *= sizes
    case.q /= sizes.repeat(2, 0)
    case.check(device)


def test_zero_points_at_the_ends_of_the_range(device):
    case = Case([*MIXED, (2000, 1)], (4, 2), format="int4")
    for cache in case.caches:
        cache.zero[::2], cache.zero[1::2] = -8, 7
        case.step.fill_history(np.random.default_rng(0), cache, BF16)
    case.check(device)


@pytest.mark.parametrize("variant", GPU_VARIANTS[len(GPU_KERNELS) :], ids=lambda v: "-".join(map(str, v)))
def test_every_further_kernel_merges_both_kinds_of_rows(device, variant):
    step = Step([(2500, 1), (2100, 20), (0, 70), (300, 3), (9, 1)], page_size=32, tokens=100)
    adjusts = {"soft_cap": 5.0, "alibi_slopes": alibi_slopes(4) / 64} if variant.adjusts else {}
    options = {"format": variant.format, "invariant": variant.invariant, "sinks": random_sinks(4), **adjusts}
    Case(step, (4, 1), variant.qk_dim, variant.v_dim, np.dtype(variant.dtype), **options).check(device)


def test_fp8_drafts_with_a_window_and_wide_heads(device):
    lengths = [(end - 8, 8) for end in range(1020, 1161, 20)]
    Case(lengths, (2, 1), dim=256, format="fp8", window=1024).check(device)


@pytest.mark.parametrize("lead", [12, 18])
def test_a_long_sum_after_a_dominant_key(device, monkeypatch, lead):
    """Key 5 leads by this much. The others together weigh as much, or each is below float16's least."""
    new, dim = (128, 128) if device.is_gpu else (20, 16)
    case = Case([(1280 - new, new)], (1, 1), dim, format="fp8", scales=(1.0, 0.25), scale=0.125)
    short, case.step = case.step.pages[0], Step([(2**17 - new, new)])
    pages = [0, *np.resize(short[1:18], 2045), *short[18:20]]  # the middle repeats
    case.step.pages = case.step.block_tables = np.array([pages], np.int32)
    case.q[..., 0], case.key_cache[..., 0], case.key_cache[0, 0, 5] = lead / 8, 0, 0
    case.key_cache[0, 0, 5, 0] = 64
    case.value_cache[..., ::2] = 16  # a mean, so that what a sum loses adds up
    case.value_cache[0, 0, 5] = 1
    t = case.upload(device)
    want = case.verify(device, t, case.launch(t)).want

    monkeypatch.setenv("FDA_MAX_SMS", "1")  # no split, which would give the later keys a maximum of their own
    assert_output(device.numpy(case.launch(t)[0]), want, case.step)
