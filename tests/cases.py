"""Steps with random data and NaN wherever nothing should be read, and the checks of their results.

A sequence is written (cached, new). On a GPU each dtype and pair of head sizes, rounded up to 64, is a
kernel to compile, so tests that run there keep to GPU_KERNELS.
"""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import reference
from devices import BF16, FP16

import fd_attention as fda

GPU_KERNELS = [
    *((BF16, *dims) for dims in [(64, 64), (128, 128), (192, 128), (192, 192), (256, 256), (64, 128)]),
    *((FP16, dim, dim) for dim in (64, 128, 256)),
]
# A prompt, decodes, a chunk that crosses pages and tiles, an empty slot, a draft and a one-token prompt.
MIXED = [(0, 37), (200, 1), (70, 75), (0, 0), (129, 4), (63, 1), (0, 1)]
DECODES = [(5, 1), (63, 1), (64, 1), (300, 1)]
FLOAT32_ARITHMETIC = 2.0**-17  # 128 roundings, for dot products, exponentials and long sums


class Step:
    """Lengths and shuffled pages. The first sequence owns page 0, where a stray write would land."""

    def __init__(self, lengths, page_size=64, *, tokens=None, width=None, num_pages=None, seed=0):
        self.lengths, self.page_size, self.seed = list(lengths), page_size, seed
        self.cached, self.new = np.array(self.lengths, np.int32).reshape(-1, 2).T
        self.cu_seqlens_q = np.cumsum([0, *self.new]).astype(np.int32)
        self.kv_lens = self.cached + self.new
        self.tokens = int(self.cu_seqlens_q[-1]) if tokens is None else tokens
        counts = -(-self.kv_lens // page_size)
        self.num_pages = num_pages or int(counts.sum()) + 3
        order = np.append(0, 1 + np.random.default_rng(seed).permutation(self.num_pages - 1))
        self.pages = np.full((len(counts), width or counts.max(initial=0) + 2), -1, np.int32)
        self.pages[np.arange(self.pages.shape[1]) < counts[:, None]] = order[: counts.sum()]
        self.block_tables = self.pages.copy()  # what the product is given; a test may spoil it
        self.refused = set()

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
        """A cache that holds only the earlier tokens that some row sees."""
        cache = np.full((self.num_pages, kv_heads, self.page_size, dim), unused, dtype)
        first = self.first_seen(window)
        for seq in np.flatnonzero(self.cached):
            pages, offsets = self.slots(seq, np.arange(first[seq], self.cached[seq]))
            cache[pages, :, offsets] = rng.standard_normal((len(pages), kv_heads, dim), np.float32).astype(
                dtype
            )
        return cache

    def written(self, cache, new_rows):
        rows, _, pages, offsets = self.new_tokens()
        cache = cache.copy()
        cache[pages, :, offsets] = new_rows[rows]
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


def bits(array):
    return array.view(f"u{array.itemsize}")


def rounding(dtype):
    """The largest relative error of one rounding."""
    return float(ml_dtypes.finfo(dtype).eps) / 2


def assert_same_bits(got, want, what="the result"):
    __tracebackhide__ = True
    assert (got.shape, got.dtype) == (want.shape, want.dtype), what
    differs = bits(got) != bits(want)
    if differs.any():
        at = tuple(np.argwhere(differs)[0].tolist())
        raise AssertionError(
            f"{what}: {differs.sum()} elements differ, first at {at}: {got[at]}, not {want[at]}"
        )


def assert_cache(name, got, want, step, excused=False):
    __tracebackhide__ = True
    differs = (bits(got) != bits(want)) & ~np.bool_(excused)
    if differs.any():
        page, head, offset, channel = at = tuple(np.argwhere(differs)[0].tolist())
        raise AssertionError(
            f"{name}: {differs.sum()} wrong elements in {differs.any(-1).sum()} rows, first on page {page}, "
            f"head {head}, offset {offset}, channel {channel}, which is {step.locate_slot(page, offset)}: "
            f"{got[at]}, not {want[at]}. {step}"
        )


def _assert_rows_within(name, error, bound, got, want, step):
    """Fails with the worst row, and with the tokens, heads and sequences that the failures cover."""
    __tracebackhide__ = True
    bad = ~(error <= bound)
    if not bad.any():
        return
    excess = np.nan_to_num(error / bound, nan=np.inf, posinf=np.inf)
    row, head = np.unravel_index(excess.argmax(), excess.shape)
    rows = np.flatnonzero(bad.any(1))
    seqs = np.unique(np.searchsorted(step.cu_seqlens_q, rows, "right") - 1)
    got_row, want_row = np.atleast_1d(got[row, head]), np.atleast_1d(want[row, head])
    channels = np.flatnonzero(~(abs(got_row - want_row) <= 4 * bound[row, head] / len(got_row) ** 0.5))
    with np.printoptions(threshold=24, edgeitems=8, precision=4, linewidth=200):
        raise AssertionError(
            f"{name}: {bad.sum()} of {bad.size} rows are wrong ({np.isnan(error).sum()} NaN). The worst is "
            f"head {head} of {step.locate_row(row)}: error {error[row, head]:.3g}, "
            f"{excess[row, head]:.3g} times its bound.\nshape {got.shape}; {step}\n"
            f"wrong sequences {seqs}, rows {rows}, heads {np.flatnonzero(bad.any(0))}\n"
            f"worst row: channels {channels}, got {got_row[:6]}, want {want_row[:6]}"
        )


def assert_output(out, want, step, roundings=1):
    """Every row is within one rounding of the output, plus `roundings` of each softmax weight.

    That is about 0.008 of a random row's norm in bfloat16. One wrong key in 300 moves a row by about 0.05.
    """
    __tracebackhide__ = True
    assert out.shape == want.out.shape
    unit = rounding(out.dtype) + FLOAT32_ARITHMETIC
    underflow = max(float(ml_dtypes.finfo(out.dtype).smallest_subnormal), 1e-36) * out.shape[-1] ** 0.5
    bound = unit * (np.linalg.norm(want.out, axis=-1) + roundings * want.spread) + underflow
    bound[np.isinf(want.lse)] = 1e-300  # padding is exactly 0
    got = out.astype(np.float64)
    _assert_rows_within("out", np.linalg.norm(got - want.out, axis=-1), bound, got, want.out, step)


def assert_lse(lse, want, step):
    __tracebackhide__ = True
    assert (lse.shape, lse.dtype) == (want.lse.shape, np.float32)
    finite = np.where(np.isinf(want.lse), 0, want.lse)
    error = np.where(lse == want.lse, 0, abs(lse - finite))
    _assert_rows_within("lse", error, FLOAT32_ARITHMETIC * (4 + abs(finite)), lse, want.lse, step)


class Case:
    """One layer's inputs for one step, as NumPy arrays that a test may edit before it runs them."""

    def __init__(self, step, heads=(8, 2), dim=128, v_dim=None, dtype=BF16, unused=np.nan, **options):
        self.step = step = step if isinstance(step, Step) else Step(step)
        self.options = options
        rng = np.random.default_rng(step.seed)
        v_dim, window = v_dim or dim, options.get("window")
        self.q = step.random_rows(rng, (heads[0], dim), dtype, unused)
        self.k = step.random_rows(rng, (heads[1], dim), dtype, unused)
        self.v = step.random_rows(rng, (heads[1], v_dim), dtype, unused)
        self.key_cache = step.random_history(rng, heads[1], dim, dtype, window, unused)
        self.value_cache = step.random_history(rng, heads[1], v_dim, dtype, window, unused)

    def fill(self, name, value):
        """Sets every element of q, or of the old and new k or v."""
        for field in {"q": ["q"], "k": ["k", "key_cache"], "v": ["v", "value_cache"]}[name]:
            array = getattr(self, field)
            array[~np.isnan(array)] = value

    def arrays(self):
        arrays = {name: getattr(self, name) for name in ("q", "k", "v", "key_cache", "value_cache")}
        arrays |= {name: getattr(self.step, name) for name in ("cu_seqlens_q", "kv_lens", "block_tables")}
        return arrays | {name: x for name, x in self.options.items() if isinstance(x, np.ndarray)}

    def upload(self, device):
        return SimpleNamespace(**{name: device.tensor(array) for name, array in self.arrays().items()})

    def load_into(self, device, tensors):
        for name, array in self.arrays().items():
            device.assign(getattr(tensors, name), array)

    def launch(self, tensors, batch=None, **extra):
        """Writes, then attends. Returns tensors (out, lse)."""
        t, batch = tensors, batch or batch_of(tensors)
        options = {name: getattr(t, name, value) for name, value in self.options.items()}
        fda.write_cache(t.k, t.v, t.key_cache, t.value_cache, batch)
        return fda.paged_attention(
            t.q, t.key_cache, t.value_cache, batch, return_lse=True, **options, **extra
        )

    def caches_after(self):
        return self.step.written(self.key_cache, self.k), self.step.written(self.value_cache, self.v)

    def verify(self, device, tensors, results):
        """Checks both caches, the output and the log-sum-exp."""
        __tracebackhide__ = True
        caches = self.caches_after()
        for name, cache in zip(("key_cache", "value_cache"), caches, strict=True):
            assert_cache(name, device.numpy(getattr(tensors, name)), cache, self.step)
        out, lse = map(device.numpy, results)
        assert out.dtype == self.q.dtype
        want = reference.attention(self.q, *caches, self.step, **self.options)
        assert_output(out, want, self.step)
        assert_lse(lse, want, self.step)
        return SimpleNamespace(out=out, lse=lse, want=want)

    def check(self, device):
        """Runs the case and verifies it."""
        __tracebackhide__ = True
        tensors = self.upload(device)
        batch = batch_of(tensors)
        results = self.launch(tensors, batch)
        device.synchronize()
        batch.check()
        return self.verify(device, tensors, results)


def batch_of(tensors):
    return fda.Batch(tensors.cu_seqlens_q, tensors.kv_lens, tensors.block_tables)


def random_sinks(heads, dtype=np.float32, mean=3.0):
    return np.random.default_rng(1).normal(mean, 2, heads).astype(dtype)
