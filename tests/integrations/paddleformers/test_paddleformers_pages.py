"""The page tables behind use_paged_attention(). They need no paddleformers."""

import numpy as np
import pytest

from fd_attention.integrations.paddleformers.pages import PAGE_SIZE, extend


@pytest.mark.parametrize("window", [None, 1, 64, 65, 100])
def test_rows_that_fork_and_grow_read_back_their_own_tokens_from_few_pages(window):
    rng, rows = np.random.default_rng(0), 4
    table, texts = np.zeros((rows, 0), np.int32), [[] for _ in range(rows)]
    memory = np.zeros((1000, PAGE_SIZE), np.int64)
    for _ in range(200):
        parents = rng.integers(0, rows, rows) if rng.random() < 0.3 else np.arange(rows)
        table, texts = table[parents], [texts[parent] for parent in parents]
        cached, new = np.array(list(map(len, texts))), rng.choice([0, 1, 1, 7, 64], rows)
        table, sources, targets = extend(table, cached, new, window)
        memory[targets] = memory[sources]

        texts = [
            text + rng.integers(1, 2**62, count).tolist() for text, count in zip(texts, new, strict=True)
        ]
        for pages, text, start in zip(table, texts, cached, strict=True):
            places = np.arange(start, len(text))
            memory[pages[places // PAGE_SIZE], places % PAGE_SIZE] = text[start:]
        for pages, text, start in zip(table, texts, cached, strict=True):
            first = max(start + 1 - window, 0) if window else 0
            assert memory[pages].ravel()[first : len(text)].tolist() == text[first:]
    assert table.max() < (rows * 5 if window else table.size / 2)  # windows drop pages, and forks share them
