"""The signalling ops, in the order in which FastDeploy's own backends call them."""

import ctypes
import os

import numpy as np
import pytest
from runner import bind
from signalling import MODES, RANK, SWITCH, instance_fixture, prefills, shaped  # noqa: F401
from steps import DECODES, MIXED

from fd_attention import ops

OPS = ["append_attention", "append_attention_with_output", "gqa_rope_write_cache"]
modes = pytest.mark.parametrize("mode", MODES)


class Stock:
    """A stock backend's signalling, around one layer's tensors."""

    def __init__(self, device, instance, mode, step):
        instance.monkeypatch.setenv("FLAGS_use_pd_disaggregation_per_chunk", str(int(mode == "per_chunk")))
        self.runner = instance.runner(device, step, "None", [{}])
        self.instance, self.mode, self.metadata = instance, mode, None

    def begin(self, layers=3, keep=False):
        if self.mode == "per_query":
            self.metadata = ops.open_shm_and_get_meta_signal(RANK, self.instance.device_id, keep)
        elif not keep:
            lengths = (
                self.runner.tensors[f"seq_lens_{name}"] for name in ("encoder", "this_time", "decoder")
            )
            assert ops.init_kv_signal_per_query(*lengths, RANK, layers) is None

    def layer(self, layer_id, op="append_attention", **given):
        step = self.runner.step
        sums = np.cumsum([0, *np.where(step.prompt > 0, step.kv_lens, 0)]).astype(np.int32)
        if self.metadata is not None:
            given.setdefault("kv_signal_data", ops.init_signal_layerwise(self.metadata, layer_id))
        given |= {"cu_seqlens_k": sums, "kv_token_num": int(sums[-1])}
        given["out"] = np.zeros((step.tokens, 128), self.runner.dtype)
        return bind(getattr(ops, op), self.runner, **given)


@modes
@pytest.mark.parametrize("op", OPS)
def test_each_write_of_prefill_slots_announces_a_layer(device, instance, mode, op):
    stock = Stock(device, instance, mode, MIXED)
    for step in range(2):
        stock.begin()
        for i in range(3):
            stock.layer(i, decode=1, prefill=0)()  # the stock Flash backend's call for decode rows
            assert instance.heard(device, mode) == []
            stock.layer(i, op)()
            if mode == "per_chunk":
                assert instance.messages(device) == [(i, prefills(stock.runner.step))]
            else:
                assert (instance.heard(device, mode), instance.words.get()) == ([i], (step, i))


@modes
@pytest.mark.parametrize("op", OPS)
def test_decodes_announce_nothing(device, instance, mode, op):
    stock = Stock(device, instance, mode, DECODES)
    stock.begin()
    stock.layer(0, op)()
    assert instance.heard(device, mode) == []


@modes
def test_a_captured_op_announces_the_replays_that_prefill(device, instance, mode):
    stock = Stock(device, instance, mode, shaped([(9, 1)]))
    stock.begin()
    layers = [stock.layer(i) for i in range(3)]
    replay = device.capture(lambda: [layer() for layer in layers][-1:])
    for lengths in ([(9, 1)], [(9, 1), (64, 40)], [(3, 1)], [(0, 20)]):
        stock.runner.load(step := shaped(lengths))
        stock.begin()
        stock.runner.verify(replay())
        assert instance.heard(device, mode) == ([0, 1, 2] if prefills(step) else [])


def test_the_counter_waits_for_a_step_and_stops_at_num_layers(device, instance):
    stock = Stock(device, instance, "per_chunk", MIXED)
    stock.layer(0)()
    assert not instance.messages(device)
    stock.begin(layers=2)
    for _ in range(3):
        stock.layer(0)()
    assert instance.heard(device, "per_chunk") == [0, 1]


def test_the_metadata_and_keep_pd_step_flag(cpu, instance):
    stock = Stock(cpu, instance, "per_query", MIXED)
    stock.begin(keep=True)  # the first call opens a step all the same
    first, address, descriptor = stock.metadata.tolist()
    assert (first, instance.words.get()) == (-1, (0, -1))
    assert os.fstat(descriptor).st_ino == instance.words.paths[1].stat().st_ino
    data = ops.init_signal_layerwise(cpu.tensor(np.array(stock.metadata.tolist())), 7)
    assert isinstance(data, cpu.framework.Tensor) and data.tolist() == [7, address, descriptor]
    stock.layer(7)()
    stock.begin(keep=True)
    assert stock.metadata.tolist() == [-1, address, descriptor]
    assert (instance.words.get(), ctypes.c_int32.from_address(address).value) == ((0, 7), 7)


@modes
def test_the_switch_is_read_on_every_call(cpu, instance, mode, monkeypatch):
    stock = Stock(cpu, instance, mode, MIXED)
    stock.begin()
    for switch, heard in (("0", []), ("true", [0])):  # as the stock class sets it for two micro-batches
        monkeypatch.setenv(SWITCH, switch)
        stock.layer(0)()
        assert instance.heard(cpu, mode) == heard
    monkeypatch.delenv(SWITCH)
    instance.remove()
    stock.begin()
    stock.runner.verify([stock.layer(1)()])
    assert not instance.messages(cpu) and not any(path.exists() for path in instance.paths)
    assert mode == "per_chunk" or stock.metadata.tolist() == [-1, 0, -1]


@pytest.mark.parametrize("op", OPS)
def test_signal_data_of_another_origin_is_refused(cpu, instance, op):
    stock = Stock(cpu, instance, "per_query", MIXED)
    stock.begin()
    for data in (stock.metadata, np.array([0, 0, -1]), np.array([0, 0], np.int64), np.zeros(3, np.int32)):
        with pytest.raises((TypeError, ValueError), match=f"{op}: kv_signal_data"):
            stock.layer(0, op, kv_signal_data=data)()
    stock.runner.assert_untouched()


def test_bad_numbers_are_named(cpu, instance):
    lengths = [cpu.tensor(np.ones(2, np.int32))] * 3
    for name, call in {
        "rank": lambda: ops.init_kv_signal_per_query(*lengths, -1, 3),
        "num_layers": lambda: ops.init_kv_signal_per_query(*lengths, RANK, 0),
        "device_id": lambda: ops.open_shm_and_get_meta_signal(RANK, -2),
        "layer_id": lambda: ops.init_signal_layerwise(cpu.tensor(np.zeros(3, np.int64)), -1),
    }.items():
        with pytest.raises(ValueError, match=f": {name} is"):
            call()
