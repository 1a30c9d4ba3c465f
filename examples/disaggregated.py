"""Answers prompts with one prefill process and two decode processes. It takes serve.py's options."""

import argparse
import contextlib
import logging
import multiprocessing
import os
import sys
import textwrap
import time
from collections import Counter, deque
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

os.environ.setdefault("GOMP_SPINCOUNT", "0")  # as in serve.py

import paddle
from chat import Chat, model_folder
from disaggregated_engines import DecodeEngine, Message, PrefillEngine
from formats import calibrate, needs_calibration, use_format
from llama import Llama
from serve import parse_arguments, tune_cpu_matmul

import fd_attention as fda

PREFILL, DECODERS = "prefill", ("decode 1", "decode 2")


def start_engine(name: str, args: argparse.Namespace, folder: Path, router: Connection) -> Any:
    logging.getLogger().setLevel(logging.WARNING)
    tune_cpu_matmul(args.threads)
    os.environ.setdefault("FDA_NUM_THREADS", str(args.threads))  # three processes share the cores
    paddle.set_device(args.device)
    pool = fda.PagePool(args.pages, args.page_size, prefix_reuse=args.prefix_reuse)
    model, ranges = Llama(folder, args.page_size), None
    if needs_calibration(args.cache_format, args.calibration):
        if name == PREFILL:  # one process calibrates, since all must have the same scales
            router.send(("calibrated", calibrate(model, Chat(folder), args.cache_dtype, args.calibration)))
        ranges = router.recv()
    use_format(model, args.cache_format, args.cache_dtype, ranges)
    kind = PrefillEngine if name == PREFILL else DecodeEngine
    engine = kind(model, pool, args.cache_dtype, args.chunk_size, args.max_batch)
    engine.warm_up()
    return engine


def work(name: str, args: argparse.Namespace, folder: Path, router: Connection) -> None:
    try:
        engine = start_engine(name, args, folder, router)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"error: {name}: {error}")
    with engine.endpoint, contextlib.suppress(EOFError, ConnectionError):  # the router has gone
        router.send(("ready",))
        while True:
            steps = engine.stats["steps"]
            for message in engine.advance():
                router.send((*message, engine.stats))
            router.poll(0.005 if engine.stats["steps"] == steps else 0)
            while router.poll():
                method, number, *rest = router.recv()
                try:
                    getattr(engine, method)(number, *rest)
                except ValueError as error:
                    router.send(("refused", number, str(error), engine.stats))


class Router:
    """Carries prompts, tickets and tokens between the processes. The pages do not pass through it."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.max_batch: int = args.max_batch
        self.pipes: dict[str, Connection] = {}
        self.processes: dict[str, Any] = {}
        self.stats = {name: Counter[str]() for name in (PREFILL, *DECODERS)}
        self.backlog: deque[Message] = deque()
        self.assigned: dict[int, tuple[str, Message]] = {}
        self.results: dict[int, list[int] | str] = {}  # an answer, or why there is none
        # The three share one import of Paddle, except on a GPU: CUDA does not survive a fork.
        context: Any = multiprocessing.get_context("forkserver" if args.device == "cpu" else "spawn")
        context.set_forkserver_preload(["paddle"])
        for name in self.stats:
            self.pipes[name], theirs = context.Pipe()
            self.processes[name] = context.Process(
                target=work, args=(name, args, folder, theirs), daemon=True
            )
            self.processes[name].start()
            theirs.close()
        for name, pipe in self.pipes.items():
            while (message := pipe.recv())[0] == "calibrated":
                for other in self.pipes.values():
                    other.send(message[1])
            print(f"{name} is process {self.processes[name].pid}", flush=True)

    def result(self, number: int) -> list[int] | str:
        while number not in self.results:
            self.assign()
            ready = wait(list(self.pipes.values()), 0 if number in self.results else None)
            for name in [name for name, pipe in self.pipes.items() if pipe in ready]:
                try:
                    *message, self.stats[name] = self.pipes[name].recv()
                except (EOFError, OSError):
                    self.bury(name)
                else:
                    self.forward(name, *message)
        return self.results[number]

    def assign(self) -> None:
        """Gives requests to the least busy decode process, which reserves their pages and makes tickets."""
        while self.backlog:
            loads = Counter(name for name, _ in self.assigned.values())
            name = min((name for name in DECODERS if name in self.pipes), key=loads.__getitem__, default=None)
            if name and loads[name] >= self.max_batch:
                return
            request = self.backlog.popleft()
            if name:
                self.assigned[request[1]] = name, request
                self.tell(name, *request)
            else:
                self.results[request[1]] = "no decode process is left"

    def forward(self, name: str, method: str, number: int, *rest: Any) -> None:
        if number not in self.assigned:
            return
        decoder = self.assigned[number][0]
        if method == "first_token":
            self.tell(decoder, method, number, *rest)
        elif method == "prefill" and PREFILL in self.pipes:
            self.tell(PREFILL, method, number, *rest)
        elif method == "prefill" or name == PREFILL:
            self.tell(decoder, "give_up", number, rest[0] if name == PREFILL else "prefill has ended")
        else:
            self.results[number] = rest[0]
            del self.assigned[number]

    def bury(self, name: str) -> None:
        logging.warning("%s has ended", name)
        self.pipes.pop(name).close()
        for number, (decoder, request) in reversed(list(self.assigned.items())):
            if name == PREFILL:
                self.tell(decoder, "give_up", number, "prefill has ended")
            elif name == decoder:
                self.backlog.appendleft(request)
                del self.assigned[number]

    def tell(self, name: str, *message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # its end is noticed when the pipe is read
            self.pipes[name].send(message)

    def close(self) -> None:
        for pipe in self.pipes.values():
            pipe.close()
        for process in self.processes.values():
            process.join(5)
            process.kill()  # if it has stalled


def main() -> int:
    args = parse_arguments()
    logging.getLogger().setLevel(logging.WARNING)
    args.threads = args.threads or min(max(len(os.sched_getaffinity(0)) // 3, 1), 8)
    try:
        folder = model_folder(args.model)
        chat, router = Chat(folder), Router(args, folder)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    except EOFError:
        sys.exit("error: a process could not start")

    start, answered, generated = time.perf_counter(), 0, 0
    for number, prompt in enumerate(args.prompts, 1):
        tokens = chat.encode(prompt, args.system)
        router.backlog.append(("answer", number, tokens, args.max_tokens, chat.stop_tokens))
    with contextlib.closing(router):
        for number, prompt in enumerate(args.prompts, 1):
            result = router.result(number)
            if isinstance(result, str):
                print(f"error: prompt {number}: {result}", file=sys.stderr)
                continue
            answered, generated = answered + 1, generated + len(result)
            text = "".join(map(chat.decoder(), result)) + ("" if result[-1] in chat.stop_tokens else " [...]")
            print(f"\n[{number}] {textwrap.shorten(prompt, 100)}\n{text}", flush=True)
        seconds = time.perf_counter() - start

    print(f"\n{answered} of {len(args.prompts)} requests answered")
    for name, stats in router.stats.items():
        print(f"{name}: {stats['computed']} tokens computed, {stats['received']} received")
    print(f"{generated} tokens generated in {seconds:.1f} s: {generated / seconds:.1f} tokens/s")
    return int(answered < len(args.prompts))


if __name__ == "__main__":
    sys.exit(main())
