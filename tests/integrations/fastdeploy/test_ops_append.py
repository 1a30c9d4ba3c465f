"""append_attention and gqa_rope_write_cache, called positionally as FastDeploy calls them."""

import inspect

import numpy as np
import pytest
import reference
from assertions import FLOAT32_ARITHMETIC, assert_output, assert_same_bits, rounding
from devices import BF16, FP16
from masks import random_offsets, random_sinks, random_trees
from quantisation import FP8
from runner import (
    FORMATS,
    Runner,
    bind,
    random_bias,
    random_cache,
    random_int32_input,
    random_norm,
    random_output,
    rope_table,
)
from steps import DECODES, MIXED, Step

from fd_attention import ops
from fd_attention.integrations.fastdeploy.flash import flash_attn_func

# FastDeploy's signatures.
_APPEND_REQUIRED = """qkv key_cache value_cache seq_lens_encoder seq_lens_decoder seq_lens_this_time
    batch_id_per_token cu_seqlens_q block_tables encoder_batch_ids encoder_tile_ids_per_batch
    encoder_num_blocks kv_batch_ids kv_tile_ids_per_batch kv_num_blocks decoder_batch_ids
    decoder_tile_ids_per_batch decoder_num_blocks set_max_lengths"""
_APPEND_OPTIONAL = """rotary_embs=None attn_mask=None qkv_bias=None qkv_scale=None k_quant_scale=None
    v_quant_scale=None k_dequant_scale=None v_dequant_scale=None cache_k_zp=None cache_v_zp=None
    linear_shift=None linear_smooth=None mask_offset=None kv_signal_data=None q_norm_weight=None
    k_norm_weight=None sinks=None rms_norm_eps=1e-06 compute_type='bf16' cache_quant_type='none'
    use_neox_rotary_style=False rope_3d=False max_input_length=0 quant_max_bound=0.0 quant_min_bound=0.0
    out_linear_in_scale=-1.0 encoder_block_shape_q=64 decoder_block_shape_q=16 max_partition_size=32768
    encoder_max_partition_size=32768 speculate_max_draft_token_num=1 causal=True speculate_decoder=False
    sliding_window=0"""
SIGNATURES = {
    ops.append_attention: f"{_APPEND_REQUIRED} {_APPEND_OPTIONAL} sink_size=0 head_wise_full_hidden=0",
    ops.append_attention_with_output: f"{_APPEND_REQUIRED} out {_APPEND_OPTIONAL}",
    ops.gqa_rope_write_cache: """qkv key_cache value_cache cu_seqlens_q cu_seqlens_k rotary_embs
        seq_lens_this_time seq_lens_encoder seq_lens_decoder batch_id_per_token block_tables kv_batch_ids
        kv_tile_ids_per_batch kv_num_blocks cache_batch_ids cache_tile_ids_per_batch cache_num_blocks
        q_norm_weight=None k_norm_weight=None cache_k_quant_scales=None cache_v_quant_scales=None
        cache_k_dequant_scales=None cache_v_dequant_scales=None cache_k_zp=None cache_v_zp=None
        kv_signal_data=None kv_token_num=1 max_seq_len=0 rms_norm_eps=1e-06 use_neox_rotary_style=False
        cache_quant_type='none' rope_3d=False""",
    ops.get_block_shape_and_split_kv_block: """seq_lens_encoder seq_lens_decoder seq_lens_this_time
        decoder_batch_ids decoder_tile_ids_per_batch decoder_num_blocks_cpu decoder_num_blocks_device
        decoder_chunk_size_device max_len_tensor_cpu encoder_batch_ids encoder_tile_ids_per_batch
        encoder_num_blocks_x_cpu kv_batch_ids kv_tile_ids_per_batch kv_num_blocks_x_cpu encoder_block_shape_q
        decoder_block_shape_q group_size block_size""",
    ops.pre_cache_len_concat: """seq_lens_encoder seq_lens_decoder seq_lens_this_time max_dec_len=0
        block_size=64""",
    ops.get_attn_mask_q: "cu_seqlens_q cu_seqlens_k attn_mask_kv=None kv_token_num=0",
    ops.merge_prefill_decode_output: """encoder_res decoder_res seq_lens_encoder seq_lens_decoder
        seq_lens_this_time cu_seq_q head_num head_dim max_token""",
    ops.init_kv_signal_per_query: "seq_lens_encoder seq_lens_this_time seq_lens_decoder rank num_layers",
    ops.open_shm_and_get_meta_signal: "rank=0 device_id=0 keep_pd_step_flag=False",
    ops.init_signal_layerwise: "kv_signal_metadata layer_id=0",
    flash_attn_func: """q k v cu_seqlens_q=None cu_seqlens_k=None max_seqlen_q=None max_seqlen_k=None
        attn_mask_q=None causal=True num_heads=None kv_num_heads=None head_dim=128 version=None""",
}


