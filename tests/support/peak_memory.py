"""Prints the memory that one call on the CPU takes at its peak, and what scratch_bytes() said.

The arguments are a framework's name and the JSON of measure()'s keywords. It needs a process of its own, in
which the allocator has no freed memory to hand out again.
"""

import ctypes
import importlib
import json
import re
import sys
from pathlib import Path

import numpy as np

import fd_attention as fda

PAGE, DIM = 16, 8


def peak_of(call):
    def status(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def measure(tensor, call, sequences, cached, new, heads, kv_heads=1, invariant=False, pattern=None, top_k=1):
    """Returns the call and what was said of it. Sequences share their history, and caches stay untouched."""
    tokens, shared, own = sequences * new, cached // PAGE, -(-(cached % PAGE + new) // PAGE)
    table = np.zeros((sequences, shared + own), np.int32)
    table[:, shared:] = 1 + np.arange(sequences * own).reshape(sequences, own)
    lengths = (np.arange(sequences + 1) * new, np.full(sequences, cached + new), table)
    metadata, pages = [tensor(x.astype(np.int32)) for x in lengths], 1 + sequences * own

    def rows(*shape):
        return tensor(np.ones((tokens, heads, *shape), np.float16))

    if call == "select":
        q, weights, cache = rows(128), rows(), tensor(np.zeros((pages, PAGE, 132), np.uint8))
        out = tensor(np.ones((tokens, top_k), np.int32))
        return lambda: fda.select_top_k(q, weights, cache, fda.Batch(*metadata), top_k=top_k, out=out), None
    if call == "mla":
        q, out, cache = rows(576), rows(512), tensor(np.zeros((pages, PAGE, 576), np.float16))
        return lambda: fda.mla_attention(q, cache, fda.Batch(*metadata), scale=0.1, out=out), None
    q, cache = rows(DIM), tensor(np.zeros((pages, kv_heads, PAGE, DIM), np.float16))
    options = {"invariant": invariant, "block_sparse": pattern and fda.BlockSparse(*pattern)}
    sizes = {"tokens": tokens, "sequences": sequences, "heads": heads, "kv_heads": kv_heads, "head_dim": DIM}
    said = fda.scratch_bytes(q, **sizes, **options)
    return lambda: fda.paged_attention(q, cache, cache, fda.Batch(*metadata), out=q, **options), said


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # PR_SET_THP_DISABLE: count in small pages
    from_dlpack, step = importlib.import_module(sys.argv[1]).from_dlpack, json.loads(sys.argv[2])
    measure(from_dlpack, **step | {"sequences": 1, "cached": 64, "new": 40, "top_k": 1})[0]()  # loads code
    run, said = measure(from_dlpack, **step)
    print(json.dumps([peak_of(run), said]))
