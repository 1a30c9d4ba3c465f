"""What a model on paged attention has as its `past_key_values`."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fd_attention.core.batch import Batch
from fd_attention.integrations.paddleformers.pages import PAGE_SIZE, Extension, extend
from fd_attention.operators.attention.calls import paged_attention, write_cache
from fd_attention.runtime import frameworks
from fd_attention.runtime.frameworks import Tensor

Window = int | None


class _Step(NamedTuple):
    """Layers with the same window share a table."""

    extensions: dict[Window, Extension]
    batches: dict[Window, Batch]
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
        self._tables = {window: np.zeros((rows, 0), np.int32) for window in windows}
        self._pages: dict[int, list[Tensor]] = {}
        self._step: _Step | None = None

    def __copy__(self) -> "PagedCache":
        """Two caches on the same pages would overwrite each other's tokens."""
        return copy.deepcopy(self)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The columns so far, padding included."""
        return int(self.mask.shape[1])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Row i continues from what row beam_idx[i] was. No key or value moves."""
        rows = beam_idx.numpy()
        self.mask = self.mask[rows]
        self._tables = {window: table[rows] for window, table in self._tables.items()}

    @contextlib.contextmanager
    def step(self, mask: NDArray[np.bool_], like: Tensor) -> Iterator[None]:
        """One run of the layers, on the columns that `mask` adds. If it raises, the cache is as it was."""
        added = mask[:, self.get_seq_length() :]
        cached, new = self.mask.sum(1, np.int32), added.sum(1, np.int32)
        extensions = {window: extend(table, cached, new, window) for window, table in self._tables.items()}
        lengths = [
            frameworks.from_numpy(like, a) for a in (np.cumsum([0, *new], dtype=np.int32), cached + new)
        ]
        batches: dict[Window, Batch] = {
            window: Batch.fixed(lengths[0], lengths[1], frameworks.from_numpy(like, extension.table))
            for window, extension in extensions.items()
        }
        tokens = None if added.all() else frameworks.from_numpy(like, np.flatnonzero(added))
        self._step = _Step(extensions, batches, tokens)
        try:
            yield
        finally:
            self._step = None
        for batch in batches.values():
            batch.check()
        self.mask, self._tables = mask, {window: extension.table for window, extension in extensions.items()}

    def update(self, keys: Tensor, values: Tensor, layer_idx: int) -> tuple[StoredLayer, None]:
        """Stores [rows, kv_heads, columns, dim]. The model hands the result to its attention function."""
        step, window = self._step, self.windows[layer_idx]
        if step is None:
            raise ValueError(
                "a paged cache works only in a call of a model that has had use_paged_attention()"
            )
        table, sources, targets = step.extensions[window]
        old = self._pages.get(layer_idx, [None, None])
        key_cache, value_cache = self._pages[layer_idx] = [
            _with_room(pages, int(table.max()) + 1, like)
            for pages, like in zip(old, (keys, values), strict=True)
        ]
        if len(sources):
            source_ids, target_ids = (frameworks.from_numpy(keys, ids) for ids in (sources, targets))
            for pages in (key_cache, value_cache):
                pages.scatter_(target_ids, pages.index_select(source_ids))
        write_cache(step.packed(keys), step.packed(values), key_cache, value_cache, step.batches[window])
        return StoredLayer(key_cache, value_cache, window, step), None


def _with_room(pages: Tensor | None, count: int, like: Tensor) -> Tensor:
    """At least `count` pages. A quarter more are taken, so that a long answer moves the cache few times."""
    if pages is not None and pages.shape[0] >= count:
        return pages
    _, kv_heads, _, dim = like.shape
    grown = frameworks.empty(
        like, (count + count // 4 + 1, kv_heads, PAGE_SIZE, dim), frameworks.dtype_name(like)
    )
    if pages is not None:
        grown[: pages.shape[0]] = pages
    return grown