@pytest.mark.parametrize("op", SIGNATURES, ids=lambda op: op.__name__)
def test_names_order_and_defaults_are_fastdeploys(op):
    parameters = inspect.signature(op).parameters.values()
    got = [p.name if p.default is p.empty else f"{p.name}={p.default!r}" for p in parameters]
    assert got == SIGNATURES[op].split()


def append(runner, **given):
    return bind(ops.append_attention, runner, **given)()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("masked", [False, True])
def test_append_attention_in_every_cache_format(device, format, masked):
    step = Step(MIXED, tokens=123)
    layer = random_cache(format, 2, 128) | random_norm(128, 1e-3) | {"sinks": random_sinks(8, BF16)}
    layer |= {"qkv_bias": random_bias((8, 2), 128), "sliding_window": 50 if masked else -1}
    masks = {"tree": random_trees(step, 4), "offsets": random_offsets(step)} if masked else {}
    runner = Runner(device, step, [layer], **masks)
    runner.verify([append(runner)])


@pytest.mark.parametrize("output", ["int8", "fp8"])
@pytest.mark.parametrize("with_output", [False, True])
def test_int32_input_and_quantised_output(device, output, with_output):
    layer = random_int32_input((4, 2), 64) | random_output(output, (4, 2), 64, FP16)
    layer |= {"qkv_bias": random_bias((4, 2), 64, FP16), "use_neox_rotary_style": True}
    runner = Runner(device, Step(MIXED, 16), [layer], (4, 2), 64, FP16, rope=rope_table(201, 32, 2, slots=7))
    if with_output:
        out = device.tensor(np.ones((119, 256), FP8 if output == "fp8" else np.int8))
        assert bind(ops.append_attention_with_output, runner, out=out)() is out
    runner.verify([out if with_output else append(runner)])


@pytest.mark.parametrize(("prefill", "decode"), [(75, 200), (75, 0), (0, 200), (0, 0)])
@pytest.mark.parametrize("causal", [True, False])
def test_set_max_lengths_picks_the_slots_and_leaves_the_others_unwritten_and_zero(
    device, prefill, decode, causal
):
    runner = Runner(device, MIXED, causal=causal)
    runner.step.refused = {
        slot for slot, enc in enumerate(runner.step.prompt) if not (prefill if enc else decode)
    }
    out = device.tensor(np.full((119, 1024), np.nan, BF16))
    bind(ops.append_attention_with_output, runner, prefill, decode, out=out)()
    runner.verify([out])
    assert_same_bits(device.numpy(append(runner, prefill=prefill, decode=decode)), device.numpy(out))


@pytest.mark.parametrize("lengths", [[], [(0, 0), (0, 0)]])
def test_a_step_with_no_tokens(device, lengths):
    runner = Runner(device, lengths)
    assert list(append(runner).shape) == [0, 1024]
    assert list(append(runner, sliding_window=4, head_wise_full_hidden=128).shape) == [0, 1024]
    shapes = [
        list(x.shape) for x in bind(ops.gqa_rope_write_cache, runner, cu_seqlens_k=runner.step.cu_seqlens_q)()
    ]
    assert shapes == [[0, 8, 128], [1, 2, 128], [1, 2, 128], [0, 1536]]
    runner.assert_untouched()


