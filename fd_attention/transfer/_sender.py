"""The prefill side: writes each layer's finished pages to the receivers while the next layer computes."""

import collections
import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fd_attention.core.checks import whole_number
from fd_attention.transfer import _ticket
from fd_attention.transfer._agent import LinkError
from fd_attention.transfer._endpoint import IDLE_SECONDS, Endpoint, Transfer
from fd_attention.transfer._layout import CacheLayout, Ints, Place, blocks, route

_POLL_SECONDS = 0.0002
_SLOT = -1  # in place of a write's first page
_WINDOW = 4  # writes in flight for each claim: messages and a cancellation wait behind them
_JOINED_BYTES = 64 << 20  # layers that have queued up share a write of up to this: 15 ms within an EPYC host


class _Write(NamedTuple):
    rows: Ints  # of a layer's route
    start: int  # the first page's place in the request
    sources: Ints
    targets: Ints
    is_written: Callable[[], bool]


_Request = tuple[Transfer, Sequence[int], int] | tuple[Transfer, Sequence[int], int, int | None]


@dataclass
class _Claim:
    """A transfer's part for one of the receiver's ranks."""

    transfer: "_Outgoing"
    ticket: _ticket.Ticket
    place: Place
    route: list[Ints]
    targets: Ints
    states: dict[int, Ints]  # their route, by layer
    left: int  # pages and slots times layers, not yet posted
    queue: collections.deque[_Write] = field(default_factory=collections.deque)
    handles: collections.deque[Any] = field(default_factory=collections.deque)
    started: float = field(default_factory=time.monotonic)
    asked: float = 0.0
    granted: float | None = None  # when the request that was last granted left here
    said_done: bool = False
    said_stopped: float | None = None

    def is_ready(self, write: _Write) -> bool:
        return self.transfer._has_run(write.is_written)

    def take_blocks(self) -> tuple[Ints, Ints, Ints]:
        """Those of the queue's first layer, and of the written ones after it that are for the same pages."""
        first = self.queue.popleft()
        rows, count = [first.rows], len(first.sources)
        room = _JOINED_BYTES // (count * int(first.rows[:, 0].sum()))
        for write in itertools.islice(self.queue, max(room - 1, 0)):
            if (write.start, len(write.sources)) != (first.start, count) or not self.is_ready(write):
                break
            rows.append(write.rows)
        for _ in rows[1:]:
            self.queue.popleft()
        self.left -= count * len(rows)
        return blocks(np.concatenate(rows), first.sources, first.targets)


class _Outgoing(Transfer):
    def __init__(self, wake: threading.Event, num_tokens: int, layers: int) -> None:
        super().__init__(wake)
        self._num_tokens = num_tokens
        self._claims: dict[int, _Claim] = {}  # those not yet settled
        # These two belong to the model's thread.
        self._pages: Ints = np.zeros(0, np.int64)
        self._sent = [0] * layers


def _route_to(source: Place, text: str) -> tuple[Place, list[Ints]]:
    target = _ticket.read_place(text)
    return target, route("Sender.send", source, target)


