"""What FastDeploy's default backend serves from the model's config: windows, head sizes and head counts."""

import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from devices import BF16
from masks import random_offsets
from runner import Runner, make_config, random_cache, random_norm, random_output, rope_table
from signalling import MODES, instance_fixture  # noqa: F401

import fd_attention as fda

LENGTHS = [(0, 70), (200, 1), (0, 0), (64, 90), (129, 4)]


def build(**fields):
    config = make_config()
    vars(config.model_config).update(fields)
    return fda.FlashAttentionBackend(config, 2, 8, 128)


@pytest.mark.parametrize(
    ("fields", "windows", "sink_keys", "full_heads"),
    [
        ({"window_size": 20}, [20, 20, 20], 0, 0),
        ({"window_size": 20, "sink_size": 3}, [20, 20, 20], 3, 0),
        ({"sink_size": 3, "sliding_window": 20}, [0, 50, 0], 3, 0),
        ({"window_size": 20, "sink_size": 3, "head_wise_swa_ratio": 0.625}, [20, 20, 20], 3, 3),
        ({"head_wise_swa_ratio": 1.0}, [0, 50, 0], 0, 0),
        ({"window_size": 20, "window_attn_skip_freq": [1, 0, 0]}, [20, 50, 0], 0, 0),
        ({"sliding_window": 30, "window_attn_skip_freq": [0, 1, 1, 0]}, [0, 30, 30], 0, 0),
        ({"window_size": None, "sink_size": 0, "window_attn_skip_freq": [0]}, [0, 50, 0], 0, 0),
    ],
)
def test_windows(cpu_or_gpu, fields, windows, sink_keys, full_heads):
    runner = Runner(cpu_or_gpu, LENGTHS, [{}, {"sliding_window": 50}, {}], model=fields)
    runner.windows, runner.sink_keys, runner.full_heads = dict(enumerate(windows)), sink_keys, full_heads
    runner.check()


def test_windows_by_head_combine_with_offsets_a_quantised_output_and_a_graph(cpu_or_gpu):
    fields = {"window_size": 20, "sink_size": 3, "head_wise_swa_ratio": 0.5}
    offsets = random_offsets(Runner(cpu_or_gpu, LENGTHS).step)
    runner = Runner(cpu_or_gpu, LENGTHS, [random_output("int8", (8, 2), 128)], offsets=offsets, model=fields)
    runner.windows, runner.sink_keys, runner.full_heads = {0: 20}, 3, 4
    runner.backend.init_attention_metadata(runner.meta)
    runner.verify(cpu_or_gpu.capture(runner.forward)())


def test_a_share_of_heads_that_floats_cannot_hold_exactly_still_ends_with_a_head():
    assert build(head_wise_swa_ratio=0.3)._layers.full_columns(10, 128) == 7 * 128
    assert build(head_wise_swa_ratio=0.9)._layers.full_columns(10, 128) == 128


def test_marked_layers_turn_by_the_table_for_windows(cpu_or_gpu):
    fields = {"sliding_window": 30, "window_attn_skip_freq": [1, 0, 0], "swa_rope_theta": 500.0}
    runner = Runner(cpu_or_gpu, LENGTHS, [{}, {}], model=fields)
    runner.windows = {0: 30}
    with pytest.raises(NotImplementedError, match=r"swa_rope_theta needs forward_meta\.swa_rotary_embs"):
        runner.run()
    runner.assert_untouched()

    tables = [rope_table(400, 64)[:, :, 199:], runner.rope]
    runner.meta.swa_rotary_embs = cpu_or_gpu.tensor(tables[0])
    for i, out in enumerate(runner.run()):
        runner.rope = tables[i]
        runner.verify_layer(i, out)


def _with_columns(width, int32):
    rng = np.random.default_rng(7)
    scale = {"qkv_scale": (2 ** rng.uniform(-16, -12, width)).astype(np.float32)} if int32 else {}
    return {"qkv_bias": rng.normal(0, 0.5, width).astype(BF16), **scale}


