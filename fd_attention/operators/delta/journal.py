"""What lets a recurrent state take back its latest tokens."""

from typing import Any

from fd_attention.core.checks import describe, whole_number
from fd_attention.operators.delta.signature import MAX_DEPTH, check_states, entry_width
from fd_attention.runtime import frameworks
from fd_attention.runtime.frameworks import Tensor

NAMES = {"journal_entries": "journal.entries", "journal_lengths": "journal.lengths", "state_slots": "slots"}


class DeltaJournal:
    """Keeps each slot's latest `depth` tokens out of one layer's states, so that they can be rolled back.

    A rollback is a shorter length in the next Batch: at most `depth` below the longest that the sequence has
    had. The states lag behind their sequences, so every call on them needs this journal.

    Attributes:
        entries: float32 [slots, heads, depth, 2 * key_dim + value_dim].
        lengths: int32 [slots, 2]: the tokens in a slot's state, and those in its state and entries together.
    """

    def __init__(self, states: Tensor, depth: int) -> None:
        slots, heads, key_dim, value_dim = check_states(describe("DeltaJournal", states=states)).shape
        self.depth = whole_number("DeltaJournal", "depth", depth, 1, MAX_DEPTH)
        shape = (slots, heads, self.depth, entry_width(key_dim, value_dim))
        self.entries: Tensor = frameworks.zeros(states, shape, "float32")
        self.lengths: Tensor = frameworks.zeros(states, (slots, 2), "int32")


def journal_operands(call: str, journal: Any) -> dict[str, Tensor]:
    if journal is None:
        return {}
    if not isinstance(journal, DeltaJournal):
        raise TypeError(f"{call}: journal must be a fd_attention.DeltaJournal, not {type(journal).__name__}")
    return {"journal_entries": journal.entries, "journal_lengths": journal.lengths}
