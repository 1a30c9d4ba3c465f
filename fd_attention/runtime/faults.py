"""The flag through which a planner names a sequence with bad metadata."""

import collections
import ctypes
import itertools
import weakref

from fd_attention.runtime import native
from fd_attention.runtime.kernels import Kernels

_BAD_INDEX = "it has an entry of indices that is neither -1 nor one of its keys"
# In the order of Fault in custom_ops/rules/plan.h.
_REASONS = (
    "",
    "its query rows overlap another sequence's, have a negative count or lie outside the tokens given "
    "(running sums must start at 0 and never decrease)",
    "its length in the cache is below its number of new tokens, or above 2**30",
    "it is longer than its row of block_tables can address",
    "it is longer than the RoPE table or the layer's max_seqlen or max_model_len, "
    "or has a position outside that table",
    "its row of block_tables holds a page id outside the cache",
    "its keys lie outside the rows of k and v",
    "it has more new tokens than the tree mask has rows",
    "it has rows past the end of the mask offsets, the slots or the positions",
    "it has a slot outside the cache",
    _BAD_INDEX,
)
_WORDS_PER_BLOCK = 512
_TAG_BITS = 24

_free_mapped_words: collections.deque[int] = collections.deque()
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
            self._release = weakref.finalize(self, _free_mapped_words.append, word)
        else:
            self._word = ctypes.c_uint64()
        self.address = ctypes.addressof(self._word)

    def keep_for_replays(self) -> None:
        """Never hand this word to another owner: a CUDA graph may write it after this object is gone."""
        self._release.detach()

    @property
    def is_set(self) -> bool:
        return bool(self._word.value)

    def raise_if_set(self, call: str) -> None:
        word = self._word.value
        if not word:
            return
        self._word.value = 0
        if word >> 40 == self.tag:
            reason = _REASONS[word >> 32 & 0xFF]
            outcome = "Its tokens were not written and its output rows are 0; so for any other such sequence."
            if not self._on_gpu:
                outcome = "Nothing was written."
            elif reason is _BAD_INDEX:
                outcome = "That entry was not read and counted as -1; so for any other such entry."
            raise ValueError(f"{call}: sequence {word & 0xFFFFFFFF} has bad metadata: {reason}. {outcome}")


def _take_mapped_word(kernels: Kernels, device_number: int) -> int:
    try:
        return _free_mapped_words.popleft()
    except IndexError:
        block = native.binding().mapped_words(kernels.mapped_words, device_number, _WORDS_PER_BLOCK)
        _free_mapped_words.extend(range(block + 8, block + 8 * _WORDS_PER_BLOCK, 8))
        return block
