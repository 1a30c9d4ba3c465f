"""Guesses of the tokens that follow a sequence, which a Step verifies."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fd_attention.core.checks import whole_number

MAX_TREE_ROWS = 256  # of a slot, since a step's mask has their square for every slot


class DraftTree:
    """Draft tokens that branch. A plain list of tokens stands for one that does not.

    Args:
        token_ids: the nodes, each after its parent.
        parents: each node's parent as an index, or -1 for the sequence's last token. By default a chain.
    """

    def __init__(self, token_ids: Iterable[int], parents: Iterable[int] | None = None) -> None:
        call = "DraftTree"
        self._tokens = [
            whole_number(call, "a token id", token, 0) for token in listed(call, "token_ids", token_ids)
        ]
        chain = list(range(-1, len(self._tokens) - 1))
        given = chain if parents is None else listed(call, "parents", parents)
        if len(given) != len(chain):
            raise ValueError(f"{call}: there are {len(chain)} token_ids, but {len(given)} parents")
        self._parents = chain
        if parents is not None:
            self._parents = [whole_number(call, f"parents[{i}]", x, -1, i - 1) for i, x in enumerate(given)]
        self._branches = self._parents != chain
        if self._branches:
            self._sees = np.eye(len(chain), dtype=bool)
            for node, parent in enumerate(self._parents):
                if parent >= 0:
                    self._sees[node] |= self._sees[parent]

    def __len__(self) -> int:
        return len(self._tokens)

    def _match(self, tokens: Sequence[int]) -> tuple[list[int], int]:
        """`tokens` follow the root and each node. Returns the longest path that fits, and its next."""
        paths: dict[int, list[int]] = {-1: []}
        for node, (token, parent) in enumerate(zip(self._tokens, self._parents, strict=True)):
            if parent in paths and token == tokens[parent + 1]:
                paths[node] = [*paths[parent], node]
        last = max(paths, key=lambda node: len(paths[node]))
        return paths[last], tokens[last + 1]

    def _check_path(self, call: str, name: str, path: Any) -> list[int]:
        nodes = [
            whole_number(call, f"a node of {name}", x, 0, len(self) - 1) for x in listed(call, name, path)
        ]
        if [self._parents[node] for node in nodes] != [-1, *nodes][:-1]:
            raise ValueError(f"{call}: {name} is {nodes}, which is no path from the root of its drafts")
        return nodes


def listed(call: str, name: str, values: Any) -> list[Any]:
    if not isinstance(values, Iterable) or isinstance(values, str):
        raise TypeError(f"{call}: {name} must be a list, not {type(values).__name__}")
    return list(values)
