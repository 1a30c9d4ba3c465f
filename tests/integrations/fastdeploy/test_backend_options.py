"""FlashAttentionBackend's cache formats, masks and quantised ends, on prompts, drafts and decodes alike."""

import numpy as np
import pytest
from assertions import assert_same_bits
from devices import BF16, FP16, FP32
from masks import alibi_slopes, offsets_of, random_offsets, random_sinks, random_trees, tree_of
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
from steps import MIXED, Step

import fd_attention as fda

HEADS = (8, 2)
QUANTISED = [name for name in FORMATS if name != "none"]


def cache(format, dim=128, dtype=BF16):
    return random_cache(format, HEADS[1], dim, dtype)


@pytest.mark.parametrize("format", QUANTISED)
def test_each_cache_format(device, format):
    step = Step([*MIXED, (3000, 1)], tokens=128)
    Runner(device, step, [cache(format), cache(format) | {"sliding_window": 70}]).check()


@pytest.mark.parametrize("format", QUANTISED)
def test_an_unaligned_prefix_keeps_its_bytes(device, format):
    Runner(device, [(cached, 130) for cached in (1, 63, 64, 65, 127, 129)], [cache(format)]).check()


@pytest.mark.parametrize("format", ["cache_int8", "cache_fp8"])
def test_keys_and_values_each_take_their_own_scale(device, format):
    """Every value is 3, which is stored exactly. A swapped or dropped scale would double or halve it."""
    layer = cache(format)
    for side, scale in (("k", 0.25), ("v", 0.5)):
        layer[f"cache_{side}_out_scale"] = np.full(2, scale, BF16)
        layer[f"cache_{side}_scale"] = np.full(2, 1 / scale, BF16)
    runner = Runner(device, [(0, 70), (0, 1)], [layer])
    qkv = runner.arrays["qkv0"]
    qkv[:, -256:] = 3
    runner.load(runner.step, qkv0=qkv)
    assert np.abs(runner.check()[0].astype(FP32) - 3).max() <= 2**-6


@pytest.mark.parametrize("format", ["none", "block_wise_fp8"])
def test_scales_that_the_format_does_not_use_are_not_applied(device, format):
    Runner(device, MIXED, [cache("cache_int4_zp") | {"cache_quant_type_str": format}]).check()


@pytest.mark.parametrize("format", QUANTISED)
@pytest.mark.parametrize("value", [0, 1000, -1000])
def test_zero_and_huge_tokens_are_encoded(device, format, value):
    runner = Runner(device, [(0, 5), (0, 1)], [cache(format)], rope=None)
    qkv = runner.arrays["qkv0"]
    qkv[:, :1024], qkv[:, 1024:] = 0, value
    runner.load(runner.step, qkv0=qkv)
    runner.check()


def test_scales_by_channel_may_have_an_axis_for_the_heads(device):
    runner = Runner(device, MIXED, [cache("cache_int8_by_channel")])
    for name in ("cache_k_scale", "cache_v_scale", "cache_k_out_scale", "cache_v_out_scale"):
        setattr(runner.layers[0], name, device.tensor(runner.options[0][name].reshape(2, 128)))
    runner.check()


@pytest.mark.parametrize("bias", [False, True], ids=["scale", "scale_and_bias"])
@pytest.mark.parametrize(
    ("dtype", "dim", "format"), [(BF16, 128, "none"), (FP16, 64, "none"), (FP16, 64, "cache_fp8")], ids=str
)
def test_int32_qkv(device, dtype, dim, format, bias):
    layer = random_int32_input(HEADS, dim) | cache(format, dim, dtype)
    layer["qkv_bias"] = random_bias(HEADS, dim, dtype) if bias else None
    Runner(device, Step(MIXED, tokens=128), [layer], HEADS, dim, dtype).check()


@pytest.mark.parametrize(
    "changes",
    [{}, {"linear_shift": None, "linear_smooth": None}, {"quant_min_bound": -20.0}],
    ids=["shifted", "unshifted", "bound"],
)
@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_quantised_output(device, kind, changes):
    Runner(device, Step(MIXED, tokens=128), [random_output(kind, HEADS, 128) | changes]).check()


@pytest.mark.parametrize("neox", [False, True], ids=["interleaved", "neox"])
def test_rope_3d_has_a_table_for_each_slot(device, neox):
    table = rope_table(201, 64, repeat=1 + neox, slots=len(MIXED) + 2)
    Runner(device, MIXED, [{"use_neox_rotary_style": neox}], rope=table).check()


@pytest.mark.parametrize("name", ["rope_3d", "use_3d_rope"])
def test_rope_3d_by_its_older_names(cpu, name):
    runner = Runner(cpu, MIXED, rope=rope_table(201, 64, slots=len(MIXED)))
    del runner.config.enable_rope_3d_runtime
    setattr(runner.config.model_config, name, True)
    runner.backend = fda.FlashAttentionBackend(runner.config, 2, 8, 128)
    runner.check()


@pytest.mark.parametrize(
    "layer",
    [
        {"alibi_slopes": alibi_slopes(8)},
        {"logits_soft_cap": 1.5},
        {"logits_soft_cap": 0},
        {"sliding_window": -1},
        {"sliding_window": None},
    ],
    ids=["alibi", "soft_cap", "no_cap", "window_-1", "window_none"],
)
def test_score_options(device, layer):
    Runner(device, MIXED, [layer]).check()


def test_a_tree_applies_to_drafts_and_not_to_prompts(device):
    step = Step([(62, 5), (0, 5), (130, 3), (70, 1), (20, 5)], drafts=5)
    step.prompt[4] = 5
    Runner(device, step, tree=random_trees(step, 6)).check()


