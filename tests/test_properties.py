"""Random shapes, lengths and options, each drawn from its seed."""

import numpy as np
import pytest
from cases import GPU_KERNELS, Case, Step, random_sinks
from devices import BF16, FP16, FP32
from runner import Runner, random_bias, random_norm, rope_table


class Draw:
    def __init__(self, seed):
        self.seed, self.rng = seed, np.random.default_rng(seed)

    def of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def length(self, longest):
        """Often beside a multiple of 16 or 64, where pages and tiles end."""
        length = int(longest ** self.rng.random())
        edge = self.of(1, 16, 64)
        return max(0, length // edge * edge + self.between(-1, 1))

    def step(self):
        lengths = [
            (
                self.of(0, self.length(400), self.length(3000)),
                self.of(0, 1, 1, self.between(2, 8), self.length(150)),
            )
            for _ in range(self.between(1, 8))
        ]
        tokens = sum(new for _, new in lengths) + self.of(0, 0, 1, 37)
        return Step(lengths, self.of(16, 16, 32, 64, 64, 128, 256, 1024), tokens=tokens, seed=self.seed)

    def heads(self):
        kv_heads = self.between(1, 3)
        return kv_heads * self.of(1, 2, 3, 4, 5, 7, 8, 9, 16, 17), kv_heads

    def sizes(self, device, equal=False):
        """The dtype and both head sizes."""
        if device.is_gpu:
            dtype, *limits = self.of(*(k for k in GPU_KERNELS if k[1] == k[2] or not equal))
            dim, v_dim = (limit - 8 * self.of(0, self.between(0, 7)) for limit in limits)
        else:
            dtype, dim = self.of(BF16, FP16, FP32), 8 * self.between(1, 32)
            v_dim = self.of(dim, 8 * self.between(1, 32))
        return dtype, dim, dim if equal else v_dim

    def window(self, causal):
        return 1 + self.length(600) if causal and self.chance(0.4) else None


@pytest.mark.parametrize("seed", range(48))
def test_the_core(device, seed):
    draw = Draw(seed)
    step, heads, causal = draw.step(), draw.heads(), draw.chance(0.8)
    dtype, dim, v_dim = draw.sizes(device)
    options = {
        "causal": causal,
        "window": draw.window(causal),
        "scale": draw.of(None, None, 0.3 / dim**0.5, 2 / dim**0.5),
        "sinks": draw.of(None, None, random_sinks(heads[0], FP32), random_sinks(heads[0], dtype)),
    }
    step.expire(options["window"])
    print(step, heads, dtype, dim, v_dim, options)
    Case(step, heads, dim, v_dim, dtype, **options).check(device)


@pytest.mark.parametrize("seed", range(100, 132))
def test_the_backend(device, seed):
    draw = Draw(seed)
    step, heads, causal = draw.step(), draw.heads(), draw.chance(0.8)
    dtype, dim, _ = draw.sizes(device, equal=True)
    neox, positions = draw.chance(0.5), step.kv_lens.max() + draw.between(0, 1)
    pairs, repeat = draw.of((dim // 2, 1), (dim // 2, 1 + neox), (draw.between(1, dim // 2), 1))
    layers = [
        {
            "use_neox_rotary_style": neox,
            "sliding_window": draw.window(causal) or 0,
            "qkv_bias": draw.of(None, random_bias(heads, dim, dtype)),
            "sinks": draw.of(None, random_sinks(heads[0], dtype)),
            **draw.of({}, random_norm(dim)),
        }
        for _ in range(draw.between(1, 2))
    ]
    table = rope_table(positions, pairs, repeat) if draw.chance(0.9) else None
    print(step, heads, dtype, dim, f"{causal=} {pairs=} {repeat=}")
    print([{name: np.shape(x) or x for name, x in layer.items()} for layer in layers])
    Runner(device, step, layers, heads, dim, dtype, causal, table).check()