class Sender(Endpoint):
    """Sends requests from one rank's cache to any number of receivers.

    One thread calls step() and layer_written(). The rest is thread-safe.

    Args:
        timeout: a transfer fails if its receiver is silent for this many seconds, or if the model writes no
            layer of any request for as long.
    """

    def __init__(self, layout: CacheLayout, *, timeout: float = 30.0) -> None:
        self._claims: dict[int, _Claim] = {}
        self._numbers, self._active = itertools.count(), 0.0
        self._step: dict[_Outgoing, Ints] | None = None  # the pages that are whole after it
        self._written: set[int] = set()
        self._last_slots: dict[_Outgoing, int] = {}  # of the step's requests that end with it
        self._leaving: dict[_Outgoing, int] = {}  # those of any step, once a layer's states have left
        super().__init__(layout, timeout)
        # It takes milliseconds, on the caller's thread.
        self._route = functools.lru_cache(1024)(functools.partial(_route_to, layout._place))

    def send(self, tickets: Sequence[bytes], num_tokens: int) -> Transfer:
        """Takes on a request. Call it when the ticket comes, even if the request must queue.

        Raises ValueError, and names the difference, if a receiver's cache or protocol does not match.

        Args:
            tickets: one from each of the receiver's ranks, in any order.
            num_tokens: the prompt's length, as the receiver was told it.
        """
        call, place, states = "Sender.send", self._layout._place, self._layout._states
        if not isinstance(tickets, list | tuple):
            raise TypeError(f"{call}: tickets must be a list, with one for each of the receiver's ranks")
        transfer = _Outgoing(self._wake, whole_number(call, "num_tokens", num_tokens, 1), len(place.layers))
        decoded = [_ticket.decode(call, ticket, bool(states.layers)) for ticket in tickets]
        routes = [self._route(ticket.place) for ticket in decoded]
        ranks = sorted((target.rank, target.ranks) for target, _ in routes)
        if not ranks or ranks != [(rank, len(ranks)) for rank in range(len(ranks))]:
            raise ValueError(f"{call}: needs one ticket from each rank, but their (rank, ranks) are {ranks}")
        if states.layers and len(ranks) != place.ranks:
            raise ValueError(
                f"{call}: ranks is {place.ranks} here, but {len(ranks)} at the receiver. States move only "
                "between groups of one size"
            )
        for ticket, (target, rows) in zip(decoded, routes, strict=True):
            if ticket.num_tokens != num_tokens:
                raise ValueError(
                    f"{call}: num_tokens is {num_tokens} here, but {ticket.num_tokens} at the receiver"
                )
            slot = states.route(call, ticket.states) if ticket.states else {}
            slot = slot if target.rank == place.rank else {}  # which has this rank's share of the heads
            if left := len(ticket.pages) * sum(len(layer) > 0 for layer in rows) + len(slot):
                claim = _Claim(transfer, ticket, target, rows, np.array(ticket.pages, np.int64), slot, left)
                transfer._claims[next(self._numbers)] = claim
        if not transfer._claims:  # other ranks send all that this one holds
            transfer._end()
        self._submit(call, lambda: self._claims.update(transfer._claims))
        return transfer

    @contextlib.contextmanager
    def step(self, requests: Iterable[_Request]) -> Iterator[None]:
        """A block in which the model runs once, and calls layer_written() once for each layer.

        Args:
            requests: for each one in the step that is to be sent: its transfer, its row of the block table,
                and how many of its tokens are cached after this step. A page leaves once it is full, or
                holds the last token. Transfers that have ended are passed over. If the layout has states, a
                fourth item is the request's slot, which leaves in the step of its last token.
        """
        call, layout = "Sender.step", self._layout
        if self._step is not None:
            raise RuntimeError(f"{call}: another step is open")
        layout._check_unmoved(call)
        step: dict[_Outgoing, Ints] = {}
        last_slots: dict[_Outgoing, int] = {}
        for request in requests:
            transfer, pages, count, slot = request if len(request) > 3 else (*request, None)
            if not isinstance(transfer, _Outgoing) or transfer._wake is not self._wake or transfer in step:
                raise ValueError(f"{call}: each transfer must come from this sender's send(), and only once")
            if transfer.state != "running":
                continue
            count = whole_number(call, "a request's cached tokens", count, 1, transfer._num_tokens)
            ids, sent = layout._pages(call, pages, count), max(transfer._sent)
            if not np.array_equal(ids[:sent], transfer._pages[: min(sent, len(ids))]):
                raise ValueError(f"{call}: a request's pages have changed; cancel it before releasing them")
            step[transfer] = ids if count == transfer._num_tokens else ids[: count // layout._page_size]
            slot = layout._states.check_slot(call, "a request's state slot", slot)
            if slot is not None:
                self._check_unsent(call, transfer, slot)
                if count == transfer._num_tokens:
                    last_slots[transfer] = slot
        self._step, self._written, self._last_slots = step, set(), last_slots
        try:
            yield
        finally:
            self._step = None
        needed = {i for i, parts in enumerate(layout._place.layers) if parts} | layout._states.layers
        if step and (missed := sorted(needed - self._written)):
            error = f"{call}: layer_written() was not called for layers {missed}"
            for transfer in step:
                transfer._end(error)
            raise RuntimeError(error)

    def _check_unsent(self, call: str, transfer: _Outgoing, slot: int) -> None:
        """A step changes states in place, and so would tear those that are on their way."""
        for other, held in list(self._leaving.items()):
            if other.state != "running":
                del self._leaving[other]
            elif other is transfer or held == slot:
                raise ValueError(
                    f"{call}: the states in slot {held} are on their way; await or cancel their transfer"
                )

    def layer_written(self, layer: int) -> None:
        """Says that the layer's writes to its cache or states have run, or are queued on the current stream.

        It does not wait. Outside step(), as in a dummy run, it sends nothing. Where it has pages to send, it
        raises RuntimeError during a CUDA graph's capture.
        """
        call = "Sender.layer_written"
        layer = whole_number(call, "layer", layer, 0, len(self._layout._place.layers) - 1)
        if self._step is None:
            return
        if layer in self._written:
            raise ValueError(f"{call}: layer {layer} has been written already in this step")
        due = [(t, t._sent[layer], pages) for t, pages in self._step.items() if len(pages) > t._sent[layer]]
        if due:
            is_written = self._layout._mark(call)
            self._submit(call, lambda: self._enqueue(layer, due, is_written))
        if layer in self._layout._states.layers and (slots := self._last_slots):
            self._submit(call, lambda: self._enqueue_states(layer, slots))
            self._leaving |= slots
        self._written.add(layer)
        self._active = time.monotonic()
        for transfer, _, pages in due:
            transfer._sent[layer] = len(pages)
            transfer._pages = max(transfer._pages, pages, key=len)

    def _enqueue(
        self, layer: int, due: list[tuple[_Outgoing, int, Ints]], is_written: Callable[[], bool]
    ) -> None:
        for transfer, sent, pages in due:
            for claim in transfer._claims.values():
                first = claim.ticket.first
                start = max(sent, first)
                if start < len(pages) and len(claim.route[layer]):
                    targets = claim.targets[start - first : len(pages) - first]
                    claim.queue.append(_Write(claim.route[layer], start, pages[start:], targets, is_written))

    def _enqueue_states(self, layer: int, slots: dict[_Outgoing, int]) -> None:
        for transfer, slot in slots.items():
            for claim in transfer._claims.values():
                if claim.states:  # they are on the CPU, and so are written already
                    write = _Write(claim.states[layer], _SLOT, np.array([slot]), np.array([0]), lambda: True)
                    claim.queue.append(write)

    def _transfers(self) -> list[Transfer]:
        return [claim.transfer for claim in self._claims.values()]

    def _hear(self, peer: str, word: str, number: int, *rest: Any) -> None:
        claim = self._claims.get(number)
        if claim is None:
            if word == "stop":
                self._agent.tell(peer, "stopped", number, rest[0])
        elif word == "grant":
            claim.granted = rest[0]
        elif word == "stop":
            claim.transfer._end(f"the receiver's rank {claim.place.rank} gave up: {rest[0]}")
        elif word in ("thanks", "noted"):
            self._drop(number)
            if word == "thanks" and not claim.transfer._claims:
                claim.transfer._end()

    def _drop(self, number: int) -> None:
        claim = self._claims.pop(number)
        del claim.transfer._claims[number]
        for handle in claim.handles:
            self._agent.release(handle)

    def _advance(self, news: bool) -> float:
        pause = IDLE_SECONDS
        for number, claim in list(self._claims.items()):
            if claim.ticket.receiver in self._agent.broken:
                continue
            try:
                pause = min(pause, self._advance_claim(number, claim), self._renewal(claim))
            except LinkError as error:  # what became of the write is unknown, so `stopped` would be a guess
                self._agent.broken[claim.ticket.receiver] = str(error)
        return pause

    def _renewal(self, claim: _Claim) -> float:
        return min(self._timeout, claim.ticket.timeout) / 4

    def _advance_claim(self, number: int, claim: _Claim) -> float:
        agent, transfer, ticket, timeout = self._agent, claim.transfer, claim.ticket, self._timeout
        while claim.handles and agent.has_landed(claim.handles[0]):
            agent.release(claim.handles.popleft())
        now = time.monotonic()
        if now > (claim.granted or claim.started) + timeout:
            transfer._end(f"the receiver's rank {claim.place.rank} has been silent for {timeout:g} s")
        if not transfer.error and (claim.handles or claim.said_done or (claim.queue and not claim.granted)):
            self._active = now  # the model may be waiting for this request's pages
        if now > max(self._active, claim.started) + timeout:
            transfer._end(f"the model has written no layer for {timeout:g} s")
        self._ask(number, claim, now)

        # Read after the writes have landed: the source pages may be reused from the moment it fails.
        if transfer.error:
            if claim.said_stopped and now > claim.said_stopped + timeout:
                self._drop(number)
            elif not (claim.handles or claim.said_stopped):
                claim.said_stopped = now  # kept until it is answered, so that close() waits for that
                agent.tell(ticket.receiver, "stopped", number, transfer.error)
            return IDLE_SECONDS / 10
        if claim.granted and claim.queue and len(claim.handles) < _WINDOW and claim.is_ready(claim.queue[0]):
            claim.handles.append(agent.write(ticket.receiver, claim.place.gpu, *claim.take_blocks()))
            return 0.0
        if not (claim.left or claim.handles or claim.said_done):
            claim.said_done = True
            agent.tell(ticket.receiver, "done", number)
        return _POLL_SECONDS if claim.queue or claim.handles or claim.said_done else IDLE_SECONDS / 10

    def _ask(self, number: int, claim: _Claim, now: float) -> None:
        """A request that has failed by now is claimed too, so that its receiver hears of the failure."""
        agent, ticket, place = self._agent, claim.ticket, self._layout._place
        if not claim.asked:
            agent.connect(ticket.receiver, ticket.metadata)
            details = (agent.address, ticket.number, place.rank, place.ranks, self._timeout, now)
            agent.tell(ticket.receiver, "claim", number, *details)
        elif now > claim.asked + self._renewal(claim) and not claim.transfer.error:
            agent.tell(ticket.receiver, "renew", number, now)
        else:
            return
        claim.asked = now

    def _lose(self, peer: str, reason: str) -> None:
        for number, claim in list(self._claims.items()):
            if claim.ticket.receiver == peer:
                rank = claim.place.rank
                claim.transfer._end(f"the connection to the receiver's rank {rank} broke ({reason})")
                self._drop(number)

    def _shut_down(self) -> None:
        for number in list(self._claims):
            self._drop(number)
