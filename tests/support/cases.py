"""Steps with random data and NaN wherever nothing should be read, and the checks of their results.

A sequence is written (cached, new). On a GPU each variant is a kernel to compile, so tests that run there
keep to GPU_VARIANTS, whose head sizes also serve the smaller ones down to the next multiple of 64.
"""

import copy
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import reference
from devices import BF16, FP16
from quantisation import FP8, QUANTISED, Cache

import fd_attention as fda
from fd_attention.core.batch import Batch
from fd_attention.core.checks import Caller, split_scale
from fd_attention.core.plan import Lengths, LengthsForm, Metadata
from fd_attention.core.steps import Faults
from fd_attention.operators.attention import operators
from fd_attention.operators.attention.kernels import Variant
from fd_attention.operators.attention.operands import Operands, Options

GPU_KERNELS = [  # with a plain cache and no further option
    *((BF16, *dims) for dims in [(64, 64), (128, 128), (192, 128), (192, 192), (256, 256), (64, 128)]),
    *((FP16, dim, dim) for dim in (64, 128, 256)),
]
GPU_VARIANTS = [
    *(Variant(dtype.name, *dims) for dtype, *dims in GPU_KERNELS),
    Variant("bfloat16", 128, 128, adjusts=True),
    *(Variant("bfloat16", 128, 128, format, adjusts=on) for format in QUANTISED for on in (False, True)),
    Variant("bfloat16", 128, 128, invariant=True),
    Variant("bfloat16", 128, 128, invariant=True, adjusts=True),
    Variant("bfloat16", 128, 128, "fp8_by_token", invariant=True),
    Variant("bfloat16", 128, 128, "int4", invariant=True, adjusts=True),
    Variant("float16", 64, 64, "int8_by_channel", adjusts=True),
    Variant("float16", 64, 64, "fp8"),
    Variant("float16", 64, 64, "int4"),
    Variant("float16", 64, 64, "fp8_by_token", invariant=True, adjusts=True),
    Variant("bfloat16", 64, 64, invariant=True, adjusts=True),
    Variant("bfloat16", 256, 256, "fp8"),
    Variant("bfloat16", 256, 256, "fp8_by_token"),  # on Hopper, the one with a single buffer for V
    Variant("bfloat16", 192, 192, "int4"),
    Variant("bfloat16", 256, 256, invariant=True, adjusts=True),
    Variant("bfloat16", 192, 128, "fp8_by_token", adjusts=True),
    Variant("float16", 256, 256, "int8", invariant=True),
]
GPU_SPARSE_VARIANTS = [
    Variant(*fields, blocks=True)
    for fields in [
        ("bfloat16", 128, 128),
        ("bfloat16", 128, 128, "plain", True),
        ("float16", 64, 64, "plain", False, True),
        ("bfloat16", 128, 128, "plain", False, True),
        ("bfloat16", 128, 128, "fp8"),
        ("bfloat16", 128, 128, "fp8_by_token"),
        ("float16", 64, 64, "int8", True, True),
        ("bfloat16", 256, 256, "int8_by_channel"),
        ("float16", 64, 64, "int4"),
    ]
]
SMALL_STEP = "bench 3x1:100 1x20:40 --heads 4 --kv-heads 2 --head-dim 32 --page-size 16 --cpu --repeats 1"
# A prompt, decodes, a chunk that crosses pages and tiles, an empty slot, a draft and a one-token prompt.
MIXED = [(0, 37), (200, 1), (70, 75), (0, 0), (129, 4), (63, 1), (0, 1)]
DECODES = [(5, 1), (63, 1), (64, 1), (300, 1)]
FLOAT32_ARITHMETIC = 2.0**-17  # 128 roundings, for dot products, exponentials and long sums
CALLER = Caller("adapter")


