"""A mixed step, and what attention makes of it in float64. It shares no code with the kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Mask = Callable[[Array, Array], Array]  # from the positions of tokens and of keys, to which keys are seen
PAGE_SIZE, _PAGES_EACH = 64, 16
# A prefill, a decode, an empty slot, drafts and a chunk.
NEW, CACHED = np.array([150, 1, 0, 4, 70]), np.array([0, 700, 0, 61, 200])


class Reference:
    """Random q, k, v and caches, in values that bfloat16 holds exactly."""

    def __init__(self, heads: int, kv_heads: int, dim: int) -> None:
        rng, pages = np.random.default_rng(0), len(NEW) * _PAGES_EACH

        def random(*shape: int) -> Array:
            return rng.integers(-64, 65, shape).astype(np.float32) / 32

        self.q, self.k, self.v = (random(NEW.sum(), count, dim) for count in (heads, kv_heads, kv_heads))
        self.keys, self.values = (random(pages, kv_heads, PAGE_SIZE, dim) for _ in "kv")
        self.table = rng.permutation(pages).reshape(len(NEW), _PAGES_EACH)
        self.starts = np.cumsum([0, *NEW])

    def step(self, cached: Array, mask: Mask = lambda i, j: j <= i) -> Array:
        """Writes k and v after so many tokens of each sequence, and returns [tokens, heads, dim]."""
        out, (_, heads, dim) = np.zeros(self.q.shape), self.q.shape
        for table, start, new, old in zip(self.table, self.starts[:-1], NEW, cached, strict=True):
            rows, positions = slice(start, start + new), np.arange(old + new)
            pages, slots = table[positions // PAGE_SIZE], positions % PAGE_SIZE
            self.keys[pages[old:], :, slots[old:]] = self.k[rows]
            self.values[pages[old:], :, slots[old:]] = self.v[rows]
            k, v = (cache[pages, :, slots].astype(np.float64) for cache in (self.keys, self.values))
            for head in range(heads):
                kv_head = head * k.shape[1] // heads
                weights = np.exp(self.q[rows, head] @ k[:, kv_head].T / dim**0.5)
                weights *= mask(positions[old:, None], positions)
                out[rows, head] = weights @ v[:, kv_head] / weights.sum(-1, keepdims=True)
        return out


def worst_error(got: Array, expected: Array) -> float:
    """Of a token's head, relative to its norm. A NaN stays one."""
    difference = got.reshape(expected.shape) - expected
    return float(np.max(np.linalg.norm(difference, axis=-1) / np.linalg.norm(expected, axis=-1)))
