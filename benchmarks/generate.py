"""Times the decode steps of paddleformers' generate() on the CPU: its own attention, and paged attention.

The rows' random prompts differ in their last token, and each row has keys of its own in memory. The two take
turns, and must give the same tokens.
"""

import argparse
import logging
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ.setdefault("GOMP_SPINCOUNT", "0")  # this and MKL's setting: see docs/serving.md

import paddle
from huggingface_hub import snapshot_download
from paddleformers.transformers import AutoModelForCausalLM

import fd_attention as fda
from fd_attention.runtime import settings

MODEL, REVISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
PREFILL_CHUNK = 250


def load(folder: str) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", convert_from_hf=True)
    model.eval()
    model.config.fuse_rms_norm = False
    model.config.eos_token_id = None
    return model


def prefill(model: Any, ids: paddle.Tensor) -> Any:
    """The cache of all columns but the last. Chunks, and no logits, keep stock's memory small."""
    cache, ids = None, ids[:, :-1]
    for start in range(0, ids.shape[1], PREFILL_CHUNK):
        chunk = ids[:, start : start + PREFILL_CHUNK]
        cache = model.model(chunk, past_key_values=cache, use_cache=True, return_dict=True).past_key_values
    return cache


def turns(model: Any, ids: paddle.Tensor, cache: Any, steps: int) -> Iterator[tuple[float, list[list[int]]]]:
    """Each turn continues the text by `steps` columns. Yields its tokens a second, and the tokens."""
    while True:
        mask, start = paddle.ones_like(ids), time.perf_counter()
        new, _ = model.generate(ids, attention_mask=mask, past_key_values=cache, max_new_tokens=steps)
        yield new.size / (time.perf_counter() - start), new.tolist()
        ids = paddle.concat([ids, new], 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--context", type=int, default=2000, help="tokens in each prompt")
    parser.add_argument("--steps", type=int, default=4, help="decode steps in a turn")
    parser.add_argument("--repeats", type=int, default=9, help="turns, after one that warms up")
    parser.add_argument("--stock", choices=("eager", "sdpa"), default="eager", help="on a CPU sdpa is slower")
    args = parser.parse_args()
    if min(args.batch, args.context - 1, args.steps, args.repeats) < 1:
        parser.error("--context must be at least 2, and the other numbers at least 1")
    logging.disable(logging.WARNING)
    if {"AuthenticAMD", "avx2"} <= set(Path("/proc/cpuinfo").read_text().split()):
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")
    paddle.base.core.set_num_threads(settings.cpu_threads())
    paddle.set_device("cpu")
    paddle.set_grad_enabled(False)
    paddle.seed(0)

    folder = snapshot_download(MODEL, revision=REVISION, allow_patterns=["*.json", "*.safetensors"])
    stock, paged = load(folder), fda.use_paged_attention(load(folder))
    ids = paddle.randint(0, stock.config.vocab_size, [args.batch, args.context])
    ids[:, :-1] = ids[0, :-1]
    stock_cache = prefill(stock, ids[:1])  # all rows would take it many minutes
    stock_cache.batch_repeat_interleave(args.batch)
    stock.config._attn_implementation = args.stock  # only now: sdpa masks a later chunk wrongly
    both = turns(stock, ids, stock_cache, args.steps), turns(paged, ids, prefill(paged, ids), args.steps)
    rows = []
    for _ in range(1 + args.repeats):
        (stock_speed, want), (speed, got) = map(next, both)
        if got != want:
            raise AssertionError(f"paged attention gave {got}, but stock gave {want}")
        rows.append((stock_speed, speed, speed / stock_speed))

    print(
        f"{MODEL} in float32: batch {args.batch}, {args.context} tokens of context, {settings.cpu_threads()} "
        f"threads. Median and range of {args.repeats} turns of {args.steps} steps."
    )
    names = (f"{args.stock}, tokens/s", "paged, tokens/s", "ratio")
    for name, values in zip(names, zip(*rows[1:], strict=True), strict=True):
        print(f"{name:16} {statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})")


if __name__ == "__main__":
    main()
