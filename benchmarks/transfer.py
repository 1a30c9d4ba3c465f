"""Times a request's transfer between two processes beside NIXL's own rate, and how much prefill hides.

The contenders take turns, on the same memory and the same shuffled pages. Needs Paddle and NIXL.
"""

import argparse
import ctypes
import multiprocessing
import os
import time
from collections.abc import Callable
from contextlib import closing
from multiprocessing.connection import Connection
from typing import Any

import nixl
import numpy as np
import paddle
from tabulate import tabulate

import fd_attention as fda
from fd_attention.transfer import CacheLayout, Receiver, Sender

KV_HEADS, Q_HEADS, DIM = 8, 32, 128
GAP = 2  # only every second page is used, so that no two blocks adjoin and become one


class Side:
    """A bf16 cache, and a NIXL agent on it for the baseline, which uses nothing of ours."""

    def __init__(self, name: str, args: argparse.Namespace, page_size: int) -> None:
        count = args.tokens // page_size
        shape = [GAP * count, KV_HEADS, page_size, DIM]
        self.layers = [[paddle.ones(shape, "bfloat16") for _ in "kv"] for _ in range(args.layers)]
        self.layout = CacheLayout("plain", page_size=page_size, by_head=self.layers)
        self.pages = GAP * np.random.default_rng(len(name)).permutation(count)
        self.block_bytes = 2 * KV_HEADS * page_size * DIM
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, 100_000
        self.agent = nixl.nixlAgent(name, config)
        backend = self.agent.createBackend("UCX", {"engine_config": "NET_DEVICES=lo"})
        bases = [tensor.data_ptr() for layer in self.layers for tensor in layer]
        regions = [(base, shape[0] * self.block_bytes, 0, "") for base in bases]
        self.agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, regions), [backend])
        addresses = np.add.outer(bases, self.pages * self.block_bytes).reshape(args.layers, -1)
        self.blocks = np.stack(np.broadcast_arrays(addresses, self.block_bytes, 0), -1)  # [layers, blocks, 3]

    def probes(self) -> list[ctypes.c_uint8]:
        """The last byte that each layer sends."""
        return [
            ctypes.c_uint8.from_address(start + size - 1) for start, size, _ in self.blocks[:, -1].tolist()
        ]


def decode_side(pipe: Connection, args: argparse.Namespace, page_size: int) -> None:
    side = Side("target", args, page_size)
    pipe.send((side.agent.getLocalMD(), side.blocks))
    with Receiver(side.layout) as receiver:
        while command := pipe.recv():
            if command == "receive":
                transfer = receiver.receive(side.pages.tolist(), args.tokens)
                pipe.send(transfer.ticket)
                pipe.send((transfer.wait(), time.monotonic()))
            else:
                pipe.send({probe.value for probe in side.probes()})


