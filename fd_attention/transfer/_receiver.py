"""The decode side: lets senders write to reserved pages, and says when those are whole, or safe to reuse."""

import itertools
import json
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fd_attention.core.checks import whole_number
from fd_attention.transfer._endpoint import IDLE_SECONDS, Endpoint, Transfer
from fd_attention.transfer._layout import CacheLayout, Ints, writers
from fd_attention.transfer._ticket import Ticket

_POLL_SECONDS = 0.001  # NIXL has no call that waits for a message
_DRAIN_SECONDS = 0.5  # for a write that was under way as a lost sender's grant ran out
_exposed: list[CacheLayout] = []  # of closed receivers; never freed, as a stalled sender may still write


class _Incoming(Transfer):
    def __init__(
        self, wake: threading.Event, pages: Ints, slot: int | None, is_clear: Callable[[], bool]
    ) -> None:
        super().__init__(wake)
        self._slot = slot
        self._pages, self._held, self._started = pages, True, time.monotonic()
        self._is_clear = is_clear  # of kernels that the pages' last owner had queued
        self._ranks: int | None = None  # the sender's, known from the first claim
        self._unclaimed: set[int] = set()
        self._writing = 0  # claims

    @property
    def holds_pages(self) -> bool:
        with self._changed:
            return self._held


@dataclass
class _Claim:
    transfer: _Incoming
    rank: int
    lease: float  # the sender's timeout
    heard: float
    asked: float | None  # the sender's time in a request that has yet to be granted
    told_to_stop: float = -math.inf
    expires: float = math.inf


