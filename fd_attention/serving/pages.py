"""Sequences, and the pool that gives them pages."""

import collections
import hashlib
import threading
from array import array
from collections.abc import Iterable
from typing import Any

from fd_attention.core.checks import whole_number
from fd_attention.core.layout import check_page_size

# Around every change to a pool; one with a lock of its own could not be copied. A finaliser may re-enter it.
pool_lock = threading.RLock()


class OutOfPagesError(RuntimeError):
    """PagePool.reserve() found too few free pages, and changed nothing.

    Attributes:
        fits_alone: whether the sequence will fit once others are released. If not, waiting cannot help.
    """

    def __init__(self, message: str, fits_alone: bool = True) -> None:
        super().__init__(message)
        self.fits_alone = fits_alone


class PagedSequence:
    """A request's tokens, and how many of them have their keys and values in the cache.

    Args:
        token_ids: the prompt, at least one token.
        salt: names what decides the keys besides the tokens, such as an adapter. Only sequences of one salt
            share pages.
    """

    def __init__(self, token_ids: Iterable[int], *, salt: str | bytes | None = None) -> None:
        if not isinstance(token_ids, Iterable) or isinstance(token_ids, str):
            raise TypeError(f"PagedSequence: token_ids must be whole numbers, not {type(token_ids).__name__}")
        self._tokens = array("q", (whole_number("PagedSequence", "a token id", t, 0) for t in token_ids))
        if not self._tokens:
            raise ValueError("PagedSequence: token_ids is empty, but a prompt needs at least one token")
        self._pool: PagePool | None = None
        self._pages: list[int] = []
        self._digests: list[bytes] = []  # of the first full pages; each covers all the tokens before it too
        self._num_cached = 0
        self._prefill_end = 0  # the length when it last got its first pages
        self._version = 0  # changes when a Step that holds this sequence goes stale
        self._salts = {} if salt is None else {0: _hashed("PagedSequence", salt)}  # by start
        self._is_stray = False  # a copy of a sequence that held pages

    def __getstate__(self) -> dict[str, Any]:
        """For copies and pickles. The pool counts one holder, so the pages stay with the original."""
        return vars(self) | {
            "_tokens": self._tokens[:], "_salts": dict(self._salts),
            "_pool": None, "_pages": [], "_digests": [], "_num_cached": 0, "_version": self._version + 1,
            "_is_stray": self._is_stray or bool(self._pages),
        }  # fmt: skip

    def __len__(self) -> int:
        return len(self._tokens)

    def __repr__(self) -> str:
        return f"<PagedSequence: {len(self)} tokens, {self._num_cached} cached, {len(self._pages)} pages>"

    @property
    def token_ids(self) -> list[int]:
        """A copy of the prompt and of what was appended."""
        return self._tokens.tolist()

    @property
    def pages(self) -> list[int]:
        """A copy of its page ids, in order."""
        return list(self._pages)

    @property
    def num_cached(self) -> int:
        """Tokens in the cache, whether computed for this sequence or reused."""
        return self._num_cached

    @property
    def num_pending(self) -> int:
        """Tokens that the model has yet to see."""
        return len(self) - self._num_cached

    def append(self, token_id: int) -> None:
        """Adds a token. Call PagePool.reserve() again before its step."""
        self._tokens.append(whole_number("PagedSequence.append", "token_id", token_id, 0))

    def add_salt(self, salt: str | bytes, start: int) -> None:
        """Salts the tokens from position `start` on, as for an image there. Earlier pages stay shared.

        `start` may be len(self), for what is appended next, but no token from it on may be cached yet.
        """
        call = "PagedSequence.add_salt"
        hashed, start = _hashed(call, salt), whole_number(call, "start", start, 0, len(self))
        if start < self._num_cached:
            raise ValueError(
                f"{call}: start is {start}, but {self._num_cached} tokens are cached already, without this "
                "salt; add it before PagePool.reserve()"
            )
        self._salts[start] = self._salts.get(start, b"") + hashed

    def _check_original(self, subject: str) -> None:
        if self._is_stray:
            raise ValueError(
                f"{subject} is a copy of a sequence that held pages, which stay with the original; "
                "use that, or make a new PagedSequence from the token_ids"
            )


def _hashed(call: str, salt: Any) -> bytes:
    if not isinstance(salt, str | bytes):
        raise TypeError(f"{call}: salt must be str or bytes, not {type(salt).__name__}")
    tagged = b"b" + salt if isinstance(salt, bytes) else b"s" + salt.encode(errors="surrogatepass")
    return hashlib.sha256(tagged).digest()


