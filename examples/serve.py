"""Answers many prompts at once with a real model on fd_attention, and streams the answers."""

import argparse
import logging
import math
import os
import sys
import textwrap
import time
from pathlib import Path

# Paddle's matmul and the attention kernels have an OpenMP runtime each, whose idle threads would fight for
# the cores. This is read when Paddle loads.
os.environ.setdefault("GOMP_SPINCOUNT", "0")

import paddle
from chat import DEFAULT_MODEL, Chat, model_folder
from engine import Engine, Request
from formats import FORMATS, calibrate, needs_calibration, use_format
from llama import Llama, read_config
from qwen3_5 import Qwen35

import fd_attention as fda

MODELS = {family: kind for kind in (Llama, Qwen35) for family in kind.families}
DTYPES = ["bfloat16", "float16", "float32"]
SYSTEM = (
    "You are a helpful assistant who answers questions from curious readers. "
    "Keep each answer short, use plain words, and give the most important fact first."
)
PROMPTS = [
    "What is the capital of France?",
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "Give me one tip for sleeping better.",
    "What does a compiler do?",
    "Translate into French: The coffee is very hot.",
    "Who wrote Romeo and Juliet?",
    "Describe the ocean in one sentence.",
]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not at least 1")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    """The options that disaggregated.py has too."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompts", nargs="*", default=PROMPTS, help="default: eight short questions")
    add("--system", default=SYSTEM, help="the system prompt that they share; '' for the model's own")
    add("--model", default=DEFAULT_MODEL, help="a Hub name or a local folder (default: %(default)s)")
    add("--max-tokens", type=positive, default=64, help="most tokens in an answer (default: %(default)s)")
    add("--chunk-size", type=positive, default=64, help="most tokens in a step (default: %(default)s)")
    add("--max-batch", type=positive, default=16, help="most requests in a step (default: %(default)s)")
    add("--pages", type=positive, default=512, help="pages in the cache (default: %(default)s)")
    add("--page-size", type=positive, default=16, help="tokens in a page (default: %(default)s)")
    add("--prefix-reuse", action=argparse.BooleanOptionalAction, default=True, help="share prompts' pages")
    add("--cache-dtype", choices=DTYPES, default=DTYPES[0], help="attention's too (default: %(default)s)")
    add("--cache-format", choices=FORMATS, default="plain", help="a quantised one takes less memory")
    add("--calibration", type=Path, help="a text file to fit static scales to (default: from Python's docs)")
    add("--device", default="cpu", help="cpu, gpu or gpu:N (default: %(default)s)")
    add("--threads", type=positive, help="for Paddle's CPU matmul (default: the cores, up to 8)")
    return parser


def parse_arguments() -> argparse.Namespace:
    parser = make_parser()
    add = parser.add_argument
    add("--samples", type=positive, default=1, help="answers to each prompt, which share its pages")
    add("--temperature", type=float, help="default: 0, which is greedy, or 0.7 with several samples")
    add("--drafts", type=positive, help="speculate: verify up to so many n-gram drafts in each step")
    add("--swap", action="store_true", help="keep a preempted request's keys in host memory")
    args = parser.parse_args()
    if args.temperature is None:
        args.temperature = 0.7 * (args.samples > 1)
    if not 0 <= args.temperature < math.inf:
        parser.error("--temperature must be 0 or more")
    return args


def tune_cpu_matmul(threads: int | None = None) -> None:
    """Left alone, Paddle's MKL uses one thread, and no AVX2 on an AMD processor. Call before any matmul."""
    cpu = Path("/proc/cpuinfo").read_text()
    if "AuthenticAMD" in cpu and "avx2" in cpu:
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")
    paddle.base.core.set_num_threads(threads or min(len(os.sched_getaffinity(0)), 8))


def load_model(folder: Path, page_size: int) -> Llama:
    return MODELS[read_config(folder, MODELS)["model_type"]](folder, page_size)


def stream(engine: Engine, chat: Chat, request: Request) -> None:
    """Prints one answer as it grows. The others advance in the same steps, and catch up in their turn."""
    decode, shown = chat.decoder(), 0
    while True:
        tokens = request.answer[shown:]
        shown += len(tokens)
        print("".join(map(decode, tokens)), end="", flush=True)
        if request.done:
            break
        engine.step()
    print("" if request.answer[-1] in request.stop_tokens else " [...]")


def main() -> int:
    args = parse_arguments()
    logging.getLogger().setLevel(logging.WARNING)  # importing Paddle turns on every library's chatter
    tune_cpu_matmul(args.threads)
    try:
        paddle.set_device(args.device)
        fda.PagePool(args.pages, args.page_size)  # refuses bad sizes before any download
        folder = model_folder(args.model)
        chat, model = Chat(folder), load_model(folder, args.page_size)
        ranges = None
        if needs_calibration(args.cache_format, args.calibration):
            ranges = calibrate(model, chat, args.cache_dtype, args.calibration)
        use_format(model, args.cache_format, args.cache_dtype, ranges)
        states = model.new_states(2 * args.max_batch, args.drafts or 0)  # the spare slots keep prefixes
        pool = fda.PagePool(args.pages, args.page_size, prefix_reuse=args.prefix_reuse, states=states)
        engine = Engine(model, pool, args.cache_dtype, args.chunk_size, args.max_batch)
        engine.max_drafts, engine.temperature, engine.swaps = args.drafts or 0, args.temperature, args.swap
        engine.warm_up()
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    accepted = []
    for number, prompt in enumerate(args.prompts, 1):
        request = Request(chat.encode(prompt, args.system), args.max_tokens, chat.stop_tokens, args.samples)
        try:
            engine.submit(request)
            accepted.append((f"[{number}] {textwrap.shorten(prompt, 100)}", request))
        except ValueError as error:
            print(f"error: prompt {number}: {error}", file=sys.stderr)

    start = time.perf_counter()
    for title, request in accepted:
        print(f"\n{title}")
        stream(engine, chat, request)
        for fork in request.forks:
            print("-- or --")
            stream(engine, chat, fork)
    seconds, stats = time.perf_counter() - start, engine.stats
    generated = stats["generated"]
    print(
        f"\n{len(accepted)} of {len(args.prompts)} requests answered in {stats['steps']} steps: "
        f"{stats['computed']} tokens computed, {stats['reused']} reused, {stats['preemptions']} preemptions\n"
        f"{generated} tokens generated, {stats['accepted']} of them as drafts, in {seconds:.1f} s: "
        f"{generated / seconds:.1f} tokens/s"
    )
    return int(len(accepted) < len(args.prompts))


if __name__ == "__main__":
    sys.exit(main())
