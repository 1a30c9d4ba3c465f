"""Tensors of the right shapes that cannot give a right result: by their scales, addresses or slots."""

import numpy as np
import pytest
from assertions import assert_same_bits
from cases import Case
from devices import BF16
from harness import batch_of
from latents import LatentCase
from runner import Runner, random_cache
from steps import Step

import fd_attention as fda

LENGTHS = [(70, 1), (100, 28), (0, 20)]
bad_values = pytest.mark.parametrize("value", [0, -0.0, -0.5, np.nan, np.inf])


def raises(device, batch, match, call):
    with pytest.raises(ValueError, match=match):
        call()
        device.synchronize()
        batch.check()


@bad_values
@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("fp8", "k_scale"),
        ("fp8", "v_scale"),
        ("int8", "v_write"),
        ("int8_by_channel", "k_scale"),
        ("int4", "v_scale"),
    ],
)
def test_a_bad_scale_is_an_error_and_nothing_is_written(cpu_or_gpu, format, name, value):
    device, case = cpu_or_gpu, Case(Step(LENGTHS), format=format, stock="write" in name)
    t = case.upload(device)
    scales = device.numpy(getattr(t, name))
    scales.flat[-1] = value
    device.assign(getattr(t, name), scales)
    batch = batch_of(t)
    raises(device, batch, "scales holds a value", lambda: case.write(t, batch))
    assert_same_bits(device.numpy(t.key_cache), case.key_cache)
    assert_same_bits(device.numpy(t.value_cache), case.value_cache)
    raises(device, batch, "scales holds a value", lambda: case.attend(t, batch))


@bad_values
def test_a_bad_scale_of_a_latent_cache(cpu_or_gpu, value):
    device, case = cpu_or_gpu, LatentCase(Step(LENGTHS), format="fp8")
    t, scale = case.upload(device), device.tensor(np.array([value], np.float32))
    latent, k_rope = (device.tensor(np.ones((case.step.tokens, dim), BF16)) for dim in (512, 64))
    batch, before = batch_of(t), device.numpy(t.cache)
    for call in (
        lambda: fda.write_mla_cache(latent, k_rope, t.cache, batch, k_scale=scale),
        lambda: fda.mla_attention(t.q, t.cache, batch, scale=1.0, k_scale=scale),
    ):
        raises(device, batch, "scales holds a value", call)
    assert_same_bits(device.numpy(t.cache), before)


def test_the_backend_raises_for_a_bad_scale(cpu_or_gpu):
    runner = Runner(cpu_or_gpu, Step(LENGTHS), [random_cache("cache_int8", 2, 128)])
    runner.layers[0].cache_k_out_scale[1] = 0
    with pytest.raises(ValueError, match="scales holds a value"):
        runner.run()
        cpu_or_gpu.synchronize()
        runner.backend.init_attention_metadata(runner.new_meta())


def test_out_may_lie_on_q_or_between_its_rows_but_not_across_them(cpu_or_gpu):
    device, case = cpu_or_gpu, Case(Step(LENGTHS))
    t, tokens = case.upload(device), case.step.tokens
    batch, whole = batch_of(t), device.tensor(np.zeros((tokens + 1, 16, 128), BF16))
    t.q = whole[:-1, :8]
    case.write(t, batch)
    for out in (whole[1:, :8], whole[:-1, 4:12]):
        with pytest.raises(ValueError, match="paged_attention: out overlaps q"):
            case.attend(t, batch, out=out)
    for out in (whole[:-1, 8:], whole[:-1, :8]):
        whole[:-1, :8] = device.tensor(case.q)
        case.verify(device, t, case.attend(t, batch, out=out))


@pytest.mark.parametrize("name", ["key_cache", "value_cache"])
def test_out_in_a_cache_is_refused(cpu_or_gpu, name):
    case = Case(Step(LENGTHS))
    t = case.upload(cpu_or_gpu)
    out = getattr(t, name).reshape([-1, 8, 128])[-case.step.tokens :]
    with pytest.raises(ValueError, match=f"out overlaps {name}"):
        case.attend(t, batch_of(t), out=out)
    assert_same_bits(cpu_or_gpu.numpy(getattr(t, name)), getattr(case, name))


def test_mla_s_out_across_q_is_refused(cpu_or_gpu):
    t = LatentCase(Step(LENGTHS)).upload(cpu_or_gpu)
    with pytest.raises(ValueError, match="mla_attention: out overlaps q"):
        fda.mla_attention(t.q, t.cache, batch_of(t), scale=1.0, out=t.q[:, :, 64:])


@pytest.mark.parametrize(
    ("lengths", "source", "target"),
    [
        ([(70, 1), (6, 1)], (0, 1), (1, 0)),
        ([(0, 3000), (5, 1)], (0, 40), (1, 0)),
        ([(0, 130)], (0, 0), (0, 2)),
    ],
    ids=["two decodes", "a decode in a prompt", "a page twice in a prompt"],
)
def test_two_tokens_for_one_slot_are_an_error(cpu_or_gpu, lengths, source, target):
    device, case, latents = cpu_or_gpu, Case(Step(lengths)), LatentCase(Step(lengths))
    for step in (case.step, latents.step):
        step.block_tables[target] = step.block_tables[source]
    t, u = case.upload(device), latents.upload(device)
    batch = batch_of(t)
    raises(device, batch, "same page and offset", lambda: case.write(t, batch))
    if not device.is_gpu:
        assert_same_bits(device.numpy(t.key_cache), case.key_cache)
    batch, keys = batch_of(u), device.tensor(np.ones((case.step.tokens, 576), BF16))
    raises(
        device,
        batch,
        "same page and offset",
        lambda: fda.write_mla_cache(keys[:, :512], keys[:, 512:], u.cache, batch),
    )


def test_sequences_may_write_apart_in_one_page(cpu_or_gpu):
    case = Case(Step([(0, 5), (5, 9)]))
    case.step.block_tables[1, 0] = page = case.step.block_tables[0, 0]
    t = case.upload(cpu_or_gpu)
    case.write(t, batch := batch_of(t))
    assert_same_bits(cpu_or_gpu.numpy(t.key_cache)[page, :, :14], case.k.swapaxes(0, 1))
    batch.check()
