"""The way from a landed layer to the reader: a late device, a full queue, keys, names and permissions."""

import ctypes
import os
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import messager
import pytest
from paths import ROOT
from signalling import LAYERS, MODES, RANK, instance_fixture, prefills, shaped, wait_for  # noqa: F401
from steps import MIXED, Step

from fd_attention.integrations.fastdeploy.signals import destinations
from fd_attention.integrations.fastdeploy.signals.outbox import Side

ALL = list(range(LAYERS))


@pytest.fixture
def stream(instance, monkeypatch):
    """Holds back what a GPU would run later. The CPU runs the same functions as its kernels do."""
    queued, run = [], Side.run
    with monkeypatch.context() as patch:
        patch.setattr(Side, "run", lambda *args: queued.append(lambda: run(*args)))
        yield queued


def take(queued):
    taken, queued[:] = queued[:], []
    return taken


@pytest.mark.parametrize("mode", MODES)
def test_signals_follow_the_device_and_not_the_host(cpu, instance, stream, mode):
    runners = [instance.runner(cpu, lengths, mode) for lengths in (MIXED, [(5, 1)], [(64, 9)])]
    for runner in runners:
        runner.run()
    assert (instance.messages(cpu), instance.words.get()) == ([], (-1, -1))
    for number, runner in enumerate(runners):
        slots = prefills(runner.step)
        for layer in [-1, *ALL]:  # no call of ours is made from here on, so the thread delivers
            stream.pop(0)()
            if mode == "per_query":
                words = (number, layer if slots else -1)
                wait_for(lambda words=words: instance.words.get() == words)
            elif slots and layer >= 0:
                assert wait_for(lambda: messager.receive(instance.key)) == (layer, slots)
    assert not stream and not instance.messages(cpu)


def test_recorded_layers_announce_whichever_step_began_last(cpu, instance, stream):
    runner = instance.runner(cpu, shaped([(9, 1)]), "per_chunk")
    runner.meta.is_dummy_or_profile_run = True
    runner.run()
    begin, *graph = take(stream)
    begin()
    for lengths in ([(9, 1), (64, 40)], [(9, 1)], [(0, 20), (5, 1), (70, 9)]):
        runner.backend.init_attention_metadata(runner.new_meta())
        runner.load(step := shaped(lengths))  # its copies were ahead on the stream
        for kernel in take(stream) + graph + graph:
            kernel()
        assert instance.messages(cpu) == [(i, prefills(step)) for i in ALL if prefills(step)]


def test_a_late_reader_loses_nothing_though_the_queue_and_the_ring_fill(cpu, instance):
    steps = [Step([(number, 2)], drafts=0) for number in range(70)]
    runners, begun = [instance.runner(cpu, step, "per_chunk") for step in steps], []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(lambda: [begun.append(runner.run()) for runner in runners])
        wait_for(lambda: len(begun) >= 64)
        with instance.reader("per_chunk") as next_event:
            events = [next_event() for _ in range(len(steps) * LAYERS)]
        running.result()
    assert events == [{"layer": i, "slots": [[0, number, 2]]} for number in range(70) for i in ALL]
    assert not instance.messages(cpu)


def test_an_absent_reader_is_an_error_and_may_still_come_back(cpu, instance, monkeypatch):
    runner, steps = instance.runner(cpu, [(0, 5)], "per_chunk"), 0
    monkeypatch.setenv("FDA_SIGNAL_TIMEOUT", "0.2")
    with pytest.raises(TimeoutError, match=f"queue with key {instance.key:#010x} is full.*for 0.2 s"):
        while True:
            runner.run()
            steps += 1
    monkeypatch.delenv("FDA_SIGNAL_TIMEOUT")
    assert instance.heard(cpu, "per_chunk") == ALL * steps
    runner.check()
    assert instance.heard(cpu, "per_chunk") == ALL


