"""The staged route, against the reference and as a second opinion on the fused one."""

from types import SimpleNamespace

import numpy as np
import pytest
from assertions import assert_same_bits
from devices import BF16, FP16
from masks import alibi_slopes, random_sinks, random_trees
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
from steps import DECODES, MIXED, Step

from fd_attention import ops
from fd_attention.integrations.fastdeploy import staged
from fd_attention.operators.attention.operators import write_and_attend

STEPS = {
    "mixed": MIXED,
    "decodes": DECODES,
    "prompts": [(0, 64), (0, 0), (0, 129), (0, 1)],
    "chunks": [(1, 130), (63, 66), (64, 64), (2000, 9)],
    "idle": [(0, 0), (0, 0)],
}


@pytest.fixture
def calls(monkeypatch):
    """The stages that the route has run, in order, by the names of their ops."""
    names = []
    stages = {"write_and_gather": "gqa_rope_write_cache", "attend_contiguous": "flash_attn_func"}
    stages |= {name: name for name in ops.__all__ if hasattr(staged, name)}
    for name, op in stages.items():

        def spy(*arguments, op=op, stage=getattr(staged, name), **keywords):  # noqa: B008
            names.append(op)
            return stage(*arguments, **keywords)

        monkeypatch.setattr(staged, name, spy)
    call = type(write_and_attend).__call__
    monkeypatch.setattr(
        type(write_and_attend), "__call__", lambda *args: (names.append("append_attention"), call(*args))[1]
    )
    return names


