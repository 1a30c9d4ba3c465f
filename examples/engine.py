"""The serving loop: continuous batching, chunked prefill, prefix reuse and preemption."""

from collections import Counter
from collections.abc import Collection

from llama import Llama

import fd_attention as fda


class Request(fda.PagedSequence):
    """A prompt and its answer so far."""

    def __init__(self, prompt: list[int], max_tokens: int, stop_tokens: Collection[int] = ()) -> None:
        super().__init__(prompt)
        self.prompt_len, self.max_tokens, self.stop_tokens = len(prompt), max_tokens, stop_tokens
        self.done = False

    @property
    def answer(self) -> list[int]:
        return self.token_ids[self.prompt_len :]


class Engine:
    """First come, first served. Requests may be submitted between any two steps."""

    def __init__(self, model: Llama, pool: fda.PagePool, dtype: str, chunk_size: int, max_batch: int) -> None:
        self.model, self.pool, self.chunk_size, self.max_batch = model, pool, chunk_size, max_batch
        self.caches = model.new_caches(pool.num_pages, dtype)
        self.queue: list[Request] = []  # unfinished requests, oldest first
        self.stats: Counter[str] = Counter()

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
        self.queue.append(request)

    def step(self) -> None:
        """Runs the model once. Each request that is past its prompt gains its likeliest next token."""
        requests, counts = self.schedule()
        step = fda.Step(requests, counts)
        next_tokens = self.model(step, self.caches).numpy().argmax(-1)
        step.commit()
        self.stats.update(steps=1, computed=sum(counts), generated=len(next_tokens))

        for request, token in zip(step.ready, next_tokens.tolist(), strict=True):
            self.extend(request, token)

    def extend(self, request: Request, token: int) -> None:
        request.append(token)
        request.done = token in request.stop_tokens or len(request.answer) == request.max_tokens
        if request.done:
            self.finish(request)

    def finish(self, request: Request) -> None:
        self.pool.release(request)
        self.queue.remove(request)

    def schedule(self) -> tuple[list[Request], list[int]]:
        """Shares out chunk_size tokens. The oldest requests are decoding; prompts get what they leave."""
        counts: list[int] = []
        for index, request in enumerate(self.queue[: self.max_batch]):
            budget = self.chunk_size - sum(counts)
            if not budget or not self.reserve(request, younger=self.queue[index + 1 :]):
                break
            counts.append(min(request.num_pending, budget))
        return self.queue[: len(counts)], counts

    def reserve(self, request: Request, younger: list[Request]) -> bool:
        """Finds pages for a request, if need be by preempting younger ones. So the oldest always advances."""
        while True:
            try:
                self.stats["reused"] += self.pool.reserve(request)
                return True
            except fda.OutOfPagesError:
                victim = next((other for other in reversed(younger) if other.pages), None)
                if victim is None:
                    return False
                self.pool.release(victim)  # it stays in the queue, and later recomputes what was evicted
                self.stats["preemptions"] += 1