class Step:
    """Lengths and shuffled pages. The first sequence owns page 0, where a stray write would land.

    Up to `drafts` tokens after a history are a decode, to which a tree applies. Others are a prompt.
    """

    def __init__(self, lengths, page_size=64, *, tokens=None, width=None, num_pages=None, seed=0, drafts=4):
        self.lengths, self.page_size, self.seed = list(lengths), page_size, seed
        self.cached, self.new = np.array(self.lengths, np.int32).reshape(-1, 2).T.copy()
        self.cu_seqlens_q = np.cumsum([0, *self.new]).astype(np.int32)
        self.kv_lens = self.cached + self.new
        self.prompt = np.where((self.cached == 0) | (self.new > drafts), self.new, 0).astype(np.int32)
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
        """An unquantised cache that holds only the earlier tokens that some row sees."""
        cache = blank_cache("plain", (self.num_pages, kv_heads, self.page_size, dim), dtype, unused=unused)
        return self.fill_history(rng, cache, dtype, window).data

    def fill_history(self, rng, cache, dtype, window=None, size=1):
        """Stores in a Cache the earlier tokens that some row sees, at random, and returns it."""
        first, (_, kv_heads, _, width) = self.first_seen(window), cache.data.shape
        for seq in np.flatnonzero(self.cached > 0):
            pages, offsets = self.slots(seq, np.arange(first[seq], self.cached[seq]))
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


def bits(array):
    return array.view(f"u{array.itemsize}")


def rounding(dtype):
    """The largest relative error of one rounding."""
    return float(ml_dtypes.finfo(dtype).eps) / 2


def key_rounding(device, format, dtype):
    """For the reference: a GPU rounds keys that have scales by channel to the model's dtype, int4's twice."""
    return device.is_gpu * {"int8_by_channel": 1, "int4": 2**0.5}.get(format, 0) * rounding(dtype)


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


def assert_written(name, got, before, step, exact, dtype, slack=0.0):
    """The Cache `got` is `before` with the step's tokens, and no other bit has changed.

    `exact` has a row for each of step.new_tokens(). A prologue's float32 arithmetic may move an element by
    `slack` before it is rounded to the model's dtype, so that a near tie falls either way.
    """
    __tracebackhide__ = True
    _, _, pages, offsets = step.new_tokens()
    want, own_scales, exact = before.copy(), None, exact.astype(np.float64)
    want.store(pages, offsets, exact.astype(dtype))
    if got.format == "fp8_by_token":
        own_scales, near = got.scale[pages, :, offsets], np.zeros(got.scale.shape, bool)
        low, high = (got.token_scales((abs(exact) + x).clip(0).astype(dtype)) for x in (-slack, slack))
        near[pages, :, offsets] = (low <= own_scales) & (own_scales <= high)
        assert_cache(f"{name}'s scales", got.scale[..., None], want.scale[..., None], step, near[..., None])
    near = np.zeros(got.data.shape, bool)
    if np.any(slack):
        low, high = (got.numbers(got.encode((exact + x).astype(dtype), own_scales)) for x in (-slack, slack))
        stored = got.numbers(got.data[pages, :, offsets])
        within = (low <= stored) & (stored <= high)
        near[pages, :, offsets] = within[..., ::2] & within[..., 1::2] if got.format == "int4" else within
    assert_cache(name, got.data, want.data, step, near)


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
    _assert_output(out.astype(np.float64), want, step, out.dtype, roundings)


def _assert_output(got, want, step, dtype, roundings):
    __tracebackhide__ = True
    unit = rounding(dtype) + FLOAT32_ARITHMETIC
    underflow = max(float(ml_dtypes.finfo(dtype).smallest_subnormal), 1e-36) * got.shape[-1] ** 0.5
    bound = unit * (np.linalg.norm(want.out, axis=-1) + roundings * want.spread) + want.out_slack + underflow
    bound[np.isinf(want.lse)] = 1e-300  # padding is exactly 0
    _assert_rows_within("out", np.linalg.norm(got - want.out, axis=-1), bound, got, want.out, step)


def assert_quantised_output(codes, output, want, step, dtype, roundings=1):
    """The codes are what an Output makes of some result that assert_output() accepts. Padding is 0."""
    __tracebackhide__ = True
    exact = want.out.reshape(len(want.out), np.prod(want.out.shape[1:]))
    assert (codes.shape, codes.dtype) == (exact.shape, output.dtype)
    rows, source = step.new_tokens()[0], codes.astype(np.float64)
    source[rows] = output.nearest_source(codes[rows], exact[rows])
    _assert_output(source.reshape(want.out.shape), want, step, dtype, roundings)


