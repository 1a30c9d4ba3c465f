"""Times the decode steps of paddleformers' generate() on the CPU: its own attention, and paged attention.

Every row has its own random prompt. The contenders take turns, and must give the same tokens.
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
from paddleformers.transformers.cache_utils import DynamicCache

import fd_attention as fda
from fd_attention.runtime import settings

MODEL, PREFILL_CHUNK = "HuggingFaceTB/SmolLM2-135M-Instruct", 250


def load(folder: str, attention: str) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", convert_from_hf=True)
    model.eval()
    model.config.fuse_rms_norm = False
    model.config.eos_token_id = None
    if attention == "paged":
        return fda.use_paged_attention(model)
    model.config._attn_implementation = attention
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

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    models = {name: load(folder, name) for name in ("eager", "sdpa", "paged")}
    ids = paddle.randint(0, models["eager"].config.vocab_size, [args.batch, args.context])
    caches = {name: prefill(models[name], ids) for name in ("eager", "paged")}
    caches["sdpa"] = DynamicCache(caches["eager"])  # a copy
    runs = {name: turns(model, ids, caches[name], args.steps) for name, model in models.items()}
    speeds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(1 + args.repeats):
        results = {name: next(run) for name, run in runs.items()}
        for name, (speed, tokens) in results.items():
            if tokens != results["eager"][1]:
                raise AssertionError(f"{name} gave {tokens}, but eager gave {results['eager'][1]}")
            speeds[name].append(speed)

    def spread(values: list[float]) -> str:
        return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"

    print(
        f"{MODEL} in float32: batch {args.batch}, {args.context} tokens of context, {settings.cpu_threads()} "
        f"threads. Median and range of {args.repeats} turns of {args.steps} steps."
    )
    for name, values in speeds.items():
        ratios = [ours / theirs for ours, theirs in zip(speeds["paged"][1:], values[1:], strict=True)]
        print(
            f"{name:6} {spread(values[1:])} tokens/s"
            + f"; paged is {spread(ratios)} times as fast" * (name != "paged")
        )


if __name__ == "__main__":
    main()
