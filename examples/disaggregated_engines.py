"""The serving loop in two halves: one computes prompts and sends their pages, the other generates.

A message is the name of a method to call, a request's number, and further arguments. Each engine's advance()
runs at most one step, and yields messages for the router.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Any

from disaggregated_messages import Message
from engine import Engine, Request

import fd_attention as fda
from fd_attention.transfer import CacheLayout, Receiver, Sender, Transfer

TIMEOUT = 30.0  # seconds


class Job(Request):
    transfer: Transfer
    first_token: int | None = None
    token_due = pages_due = math.inf

    def __init__(self, number: int, prompt: list[int], max_tokens: int, stop_tokens: Collection[int]) -> None:
        super().__init__(prompt, max_tokens, stop_tokens)
        self.number = number


def describe(engine: Engine) -> CacheLayout:
    layers, caches = engine.model.layers, engine.caches
    count = len(caches) // len(layers)
    names = [f"cache_{side}_{kind}" for side in "kv" for kind in ("scale", "out_scale", "zp")]
    return CacheLayout(
        layers[0].cache_quant_type_str,
        page_size=engine.pool.page_size,
        by_head=[caches[start : start + count] for start in range(0, len(caches), count)],
        scales=[s for layer in layers for name in names if (s := getattr(layer, name, None)) is not None],
    )


class WatchedEngine(Engine):
    """Calls on_layer() as each layer has written its keys and values."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.on_layer: Callable[[], None] = lambda: None

    def step(self) -> None:
        for layer in self.model.layers:
            layer.on_written = self.layer_written
        super().step()

    def layer_written(self, layer: int) -> None:
        self.on_layer()


class PrefillEngine(WatchedEngine):
    """Computes each prompt and its first token. A layer's pages leave while the next layer computes."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.endpoint = Sender(describe(self), timeout=TIMEOUT)
        self.jobs: dict[Request, Job] = {}  # by themselves, until their pages are free

    def layer_written(self, layer: int) -> None:
        super().layer_written(layer)
        self.endpoint.layer_written(layer)

    def prefill(self, number: int, prompt: list[int], ticket: bytes) -> None:
        job = Job(number, prompt, 1, ())
        self.submit(job)
        job.transfer = self.endpoint.send([ticket], len(prompt))
        self.jobs[job] = job

    def advance(self) -> Iterator[Message]:
        for job in list(self.jobs.values()):
            if job.transfer.error and not job.done:  # nobody waits for it
                job.done = True
                self.finish(job)
            if job.done and not job.transfer.holds_pages:
                self.pool.release(self.jobs.pop(job))
        chunks = [(self.jobs[request], count) for request, count in zip(*self.schedule(), strict=True)]
        if chunks:
            with self.endpoint.step((job.transfer, job.pages, job.num_cached + n) for job, n in chunks):
                self.step()
        yield from (("first_token", job.number, job.answer[0]) for job, _ in chunks if job.done)

    def reserve(self, request: Request, younger: list[Request], tokens: int | None = None) -> bool:
        """All at once, as none is preempted: its pages may be on their way."""
        return super().reserve(request, [])

    def finish(self, request: Request) -> None:
        self.queue.remove(request)  # its pages stay until they have left


class DecodeEngine(WatchedEngine):
    """Generates for requests whose pages have arrived. If they do not, it computes the prompt itself."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.endpoint = Receiver(describe(self), timeout=TIMEOUT)
        self.waiting: deque[Job] = deque()  # for pages
        self.arriving: dict[int, Job] = {}
        self.running: list[Job] = []
        self.abandoned: list[Job] = []  # a late write may yet reach their pages

    def answer(self, number: int, prompt: list[int], max_tokens: int, stop_tokens: Collection[int]) -> None:
        job = Job(number, prompt, max_tokens, stop_tokens)
        self.submit(job)  # raises if it can never fit
        self.queue.remove(job)
        self.waiting.append(job)

    def first_token(self, number: int, token: int) -> None:
        if number in self.arriving:
            self.arriving[number].first_token = token

    def give_up(self, number: int, reason: str) -> None:
        if job := self.arriving.pop(number, None):
            logging.warning("prompt %d is computed by its decode process: %s", number, reason)
            job.transfer.cancel()
            job.pages_due = time.monotonic() + 2 * TIMEOUT  # one to find a sender stalled, one for its grant
            self.abandoned.append(job)
            self.running.append(Job(number, job.token_ids, job.max_tokens, job.stop_tokens))
            self.submit(self.running[-1])

    def advance(self) -> Iterator[Message]:
        for job in [job for job in self.abandoned if not job.transfer.holds_pages]:
            self.pool.release(job)
            self.abandoned.remove(job)
        for job in list(self.arriving.values()):
            self.admit(job)
        if busy := bool(self.schedule()[0]):
            self.step()
        for job in [job for job in self.running if job.done]:
            self.running.remove(job)
            yield "answered", job.number, job.answer
        while self.waiting and self.reserve(self.waiting[0], []):
            job = self.waiting.popleft()
            job.transfer = self.endpoint.receive(job.pages, len(job), job.num_cached)
            self.arriving[job.number] = job
            yield "prefill", job.number, job.token_ids, job.transfer.ticket
        overdue = self.abandoned and all(time.monotonic() > job.pages_due for job in self.abandoned)
        if overdue and not (busy or self.arriving):
            yield from self.refuse_oldest()

    def refuse_oldest(self) -> Iterator[Message]:
        """It waits for pages that only abandoned transfers hold, and their sender has not let go."""
        if jobs := self.running or self.waiting:
            job = jobs[0]
            jobs.remove(job)
            if job in self.queue:
                self.finish(job)
            yield "refused", job.number, "it needs pages that a stalled prefill process may still write to"

    def admit(self, job: Job) -> None:
        """Lets the model see a request once its pages are whole and its first token is here."""
        if job.transfer.state == "done" and job.first_token is not None:
            self.stats["received"] += job.num_pending
            fda.Step([job]).commit()  # as if the prompt had been computed here
            self.running.append(self.arriving.pop(job.number))
            self.queue.append(job)
            self.extend(job, job.first_token)
        elif job.transfer.error or time.monotonic() > job.token_due:
            self.give_up(job.number, job.transfer.error or "its first token did not come")
        elif job.transfer.state == "done":
            job.token_due = min(job.token_due, time.monotonic() + TIMEOUT)
