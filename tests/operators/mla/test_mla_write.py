"""write_mla_cache(): the bytes of each cache, the prologue, and what must not change. Large gathers too."""

from types import SimpleNamespace

import numpy as np
import pytest
import reference
from assertions import assert_same_bits, rounding
from devices import BF16, FP16, FP32
from harness import CALLER, batch_for, slots_batch
from latents import (
    FORMATS,
    FP8_SCALE,
    LatentCase,
    blank_latents,
    cos_sin_table,
    decode_latents,
    encode_latents,
    fastdeploy_indices,
    index_views,
    positions_of,
    quantise_index,
    random_indices,
    turned,
)
from steps import MIXED, Step

import fd_attention as fda
from fd_attention.operators.mla import operators


class Write:
    def __init__(self, lengths=MIXED, format="plain", dtype=BF16, **options):
        self.step = step = Step(lengths, 16, tokens=sum(new for _, new in lengths) + 2)
        rng = np.random.default_rng(0)
        self.options = {"k_scale": FP8_SCALE} if format == "fp8" else {}
        self.arrays = {
            "latent": step.random_rows(rng, (512,), dtype),
            "k_rope": step.random_rows(rng, (64,), dtype),
            "index_k": step.random_rows(rng, (128,), dtype),
            "latent_cache": blank_latents(format, step.num_pages, 16, dtype),
            "index_cache": np.full((step.num_pages, 16, 132), 0xFF, np.uint8),
            **options,
        }
        self.rows, self.positions, *slots = step.new_tokens()
        self.slots = tuple(slots)

    def run(self, device, **options):
        self.tensors = {name: device.tensor(x) for name, x in self.arrays.items() if x is not None}
        fda.write_mla_cache(**self.tensors, batch=batch_for(device, self.step), **self.options, **options)
        return self.caches(device)

    def caches(self, device):
        return {name: device.numpy(x) for name, x in self.tensors.items() if name.endswith("cache")}


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("format", FORMATS)
def test_each_cache_gets_its_bytes_and_no_other_changes(device, format, dtype):
    if device.is_gpu and dtype == FP32:
        pytest.skip("GPUs take 16-bit models")
    case = Write(format=format, dtype=dtype)
    case.arrays["latent"][0], case.arrays["latent"][1, :2] = 0, (1000, -1000)
    got, want = case.run(device), case.arrays
    rows = np.concatenate([want["latent"], want["k_rope"]], -1)[case.rows]
    want["latent_cache"][case.slots] = encode_latents(format, rows, dtype)
    for view, part in zip(
        index_views(want["index_cache"]), quantise_index(want["index_k"][case.rows]), strict=True
    ):
        view[case.slots] = part
    for name, cache in got.items():
        assert_same_bits(cache, want[name], name)


def test_index_scales_are_the_next_power_of_two(device):
    case = Write([(0, 3)])
    case.arrays["index_k"][:3] = np.float32([[0], [-3.5], [3.6]])
    scales = index_views(case.run(device)["index_cache"])[1][case.slots]
    assert scales.tolist() == [2**-22, 2**-7, 2**-6]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("short_weights", [False, True])
def test_the_norms_come_before_rope(device, interleaved, short_weights):
    dtype = FP16 if device.is_gpu else FP32
    weights = dtype if short_weights else FP32
    norm, index_norm, bias = (
        np.random.default_rng(n).normal(1, 0.5, n).astype(weights) for n in (512, 128, 129)
    )
    table, bias = cos_sin_table(201).astype(weights), bias[1:]  # up to the step's last position
    case = Write(dtype=dtype, norm=norm, index_norm=index_norm, index_bias=bias, cos_sin=table)
    case.arrays["index_k"] += 3
    got = case.run(device, eps=0.5, index_eps=0.25, index_interleaved=interleaved)

    table = table.astype(FP32)
    latent, rope, key = (
        case.arrays[name][case.rows].astype(float) for name in ("latent", "k_rope", "index_k")
    )
    rope = turned(rope[:, None], case.positions, table, neox=False)[:, 0]
    want = np.concatenate([reference.rms_norm(latent, norm, 0.5), rope], -1)
    np.testing.assert_allclose(
        decode_latents("plain", got["latent_cache"][case.slots]), want, rtol=rounding(dtype), atol=2e-6
    )
    key = reference.rms_norm(key - key.mean(-1, keepdims=True), index_norm, 0.25) + bias
    key = turned(key[:, None], case.positions, table, neox=not interleaved)[:, 0]
    codes, scales = (view[case.slots] for view in index_views(got["index_cache"]))
    assert_same_bits(scales, quantise_index(key)[1])
    half_a_step = np.maximum(abs(key) / 16, scales[:, None] / 1024)
    assert (abs(codes.astype(float) * scales[:, None] - key) <= half_a_step + 2e-6).all()


def test_a_prompt_leaves_the_same_cache_however_it_is_chunked(device):
    whole = Write([(0, 150)], "fp8_ds_mla", cos_sin=cos_sin_table(150))
    want, caches = whole.run(device), {}
    for first, count in [(0, 37), (37, 100), (137, 13)]:
        chunk = Write([(first, count)], "fp8_ds_mla", **whole.arrays | caches)
        chunk.step.block_tables = whole.step.pages
        for name in ("latent", "k_rope", "index_k"):
            chunk.arrays[name] = whole.arrays[name][first : first + count]
        caches = chunk.run(device)
    for name, cache in caches.items():
        assert_same_bits(cache, want[name], name)


