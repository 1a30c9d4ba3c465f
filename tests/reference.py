"""The mathematics in float64 NumPy, sharing no code with the product."""

from typing import NamedTuple

import numpy as np


class Attention(NamedTuple):
    out: np.ndarray  # [tokens, heads, v_dim]
    lse: np.ndarray  # [tokens, heads]
    spread: np.ndarray  # [tokens, heads]: sqrt(sum(|weight * v|^2)), which scales the weights' rounding


def attention(q, key_cache, value_cache, step, *, causal=True, scale=None, window=None, sinks=None):
    """Rows that belong to no live sequence of the step are 0, with a log-sum-exp of -inf."""
    tokens, heads, dim = q.shape
    kv_heads = key_cache.shape[1]
    group = heads // kv_heads
    result = Attention(
        np.zeros((tokens, heads, value_cache.shape[3])),
        np.full((tokens, heads), -np.inf),
        np.zeros((tokens, heads)),
    )
    sinks = np.full(heads, -np.inf) if sinks is None else sinks.astype(np.float64)
    for seq in step.live():
        cached, new = step.lengths[seq]
        rows = step.rows(seq)
        keys = np.arange(max(0, cached + 1 - window) if window else 0, cached + new)
        pages, offsets = step.slots(seq, keys)
        distance = np.arange(cached, cached + new)[:, None, None] - keys
        hidden = (distance < 0) | (distance >= (window or np.inf)) if causal else False
        for kv_head in range(kv_heads):
            own = slice(kv_head * group, (kv_head + 1) * group)
            k, v = (cache[pages, kv_head, offsets].astype(np.float64) for cache in (key_cache, value_cache))
            queries = q[rows, own].astype(np.float64).reshape(-1, dim) * (scale or dim**-0.5)
            scores = (queries @ k.T).reshape(new, group, -1)
            np.copyto(scores, -np.inf, where=hidden)
            top = np.maximum(scores.max(-1), sinks[own])
            scores -= top[..., None]
            weights = np.exp(scores, out=scores).reshape(new * group, -1)
            total = weights.sum(-1).reshape(new, group) + np.exp(sinks[own] - top)
            result.out[rows, own] = (weights @ v).reshape(new, group, -1) / total[..., None]
            result.lse[rows, own] = top + np.log(total)
            squares = np.square(weights, out=weights) @ np.square(v).sum(-1)
            result.spread[rows, own] = np.sqrt(squares).reshape(new, group) / total
    return result


def rope(x, positions, table, neox):
    """Turns x [tokens, heads, dim] by FastDeploy's table [2, 1, positions, 1, columns]."""
    pairs = min(table.shape[-1], x.shape[-1] // 2)
    cos, sin = table[:, 0, positions, :, :pairs].astype(np.float64)
    if neox:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    else:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    a, b, turned = x[..., first], x[..., second], x.copy()
    turned[..., first], turned[..., second] = a * cos - b * sin, b * cos + a * sin
    return turned


def rms_norm(x, weight, eps):
    return x * weight / np.sqrt(np.square(x).mean(-1, keepdims=True) + eps)
