"""The serving loop: continuous batching, chunked prefill, prefix reuse, preemption, samples and drafts."""

import itertools
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np
from llama import Llama
from numpy.typing import NDArray

import fd_attention as fda


class Request(fda.PagedSequence):
    """A prompt and its answer so far. With several samples, the others become its `forks`."""

    def __init__(
        self, prompt: list[int], max_tokens: int, stop_tokens: Collection[int] = (), samples: int = 1
    ) -> None:
        super().__init__(prompt)
        self.prompt_len, self.max_tokens, self.stop_tokens = len(prompt), max_tokens, stop_tokens
        self.samples, self.done = samples, False
        self.forks: list[Request] = []
        self.drafts: list[int] = []
        self.cuts: set[int] = set()  # lengths at which a chunk of the prompt must end

    @property
    def answer(self) -> list[int]:
        return self.token_ids[self.prompt_len :]

    def guess(self, most: int) -> list[int]:
        """N-gram drafts: what followed the last two tokens before. None would end the answer."""
        tokens, most = self.token_ids, min(most, self.prompt_len + self.max_tokens - len(self) - 1)
        starts = (i for i in reversed(range(2, len(tokens))) if tokens[i - 2 : i] == tokens[-2:])
        drafts = tokens[next(starts, len(tokens)) :][:most]
        return list(itertools.takewhile(lambda token: token not in self.stop_tokens, drafts))


class Engine:
    """First come, first served. Requests may be submitted between any two steps."""

    max_drafts = 0  # that a decode verifies in each step
    temperature = 0.0
    swaps = False  # a preempted request waits in host memory, and is not computed again

    def __init__(self, model: Llama, pool: fda.PagePool, dtype: str, chunk_size: int, max_batch: int) -> None:
        self.model, self.pool, self.chunk_size, self.max_batch = model, pool, chunk_size, max_batch
        self.caches = model.new_caches(pool.num_pages, dtype)
        self.is_hybrid = pool.num_free_states > 0
        self.queue: list[Request] = []  # unfinished requests, oldest first
        self.stats: Counter[str] = Counter()
        self.rng = np.random.default_rng(0)

    def warm_up(self) -> None:
        """A dummy run, as in FastDeploy: the kernels compile now, before any clock or timeout starts."""
        dummy = fda.PagedSequence([0])
        self.pool.reserve(dummy)
        self.model(fda.Step([dummy]), self.caches)
        self.pool.release(dummy)

    def submit(self, request: Request) -> None:
        """Queues a request, or raises ValueError if it could not finish even alone."""
        length = request.prompt_len + request.max_tokens - 1  # the last token is never fed back
        limits = {"the cache": self.pool.num_pages * self.pool.page_size, "the model": self.model.max_len}
        for holder, limit in limits.items():
            if length > limit:
                raise ValueError(
                    f"a prompt of {request.prompt_len} tokens and an answer of up to {request.max_tokens} "
                    f"can never fit: {holder} holds {limit} tokens"
                )
        if self.is_hybrid and self.pool.prefix_reuse:
            for other in self.queue[-self.max_batch :]:
                self.cut_where_they_part(request, other)
        self.queue.append(request)

    def cut_where_they_part(self, first: Request, second: Request) -> None:
        """A hybrid's prefix needs a copy of the states, which the pool makes if a chunk ends with a page."""
        most = min(first.prompt_len, second.prompt_len) - 1  # a last token is always computed
        differs = np.not_equal(first.token_ids[:most], second.token_ids[:most])
        common = int(differs.argmax()) if differs.any() else most
        for request in (first, second):
            request.cuts.add(common - common % self.pool.page_size)

    def step(self) -> None:
        """Runs the model once. Each request that is past its prompt gains a token, after any right drafts."""
        requests, counts = self.schedule()
        shares = self.pool.prefix_reuse and not self.is_hybrid  # a hybrid's states come from an earlier step
        step = fda.Step(requests, counts, drafts=[r.drafts for r in requests], share_prefixes=shares)
        logits = self.model(step, self.caches).numpy()
        paths, next_tokens = step.match(self.choose(logits))
        step.commit(paths)
        accepted = sum(map(len, paths))
        self.stats.update(steps=1, computed=len(step.token_ids), generated=accepted, accepted=accepted)

        for request, token, row in zip(step.ready, next_tokens, step.last_rows, strict=True):
            while len(request.forks) < request.samples - 1:
                self.extend(self.fork(request), self.choose(logits[step.sampled_rows == row])[0])
            self.extend(request, token)

    def choose(self, logits: NDArray[Any]) -> list[int]:
        """The largest of the logits plus Gumbel noise is a sample of their softmax."""
        noise = self.temperature and self.temperature * self.rng.gumbel(size=logits.shape)
        return [int(token) for token in (logits + noise).argmax(-1)]

    def fork(self, request: Request) -> Request:
        """Another sample, on the pages of the prompt."""
        try:
            fork = self.pool.fork(request, self.caches)
            fork.samples, fork.forks = 1, []
        except fda.OutOfPagesError:  # it waits for pages, as if it had been preempted
            fork = Request(request.token_ids, request.max_tokens, request.stop_tokens)
        request.forks.append(fork)
        self.queue.insert(self.queue.index(request) + 1, fork)
        return fork

    def extend(self, request: Request, token: int) -> None:
        request.append(token)
        self.stats["generated"] += 1
        request.done = token in request.stop_tokens or len(request.answer) == request.max_tokens
        if request.done:
            self.finish(request)

    def finish(self, request: Request) -> None:
        self.pool.release(request)
        self.queue.remove(request)

    def schedule(self) -> tuple[list[Request], list[int]]:
        """Shares out chunk_size tokens. The oldest requests are decoding; prompts get what they leave."""
        counts: list[int] = []
        budget = self.chunk_size
        for index, request in enumerate(self.queue[: self.max_batch]):
            is_decoding = request.num_pending == 1 and len(request) > request.prompt_len
            most = min(self.max_drafts, budget - 1) * is_decoding
            request.drafts = request.guess(most) if most > 0 else []
            if not budget or not self.reserve(request, self.queue[index + 1 :], budget):
                break
            to_cuts = (cut - request.num_cached for cut in request.cuts if cut > request.num_cached)
            counts.append(min(request.num_pending, budget, *to_cuts))
            budget -= counts[-1] + len(request.drafts)
        return self.queue[: len(counts)], counts

    def reserve(self, request: Request, younger: list[Request], tokens: int | None = None) -> bool:
        """Finds pages for a request, if need be by preempting younger ones. So the oldest always advances."""
        while True:
            try:
                if request.is_swapped:
                    self.pool.swap_in(request, self.caches)
                self.stats["reused"] += self.pool.reserve(request, tokens, drafts=len(request.drafts))
                return True
            except fda.OutOfPagesError:
                victim = next((other for other in reversed(younger) if other.holds_pages), None)
                if victim is None:
                    return False
                if self.swaps:
                    self.pool.swap_out(victim, self.caches)
                else:
                    self.pool.release(victim)  # it stays in the queue, and later recomputes what was evicted
                self.stats["preemptions"] += 1
