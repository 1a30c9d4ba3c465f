"""Greedy generation through FastDeploy's runner and sampler, recorded in tests/replay/record.py's format."""

import ml_dtypes
import numpy as np
from compiled_ops import read
from worker import PAGE_SIZE, Worker, make_config

_LAYERS = (0, 15, 29)
_LENGTHS = ("seq_lens_encoder", "seq_lens_decoder", "seq_lens_this_time")


def generate(model, prompts, counts, chunk, recording):
    """Prompt i gets slot i, and counts[i] tokens. Each reuses the pages that it shares with the one before.

    The first two start together. Then one prompt at a time has a chunk in each step, beside the decodes.
    """
    length = -(-(max(map(len, prompts)) + max(counts)) // PAGE_SIZE) * PAGE_SIZE
    config = make_config(model, ["enable_prefix_caching", "enable_chunked_prefill"], max_model_len=length,
                         max_num_batched_tokens=chunk + len(prompts))  # fmt: skip
    tables, chunks = _lay_out(prompts, counts, chunk)
    pages = max(map(max, tables)) + 1
    worker = Worker(config, pages)
    steps = _tap(worker.backend)
    answers, has_begun = [[] for _ in prompts], set()
    schedule = [chunks[:2], *([later] for later in chunks[2:])]
    while schedule or any(len(answer) < count for answer, count in zip(answers, counts, strict=True)):
        for slot, begin, end in schedule.pop(0) if schedule else ():
            worker.schedule(slot, prompts[slot], begin, end, tables[slot])
            has_begun |= {slot} if end == len(prompts[slot]) else set()
        sampling = [slot for slot in has_begun if len(answers[slot]) < counts[slot]]
        worker.step()
        for slot in sampling:
            answers[slot].append(int(worker.inputs["input_ids"][slot, 0]))
            if len(answers[slot]) == counts[slot]:
                worker.set_lengths(slot, 0, 0)

    backend = worker.backend
    arrays = {f"{n}/{name}": value for n, step in enumerate(steps) for name, value in step.items()}
    sizes = [backend.num_heads, backend.kv_num_heads, backend.head_dim, PAGE_SIZE, pages]
    np.savez_compressed(recording, sizes=sizes, rotary_embs=worker.inputs["rope_emb"].numpy(), **arrays)
    return answers


def _lay_out(prompts, counts, chunk):
    tables, chunks, free = [], [], 0
    for slot, (prompt, count) in enumerate(zip(prompts, counts, strict=True)):
        before = prompts[slot - 1] if slot else []
        common = next((i for i, (a, b) in enumerate(zip(prompt, before, strict=False)) if a != b), 0)
        shared, pages = common // PAGE_SIZE, -(-(len(prompt) + count) // PAGE_SIZE)
        tables.append([*(tables[-1][:shared] if shared else []), *range(free, free + pages - shared)])
        free += pages - shared
        starts = range(shared * PAGE_SIZE, len(prompt), chunk)
        chunks += [(slot, start, min(start + chunk, len(prompt))) for start in starts]
    return tables, chunks


def _tap(backend):
    """The list to which each step's metadata is added, with a few layers' qkv as bfloat16 bits."""
    steps, forward = [], backend.forward

    def record(q, k, v, qkv, compressed_kv, k_pe, layer, meta):
        if layer.layer_id == _LAYERS[0]:
            slots = meta.seq_lens_this_time.shape[0]
            lengths = {name: read(getattr(meta, name))[:slots] for name in _LENGTHS}
            steps.append({"qkv": [], "block_tables": meta.block_tables.numpy()[:slots].copy(), **lengths})
        if layer.layer_id in _LAYERS:
            steps[-1]["qkv"].append(qkv.numpy().astype(ml_dtypes.bfloat16).view(np.int16))
        return forward(q, k, v, qkv, compressed_kv, k_pe, layer, meta)

    backend.forward = record
    return steps
