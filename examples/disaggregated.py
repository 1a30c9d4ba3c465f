"""Answers prompts with one prefill process and two decode processes. It takes serve.py's options."""

import argparse
import contextlib
import logging
import multiprocessing
import os
import sys
import tempfile
import textwrap
import time
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ.setdefault("GOMP_SPINCOUNT", "0")  # as in serve.py

import paddle
from chat import Chat, model_folder
from disaggregated_engines import TIMEOUT, DecodeEngine, PrefillEngine
from disaggregated_messages import ROUTER, Heartbeat, Mailbox, Message
from formats import calibrate, needs_calibration, use_format
from llama import Llama
from serve import make_parser, tune_cpu_matmul

import fd_attention as fda

PREFILL, DECODERS = "prefill", ("decode 1", "decode 2")
TICK = 0.1  # seconds between heartbeats, and between the router's looks at the processes
PATIENCE = TIMEOUT + 1  # a sender whose model hangs first gives its receivers' pages back by itself
IMPORT_SECONDS = 60  # more, before a process's first heartbeat


def orders(mailbox: Mailbox, seconds: float) -> Iterator[Message]:
    """The router's messages. Ends this process if the router says so, or has gone."""
    for _, message in mailbox.receive(seconds):
        if message[0] == "stop":
            sys.exit()
        yield message
    if (router := multiprocessing.parent_process()) and not router.is_alive():
        sys.exit()


def start_engine(name: str, args: argparse.Namespace, folder: Path, mailbox: Mailbox) -> Any:
    logging.getLogger().setLevel(logging.WARNING)
    tune_cpu_matmul(args.threads)
    os.environ.setdefault("FDA_NUM_THREADS", str(args.threads))  # three processes share the cores
    paddle.set_device(args.device)
    pool = fda.PagePool(args.pages, args.page_size, prefix_reuse=args.prefix_reuse)
    model, ranges = Llama(folder, args.page_size), None
    if needs_calibration(args.cache_format, args.calibration):
        if name == PREFILL:  # one process calibrates, since all must have the same scales
            ranges = calibrate(model, Chat(folder), args.cache_dtype, args.calibration)
            for decoder in DECODERS:
                mailbox.send(decoder, "calibrated", ranges)
        while ranges is None:
            for message in orders(mailbox, TICK):
                _, ranges = message
    use_format(model, args.cache_format, args.cache_dtype, ranges)
    kind = PrefillEngine if name == PREFILL else DecodeEngine
    engine = kind(model, pool, args.cache_dtype, args.chunk_size, args.max_batch)
    engine.warm_up()
    return engine


def work(name: str, args: argparse.Namespace, folder: Path, sockets: Path) -> None:
    with contextlib.closing(Mailbox(sockets, name)) as mailbox, Heartbeat(mailbox, TICK) as heartbeat:
        try:
            engine = start_engine(name, args, folder, mailbox)
        except (ImportError, OSError, ValueError) as error:
            sys.exit(f"error: {name}: {error}")
        engine.on_layer = heartbeat.note_progress  # a step may take longer than TIMEOUT
        with engine.endpoint:
            mailbox.send(ROUTER, "ready")
            while True:
                heartbeat.note_progress()
                steps = engine.stats["steps"]
                for message in engine.advance():
                    mailbox.send(ROUTER, *message, engine.stats)
                for method, number, *rest in orders(mailbox, 0.005 if engine.stats["steps"] == steps else 0):
                    heartbeat.note_progress()
                    try:
                        getattr(engine, method)(number, *rest)
                    except ValueError as error:
                        mailbox.send(ROUTER, "refused", number, str(error), engine.stats)


