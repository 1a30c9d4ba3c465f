"""Block tables for a workload's lengths and shared prefixes."""

import numpy as np
import torch
from torch import Tensor

from benchmarks.workloads import Workload


def shuffled_pages(workload: Workload) -> tuple[list[Tensor], int]:
    """Each sequence's page ids, and the number of distinct ones. They count from 0, in a random order."""
    size, lengths = workload.page_size, workload.lengths
    ends = np.cumsum([-(-total // size) for _, total in lengths])
    ids = np.arange(ends[-1]) if workload.page_ids is None else np.array(workload.page_ids)
    rows = np.split(ids, ends[:-1])  # views
    for families, keys in workload.prefixes:
        members = [row for row, (new, total) in zip(rows, lengths, strict=True) if total - new >= keys]
        for i, row in enumerate(members):
            row[: keys // size] = members[i % families][: keys // size]
    distinct, dense = np.unique(ids, return_inverse=True)
    order = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(0)).int()
    return list(order[torch.from_numpy(dense)].split([len(row) for row in rows])), len(distinct)


def padded(rows: list[Tensor], device: str) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)
