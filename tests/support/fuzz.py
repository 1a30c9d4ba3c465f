"""Spoils the metadata of random steps, with the CPU kernels built under the address and UB sanitizers.

test_limits.py starts it as `fuzz.py ROUNDS SEED`. Tensors are NumPy arrays, since a framework's allocator
would pool them and leave no guard between them. Each step must be right, or be refused with its caches
untouched.
"""

import dataclasses
import os
import sys
from collections import Counter

import fuzz_models
import numpy as np
import reference
from assertions import assert_output, assert_same_bits
from devices import FP16, FP32, Device
from harness import CALLER
from latents import FORMATS, IndexCase, LatentCase, blank_latents, encode_latents
from masks import random_offsets, random_trees
from spoiling import Refused, accepted, random_step, refusal, spoil

import fd_attention as fda
from fd_attention.core.batch import Batch
from fd_attention.core.plan import Lengths, LengthsForm, Metadata
from fd_attention.core.steps import Faults
from fd_attention.operators.attention import operators
from fd_attention.operators.attention.operands import Operands, Options
from fd_attention.operators.mla import operators as mla
from fd_attention.runtime import frameworks, libraries

SANITIZE = ("-O0", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-sanitize=vptr")


class Arrays(Device):
    tensor = numpy = staticmethod(np.array)

    def synchronize(self):
        pass


def assert_only_written(cache, before, pages, offsets, rows):
    """Spoilt page ids may send two tokens to one slot, and then either may stay."""
    for page, offset in set(zip(pages, offsets, strict=True)):
        assert (rows[(pages == page) & (offsets == offset)] == cache[page, :, offset]).all((1, 2)).any()
        before[page, :, offset] = cache[page, :, offset]
    assert_same_bits(cache, before, "the slots of no new token")


def paged(rng):
    shares = rng.random() < 0.3
    step, dtype, form = random_step(rng, shares), [FP16, FP32][rng.integers(2)], rng.integers(4)
    q, k, v = (rng.standard_normal((step.tokens, heads, 24)).astype(dtype) for heads in (6, 2, 2))
    caches = [rng.standard_normal((step.num_pages, 2, 16, 24)).astype(dtype) for _ in "kv"]
    before, window = [cache.copy() for cache in caches], [None, 200 if shares else 9][rng.integers(2)]
    blocks = None if shares else [None, fda.BlockSparse(16, 1, 3)][rng.integers(2)]
    offsets, tree = random_offsets(step) if form == 1 else None, random_trees(step) if form == 2 else None
    slots = np.full(step.tokens, -1, np.int64)
    rows, _, pages, places = step.new_tokens()
    slots[rows] = pages * 16 + places
    if form == 2:
        lengths, extra = Lengths(LengthsForm.SLOTS, step.new, step.cached), step.prompt
    else:
        lengths = Lengths(
            LengthsForm.BATCH, step.cu_seqlens_q, step.kv_lens, slots=slots if form == 3 else None
        )
        extra = {0: step.kv_lens, 1: offsets, 3: slots}[form]
    spoil(rng, lengths.new, lengths.kv, step.block_tables, extra)
    batch = Batch.of(
        CALLER,
        lengths,
        Metadata(step.block_tables, offsets, tree, step.prompt if form == 2 else None),
        Faults(),
    )
    options = Options(window=window, blocks=blocks, invariant=not shares and bool(rng.integers(2)))
    with refusal(*caches):
        out = operators.write_and_attend(CALLER, batch, Operands(q, k, v, *caches), options)[0]

    new = step.new if form == 2 else np.diff(step.cu_seqlens_q.astype(np.int64))
    kv_lens = step.cached + new.astype(np.int64) if form == 2 else step.kv_lens
    ends = np.cumsum(new)
    idle = [
        seq for seq in range(len(new)) if form == 3 and (slots[ends[seq] - new[seq] : ends[seq]] < 0).all()
    ]
    for seq in idle:  # with no slot it is padding, whatever else it claims
        kv_lens[seq], step.block_tables[seq] = new[seq], 0
    step = accepted(step, new, kv_lens, None if form == 1 else window)
    step.refused = set(idle)
    rows, _, pages, places = step.new_tokens()
    if form == 3:
        rows = rows[slots[rows] >= 0]
        pages, places = np.divmod(slots[rows], 16)
    for cache, was, new_rows in zip(caches, before, (k, v), strict=True):
        assert_only_written(cache, was, pages, places, new_rows[rows])
    want = reference.attention(
        q, *caches, step, window=window, offsets=offsets, tree=tree, block_sparse=blocks
    )
    assert_output(out.reshape(q.shape), want, step)


def contiguous(rng):
    step = random_step(rng)
    rows, starts = step.cu_seqlens_q, np.cumsum([0, *step.kv_lens], dtype=np.int32)
    q, k, v = (rng.standard_normal((n, 2, 8), FP32) for n in (step.tokens, starts[-1] + 1, starts[-1] + 1))
    want, bounds = np.zeros(q.shape), rng.integers(step.tokens + 1, size=(1, 1, len(k), 4), dtype=np.int32)
    if rng.integers(2):
        spoil(rng, bounds)
        lengths, metadata = Lengths(LengthsForm.SINGLETON, key_rows=len(k)), Metadata(key_bounds=bounds)
    else:
        spoil(rng, rows, starts)
        lengths, metadata = Lengths(LengthsForm.PACKED, rows, key_starts=starts, key_rows=len(k)), Metadata()
    batch, causal = Batch.of(CALLER, lengths, metadata, Faults()), metadata.key_bounds is None
    with refusal():
        out, _ = operators.attend(
            CALLER, batch, Operands(q.view(Array), None, None, k, v), Options(causal=causal)
        )
    if not causal:
        row, (a, b, c, d) = np.arange(len(q))[:, None], bounds[0, 0].T
        want = reference.attend(q, k, v, (a <= row) & (row < b) | (c <= row) & (row < d)).out
    for seq in np.flatnonzero(np.diff(rows) * causal):
        own, keys = np.arange(*rows[seq : seq + 2]), np.arange(*starts[seq : seq + 2])
        assert 0 <= starts[seq] <= starts[seq + 1] <= len(k)
        hidden = reference.hidden_keys(own - own[-1] + starts[seq + 1] - 1, keys)
        want[own] = reference.attend(q[own], k[keys], v[keys], hidden).out
    np.testing.assert_allclose(out, want, atol=1e-5)


def latent(rng):
    step, format = random_step(rng, rng.random() < 0.3), FORMATS[rng.integers(3)]
    case = LatentCase(step, 3, format, FP32, [None, 5][rng.integers(2)])
    case.cache[:] = encode_latents(format, rng.standard_normal((case.cache[..., 0].size, 576)), FP32).reshape(
        case.cache.shape
    )
    case.q[np.isnan(case.q)] = 1
    spoil(
        rng,
        step.cu_seqlens_q,
        step.kv_lens,
        step.block_tables,
        *[case.indices] * 3 * (case.indices is not None),
    )
    with refusal():
        out, _ = case.run(Arrays(np, "portable"))
    case.step = accepted(step, np.diff(step.cu_seqlens_q), step.kv_lens)
    assert case.indices is None or (case.indices[case.step.new_tokens()[0]] >= -1).all()
    assert_output(out, case.expected(), case.step)


def indexer(rng):
    step = random_step(rng)
    case, latents = IndexCase(step, 3, FP32), blank_latents("fp8_ds_mla", step.num_pages, 16, FP32)
    case.cache[case.cache == 0xFF], case.q[np.isnan(case.q)], case.weights[np.isnan(case.weights)] = (
        0x38,
        1,
        1,
    )
    spoil(rng, step.cu_seqlens_q, step.kv_lens, step.block_tables)
    batch, rows = (
        fda.Batch(step.cu_seqlens_q, step.kv_lens, step.block_tables),
        np.ones((step.tokens, 512), FP32),
    )
    with refusal(latents, case.cache):
        fda.write_mla_cache(rows, rows[:, :64], latents, batch, index_k=rows[:, :128], index_cache=case.cache)
        chosen = fda.select_top_k(case.q, case.weights, case.cache, batch, top_k=7)
    case.step = accepted(step, np.diff(step.cu_seqlens_q), step.kv_lens)
    case.assert_best(chosen)
    assert set(zip(*(latents != 0xFF).any(-1).nonzero(), strict=True)) == set(
        zip(*case.step.new_tokens()[2:], strict=True)
    )


def slot_indices(rng):
    step = random_step(rng)
    q, cache = np.zeros((step.tokens, 1, 576), FP32), np.zeros((step.num_pages, 16, 576), FP32)
    indices, (rows, _, pages, places) = np.full((step.tokens, 2), -1, np.int32), step.new_tokens()
    indices[rows, 0] = np.where(step.prompt.repeat(step.new) > 0, rows, pages * 16 + places)
    starts = np.cumsum([0, *step.kv_lens], dtype=np.int32)
    lengths = Lengths(LengthsForm.SLOTS, step.new, step.cached, key_starts=starts, key_rows=int(starts[-1]))
    spoil(rng, step.new, step.cached, step.block_tables, step.prompt, indices, starts)
    batch = Batch.of(CALLER, lengths, Metadata(step.block_tables, prompt=step.prompt), Faults())
    with refusal():
        assert not mla.gather(CALLER, q, cache, batch, None).any()
        found = mla.positions_of(CALLER, q, indices, cache, batch)
    step = accepted(step, step.new, step.cached.astype(np.int64) + step.new)
    for seq in step.live():
        own = found[step.rows(seq)]
        pages, places = step.slots(seq, own)
        named = (
            own - step.cached[seq] + step.cu_seqlens_q[seq] if step.prompt[seq] > 0 else pages * 16 + places
        )
        assert (own < step.kv_lens[seq]).all() and np.array_equal(
            np.where(own < 0, -1, named), indices[step.rows(seq)]
        )


class Array(np.ndarray):
    def data_ptr(self):
        return self.ctypes.data


def main(rounds, seed):
    sys.modules["torch"] = None  # tvm_ffi would import it, which is slow under the sanitizer
    os.environ["FDA_SHARE_PREFIXES"] = "always"
    plain = libraries.cpu
    libraries.cpu = lambda family: dataclasses.replace(plain(family), flags=plain(family).flags + SANITIZE)
    frameworks.empty = lambda _, shape, dtype: np.empty(shape, dtype).view(Array)
    frameworks.allocator = lambda *like: lambda: frameworks.empty(*like)
    frameworks.zeros = lambda _, shape, dtype: np.zeros(shape, dtype)
    targets = [paged, paged, paged, contiguous, latent, indexer, slot_indices, *fuzz_models.TARGETS]
    outcomes = Counter()
    for number in range(seed, seed + rounds):
        target = targets[number % len(targets)]
        try:
            target(np.random.default_rng(number))
            outcomes[f"{target.__name__} right"] += 1
        except Refused:
            outcomes[f"{target.__name__} refused"] += 1
        except Exception:
            print(f"failed with seed {number}")
            raise
    print(dict(sorted(outcomes.items())))
    assert len(outcomes) == 2 * len(set(targets))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
