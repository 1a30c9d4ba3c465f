"""Steps with random data, and NaN wherever nothing should be read. A sequence is written (cached, new)."""

import numpy as np
from quantisation import FP8, Cache

SMALL_STEP = "bench 3x1:100 1x20:40 --heads 4 --kv-heads 2 --head-dim 32 --page-size 16 --cpu --repeats 1"
# A prompt, decodes, a chunk that crosses pages and tiles, an empty slot, a draft and a one-token prompt.
MIXED = [(0, 37), (200, 1), (70, 75), (0, 0), (129, 4), (63, 1), (0, 1)]
DECODES = [(5, 1), (63, 1), (64, 1), (300, 1)]


class Step:
    """Lengths and shuffled pages. The first sequence owns page 0, where a stray write would land.

    Up to `drafts` tokens after a history are a decode, to which a tree applies. Others are a prompt.

    `shared` lists (members, keys), where `keys` is a count or a range. Each member in turn takes the first
    one's pages for those keys, as far as both have them wholly cached.
    """

    def __init__(
        self, lengths, page_size=64, *, tokens=None, width=None, num_pages=None, seed=0, drafts=4, shared=()
    ):
        self.lengths, self.page_size, self.seed = list(lengths), page_size, seed
        self.cached, self.new = np.array(self.lengths, np.int32).reshape(-1, 2).T.copy()
        self.cu_seqlens_q = np.cumsum([0, *self.new]).astype(np.int32)
        self.kv_lens = self.cached + self.new
        self.prompt = np.where((self.cached == 0) | (self.new > drafts), self.new, 0).astype(np.int32)
        self.tokens = int(self.cu_seqlens_q[-1]) if tokens is None else tokens
        counts = -(-self.kv_lens // page_size)
        self.pages = np.full((len(counts), width or counts.max(initial=0) + 2), -1, np.int32)
        held = np.arange(self.pages.shape[1]) < counts[:, None]
        self.pages[held] = np.arange(counts.sum())
        for members, keys in shared:
            self._share(members, keys if isinstance(keys, range) else range(keys))
        distinct, numbers = np.unique(self.pages[held], return_inverse=True)
        self.num_pages = num_pages or len(distinct) + 3
        order = np.append(0, 1 + np.random.default_rng(seed).permutation(self.num_pages - 1))
        self.pages[held] = order[numbers]
        self.block_tables = self.pages.copy()  # what the product is given; a test may spoil it
        self.refused = set()

    def _share(self, members, keys):
        for seq in members:
            end = min(keys.stop, self.cached[members[0]], self.cached[seq])
            entries = slice(keys.start // self.page_size, end // self.page_size)
            self.pages[seq, entries] = self.pages[members[0], entries]

    @classmethod
    def of(cls, step):
        """A Step as it is, or one with these lengths."""
        return step if isinstance(step, cls) else cls(step)

    def __str__(self):
        shown = " ".join(f"{cached}+{new}" for cached, new in self.lengths[:12])
        return f"{len(self.lengths)} sequences ({shown}), {self.tokens} rows, pages of {self.page_size}"

    def live(self):
        return [seq for seq in np.flatnonzero(self.new) if seq not in self.refused]

    def rows(self, seq):
        return slice(*self.cu_seqlens_q[seq : seq + 2])

    def slots(self, seq, positions):
        return self.pages[seq, positions // self.page_size], positions % self.page_size

    def new_tokens(self):
        """The row, position, page and offset of each token that the step writes."""
        seqs = np.repeat(np.arange(len(self.new)), self.new)
        rows = np.flatnonzero(~np.isin(seqs, list(self.refused)))
        positions = self.cached[seqs[rows]] + rows - self.cu_seqlens_q[seqs[rows]]
        return rows, positions, *self.slots(seqs[rows], positions)

    def first_seen(self, window):
        return np.maximum(self.cached + 1 - window, 0) if window else np.zeros_like(self.cached)

    def expire(self, window):
        """Drops the table entries that lie wholly behind the window."""
        entries = np.arange(self.pages.shape[1])
        self.block_tables[entries < self.first_seen(window)[:, None] // self.page_size] = -1

    def random_rows(self, rng, shape, dtype, unused=np.nan):
        rows = rng.standard_normal((self.tokens, *shape), np.float32).astype(dtype)
        rows[self.cu_seqlens_q[-1] :] = unused
        return rows

    def random_history(self, rng, kv_heads, dim, dtype, window=None, unused=np.nan):
        """An unquantised cache that holds only the earlier tokens that some row sees."""
        cache = blank_cache("plain", (self.num_pages, kv_heads, self.page_size, dim), dtype, unused=unused)
        return self.fill_history(rng, cache, dtype, window).data

    def fill_history(self, rng, cache, dtype, window=None, size=1):
        """Stores in a Cache the earlier tokens that some row sees, at random, and returns it."""
        first, (_, kv_heads, _, width) = self.first_seen(window), cache.data.shape
        is_filled = np.zeros((self.num_pages, self.page_size), bool)
        for seq in np.flatnonzero(self.cached > 0):
            slots = self.slots(seq, np.arange(first[seq], self.cached[seq]))
            pages, offsets = (x[~is_filled[slots]] for x in slots)
            is_filled[slots] = True
            x = rng.standard_normal((len(pages), kv_heads, width << (cache.format == "int4")), np.float32)
            if cache.format == "fp8_by_token":  # so that a neighbour's scale is far off
                x *= rng.uniform(0.4, 1.4, (len(pages), kv_heads, 1))
            cache.store(pages, offsets, (x * size).astype(dtype))
        return cache

    def written(self, cache, new_rows):
        """A copy of a Cache or of an unquantised array, with the step's tokens."""
        rows, _, pages, offsets = self.new_tokens()
        cache = cache.copy()
        (cache if isinstance(cache, Cache) else Cache("plain", cache)).store(pages, offsets, new_rows[rows])
        return cache

    def locate_row(self, row):
        seq = int(np.searchsorted(self.cu_seqlens_q, row, "right")) - 1
        if seq == len(self.lengths):
            return f"padding row {row}"
        cached, new = self.lengths[seq]
        state = ", refused" * (seq in self.refused)
        return f"row {row}: token {row - self.cu_seqlens_q[seq]} of sequence {seq} ({cached}+{new}{state})"

    def locate_slot(self, page, offset):
        for seq, entry in np.argwhere(self.pages == page):
            cached, new = self.lengths[seq]
            return f"position {entry * self.page_size + offset} of sequence {seq} ({cached}+{new})"
        return "no sequence's page"


def blank_cache(format, shape, dtype, *, scale_dtype=None, stock=False, size=1, unused=np.nan, seed=0):
    """A Cache of [pages, kv_heads, page_size, dim] full of `unused`, or the worst bytes in its place.

    Its random scales suit normal values times `size`, and clamp the largest. They have `scale_dtype`, or the
    model's. A `stock` cache is FastDeploy's: uint8, and written with multipliers.
    """
    if format == "plain":
        return Cache(format, np.full(shape, unused, dtype))
    rng, scale_dtype, (_, kv_heads, _, dim) = np.random.default_rng(seed), scale_dtype or dtype, shape
    byte = 0xFF if np.isnan(unused) else 0x7E if unused else 0
    data = np.full((*shape[:3], dim >> (format == "int4")), byte, np.uint8)
    if format.startswith("fp8") and not stock:
        data = data.view(FP8)
    if format == "fp8_by_token":
        return Cache(format, data, np.full(shape[:3], unused, scale_dtype))
    count = kv_heads * dim if format in ("int8_by_channel", "int4") else kv_heads
    scale = size * 2 ** rng.uniform(1, 3, count) / {"fp8": 448, "int4": 10}.get(format, 127)
    write = (1 / scale).astype(scale_dtype) if stock else None
    zero = rng.uniform(-2, 2, count).astype(scale_dtype) if format == "int4" else None
    return Cache(format, data, scale.astype(scale_dtype), write, zero)