class PagePool:
    """Hands out the page ids of a KV cache. It holds no tensor, and one pool serves all layers of one model.

    A full page that has been computed is shared by the sequences that start with the same tokens and salts.
    It stays on offer after its last holder is released, until its space is needed. Threads may share a pool.

    Args:
        num_pages, page_size: as in the cache's shape, [num_pages, kv_heads, page_size, head_dim].
        prefix_reuse: whether sequences share pages.
    """

    def __init__(self, num_pages: int, page_size: int, *, prefix_reuse: bool = True) -> None:
        self._num_pages = whole_number("PagePool", "num_pages", num_pages, 1)
        self._page_size = whole_number("PagePool", "page_size", page_size, 1)
        check_page_size("PagePool: the pool", self._page_size)
        if not isinstance(prefix_reuse, bool):
            raise TypeError(f"PagePool: prefix_reuse must be a bool, not {type(prefix_reuse).__name__}")
        self._prefix_reuse = prefix_reuse
        # Every page is in exactly one of these three.
        self._holders: collections.Counter[int] = collections.Counter()
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()  # reusable, oldest first
        self._blank = array("i", reversed(range(self._num_pages)))
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    def __repr__(self) -> str:
        return f"<PagePool: {self.num_free} of {self._num_pages} pages of {self._page_size} tokens free>"

    @property
    def num_pages(self) -> int:
        return self._num_pages

    @property
    def page_size(self) -> int:
        return self._page_size

    @property
    def num_free(self) -> int:
        """Pages that no sequence holds, those still on offer as a prefix included."""
        return self._num_pages - len(self._holders)

    def reserve(self, sequence: PagedSequence) -> int:
        """Gives the sequence pages for all its tokens, and returns how many tokens this call found cached.

        A sequence with no pages yet reuses the longest computed prefix, but never its last token, whose
        logits the caller needs. Raises OutOfPagesError, having changed nothing, if too few pages are free.
        """
        with pool_lock:
            self._check("PagePool.reserve", sequence)
            return self._reserve(sequence)

    def release(self, sequence: PagedSequence) -> None:
        """Takes back the sequence's pages, if it has any. It keeps its tokens, so reserve() can resume it."""
        with pool_lock:
            self._check("PagePool.release", sequence)
            self._release(sequence)

    def _reserve(self, sequence: PagedSequence) -> int:
        total = -(-len(sequence) // self._page_size)
        if total == len(sequence._pages):
            return 0
        digests = [] if sequence._pages else self._cached_prefix(sequence)
        shared = [self._page_of[digest] for digest in digests]
        fresh = total - len(sequence._pages) - len(shared)
        needed = fresh + sum(page in self._idle for page in shared)
        if needed > self.num_free:
            raise self._shortage(sequence, total, needed)

        if not sequence._pages:
            sequence._pool, sequence._digests = self, digests
            sequence._num_cached, sequence._prefill_end = len(shared) * self._page_size, len(sequence)
        for page in shared:  # first, so that none of them is evicted below
            self._idle.pop(page, None)
        pages = shared + [self._take() for _ in range(fresh)]
        self._holders.update(pages)
        sequence._pages += pages
        return len(shared) * self._page_size

    def _release(self, sequence: PagedSequence) -> None:
        for page in reversed(sequence._pages):  # the end is evicted first: it is useless without the start
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._digest_of:
                self._idle[page] = None
            else:
                self._blank.append(page)
        sequence._pool, sequence._pages, sequence._digests, sequence._num_cached = None, [], [], 0
        sequence._version += 1

    def _advance(self, sequence: PagedSequence, count: int) -> None:
        """Records that `count` more tokens are in the cache, and offers the pages that they filled."""
        sequence._num_cached += count
        sequence._version += 1
        while self._prefix_reuse and len(sequence._digests) < sequence._num_cached // self._page_size:
            page, digest = sequence._pages[len(sequence._digests)], self._digest(sequence, sequence._digests)
            sequence._digests.append(digest)
            if digest not in self._page_of:  # another sequence may have computed the same page meanwhile
                self._page_of[digest], self._digest_of[page] = page, digest

    def _digest(self, sequence: PagedSequence, earlier: list[bytes]) -> bytes:
        """Names the page after `earlier`. The hash is cryptographic, as a collision would leak a prompt."""
        start = len(earlier) * self._page_size
        end = start + self._page_size
        salts = sorted(item for item in sequence._salts.items() if start <= item[0] < end)
        parent = earlier[-1] if earlier else bytes(32)
        return hashlib.sha256(parent + sequence._tokens[start:end].tobytes() + repr(salts).encode()).digest()

    def _cached_prefix(self, sequence: PagedSequence) -> list[bytes]:
        digests: list[bytes] = []
        for _ in range((len(sequence) - 1) // self._page_size):
            digest = self._digest(sequence, digests)
            if digest not in self._page_of:
                break
            digests.append(digest)
        return digests

    def _take(self) -> int:
        if self._blank:
            return self._blank.pop()
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._digest_of.pop(page)]
        return page

    def _shortage(self, sequence: PagedSequence, total: int, needed: int) -> OutOfPagesError:
        subject = f"PagePool.reserve: a sequence of {len(sequence)} tokens needs"
        if total > self._num_pages:
            return OutOfPagesError(
                f"{subject} {total} pages of {self._page_size}, but the whole pool has {self._num_pages}; "
                "it can never fit",
                fits_alone=False,
            )
        return OutOfPagesError(
            f"{subject} {needed} more of the {self._num_pages} pages, but has {self.num_free} free to take; "
            "release another sequence and try again"
        )

    def _check(self, call: str, sequence: Any) -> None:
        if not isinstance(sequence, PagedSequence):
            raise TypeError(f"{call}: sequence must be a PagedSequence, not {type(sequence).__name__}")
        sequence._check_original(f"{call}: the sequence")
        if sequence._pool not in (None, self):
            raise ValueError(f"{call}: the sequence holds pages of another pool; release it there first")