def test_views_and_tensor_scales_give_the_same_bytes(device):
    """Rows are slices of one projection, weights are not aligned, and there is no index cache."""
    norm, table = np.random.default_rng(0).normal(1, 0.5, 513).astype(FP32), cos_sin_table(201)
    case = Write(format="fp8", norm=norm[1:], cos_sin=table)
    want, arrays = case.run(device)["latent_cache"], case.arrays
    fused, cache = (
        device.tensor(np.hstack([arrays["k_rope"], arrays["latent"]])),
        device.tensor(arrays["latent_cache"]),
    )
    k_scale, norm, table = map(device.tensor, (np.float32([FP8_SCALE]), norm, table))
    options = {"k_scale": k_scale, "norm": norm[1:], "cos_sin": table}
    fda.write_mla_cache(fused[:, 64:], fused[:, :64], cache, batch_for(device, case.step), **options)
    assert_same_bits(device.numpy(cache), want)


def test_a_gpu_skips_a_refused_sequence_and_replays_with_other_lengths(gpu):
    case = Write([(3, 1), (41, 2), (0, 5)], "fp8_ds_mla")
    t = {name: gpu.tensor(x) for name, x in case.arrays.items()}
    lengths = [gpu.tensor(x) for x in (np.int32([0, 1, 2, 3]), np.int32([1, 1, 1]), case.step.block_tables)]
    batch = fda.Batch(*lengths)
    replay = gpu.capture(lambda: fda.write_mla_cache(**t, batch=batch))
    case.step.block_tables[1, 0] = 99
    for tensor, array in zip(
        (*lengths, *t.values()),
        (case.step.cu_seqlens_q, case.step.kv_lens, case.step.block_tables, *case.arrays.values()),
        strict=True,
    ):
        gpu.assign(tensor, array)
    replay()
    gpu.synchronize()
    with pytest.raises(ValueError, match=r"sequence 1 .* page id outside the cache"):
        batch.check()
    for name, want in case.run(gpu).items():
        got = gpu.numpy(t[name])
        assert_same_bits(got, want, name)
        written = np.flatnonzero((got != 0xFF).any((1, 2)))
        assert written.tolist() == sorted(case.step.pages[[0, 2], 0])


@pytest.mark.parametrize(("format", "dtype"), [("plain", FP16), ("fp8", BF16), ("fp8_ds_mla", FP16)], ids=str)
def test_a_gpu_gathers_more_keys_than_its_grid_holds(gpu, format, dtype):
    case = LatentCase(Step([(8300, 1)] + [(2, 1)] * 9, 16), 1, format, dtype)
    starts = np.cumsum([0, *case.step.kv_lens], dtype=np.int32)
    batch = slots_batch(gpu, case.step, key_starts=gpu.tensor(starts), key_rows=int(starts[-1]))
    k_scale = FP8_SCALE if format == "fp8" else None
    got = operators.gather(CALLER, gpu.tensor(case.q), gpu.tensor(case.cache), batch, k_scale)
    assert_same_bits(
        gpu.numpy(got), np.concatenate([case.keys(seq) for seq in range(10)]).astype(FP32).astype(dtype)
    )


def test_thousands_of_slots_on_thousands_of_pages_become_positions(device):
    step = Step([(150_000, 2), (0, 5), (40, 1)], 16, tokens=9)
    cache = np.zeros((step.num_pages, 16, 576), np.uint8)
    case = SimpleNamespace(
        step=step, q=np.zeros((9, 1, 576), BF16), cache=cache, indices=random_indices(step, 4100)
    )
    got = positions_of(device, case, fastdeploy_indices(case), slots_batch(device, step))
    assert np.array_equal(got[:8], case.indices[:8]) and (got[8] == -1).all()


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"index_k": None}, TypeError, "index_k must be a tensor"),
        ({"index_cache": None}, TypeError, "index_cache must be a tensor"),
        ({"index_cache": np.zeros((3, 16, 132), np.uint8)}, ValueError, "index_cache has shape"),
        ({"index_norm": np.ones(128, FP32)}, TypeError, "index_bias must be a tensor"),
        ({"norm": np.ones(576, FP32)}, ValueError, "norm has shape"),
        ({"k_rope": np.ones((5, 32), BF16)}, ValueError, "k_rope has shape"),
        ({"cos_sin": cos_sin_table(42)}, ValueError, "sequence 1 .* longer than the RoPE table"),
        ({"page": 99}, ValueError, "sequence 1 .* page id outside the cache"),
    ],
)
def test_bad_input_leaves_both_caches_untouched(cpu, change, error, words):
    case = Write([(3, 1), (41, 2)], **change)
    case.step.block_tables[1, 0] = case.arrays.pop("page", case.step.pages[1, 0])
    with pytest.raises(error, match=words):
        case.run(cpu)
    for name, cache in case.caches(cpu).items():
        assert_same_bits(cache, case.arrays[name], name)
