"""Wrong shapes, dtypes, devices and options raise an error that names the cause, and write nothing."""

import numpy as np
import pytest
from cases import Case, assert_same_bits, batch_of
from devices import BF16, FP16, FP32
from runner import Runner, make_config, rope_table

import fd_attention as fda

LENGTHS = [(70, 1), (0, 5)]  # 6 tokens, 6 pages, a table 4 wide
INT32 = np.dtype("int32")


def zeros(*shape, dtype=BF16, view=lambda x: x):
    """A tensor that is made once the device is known."""
    return lambda device: view(device.tensor(np.zeros(shape, dtype)))


def on_host(*shape, dtype=BF16):
    return lambda device: device.tensor(np.zeros(shape, dtype), host=True)


def caches(*shape, **options):
    return {"key_cache": zeros(*shape, **options), "value_cache": zeros(*shape, **options)}


def repeat_first_axis(x):
    return x.as_strided(list(x.shape), [0, *(int(np.prod(x.shape[i + 1 :])) for i in range(1, x.ndim))])


def table(rows):
    """Parametrises over rows of (changes, error, a pattern of its message)."""
    ids = [f"{i}-{'-'.join(changes)}" for i, (changes, _, _) in enumerate(rows)]
    return pytest.mark.parametrize(("changes", "error", "message"), rows, ids=ids)


def made(device, changes):
    return {name: value(device) if callable(value) else value for name, value in changes.items()}


def assert_core_refuses(device, function, changes, error, message):
    case = Case(LENGTHS)
    t = case.upload(device)
    inputs = {"k": t.k, "v": t.v} if function is fda.write_cache else {"q": t.q}
    arguments = {**inputs, "key_cache": t.key_cache, "value_cache": t.value_cache, "batch": batch_of(t)}
    with pytest.raises(error, match=f"{function.__name__}: .*{message}"):
        function(**arguments | made(device, changes))
    assert_same_bits(device.numpy(t.key_cache), case.key_cache)
    assert_same_bits(device.numpy(t.value_cache), case.value_cache)


SHARED = [
    ({"batch": None}, TypeError, "batch must be a fd_attention.Batch"),
    ({"key_cache": None}, TypeError, "key_cache must be a tensor"),
    ({"key_cache": zeros(6, 2, 64, 128, dtype=FP16)}, TypeError, "key_cache has dtype float16"),
    ({"value_cache": zeros(6, 2, 64, 128, dtype=np.uint8)}, TypeError, "value_cache has dtype uint8"),
    ({"key_cache": zeros(6, 128, 128)}, ValueError, "key_cache has shape"),
    ({"key_cache": zeros(6, 2, 64, 64)}, ValueError, "key_cache has shape"),
    ({"value_cache": zeros(5, 2, 64, 128)}, ValueError, "value_cache has shape"),
    ({"value_cache": zeros(6, 2, 32, 128)}, ValueError, "value_cache has shape"),
    (caches(6, 64, 2, 128), ValueError, r"layout is \[pages, kv_heads, page_size, head_dim\]"),
    (caches(6, 2, 8, 128), ValueError, "page_size of 8"),
    (caches(6, 2, 48, 128), ValueError, "page_size of 48"),
    (caches(1, 2, 2048, 128), ValueError, "page_size of 2048"),
    (caches(0, 2, 64, 128), ValueError, "0 pages"),
    (caches(6, 2, 128, 64, view=lambda x: x.swapaxes(2, 3)), ValueError, "key_cache has stride 64"),
    (caches(6, 2, 64, 132, view=lambda x: x[:, :, :, :128]), ValueError, "key_cache .*16-byte"),
    (caches(6, 2, 64, 128, view=repeat_first_axis), ValueError, "key_cache has overlapping"),
    ({"k_scale": 0.5}, ValueError, "k_scale is not supported"),
    ({"v_scale": zeros(2, dtype=FP32)}, ValueError, "v_scale is not supported"),
]


@table(
    [
        *SHARED,
        ({"k": [1.0]}, TypeError, "k must be a Paddle or torch tensor"),
        ({"k": zeros(6, 256)}, ValueError, "k has shape"),
        ({"k": zeros(6, 2, 128, dtype=INT32)}, TypeError, "k has dtype int32"),
        ({"v": zeros(6, 2, 128, dtype=FP16)}, TypeError, "v has dtype float16"),
        ({"v": zeros(5, 2, 128)}, ValueError, "v has shape"),
        ({"v": zeros(6, 2, 64)}, ValueError, "value_cache has shape"),
        ({"v": zeros(6, 2, 0)}, ValueError, "v has shape"),
        ({"k": zeros(6, 4, 128), "v": zeros(6, 4, 128)}, ValueError, "key_cache has shape"),
        ({"v": zeros(6, 2, 136, view=lambda x: x[:, :, 1:129])}, ValueError, "v starts 2 bytes past"),
    ]
)
def test_write_cache_refuses(device, changes, error, message):
    assert_core_refuses(device, fda.write_cache, changes, error, message)


