"""A step's sequences, as the delta-rule fields of a ForwardMeta give them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fd_attention.core.checks import describe
from fd_attention.integrations.fastdeploy.host_tensors import Integers, count_entries
from fd_attention.runtime.frameworks import Tensor

CALL = "GDNAttentionBackend"


class Sequences(NamedTuple):
    """All but `rows` have an entry for each sequence."""

    slots: Integers  # of the pools
    counts: Integers  # of tokens, and 0 for padding
    has_state: NDArray[np.bool_]
    rows: Integers  # of the step's tensors, without the padding

    @property
    def is_live(self) -> NDArray[np.bool_]:
        return self.counts > 0

    def windows(self, kept: int) -> Integers:
        """[rows, kept + 1]: each row's inputs to the convolution, the oldest first.

        They index a row of zeros, then the `kept` earlier inputs of each live sequence, and then the step's.
        """
        counts = self.counts[self.is_live]
        owners = np.repeat(np.arange(len(counts)), counts)[:, None]
        back = np.arange(-kept, 1)
        places = np.arange(len(self.rows))[:, None] - (np.cumsum(counts) - counts)[owners] + back
        earlier = (1 + (owners + 1) * kept + places) * self.has_state[self.is_live][owners]
        return np.where(places < 0, earlier, 1 + len(counts) * kept + self.rows[:, None] + back)


def field(owner: Any, owner_name: str, name: str) -> Any:
    if (value := getattr(owner, name, None)) is None:
        raise ValueError(f"{CALL}: {owner_name}.{name} is missing")
    return value


def read_sequences(forward_meta: Any, states: Tensor, tokens: int, pool_slots: int) -> Sequences:
    def read(name: str, least: int = 0, dtype: str = "int32") -> NDArray[Any]:
        tensor = field(forward_meta, "forward_meta", name)
        count_entries(describe(CALL, ssm_pool=states, **{name: tensor}), name, least, dtype)
        return np.array(tensor.tolist(), dtype if dtype == "bool" else np.int64).ravel()

    ids, mode = read("gdn_slot_ids"), getattr(forward_meta, "forward_mode", None)
    if mode is not None and mode.is_decode():
        if len(ids) != tokens:
            raise ValueError(f"{CALL}: a decode has {tokens} tokens, but gdn_slot_ids has {len(ids)} entries")
        starts, has_state = np.arange(tokens + 1), np.ones(tokens, bool)
    else:
        starts = read("cu_seqlens_q", len(ids) + 1)[: len(ids) + 1]
        has_state = read("gdn_has_initial_state", len(ids), "bool")[: len(ids)]
    counts = np.diff(starts)
    if starts[0] or (counts < 0).any() or starts[-1] > tokens:
        raise ValueError(f"{CALL}: cu_seqlens_q must start at 0, never fall, and end within {tokens} tokens")
    if (bad := np.flatnonzero((counts > 0) & ((ids < -1) | (ids > pool_slots - 2)))).size:
        raise ValueError(
            f"{CALL}: gdn_slot_ids[{bad[0]}] is {ids[bad[0]]}, but must be from 0 to {pool_slots - 2}, or -1 "
            "for padding"
        )
    return Sequences(ids + 1, counts * (ids >= 0), has_state, np.flatnonzero(np.repeat(ids >= 0, counts)))