def test_a_removed_queue_is_reported_once_and_a_new_one_is_used(cpu, instance):
    runner = instance.runner(cpu, [(0, 5)], "per_chunk")
    runner.backend.init_attention_metadata(runner.meta)
    instance.remove()
    runner.forward()
    with pytest.raises(OSError, match=r"signals were lost, as the System V queue .* was removed"):
        runner.run()
    runner.run()
    assert instance.heard(cpu, "per_chunk") == ALL


def test_a_message_holds_512_prefills(cpu, instance):
    full, over = (
        instance.runner(cpu, Step([(0, 1)] * n + [(3, 1)], 16), "per_chunk", [{}]) for n in (512, 513)
    )
    with pytest.raises(ValueError, match="513 prefill slots"):
        over.run()
    over.assert_untouched()
    full.run()
    assert instance.messages(cpu) == [(0, prefills(full.step))]


_EXITING = """
import ctypes, os, sys, types
from fd_attention.integrations.fastdeploy.signals import destinations, outbox
destinations.open_words(3, sys.argv[1])
box = outbox.outbox()
one = ctypes.c_int(1)
length = types.SimpleNamespace(data_ptr=lambda: ctypes.addressof(one))
box.begin("test", destinations.open_queue(3), outbox.Slots(box._slots.side, length, length, 1), range(9))
for layer in range(9):
    box.announce("test", layer, box._slots)
if not os.fork():
    sys.exit()
os.wait()
"""


@pytest.mark.parametrize("reads", [True, False])
def test_a_process_that_exits_delivers_first_or_says_why_not(instance, monkeypatch, reads):
    monkeypatch.setenv("FDA_SIGNAL_TIMEOUT", "60" if reads else "0.1")
    command = [sys.executable, "-c", _EXITING, str(instance.device_id)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=ROOT) as process:
        if reads:
            time.sleep(0.3)
            assert [wait_for(lambda: messager.receive(instance.key))[0] for _ in range(9)] == list(range(9))
        errors = process.communicate(timeout=120)[1]
    assert errors.count("TimeoutError: fd_attention, at exit") == (not reads), errors
    assert (messager.receive(instance.key) is None) == reads


@pytest.mark.parametrize(("text", "permissions"), [("", 0o600), ("666", 0o666)])
def test_what_is_created_is_open_to_its_owner_alone(cpu, instance, monkeypatch, text, permissions):
    monkeypatch.setenv("FDA_SIGNAL_PERMISSIONS", text)
    instance.remove()
    for setting in (text, "660"):  # what exists keeps its own
        monkeypatch.setenv("FDA_SIGNAL_PERMISSIONS", setting)
        for mode in MODES:
            instance.runner(cpu, [(0, 5)], mode, [{}]).run()
        assert instance.messages(cpu) == [(0, [(0, 0, 5)])]
        status = (ctypes.c_uint32 * 64)()
        assert messager.libc.msgctl(messager.find_queue(instance.key), 2, status) == 0  # IPC_STAT
        assert status[5] & 0o777 == permissions
        assert [stat.S_IMODE(path.stat().st_mode) for path in instance.paths] == [permissions] * 2
    assert [path.read_bytes() for path in instance.paths] == [b"\2\0\0\0", b"\0\0\0\0"]


@pytest.mark.parametrize("mode", MODES)
def test_steps_leak_no_descriptor(cpu, instance, mode):
    runner, counts = instance.runner(cpu, [(0, 5)], mode, [{}]), []
    for _ in range(100):
        runner.run()
        assert instance.heard(cpu, mode) == [0]
        counts.append(len(os.listdir("/proc/self/fd")))
    assert max(counts) == counts[0]  # the collector may close an earlier test's


def test_a_key_can_be_given_for_each_rank(cpu, instance, monkeypatch):
    key = instance.unused(lambda number: number, 2**31, 2**32)
    monkeypatch.setenv("FDA_SIGNAL_QUEUE_KEY", f"-,-,-,{key:#x}")
    instance.runner(cpu, [(0, 5)], "per_chunk", [{}]).run()
    assert (instance.messages(cpu, key), instance.messages(cpu)) == ([(0, [(0, 0, 5)])], [])


