"""Finds the pages of prompts that an earlier slot of the same step computes.

Every layer writes all of a step's keys before it attends, so a later slot can read them at once.
"""

from array import array
from collections.abc import Iterable

from fd_attention.serving.sequences import Loan, PagedSequence


def find_loans(prompts: Iterable[tuple[int, PagedSequence, int]], span: int) -> dict[int, Loan]:
    """By slot, from each (slot, sequence, count). A sequence always computes its last token itself."""
    computed: dict[bytes, list[int]] = {}  # a page in each pool
    loans = {}
    for slot, sequence, count in prompts:
        start = own = sequence._num_cached // span
        end = min(sequence._num_cached + count, sequence._prefill_end)
        lent = []
        if start >= sequence._shown:
            while own < min(end, len(sequence) - 1) // span and sequence._digest(own, span) in computed:
                lent.append(computed[sequence._digest(own, span)])
                own += 1
        if lent:
            loans[slot] = Loan(start, [array("i", pages) for pages in zip(*lent, strict=True)])
        for page in range(own, end // span):
            computed.setdefault(sequence._digest(page, span), [row.pages[page] for row in sequence._rows])
    return loans
