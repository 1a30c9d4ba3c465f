"""Seeded traffic, and the steps that a continuous-batching loop makes of it. No model runs.

A request arrives whenever a slot is free, starting from an empty pool. A step takes every decode, then
prompts in their order of arrival, in chunks, up to 2,048 tokens in all. The pool reuses prefixes, and has
7,168 pages of 64: what an 80 GB card has left beside an 8B model. Prompts wait while it is nearly full.
Lengths are log-normal with a sigma of 0.7, and given here by their medians. Only documents pass 4,096.

  chat       64 conversations at once, of 2 to 10 turns each, under one system prompt of 1,000 tokens.
             Messages have 60 tokens and answers 250.
  documents  32 questions at once, after a system prompt of 200. A document has 12,000 tokens (4,000 to
             32,000) and gets 1 to 8 questions, shuffled among those of 8 documents. Questions have 50
             tokens and answers 200.
  samples    16 prompts of 2,048 tokens at once, with 8 samples of 1,000 each. A decode verifies 3 drafts,
             and accepts each with a probability of 0.7 if it has accepted those before.
  short      the same with prompts of 600 tokens, which leave little to share.
"""

import functools
import math
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import fd_attention as fda
from benchmarks.workloads import Workload

BUDGET, NUM_PAGES, PAGE_SIZE = 2048, 7168, 64
_ACCEPTANCE = 0.7
_SPARE_PAGES = 768  # more than a prompt can take, with room for the decodes to grow


class Text(random.Random):
    """Random lengths, and tokens that never repeat, so that only what is meant to be shared is."""

    _used = 0

    def length(self, median: int, least: int = 1, most: int = 4096) -> int:
        return min(max(round(self.lognormvariate(math.log(median), 0.7)), least), most)

    def tokens(self, count: int) -> list[int]:
        self._used += count
        return list(range(self._used - count, self._used))


class Request(fda.PagedSequence):
    """`turns` more follow its answer."""

    def __init__(self, prompt: list[int], answer: int, turns: int = 0) -> None:
        super().__init__(prompt)
        self.prompt, self.end, self.turns = len(prompt), len(prompt) + answer, turns


def _turn(text: Text, history: list[int], turns: int) -> Request:
    return Request(history + text.tokens(text.length(60)), text.length(250), turns)


def _chat(text: Text) -> Iterator[Request]:
    system = text.tokens(1000)
    while True:
        yield _turn(text, system, text.randint(1, 9))


def _documents(text: Text) -> Iterator[Request]:
    system = text.tokens(200)
    while True:
        documents = [system + text.tokens(text.length(12000, 4000, 32000)) for _ in range(8)]
        asked = [document for document in documents for _ in range(text.randint(1, 8))]
        for document in text.sample(asked, len(asked)):
            yield Request(document + text.tokens(text.length(50)), text.length(200))


def _samples(median: int, text: Text) -> Iterator[Request]:
    while True:
        prompt = text.tokens(text.length(median))
        yield from (Request(prompt, text.length(1000)) for _ in range(8))


class Traffic(NamedTuple):
    requests: Callable[[Text], Iterator[Request]]
    slots: int
    steps: int
    together: int = 1  # requests that arrive at once
    drafts: int = 0


TRAFFIC = {
    "chat": Traffic(_chat, 64, 3000),
    "documents": Traffic(_documents, 32, 2000),
    "samples": Traffic(functools.partial(_samples, 2048), 128, 2000, together=8, drafts=3),
    "short": Traffic(functools.partial(_samples, 600), 128, 2000, together=8, drafts=3),
}


class TraceStep(NamedTuple):
    """The sequences that have rows in a step. The first `prefills` are prompts."""

    new: NDArray[np.int32]
    total: NDArray[np.int32]
    page_ids: NDArray[np.int32]  # sequence after sequence
    prefills: int

    @property
    def is_mixed(self) -> bool:
        return 0 < self.prefills < len(self.new)

    def workload(self, name: str) -> Workload:
        sequences = [
            (1, new, total) for new, total in zip(self.new.tolist(), self.total.tolist(), strict=True)
        ]
        return Workload(name, sequences, page_size=PAGE_SIZE, page_ids=self.page_ids.tolist())


def _record(step: fda.Step[Request], prefills: int) -> TraceStep:
    meta = step.forward_meta([torch.empty(1).expand(NUM_PAGES, 1, PAGE_SIZE, 1)])
    new, cached, table = (
        x.numpy() for x in (meta.seq_lens_this_time, meta.seq_lens_decoder, meta.block_tables)
    )
    total, has_rows = cached + new, new > 0  # another slot may compute all of a chunk
    is_read = (np.arange(table.shape[1]) * PAGE_SIZE < total[:, None]) & has_rows[:, None]
    return TraceStep(new[has_rows], total[has_rows], table[is_read], int(has_rows[:prefills].sum()))


def _schedule(
    pool: fda.PagePool, live: list[Request], drafts: int
) -> tuple[dict[Request, int], list[Request]]:
    """Reserves pages for the next step. Returns its prompts with their chunks' tokens, and its decodes."""
    decodes = [request for request in live if len(request) > request.prompt]
    for request in decodes:
        pool.reserve(request, drafts=drafts)
    chunks, left = {}, BUDGET - len(decodes) * (1 + drafts)
    for request in live:
        if left > 0 and len(request) == request.prompt and pool.num_free > _SPARE_PAGES:
            pool.reserve(request, left)
            chunks[request] = min(request.num_pending, left)
            left -= chunks[request]
    return chunks, decodes


def serve(traffic: Traffic, seed: int = 0) -> Iterator[TraceStep]:
    text, pool = Text(seed), fda.PagePool(NUM_PAGES, PAGE_SIZE)
    arrivals, drafts = traffic.requests(text), fda.DraftTree([0] * traffic.drafts)
    live: list[Request] = []
    for _ in range(traffic.steps):
        while len(live) + traffic.together <= traffic.slots:
            live += [next(arrivals) for _ in range(traffic.together)]
        chunks, decodes = _schedule(pool, live, traffic.drafts)
        step = fda.Step(
            [*chunks, *decodes],
            [*chunks.values(), *[1] * len(decodes)],
            drafts=[None] * len(chunks) + [drafts] * len(decodes) if drafts else None,
            share_prefixes=True,
        )
        yield _record(step, len(chunks))
        runs = [0 if r in chunks else int(math.log(1 - text.random(), _ACCEPTANCE)) for r in step.ready]
        step.commit([range(min(run, len(drafts))) for run in runs] if drafts else None)
        for request, token in zip(step.ready, text.tokens(len(step.ready)), strict=True):
            request.append(token)
            if len(request) >= request.end:
                pool.release(request)
                live.remove(request)
                if request.turns:
                    live.append(_turn(text, request.token_ids, request.turns - 1))
