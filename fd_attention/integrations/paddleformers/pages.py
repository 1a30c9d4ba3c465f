"""Which pages hold each row of a batch. It runs on the host, and no table is changed once it is made."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PAGE_SIZE = 64
Integers = NDArray[np.int32]


class Extension(NamedTuple):
    """A table with room for a step. Before the step writes, pages `sources` are copied to `targets`."""

    table: Integers
    sources: Integers
    targets: Integers


def extend(table: Integers, cached: Integers, new: Integers, window: int | None) -> Extension:
    """Gives rows of `cached` tokens the pages for `new` more. A page is free if no row has it.

    Beams share the pages of their common history, so a row gets its own copy of a shared page that it is
    about to write. Pages wholly behind the window are dropped, and used again.
    """
    width = max(-(-int((cached + new).max()) // PAGE_SIZE), table.shape[1], 1)
    table = np.pad(table, [(0, 0), (0, width - table.shape[1])], constant_values=-1)
    starts = np.arange(width) * PAGE_SIZE
    if window:
        table[starts + PAGE_SIZE <= cached[:, None] + 1 - window] = -1

    written = (starts + PAGE_SIZE > cached[:, None]) & (starts < (cached + new)[:, None]) & (new > 0)[:, None]
    holders = np.bincount(table[table >= 0], minlength=table.size)
    shared = written & (table >= 0) & (holders[table] > 1)
    needy = shared | (written & (table < 0))
    sources = table[shared]
    free = np.flatnonzero(np.pad(holders, (0, int(needy.sum()))) == 0)
    table[needy] = free[: needy.sum()]
    return Extension(table, sources, table[shared])
