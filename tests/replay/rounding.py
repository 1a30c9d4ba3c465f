"""One layer's attention in float64, and how far bfloat16 rounding can move a correct kernel from it.

With u = 2**-8, a kernel may round each weight p and the output o, which moves o by u * (sum(p * |v|) + |o|)
at most. It also rounds q and k after a float32 RoPE. Nearly always that has one possible result, but next to
a tie it has two, and a real model's q and k are large enough for that to show. So those few elements get
a slack of their own, which is carried through the softmax.
"""

import torch

U = 2.0**-8


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Neox RoPE rounded to bfloat16, and the gap between the roundings that float32 arithmetic can give."""
    first, second = x.chunk(2, -1)
    own, partner = x * cos, torch.cat([-second, first], -1) * sin
    exact, error = own + partner, 2.0**-22 * (own.abs() + partner.abs())
    low, middle, high = ((exact + sign * error).bfloat16().double() for sign in (-1, 0, 1))
    return middle, high - low


class ExactLayer:
    """Keeps a cache of its own: k, its slack and v, as [pages, kv_heads, page_size, head_dim]."""

    def __init__(self, heads: int, cache_shape: list[int], rotary_embs: torch.Tensor) -> None:
        self.heads, self.rope = heads, rotary_embs[:, 0].double()
        self.caches = [torch.full(cache_shape, torch.nan, dtype=torch.float64) for _ in range(3)]

    def step(self, qkv: torch.Tensor, metadata: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """The output, and a bound on the error of each element: both [tokens, heads, head_dim]."""
        rows = qkv.double().split(metadata["seq_lens_this_time"].tolist())
        slots = zip(rows, metadata["seq_lens_decoder"].tolist(), metadata["block_tables"].long(), strict=True)
        outs, bounds = zip(*(self._sequence(*slot) for slot in slots if len(slot[0])), strict=True)
        return torch.cat(outs), torch.cat(bounds)

    def _sequence(self, qkv: torch.Tensor, cached: int, table: torch.Tensor) -> tuple[torch.Tensor, ...]:
        _, kv_heads, page_size, dim = self.caches[0].shape
        positions = torch.arange(cached + len(qkv))
        new = positions[cached:]
        q, k, v = qkv.reshape(len(qkv), -1, dim).split([self.heads, kv_heads, kv_heads], 1)
        cos, sin = self.rope[:, new]
        for cache, values in zip(self.caches, (*rotate(k, cos, sin), v), strict=True):
            cache[table[new // page_size], :, new % page_size] = values

        # From here on, heads come first.
        q, q_slack = (x.transpose(0, 1) * dim**-0.5 for x in rotate(q, cos, sin))
        history = (cache[table[positions // page_size], :, positions % page_size] for cache in self.caches)
        k, k_slack, v = (x.transpose(0, 1).repeat_interleave(self.heads // kv_heads, 0) for x in history)
        p = (q @ k.mT).masked_fill_(positions > new[:, None], -torch.inf).softmax(-1)
        out = p @ v
        p_slack = p * (q_slack @ k.abs().mT + (q.abs() + q_slack) @ k_slack.mT).expm1_()
        bound = (U * p + p_slack) @ v.abs() + (U + p_slack.sum(-1, keepdim=True)) * out.abs()
        return out.transpose(0, 1), bound.transpose(0, 1)
