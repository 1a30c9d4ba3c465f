"""A CUDA graph of a dummy run would replay zeros, so each layer refuses to be captured in one."""

from types import SimpleNamespace

import numpy as np
import pytest
from cases import LayerCase
from deepseek import build, random_inputs
from steps import DECODES

import fd_attention as fda
from fd_attention.runtime import frameworks

each_dummy_run = pytest.mark.parametrize("metadata", [None, SimpleNamespace(is_dummy_run=True)])


@each_dummy_run
def test_paged_attention_refuses(cpu_or_gpu, metadata, monkeypatch):
    case = LayerCase(DECODES)
    t = case.upload(cpu_or_gpu)
    layer = case.layer(cpu_or_gpu, t)
    if not cpu_or_gpu.is_gpu:
        monkeypatch.setattr(frameworks, "is_capturing", lambda like: True)

    def run():
        with fda.forward_context(metadata):
            return layer(None, t.q + 1, t.k, t.v)  # an empty graph would draw a warning

    with pytest.raises(ValueError, match="a dummy run cannot be captured"):
        cpu_or_gpu.capture(run)()


@each_dummy_run
def test_the_deepseek_layer_refuses(best_cpu, metadata, monkeypatch):
    layer = build(best_cpu, "dense")
    monkeypatch.setattr(frameworks, "is_capturing", lambda like: True)
    with fda.forward_context(metadata), pytest.raises(ValueError, match="a dummy run cannot be captured"):
        layer.forward(best_cpu.tensor(np.arange(3)), best_cpu.tensor(random_inputs(3)[0]))
