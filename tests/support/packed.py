"""Drives flash_attn_func, whose K and V are ragged and contiguous."""

import numpy as np
import reference
from assertions import assert_lse, assert_output
from devices import BF16, FP32
from steps import Step

from fd_attention.integrations.fastdeploy.flash import flash_attn_func


class Packed:
    """q, k and v with `spare` rows of NaN after the last sequence, and NaN in the keys that no row owns."""

    def __init__(self, lengths, heads=(8, 2), dim=128, v_dim=None, dtype=BF16, spare=0):
        self.lengths, rng = lengths, np.random.default_rng(0)
        rows, keys = np.array(lengths, int).reshape(-1, 2).T
        self.step = Step([(0, count) for count in rows], tokens=int(rows.sum()) + spare)
        self.key_sums = np.cumsum([0, *keys]).astype(np.int32)
        self.q = self.step.random_rows(rng, (heads[0], dim), dtype)
        self.k, self.v = (
            rng.standard_normal((keys.sum() + spare, heads[1], size), FP32).astype(dtype)
            for size in (dim, v_dim or dim)
        )
        unused = np.append(np.repeat(rows == 0, keys), np.ones(spare, bool))
        self.k[unused] = self.v[unused] = np.nan

    def tensors(self, device):
        return [device.tensor(x) for x in (self.q, self.k, self.v, self.step.cu_seqlens_q, self.key_sums)]

    def want(self, causal=True):
        result = reference.empty(*self.q.shape[:2], self.v.shape[2])
        for seq, (q_len, kv_len) in enumerate(self.lengths):
            rows, keys = self.step.rows(seq), slice(*self.key_sums[seq : seq + 2])
            hidden = causal & (np.arange(kv_len) > np.arange(kv_len - q_len, kv_len)[:, None])
            if q_len and kv_len:
                result.put(rows, reference.attend(self.q[rows], self.k[keys], self.v[keys], hidden))
        return result

    def verify(self, device, results, want):
        __tracebackhide__ = True
        out, lse = map(device.numpy, results)
        assert out.dtype == self.q.dtype
        assert_output(out, want, self.step)
        assert_lse(lse.T, want, self.step)

    def check(self, device, causal=True, **more):
        __tracebackhide__ = True
        self.verify(device, flash_attn_func(*self.tensors(device), causal=causal, **more), self.want(causal))

    def check_bounds(self, device, bounds):
        """`bounds` are [keys, 2 or 4], read as Paddle documents them."""
        __tracebackhide__ = True
        row, columns = np.arange(len(self.q))[:, None], bounds.T
        if len(columns) == 2:
            hidden = (row >= columns[0]) | (row < columns[1])
        else:
            hidden = ((columns[0] <= row) & (row < columns[1])) | ((columns[2] <= row) & (row < columns[3]))
        mask = device.tensor(bounds.astype(np.int32)[None, None])
        results = flash_attn_func(*self.tensors(device)[:3], attn_mask_q=mask)
        self.verify(device, results, reference.attend(self.q, self.k, self.v, hidden))
