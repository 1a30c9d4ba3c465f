"""Context parallelism on paddle.distributed."""

from typing import Any

from fd_attention.distributed.shard import CALL, Shard
from fd_attention.operators.merge import merge_states
from fd_attention.runtime import frameworks
from fd_attention.runtime.frameworks import Tensor
from fd_attention.serving.pools import PagePool
from fd_attention.serving.step import Step


class ContextParallel(Shard):
    """A step whose contexts are spread by pages over a group's ranks. Make one on each, for all its layers.

    Every rank runs the same steps and the same calls. A layer stores this rank's keys, attends to them, and
    merges the ranks' results, which gives each the same bits.

    Args:
        step: of sequences from a PagePool(ranks=) of the group's size.
        cache: any of this rank's caches, each [num_pages, kv_heads, page_size, head_dim] or MLA's.
        group: by default all ranks. Beside tensor parallelism, those that hold the same heads.
        pool: in a PoolGroup, the one that the cache's pages are from.
    """

    def __init__(
        self, step: Step[Any], cache: Tensor, group: Any = None, *, pool: PagePool | None = None
    ) -> None:
        if not frameworks.is_paddle(cache):
            raise TypeError(f"{CALL}: it runs on paddle.distributed, so the cache must be a Paddle tensor")
        import paddle.distributed as dist

        rank = dist.get_rank(group)
        if rank < 0:
            raise ValueError(f"{CALL}: this process is no member of the group")
        self._group, self._ranks = group, dist.get_world_size(group)
        super().__init__(step, cache, rank, self._ranks, pool)

    def _merged(self, out: Tensor, lse: Tensor) -> Tensor:
        import paddle
        import paddle.distributed as dist

        if self._ranks == 1 or not out.shape[0]:
            return out
        words: list[Tensor] = []
        lses: list[Tensor] = []
        dist.all_gather(words, out.detach().view(paddle.int32), self._group)  # gloo has no 16-bit floats
        dist.all_gather(lses, lse, self._group)
        outs = [part.view(out.dtype) for part in words]
        outs[self._rank] = out  # which refuses a gradient
        return merge_states(outs, lses)[0]