@pytest.mark.parametrize(
    ("window", "sink_size", "full_heads"), [(20, 4, 0), (20, 0, 3), (20, 70, 8), (0, 4, 3)]
)
def test_sink_size_and_full_heads_are_exempt_from_the_window(device, window, sink_size, full_heads):
    step = Step(MIXED)
    offsets = np.stack([np.arange(119) % 2, step.new_tokens()[1] + 1], 1).astype(np.int32)
    runner = Runner(device, step, rope=None, offsets=offsets)
    out = append(runner, sliding_window=window, sink_size=sink_size, head_wise_full_hidden=128 * full_heads)

    q = runner.arrays["qkv0"][:, :1024].reshape(119, 8, 128)
    caches = [device.numpy(cache) for cache in runner.caches()]
    want = reference.attention(q, *caches, step, offsets=offsets, window=window, sink_keys=sink_size)
    for part, full in zip(want, reference.attention(q, *caches, step, offsets=offsets), strict=True):
        part[:, :full_heads] = full[:, :full_heads]
    assert_output(device.numpy(out).reshape(q.shape), want, step)


def test_full_columns_of_a_quantised_output_need_not_be_whole_heads(device):
    runner = Runner(device, MIXED, [random_output("fp8", (8, 2), 128)])
    full, windowed, both = (
        device.numpy(append(runner, sliding_window=window, head_wise_full_hidden=columns))
        for window, columns in ((0, 0), (9, 0), (9, 201))
    )
    assert_same_bits(both, np.concatenate([full[:, :201], windowed[:, 201:]], 1))


def test_a_captured_call_follows_new_lengths(device):
    sizes = {"tokens": 16, "width": 90, "num_pages": 110}
    runner = Runner(device, Step([(1, 4)] * 4, **sizes), rope=rope_table(5100, 64))
    replay = device.capture(bind(ops.append_attention, runner, prefill=0))
    runner.load(Step([(63, 4), (0, 0), (5000, 1), (1000, 2)], **sizes), cu_seqlens_q=np.full(5, -7, np.int32))
    runner.verify([replay()])


def test_deterministic_mode_gives_a_decode_the_bits_of_a_prefill(device, monkeypatch):
    monkeypatch.setenv("FD_DETERMINISTIC_MODE", "1")
    runner = Runner(device, [(2500, 70)])
    (prefilled,) = runner.verify([append(runner)])
    lengths = np.array([[0], [2569], [1]], np.int32)
    last = dict(zip(("seq_lens_encoder", "seq_lens_decoder", "seq_lens_this_time"), lengths, strict=True))
    assert_same_bits(device.numpy(append(runner, qkv=runner.arrays["qkv0"][69:], **last)), prefilled[69:])


def test_a_bad_page_is_raised_at_once_on_the_cpu_and_by_the_next_op_on_a_gpu(device):
    step = Step(DECODES)
    step.block_tables[2, 0] = step.num_pages
    bad, good = Runner(device, step), Runner(device, DECODES)
    if device.is_gpu:
        step.refused = {2}
        bad.verify([append(bad)])
    with pytest.raises(ValueError, match="sequence 2 has bad metadata: its row of block_tables"):
        append(good if device.is_gpu else bad)
    (good if device.is_gpu else bad).assert_untouched()
    good.verify([append(good)])


_SIGNAL = np.zeros(3, np.int32)


