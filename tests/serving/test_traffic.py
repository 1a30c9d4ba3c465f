"""Random traffic on every operation of the pools. A token's q, k and v follow from its whole prefix."""

import collections
import itertools
import random

import numpy as np
import pytest
from assertions import assert_same_bits, rounding
from devices import BF16

import fd_attention as fda

PAGE, DIM, SLOTS, ROWS, LENGTH, DRAFTS = 16, 128, 5, 256, 176, 5
VECTORS = np.random.default_rng(0).normal(size=(4093, 3, 1, DIM)).astype(BF16)
WINDOWS = {"full": [None], "window": [24], "group": [None, 17]}


def keys_of(tokens):
    return list(itertools.accumulate(tokens, lambda key, token: (key * 31 + token + 1) % 4093, initial=7))[1:]


def reference(tokens, window):
    """The last token's output."""
    q, k, v = VECTORS[keys_of(tokens)[-(window or 0) :], :, 0].astype(float).transpose(1, 0, 2)
    weights = np.exp(k @ q[-1] * DIM**-0.5)
    return weights @ v / weights.sum()


def paths_of(parents):
    paths = []
    for node, parent in enumerate(parents):
        paths.append([*(paths[parent] if parent >= 0 else []), node])
    return paths


class Traffic:
    def __init__(self, device, windows, seed, buffered):
        self.device, self.windows, self.rng = device, windows, random.Random(seed)
        self.pools = [fda.PagePool(self.rng.randint(9, 14), PAGE, window=window) for window in windows]
        self.pool = fda.PoolGroup(*self.pools) if windows[1:] else self.pools[0]
        blank = [np.full((pool.num_pages, 1, PAGE, DIM), np.nan, BF16) for pool in self.pools]
        self.layers = [[device.tensor(array) for _ in "kv"] for array in blank]
        self.caches = self.layers if windows[1:] else self.layers[0]
        self.stems = [[self.rng.randrange(3) for _ in range(80)] for _ in range(2)]
        self.slots, self.seen, self.buffers = [None] * SLOTS, collections.Counter(), None
        if buffered:
            sizes = {"slots": SLOTS, "tokens": ROWS, "length": LENGTH, "drafts": DRAFTS, "trees": True}
            self.buffers = fda.StepBuffers(self.pool, self.layers[0][0], **sizes)
            self.inputs = device.tensor(np.zeros((3, ROWS, 1, DIM), BF16))
            self.replay = device.capture(
                lambda: self.model(self.inputs, lambda _, pool: self.buffers.batch(pool=pool))
            )

    def model(self, qkv, batch):
        return [
            fda.write_and_attend(
                qkv[0], qkv[1], qkv[2], *layer, batch(layer[0], pool=pool), window=pool.window
            )
            for pool, layer in zip(self.pools, self.layers, strict=True)
        ]

    @property
    def live(self):
        return [sequence for sequence in self.slots if sequence is not None]

    def state(self):
        own = [
            (s.token_ids, s.num_cached, s.is_swapped, [list(row.pages) for row in s._rows]) for s in self.live
        ]
        return own, [(pool.num_free, dict(pool._ledger._digest_of)) for pool in self.pools]

    def attempt(self, name, *args, **options):
        before = self.state()
        try:
            result = getattr(self.pool, name)(*args, **options)
        except fda.OutOfPagesError:
            assert self.state() == before
            self.seen["refused"] += 1
            return None
        self.seen[name] += 1
        return True if result is None else result

    def act(self):
        rng, slot = self.rng, self.rng.randrange(SLOTS)
        sequence, free = self.slots[slot], [i for i, other in enumerate(self.slots) if other is None]
        action = rng.choice(["fork", "truncate", "swap_out", "preempt", "finish", "turn", "lull"])
        if sequence is None:
            self.stems[0] = [rng.randrange(3) for _ in range(80)] if rng.random() < 0.5 else self.stems[0]
            prompt = rng.choice(self.stems)[: rng.choice([1, 15, 16, 17, 33, 48, 49, 80])]
            for slot in free[: rng.randint(1, 3)]:
                self.slots[slot] = fda.PagedSequence(prompt)
        elif action == "lull":
            for slot in rng.sample(range(SLOTS), 2):
                if self.slots[slot] is not None:
                    self.attempt("release", self.slots[slot])
                self.slots[slot] = None
        elif action in ("preempt", "finish") or len(sequence) > LENGTH - 40:
            self.attempt("release", sequence)
            self.slots[slot] = sequence if action == "preempt" and len(sequence) < 100 else None
        elif sequence.is_swapped:
            self.attempt("swap_in", sequence, self.caches)
        elif action == "fork" and free:
            self.slots[free[0]] = self.attempt("fork", sequence, self.caches)
        elif action == "truncate":
            self.truncate(sequence, max(len(sequence) - rng.choice([1, 2, 5, 16, 30]), 1))
        elif action == "swap_out":
            self.attempt("swap_out", sequence, self.caches)
        elif action == "turn":
            for _ in range(20):
                sequence.append(rng.randrange(3))

    def truncate(self, sequence, length):
        before, tokens, cached = self.state(), sequence.token_ids, sequence.num_cached
        try:
            if self.attempt("truncate", sequence, length, self.caches):
                assert (sequence.token_ids, sequence.num_cached) == (tokens[:length], min(cached, length))
        except ValueError as error:
            assert any(self.windows) and "has been freed" in str(error) and self.state() == before

    def schedule(self):
        rng, counts, drafts = self.rng, [], []
        for sequence in self.slots:
            count, nodes, reused = rng.choice([1, 16, 23, 48, 48]), rng.choice([0, 0, 3, DRAFTS]), None
            if sequence is not None and not sequence.is_swapped:
                if not sequence.num_pending:
                    sequence.append(rng.randrange(3))
                reused = self.attempt("reserve", sequence, rng.choice([None, count]), drafts=nodes)
            self.seen["reused"] += bool(reused)
            counts.append(0 if reused is None else min(count, sequence.num_pending))
            if not counts[-1] or counts[-1] < sequence.num_pending or sum(counts) > ROWS // 2:
                nodes = 0
            chain = counts[-1] > 1 and (self.buffers or rng.random() < 0.5)
            parents = [node - 1 if chain else rng.randrange(-1, node) for node in range(nodes)]
            drafts.append(([rng.randrange(3) for _ in parents], parents))
        return counts, drafts

    def run(self):
        counts, drafts = self.schedule()
        step = fda.Step(self.slots, counts, drafts=[fda.DraftTree(*x) for x in drafts], share_prefixes=True)
        texts = []
        for slot, (sequence, count) in enumerate(zip(self.slots, counts, strict=True)):
            if count:
                tokens, start, (nodes, parents) = sequence.token_ids, step._cached[slot], drafts[slot]
                texts += [tokens[: end + 1] for end in range(start, sequence.num_cached + count)]
                texts += [tokens + [nodes[node] for node in path] for path in paths_of(parents)]
                self.seen["borrowed"] += start > sequence.num_cached
                for pool, row in zip(self.pools, sequence._rows, strict=True):
                    assert all(pool._ledger.holders[page] == 1 for page in row.pages[start // PAGE :])
        assert step.token_ids.tolist() == [text[-1] for text in texts]
        assert step.positions.tolist() == [len(text) - 1 for text in texts]
        if texts:
            self.compute(step, texts)
        if self.rng.random() < 0.9:  # else the step failed, and is forgotten
            self.commit(step, drafts)

    def compute(self, step, texts):
        qkv = VECTORS[[keys_of(text)[-1] for text in texts]].transpose(1, 0, 2, 3)
        if self.buffers:
            self.buffers.load(step)
            self.device.assign(self.inputs, np.pad(qkv, [(0, 0), (0, ROWS - len(texts)), (0, 0), (0, 0)]))
            outs = self.replay()
            for name in ("token_ids", "positions", "sampled_rows"):
                got, want = self.device.numpy(getattr(self.buffers, name)), getattr(step, name)
                assert got.tolist() == [*want, *[0] * (len(got) - len(want))]
        else:
            outs = self.model(self.device.tensor(qkv), step.batch)
        for out, window in zip(outs, self.windows, strict=True):
            want = np.array([reference(text, window) for text in texts])
            error = np.linalg.norm(self.device.numpy(out)[: len(texts), 0].astype(float) - want, axis=1)
            assert (error < 2 * rounding(BF16) * np.linalg.norm(want, axis=1)).all()

    def commit(self, step, drafts):
        own = [drafts[self.slots.index(sequence)] for sequence in step.ready]
        paths = [self.rng.choice([[], *paths_of(parents)]) for _, parents in own]
        wanted = [
            s.token_ids + [nodes[i] for i in path]
            for s, (nodes, _), path in zip(step.ready, own, paths, strict=True)
        ]
        step.commit(paths, self.caches)
        self.seen["moved"] += any(path != list(range(len(path))) for path in paths)
        assert [(s.token_ids, s.num_pending) for s in step.ready] == [(tokens, 0) for tokens in wanted]

    def verify(self):
        """Each page is counted once for each holder, and holds what all of them expect."""
        for sequence in self.live:
            sequence._wait_for_arrival()
        for index, (pool, layer) in enumerate(zip(self.pools, self.layers, strict=True)):
            holding = [(s, s._rows[index]) for s in self.live if s.holds_pages]
            held = collections.Counter(page for _, row in holding for page in row.pages if page >= 0)
            assert held == pool._ledger.holders and pool.num_free == pool.num_pages - len(held)
            stored = np.stack([self.device.numpy(cache)[:, 0] for cache in layer], 2)
            for sequence, row in holding:
                places = np.arange(row.first * PAGE, sequence.num_cached)
                want = VECTORS[np.array(keys_of(sequence.token_ids))[places], 1:, 0]
                assert_same_bits(stored[np.array(row.pages)[places // PAGE], places % PAGE], want)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 4))])
@pytest.mark.parametrize("buffered", [False, True], ids=["tensors", "buffers"])
@pytest.mark.parametrize("kind", WINDOWS)
def test_every_row_is_right_and_no_page_leaks_or_is_written_while_shared(cpu_or_gpu, kind, buffered, seed):
    traffic = Traffic(cpu_or_gpu, WINDOWS[kind], 2 * seed + buffered, buffered)
    for _ in range(200):
        for _ in range(2):
            traffic.act()
        traffic.verify()
        traffic.run()
    traffic.verify()
    for sequence in traffic.live:
        traffic.pool.release(sequence)
    for pool in traffic.pools:
        pool.reserve(sequence := fda.PagedSequence([9] * pool.num_pages * PAGE))
        assert sorted(sequence.pages) == list(range(pool.num_pages))
    kinds = ["fork", "truncate", "swap_out", "swap_in", "release", "refused", "reused", "borrowed", "moved"]
    assert all(traffic.seen[kind] for kind in kinds), traffic.seen
