"""The reading side of FastDeploy's signals, written from the protocol's description. It shares no code with
the product.

As a program, `messager.py MODE RANK DEVICE_ID FILE...` prints "ready" and then a line of JSON for each layer
that is announced, with the digest that the layer's FILE has at that moment.
"""

import ctypes
import errno
import hashlib
import json
import mmap
import os
import struct
import sys
import time
from pathlib import Path

IPC_CREAT, IPC_EXCL, IPC_NOWAIT, IPC_RMID = 0o1000, 0o2000, 0o4000, 0
libc = ctypes.CDLL(None, use_errno=True)


def queue_key(queue_id, rank):
    opt = os.stat("/opt/")
    return ((opt.st_dev & 0xF) << 28) | ((opt.st_ino & 0xFF) << 20) | ((queue_id << (4 + rank)) & 0xFFFFF)


def queue_key_in_2_4(rank):
    opt = os.stat("/opt/")
    return ((1024 + rank) & 0xFF) << 24 | (opt.st_dev & 0xFF) << 16 | opt.st_ino & 0xFFFF


def find_queue(key, flags=0):
    return libc.msgget(ctypes.c_int32(key), flags)


def receive(key):
    """The next message as (counter, [(slot, dec, enc), ...]), or None."""
    buffer, queue = ctypes.create_string_buffer(8 + 8192), find_queue(key)
    if queue < 0:
        return None
    size = libc.msgrcv(queue, buffer, ctypes.c_size_t(8192), ctypes.c_long(0), IPC_NOWAIT)
    if size < 0:
        assert ctypes.get_errno() == errno.ENOMSG
        return None
    kind, count, counter = struct.unpack_from("=qii", buffer)
    assert (size, kind) == (6152, 1)
    assert not any(buffer.raw[16 + 12 * count :])
    return counter, [struct.unpack_from("=3i", buffer, 16 + 12 * i) for i in range(count)]


def word_paths(suffix):
    return [Path(f"/dev/shm/splitwise_complete_prefilled_{word}_{suffix}") for word in ("step", "layer")]


class Words:
    def __init__(self, suffix):
        self.paths, self.maps = word_paths(suffix), []
        for path in self.paths:
            with path.open("a+b") as file:
                file.truncate(4)
                self.maps.append(memoryview(mmap.mmap(file.fileno(), 4)).cast("i"))
        self.set(-1, -1)

    def set(self, step, layer):
        self.maps[0][0], self.maps[1][0] = step, layer

    def get(self):
        """(step, layer)"""
        return self.maps[0][0], self.maps[1][0]


def chunk_events(rank):
    key = queue_key(int(os.environ["INFERENCE_MSG_QUEUE_ID"]), rank)
    assert find_queue(key, IPC_CREAT | 0o600) >= 0
    print("ready", flush=True)
    while True:
        if message := receive(key):
            yield {"layer": message[0], "slots": message[1]}
        else:
            time.sleep(0.001)


def query_events(rank, device_id):
    words, current, sent = Words(f"{rank}.{device_id}"), -1, 0
    print("ready", flush=True)
    while True:
        step, layer = words.get()
        if step != current:
            current, sent = step, 0
        for landed in range(sent, layer + 1):
            yield {"layer": landed, "step": step}
        sent = max(sent, layer + 1)
        time.sleep(0.001)


def main(mode, rank, device_id, *files):
    for event in chunk_events(int(rank)) if mode == "per_chunk" else query_events(rank, device_id):
        if files:
            event["digest"] = hashlib.sha256(Path(files[event["layer"]]).read_bytes()).hexdigest()
        print(json.dumps(event), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