class Router:
    """Carries prompts, tickets and tokens between the processes. The pages do not pass through it.

    It kills a process that stalls: until a sender is dead, the pages that it may write to stay held.
    """

    def __init__(self, max_batch: int) -> None:
        self.max_batch = max_batch
        self.sockets = tempfile.TemporaryDirectory()
        self.mailbox = Mailbox(Path(self.sockets.name), ROUTER)
        self.processes: dict[str, Any] = {}  # those that are left
        self.patience: dict[str, float] = {}  # for how many more seconds each may be silent
        self.ready: set[str] = set()
        self.stats = {name: Counter[str]() for name in (PREFILL, *DECODERS)}
        self.backlog: deque[Message] = deque()
        self.assigned: dict[int, tuple[str, Message]] = {}
        self.results: dict[int, list[int] | str] = {}  # an answer, or why there is none

    def start(self, args: argparse.Namespace, folder: Path) -> None:
        # The three share one import of Paddle, except on a GPU: CUDA does not survive a fork.
        context: Any = multiprocessing.get_context("forkserver" if args.device == "cpu" else "spawn")
        context.set_forkserver_preload(["paddle"])
        for name in self.stats:
            arguments = (name, args, folder, self.mailbox.folder)
            process = context.Process(target=work, args=arguments, daemon=True)
            process.start()
            self.processes[name], self.patience[name] = process, IMPORT_SECONDS + PATIENCE
        while self.ready != self.stats.keys():
            self.listen()
            if lost := self.stats.keys() - self.processes.keys():
                raise ChildProcessError(f"{min(lost)} could not start")
        for name, process in self.processes.items():
            print(f"{name} is process {process.pid}", flush=True)

    def result(self, number: int) -> list[int] | str:
        while number not in self.results:
            self.assign()
            if number not in self.results:
                self.listen()
        return self.results[number]

    def listen(self) -> None:
        """Handles messages, waiting a tick at most. Then buries the processes that have ended or stalled."""
        start = time.monotonic()
        for name, message in self.mailbox.receive(TICK):
            if name not in self.processes:
                continue
            self.patience[name] = PATIENCE
            if message == ("ready",):
                self.ready.add(name)
            elif message != ("alive",):
                self.stats[name] = message[-1]
                self.forward(name, *message[:-1])
        waited = min(time.monotonic() - start, 2 * TICK)  # any more, and the router itself was suspended
        for name, process in list(self.processes.items()):
            self.patience[name] -= waited
            if not process.is_alive():
                self.bury(name, "has ended")
            elif self.patience[name] < 0:
                process.kill()
                self.bury(name, f"has stalled for {PATIENCE:g} s, and was killed")

    def assign(self) -> None:
        """Gives requests to the least busy decode process, which reserves their pages and makes tickets."""
        while self.backlog:
            loads = Counter(name for name, _ in self.assigned.values())
            name = min(filter(self.processes.__contains__, DECODERS), key=loads.__getitem__, default=None)
            if name and loads[name] >= self.max_batch:
                return
            request = self.backlog.popleft()
            if name:
                self.assigned[request[1]] = name, request
                self.mailbox.send(name, *request)
            else:
                self.results[request[1]] = "no decode process is left"

    def forward(self, name: str, method: str, number: int, *rest: Any) -> None:
        if number not in self.assigned:
            return
        decoder = self.assigned[number][0]
        if method == "first_token":
            self.mailbox.send(decoder, method, number, *rest)
        elif method == "prefill" and PREFILL in self.processes:
            self.mailbox.send(PREFILL, method, number, *rest)
        elif method == "prefill" or name == PREFILL:
            self.mailbox.send(decoder, "give_up", number, rest[0] if name == PREFILL else "prefill has ended")
        else:
            self.results[number] = rest[0]
            del self.assigned[number]

    def bury(self, name: str, what: str) -> None:
        logging.warning("%s %s", name, what)
        del self.processes[name]
        for number, (decoder, request) in reversed(list(self.assigned.items())):
            if name == PREFILL:
                self.mailbox.send(decoder, "give_up", number, "prefill has ended")
            elif name == decoder:
                self.backlog.appendleft(request)
                del self.assigned[number]

    def close(self) -> None:
        for name in self.processes:
            self.mailbox.send(name, "stop")
        for name, process in self.processes.items():
            process.join(2 if name in self.ready else 0)
            process.kill()  # if it has stalled, or is still starting
        self.mailbox.close()
        self.sockets.cleanup()


def main() -> int:
    args = make_parser().parse_args()
    logging.getLogger().setLevel(logging.WARNING)
    args.threads = args.threads or min(max(len(os.sched_getaffinity(0)) // 3, 1), 8)
    with contextlib.closing(Router(args.max_batch)) as router:
        try:
            folder = model_folder(args.model)
            chat = Chat(folder)
            router.start(args, folder)
        except (OSError, ValueError) as error:
            sys.exit(f"error: {error}")

        start, answered, generated = time.perf_counter(), 0, 0
        for number, prompt in enumerate(args.prompts, 1):
            tokens = chat.encode(prompt, args.system)
            router.backlog.append(("answer", number, tokens, args.max_tokens, chat.stop_tokens))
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
