"""One step of a serving loop, as the metadata that the backend and the core take."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from fd_attention.core.batch import Batch
from fd_attention.core.checks import whole_number
from fd_attention.core.plan import Lengths, LengthsForm, Metadata
from fd_attention.runtime import frameworks
from fd_attention.runtime.faults import raise_pending
from fd_attention.runtime.frameworks import Tensor
from fd_attention.serving.bounds import Bounds
from fd_attention.serving.pages import PagedSequence, PagePool, pool_lock
from fd_attention.serving.trees import read_trees

_Sequence = TypeVar("_Sequence", bound=PagedSequence)  # a script may subclass it to hold a request


@dataclass
class ForwardMeta:
    """The fields of FastDeploy's ForwardMeta that describe a step, under the same names.

    Set `attn_mask` to verify draft trees. Its Step then follows: see Step.forward_meta().
    """

    ids_remove_padding: Tensor
    seq_lens_encoder: Tensor
    seq_lens_decoder: Tensor
    seq_lens_this_time: Tensor
    cu_seqlens_q: Tensor
    batch_id_per_token: Tensor
    block_tables: Tensor
    caches: Sequence[Tensor]
    rotary_embs: Tensor | None
    forward_mode: int = 3  # MIXED

    def __setattr__(self, name: str, value: Any) -> None:
        step: Step[Any] | None = vars(self).get("_step")
        if step is not None and name == "attn_mask":
            prompt = step._take_trees(value)
            self.seq_lens_encoder = frameworks.from_numpy(self.block_tables, prompt)
            if isinstance(value, np.ndarray):
                value = frameworks.from_numpy(self.block_tables, value)
        elif step is not None:
            step._bounds.check_field("ForwardMeta", name, value)
        super().__setattr__(name, value)

    def _describe(self) -> tuple[Lengths, Metadata]:
        """For a layer that takes this in place of a Batch."""
        offsets, tree = (getattr(self, name, None) for name in ("attn_mask_offsets", "attn_mask"))
        lengths = Lengths(LengthsForm.SLOTS, self.seq_lens_this_time, self.seq_lens_decoder)
        return lengths, Metadata(self.block_tables, offsets, tree, self.seq_lens_encoder)


class _Entry(NamedTuple):
    """A slot that has tokens in the step."""

    slot: int
    sequence: PagedSequence
    num_tokens: int
    pool: PagePool
    version: int


class Step(Generic[_Sequence]):
    """The tokens that the model computes next. Run the model on them, then call commit().

    Args:
        sequences: one for each batch slot, with pages from PagePool.reserve(). None leaves a slot empty.
        counts: how many pending tokens each slot computes; by default all. Fewer make a prefill chunk.

    Attributes:
        token_ids, positions: NumPy int64 [tokens], slot after slot. A tree's node stands at its depth.
        ready: the sequences whose last token is in this step, so that they can sample the next.
        last_rows: NumPy int64 [len(ready)], the row of each one's last token.
    """

    def __init__(self, sequences: Iterable[_Sequence | None], counts: Iterable[int] | None = None) -> None:
        slots = _listed("sequences", sequences)
        self._entries = _entries(slots, None if counts is None else _listed("counts", counts))
        self._new, self._cached, self._prompt = np.zeros((3, len(slots)), np.int32)
        width = max((len(entry.sequence._pages) for entry in self._entries), default=1)
        self._tables = np.full((len(slots), width), -1, np.int32)
        self.ready: list[_Sequence] = []
        token_ids: list[int] = []
        positions: list[int] = []
        last_rows = []
        for slot, sequence, count, _, _ in self._entries:
            start = sequence.num_cached
            self._new[slot], self._cached[slot] = count, start
            self._prompt[slot] = count if start < sequence._prefill_end else 0
            self._tables[slot, : len(sequence._pages)] = sequence._pages
            token_ids += sequence._tokens[start : start + count]
            positions += range(start, start + count)
            if count == sequence.num_pending:
                self.ready.append(slots[slot])
                last_rows.append(len(token_ids) - 1)
        self._offsets = np.cumsum([0, *self._new], dtype=np.int32)
        self.token_ids: NDArray[np.int64] = np.array(token_ids, np.int64)
        self.positions: NDArray[np.int64] = np.array(positions, np.int64)
        self.last_rows: NDArray[np.int64] = np.array(last_rows, np.int64)
        pool = self._entries[0].pool if self._entries else None
        self._bounds = Bounds(pool, len(token_ids), int((self._cached + self._new).max(initial=0)))
        self._batches: list[Batch] = []
        self._linear = self._new  # the tokens that commit() records

    def forward_meta(self, caches: Sequence[Tensor], rotary_embs: Tensor | None = None) -> ForwardMeta:
        """The step for FlashAttentionBackend or a layer, in the framework and on the device of the caches.

        To verify draft trees, set the result's `attn_mask` to a bool array or tensor [slots, drafts, drafts],
        true where a slot's new token is hidden from another. It applies to prompt tokens too.

        Args:
            caches: layer i's key cache at 2i, and its value cache at 2i + 1. With block_wise_fp8 they are
                at 4i and 4i + 1, and their scales follow.
            rotary_embs: the RoPE table; None if the model turns q and k itself, or not at all.
        """
        call = "Step.forward_meta"
        self._check_current(call)
        self._bounds.check_field(call, "caches", caches)
        self._bounds.check_field(call, "rotary_embs", rotary_embs)
        owners = np.repeat(np.arange(len(self._new), dtype=np.int32), self._new)
        arrays: dict[str, NDArray[Any]] = {
            "ids_remove_padding": self.token_ids,
            "seq_lens_encoder": self._prompt,
            "seq_lens_decoder": self._cached,
            "seq_lens_this_time": self._new,
            "cu_seqlens_q": self._offsets,
            "batch_id_per_token": owners,
            "block_tables": self._tables,
        }
        tensors = {name: frameworks.from_numpy(caches[0], array) for name, array in arrays.items()}
        meta = ForwardMeta(**tensors, caches=caches, rotary_embs=rotary_embs)
        vars(meta).update(_step=self, fd_attention_guard=self._bounds)
        return meta

    def batch(self, cache: Tensor) -> Batch:
        """The step for the functions or a layer, in the framework and on the device of a cache."""
        self._check_current("Step.batch")
        self._bounds.check_cache("Step.batch", "the cache", cache)
        arrays = (self._offsets, self._cached + self._new, self._tables)
        offsets, lengths, tables = (frameworks.from_numpy(cache, array) for array in arrays)
        self._batches.append(Batch.fixed(offsets, lengths, tables, self._bounds))
        return self._batches[-1]

    def commit(self) -> None:
        """Records that every layer has written these tokens. Only now can other sequences reuse their pages.

        A tree's tokens stay pending from its first branch on. A step that fails before this has changed no
        sequence, and can be built and run again. Raises ValueError, having changed nothing, if a layer has
        refused the step. It does not wait for the GPU.
        """
        with contextlib.suppress(ValueError), self._bounds.noting_refusal():
            for batch in self._batches:
                batch.check()
            raise_pending("Step.commit")
        if self._bounds.refusal:
            raise ValueError(
                f"Step.commit: a layer refused this step, so make a new one. {self._bounds.refusal}"
            )
        with pool_lock:
            self._check_current("Step.commit")
            for entry in self._entries:
                entry.pool._advance(entry.sequence, int(self._linear[entry.slot]))

    def _take_trees(self, mask: Any) -> NDArray[np.int32]:
        """Returns seq_lens_encoder."""
        prompt, self._linear, depths = read_trees("ForwardMeta", mask, self._new, self._prompt)
        self.positions[:] = np.repeat(self._cached, self._new) + depths
        return prompt

    def _check_current(self, call: str) -> None:
        for entry in self._entries:
            if entry.sequence._version != entry.version:
                raise ValueError(
                    f"{call}: the sequence in slot {entry.slot} was committed or released after this step "
                    "was made; make a new Step"
                )


def _listed(name: str, values: Any) -> list[Any]:
    if not isinstance(values, Iterable):
        raise TypeError(
            f"Step: {name} must be a list with an item for each slot, not {type(values).__name__}"
        )
    return list(values)


def _entries(slots: list[Any], counts: list[Any] | None) -> list[_Entry]:
    if counts is not None and len(counts) != len(slots):
        raise ValueError(f"Step: there are {len(slots)} sequences, but {len(counts)} counts")
    entries: dict[int, _Entry] = {}  # by identity, since a subclass may define equality
    for slot, sequence in enumerate(slots):
        if not isinstance(sequence, PagedSequence | None):
            raise TypeError(
                f"Step: sequences[{slot}] must be a PagedSequence or None, not {type(sequence).__name__}"
            )
        if sequence is not None:
            sequence._check_original(f"Step: sequences[{slot}]")
        count = pending = 0 if sequence is None else sequence.num_pending
        if counts is not None:
            count = whole_number("Step", f"counts[{slot}]", counts[slot], 0, pending, ", its pending tokens")
        if sequence is None or not count:
            continue
        pool = sequence._pool
        if pool is None or sequence.num_cached + count > len(sequence._pages) * pool.page_size:
            raise ValueError(f"Step: sequences[{slot}] lacks pages for its tokens; call PagePool.reserve()")
        if id(sequence) in entries:
            raise ValueError(f"Step: slots {entries[id(sequence)].slot} and {slot} hold the same sequence")
        first = next(iter(entries.values()), None)
        if first and first.pool is not pool:
            raise ValueError(f"Step: slots {first.slot} and {slot} hold pages of different pools")
        entries[id(sequence)] = _Entry(slot, sequence, count, pool, sequence._version)
    return list(entries.values())
