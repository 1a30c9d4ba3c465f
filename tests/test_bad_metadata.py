"""Wrong values in metadata. The CPU raises before it writes; a GPU drops that sequence and flags it."""

import numpy as np
import pytest
from cases import Case, Step, assert_same_bits, batch_of
from runner import Runner, rope_table

import fd_attention as fda

LENGTHS = [(70, 1), (128, 1), (100, 28), (0, 20), (9, 2)]
# The sequence, a phrase of its error, and the entry to spoil: (array, index, value).
CORE_FAULTS = {
    "page_past_the_pool": (1, "page id", "block_tables", (1, 2), 20),
    "earlier_page_past_the_pool": (2, "page id", "block_tables", (2, 0), 2**31 - 1),
    "missing_page": (2, "page id", "block_tables", (2, 1), -1),
    "past_the_table": (1, "block_tables can address", "kv_lens", 1, 193),
    "length_below_new_tokens": (3, "below its number of new tokens", "kv_lens", 3, 19),
    "negative_length": (0, "length in the cache", "kv_lens", 0, -(2**31)),
    "huge_length": (0, "length in the cache", "kv_lens", 0, 2**31 - 1),
    "rows_past_the_tokens": (4, "query rows", "cu_seqlens_q", 5, 2**31 - 1),
    "falling_sum": (4, "query rows", "cu_seqlens_q", 5, 49),
    "sum_not_from_zero": (0, "query rows", "cu_seqlens_q", 0, 1),
}
BACKEND_FAULTS = {
    "page_past_the_pool": (1, "page id", "block_tables", (1, 2), 20),
    "missing_earlier_page": (2, "page id", "block_tables", (2, 0), -1),
    "past_the_table": (1, "block_tables can address", "seq_lens_decoder", 1, 192),
    "past_the_rope_table": (1, "RoPE table", "seq_lens_decoder", 1, 129),
    "negative_length": (3, "length in the cache", "seq_lens_decoder", 3, -1),
    "overflowing_length": (2, "length in the cache", "seq_lens_decoder", 2, 2**31 - 1),
    "rows_past_the_tokens": (4, "query rows", "seq_lens_this_time", 4, 2**31 - 1),
    "negative_count": (4, "query rows", "seq_lens_this_time", 4, -2),
}


def _step():
    return Step(LENGTHS, tokens=56, width=3, num_pages=20)


def _runner(device):
    return Runner(device, _step(), [{}, {}], rope=rope_table(129, 64))


def _spoil(device, tensors, step, fault):
    """Returns a context that expects the fault's error."""
    seq, phrase, name, index, value = fault
    array = device.numpy(tensors[name])
    array[index] = value
    device.assign(tensors[name], array)
    step.refused.add(seq)
    return pytest.raises(ValueError, match=f"sequence {seq} has bad metadata.*{phrase}")


@pytest.mark.parametrize("fault", CORE_FAULTS)
def test_the_cpu_raises_before_it_writes(cpu, fault):
    case = Case(_step())
    t = case.upload(cpu)
    _spoil(cpu, vars(t), case.step, CORE_FAULTS[fault])
    seq, phrase, *_ = CORE_FAULTS[fault]
    batch, out = batch_of(t), cpu.tensor(case.q)

    with pytest.raises(ValueError, match=f"write_cache: sequence {seq} .*{phrase}"):
        fda.write_cache(t.k, t.v, t.key_cache, t.value_cache, batch)
    with pytest.raises(ValueError, match=f"paged_attention: sequence {seq} .*{phrase}"):
        fda.paged_attention(t.q, t.key_cache, t.value_cache, batch, out=out)
    batch.check()
    for got, want in [(t.key_cache, case.key_cache), (t.value_cache, case.value_cache), (out, case.q)]:
        assert_same_bits(cpu.numpy(got), want)


@pytest.mark.parametrize("fault", BACKEND_FAULTS)
def test_the_backend_on_the_cpu_raises_before_it_writes_and_recovers(cpu, fault):
    runner = _runner(cpu)
    with _spoil(cpu, runner.tensors, runner.step, BACKEND_FAULTS[fault]):
        runner.run()
    for name in ("key0", "value0"):
        assert_same_bits(cpu.numpy(runner.tensors[name]), runner.arrays[name], name)
    runner.load(_step())
    runner.check()