def assert_lse(lse, want, step):
    __tracebackhide__ = True
    assert (lse.shape, lse.dtype) == (want.lse.shape, np.float32)
    finite = np.where(np.isinf(want.lse), 0, want.lse)
    error = np.where(lse == want.lse, 0, abs(lse - finite))
    bound = FLOAT32_ARITHMETIC * (4 + abs(finite)) + want.lse_slack
    _assert_rows_within("lse", error, bound, lse, want.lse, step)


def widest(window):
    """Of a window for each head."""
    return (None if None in window else max(window)) if isinstance(window, list) else window


class Case:
    """One layer's inputs for one step, as NumPy arrays that a test may edit before it runs them.

    The options are paged_attention()'s, and `sees` is the Batch's tree. A case with FastDeploy's `offsets`,
    `sink_keys`, `tree` or `stock` cache goes to the operators as its adapter's would. `sizes` multiply k and
    v, and the first divides q. `scales` replace a quantised cache's random ones.
    """

    def __init__(
        self, step, heads=(8, 2), dim=128, v_dim=None, dtype=BF16, unused=np.nan, *, format="plain",
        scale_dtype=None, stock=False, sizes=(1, 1), scales=None, **options,
    ):  # fmt: skip
        self.step = step = step if isinstance(step, Step) else Step(step)
        self.options = {name: value for name, value in options.items() if value is not None}
        self.format, self.dims = format, (dim, v_dim or dim)
        masked = not self.options.keys().isdisjoint(["offsets", "tree"])
        self.is_public = not (masked or stock or "sink_keys" in self.options)
        rng = np.random.default_rng(step.seed)
        self.q, self.k, self.v = (
            (step.random_rows(rng, shape, np.float32, unused) * size).astype(dtype)
            for shape, size in zip(
                [(heads[0], dim), *((heads[1], dim) for dim in self.dims)],
                (1 / sizes[0], *sizes),
                strict=True,
            )
        )
        self.caches = []
        for side, size in enumerate(sizes):
            shape = (step.num_pages, heads[1], step.page_size, self.dims[side])
            cache = blank_cache(
                format,
                shape,
                dtype,
                scale_dtype=scale_dtype,
                stock=stock,
                size=size,
                unused=unused,
                seed=side,
            )
            if scales:
                cache.scale = scales[side]
            sees_any = masked or options.get("sink_keys") or options.get("sink_tokens")
            window = None if sees_any else widest(options.get("window"))
            self.caches.append(step.fill_history(rng, cache, dtype, window, size))
        self.key_cache, self.value_cache = (cache.data for cache in self.caches)

    @property
    def variant(self):
        given, window = self.options.get, self.options.get("window")
        windows = set(window) if isinstance(window, list) else {window}
        has_sinks = bool((given("sink_tokens") or given("sink_keys")) and any(windows))
        adjusts = not self.options.keys().isdisjoint(
            ["soft_cap", "alibi_slopes", "offsets", "tree", "sees", "key_ranges"]
        )
        adjusts |= (
            has_sinks
            or len(windows) > 1
            or bool(not given("causal", True) and (any(windows) or given("chunk")))
        )
        blocks = "block_sparse" in self.options or (
            has_sinks and all(windows) and "offsets" not in self.options
        )
        dims = (-(-dim // 64) * 64 for dim in self.dims)
        options = (self.options.get("invariant", False), adjusts, blocks)
        return Variant(self.q.dtype.name, *dims, self.format, *options)

    def fill(self, name, value):
        """Sets every element of q, or of the old and new k or v of an unquantised case."""
        for field in {"q": ["q"], "k": ["k", "key_cache"], "v": ["v", "value_cache"]}[name]:
            array = getattr(self, field)
            array[~np.isnan(array)] = value

    def _scales(self):
        return {
            f"{side}_{kind}": getattr(cache, kind)
            for side, cache in zip("kv", self.caches, strict=True)
            for kind in ("scale", "write", "zero")
        }

    def arrays(self):
        arrays = {name: getattr(self, name) for name in ("q", "k", "v", "key_cache", "value_cache")}
        metadata = ["cu_seqlens_q", "kv_lens", "block_tables"]
        metadata += ["new", "cached", "prompt"] * ("tree" in self.options)
        arrays |= {name: getattr(self.step, name) for name in metadata}
        return arrays | {
            name: x
            for name, x in (self.options | self._scales()).items()
            if isinstance(x, np.ndarray) and x.ndim
        }

    def upload(self, device):
        tensors = {name: device.tensor(array) for name, array in self.arrays().items()}
        return SimpleNamespace(**tensors, on_gpu=device.is_gpu)

    def load_into(self, device, tensors):
        for name, array in self.arrays().items():
            device.assign(getattr(tensors, name), array)

    def _arguments(self, t, extra):
        """The scales and options, with tensors in place of arrays."""
        return {name: getattr(t, name, x) for name, x in (self.options | self._scales()).items()} | extra

    def public_arguments(self, t, extra):
        given = {name: x for name, x in self._arguments(t, {}).items() if x is not None and name != "sees"}
        if self.format in ("int8_by_channel", "int4"):
            scales = [name for name in given if name.endswith(("_scale", "_zero")) and hasattr(t, name)]
            given |= {
                name: given[name].reshape([self.k.shape[1], -1])
                for name in scales
                if given[name].shape[0] > self.k.shape[1]
            }
        named = (
            {"cache_format": self.format.removesuffix("_by_channel")} if self.format.startswith("int") else {}
        )
        return named | given | extra

    def for_adapter(self, t, **extra):
        """The Operands, without q, k and v, and the Options that an adapter would hand to the core."""
        given = self._arguments(t, extra)
        operands = {name: given[name] for name in Operands._fields if name in given}
        options = {name: given[name] for name in Options._fields if name in given}
        options["blocks"] = given.get("block_sparse")
        for name in ("k_scale", "v_scale"):
            operands[name], options[name] = split_scale(given[name])
        caches = {"key_cache": t.key_cache, "value_cache": t.value_cache}
        return (
            Operands(**caches, slopes=given.get("alibi_slopes"), **operands),
            Options(**{"cache_format": self.format} | options),
        )

    def write(self, t, batch, **extra):
        if self.is_public:
            given = self.public_arguments(t, extra)
            scales = {name: x for name, x in given.items() if name.endswith(("_scale", "_zero", "_format"))}
            return fda.write_cache(t.k, t.v, t.key_cache, t.value_cache, batch, **scales)
        operands, options = self.for_adapter(t, **extra)
        return operators.write(
            CALLER, batch, operands._replace(k=t.k, v=t.v, sinks=None, slopes=None), options
        )

    def attend(self, t, batch, **extra):
        listed = self.variant in GPU_VARIANTS + GPU_SPARSE_VARIANTS
        assert listed or not t.on_gpu, f"{self.variant} is not in GPU_VARIANTS"
        if self.is_public:
            given = self.public_arguments(t, extra)
            return fda.paged_attention(t.q, t.key_cache, t.value_cache, batch, return_lse=True, **given)
        operands, options = self.for_adapter(t, **extra)
        return operators.attend(CALLER, batch, operands._replace(q=t.q), options, extra.get("out"), lse=True)

    def launch(self, tensors, batch=None, **extra):
        """Writes, then attends. Returns tensors (out, lse)."""
        batch = batch or batch_of(tensors)
        self.write(tensors, batch)
        return self.attend(tensors, batch, **extra)

    def caches_after(self):
        """The numbers that the caches stand for once the step is written."""
        return [self.step.written(c, x).values() for c, x in zip(self.caches, (self.k, self.v), strict=True)]

    def verify_caches(self, device, tensors):
        """Checks the write bit for bit, and returns both Caches."""
        __tracebackhide__ = True
        caches, rows = [], self.step.new_tokens()[0]
        for side, name, before in zip("kv", ("key_cache", "value_cache"), self.caches, strict=True):
            scale = device.numpy(getattr(tensors, f"{side}_scale")) if np.ndim(before.scale) == 3 else None
            caches.append(before.holding(device.numpy(getattr(tensors, name)), scale))
            assert_written(name, caches[-1], before, self.step, getattr(self, side)[rows], self.q.dtype)
        return caches

    def expected(self, device, caches):
        options = {name: value for name, value in self.options.items() if name != "invariant"}
        options["key_rounding"] = key_rounding(device, self.format, self.q.dtype)
        return reference.attention(self.q, *(cache.values() for cache in caches), self.step, **options)

    def verify(self, device, tensors, results):
        """Checks both caches, then the output and the log-sum-exp over what the caches hold."""
        __tracebackhide__ = True
        want = self.expected(device, self.verify_caches(device, tensors))
        out, lse = map(device.numpy, results)
        assert out.dtype == self.q.dtype
        try:
            assert_output(out, want, self.step)
        except AssertionError as error:
            assert_lse(lse, want, self.step)  # shown too, since it depends on the keys alone
            raise AssertionError(f"{error}\nThe lse is right, so look at the values.") from None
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

    def check_attention_alone(self, device):
        """Over random keys that are in the cache already, of which a sequence may have fewer than rows."""
        __tracebackhide__ = True
        stored = copy.copy(self.step)
        stored.cached, rng = stored.kv_lens, np.random.default_rng(0)
        for cache in self.caches:
            stored.fill_history(rng, cache, self.q.dtype)
        tensors = self.upload(device)
        batch = batch_of(tensors)
        out, lse = map(device.numpy, self.attend(tensors, batch))
        batch.check()
        want = self.expected(device, self.caches)
        assert_output(out, want, self.step)
        assert_lse(lse, want, self.step)


def batch_of(t):
    offsets = getattr(t, "offsets", None)
    if hasattr(t, "tree"):
        metadata = Metadata(t.block_tables, offsets, t.tree, t.prompt)
        return Batch.of(CALLER, Lengths(LengthsForm.SLOTS, t.new, t.cached), metadata, Faults())
    if offsets is not None:
        lengths = Lengths(LengthsForm.BATCH, t.cu_seqlens_q, t.kv_lens)
        return Batch.of(CALLER, lengths, Metadata(t.block_tables, offsets), Faults())
    return fda.Batch(t.cu_seqlens_q, t.kv_lens, t.block_tables, tree=getattr(t, "sees", None))


def random_sinks(heads, dtype=np.float32, mean=3.0):
    return np.random.default_rng(1).normal(mean, 2, heads).astype(dtype)


def alibi_slopes(heads, dtype=np.float32):
    return (2.0 ** (-8 * np.arange(1, heads + 1) / heads)).astype(dtype)


def tree_of(parents, size=None):
    """[size, size], True where a token does not see another: all but itself and its ancestors."""
    hidden = ~np.eye(size or len(parents), dtype=bool)
    for token, parent in enumerate(parents):
        if parent >= 0:
            hidden[token] &= hidden[parent]
    return hidden


def random_trees(step, size=4):
    """A tree for each sequence, prompts too, which must ignore theirs."""
    rng = np.random.default_rng(step.seed)
    trees = [tree_of([-1, *rng.integers(np.arange(1, size))]) for _ in step.lengths]
    return np.array(trees, bool).reshape(-1, size, size)


def random_forests(step, size=4):
    """As a Batch's tree. A node may have no parent."""
    rng = np.random.default_rng(step.seed)
    return ~np.array([tree_of(rng.integers(-1, np.arange(size)), size) for _ in step.lengths], bool).reshape(
        -1, size, size
    )


def offsets_of(step, rule):
    """[tokens, 2] from rule(positions, kv_lens) -> (starts, ends), for all rows. Padding has garbage."""
    seqs = np.repeat(np.arange(len(step.new)), step.new)
    positions = step.cached[seqs] + np.arange(len(seqs)) - step.cu_seqlens_q[seqs]
    offsets = np.tile(np.array([-(2**31), 2**31 - 1], np.int32), (step.tokens, 1))
    offsets[: len(seqs), 0], offsets[: len(seqs), 1] = rule(positions, step.kv_lens[seqs])
    return offsets


def random_offsets(step):
    """In no order. Some are empty, and some pass the diagonal or either end of the sequence."""
    rng = np.random.default_rng(step.seed)
    return offsets_of(step, lambda _, n: (rng.integers(-3, n // 2 + 2), rng.integers(n // 3, n + 4)))
