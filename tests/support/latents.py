"""MLA's caches, maths and indexer in NumPy, sharing no code with the product, and steps to test them with."""

import numpy as np
import reference
from assertions import assert_lse, assert_output, rounding
from devices import BF16, FP32
from harness import CALLER, Harness, batch_of
from quantisation import FP8, FP8_VALUES, to_fp8
from steps import Step

import fd_attention as fda
from fd_attention.operators.mla import operators

FORMATS = ("plain", "fp8", "fp8_ds_mla")
SCALE = 0.1352338  # DeepSeek-V3's
FP8_SCALE = 0.015625


def blank_latents(format, num_pages, page_size, dtype):
    """Every value and scale is NaN."""
    if format == "plain":
        return np.full((num_pages, page_size, 576), np.nan, dtype)
    return np.full((num_pages, page_size, 576 if format == "fp8" else 656), 0xFF, np.uint8)


def encode_latents(format, x, dtype, k_scale=FP8_SCALE):
    x = x.astype(np.float32)
    if format == "plain":
        return x.astype(dtype)
    if format == "fp8":
        return to_fp8(x / np.float32(k_scale)).view(np.uint8)
    tiles = x[:, :512].reshape(-1, 4, 128)
    scales = np.maximum(abs(tiles).max(-1) / np.float32(448), np.finfo(np.float32).tiny)
    parts = (to_fp8(tiles / scales[..., None]).reshape(-1, 512), scales, x[:, 512:].astype(BF16))
    return np.concatenate([part.view(np.uint8) for part in parts], -1)


def decode_latents(format, stored, k_scale=FP8_SCALE):
    """[tokens, 576] in float64."""
    if format == "plain":
        return stored.astype(np.float64)
    if format == "fp8":
        return FP8_VALUES[stored.view(np.uint8)] * k_scale
    scales, rope = stored[:, 512:528].copy().view(np.float32), stored[:, 528:].copy().view(BF16)
    return np.concatenate([FP8_VALUES[stored[:, :512]] * scales.repeat(128, -1), rope.astype(np.float64)], -1)


def quantise_index(x):
    """The codes of x [..., 128], and each vector's scale."""
    scales = 2 ** np.ceil(np.log2(np.maximum(abs(x.astype(np.float64)).max(-1), 1e-4) / 448))
    return to_fp8(x.astype(np.float64) / scales[..., None]), scales.astype(np.float32)


def index_views(cache):
    """The codes [pages, page_size, 128] and the scales [pages, page_size] of an index cache, in place."""
    pages, size, _ = cache.shape
    flat = cache.reshape(pages, -1)
    return flat[:, : size * 128].reshape(pages, size, 128).view(FP8), flat[:, size * 128 :].view(np.float32)


def cos_sin_table(positions):
    angles = np.arange(positions)[:, None] * 10000 ** (-np.arange(32) / 32)
    return np.concatenate([np.cos(angles), np.sin(angles)], -1).astype(np.float32)


def turned(x, positions, cos_sin, neox):
    """x [tokens, heads, dim], with its first 64 channels turned."""
    table = np.stack(np.split(cos_sin, 2, -1))[:, None, :, None]
    return reference.rope(x.astype(np.float64), positions, table, neox)


def random_indices(step, top_k, seed=0):
    """In no order, with -1 anywhere and with repeats. Padding rows have garbage."""
    rng, indices = np.random.default_rng(seed), np.full((step.tokens, top_k), 2**31 - 1, np.int32)
    for seq in step.live():
        drawn = rng.integers(step.kv_lens[seq], size=(step.new[seq], top_k))
        indices[step.rows(seq)] = np.where(rng.random(drawn.shape) < 0.2, -1, drawn)
    return indices


def fastdeploy_indices(case):
    """As the model's indexer gives them: rows of the step for a prompt, and else slots."""
    step, indices = case.step, case.indices.copy()
    for seq in step.live():
        own = case.indices[step.rows(seq)]
        pages, offsets = step.slots(seq, own)
        named = own + step.cu_seqlens_q[seq] if step.prompt[seq] else pages * step.page_size + offsets
        indices[step.rows(seq)] = np.where(own < 0, -1, named)
    return indices


def positions_of(device, case, indices, batch):
    tensors = map(device.tensor, (case.q, indices, case.cache))
    return device.numpy(operators.positions_of(CALLER, *tensors, batch))


def finest_dtype(device):
    return BF16 if device.is_gpu else FP32


