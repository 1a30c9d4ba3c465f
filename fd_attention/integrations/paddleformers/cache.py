"""What a model on paged attention has as its `past_key_values`."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from fd_attention.core.batch import Batch
from fd_attention.core.checks import INT32_MAX, whole_number
from fd_attention.operators.attention.calls import paged_attention, write_cache
from fd_attention.runtime import frameworks
from fd_attention.runtime.frameworks import Tensor
from fd_attention.serving.pools import OutOfPagesError, PagePool, PoolGroup
from fd_attention.serving.sequences import PagedSequence
from fd_attention.serving.step import Step

PAGE_SIZE = 64
Window = int | None
_Result = TypeVar("_Result")


class _Row(PagedSequence):
    """Its tokens are all 0, since the model may be given embeddings. They only count."""

    def __getstate__(self) -> dict[str, Any]:
        """It is copied only together with its pools."""
        return vars(self)


class _Step(NamedTuple):
    step: Step[_Row]
    batches: dict[Window, Batch]  # layers with the same window share a pool
    tokens: Tensor | None  # where the tokens are in [rows * columns], if some of that is padding

    def packed(self, states: Tensor) -> Tensor:
        """[rows, heads, columns, dim] as [tokens, heads, dim]."""
        flat = states.transpose([0, 2, 1, 3]).flatten(0, 1)
        return flat if self.tokens is None else flat.index_select(self.tokens)


class StoredLayer(NamedTuple):
    """A layer's pages, with this step's tokens in them."""

    key_cache: Tensor
    value_cache: Tensor
    window: Window
    step: _Step

    def attend(self, query: Tensor, scale: float | None, sinks: Tensor | None) -> Tensor:
        """From [rows, heads, columns, dim] to [rows, columns, heads * dim], with 0 for padding."""
        key_cache, value_cache, window, step = self
        rows, heads, columns, dim = query.shape
        out: Tensor = paged_attention(
            step.packed(query), key_cache, value_cache, step.batches[window],
            scale=scale, window=window, sinks=sinks,
        )  # fmt: skip
        if step.tokens is not None:
            padded = frameworks.zeros(out, (rows * columns, heads, dim), frameworks.dtype_name(out))
            out = padded.scatter_(step.tokens, out)
        return out.reshape([rows, columns, heads * dim])


class PagedCache:
    """The keys and values of one batch, without its padding. It grows as needed.

    It has the methods of paddleformers' Cache that the models and generate() call. It is no subclass, since
    the inherited ones would do nothing and say nothing.
    """

    def __init__(self, windows: Sequence[Window], rows: int) -> None:
        self.windows = windows  # of each layer
        self.mask: NDArray[np.bool_] = np.zeros((rows, 0), bool)  # of the columns so far; False for padding
        self._pools = {
            window: PagePool(1, PAGE_SIZE, prefix_reuse=False, window=window) for window in windows
        }
        self._group, self._rows = PoolGroup(*self._pools.values()), [_Row([0]) for _ in range(rows)]
        self._pages: dict[int, list[Tensor]] = {}
        self._step: _Step | None = None

    def __copy__(self) -> "PagedCache":
        """Two caches on the same pages would overwrite each other's tokens."""
        return copy.deepcopy(self)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The columns so far, padding included."""
        return int(self.mask.shape[1])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Row i continues from what row beam_idx[i] was. Rows of one origin share its full pages."""
        last = len(self._rows) - 1
        origins = [whole_number("reorder_cache", "a row", row, 0, last) for row in beam_idx.tolist()]
        rows: list[_Row] = []
        for index, origin in enumerate(origins):
            row = self._rows[origin]
            if origin in origins[:index]:
                row = self._with_room(self._group.fork, row) if row.num_cached else _Row([0])
            rows.append(row)
        for dropped in set(self._rows) - set(rows):
            self._group.release(dropped)
        self.mask, self._rows = self.mask[origins], rows

    def crop(self, max_length: int) -> None:
        """Keeps so many columns, or if it is negative drops so many. A window can undo the latest call."""
        columns = whole_number("crop", "max_length", max_length, -INT32_MAX)
        mask = self.mask[:, :columns]
        lengths = dict(zip(self._rows, mask.sum(1).tolist(), strict=True))
        for row, length in lengths.items():
            if length:
                self._group._check_rollback("crop", row, length)
        for row, length in lengths.items():
            if length:
                self._with_room(self._group.truncate, row, length)
            else:
                self._group.release(row)
        self.mask = mask

    @contextlib.contextmanager
    def step(self, mask: NDArray[np.bool_], like: Tensor) -> Iterator[None]:
        """One run of the layers, on the columns that `mask` adds. If it raises, the cache is as it was."""
        added = mask[:, self.get_seq_length() :]
        counts = added.sum(1).tolist()
        for row, count in zip(self._rows, counts, strict=True):
            for _ in range(count - row.num_pending):
                row.append(0)
            if count:
                self._growing(functools.partial(self._group.reserve, row, count))
        tokens = None if added.all() else frameworks.from_numpy(like, np.flatnonzero(added))
        self._step = _Step(step := Step(self._rows, counts), {}, tokens)
        try:
            yield
        finally:
            self._step = None
        step.commit()
        self.mask = mask

    def update(self, keys: Tensor, values: Tensor, layer_idx: int) -> tuple[StoredLayer, None]:
        """Stores [rows, kv_heads, columns, dim]. The model hands the result to its attention function."""
        step, window = self._step, self.windows[layer_idx]
        if step is None:
            raise ValueError(
                "a paged cache works only in a call of a model that has had use_paged_attention()"
            )
        if layer_idx not in self._pages:
            self._pages[layer_idx] = [_new_pages(like, 0) for like in (keys, values)]
        key_cache, value_cache = self._grown(layer_idx)
        if window not in step.batches:
            step.batches[window] = step.step.batch(key_cache, pool=self._pools[window])
        write_cache(step.packed(keys), step.packed(values), key_cache, value_cache, step.batches[window])
        return StoredLayer(key_cache, value_cache, window, step), None

    def _with_room(self, method: Callable[..., _Result], *args: Any) -> _Result:
        """Calls one that takes the caches last."""

        def call() -> _Result:
            layers = list(enumerate(self.windows))
            return method(
                *args, [[self._grown(i) for i, own in layers if own == window] for window in self._pools]
            )

        return self._growing(call)

    def _growing(self, call: Callable[[], _Result]) -> _Result:
        """A pool that is short grows by a quarter, so that a long answer moves the caches few times."""
        while True:
            try:
                return call()
            except OutOfPagesError as error:
                assert error.pool
                error.pool._ledger.grow(error.pool.num_pages // 4 + 1)

    def _grown(self, layer: int) -> list[Tensor]:
        """The layer's caches, with a page for each of its pool's."""
        count = self._pools[self.windows[layer]].num_pages
        for side, pages in enumerate(self._pages[layer]):
            if pages.shape[0] < count:
                grown = self._pages[layer][side] = _new_pages(pages, count)
                if pages.shape[0]:
                    grown[: pages.shape[0]] = pages
        return self._pages[layer]


def _new_pages(like: Tensor, count: int) -> Tensor:
    _, kv_heads, _, dim = like.shape
    return frameworks.empty(like, (count, kv_heads, PAGE_SIZE, dim), frameworks.dtype_name(like))
