"""A small random language model on the backend or the core, and a serving loop. As a program, it serves a
saved model through paddle.inference and prints the tokens."""

import json
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import paddle
from paddle.static import InputSpec

import fd_attention as fda

HEADS, KV_HEADS, DIM, PAGE_SIZE, PAGES, LAYERS, VOCABULARY = 4, 2, 16, 16, 12, 2, 97
CACHE_SHAPE = [PAGES, KV_HEADS, PAGE_SIZE, DIM]
PATTERN = fda.BlockSparse(16, 1, 2)
COUNTS = (2, 2, 3, 3, 3, 2, 3, 3)  # of sequences, step by step
INPUT_SPEC = [
    InputSpec([None], "int64"),
    InputSpec([None], "int32"),
    InputSpec([None], "int32"),
    InputSpec([None, None], "int32"),
    [InputSpec([None, *CACHE_SHAPE[1:]], "float32", f"cache_{i}") for i in range(2 * LAYERS)],
]


@dataclass
class Meta:
    seq_lens_this_time: object
    seq_lens_decoder: object
    block_tables: object
    caches: object
    rotary_embs: object = None
    forward_mode: object = None


def new_backend(**keywords):
    config = SimpleNamespace(
        model_config=SimpleNamespace(), cache_config=SimpleNamespace(block_size=PAGE_SIZE)
    )
    return fda.FlashAttentionBackend(config, KV_HEADS, HEADS, DIM, **keywords)


def new_caches(count=2 * LAYERS):
    return [paddle.zeros(CACHE_SHAPE) for _ in range(count)]


class Block(paddle.nn.Layer):
    def __init__(self, layer_id):
        super().__init__()
        self.layer_id, self.sliding_window = layer_id, 9 * layer_id
        self.sinks = self.create_parameter([HEADS])
        self.project = paddle.nn.Linear(HEADS * DIM, (HEADS + 2 * KV_HEADS) * DIM)


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.backend = new_backend()
        self.embed = paddle.nn.Embedding(VOCABULARY, HEADS * DIM)
        self.blocks = paddle.nn.LayerList(Block(i) for i in range(LAYERS))
        self.head = paddle.nn.Linear(HEADS * DIM, VOCABULARY)
        angles = np.outer(np.arange(64), 100.0 ** -(np.arange(DIM // 2) / DIM))
        self.rope = paddle.to_tensor(np.stack([np.cos(angles), np.sin(angles)])[:, None, :, None], "float32")
        self.eval()

    def forward(self, ids, new, cached, table, caches):
        meta = Meta(new, cached, table, caches, self.rope)
        self.backend.init_attention_metadata(meta)
        x = self.embed(ids)
        for block in self.blocks:
            x = x + self.backend.forward(None, None, None, 8 * block.project(x), None, None, block, meta)
        return self.head(x)


class CoreModel(Model):
    def forward(self, ids, new, cached, table, caches):
        starts = paddle.concat([paddle.zeros([1], "int32"), new.cumsum(dtype="int32")])
        batch = fda.Batch(starts, cached + new, table)
        x = self.embed(ids)
        for i, block in enumerate(self.blocks):
            qkv = 8 * block.project(x).reshape([-1, HEADS + 2 * KV_HEADS, DIM])
            q, k, v = qkv.split([HEADS, KV_HEADS, KV_HEADS], 1)
            fda.write_cache(k, v, caches[2 * i], caches[2 * i + 1], batch)
            out, lse = fda.paged_attention(
                q, caches[2 * i], caches[2 * i + 1], batch,
                window=30, block_sparse=PATTERN, scale=0.3, sinks=block.sinks, return_lse=True,
            )  # fmt: skip
            x = x + (out + 0.01 * lse.unsqueeze(-1)).flatten(1)
        return self.head(x)


def serve(model, caches, counts=COUNTS):
    """Chunked prefills and greedy decodes, with token and sequence counts that vary. Returns the tokens."""
    pool = fda.PagePool(PAGES, PAGE_SIZE)
    sequences = [fda.PagedSequence(range(start, stop)) for start, stop in ((1, 6), (10, 41), (50, 69))]
    for count in counts:
        for sequence in sequences[:count]:
            pool.reserve(sequence)
        step = fda.Step(sequences[:count], [min(s.num_pending, 17) for s in sequences[:count]])
        meta = step.forward_meta(caches)
        lengths = (meta.seq_lens_this_time, meta.seq_lens_decoder, meta.block_tables)
        logits = model(meta.ids_remove_padding, *lengths, caches).numpy()
        step.commit()
        for sequence, row in zip(step.ready, step.last_rows, strict=True):
            sequence.append(int(logits[row].argmax()))
    return [list(sequence.token_ids) for sequence in sequences]


def predictor_of(prefix):
    config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    config.disable_glog_info()
    return paddle.inference.create_predictor(config)


if __name__ == "__main__":
    served = []
    for prefix in sys.argv[1:]:
        run, caches = predictor_of(prefix).run, new_caches()
        tokens = serve(lambda *inputs, run=run: run([*inputs[:-1], *inputs[-1]])[0], caches)
        served.append([tokens, [cache.numpy().tolist() for cache in caches]])
    print(json.dumps(served))
