"""FlashAttentionBackend. Runner.check() verifies the caches and the output, and that qkv is unchanged."""

import numpy as np
import pytest
from assertions import assert_same_bits
from devices import BF16, FP16, FP32
from masks import random_sinks
from runner import ForwardMeta, Runner, make_config, random_bias, random_norm, rope_table
from steps import DECODES, MIXED, Step

import fd_attention as fda

NEOX = {"use_neox_rotary_style": True}


@pytest.mark.parametrize(
    "step",
    [
        Step(DECODES),
        Step([(0, 200)]),
        Step(MIXED),
        Step(MIXED, page_size=16, tokens=128),
        Step([(65, 130), (127, 130)], page_size=256),
        Step([*DECODES[:3], *[(0, 0)] * 5], tokens=8),
        Step([(0, 0), (9, 1), (0, 0), (70, 1)]),
        Step([(0, 0)] * 3, tokens=2),
        Step([(0, 0)] * 3),
        Step([(5000, 1), (2000, 40)]),
    ],
    ids=[
        "decodes",
        "prompt",
        "mixed",
        "small_pages",
        "chunks",
        "padded",
        "empty_slots",
        "all_empty",
        "no_tokens",
        "split",
    ],
)
def test_each_kind_of_step(device, step):
    Runner(device, step).check()