def prefix_offsets(step):
    """Every row sees a little past itself, as within an image. Decode rows also lose their first keys."""
    rows, positions, *_ = step.new_tokens()
    starts = 3 * np.repeat(step.prompt == 0, step.new)
    return np.stack([starts, (positions // 16 + 1) * 16], 1)[rows].astype(np.int32)


def test_the_ops_run_in_fastdeploys_order(cpu, calls):
    Runner(cpu, MIXED, [{}, {}], route="staged").check()
    layer = ["gqa_rope_write_cache", "flash_attn_func", "append_attention", "merge_prefill_decode_output"]
    assert calls == ["get_block_shape_and_split_kv_block", "pre_cache_len_concat", *layer, *layer]
    calls.clear()
    Runner(cpu, DECODES, route="staged").check()
    assert calls == ["get_block_shape_and_split_kv_block", "append_attention"]


@pytest.mark.parametrize("lengths", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("causal", [True, False])
def test_both_routes_match_the_reference_and_store_the_same_bits(device, lengths, causal):
    layers = [random_norm(128), {"use_neox_rotary_style": True}]
    step = Step(lengths, tokens=sum(new for _, new in lengths) + 3)
    runners = [Runner(device, step, layers, causal=causal, route=route) for route in ("staged", "fused")]
    for runner in runners:
        runner.check()
    for ours, theirs in zip(*(runner.caches() for runner in runners), strict=True):
        assert_same_bits(device.numpy(ours), device.numpy(theirs))


def test_other_shapes_with_rope_3d_and_with_rope_already_applied(device):
    rope = rope_table(201, 32, slots=7)
    runner = Runner(device, Step(MIXED, 16), heads=(7, 1), dim=64, dtype=FP16, rope=rope, route="staged")
    runner.check()
    runner.meta = runner.new_meta(rope_already_applied=True)
    runner.check()


@pytest.mark.parametrize("masks", ["tree", "offsets", "tree offsets"])
def test_trees_and_offsets(device, masks):
    step = Step(MIXED)
    given = {"tree": random_trees(step, 4), "offsets": prefix_offsets(step)}
    Runner(device, step, [{}, {}], route="staged", **{name: given[name] for name in masks.split()}).check()


@pytest.mark.parametrize("format", list(FORMATS)[1:])
def test_a_quantised_cache_gets_the_same_bytes_and_prefill_sees_this_steps_keys_unquantised(device, format):
    step, layer = Step(MIXED), random_cache(format, 2, 128)
    ours, fused = (Runner(device, step, [layer], route=route) for route in ("staged", "fused"))
    out, (want,) = device.numpy(ours.run()[0]), fused.check()
    for got, stored in zip(ours.caches(), fused.caches(), strict=True):
        assert_same_bits(device.numpy(got), device.numpy(stored))

    # Prefill rows are then those of an unquantised cache that holds what the prefixes stand for.
    plain = Runner(device, step, route="fused")
    histories = {
        name: cache.values().astype(np.float32).astype(BF16)
        for (name, _), cache in ours.dense(0).caches.items()
    }
    plain.load(step, qkv0=ours.arrays["qkv0"], **histories)
    prefill = np.repeat(step.prompt > 0, step.new)[:, None]
    (unquantised,) = plain.check()
    plain.verify([device.tensor(np.where(prefill, out, unquantised))])
    fused.verify([device.tensor(np.where(prefill, want, out))])


def test_a_minimal_forward_meta_with_a_first_token_that_is_no_prompt(device):
    step = Step([(0, 70), (0, 1), (9, 1)])
    step.prompt = step.new * (step.new > 1)
    runner = Runner(device, step, route="staged")
    names = (
        "seq_lens_this_time",
        "seq_lens_encoder",
        "seq_lens_decoder",
        "block_tables",
        "caches",
        "rotary_embs",
    )
    meta = SimpleNamespace(**{name: getattr(runner.meta, name) for name in names})
    runner.backend.init_attention_metadata(meta)
    runner.verify(
        [runner.backend.forward(None, None, None, runner.tensors["qkv0"], None, None, *runner.layers, meta)]
    )


def test_the_forward_metas_own_buffers_are_filled(device):
    runner = Runner(device, MIXED, route="staged")
    maxima, slots = device.tensor(np.zeros(9, np.int32), host=True), device.tensor(np.zeros(5, np.int32))
    runner.meta = runner.new_meta(max_len_tensor_cpu=maxima, kv_batch_ids=slots)
    runner.check()
    assert device.numpy(maxima).tolist() == [75, 75, 200, 201, 200, 201, 0, 0, 0]
    assert device.numpy(slots).tolist() == [0, 2, 2, 6, 0]


@pytest.mark.parametrize("first", [[(0, 4)] * 4, [(1, 4)] * 4], ids=["prompts", "decodes"])
def test_a_graph_captured_in_a_dummy_run_is_right_for_other_lengths(device, first):
    sizes = {"tokens": 16, "width": 90, "num_pages": 110}
    runner = Runner(device, Step(first, **sizes), [{}, {}], rope=rope_table(5100, 64), route="staged")
    runner.meta = runner.new_meta(is_dummy_or_profile_run=True)
    runner.backend.init_attention_metadata(runner.meta)
    replay = device.capture(runner.forward)
    for lengths in ([(63, 4), (64, 1), (1000, 2), (5000, 1)], [(700, 9), (0, 0), (0, 5), (3, 1)]):
        runner.load(Step(lengths, **sizes), cu_seqlens_q=np.full(5, -7, np.int32))
        runner.backend.init_attention_metadata(runner.new_meta())
        runner.verify(replay())


def test_a_capture_records_append_attention_alone_for_every_row(cpu, calls, monkeypatch):
    monkeypatch.setattr(staged.StagedStep, "_is_capturing", lambda *_: True)
    Runner(cpu, MIXED, route="staged").check()
    assert calls == ["append_attention"]


@pytest.mark.parametrize("fault", ["prefill page", "decode page", "length"])
def test_bad_metadata_writes_nothing_on_the_cpu_and_spares_its_neighbours_on_a_gpu(device, fault):
    step, slot = Step(MIXED), 1 if fault == "decode page" else 2
    runner = Runner(device, step, route="staged")
    tables, cached = step.block_tables.copy(), step.cached.copy()
    if fault == "length":
        cached[slot] = 10**9
    else:
        tables[slot, 1] = step.num_pages
    runner.load(step, block_tables=tables, seq_lens_decoder=cached)
    if device.is_gpu:
        step.refused = {slot}
        runner.verify(runner.run())
    with pytest.raises(ValueError, match=f"FlashAttentionBackend.*sequence {slot} has bad metadata"):
        runner.run()
    if not device.is_gpu:
        runner.assert_untouched()


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("sliding_window", {"sliding_window": 9}),
        ("sinks", {"sinks": random_sinks(8)}),
        ("qkv_bias", {"qkv_bias": random_bias((8, 2), 128)}),
        ("qkv_scale", random_int32_input((8, 2), 128)),
        ("out_scale", random_output("int8", (8, 2), 128)),
        ("alibi_slopes", {"alibi_slopes": alibi_slopes(8)}),
        ("logits_soft_cap", {"logits_soft_cap": 30.0}),
    ],
)
def test_an_option_that_prefill_rows_would_lose_is_refused(cpu, name, layer):
    runner = Runner(cpu, MIXED, [layer], route="staged")
    with pytest.raises(NotImplementedError, match=f"the staged route cannot honour {name};"):
        runner.run()
    runner.assert_untouched()


@pytest.mark.parametrize("pair", [(1, 16), (0, 3)], ids=["start", "falling end"])
def test_offsets_that_flashmask_bounds_would_lose_are_refused(cpu, pair):
    step = Step(MIXED)
    offsets = prefix_offsets(step)
    offsets[5] = pair
    runner = Runner(cpu, step, offsets=offsets, route="staged")
    with pytest.raises(NotImplementedError, match="cannot honour attn_mask_offsets with a prefill row"):
        runner.run()
    runner.assert_untouched()


def test_deterministic_mode_is_refused(cpu):
    with pytest.raises(NotImplementedError, match="FD_DETERMINISTIC_MODE"):
        Runner(cpu, MIXED, invariant=True, route="staged").run()
