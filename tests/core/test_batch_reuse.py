"""A Batch that is used again: after its tensors have changed, by several threads, and after a fault."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from assertions import assert_same_bits
from cases import Case
from harness import batch_of
from latents import LatentCase
from steps import Step

import fd_attention as fda
from fd_attention.core.plan import Plan

SIZES = {"tokens": 56, "width": 3, "num_pages": 20}
FIRST = [(70, 1), (128, 1), (100, 28), (0, 20)]
SECOND = [(3, 30), (9, 2), (150, 1), (64, 1)]
METADATA = ("cu_seqlens_q", "kv_lens", "block_tables")


def test_a_call_follows_tensors_changed_in_place(device):
    first, second = Case(Step(FIRST, **SIZES)), Case(Step(SECOND, seed=1, **SIZES))
    t = first.upload(device)
    batch = batch_of(t)
    first.verify(device, t, first.launch(t, batch))
    second.load_into(device, t)
    second.verify(device, t, second.launch(t, batch))


def test_mla_follows_them_too(device):
    first, second = LatentCase(Step(FIRST, **SIZES)), LatentCase(Step(SECOND, seed=1, **SIZES))
    t = first.upload(device)
    batch = batch_of(t)
    first.launch(t, batch)
    second.load_into(device, t)
    second.verify(device, t, second.launch(t, batch))


@pytest.mark.parametrize("same_cache", [True, False])
def test_a_graph_follows_a_change_between_its_calls(gpu, same_cache):
    first, second = Case(Step(FIRST, **SIZES)), Case(Step(SECOND, seed=1, **SIZES))
    a, b, old, new = first.upload(gpu), second.upload(gpu), first.upload(gpu), second.upload(gpu)
    batch = batch_of(a)

    def change(source):
        for name in METADATA:  # torch does not count a write through .data, as it would not a kernel's
            target = getattr(a, name)
            (target.data if same_cache else target)[...] = getattr(source, name)

    def run():
        change(old)
        first.attend(b if same_cache else a, batch)
        change(new)
        return second.attend(b, batch)

    second.write(b, batch_of(b))
    second.verify(gpu, b, gpu.capture(run)())


def test_a_graph_s_layers_share_one_plan(gpu, monkeypatch):
    case, fills, fill = Case(Step(FIRST)), [], Plan.fill
    layers = [case.upload(gpu) for _ in range(3)]
    batch = batch_of(layers[0])
    monkeypatch.setattr(Plan, "fill", lambda *args: fills.append(batch._context() < 0) or fill(*args))
    results = gpu.capture(lambda: [case.launch(t, batch) for t in layers])()
    assert sum(fills) == 2  # the write's and attention's
    case.verify(gpu, layers[-1], results[-1])


def test_threads_share_a_batch(cpu_or_gpu):
    device, case = cpu_or_gpu, Case(Step([(0, 8192)]), (1, 1), 64)
    batch = batch_of(alone := case.upload(device))
    case.write(alone, batch)
    want = device.numpy(alone.key_cache)

    def write(t):
        for _ in range(12):
            device.assign(t.key_cache, case.key_cache)
            case.write(t, batch)
            assert_same_bits(device.numpy(t.key_cache), want)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, [case.upload(device) for _ in range(4)]))


def test_threads_that_share_a_fixed_batch_have_a_plan_each(cpu_or_gpu):
    device, case, together = cpu_or_gpu, Case(Step([(5000, 1), (9, 30)]), (4, 1)), threading.Barrier(3)
    t = case.upload(device)
    batch = fda.Batch.fixed(t.cu_seqlens_q, t.kv_lens, t.block_tables)
    batch._keeps_plans = True  # as on a GPU

    def attend(t):
        together.wait(60)
        return [fda.write_and_attend(t.q, t.k, t.v, t.key_cache, t.value_cache, batch) for _ in range(20)]

    want = device.numpy(fda.write_and_attend(t.q, t.k, t.v, t.key_cache, t.value_cache, batch))
    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(attend, [case.upload(device) for _ in range(3)]):
            for out in results:
                assert_same_bits(device.numpy(out), want)
    assert len(batch._plans[1]) == len(batch._repeats) == 4


def _layer(t, batch, **options):
    return fda.write_and_attend(t.q, t.k, t.v, t.key_cache, t.value_cache, batch, **options)


def test_a_repeated_call_on_the_cpu_plans_and_checks_again(cpu):
    first, second = Case(Step(FIRST, **SIZES)), Case(Step(SECOND, seed=1, **SIZES))
    t, fresh = first.upload(cpu), second.upload(cpu)
    _layer(t, batch := batch_of(t))
    repeats = dict(batch._repeats)
    second.load_into(cpu, t)
    assert_same_bits(cpu.numpy(_layer(t, batch)), cpu.numpy(_layer(fresh, batch_of(fresh))))
    assert repeats and batch._repeats == repeats

    t.block_tables[2, 1], before = 20, cpu.numpy(t.key_cache).copy()
    t.k = -t.k
    with pytest.raises(ValueError, match=r"write_and_attend: sequence 2 .*page id"):
        _layer(t, batch)
    assert_same_bits(cpu.numpy(t.key_cache), before)


def test_a_call_is_not_refused_for_the_cache_of_the_one_before(cpu):
    small, large = Case(Step(FIRST, **SIZES)), Case(Step(FIRST, **SIZES | {"num_pages": 40}))
    large.step.block_tables[1, 2] = 39
    a, b, fresh = small.upload(cpu), large.upload(cpu), large.upload(cpu)
    _layer(a, batch := batch_of(a))
    a.block_tables[:] = b.block_tables
    assert_same_bits(cpu.numpy(_layer(b, batch)), cpu.numpy(_layer(fresh, batch_of(fresh))))


def test_a_repeated_call_on_the_cpu_refuses_a_bad_scale(cpu):
    t, scale = Case(Step(FIRST, **SIZES), format="int8").upload(cpu), cpu.tensor(np.ones(2, np.float32))
    options = {"cache_format": "int8", "k_scale": scale, "v_scale": scale}
    _layer(t, batch := batch_of(t), **options)
    scale[0] = 0
    with pytest.raises(ValueError, match="scale"):
        _layer(t, batch, **options)


def _refused(gpu):
    case = Case(Step(FIRST, **SIZES))
    case.step.block_tables[1, 2] = 20
    t = case.upload(gpu)
    batch = batch_of(t)
    case.launch(t, batch)
    gpu.synchronize()
    return case, t, batch


def test_the_thread_s_next_batch_raises_once_and_no_other_thread_s(gpu):
    _, t, batch = _refused(gpu)
    del batch
    with ThreadPoolExecutor(1) as pool:
        pool.submit(batch_of, t).result()
    with pytest.raises(ValueError, match=r"Batch, in an earlier step: sequence 1 .*page id"):
        batch_of(t)
    batch_of(t)


def test_a_batch_s_next_step_raises(gpu):
    case, t, batch = _refused(gpu)
    with pytest.raises(ValueError, match=r"write_cache, in an earlier call: sequence 1 .*page id"):
        case.launch(t, batch)


def test_a_step_is_not_committed_after_a_fault(gpu):
    pool, sequence = fda.PagePool(4, 64), fda.PagedSequence(np.arange(70))
    pool.reserve(sequence)
    step = fda.Step([sequence])
    _refused(gpu)
    with pytest.raises(ValueError, match=r"Step\.commit: .*page id"):
        step.commit()
    assert sequence.num_cached == 0