def test_a_sibling_does_not_reach_other_branches(device):
    runner = Runner(device, Step([(62, 5)], drafts=5), tree=tree_of([-1, 0, 0, 1, 2])[None])
    before = runner.check()[0]
    qkv = runner.arrays["qkv0"]
    qkv[1, -256:] = 9
    runner.load(runner.step, qkv0=qkv)
    after = runner.check()[0]

    assert_same_bits(after[[0, 2, 4]], before[[0, 2, 4]])
    assert (after[[1, 3]] != before[[1, 3]]).mean() > 0.9


@pytest.mark.parametrize("causal", [True, False])
def test_mask_offsets(device, causal):
    step = Step(MIXED, tokens=128)
    Runner(device, step, [{}, {"sliding_window": 30}], causal=causal, offsets=random_offsets(step)).check()


def test_later_layers_may_be_given_other_offsets(device):
    step = Step(MIXED)
    runner = Runner(device, step, [{}, {}], offsets=offsets_of(step, lambda _, lengths: (0, lengths)))
    offsets = runner.meta.attn_mask_offsets
    runner.backend.init_attention_metadata(runner.meta)
    outs = []
    for layer, mask in zip(runner.layers, (None, offsets), strict=True):
        runner.meta.attn_mask_offsets = mask
        qkv = runner.tensors[f"qkv{layer.layer_id}"]
        outs.append(runner.backend.forward(None, None, None, qkv, None, None, layer, runner.meta))
    assert_same_bits(device.numpy(outs[1]), runner.check()[1])


@pytest.mark.parametrize("format", FORMATS)
def test_every_option_together(device, format):
    step = Step(MIXED, page_size=16, tokens=128)
    layer = cache(format) | random_int32_input(HEADS, 128) | random_output("int8", HEADS, 128)
    layer |= {"qkv_bias": random_bias(HEADS, 128), "use_neox_rotary_style": True, **random_norm(128)}
    layer |= {"sinks": random_sinks(8), "alibi_slopes": alibi_slopes(8), "logits_soft_cap": 4.0}
    masks = {"tree": random_trees(step), "offsets": random_offsets(step)}
    table = rope_table(201, 32, slots=len(MIXED))
    Runner(device, step, [layer | {"sliding_window": 70}], rope=table, **masks).check()


def test_eight_drafts_over_a_windowed_fp8_cache_of_wide_heads(device):
    step = Step([(length - 8, 8) for length in (1020, 1024, 1025, 1031, 1033, 1088, 1160)], drafts=8)
    Runner(device, step, [cache("cache_fp8", 256) | {"sliding_window": 1024}], dim=256).check()


def _last_rows(device, layer, tokens, chunks, neighbours):
    """The outputs for one request's tokens, fed in chunks from the slot after its neighbours."""
    slot, outs, done, kept = len(neighbours), [], 0, None
    for count in chunks:
        step = Step([*neighbours, (done, count)], seed=done)
        runner = Runner(device, step, [layer], rope=rope_table(1024, 64), invariant=True)
        arrays, caches = runner.arrays, [name for name in runner.arrays if name.startswith(("key", "value"))]
        arrays["qkv0"][step.rows(slot)] = tokens[done : done + count]
        pages = step.pages[slot][step.pages[slot] >= 0]
        for name, earlier in (kept or {}).items():
            arrays[name][pages[: len(earlier)]] = earlier
        runner.load(step, **arrays)
        outs.append(device.numpy(runner.run()[0])[step.rows(slot)])
        kept, done = {name: device.numpy(runner.tensors[name])[pages] for name in caches}, done + count
    return np.concatenate(outs)


@pytest.mark.parametrize(
    "layer",
    [random_norm(128), cache("block_wise_fp8"), cache("cache_int4_zp") | {"logits_soft_cap": 5.0}],
    ids=["plain", "block_wise_fp8", "int4"],
)
def test_deterministic_mode_gives_the_same_bits_in_any_batch_and_phase(device, layer):
    tokens = np.random.default_rng(7).standard_normal((700, 1536), FP32).astype(BF16)
    whole = _last_rows(device, layer, tokens, [700], [])
    assert np.isfinite(whole.astype(FP32)).all()
    assert_same_bits(_last_rows(device, layer, tokens, [37, 657, 1, 4, 1], [(900, 1), (0, 30)]), whole)


def test_deterministic_mode_is_right(device):
    Runner(device, [*MIXED, (3000, 1)], [random_norm(128)], invariant=True).check()


@pytest.mark.parametrize("defaults_on_class", [False, True])
def test_a_layer_of_the_framework(device, defaults_on_class):
    """Its attributes may be parameters, buffers, plain ones or its class's, and may change between steps."""
    options = cache("cache_int8") | random_norm(128) | {"sinks": random_sinks(8), "sliding_window": 40}
    runner, framework = Runner(device, MIXED, [options]), device.framework
    base = framework.nn.Layer if framework.__name__ == "paddle" else framework.nn.Module
    given = vars(runner.layers[0])
    shared = {"sliding_window": given.pop("sliding_window")} if defaults_on_class else {}
    runner.layers[0] = layer = type("Attention", (base,), shared)()
    layer.register_buffer("sinks", given.pop("sinks"))
    layer.q_norm_weight = framework.nn.Parameter(given.pop("q_norm_weight"))
    for name, value in given.items():
        setattr(layer, name, value)
    runner.check()

    layer.sinks = runner.options[0]["sinks"] = None
    runner.check()


def test_a_quant_min_bound_of_none_is_0_as_an_absent_one_is(cpu):
    runner = Runner(cpu, [(70, 1), (0, 5)], [random_output("int8", (8, 2), 128) | {"quant_min_bound": 0.0}])
    runner.layers[0].quant_min_bound = None
    assert runner.check()[0].min() == 0
