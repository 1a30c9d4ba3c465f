"""A pool's slots for the states of delta-rule layers: one for each sequence, and the rest for prefixes."""

from typing import Any

from fd_attention.core.checks import describe
from fd_attention.operators.copy import Caches, Move, flatten
from fd_attention.operators.delta.journal import DeltaJournal
from fd_attention.operators.delta.signature import check_states
from fd_attention.operators.delta.slots import check_slots, tensors_of
from fd_attention.runtime.frameworks import Tensor
from fd_attention.serving.sequences import HeldState

_CALL = "PagePool"


class StateSlots:
    """The slots that the first axis of every layer's states has.

    Attributes:
        depth: the tokens that every layer can roll back.
        snapshots: copies from the end of a page, by that page's digest, the longest unused first.
    """

    def __init__(self, states: Any) -> None:
        if not isinstance(states, list | tuple):
            raise TypeError(f"{_CALL}: states must be a list of every layer's, not {type(states).__name__}")
        given = dict(flatten("states", states))
        named = {own: x for name, item in given.items() for own, x in tensors_of(_CALL, name, item).items()}
        journals = [x for x in given.values() if isinstance(x, DeltaJournal)]
        layers = [name for name, x in given.items() if not isinstance(x, DeltaJournal) and x.ndim == 4]
        if not layers:
            raise ValueError(f"{_CALL}: states has no tensor of [slots, heads, key_dim, value_dim]")
        self.like: Tensor = named[layers[0]]
        self.num_slots = check_states(describe(_CALL, states=self.like)).shape[0]
        check_slots(_CALL, named, self.num_slots)
        self._tensors, self._free = list(named.values()), list(reversed(range(self.num_slots)))
        self.depth = min(x.depth for x in journals) if len(journals) == len(layers) else 0
        self.snapshots: dict[bytes, HeldState] = {}

    @property
    def num_free(self) -> int:
        return len(self._free) + len(self.snapshots)

    def start(self) -> HeldState:
        """For a sequence with no cached token. It may cost the oldest snapshot."""
        return HeldState(
            self._free.pop() if self._free else self.snapshots.pop(next(iter(self.snapshots))).slot
        )

    def release(self, state: HeldState) -> None:
        self._free.append(state.slot)

    def copy(self, source: HeldState, target: HeldState | None = None) -> HeldState:
        """By default into a new slot. That is a snapshot's own, if it is the last to be had."""
        slot = (target or self.start()).slot
        if slot != source.slot:
            self._as_pages().move([Move(source.slot, 0, slot, 0, 1)])
        return source._replace(slot=slot)

    def offer(self, digest: bytes, state: HeldState) -> None:
        if digest not in self.snapshots and self.num_free:
            self.snapshots[digest] = self.copy(state)

    def resume(self, digest: bytes, target: HeldState | None) -> HeldState:
        snapshot = self.snapshots[digest] = self.snapshots.pop(digest)
        return self.copy(snapshot, target)

    def save(self, state: HeldState) -> tuple[HeldState, Tensor]:
        return state, self._as_pages().save([state.slot])[0]

    def load(self, state: HeldState, host: Tensor) -> HeldState:
        slot = self.start().slot
        self._as_pages().load([slot], host, 0)
        return state._replace(slot=slot)

    def advanced(self, subject: str, state: HeldState, cached: int, length: int, drafts: int) -> HeldState:
        """What a step from `cached` tokens to `length` will leave. Raises if it cannot be taken."""
        if drafts > self.depth:
            raise ValueError(
                f"{subject} has {drafts} drafts, but the pool's states can roll back {self.depth} tokens; "
                "give every layer a deeper journal"
            )
        if 0 < cached < state.shortest:
            raise ValueError(
                f"{subject} was in a step that was not committed, and its states cannot go back to {cached} "
                "tokens; release it, and compute it again"
            )
        return state._replace(shortest=max(state.shortest if cached else 0, length - self.depth))

    def _as_pages(self) -> Caches:
        """Each slot is a page of one token. The CPU's copies are done when they return."""
        return Caches(
            _CALL, [x.reshape([self.num_slots, 1, 1, -1]) for x in self._tensors], self.num_slots, 1
        )