@table(
    [
        *SHARED,
        ({"q": None}, TypeError, "q must be a tensor"),
        ({"q": zeros(6, 1024)}, ValueError, "q has shape"),
        ({"q": zeros(6, 8, 128, dtype=np.float64)}, TypeError, "q has dtype float64"),
        ({"q": zeros(6, 0, 128)}, ValueError, "0 query heads"),
        ({"q": zeros(6, 10, 128), **caches(6, 4, 64, 128)}, ValueError, "10 query heads .* 4 kv_heads"),
        ({"q": zeros(6, 8, 100), **caches(6, 2, 64, 100)}, ValueError, "head_dim of 100"),
        ({"q": zeros(6, 8, 264), **caches(6, 2, 64, 264)}, ValueError, "head_dim of 264"),
        ({"value_cache": zeros(6, 2, 64, 12)}, ValueError, "value_cache has a head_dim of 12"),
        ({"q": zeros(6, 8, 136, view=lambda x: x[:, :, 1:129])}, ValueError, "q starts 2 bytes past"),
        ({"q": zeros(6, 8, 256, view=lambda x: x[:, :, ::2])}, ValueError, "q has stride 2"),
        ({"out": zeros(5, 8, 128)}, ValueError, "out has shape"),
        ({"out": zeros(6, 8, 128, dtype=FP32)}, TypeError, "out has dtype float32"),
        ({"out": zeros(6, 8, 128, view=repeat_first_axis)}, ValueError, "out has overlapping"),
        ({"sinks": zeros(2)}, ValueError, "sinks has shape"),
        ({"sinks": zeros(8, dtype=FP16)}, TypeError, "sinks has dtype float16"),
        ({"sinks": 1.0}, TypeError, "sinks must be a Paddle or torch tensor"),
        ({"window": 0}, ValueError, "window is 0"),
        ({"window": -2}, ValueError, "window is -2"),
        ({"window": 4.0}, TypeError, "window must be a whole number"),
        ({"window": (4, 0)}, TypeError, "window must be a whole number"),
        ({"window": 4, "causal": False}, ValueError, "needs causal=True"),
        ({"scale": 0}, ValueError, "scale is 0"),
        ({"scale": -1.0}, ValueError, "scale is -1"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"alibi_slopes": zeros(8, dtype=FP32)}, ValueError, "alibi_slopes is not supported"),
        ({"soft_cap": 30.0}, ValueError, "soft_cap is not supported"),
        ({"invariant": True}, ValueError, "invariant is not supported"),
    ]
)
def test_paged_attention_refuses(device, changes, error, message):
    assert_core_refuses(device, fda.paged_attention, changes, error, message)


@table(
    [
        ({"q": on_host(6, 8, 128)}, ValueError, "q is on cpu, but the batch is on cuda"),
        ({"value_cache": on_host(6, 2, 64, 128)}, ValueError, "value_cache is on cpu"),
        ({"sinks": on_host(8)}, ValueError, "sinks is on cpu"),
        ({"out": on_host(6, 8, 128)}, ValueError, "out is on cpu"),
        (
            {"q": zeros(6, 8, 128, dtype=FP32), **caches(6, 2, 64, 128, dtype=FP32)},
            TypeError,
            "dtype float32",
        ),
    ]
)
def test_paged_attention_on_a_gpu_refuses(gpu, changes, error, message):
    assert_core_refuses(gpu, fda.paged_attention, changes, error, message)


def test_numpy_arrays_are_refused(cpu):
    case = Case(LENGTHS, dtype=FP32)
    with pytest.raises(TypeError, match="Paddle or torch tensor"):
        fda.write_cache(case.k, case.v, case.key_cache, case.value_cache, batch_of(case.upload(cpu)))