@pytest.mark.parametrize("norm", [False, True], ids=["plain", "norm"])
@pytest.mark.parametrize("neox", [False, True], ids=["interleaved", "neox"])
@pytest.mark.parametrize(
    ("dim", "rotary_dim"),
    [(128, 128), (128, 64), (64, 64), (80, 20), (80, 40), (72, 72), (72, 18), (256, 256), (192, 2), (8, 8)],
)
def test_rope_styles(device, dim, rotary_dim, neox, norm):
    layer = {"use_neox_rotary_style": neox} | (random_norm(dim) if norm else {})
    table = rope_table(201, rotary_dim // 2)  # 200+1 takes its last position
    Runner(device, [(0, 19), (200, 1), (60, 9), (129, 2)], [layer], (4, 2), dim, rope=table).check()


@pytest.mark.parametrize("dim", [72, 128])
def test_only_the_first_half_of_a_full_neox_table_is_read(device, dim):
    table = rope_table(201, dim // 2, repeat=2)
    table[..., dim // 2 :] = np.nan
    Runner(device, MIXED, [NEOX], dim=dim, rope=table).check()


def test_a_rope_table_sliced_from_a_larger_one(device):
    table = rope_table(300, 67)
    runner = Runner(device, MIXED, [NEOX], rope=table[:, :, 3:250, :, 1:33])
    runner.meta.rotary_embs = device.tensor(table)[:, :, 3:250, :, 1:33]
    runner.check()


@pytest.mark.parametrize("neox", [False, True], ids=["interleaved", "neox"])
def test_prompts_drafts_and_decodes_store_the_same_key(device, neox):
    lengths = [(0, 100), (60, 40), (96, 4), (99, 1)]
    layer = {"use_neox_rotary_style": neox, **random_norm(128)}
    runner = Runner(device, lengths, [layer], rope=rope_table(100, 32))
    step, qkv = runner.step, runner.arrays["qkv0"]
    qkv[step.cu_seqlens_q[1:] - 1] = qkv[0]
    runner.load(step, qkv0=qkv)
    runner.check()

    pages, offset = step.slots(np.arange(4), 99)
    keys = device.numpy(runner.meta.caches[0])[pages, :, offset]
    assert_same_bits(keys, keys[[0, 0, 0, 0]])


def test_no_rope_table(device):
    Runner(device, MIXED, [random_norm(128)], rope=None).check()


def test_rope_already_applied(device):
    runner = Runner(device, MIXED, rope=rope_table(8, 64))  # too short, if it were used
    runner.meta.rope_already_applied = True
    runner.check()


@pytest.mark.parametrize(
    "layer",
    [
        {"qkv_bias": random_bias((8, 2), 128)},
        random_norm(128, eps=0.5),
        random_norm(128) | {"q_norm_weight": None},
        random_norm(128) | {"k_norm_weight": None},
        random_norm(128) | {"qk_norm_before_rope": True},
        {"sliding_window": 40},
        {"sinks": random_sinks(8, BF16)},
        {"sinks": random_sinks(8, FP32)},
        {
            "cache_quant_type_str": "none",
            "cache_k_scale": np.full(2, 4, BF16),
            "cache_v_scale": np.full(2, 2, BF16),
        },
        {"linear_shift": np.ones(1024, BF16), "linear_smooth": np.full(1024, 2, BF16)},
    ],
    ids=[
        "bias",
        "eps",
        "k_norm",
        "q_norm",
        "norm_before_rope",
        "window",
        "sinks",
        "float32_sinks",
        "idle_scales",
        "idle_shift",
    ],
)
def test_layer_options_apply_to_every_row(device, layer):
    Runner(device, MIXED, [layer]).check()


def _check_every_option(device, dtype, heads, dim):
    layer = {"qkv_bias": random_bias(heads, dim, dtype), "sinks": random_sinks(heads[0], dtype)}
    layer |= {"sliding_window": 70, **NEOX, **random_norm(dim)}
    step = Step(MIXED, page_size=16, tokens=128)
    step.expire(70)
    Runner(device, step, [layer], heads, dim, dtype, rope=rope_table(201, dim // 4)).check()


@pytest.mark.parametrize(
    ("dtype", "heads", "dim"),
    [(BF16, (9, 3), 64), (BF16, (28, 4), 96), (BF16, (71, 1), 64), (FP16, (8, 2), 128), (FP16, (2, 2), 256)],
    ids=str,
)
def test_every_option_together(device, dtype, heads, dim):
    _check_every_option(device, dtype, heads, dim)


def test_every_option_together_in_float32(cpu):
    _check_every_option(cpu, FP32, (9, 3), 72)


def test_a_non_causal_model(device):
    Runner(device, MIXED, causal=False).check()


def test_a_zero_row_survives_the_norm(device):
    runner = Runner(device, MIXED, [random_norm(128)])
    runner.load(runner.step, qkv0=np.zeros_like(runner.arrays["qkv0"]))
    runner.check()


def test_full_and_windowed_layers_in_one_step(device):
    Runner(device, MIXED, [{}, {"sliding_window": 30, **NEOX}, {}]).check()


def test_the_phase_is_not_guessed_from_a_length(device):
    runner = Runner(device, [(70, 1), (0, 1), (9, 1), (64, 1), (0, 4), (30, 4), (30, 4)])
    runner.load(runner.step, seq_lens_encoder=np.array([0, 1, 0, 1, 4, 0, 4], np.int32))
    runner.check()


def test_lengths_may_be_columns(device):
    runner = Runner(device, MIXED)
    for name in ("seq_lens_encoder", "seq_lens_decoder", "seq_lens_this_time"):
        setattr(runner.meta, name, device.tensor(runner.arrays[name][:, None]))
    runner.check()


def test_slots_past_seq_lens_this_time_are_ignored(device):
    runner = Runner(device, MIXED)
    for name in ("seq_lens_encoder", "seq_lens_decoder", "block_tables", "cu_seqlens_q"):
        array = runner.arrays[name]
        setattr(runner.meta, name, device.tensor(np.concatenate([array, np.full_like(array, 10**6)])))
    runner.check()


def test_qkv_may_be_a_view(device):
    runner = Runner(device, MIXED)
    padded = np.full((runner.step.tokens, 1536 + 16), np.nan, BF16)
    padded[:, 8:-8] = runner.arrays["qkv0"]
    runner.tensors["qkv0"] = device.tensor(padded)[:, 8:-8]
    runner.check()


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("start", ["new_meta", "same_meta", "no_init"])
def test_each_step_is_planned_afresh(device, layers, start):
    shapes = {"tokens": 40, "width": 16, "num_pages": 24}
    runner = Runner(device, Step([(0, 4)] * 2, **shapes), [{}] * layers, rope=rope_table(1024, 64))
    runner.check()
    for seed, lengths in enumerate([[(63, 1), (900, 30)], [(0, 0), (64, 1)]], 1):
        runner.load(Step(lengths, seed=seed, **shapes))
        if start == "new_meta":
            runner.meta = runner.new_meta()
        runner.verify(runner.forward() if start == "no_init" else runner.run())


def test_caches_may_be_replaced_between_steps(device):
    runner = Runner(device, MIXED)
    runner.check()
    old_caches = runner.meta.caches
    runner.tensors = vars(runner.upload(device))
    runner.meta = runner.new_meta()
    runner.check()
    assert runner.meta.caches[0].data_ptr() != old_caches[0].data_ptr()


def test_running_a_step_again_changes_nothing(device):
    runner = Runner(device, MIXED, [{"qkv_bias": random_bias((8, 2), 128)}])
    runner.meta.is_dummy_or_profile_run = True
    assert_same_bits(runner.check()[0], runner.check()[0])


@pytest.mark.parametrize(
    ("lengths", "maxima"),
    [
        ([(0, 37), (200, 1), (190, 20), (300, 0), (0, 250), (129, 4)], [250, 250, 300, 250, 200, 210]),
        ([(9, 1), (70, 1)], [1, 0, 70, 71, 70, 71]),
        ([(0, 9)], [9, 9, 0, 9, 0, 0]),
        ([(0, 0)], [0] * 6),
    ],
    ids=["mixed", "decodes", "prompt", "empty"],
)
def test_max_len_tensor_cpu_is_filled(device, lengths, maxima):
    runner = Runner(device, lengths)
    runner.meta.max_len_tensor_cpu = device.tensor(np.full(9, -5, np.int32), host=True)
    runner.check()
    assert device.numpy(runner.meta.max_len_tensor_cpu).tolist() == [*maxima, -5, -5, -5]


def test_cache_shapes_follow_the_config():
    backend = fda.FlashAttentionBackend(make_config(head_dim=96, page_size=32), 2, 8, 128)
    assert backend.get_kv_cache_shape(max_num_blocks=7) == ([7, 2, 32, 96], [7, 2, 32, 96])


def test_get_attention_meta_gives_the_latest_metadata():
    backend = fda.FlashAttentionBackend(make_config(), 2, 8, 128)
    backend.init_attention_metadata(ForwardMeta())
    first = backend.get_attention_meta()
    backend.init_attention_metadata(ForwardMeta())

    assert isinstance(first, fda.FlashAttentionMetadata)
    assert backend.get_attention_meta() is not first
