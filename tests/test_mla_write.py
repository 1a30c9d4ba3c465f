"""write_mla_cache(): the bytes of each cache, the prologue, and what must not change."""

import numpy as np
import pytest
import reference
from cases import MIXED, Step, assert_same_bits
from devices import BF16, FP16, FP32
from latents import (
    FORMATS,
    FP8_SCALE,
    batch_for,
    blank_latents,
    cos_sin_table,
    decode_latents,
    encode_latents,
    index_views,
    quantise_index,
    turned,
)

import fd_attention as fda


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
def test_each_cache_gets_its_bytes_and_no_other_changes(cpu, format, dtype):
    case = Write(format=format, dtype=dtype)
    case.arrays["latent"][0], case.arrays["latent"][1, :2] = 0, (1000, -1000)
    got, want = case.run(cpu), case.arrays
    rows = np.concatenate([want["latent"], want["k_rope"]], -1)[case.rows]
    want["latent_cache"][case.slots] = encode_latents(format, rows, dtype)
    for view, part in zip(
        index_views(want["index_cache"]), quantise_index(want["index_k"][case.rows]), strict=True
    ):
        view[case.slots] = part
    for name, cache in got.items():
        assert_same_bits(cache, want[name], name)


def test_index_scales_are_the_next_power_of_two(cpu):
    case = Write([(0, 3)], dtype=FP32)
    case.arrays["index_k"][:3] = np.float32([[0], [-3.5], [3.6]])
    scales = index_views(case.run(cpu)["index_cache"])[1][case.slots]
    assert scales.tolist() == [2**-22, 2**-7, 2**-6]


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_norms_come_before_rope(cpu, interleaved):
    norm, index_norm, bias = (
        np.random.default_rng(n).normal(1, 0.5, n).astype(FP32) for n in (512, 128, 129)
    )
    table, bias = cos_sin_table(201), bias[1:]  # up to the step's last position
    case = Write(dtype=FP32, norm=norm, index_norm=index_norm, index_bias=bias, cos_sin=table)
    case.arrays["index_k"] += 3
    got = case.run(cpu, eps=0.5, index_eps=0.25, index_interleaved=interleaved)

    latent, rope, key = (
        case.arrays[name][case.rows].astype(float) for name in ("latent", "k_rope", "index_k")
    )
    rope = turned(rope[:, None], case.positions, table, neox=False)[:, 0]
    want = np.concatenate([reference.rms_norm(latent, norm, 0.5), rope], -1)
    np.testing.assert_allclose(decode_latents("plain", got["latent_cache"][case.slots]), want, atol=2e-6)
    key = reference.rms_norm(key - key.mean(-1, keepdims=True), index_norm, 0.25) + bias
    key = turned(key[:, None], case.positions, table, neox=not interleaved)[:, 0]
    codes, scales = (view[case.slots] for view in index_views(got["index_cache"]))
    assert_same_bits(scales, quantise_index(key)[1])
    half_a_step = np.maximum(abs(key) / 16, scales[:, None] / 1024)
    assert (abs(codes.astype(float) * scales[:, None] - key) <= half_a_step + 2e-6).all()


def test_a_prompt_leaves_the_same_cache_however_it_is_chunked(cpu):
    whole = Write([(0, 150)], "fp8_ds_mla", cos_sin=cos_sin_table(150))
    want, caches = whole.run(cpu), {}
    for first, count in [(0, 37), (37, 100), (137, 13)]:
        chunk = Write([(first, count)], "fp8_ds_mla", **whole.arrays | caches)
        chunk.step.block_tables = whole.step.pages
        for name in ("latent", "k_rope", "index_k"):
            chunk.arrays[name] = whole.arrays[name][first : first + count]
        caches = chunk.run(cpu)
    for name, cache in caches.items():
        assert_same_bits(cache, want[name], name)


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