@pytest.mark.parametrize(("dim", "v_dim"), [(192, 128), (64, 128)])
@pytest.mark.parametrize("kind", ["plain", "int32 input", "int4", "block_wise_fp8", "int8 output"])
def test_v_may_have_another_size(device, dim, v_dim, kind):
    layer = _with_columns(10 * dim + 2 * v_dim, kind == "int32 input") | random_norm(dim)
    if kind == "int4":
        keys, values = (random_cache("cache_int4_zp", 2, size) for size in (dim, v_dim))
        layer |= keys | {name: x for name, x in values.items() if name.startswith("cache_v")}
    layer |= {"cache_quant_type_str": kind} if kind == "block_wise_fp8" else {}
    layer |= random_output("int8", (8, 2), v_dim) if kind == "int8 output" else {}
    runner = Runner(device, LENGTHS, [layer, layer], dim=dim, model={"v_head_dim": v_dim})
    assert runner.backend.get_kv_cache_shape(3, "int4_zp") == ([3, 2, 64, dim // 2], [3, 2, 64, v_dim // 2])
    runner.check()


def test_such_a_v_follows_the_order_and_pairs_of_a_host_that_has_its_own(cpu_or_gpu, monkeypatch):
    name = "fastdeploy.model_executor.ops.triton_ops.do_rope"
    monkeypatch.setitem(sys.modules, name, ModuleType(name))
    layer = random_norm(192) | {"use_neox_rotary_style": True}
    runner = Runner(
        cpu_or_gpu, LENGTHS, [layer], dim=192, rope=rope_table(201, 32), model={"v_head_dim": 128}
    )
    runner.layers[0].use_neox_rotary_style, runner.norm_first = False, True
    runner.check()


@pytest.mark.parametrize(
    "source",
    [
        {"num_key_value_heads_list": [2, 4, 2]},
        {"swa_num_key_value_heads": 4, "window_attn_skip_freq": [0, 1, 0]},
        "the layer",
        "a backend for each layer",
    ],
    ids=str,
)
def test_kv_heads_may_differ_by_layer(cpu_or_gpu, source):
    narrow = Runner(cpu_or_gpu, LENGTHS, [{}, {}], model=source if isinstance(source, dict) else None)
    wide = Runner(cpu_or_gpu, LENGTHS, [{}, {}], heads=(8, 4))
    backends, meta = [narrow.backend] * 2, narrow.meta
    meta.caches[2:] = wide.meta.caches[2:]
    if source == "the layer":
        wide.layers[1].kv_num_heads = 4
    elif source == "a backend for each layer":
        backends[1] = fda.FlashAttentionBackend(narrow.config, 4, 8, 128)
    else:
        made = narrow.backend.create_kv_cache(3, 1, cpu_or_gpu.framework.bfloat16)
        assert [cache.shape[1] for cache in made.values()] == [2, 2, 4, 4, 2, 2]
    for backend in dict.fromkeys(backends):
        backend.init_attention_metadata(meta)
    for i, (backend, runner) in enumerate(zip(backends, (narrow, wide), strict=True)):
        out = backend.forward(None, None, None, runner.tensors[f"qkv{i}"], None, None, runner.layers[i], meta)
        runner.verify_layer(i, out)


@pytest.mark.parametrize("format", ["cache_fp8", "cache_int8", "cache_int8_by_channel", "cache_int4_zp"])
@pytest.mark.parametrize(("rank", "ranks", "total", "first"), [(0, 2, 4, 0), (1, 2, 4, 2), (5, 8, 2, 1)])
def test_a_rank_takes_its_own_entries_of_the_whole_model_s_scales(
    cpu_or_gpu, format, rank, ranks, total, first
):
    own, whole = max(total // ranks, 1), random_cache(format, total, 128)
    scales = {name: x for name, x in whole.items() if isinstance(x, np.ndarray)}
    share = {name: x.reshape(total, -1)[first : first + own] for name, x in scales.items()}
    share = {name: x.reshape(-1, *scales[name].shape[1:]) for name, x in share.items()}
    runner = Runner(cpu_or_gpu, LENGTHS, [whole | share] * 2, (4, own), model={"num_key_value_heads": total})
    vars(runner.config.parallel_config).update(tensor_parallel_size=ranks, tensor_parallel_rank=rank)
    runner.backend = fda.FlashAttentionBackend(runner.config, own, 4, 128)
    # The other layer has them as a checkpoint for one rank does.
    vars(runner.layers[0]).update({name: cpu_or_gpu.tensor(x) for name, x in scales.items()})
    runner.check()


def test_the_table_s_axes_tell_3d_rope_where_the_config_has_no_switch(cpu_or_gpu):
    runner = Runner(cpu_or_gpu, LENGTHS, rope=rope_table(201, 64, slots=5))
    config = SimpleNamespace(model_config=runner.config.model_config, cache_config=runner.config.cache_config)
    runner.backend = fda.FlashAttentionBackend(config, 2, 8, 128)
    runner.check()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"window_size": 2.5}, "window_size must be a whole number"),
        ({"sink_size": -4}, "sink_size is -4"),
        ({"head_wise_swa_ratio": 1.5}, "head_wise_swa_ratio is 1.5"),
        ({"window_attn_skip_freq": [1, 0]}, "window_attn_skip_freq has no entry for layer 2"),
        ({"window_attn_skip_freq": [1, 2, 0]}, "an entry of model_config.window_attn_skip_freq is 2"),
        ({"num_key_value_heads_list": [2, 3, 2]}, "num_heads=8 is no whole multiple of kv_num_heads=3"),
        ({"v_head_dim": 100}, "head_dim of 100"),
    ],
)
def test_a_bad_config_is_refused_at_start_up(fields, words):
    with pytest.raises((ValueError, TypeError), match=words):
        build(**fields)


@pytest.mark.parametrize("mode", MODES)
def test_a_backend_for_each_layer_signals_as_one(cpu_or_gpu, instance, mode):
    runner = Runner(cpu_or_gpu, LENGTHS, [{}] * 3)
    parallel = {"local_data_parallel_id": 1, "tensor_parallel_size": 2, "tensor_parallel_rank": 1}
    vars(runner.config.parallel_config).update(parallel, pd_disaggregation_mode=mode)
    backends = [fda.FlashAttentionBackend(runner.config, 2, 8, 128) for _ in runner.layers]
    for step in range(2):
        for backend in backends:
            backend.init_attention_metadata(runner.meta)
        for i, (backend, layer) in enumerate(zip(backends, runner.layers, strict=True)):
            backend.forward(None, None, None, runner.tensors[f"qkv{i}"], None, None, layer, runner.meta)
            assert instance.heard(cpu_or_gpu, mode) == [i]
        assert mode == "per_chunk" or instance.words.get()[0] == step
