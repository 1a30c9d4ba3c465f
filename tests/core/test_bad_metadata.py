"""Wrong values in metadata. The CPU raises before it writes; a GPU drops that sequence and flags it."""

import numpy as np
import pytest
import reference
from assertions import assert_output, assert_same_bits
from cases import Case
from devices import BF16
from harness import CALLER, batch_of
from masks import random_offsets, random_trees
from runner import Runner, rope_table
from steps import Step

import fd_attention as fda
from fd_attention.core.batch import Batch
from fd_attention.core.plan import Lengths, LengthsForm, Metadata
from fd_attention.core.steps import Faults
from fd_attention.operators.attention import operators
from fd_attention.operators.attention.operands import Operands, Options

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


def assert_refused(device, case, t, seq, phrase, batch=None, launch=None):
    """On the CPU nothing is written. On a GPU every other sequence is served."""
    batch, launch = batch or batch_of(t), launch or case.launch
    with pytest.raises(ValueError, match=f"sequence {seq} has bad metadata.*{phrase}"):
        results = launch(t, batch)
        assert device.is_gpu
        case.step.refused.add(seq)
        case.verify(device, t, results)
        batch.check()
    if not device.is_gpu:
        case.step.refused.update(range(len(case.step.lengths)))
        case.dense.verify_write(device, t)


@pytest.mark.parametrize("format", ["fp8_by_token", "int4"])
def test_a_refused_sequence_stores_no_code_and_no_scale(device, format):
    case = Case(_step(), format=format)
    case.step.block_tables[2, 0] = 20
    assert_refused(device, case, case.upload(device), 2, "page id")


def test_more_drafts_than_the_tree_has_rows(device):
    step = Step([(70, 4), (0, 20), (9, 5), (64, 1)], drafts=5)
    case = Case(step, tree=random_trees(step, 4))
    assert_refused(device, case, case.upload(device), 2, "tree mask")


@pytest.mark.parametrize("entries", [102, 103])
def test_rows_past_the_end_of_the_offsets(device, entries):
    case = Case(_step(), offsets=random_offsets(_step()))
    t = case.upload(device)
    t.offsets = device.tensor(case.options["offsets"].ravel()[:entries])
    assert_refused(device, case, t, 4, "past the end of the mask offsets")


def test_offsets_need_not_cover_padding(device):
    case = Case(_step(), offsets=random_offsets(_step()))
    t = case.upload(device)
    t.offsets = device.tensor(case.options["offsets"][:52])
    batch = batch_of(t)
    case.verify(device, t, case.launch(t, batch))
    batch.check()


def test_with_offsets_no_page_may_have_expired(device):
    step = Step([(9, 1), (199, 1)], page_size=16)
    step.expire(40)
    case = Case(step, window=40, offsets=random_offsets(step))
    assert_refused(device, case, case.upload(device), 1, "page id")


@pytest.mark.parametrize(
    ("name", "value", "phrase"),
    [
        ("slots", 20 * 64, "slot outside the cache"),
        ("slots", 2**38 + 5, "slot outside the cache"),
        ("slots", None, "past the end of .* the slots"),
        ("positions", 129, "position outside"),
        ("positions", -1, "position outside"),
        ("positions", 2**32 + 5, "position outside"),
        ("positions", None, "past the end of .* the positions"),
    ],
)
def test_a_bad_slot_or_position(device, name, value, phrase):
    """Of the step's last token; None leaves it out."""
    case = Case(_step())
    t, (_, positions, pages, offsets) = case.upload(device), case.step.new_tokens()
    given = {"slots": pages * np.int64(64) + offsets, "positions": positions}
    given[name] = np.array([*given[name][:-1], *[value] * (value is not None)], np.int64)
    lengths = Lengths(LengthsForm.BATCH, t.cu_seqlens_q, t.kv_lens, slots=device.tensor(given["slots"]))
    no_turn = device.tensor(np.repeat(np.array([[1, 0]] * 129, np.float32), 64, 1))

    def launch(t, batch):
        operands, options = case.for_adapter(t, rope=no_turn, rope_form="joined")
        out = operators.write_and_attend(CALLER, batch, operands._replace(q=t.q, k=t.k, v=t.v), options)[0]
        return out.reshape(case.q.shape), case.attend(t, batch_of_the_others(device, t))[1]

    batch = Batch.of(
        CALLER, lengths, Metadata(t.block_tables, positions=device.tensor(given["positions"])), Faults()
    )
    assert_refused(device, case, t, 4, phrase, batch, launch)


def batch_of_the_others(device, t):
    """All but the last sequence."""
    return fda.Batch(
        *(device.tensor(device.numpy(x)[:-1]) for x in (t.cu_seqlens_q, t.kv_lens, t.block_tables))
    )


@pytest.mark.parametrize(
    ("key_starts", "seq", "phrase"),
    [
        ([0, 30, 101], 1, "outside the rows of k and v"),
        ([-1, 30, 100], 0, "outside the rows"),
        ([0, 30, 29], 1, "length"),
    ],
    ids=["past_the_end", "before_the_start", "falling"],
)
def test_contiguous_keys_outside_their_rows(device, key_starts, seq, phrase):
    step, rng = Step([(10, 20), (68, 2)]), np.random.default_rng(0)
    q, k, v = (rng.standard_normal((rows, 2, 128)).astype(BF16) for rows in (22, 100, 100))
    sums, starts = (device.tensor(np.array(x, np.int32)) for x in (step.cu_seqlens_q, key_starts))
    batch = Batch.of(
        CALLER, Lengths(LengthsForm.PACKED, sums, key_starts=starts, key_rows=100), Metadata(), Faults()
    )
    operands = Operands(device.tensor(q), key_cache=device.tensor(k), value_cache=device.tensor(v))
    rows, keys, want = step.rows(1 - seq), slice(*key_starts[1 - seq :][:2]), reference.empty(22, 2, 128)
    hidden = reference.hidden_keys(step.cached[1 - seq] + np.arange(len(q[rows])), np.arange(len(k[keys])))
    want.put(rows, reference.attend(q[rows], k[keys], v[keys], hidden))

    with pytest.raises(ValueError, match=f"sequence {seq} has bad metadata.*{phrase}"):
        out, _ = operators.attend(CALLER, batch, operands, Options())
        assert_output(device.numpy(out), want, step)
        batch.check()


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
        array = case.arrays[name]
        array = np.where(rng.random(array.shape) < 0.4, rng.choice(garbage, array.shape), array)
        if name == "cu_seqlens_q":
            array[-1] = 57  # at least one fault
        device.assign(getattr(t, name), array)
    batch = batch_of(t)

    with pytest.raises(ValueError, match="bad metadata"):
        out, _ = case.launch(t, batch)
        assert np.isfinite(device.numpy(out)).all()
        batch.check()