class Contest:
    """Each contender returns seconds: ours until the request is visible in the other process."""

    def __init__(self, args: argparse.Namespace, page_size: int) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        self.process = context.Process(target=decode_side, args=(theirs, args, page_size), daemon=True)
        self.process.start()
        theirs.close()
        self.side, self.tokens, self.stamp = Side("the source", args, page_size), args.tokens, 0
        self.sender = Sender(self.side.layout)
        metadata, self.target_blocks = self.pipe.recv()
        self.side.agent.loadRemoteMD(metadata)
        self.q, self.kv = (paddle.ones([args.new_tokens, h, DIM], "bfloat16") for h in (Q_HEADS, KV_HEADS))
        metadata = ([0, args.new_tokens], [args.tokens], [self.side.pages.tolist()])
        self.batch = fda.Batch(*(paddle.to_tensor(values, "int32") for values in metadata))

    def close(self) -> None:
        self.sender.close()
        self.pipe.send(None)
        self.process.join()

    def checked(self, contender: Callable[[], float]) -> float:
        self.stamp = (self.stamp + 1) % 60
        for probe in self.side.probes():
            probe.value = self.stamp
        seconds = contender()
        self.pipe.send("probe")
        if self.pipe.recv() != {self.stamp}:
            raise RuntimeError("the pages did not arrive")
        return seconds

    def bare(self, writes: int) -> float:
        """NIXL alone. Its requests are made before the clock starts, and it polls without a pause."""
        agent, sides = self.side.agent, (self.side.blocks, self.target_blocks)
        handles = [
            agent.createXferReq(
                nixl.NIXL_WRITE, *(nixl.nixlXferDList(nixl.DRAM_SEG, b) for b in pair), "target", "", []
            )
            for pair in zip(*(blocks.reshape(writes, -1, 3) for blocks in sides), strict=True)
        ]
        start = time.monotonic()
        for handle in handles:
            agent.postXferReq(handle, "")
            while agent.getXferStatus(handle) != nixl.NIXL_SUCCESS:
                pass
        seconds = time.monotonic() - start
        for handle in handles:
            agent.releaseXferReq(handle)
        return seconds

    def prefill(self, written: Callable[[int], None] = lambda layer: None) -> float:
        start = time.monotonic()
        for layer, (keys, values) in enumerate(self.side.layers):
            fda.write_cache(self.kv, self.kv, keys, values, self.batch)
            fda.paged_attention(self.q, keys, values, self.batch)
            written(layer)
        return time.monotonic() - start

    def ours(self, with_prefill: bool = False) -> float:
        start = time.monotonic()
        self.pipe.send("receive")
        transfer = self.sender.send([self.pipe.recv()], self.tokens)
        with self.sender.step([(transfer, self.side.pages.tolist(), self.tokens)]):
            if with_prefill:
                self.prefill(self.sender.layer_written)
            else:
                for layer in range(len(self.side.layers)):
                    self.sender.layer_written(layer)
        computed = time.monotonic()
        state, visible = self.pipe.recv()
        if state != "done" or transfer.wait() != "done":
            raise RuntimeError(f"the transfer failed: {transfer.error}")
        self.tail: float = max(visible - computed, 0)
        return computed + self.tail - start


def spread(values: Any, scale: float = 1, digits: int = 2) -> str:
    low, middle, high = scale * np.percentile(values, [25, 50, 75])
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def measure(args: argparse.Namespace, page_size: int) -> dict[str, str]:
    with closing(Contest(args, page_size)) as contest:
        contenders = (lambda: contest.bare(1), lambda: contest.bare(args.layers), contest.ours)
        rounds = [[contest.checked(c) for c in contenders] for _ in range(1 + args.repeats)][1:]
        *bares, ours = np.transpose(rounds)
        bare, gigabytes = min(bares, key=np.median), contest.side.blocks[..., 1].sum() / 1e9
        row = {
            "block": f"{contest.side.block_bytes // 1024} KiB",
            "NIXL, GB/s": spread(gigabytes / bare),
            "ours, GB/s": spread(gigabytes / ours),
            "ours / NIXL, %": spread(bare / ours, 100, 0),
        }
        if not args.prefills:
            return row
        contest.prefill()  # compiles
        rounds = [
            [contest.prefill(), contest.ours(), contest.ours(True), contest.tail]
            for _ in range(args.prefills)
        ]
        prefill, alone, both, tail = np.transpose(rounds)
        return row | {
            "prefill, ms": spread(prefill, 1e3, 0),
            "transfer, ms": spread(alone, 1e3, 0),
            "both, ms": spread(both, 1e3, 0),
            "left at prefill's end, ms": spread(tail, 1e3, 1),
            "hidden, %": spread(1 - (both - prefill) / alone, 100, 0),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--page-size", type=int, nargs="+", default=[16, 64, 256], help="a block is 2 KiB a token")
    add("--tokens", type=int, default=2048, help="a multiple of the page size (default: %(default)s)")
    add("--new-tokens", type=int, default=32, help="that the prefill computes; the rest are a cached prefix")
    add("--layers", type=int, default=32, help="(default: %(default)s)")
    add("--repeats", type=int, default=21, help="rounds of the rates (default: %(default)s)")
    add("--prefills", type=int, default=21, help="rounds with a prefill; may be 0 (default: %(default)s)")
    args = parser.parse_args()
    os.environ.setdefault("FDA_NUM_THREADS", "1")  # leaves a core for the copy, as a GPU would
    print(tabulate([measure(args, page_size) for page_size in args.page_size], "keys", "github"))
    print("Medians over the rounds, and in brackets their quartiles.")


if __name__ == "__main__":
    main()
