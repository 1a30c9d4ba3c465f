"""Runs attention through an installed fd_attention, checks the result, and prints where the package is."""

import sys

import numpy as np
import paddle

import fd_attention as fda

TOKENS, HEADS, DIM, PAGE_SIZE = 20, 2, 64, 16

paddle.set_device("cpu")
q, k, v = np.random.default_rng(0).standard_normal((3, TOKENS, HEADS, DIM), dtype=np.float32)
batch = fda.Batch(*(paddle.to_tensor(x, "int32") for x in ([0, TOKENS], [TOKENS], [[1, 0]])))
caches = [paddle.zeros([2, HEADS, PAGE_SIZE, DIM]) for _ in "kv"]
fda.write_cache(paddle.to_tensor(k), paddle.to_tensor(v), caches[0], caches[1], batch)
out = fda.paged_attention(paddle.to_tensor(q), caches[0], caches[1], batch)

weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k, dtype=np.float64) / DIM**0.5))
expected = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
np.testing.assert_allclose(out.numpy(), expected, atol=1e-5)
print(f"attention is right: {fda.__file__}, Python {sys.version.split()[0]}, NumPy {np.__version__}")