class LatentCase(Harness):
    """One step's queries, over a cache that holds its keys already and NaN everywhere else.

    `size` multiplies the keys and divides q.
    """

    def __init__(self, step, heads=16, format="plain", dtype=BF16, top_k=None, size=1):
        self.step = step = Step.of(step)
        self.format, self.k_scale, rng = format, FP8_SCALE * size, np.random.default_rng(step.seed)
        self.q = (step.random_rows(rng, (heads, 576), FP32) / np.float32(size)).astype(dtype)
        self.cache = blank_latents(format, step.num_pages, step.page_size, dtype)
        is_filled = np.zeros(self.cache.shape[:2], bool)
        for seq in step.live():
            slots = tuple(x[~is_filled[self.slots(seq)]] for x in self.slots(seq))
            x = rng.standard_normal((len(slots[0]), 576)) * rng.uniform(0.2, 0.6, 576 // 64).repeat(64)
            self.cache[slots], is_filled[slots] = encode_latents(format, x * size, dtype, self.k_scale), True
        self.indices = top_k and random_indices(step, top_k, step.seed)

    def slots(self, seq):
        return self.step.slots(seq, np.arange(self.step.kv_lens[seq]))

    def store(self, seq, keys):
        self.cache[self.slots(seq)] = encode_latents(self.format, keys, self.q.dtype, self.k_scale)

    def keys(self, seq):
        return decode_latents(self.format, self.cache[self.slots(seq)], self.k_scale)

    @property
    def arrays(self):
        arrays = super().arrays | {"q": self.q, "cache": self.cache}
        return arrays if self.indices is None else arrays | {"indices": self.indices}

    def launch(self, t, batch, **options):
        """Returns tensors (out, lse)."""
        options.setdefault("k_scale", self.k_scale if self.format == "fp8" else None)
        indices = getattr(t, "indices", None)
        return fda.mla_attention(
            t.q, t.cache, batch, scale=SCALE, indices=indices, return_lse=True, **options
        )

    def expected(self, key_rounding=0):
        step, want = self.step, reference.empty(*self.q.shape[:2], 512)
        for seq in step.live():
            keys, rows = self.keys(seq)[:, None], step.rows(seq)
            if self.indices is None:
                positions = np.arange(len(keys))
                parts = [(rows, keys, reference.hidden_keys(positions[step.cached[seq] :], positions))]
            else:
                lists = [(row, self.indices[row]) for row in range(rows.start, rows.stop)]
                parts = [(slice(row, row + 1), keys[own], own[None] < 0) for row, own in lists]
            for own_rows, k, hidden in parts:
                part = reference.attend(
                    self.q[own_rows], k, k[..., :512], hidden, scale=SCALE, key_rounding=key_rounding
                )
                want.put(own_rows, part)
        return want

    def verify_output(self, device, out, lse=None):
        """A GPU rounds each code of fp8_ds_mla times its scale to the model's dtype, as key and as value."""
        __tracebackhide__ = True
        rounds = device.is_gpu and self.format == "fp8_ds_mla"
        want = self.expected(rounds * rounding(self.q.dtype))
        assert out.dtype == self.q.dtype
        if lse is not None:
            assert_lse(lse, want, self.step)  # first, since it depends on the keys alone
        assert_output(out, want, self.step, roundings=1 + rounds)
        return out, lse

    def verify(self, device, t, results):
        __tracebackhide__ = True
        return self.verify_output(device, *map(device.numpy, results))


class IndexCase(Harness):
    """One step's index queries, over a cache that holds its keys already and NaN everywhere else."""

    def __init__(self, step, heads=64, dtype=BF16):
        self.step = step = Step.of(step)
        rng = np.random.default_rng(step.seed)
        self.q, self.weights = (step.random_rows(rng, shape, dtype) for shape in [(heads, 128), (heads,)])
        self.cache = np.full((step.num_pages, step.page_size, 132), 0xFF, np.uint8)
        for seq in step.live():
            sizes = rng.uniform(0.5, 2, (step.kv_lens[seq], 1))  # so that scales differ
            self.store(seq, rng.standard_normal((len(sizes), 128)) * sizes)

    def store(self, seq, keys):
        slots = self.step.slots(seq, np.arange(len(keys)))
        for view, part in zip(index_views(self.cache), quantise_index(keys), strict=True):
            view[slots] = part

    @property
    def arrays(self):
        return super().arrays | {"q": self.q, "weights": self.weights, "cache": self.cache}

    def launch(self, t, batch, top_k, **options):
        return fda.select_top_k(t.q, t.weights, t.cache, batch, top_k=top_k, **options)

    def run(self, device, top_k, **options):
        t = self.upload(device)
        return device.numpy(self.launch(t, batch_of(t), top_k, **options))

    def assert_best(self, chosen, q=None):
        """Each row has its best keys, but for swaps among scores that float32 cannot tell apart."""
        __tracebackhide__ = True
        step, top_k, (codes, scales) = self.step, chosen.shape[1], index_views(self.cache)
        assert chosen.dtype == np.int32 and len(chosen) == step.tokens
        assert (chosen[step.cu_seqlens_q[-1] :] == -1).all()
        for seq in step.live():
            slots = step.slots(seq, np.arange(step.kv_lens[seq]))
            keys = codes[slots].astype(np.float64) * scales[slots][:, None]
            for token, row in enumerate(range(*step.cu_seqlens_q[seq : seq + 2])):
                count = step.cached[seq] + token + 1
                own, unused = np.split(chosen[row], [min(count, top_k)])
                assert (unused == -1).all() and (np.diff(own) > 0).all() and 0 <= own[0] <= own[-1] < count
                if count > top_k:
                    query, query_scales = quantise_index((self.q if q is None else q)[row])
                    weights = self.weights[row].astype(np.float64) * query_scales
                    products = keys[:count] @ query.astype(np.float64).T
                    scores = np.maximum(products, 0) @ weights
                    slack = 2.0**-20 * (abs(products) @ abs(weights)).max()
                    assert scores[own].min() >= np.delete(scores, own).max() - slack, step.locate_row(row)
