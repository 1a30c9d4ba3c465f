"""Steps of sequences that are spread over ranks, and the layers that run on them."""

import numpy as np
from devices import BF16, FP32
from latents import blank_latents, cos_sin_table

import fd_attention as fda

PAGE, PAGES, DIM = 16, 40, 128
PROMPTS = (3, 150, 70, 16)  # the first and last leave ranks without a key
# Each step's counts and drafts: chunks, mixed steps, an idle slot, decodes and drafts.
STEPS = [([3, 100, 0, 16], 0), ([1, 50, 33, 1], 0), ([1, 1, 37, 0], 0), ([1, 1, 1, 1], 19), ([1, 1, 1, 1], 0)]
LAYERS = ("plain", "window_and_sinks", "chunk_and_cap", "fp8_by_token", "mla", "fp8_ds_mla")


def steps(ranks):
    """Commits each step when the next is asked for, with some of its drafts."""
    pool = fda.PagePool(PAGES, PAGE, ranks=ranks)
    sequences = [fda.PagedSequence([slot] * length) for slot, length in enumerate(PROMPTS)]
    for counts, drafts in STEPS:
        for sequence in sequences:
            pool.reserve(sequence, drafts=drafts)
        yield (step := fda.Step(sequences, counts, drafts=[[5] * drafts] * 4))
        step.commit([list(range(min(drafts, 6 * i))) for i in range(len(step.ready))])
        for sequence in step.ready:
            sequence.append(0)


class Layer:
    """One rank's caches. `heads` is the slice of the 8 query heads that it has."""

    def __init__(self, device, kind, heads=slice(0, 8)):
        self.device, self.heads, self.is_mla = device, heads, "mla" in kind
        self.kv_heads = slice(heads.start // 4, heads.stop // 4)
        rng, own = np.random.default_rng(0), (heads.stop - heads.start) // 4
        shape, tensor = (PAGES, own, PAGE, DIM), device.tensor
        if self.is_mla:
            self.caches = [tensor(blank_latents("plain" if kind == "mla" else kind, PAGES, PAGE, BF16))]
            self.options = {
                "cos_sin": tensor(cos_sin_table(256)),
                "norm": tensor(rng.normal(1, 0.2, 512).astype(FP32)),
            }
            return
        self.caches = [tensor(np.full(shape, np.nan, BF16)) for _ in "kv"]
        self.options = {name: tensor(rng.normal(1, 0.2, DIM).astype(FP32)) for name in ("q_norm", "k_norm")}
        self.options["rope"] = fda.Rope(tensor(cos_sin_table(256)))
        if kind == "window_and_sinks":
            self.options |= {"window": 40, "sinks": tensor(rng.normal(2, 1, 8).astype(FP32)[heads])}
        if kind == "chunk_and_cap":
            self.options |= {"chunk": 56, "soft_cap": 2.0, "scale": 0.2}
        if kind == "fp8_by_token":
            self.caches = [tensor(np.zeros(shape, np.uint8)) for _ in "kv"]
            self.options |= {f"{x}_scale": tensor(np.ones(shape[:3], FP32)) for x in "kv"} | {
                "cache_format": "fp8"
            }

    def inputs(self, step):
        rng, rows = np.random.default_rng(step.positions), len(step.positions)

        def normal(*shape, heads=slice(None)):
            return self.device.tensor(rng.normal(size=(rows, *shape)).astype(BF16)[:, heads])

        if self.is_mla:
            return normal(8, 576, heads=self.heads), normal(512), normal(64)
        return normal(8, DIM, heads=self.heads), *(normal(2, DIM, heads=self.kv_heads) for _ in "kv")

    def alone(self, step):
        (q, *keys), batch = self.inputs(step), step.batch(self.caches[0])
        if not self.is_mla:
            return fda.write_and_attend(q, *keys, *self.caches, batch, **self.options)
        fda.write_mla_cache(*keys, *self.caches, batch, **self.options)
        return fda.mla_attention(q, *self.caches, batch, scale=0.05)

    def spread(self, step, shard):
        if self.is_mla:
            return shard.write_and_attend_mla(*self.inputs(step), *self.caches, scale=0.05, **self.options)
        return shard.write_and_attend(*self.inputs(step), *self.caches, **self.options)


def assert_near(got, want):
    """Each side has rounded its result and its softmax weights, and each part before the merge."""
    got, want = got.astype(float), want.astype(float)
    assert (np.linalg.norm(got - want, axis=-1) <= 2**-7 * np.linalg.norm(want, axis=-1)).all()