@table(
    [
        ({"kv_lens": [71, 5]}, TypeError, "kv_lens must be a Paddle or torch tensor"),
        ({"kv_lens": zeros(2, dtype=np.int64)}, TypeError, "kv_lens has dtype int64"),
        ({"kv_lens": zeros(4, dtype=INT32, view=lambda x: x[::2])}, ValueError, "kv_lens has stride 2"),
        ({"cu_seqlens_q": zeros(2, dtype=INT32)}, ValueError, "cu_seqlens_q has shape .* one more"),
        ({"block_tables": zeros(3, 4, dtype=INT32)}, ValueError, "block_tables has shape"),
        ({"block_tables": zeros(8, dtype=INT32)}, ValueError, "block_tables has shape"),
        ({"block_tables": None}, TypeError, "block_tables must be a tensor"),
        (
            {
                "cu_seqlens_q": zeros(16386, dtype=INT32),
                "kv_lens": zeros(16385, dtype=INT32),
                "block_tables": zeros(16385, 1, dtype=INT32),
            },
            ValueError,
            "16385 sequences exceed",
        ),
    ]
)
def test_batch_refuses(device, changes, error, message):
    t = Case(LENGTHS).upload(device)
    arguments = {"cu_seqlens_q": t.cu_seqlens_q, "kv_lens": t.kv_lens, "block_tables": t.block_tables}
    with pytest.raises(error, match=f"Batch: {message}"):
        fda.Batch(**arguments | made(device, changes))


def test_batch_refuses_tensors_on_two_devices(gpu):
    t = Case(LENGTHS).upload(gpu)
    with pytest.raises(ValueError, match="kv_lens is on cpu"):
        fda.Batch(t.cu_seqlens_q, on_host(2, dtype=INT32)(gpu), t.block_tables)


@pytest.mark.parametrize("names", ["fastest", "sm90,sm80,avx2,portable"], ids=["unknown", "several"])
def test_unknown_or_ambiguous_kernels_are_refused(device, monkeypatch, names):
    monkeypatch.setenv("FDA_KERNELS", names)
    with pytest.raises(ValueError, match=f"FDA_KERNELS='{names}'"):
        batch_of(Case(LENGTHS).upload(device))


@table(
    [
        ({"qkv": None}, TypeError, "qkv must be a tensor"),
        ({"qkv": zeros(6, 1024)}, ValueError, "qkv has shape"),
        ({"qkv": zeros(6, 1536, dtype=INT32)}, TypeError, "qkv has dtype int32"),
        ({"qkv": zeros(6, 1536, dtype=FP16)}, TypeError, "key_cache has dtype bfloat16"),
        ({"qkv": zeros(6, 1544, view=lambda x: x[:, 1:1537])}, ValueError, "qkv starts 2 bytes past"),
        ({"compressed_kv": zeros(6, 512)}, ValueError, "compressed_kv is not supported"),
        ({"k_pe": zeros(6, 64)}, ValueError, "k_pe is not supported"),
        ({"layer.layer_id": 1}, ValueError, "layer_id is 1"),
        ({"layer.layer_id": -1}, ValueError, "layer_id is -1"),
        ({"layer.qkv_bias": zeros(1024)}, ValueError, "qkv_bias has shape"),
        ({"layer.qkv_bias": zeros(1536, dtype=FP32)}, TypeError, "qkv_bias has dtype float32"),
        ({"layer.q_norm_weight": zeros(128)}, TypeError, "q_norm_weight has dtype bfloat16"),
        ({"layer.k_norm_weight": zeros(256, dtype=FP32)}, ValueError, "k_norm_weight has shape"),
        (
            {"layer.k_norm_weight": zeros(128, dtype=FP32), "layer.rms_norm_eps": 0},
            ValueError,
            "rms_norm_eps",
        ),
        ({"layer.sinks": zeros(2)}, ValueError, "sinks has shape"),
        ({"layer.sliding_window": -4}, ValueError, "window is -4"),
        ({"layer.qkv_scale": zeros(1536, dtype=FP32)}, ValueError, "qkv_scale is not supported"),
        ({"layer.out_scale": 0.5}, ValueError, "out_scale is not supported"),
        ({"layer.cache_quant_type_str": "cache_fp8"}, ValueError, "cache_quant_type_str='cache_fp8'"),
        ({"meta.forward_mode": 2}, ValueError, "forward_mode 2"),
        ({"meta.attn_mask": zeros(2, 5, 5, dtype=bool)}, ValueError, "attn_mask is not supported"),
        (
            {"meta.attn_mask_offsets": zeros(12, dtype=INT32)},
            ValueError,
            "attn_mask_offsets is not supported",
        ),
        ({"meta.rope_3d_delta": zeros(2, dtype=INT32)}, ValueError, "rope_3d_delta is not supported"),
        ({"meta.rotary_embs": zeros(2, 1, 80, 1, 64)}, TypeError, "rotary_embs has dtype bfloat16"),
        ({"meta.rotary_embs": zeros(2, 2, 1, 80, 1, 64, dtype=FP32)}, ValueError, "rotary_embs has shape"),
        (
            {"meta.rotary_embs": zeros(2, 1, 80, 1, 128, dtype=FP32)},
            ValueError,
            "rotary_embs has 128 columns",
        ),
        ({"meta.seq_lens_decoder": None}, TypeError, "seq_lens_decoder must be a tensor"),
        ({"meta.seq_lens_decoder": zeros(1, dtype=INT32)}, ValueError, "seq_lens_decoder has 1 slots"),
        ({"meta.seq_lens_this_time": zeros(2, dtype=np.int64)}, TypeError, "seq_lens_this_time has dtype"),
        (
            {"meta.seq_lens_decoder": zeros(2, 2, dtype=INT32, view=lambda x: x[:, :1])},
            ValueError,
            "seq_lens_decoder has stride 2",
        ),
        ({"meta.block_tables": zeros(1, 4, dtype=INT32)}, ValueError, "block_tables has 1 slots"),
        ({"meta.max_len_tensor_cpu": on_host(5, dtype=INT32)}, ValueError, "max_len_tensor_cpu .* 6 entries"),
        (
            {"meta.caches": lambda device: [zeros(6, 2, 32, 128)(device)] * 2},
            ValueError,
            "key_cache has shape",
        ),
        ({"meta.caches": None}, TypeError, "caches must be a list"),
    ]
)
def test_forward_refuses(device, changes, error, message):
    runner = Runner(device, LENGTHS)
    arguments = dict.fromkeys(["q", "k", "v", "compressed_kv", "k_pe"])
    arguments |= {"qkv": runner.tensors["qkv0"], "layer": runner.layers[0], "forward_meta": runner.meta}
    owners = {"": arguments, "layer": vars(runner.layers[0]), "meta": vars(runner.meta)}
    for path, value in made(device, changes).items():
        owner, _, name = path.rpartition(".")
        owners[owner][name] = value

    runner.backend.init_attention_metadata(runner.meta)
    with pytest.raises(error, match=f"FlashAttentionBackend: .*{message}"):
        runner.backend.forward(**arguments)
    runner.assert_untouched()


