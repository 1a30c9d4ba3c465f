"""scratch_bytes() says beforehand what a step takes."""

import numpy as np
import pytest
from cases import Case
from devices import BF16

import fd_attention as fda
from fd_attention.runtime import frameworks

LAYER = {"heads": 8, "kv_heads": 2, "head_dim": 128}


@pytest.mark.parametrize(
    "options", [{}, {"block_sparse": fda.BlockSparse(16, 2, 4)}], ids=["dense", "blocks"]
)
@pytest.mark.parametrize("lengths", [[(0, 1), (9, 99)], [(5000, 1), (3000, 99)]])
def test_a_step_takes_what_was_said_whatever_its_lengths(device, monkeypatch, lengths, options):
    said = fda.scratch_bytes(device.tensor(np.zeros(1, BF16)), tokens=100, sequences=2, **LAYER, **options)
    sizes, empty = [], frameworks.empty
    monkeypatch.setattr(frameworks, "empty", lambda *args: sizes.append(args[1:]) or empty(*args))

    Case(lengths, **options).check(device)

    assert max(shape[0] for shape, dtype in sizes if dtype == "uint8") == said


def test_the_largest_usual_step_stays_under_256_mib(device):
    like = device.tensor(np.zeros(1, BF16))
    size = fda.scratch_bytes(like, tokens=2**19, sequences=16384, heads=128, kv_heads=16, head_dim=256)
    assert size < 256 * 2**20


@pytest.mark.parametrize("wrong", [{"tokens": -1}, {"sequences": 10**6}, {"head_dim": 100}, {"kv_heads": 9}])
def test_a_wrong_size_is_refused_by_name(device, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        fda.scratch_bytes(device.tensor(np.zeros(1, BF16)), **{"tokens": 1, "sequences": 1, **LAYER, **wrong})