@pytest.mark.parametrize("fault", CORE_FAULTS)
@pytest.mark.parametrize("mode", ["eager", "replay"])
def test_a_gpu_drops_the_sequence_and_check_raises_once(gpu, fault, mode):
    case = Case(_step())
    t = case.upload(gpu)
    batch, bystander = batch_of(t), batch_of(t)
    replay = gpu.capture(lambda: case.launch(t, batch)) if mode == "replay" else None
    case.load_into(gpu, t)
    expected_error = _spoil(gpu, vars(t), case.step, CORE_FAULTS[fault])

    case.verify(gpu, t, replay() if replay else case.launch(t, batch))
    gpu.synchronize()
    bystander.check()
    with expected_error:
        batch.check()
    batch.check()


@pytest.mark.parametrize("fault", BACKEND_FAULTS)
@pytest.mark.parametrize("mode", ["eager", "replay"])
def test_a_gpu_drops_the_sequence_and_the_next_step_raises_once(gpu, fault, mode):
    runner = _runner(gpu)
    run = gpu.capture(runner.forward) if mode == "replay" else runner.forward
    runner.load(_step())
    expected_error = _spoil(gpu, runner.tensors, runner.step, BACKEND_FAULTS[fault])

    runner.verify(run())
    gpu.synchronize()
    with expected_error:
        runner.backend.init_attention_metadata(runner.new_meta())
    runner.backend.init_attention_metadata(runner.new_meta())

    runner.load(_step())
    runner.verify(run())
    runner.backend.init_attention_metadata(runner.new_meta())


def test_a_fault_is_kept_through_later_healthy_steps(gpu):
    runner = _runner(gpu)
    expected_error = _spoil(gpu, runner.tensors, runner.step, BACKEND_FAULTS["page_past_the_pool"])
    runner.forward()
    runner.load(_step())
    runner.verify(runner.forward())
    with expected_error:
        runner.backend.init_attention_metadata(runner.new_meta())


def test_a_page_that_expired_for_a_window_is_refused_without_one(device):
    step = Step([(9, 1), (199, 1)], page_size=16)
    step.expire(40)
    case = Case(step, window=40)
    t = case.upload(device)
    batch = batch_of(t)
    case.verify(device, t, case.launch(t, batch))

    with pytest.raises(ValueError, match=r"sequence 1 .*page id"):
        fda.paged_attention(t.q, t.key_cache, t.value_cache, batch, window=41)
        device.synchronize()
        batch.check()


def test_one_bad_page_deep_in_a_long_row_among_many_sequences(device):
    step = Step([*[(3, 1)] * 1050, (20_000, 1), (5, 1)], page_size=16)
    step.block_tables[1050, 1100] = step.num_pages
    step.refused.add(1050)
    case = Case(step, heads=(2, 1), dim=16)
    t = case.upload(device)
    batch = batch_of(t)

    with pytest.raises(ValueError, match=r"sequence 1050 .*page id"):
        case.verify(device, t, case.launch(t, batch))
        batch.check()


@pytest.mark.parametrize("seed", range(8))
def test_garbage_metadata_is_reported_and_stays_in_bounds(device, seed):
    rng = np.random.default_rng(seed)
    case = Case(_step(), unused=0)
    t = case.upload(device)
    garbage = np.array([-(2**31), -1, 0, 1, 5, 19, 20, 56, 57, 130, 2**30, 2**31 - 1], np.int32)
    for name in ("cu_seqlens_q", "kv_lens", "block_tables"):
        array = case.arrays()[name]
        array = np.where(rng.random(array.shape) < 0.4, rng.choice(garbage, array.shape), array)
        if name == "cu_seqlens_q":
            array[-1] = 57  # at least one fault
        device.assign(getattr(t, name), array)
    batch = batch_of(t)

    with pytest.raises(ValueError, match="bad metadata"):
        out, _ = case.launch(t, batch)
        assert np.isfinite(device.numpy(out)).all()
        batch.check()
