"""A soft cap, ALiBi or a mask with no other option, for each of which Hopper has a kernel."""

import numpy as np
import pytest
from cases import Case
from devices import BF16, FP16
from masks import alibi_slopes, offsets_of, random_forests, random_sinks
from steps import MIXED, Step

LENGTHS = [*MIXED, (900, 140), (1500, 2)]
OPTIONS = {
    "cap": lambda step: {"soft_cap": 30.0, "scale": 0.5},
    "low_cap": lambda step: {"soft_cap": 0.7},
    "high_cap": lambda step: {"soft_cap": 1e4, "scale": 0.5},
    "alibi": lambda step: {"alibi_slopes": alibi_slopes(8)},
    "alibi_not_causal": lambda step: {"alibi_slopes": alibi_slopes(8), "causal": False},
    "steep_and_negative_alibi": lambda step: {"alibi_slopes": np.float32([30, 3, -0.1, 0, -2, 1, 9, 1e-6])},
    "alibi_small_scale": lambda step: {"alibi_slopes": alibi_slopes(8), "scale": 1e-15},
    "alibi_least_scale": lambda step: {"alibi_slopes": alibi_slopes(8), "scale": 1e-30},
    "ranges": lambda step: {"key_ranges": offsets_of(step, lambda i, _: (i // 3, i + 1))},
    "tree": lambda step: {"sees": random_forests(step)},
}


@pytest.mark.parametrize(("dtype", "dim"), [(BF16, 128), (FP16, 64), (BF16, 256)], ids=str)
@pytest.mark.parametrize("name", OPTIONS)
def test_prompts_chunks_and_decodes(gpu, name, dtype, dim):
    step = Step(LENGTHS)
    case = Case(step, dim=dim, dtype=dtype, sinks=random_sinks(8), **OPTIONS[name](step))
    case.check_without_lse(gpu, case.check(gpu).want)