@pytest.mark.parametrize("version", ["2.4.0", "2.4.1", "2.5.0", "2.6.0-dev", "2.40.0", "Unknown", None])
def test_the_default_key_is_that_of_the_running_fastdeploy(monkeypatch, version):
    monkeypatch.setitem(sys.modules, "fastdeploy", version and SimpleNamespace(__version__=version))
    old = messager.queue_key_in_2_4(2) if version in ("2.4.0", "2.4.1") else None
    monkeypatch.delenv("INFERENCE_MSG_QUEUE_ID", raising=False)
    assert destinations._queue_key(2) == (old or messager.queue_key(1024, 2))
    monkeypatch.setenv("INFERENCE_MSG_QUEUE_ID", "8002")
    assert destinations._queue_key(2) == (old or messager.queue_key(8002, 2))


def test_expert_parallelism_names_the_segments_otherwise(cpu, instance, monkeypatch):
    words = instance.make_words(f"tprank0_dprank{RANK}_test{instance.device_id}")
    monkeypatch.setenv("ENABLE_EP_DP", "1")
    monkeypatch.setenv("SHM_UUID", f"test{instance.device_id}")
    instance.runner(cpu, [(0, 5)], "per_query").run()
    assert (words.get(), instance.words.get()) == ((0, 2), (-1, -1))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("FDA_SIGNAL_QUEUE_KEY", "7"),  # too few for this rank
        ("FDA_SIGNAL_QUEUE_KEY", "0,0,0,0"),
        ("FDA_SIGNAL_QUEUE_KEY", "ftok"),
        ("FDA_SIGNAL_TIMEOUT", "0"),
        ("FDA_SIGNAL_TIMEOUT", "nan"),
        ("FDA_SIGNAL_PERMISSIONS", "rw"),
        ("FDA_SIGNAL_PERMISSIONS", "066"),
        ("INFERENCE_MSG_QUEUE_ID", "port"),
    ],
)
def test_a_bad_variable_is_named(cpu, instance, monkeypatch, name, value):
    runner = instance.runner(cpu, [(0, 5)], "per_chunk")
    instance.remove()
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=f"{name}='{value}': use"):
        patch.setenv(name, value)
        runner.run()
    runner.assert_untouched()


@pytest.mark.parametrize(
    ("path", "value"),
    [("parallel_config__pd_disaggregation_mode", "per_layer"), ("model_config__num_hidden_layers", None)],
)
def test_a_bad_config_is_named(cpu, instance, path, value):
    with pytest.raises((TypeError, ValueError), match=path.split("__")[1]):
        instance.runner(cpu, MIXED, "per_chunk", **{path: value})


@pytest.mark.parametrize("spoil", [lambda x: None, lambda x: x[:2], lambda x: x * 0.5])
def test_bad_lengths_start_no_step(cpu, instance, spoil):
    runner = instance.runner(cpu, MIXED, "per_query")
    runner.meta.seq_lens_encoder = spoil(runner.meta.seq_lens_encoder)
    with pytest.raises((TypeError, ValueError), match="seq_lens_encoder"):
        runner.backend.init_attention_metadata(runner.meta)
    assert instance.words.get() == (-1, -1)


def test_the_benchmarks_prefill_is_right_and_signals():
    pytest.importorskip("torch")
    from benchmarks import signals

    step = signals.LayerStep(signals.Workload("small", [(1, 9, 9)], 2, 1, head_dim=16), "cpu")
    with signals.prefill_instance() as counters:
        for mode in signals.MODES:
            prefill = signals.Prefill(step, mode, with_products=True)
            prefill.begin()
            outs = [prefill.layer(call) for call in range(signals.CALLS)]
            assert step.error(outs[-1]) < signals.OUR_ERROR_LIMIT
        wait_for(lambda: counters == list(range(signals.CALLS)))