class Receiver(Endpoint):
    """Takes requests into one rank's cache, from any number of senders, while the model runs. Thread-safe.

    Args:
        timeout: a transfer fails if its sender does not turn up, or is silent, for this many seconds.
    """

    def __init__(self, layout: CacheLayout, *, timeout: float = 30.0) -> None:
        self._open: dict[int, _Incoming] = {}  # by ticket number, while they hold pages
        self._claims: dict[tuple[str, int], _Claim] = {}
        self._numbers, self._next_review, self._pause = itertools.count(), 0.0, IDLE_SECONDS
        super().__init__(layout, timeout)
        self._place = json.dumps(layout._place)
        self._busy = np.zeros(layout._num_pages, bool)  # under the lock
        self._busy_slots: set[int | None] = set()  # likewise

    def receive(
        self, pages: Sequence[int], num_tokens: int, num_cached: int = 0, *, state_slot: int | None = None
    ) -> Transfer:
        """Opens reserved pages to a sender. Carry the result's `ticket` to every rank of that sender.

        Args:
            pages: the request's row of the block table. Only those that its tokens need are looked at.
            num_cached: tokens in whole pages that are here already. These pages are not written.
            state_slot: the request's slot, if the layout has states. All of it is written, so after a failure
                the request must be computed from its start.
        """
        call, layout = "Receiver.receive", self._layout
        num_tokens = whole_number(call, "num_tokens", num_tokens, 1)
        first, rest = divmod(
            whole_number(call, "num_cached", num_cached, 0, num_tokens - 1), layout._page_size
        )
        if rest:
            raise ValueError(f"{call}: num_cached is {num_cached}, not whole pages of {layout._page_size}")
        ids = layout._pages(call, pages, num_tokens)
        slot = layout._states.check_slot(call, "state_slot", state_slot)
        layout._check_unmoved(call)
        agent, number = self._agent, next(self._numbers)
        transfer = _Incoming(self._wake, ids[first:], slot, layout._mark(call))
        transfer._ticket = Ticket(
            agent.name, agent.metadata, self._place, self._timeout, number, num_tokens, first,
            transfer._pages.tolist(), None if slot is None else layout._states.describe(slot),
        ).encode()  # fmt: skip
        with self._lock:
            if self._busy[ids].any():
                raise ValueError(f"{call}: another transfer still holds page {ids[self._busy[ids]][0]}")
            if slot is not None and slot in self._busy_slots:
                raise ValueError(f"{call}: another transfer still holds slot {slot} of the states")
            self._submit(call, lambda: self._open.update({number: transfer}))
            self._busy[transfer._pages] = True
            self._busy_slots.add(slot)
        return transfer

    def _transfers(self) -> list[Transfer]:
        return list(self._open.values())

    def _hear(self, peer: str, word: str, number: int, *rest: Any) -> None:
        claim = self._claims.get((peer, number))
        if word == "claim":
            self._admit(peer, number, *rest)
        elif word == "renew" and claim:
            claim.heard, claim.asked = time.monotonic(), rest[0]
        elif word == "done" and claim:
            error = claim.transfer.error
            self._agent.tell(peer, "stop" if error else "thanks", number, error)
            self._drop(peer, number)
        elif word == "stopped":
            self._agent.tell(peer, "noted", number)
            if claim:
                claim.transfer._end(f"the sender's rank {claim.rank} gave up: {rest[0]}")
                self._drop(peer, number)

    def _admit(
        self, peer: str, number: int, address: str, ticket: int, rank: int, ranks: int, *times: float
    ) -> None:
        self._agent.connect(peer, address)
        self._run_calls()  # the ticket may be newer than this round
        transfer = self._open.get(ticket)
        if transfer is None or transfer.error:
            self._agent.tell(peer, "stop", number, "the ticket has been used, cancelled or timed out")
            return
        if transfer._ranks is None:
            transfer._ranks, transfer._unclaimed = ranks, writers(ranks, self._layout._place)
        if ranks != transfer._ranks or rank not in transfer._unclaimed:
            self._agent.tell(peer, "stop", number, "the ticket is in use by another transfer")
            return
        transfer._unclaimed.remove(rank)
        transfer._writing += 1
        self._claims[peer, number] = _Claim(transfer, rank, times[0], time.monotonic(), times[1])

    def _drop(self, peer: str, number: int) -> None:
        self._claims.pop((peer, number)).transfer._writing -= 1

    def _advance(self, news: bool) -> float:
        now = time.monotonic()
        if news or now > self._next_review:
            self._next_review = now + IDLE_SECONDS / 2
            for (peer, number), claim in list(self._claims.items()):
                self._review_claim(peer, number, claim, now)
            for number, transfer in list(self._open.items()):
                self._review_transfer(number, transfer, now)
            running = any(transfer.state == "running" for transfer in self._open.values())
            self._pause = _POLL_SECONDS if running else IDLE_SECONDS
        return self._pause

    def _review_claim(self, peer: str, number: int, claim: _Claim, now: float) -> None:
        transfer = claim.transfer
        if now > claim.heard + self._timeout:
            transfer._end(f"the sender's rank {claim.rank} has been silent for {self._timeout:g} s")
        if now > claim.expires:
            self._drop(peer, number)
        elif transfer.error:
            if now > claim.told_to_stop + self._timeout:  # again, in case it has reconnected
                claim.told_to_stop = now
                self._agent.tell(peer, "stop", number, transfer.error)
        elif claim.asked is not None and transfer._has_run(transfer._is_clear):
            self._agent.tell(peer, "grant", number, claim.asked)
            claim.asked = None

    def _review_transfer(self, number: int, transfer: _Incoming, now: float) -> None:
        awaited = transfer._ranks is None or transfer._unclaimed
        if awaited and now > transfer._started + self._timeout:
            who = f"the sender's rank {min(transfer._unclaimed)}" if transfer._unclaimed else "a sender"
            transfer._end(f"the ticket was not presented by {who} within {self._timeout:g} s")
        if not transfer._writing and (transfer.error or not awaited):
            del self._open[number]
            with self._lock, transfer._changed:  # so that no cancel() comes between these
                if transfer.error and transfer._slot is not None:
                    self._layout._states.empty_journals(transfer._slot)
                self._busy[transfer._pages] = False
                self._busy_slots.discard(transfer._slot)
                transfer._held = False
                transfer._end()

    def _lose(self, peer: str, reason: str) -> None:
        for (sender, _), claim in self._claims.items():
            if sender == peer:
                claim.transfer._end(f"the connection to the sender's rank {claim.rank} broke ({reason})")
                last_write = max(claim.heard + claim.lease, time.monotonic())  # a grant runs from its request
                claim.expires = min(claim.expires, last_write + _DRAIN_SECONDS)

    def _shut_down(self) -> None:
        for number, transfer in list(self._open.items()):
            self._review_transfer(number, transfer, time.monotonic())
        if self._open:
            _exposed.append(self._layout)