def test_a_non_causal_model_refuses_a_window(device):
    runner = Runner(device, LENGTHS, [{"sliding_window": 4}], causal=False)
    with pytest.raises(ValueError, match="needs causal=True"):
        runner.run()
    runner.assert_untouched()


def test_a_rope_table_on_the_host_is_refused(gpu):
    runner = Runner(gpu, LENGTHS)
    runner.meta.rotary_embs = gpu.tensor(rope_table(80, 64), host=True)
    with pytest.raises(ValueError, match="rotary_embs is on cpu"):
        runner.run()
    runner.assert_untouched()


@pytest.mark.parametrize(
    ("config", "heads", "message"),
    [
        (make_config(), (10, 4), "num_heads=10 .* kv_num_heads=4"),
        (make_config(), (8, 0), "kv_num_heads=0"),
        (make_config(head_dim=100), (8, 2), "head_dim of 100"),
        (make_config(page_size=48), (8, 2), "page_size of 48"),
    ],
)
def test_the_constructor_refuses_shapes(config, heads, message):
    with pytest.raises(ValueError, match=message):
        fda.FlashAttentionBackend(config, heads[1], heads[0], 128)


@pytest.mark.parametrize(
    "option", ["pd_disaggregation_mode", "enable_rope_3d_runtime", "FD_DETERMINISTIC_MODE", "USE_TBO"]
)
def test_the_constructor_refuses_options(monkeypatch, option):
    config = make_config()
    if option.isupper():
        monkeypatch.setenv(option, "1")
    elif option == "pd_disaggregation_mode":
        config.parallel_config.pd_disaggregation_mode = "per_chunk"
    else:
        config.enable_rope_3d_runtime = True
    with pytest.raises(NotImplementedError, match=option):
        fda.FlashAttentionBackend(config, 2, 8, 128)


def test_quantised_cache_shapes_are_refused():
    with pytest.raises(NotImplementedError, match="kv_cache_quant_type='int4_zp'"):
        fda.FlashAttentionBackend(make_config(), 2, 8, 128).get_kv_cache_shape(4, "int4_zp")


@table(
    [
        ({"q": zeros(1, 4098, 128)}, ValueError, "4098 heads exceed the limit"),
        (
            {"q": zeros(1, 8, 128, view=lambda x: x.as_strided([2**23 + 1, 8, 128], [0, 128, 1]))},
            ValueError,
            "exceed the limit of 2\\*\\*26 rows",
        ),
    ]
)
def test_a_step_past_the_limits_is_refused(device, changes, error, message):
    assert_core_refuses(device, fda.paged_attention, changes, error, message)
