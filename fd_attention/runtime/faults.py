"""The flag through which a planner names a sequence with bad metadata."""

import collections
import ctypes
import enum
import itertools
import threading
import weakref
from typing import Any

from fd_attention.runtime import abi
from fd_attention.runtime.kernels import Kernels


@abi.enumeration
class Fault(enum.IntEnum):
    ROWS = 1
    KV_LEN = enum.auto()
    PAST_TABLE = enum.auto()
    PAST_ROPE = enum.auto()
    PAGE_ID = enum.auto()
    KEY_ROWS = enum.auto()
    PAST_TREE = enum.auto()
    UNDESCRIBED = enum.auto()
    SLOT = enum.auto()
    INDEX = enum.auto()
    SHARED_SLOT = enum.auto()
    SCALE = enum.auto()
    STATE_SLOT = enum.auto()
    SHARED_STATE = enum.auto()
    PAST_JOURNAL = enum.auto()
    BLOCK = enum.auto()


_REASONS = {
    Fault.ROWS: "its query rows overlap another sequence's, have a negative count or lie outside the tokens "
    "given (running sums must start at 0 and never decrease)",
    Fault.KV_LEN: "its length in the cache is below its number of new tokens, or above 2**30",
    Fault.PAST_TABLE: "it is longer than its row of block_tables can address",
    Fault.PAST_ROPE: "it is longer than the RoPE table or the layer's max_seqlen or max_model_len, "
    "or has a position outside that table",
    Fault.PAGE_ID: "its row of block_tables holds a page id outside the cache",
    Fault.KEY_ROWS: "its keys lie outside the rows of k and v",
    Fault.PAST_TREE: "it has more new tokens than the tree mask has rows",
    Fault.UNDESCRIBED: "it has rows past the end of the mask offsets, the slots or the positions",
    Fault.SLOT: "it has a slot outside the cache",
    Fault.INDEX: "it has an entry of indices that is neither -1 nor one of its keys, or a "
    "compressed entry with no page in the cache",
    Fault.SHARED_SLOT: "one of its new tokens has the same page and offset as another new token of the step",
    Fault.SCALE: "a tensor of the cache's scales holds a value that is 0, negative, infinite or NaN",
    Fault.STATE_SLOT: "its slot is outside the states",
    Fault.SHARED_STATE: "it has the same slot of the states as another sequence of the step",
    Fault.PAST_JOURNAL: "its cached length is more than its slot has seen, or further back than the journal "
    "reaches (journal.lengths has the bounds)",
    Fault.BLOCK: "its BlockList has an index that is neither -1 nor one of its blocks",
}
# On a GPU, where it is not that the sequence is refused.
_OUTCOMES = {
    Fault.INDEX: "That entry was not touched, and counted as -1; so for any other such entry.",
    Fault.BLOCK: "That block was not read, and counted as -1; so for any other such index.",
    Fault.SHARED_SLOT: "Only one of them was written; so for any other such slot.",
    Fault.SCALE: "Nothing was written to that cache, and what was computed from it is wrong.",
}
_WORDS_PER_BLOCK = 512
_TAG_BITS, _TURN_BITS = 24, 12
_NO_FAULTS = bytes(8 * _WORDS_PER_BLOCK)

_free_mapped_words: collections.deque[int] = collections.deque()
_free_blocks: collections.deque[int] = collections.deque()
_tags = itertools.count()


class FaultFlag:
    """A word of host memory that keeps a fault until it is raised. A GPU writes it through a mapping."""

    def __init__(self, kernels: Kernels, device_number: int) -> None:
        self.tag = next(_tags) % (1 << _TAG_BITS)
        self._on_gpu = bool(kernels.arch)
        if self._on_gpu:
            word = _take_mapped_word(kernels, device_number)
            self._word = ctypes.c_uint64.from_address(word)
            self._word.value = 0
            self._release: weakref.finalize[..., Any] = weakref.finalize(
                self, _free_mapped_words.append, word
            )
        else:
            self._word = ctypes.c_uint64()
        self.address = ctypes.addressof(self._word)

    def keep_for_replays(self) -> None:
        """Never hand this word to another owner: a CUDA graph may write it after this object is gone."""
        self._release.detach()

    @property
    def is_set(self) -> bool:
        return bool(self._word.value)

    def clear(self) -> None:
        self._word.value = 0

    def raise_if_set(self, call: str) -> None:
        word = self._word.value
        if not word:
            return
        self.clear()
        if word >> 40 == self.tag:
            raise _error(call, word, self._on_gpu)


class ThreadFlag(FaultFlag):
    """A GPU's flag that outlives its owner: raise_pending() finds it on the thread that made it."""

    def __init__(self, kernels: Kernels, device_number: int) -> None:
        self._ring = ring = _thread.ring = _thread.ring or _Ring(kernels, device_number)
        turn = next(ring.turns)
        self.tag = ring.number << _TURN_BITS | turn % (1 << _TURN_BITS)
        self.address = ctypes.addressof(ring.words) + 8 * (turn % _WORDS_PER_BLOCK)
        self._word, self._on_gpu, self._release = (
            ctypes.c_uint64.from_address(self.address),
            True,
            ring.release,
        )

    def raise_if_set(self, call: str) -> None:
        if self._word.value >> 40 == self.tag:  # another batch's is left for raise_pending()
            super().raise_if_set(call)


class _Ring:
    """A thread's words, which its flags take in turn."""

    def __init__(self, kernels: Kernels, device_number: int) -> None:
        block = _take_block(kernels, device_number)
        ctypes.memset(block, 0, len(_NO_FAULTS))
        self.words = (ctypes.c_uint64 * _WORDS_PER_BLOCK).from_address(block)
        self.number, self.turns = next(_tags) % (1 << _TAG_BITS - _TURN_BITS), itertools.count()
        self.release = weakref.finalize(self, _free_blocks.append, block)


class _Thread(threading.local):
    ring: _Ring | None = None


_thread = _Thread()


def raise_pending(call: str) -> None:
    """Raises ValueError, once, for what a GPU has so far refused in this thread's batches."""
    ring = _thread.ring
    if ring is None or bytes(ring.words) == _NO_FAULTS:
        return
    found = {index: word for index, word in enumerate(ring.words) if word}
    for index in found:
        ring.words[index] = 0
    for word in found.values():
        if word >> 40 + _TURN_BITS == ring.number:
            raise _error(f"{call}, in an earlier step", word, True)


def _error(call: str, word: int, on_gpu: bool) -> ValueError:
    fault = Fault(word >> 32 & 0xFF)
    refused = "Its tokens were not written and its output rows are 0; so for any other such sequence."
    outcome = _OUTCOMES.get(fault, refused) if on_gpu else "Nothing was written."
    subject = "" if fault is Fault.SCALE else f"sequence {word & 0xFFFFFFFF} has bad metadata: "
    return ValueError(f"{call}: {subject}{_REASONS[fault]}. {outcome}")


def _take_block(kernels: Kernels, device_number: int) -> int:
    try:
        return _free_blocks.popleft()
    except IndexError:
        return kernels.host_words(device_number, _WORDS_PER_BLOCK)


def _take_mapped_word(kernels: Kernels, device_number: int) -> int:
    try:
        return _free_mapped_words.popleft()
    except IndexError:
        block = _take_block(kernels, device_number)
        _free_mapped_words.extend(range(block + 8, block + 8 * _WORDS_PER_BLOCK, 8))
        return block
