"""What a step needs of each layer, checked on the host.

A GPU reports a refused sequence late, perhaps after Step.commit(). A Step's lengths and pages are sound in
themselves, so a layer that passes these checks gives the planner nothing to refuse.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from fd_attention.core.checks import describe
from fd_attention.core.layout import Layout
from fd_attention.core.masks import MaskRule
from fd_attention.operators.mla.caches import tokens_per_entry
from fd_attention.runtime import frameworks
from fd_attention.runtime.frameworks import Tensor
from fd_attention.serving.pools import PagePool
from fd_attention.serving.states import StepStates


class Bounds:
    """The Guard of a step's batches: its pool (None if it is empty), its rows, its longest sequence,
    and the rows that it left out because another slot computes them.

    Attributes:
        refusal: why a layer did not write the step. It stays after the error has been raised.
        is_committed: other sequences may hold its pages by now, so no layer may write them.
        is_replaced: its batch is a StepBuffers', whose tensors now hold a later step than its plans.
        wants_every_call: a layer has had a cache that the pool did not know, and so may the next.
    """

    def __init__(
        self, step: StepStates, pool: PagePool | None, tokens: int, longest: int, skipped: int = 0
    ) -> None:
        self.step = step
        self._pool, self._tokens, self._longest, self._skipped = pool, tokens, longest, skipped
        self.refusal: str | None = None
        self.is_committed = self.is_replaced = self.wants_every_call = False

    @contextlib.contextmanager
    def noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.refusal = self.refusal or str(error)
            raise

    def check_cache(self, call: str, name: str, cache: Tensor) -> None:
        """A cache with larger pages than the pool's would pass every later check, and mix up sequences."""
        frameworks.check_tensor(cache)
        pool, shape = self._pool, list(cache.shape)
        if pool is None:
            return
        # With three axes it is a latent cache [pages, page_size, width], or scales [pages, heads, page_size].
        page_axes = shape[1:] if len(shape) == 3 else shape[-2:-1]
        fits = pool.page_size in page_axes or tokens_per_entry(shape, pool.page_size)
        if len(shape) < 3 or shape[0] < pool.num_pages or not fits:
            raise ValueError(
                f"{call}: {name} has shape {shape}, but the pool needs "
                f"[{pool.num_pages} or more, kv_heads, {pool.page_size}, head_dim]"
            )

    def check_entries(self, call: str, cache: Tensor, ratio: int) -> None:
        """For compressed entries in the pool's pages. A plan knows only the cache of the window's keys."""
        with self.noting_refusal():
            if self._pool and self._pool.window:
                raise ValueError(
                    f"{call}: the pool keeps a window of {self._pool.window}, but compressed entries are "
                    "seen from any distance; give them a pool without a window, in a fda.PoolGroup"
                )
            self._check_pages(call, "the cache of entries", cache.shape[0], cache.shape[1] * ratio)

    def check_states(self, call: str, states: Mapping[str, Tensor], slots: Tensor, has_journal: bool) -> None:
        with self.noting_refusal():
            self.step.check(call, states, slots, has_journal)

    def check_field(self, call: str, name: str, value: Any) -> None:
        """For a field of a ForwardMeta. The backend checks all that does not depend on the lengths."""
        shape = list(getattr(value, "shape", ()))
        if name == "caches":
            if not isinstance(value, list | tuple) or all(cache is None for cache in value):
                raise TypeError(f"{call}: caches must be a list of each layer's key cache and value cache")
            for index, cache in enumerate(value):
                if cache is not None:
                    self.check_cache(call, f"caches[{index}]", cache)
        elif name == "rotary_embs" and len(shape) >= 5:
            _check_count(call, name, shape[-3], "positions", self._longest)
        elif name == "attn_mask_offsets" and shape:
            _check_count(call, name, math.prod(shape), "entries", 2 * self._tokens)

    @contextlib.contextmanager
    def planning(self, call: str, layout: Layout, cache: Tensor, writes: bool) -> Iterator[None]:
        """Checks a layer before the block makes its plan, and notes what either refuses."""
        if self.is_replaced:
            raise ValueError(
                f"{call}: the batch is of an earlier step; call StepBuffers.batch() after each load"
            )
        if self.is_committed and writes:
            raise ValueError(
                f"{call}: the step is committed, so no layer may write it; ask for the next one's batch"
            )
        with self.noting_refusal():
            self._check_layout(call, layout)
            yield
        if self._pool and not layout.is_recurrent and cache.data_ptr() not in self._pool._ledger.served:
            self._pool._ledger.served[cache.data_ptr()] = describe(call, cache=cache)["cache"]
            self.wants_every_call = True

    def _check_pages(self, call: str, name: str, num_pages: int, page_size: int) -> None:
        if (pool := self._pool) and (num_pages < pool.num_pages or page_size != pool.page_size):
            raise ValueError(
                f"{call}: {name} has {num_pages} pages of {page_size} tokens, but the step's pool has "
                f"{pool.num_pages} of {pool.page_size}"
            )

    def _check_layout(self, call: str, layout: Layout) -> None:
        pool = self._pool
        if layout.is_recurrent:
            if pool and pool.prefix_reuse and not pool._states:
                raise ValueError(
                    f"{call}: the step's pool reuses prefixes, but a reused page brings no state with it; "
                    "make the pool with states=..., or with prefix_reuse=False"
                )
        else:
            self._check_pages(call, "the cache", layout.num_pages, layout.page_size)
        if pool and pool.window and layout.attends and not _stays_within(layout.mask, pool.window):
            raise ValueError(
                f"{call}: the pool keeps a window of {pool.window}, but this layer sees further back, or has "
                "sink tokens or offsets; give it a pool without a window, in a fda.PoolGroup"
            )
        if self._skipped and (layout.tokens == self._tokens + self._skipped or not layout.mask.causal):
            raise ValueError(
                f"{call}: the step's prompts share {self._skipped} tokens, so the layer must be causal, with "
                f"a row for each of the {self._tokens} in step.token_ids; or pass Step(share_prefixes=False)"
            )
        _check_count(call, "the input", layout.tokens, "rows", self._tokens)
        _check_count(
            call, "the RoPE table or max_model_len", layout.max_positions, "positions", self._longest
        )
        if pool and not layout.mask.causal:
            pool._sees_ahead = True


def _stays_within(mask: MaskRule, window: int) -> bool:
    return (0 < mask.window <= window or 0 < mask.chunk <= window) and not (
        mask.sink_keys or mask.follows_ranges
    )


def _check_count(call: str, name: str, count: int, unit: str, needed: int) -> None:
    if count < needed:
        raise ValueError(f"{call}: {name} has {count} {unit}, but the step needs {needed}")
