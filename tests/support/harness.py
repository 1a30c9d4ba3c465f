"""What the drivers of all entry points share: a step's arrays and tensors, and a dense layer's checks."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import reference
from assertions import (
    FLOAT32_ARITHMETIC,
    assert_lse,
    assert_output,
    assert_quantised_output,
    assert_same_bits,
    assert_written,
    key_rounding,
    rounding,
)
from quantisation import Output
from steps import Step

import fd_attention as fda
from fd_attention.core.batch import Batch
from fd_attention.core.checks import Caller
from fd_attention.core.plan import Lengths, LengthsForm, Metadata
from fd_attention.core.steps import Faults

CALLER = Caller("adapter")


class Harness:
    """One step's inputs, as NumPy arrays that a test may edit before it uploads them.

    A driver adds to `arrays`, calls its entry point in launch(t, batch), and judges what that gave in
    verify(device, t, results). `t` has a tensor for each array, under the same name.
    """

    step: Step

    @property
    def arrays(self):
        return {name: getattr(self.step, name) for name in ("cu_seqlens_q", "kv_lens", "block_tables")}

    def upload(self, device):
        return SimpleNamespace(**{name: device.tensor(array) for name, array in self.arrays.items()})

    def load_into(self, device, t):
        """Overwrites the tensors of another step with the same shapes."""
        for name, array in self.arrays.items():
            device.assign(getattr(t, name), array)

    def assert_untouched(self, device, t):
        __tracebackhide__ = True
        for name, array in self.arrays.items():
            assert_same_bits(device.numpy(getattr(t, name)), array, name)

    def _run(self, device, **options):
        t = self.upload(device)
        batch = batch_of(t)
        results = self.launch(t, batch, **options)
        device.synchronize()
        batch.check()
        return t, results

    def run(self, device, **options):
        """The results as arrays, unverified. No sequence may be refused."""
        _, results = self._run(device, **options)
        return [device.numpy(result) for result in results]

    def check(self, device, **options):
        """Runs the step and verifies it. No sequence may be refused."""
        __tracebackhide__ = True
        return self.verify(device, *self._run(device, **options))


class Dense(NamedTuple):
    """What one dense layer must store and give, whichever entry point runs it."""

    step: Step
    dtype: np.dtype
    q: np.ndarray  # these three are exact, after any prologue, and have a row for each of step.tokens
    k: np.ndarray
    v: np.ndarray
    caches: dict  # the keys' Cache and the values' before the step, by the names of their (data, scales)
    options: dict  # reference.attention()'s
    computed: str = ""  # which of "qkv" go through float32, so that a near tie may round either way
    full_heads: int = 0  # the first heads, which have no window
    output: Output | None = None

    def stored(self, device, t):
        """Both Caches as they are now."""
        return [
            before.holding(*(device.numpy(getattr(t, name)) for name in names[: 1 + before.is_by_token]))
            for names, before in self.caches.items()
        ]

    def verify_write(self, device, t):
        """The caches have the step's tokens, and no other bit has changed. Returns them."""
        __tracebackhide__ = True
        caches, rows = self.stored(device, t), self.step.new_tokens()[0]
        for side, got, ((name, _), before) in zip("kv", caches, self.caches.items(), strict=True):
            exact = getattr(self, side)[rows]
            slack = FLOAT32_ARITHMETIC / 8 * abs(exact).max(initial=0) if side in self.computed else 0
            assert_written(name, got, before, self.step, exact, self.dtype, slack)
        return caches

    def expected(self, device, caches):
        inputs = self.q.astype(self.dtype), *(cache.values() for cache in caches), self.step
        options = self.options | {"key_rounding": key_rounding(device, caches[0].format, self.dtype)}
        want = reference.attention(*inputs, **options)
        if self.full_heads:
            full = reference.attention(*inputs, **options | {"window": None, "sink_keys": 0})
            for part, other in zip(want, full, strict=True):
                part[:, : self.full_heads] = other[:, : self.full_heads]
        return want

    def verify_output(self, device, caches, results):
        """Over what the caches hold. `results` is a function's (out, lse), or a layer's flat output."""
        __tracebackhide__ = True
        is_pair = isinstance(results, tuple | list)
        out, lse = map(device.numpy, results) if is_pair else (device.numpy(results), None)
        want, step, ties = self.expected(device, caches), self.step, "q" in self.computed
        tokens, heads, dim = want.out.shape
        assert out.shape == ((tokens, heads, dim) if is_pair else (tokens, heads * dim))
        assert out.dtype == (self.output.dtype if self.output else self.dtype)
        if is_pair:  # first, since it depends on the keys alone
            assert_lse(lse, want._replace(lse_slack=want.lse_slack + ties * 4 * rounding(self.dtype)), step)
        if self.output:
            assert_quantised_output(out, self.output, want, step, self.dtype, roundings=1 + ties)
        else:
            assert_output(out.reshape(want.out.shape), want, step, roundings=1 + ties)
        return SimpleNamespace(out=out, lse=lse, want=want)

    def verify(self, device, t, results):
        __tracebackhide__ = True
        return self.verify_output(device, self.verify_write(device, t), results)


def batch_of(t):
    """A public Batch, unless the tensors have one of FastDeploy's masks."""
    offsets = getattr(t, "offsets", None)
    if hasattr(t, "tree"):
        metadata = Metadata(t.block_tables, offsets, t.tree, t.prompt)
        return Batch.of(CALLER, Lengths(LengthsForm.SLOTS, t.new, t.cached), metadata, Faults())
    if offsets is not None:
        lengths = Lengths(LengthsForm.BATCH, t.cu_seqlens_q, t.kv_lens)
        return Batch.of(CALLER, lengths, Metadata(t.block_tables, offsets), Faults())
    extras = {"positions": getattr(t, "position", None), "tree": getattr(t, "sees", None)}
    return fda.Batch(t.cu_seqlens_q, t.kv_lens, t.block_tables, **extras)


def batch_for(device, step):
    return fda.Batch(*(device.tensor(x) for x in (step.cu_seqlens_q, step.kv_lens, step.block_tables)))


def slots_batch(device, step, **lengths):
    """With FastDeploy's lengths."""
    new, cached, table, prompt = map(device.tensor, (step.new, step.cached, step.block_tables, step.prompt))
    return Batch.of(
        CALLER, Lengths(LengthsForm.SLOTS, new, cached, **lengths), Metadata(table, prompt=prompt), Faults()
    )