@pytest.mark.parametrize(
    ("op", "given", "message"),
    [
        ("append_attention", {"kv_signal_data": _SIGNAL}, "kv_signal_data has dtype int32"),
        ("append_attention", {"set_max_lengths": np.ones(3, np.int32)}, "set_max_lengths has 3 entries"),
        ("append_attention", {"qkv": np.zeros((119, 1500), BF16)}, "qkv has 1500 columns"),
        ("append_attention", {"qkv": np.zeros((119, 512), BF16)}, "qkv has 512 columns"),
        ("append_attention", {"key_cache": None}, "key_cache must be a tensor"),
        ("append_attention", {"seq_lens_this_time": [1]}, "seq_lens_this_time must be a Paddle or torch"),
        ("append_attention", {"cache_quant_type": "cache_int8_zp"}, "cache_quant_type='cache_int8_zp'"),
        ("append_attention", {"cache_quant_type": "cache_fp8"}, "cache_fp8 needs k_quant_scale"),
        ("append_attention", {"sliding_window": -2}, "window is -2"),
        ("append_attention", {"head_wise_full_hidden": 1025}, "head_wise_full_hidden is 1025"),
        ("append_attention", {"sliding_window": 9, "sink_size": -4}, "sink_size is -4"),
        ("append_attention_with_output", {"out": None}, "out must be a tensor"),
        ("append_attention_with_output", {"out": np.zeros((118, 1024), BF16)}, "out has shape"),
        ("gqa_rope_write_cache", {"cu_seqlens_k": None}, "cu_seqlens_k must be a tensor"),
        ("gqa_rope_write_cache", {}, "cu_seqlens_k has 1 slots"),
        ("gqa_rope_write_cache", {"kv_token_num": -1}, "kv_token_num is -1"),
        ("gqa_rope_write_cache", {"cu_seqlens_k": np.zeros(8, np.int32)}, "sequence 0 .* keys lie outside"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(cpu, op, given, message):
    runner = Runner(cpu, MIXED)
    with pytest.raises((TypeError, ValueError), match=f"{op}: {message}"):
        bind(getattr(ops, op), runner, **given)()
    runner.assert_untouched()


def test_an_out_that_overlaps_qkv_is_refused(cpu):
    runner = Runner(cpu, MIXED)
    out = runner.tensors["qkv0"][:, 512:]
    with pytest.raises(ValueError, match="append_attention_with_output: out overlaps qkv"):
        bind(ops.append_attention_with_output, runner, out=out)()
    runner.assert_untouched()


def check_gather(runner, format):
    device, step, dtype, (heads, kv_heads) = runner.device, runner.step, runner.dtype, runner.heads
    sums = np.cumsum([0, *(step.cached * (step.prompt > 0) + step.new)]).astype(np.int32)
    results = bind(ops.gqa_rope_write_cache, runner, cu_seqlens_k=sums, kv_token_num=int(sums[-1]) + 2)()
    assert all(result.is_contiguous() for result in results)
    q, k, v, finished = map(device.numpy, results)
    assert_same_bits(device.numpy(runner.tensors["qkv0"]), runner.arrays["qkv0"], "qkv")

    step.refused = set(np.flatnonzero(step.prompt == 0))
    dense = runner.dense(0)
    exact = np.concatenate([dense.q, dense.k, dense.v], 1)
    finished = finished.reshape(exact.shape)
    bound = rounding(dtype) * abs(exact) + FLOAT32_ARITHMETIC / 8 * abs(exact).max() * (exact != 0)
    assert (abs(finished.astype(np.float64) - exact) <= bound).all()
    assert_same_bits(q, finished[:, :heads].copy(), "q")

    for side, (gathered, cache) in enumerate(zip((k, v), dense.verify_write(device, runner.t), strict=True)):
        history = cache.values()
        want = np.zeros((sums[-1] + 2, kv_heads, runner.dim))
        for slot in step.live():
            pages, offsets = step.slots(slot, np.arange(step.cached[slot]))
            new = finished[step.rows(slot), heads + side * kv_heads :][:, :kv_heads]
            want[sums[slot] : sums[slot + 1]] = np.concatenate([history[pages, :, offsets], new], dtype=float)
        assert (gathered.shape, gathered.dtype) == (want.shape, dtype)
        # A prefix is dequantised in float32 and rounded once. All else is a copy.
        unit = (format != "none") * (rounding(dtype) + 2.0**-22)
        tiny = (format != "none" and dtype == FP16) * 2.0**-25
        assert (abs(gathered.astype(np.float64) - want) <= unit * abs(want) + tiny).all(), "kv"[side]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("dtype", "dim", "page_size"), [(BF16, 128, 64), (FP16, 96, 16)])
def test_gather_gives_each_prefill_slots_prefix_and_new_tokens(device, format, dtype, dim, page_size):
    lengths = [*MIXED, *((cached, 66) for cached in (1, 63, 64, 129))]
    layer = random_cache(format, 2, dim, dtype) | random_norm(dim, 1e-3)
    check_gather(Runner(device, Step(lengths, page_size, tokens=390), [layer], (6, 2), dim, dtype), format)


@pytest.mark.parametrize(
    "rope", [rope_table(201, 64, 2), rope_table(201, 32), rope_table(201, 64, 2, slots=7), None]
)
def test_gather_with_neox_partial_3d_and_no_rope(device, rope):
    check_gather(Runner(device, MIXED, [{"use_neox_rotary_style": True}], rope=rope), "none")
