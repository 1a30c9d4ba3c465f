"""Records the example's own steps in bfloat16, for test_replay.py: python tests/replay/record.py FILE.npz

The file holds `rotary_embs`, `sizes` (heads, KV heads, head size, page size, pages) and, for each step N,
`N/qkv` as bfloat16 bits [layers, tokens, width] and the tensors of its ForwardMeta as `N/<name>`.
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import fd_attention as fda

sys.path.append(str(Path(__file__).parents[2] / "examples"))

import serve
from chat import DEFAULT_MODEL, Chat, model_folder
from engine import Engine, Request
from llama import Llama

LAYERS = (0, 15, 29)  # of 30
PAGE_SIZE = 64  # FastDeploy's
METADATA = ("seq_lens_encoder", "seq_lens_decoder", "seq_lens_this_time", "block_tables")


class Tap:
    """Stands between a layer and the backend, and keeps what passes."""

    def __init__(self, backend: fda.FlashAttentionBackend) -> None:
        self.backend = backend
        self.steps: list[dict[str, Any]] = []

    def forward(self, *arguments: Any) -> Any:
        _, _, _, qkv, _, _, layer, forward_meta = arguments
        if layer.layer_id == LAYERS[0]:
            self.steps.append({"qkv": [], **{name: getattr(forward_meta, name).numpy() for name in METADATA}})
        self.steps[-1]["qkv"].append(qkv.numpy().view(np.int16))
        return self.backend.forward(*arguments)


def record(path: Path, document_tokens: int, chunk_size: int, max_tokens: int) -> None:
    serve.tune_cpu_matmul()
    folder = model_folder(DEFAULT_MODEL)
    chat, model = Chat(folder), Llama(folder, PAGE_SIZE)
    tap = Tap(model.backend)
    for layer_id in LAYERS:
        model.layers[layer_id].backend = tap
    pool = fda.PagePool(document_tokens // PAGE_SIZE + 12, PAGE_SIZE)
    engine = Engine(model, pool, "bfloat16", chunk_size, max_batch=8)

    manual = " ".join((topics["execmodel"] + topics["specialnames"]).split())  # real text that Python ships
    document = chat.tokenizer.decode(chat.tokenizer.encode(manual).ids[:document_tokens])

    def ask(prompt: str, length: int) -> Request:
        engine.submit(request := Request(chat.encode(prompt), length))
        return request

    # Two requests decode beside the document's chunks. Two more come later, and one reuses the document.
    ask(serve.PROMPTS[0], max_tokens // 2)
    ask(serve.PROMPTS[1], 2 * max_tokens)
    summary = ask(f"{document}\n\nSummarise this text.", max_tokens)
    while not summary.answer:
        engine.step()
    ask(f"{document}\n\nWhat is this text about?", max_tokens)
    ask(serve.PROMPTS[2], max_tokens)
    while engine.queue:
        engine.step()

    backend, longest = model.backend, max(s["block_tables"].shape[1] for s in tap.steps) * PAGE_SIZE
    arrays = {f"{n}/{name}": value for n, step in enumerate(tap.steps) for name, value in step.items()}
    sizes = [backend.num_heads, backend.kv_num_heads, backend.head_dim, PAGE_SIZE, pool.num_pages]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        np.savez_compressed(
            file, sizes=sizes, rotary_embs=model.rotary_embs.numpy()[:, :, :longest], **arrays
        )
    print(f"{path}: {path.stat().st_size / 1e6:.1f} MB, {dict(engine.stats)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--document-tokens", type=serve.positive, default=2050)
    parser.add_argument("--chunk-size", type=serve.positive, default=500)
    parser.add_argument("--max-tokens", type=serve.positive, default=16)
    record(**vars(parser.parse_args()))
