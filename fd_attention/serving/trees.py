"""What a mask of draft trees means for a step's slots."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fd_attention.runtime import frameworks

Counts = NDArray[np.int32]


class Trees(NamedTuple):
    prompt: Counts  # seq_lens_encoder
    linear: Counts  # each slot's tokens before its first branch: they see all that precede them
    depths: NDArray[np.int64]  # of each token, from its slot's first


def ranges(starts: NDArray[Any] | int, counts: Counts) -> NDArray[np.int64]:
    """range(start, start + count) for each pair, joined."""
    firsts = np.cumsum(counts, dtype=np.int64) - counts
    return np.asarray(np.arange(counts.sum()) + np.repeat(starts - firsts, counts), np.int64)


def read_trees(call: str, mask: Any, new: Counts, prompt: Counts) -> Trees:
    """The backend applies no tree to a prompt, so a slot whose mask hides a token stops being one.

    Args:
        mask: None, or an array or tensor [slots, drafts, drafts], true where a new token is hidden.
        new, prompt: seq_lens_this_time, and seq_lens_encoder as it is without trees.
    """
    starts = np.cumsum(new) - new
    trees = Trees(prompt.copy(), new.copy(), ranges(0, new))
    if mask is None:
        return trees
    hidden = _on_host(call, mask, len(new))
    for slot in np.flatnonzero(new):
        count = new[slot]
        sees = np.tril(~hidden[slot])
        sees[:, 0] = True  # the root is never hidden
        # Where a prompt's slot starts depends on what was cached, so its tree may be meant for other rows.
        nodes = _count_nodes(sees) if prompt[slot] else min(count, len(sees))
        sees = sees[: max(count, nodes)]
        partial = np.flatnonzero(sees.sum(1) <= np.arange(len(sees)))
        if not len(partial):
            if count > len(sees):
                trees.prompt[slot] = count
            continue
        if nodes != count:
            raise ValueError(
                f"{call}: attn_mask[{slot}] hides tokens, but is no tree of just the slot's {count} new "
                "tokens. Compute those before the root in an earlier step, or make them the tree's trunk; "
                "and reserve before adding nodes, so that none is cached. A prompt's mask must be all False"
            )
        trees.prompt[slot], trees.linear[slot] = 0, partial[0]
        trees.depths[starts[slot] : starts[slot] + count] = np.tril(sees, -1).sum(1)
    return trees


def _on_host(call: str, mask: Any, slots: int) -> NDArray[np.bool_]:
    if not isinstance(mask, np.ndarray):
        frameworks.check_tensor(mask)
    shape, dtype = list(mask.shape), frameworks.dtype_name(mask)
    if dtype != "bool" or len(shape) != 3 or shape[0] < slots or not shape[1] == shape[2] > 0:
        raise ValueError(
            f"{call}: attn_mask is {dtype} {shape}, but must be bool [{slots} or more, drafts, drafts]"
        )
    return np.asarray(mask if isinstance(mask, np.ndarray) else mask.cpu().numpy())


def _count_nodes(sees: NDArray[np.bool_]) -> int:
    """The first rows that make a tree: each sees itself and what its parent, the last that it sees, does."""
    ancestors = np.tril(sees, -1)[1:]
    parents = len(sees) - 1 - ancestors[:, ::-1].argmax(1)
    is_node = sees.diagonal()[1:] & (ancestors == sees[parents]).all(1)
    return 1 + int(is_node.cumprod().sum())
