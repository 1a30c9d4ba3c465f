"""Repeats each call until it passes, on libraries built with fail_once.h, and checks what it then gives.

test_gpu_failures.py starts it as `retry.py DEVICE`, with a test id such as torch-sm90.
"""

import re
import sys

import numpy as np
import pytest
from cases import Case
from devices import available_devices
from harness import batch_of
from latents import IndexCase, LatentCase
from signalling import LAYERS, Instance, prefills
from steps import MIXED, Step

failures = []


def retried(function, *args, **options):
    for _ in range(20):
        try:
            return function(*args, **options)
        except RuntimeError as error:
            assert re.fullmatch(r"fd_attention: [^:]+: out of memory", str(error)), error
            failures.append(str(error))
    raise AssertionError(f"it kept failing: {failures}")


def attention(gpu):
    case = Case([*MIXED, (9000, 1)])
    t = case.upload(gpu)
    case.verify(gpu, t, retried(case.launch, t, retried(batch_of, t)))


def mla(gpu):
    for heads in (16, 128):
        case = LatentCase([(3000, 1), (0, 9)], heads)
        t = case.upload(gpu)
        case.verify(gpu, t, retried(case.launch, t, batch_of(t)))


def indexer(gpu):
    case = IndexCase([(3000, 1), (100, 9)])
    t = case.upload(gpu)
    chosen = retried(case.launch, t, batch_of(t), top_k=64)
    assert np.array_equal(gpu.numpy(chosen), case.run(gpu, 64))


def signals(gpu):
    with pytest.MonkeyPatch.context() as monkeypatch:
        instance, step = Instance(monkeypatch), Step(MIXED)
        try:
            runner = instance.runner(gpu, step, "per_chunk", dim=128)
            retried(runner.backend.init_attention_metadata, runner.meta)
            runner.verify(retried(runner.forward))
            assert instance.messages(gpu) == [(layer, prefills(step)) for layer in range(LAYERS)]
        finally:
            instance.remove()
    assert sum("signalling" in failure for failure in failures) == 2, failures


if __name__ == "__main__":
    for trial in (attention, mla, indexer, signals):
        failures.clear()
        trial(available_devices()[sys.argv[1]]())
        assert failures, f"no call of {trial.__name__} failed"
