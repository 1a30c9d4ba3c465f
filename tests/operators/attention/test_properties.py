"""Random shapes, lengths and options of every kind together, each drawn from its seed."""

import numpy as np
import pytest
from assertions import assert_same_bits
from cases import Case, FusedCase
from devices import BF16, FP16, FP32
from masks import alibi_slopes, offsets_of, random_forests, random_offsets, random_sinks, random_trees, widest
from prefixes import random_prefixes
from quantisation import QUANTISED
from runner import (
    FORMATS,
    Runner,
    random_bias,
    random_cache,
    random_int32_input,
    random_norm,
    random_output,
    rope_table,
)
from steps import Step
from variants import GPU_KERNELS, GPU_SPARSE_VARIANTS, GPU_VARIANTS

import fd_attention as fda
from fd_attention.operators.attention.kernels import Variant

DRAFTS = 8
SHARING = 10_000  # the seeds from here on draw shared and nested tables


class Draw:
    def __init__(self, seed):
        self.seed, self.rng, self.shares = seed, np.random.default_rng(seed), seed >= SHARING

    def of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def mostly(self, index, *choices):
        """A draw with shared tables leans to the choice that lets them be shared."""
        return choices[index] if self.shares and self.chance(0.7) else self.of(*choices)

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def length(self, longest):
        """Often beside a multiple of 16 or 64, where pages and tiles end."""
        length = int(longest ** self.rng.random())
        edge = self.of(1, 16, 64)
        return max(0, length // edge * edge + self.between(-1, 1))

    def step(self):
        lengths = [
            (
                self.of(0, self.length(400), self.length(3000)),
                self.of(0, 1, 1, self.between(2, 8), self.length(150)),
            )
            for _ in range(self.between(1, 8))
        ]
        shared = ()
        if self.shares:
            lengths, shared = random_prefixes(self.rng, lengths[:2], self.between(2, 7))
        tokens = sum(new for _, new in lengths) + self.of(0, 0, 1, 37)
        return Step(
            lengths,
            self.of(16, 16, 32, 48, 64, 64, 128, 256, *(() if self.shares else (544, 1024))),
            tokens=tokens,
            seed=self.seed,
            drafts=DRAFTS,
            shared=shared,
        )

    def heads(self):
        kv_heads = self.between(1, 3)
        return kv_heads * self.of(1, 2, 3, 4, 5, 7, 8, 9, 16, 17), kv_heads

    def variant(self, device, equal=False, plain=False, sparse=False):
        """On a GPU the seeds take its kernels in turn, with any head sizes that these serve."""
        if device.is_gpu:
            kernels = (
                GPU_VARIANTS[: len(GPU_KERNELS)] if plain else GPU_VARIANTS + GPU_SPARSE_VARIANTS * sparse
            )
            kernels = [variant for variant in kernels if variant.qk_dim == variant.v_dim or not equal]
            variant = kernels[self.seed % len(kernels)]
        elif plain:
            variant = Variant(self.of(BF16, FP16, FP32).name, 256, 256)
        else:
            format = self.of("plain", "plain", *QUANTISED)
            variant = Variant(
                self.of(BF16, FP16, FP32).name,
                256,
                256,
                format,
                self.chance(0.1 if self.shares else 0.3),
                self.chance(0.6),
                sparse and self.chance(0.1 if self.shares else 0.4),
            )
        unit = {"plain": 8, "int4": 32}.get(variant.format, 16)
        spare = (variant.qk_dim % 64 or 64 if device.is_gpu else 256) // unit - 1
        dim, v_dim = (limit - unit * self.between(0, spare) for limit in variant[1:3])
        if device.is_gpu and self.chance(0.5):
            return variant
        return variant._replace(qk_dim=dim, v_dim=dim if equal else v_dim)

    def adjustments(self, variant, step, heads):
        """Any of the four, and at least one if the variant has them."""
        if not variant.adjusts:
            return {}
        block = self.between(1, 100)
        options = {
            "soft_cap": self.of(1.0, 5.0, 50.0),
            "alibi_slopes": alibi_slopes(heads[0], self.of(FP32, np.dtype(variant.dtype))),
            "tree": random_trees(step, DRAFTS + self.of(0, 3)),
            "offsets": self.mostly(
                1, random_offsets(step), offsets_of(step, lambda i, _: (0, (i // block + 1) * block))
            ),
        }
        certain = self.of(*options)
        return {name: value for name, value in options.items() if name == certain or self.chance(0.4)}

    def public_masks(self, variant, step, heads):
        """Any of the public masks and score options that lead to this variant."""
        causal = not variant.adjusts or self.chance(0.7)
        options = {"causal": causal, "window": self.window(True), "chunk": self.window(True)}
        if variant.blocks and (not variant.adjusts or (causal and self.chance(0.4))):
            options["block_sparse"] = fda.BlockSparse(self.of(16, 64), self.between(1, 4), self.between(1, 5))
        if not variant.adjusts:
            return options
        windows = [self.of(options["window"], 1 + self.length(600)) for _ in range(heads[0])]
        others = {
            "soft_cap": 5.0,
            "alibi_slopes": alibi_slopes(heads[0]),
            "sees": random_forests(step, DRAFTS - self.of(0, 3)),
            "key_ranges": self.mostly(
                1, random_offsets(step), offsets_of(step, lambda i, _: (0, (i // 37 + 1) * 37))
            ),
        }
        certain = self.of(*others)
        options |= {name: value for name, value in others.items() if name == certain or self.chance(0.35)}
        options["window"] = self.mostly(
            0, options["window"], windows, sorted(windows, key=lambda x: x or 2**30)
        )
        sinks = 1 + self.length(200)
        if variant.blocks and "block_sparse" not in options:  # sink tokens beside a window bring a pattern
            options |= {
                "window": options["window"] if widest(options["window"]) else 90,
                "sink_tokens": sinks,
            }
        elif variant.blocks or not widest(options["window"]):
            options["sink_tokens"] = self.of(0, sinks)
        return options

    def window(self, allowed):
        if not (allowed and self.chance(0.4)):
            return None
        return self.between(200, 800) if self.shares else 1 + self.length(600)


@pytest.fixture
def draw(seed, monkeypatch):
    if seed >= SHARING:
        monkeypatch.setenv("FDA_SHARE_PREFIXES", "always" if seed % 13 else "auto")
    return Draw(seed)


def sharing_seeds(first, count):
    """Three rounds of `count`, of which the quick form has half of one."""
    seeds = range(SHARING + first, SHARING + first + 3 * count)
    return [pytest.param(seed, marks=[pytest.mark.long] * (i >= count // 2)) for i, seed in enumerate(seeds)]


def shown(options):
    return {
        name: f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray) else x for name, x in options.items()
    }


def assert_a_decode_agrees(device, draw, case, tensors, result):
    """Attends one of the step's tokens again, alone."""
    step, row = case.step, draw.between(0, case.step.cu_seqlens_q[-1] - 1)
    seq = np.searchsorted(step.cu_seqlens_q, row, "right") - 1
    length = step.cached[seq] + row - step.cu_seqlens_q[seq] + 1
    batch = fda.Batch(
        *(device.tensor(np.array(x, np.int32)) for x in ([0, 1], [length], step.block_tables[[seq]]))
    )
    tensors.q = device.tensor(case.q[[row]])
    for name, got in zip(("out", "lse"), case.attend(tensors, batch), strict=True):
        assert_same_bits(device.numpy(got), getattr(result, name)[[row]], f"{name} of {step.locate_row(row)}")


@pytest.mark.parametrize("seed", [*range(3 * len(GPU_VARIANTS)), *sharing_seeds(0, len(GPU_VARIANTS))])
def test_the_core(device, draw):
    step, heads, causal, variant = draw.step(), draw.heads(), draw.chance(0.8), draw.variant(device)
    dtype, dim = np.dtype(variant.dtype), variant.qk_dim
    options = draw.adjustments(variant, step, heads)
    options |= {
        "causal": causal,
        "window": draw.window(causal or "offsets" in options),
        "scale": draw.of(None, None, 0.3 / dim**0.5, 2 / dim**0.5),
        "sinks": draw.of(None, None, random_sinks(heads[0], FP32), random_sinks(heads[0], dtype)),
        "invariant": variant.invariant,
        "format": variant.format,
        "scale_dtype": draw.of(dtype, FP32),
    }
    if variant.format == "fp8":
        options |= draw.of({}, {"stock": True}, {"scales": (0.02, 0.3)})
    if "offsets" not in options:
        step.expire(options["window"])
    elif options["window"]:
        options["sink_keys"] = draw.of(0, 1 + draw.length(100))
    print(step, heads, variant, shown(options))
    case = Case(step, heads, dim, variant.v_dim, dtype, **options)
    result = case.check(device)

    if variant.invariant and causal and step.live() and options.keys().isdisjoint(["tree", "offsets"]):
        tensors = case.upload(device)
        case.launch(tensors)
        assert_a_decode_agrees(device, draw, case, tensors, result)


@pytest.mark.parametrize(
    "seed",
    [
        *range(1000, 1000 + 3 * len(GPU_VARIANTS + GPU_SPARSE_VARIANTS)),
        *sharing_seeds(1000, len(GPU_VARIANTS + GPU_SPARSE_VARIANTS)),
    ],
)
def test_the_public_options_together(device, draw):
    """Through write_and_attend(), and then through paged_attention() with fewer keys if that is allowed."""
    step, heads, variant = draw.step(), draw.heads(), draw.variant(device, sparse=True)
    dtype, dim = np.dtype(variant.dtype), variant.qk_dim
    options = draw.public_masks(variant, step, heads)
    options |= {"sinks": draw.of(None, random_sinks(heads[0])), "invariant": variant.invariant}
    options |= {"format": variant.format, "scale_dtype": draw.of(dtype, FP32)}
    if variant.format in ("fp8", "int8") and draw.chance(0.3):
        options["scales"] = (0.02, 0.03)
    rope = draw.of(None, (dim, draw.chance(0.5)), (2 * draw.between(1, dim // 2), draw.chance(0.5)))
    axes = [draw.between(0, 2) for _ in range(rope[0] // 2)] if rope and draw.chance(0.5) else None
    if not options.get("sink_tokens"):
        step.expire(widest(options["window"]))
    print(step, heads, variant, rope, axes, shown(options))
    sizes = {"heads": heads, "dim": dim, "v_dim": variant.v_dim, "dtype": dtype}
    case = FusedCase(step, rope, draw.chance(0.5), draw.of(dtype, FP32), axes, **sizes, **options)
    case.norm_after_rope = draw.chance(0.3)
    assert case.variant == variant._replace(
        **{name: getattr(case.variant, name) for name in ("qk_dim", "v_dim")}
    )
    case.check(device)

    if not options["causal"] or "key_ranges" in options:
        lengths = [(draw.between(0, new + 2) - new, new) for _, new in step.lengths]
        fewer = Step(lengths, step.page_size, tokens=step.tokens, seed=draw.seed)
        Case(fewer, **sizes, **options).check_attention_alone(device)


@pytest.mark.parametrize(
    ("route", "seed"),
    [
        *(("fused", seed) for seed in [*range(100, 160), *range(SHARING + 200, SHARING + 208)]),
        *(pytest.param("fused", SHARING + seed, marks=pytest.mark.long) for seed in range(208, 260)),
        *(("staged", seed) for seed in [*range(7), SHARING + 300, SHARING + 301]),
    ],
)
def test_the_backend(device, route, draw):
    """The staged route refuses most options, and attends to a prompt's keys before they are quantised."""
    step, heads, causal = draw.step(), draw.heads(), draw.chance(0.8)
    variant = draw.variant(device, equal=True, plain=route == "staged")
    dtype, dim = np.dtype(variant.dtype), variant.qk_dim
    format = next(name for name, ours in FORMATS.items() if ours == variant.format)
    adjustments = draw.adjustments(variant, step, heads)
    neox, positions = draw.chance(0.5), step.kv_lens.max() + draw.between(0, 1)
    pairs, repeat = draw.of((dim // 2, 1), (dim // 2, 1 + neox), (draw.between(1, dim // 2), 1))
    layers = [
        {
            "use_neox_rotary_style": neox,
            "sliding_window": draw.window(causal or "offsets" in adjustments) or 0,
            "qkv_bias": draw.of(None, random_bias(heads, dim, dtype)),
            "sinks": draw.of(None, random_sinks(heads[0], dtype)),
            "alibi_slopes": adjustments.get("alibi_slopes"),
            "logits_soft_cap": adjustments.get("soft_cap"),
            "qk_norm_before_rope": draw.chance(0.2),
            **draw.of({}, random_norm(dim)),
            **draw.of({}, {}, random_int32_input(heads, dim)),
            **draw.of({}, {}, {}, *(random_output(kind, heads, dim, dtype) for kind in ("int8", "fp8"))),
            **random_cache(format, heads[1], dim, dtype),
        }
        for _ in range(draw.between(1, 2))
    ]
    if route == "staged":
        refused = ("sliding_window", "qkv_bias", "sinks", "qkv_scale", "out_scale")
        layers = [{name: x for name, x in layer.items() if name not in refused} for layer in layers]
    slots = len(step.lengths) + draw.between(0, 1) if draw.chance(0.25) else None
    table = rope_table(positions, pairs, repeat, slots) if draw.chance(0.9) else None
    masks = {name: adjustments.get(name) for name in ("tree", "offsets")}
    fields = {"rope_already_applied": draw.chance(0.15), "is_dummy_or_profile_run": draw.chance(0.15)}
    print(step, heads, variant, shown({"causal": causal, "rope": table} | masks | fields))
    print(*map(shown, layers), sep="\n")
    runner = Runner(
        device,
        step,
        layers,
        heads,
        dim,
        dtype,
        causal,
        table,
        invariant=variant.invariant,
        route=route,
        **masks,
    )
    runner.meta = runner.new_meta(**fields)
    runner.check()
