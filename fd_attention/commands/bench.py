"""Time one layer of your shape, cache write included, against the floor of this device."""

import argparse
import math
import re
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from fd_attention.commands.target import FRAMEWORKS, Target, find_targets, new_backend, variable
from fd_attention.core.batch import MAX_SEQUENCES
from fd_attention.core.checks import positive_number, whole_number
from fd_attention.core.layout import DTYPES
from fd_attention.fastdeploy.layer import QUANT_TYPES
from fd_attention.runtime import libraries

_COLD_BYTES, _MAX_LAYERS = 2**28, 32  # layers take turns, so that a cache is not read from L2 or L3


def _sequences(text: str) -> tuple[int, int, int]:
    if match := re.fullmatch(r"(\d+)x(\d+):(\d+)", text):
        count, new, total = map(int, match.groups())
        if count and 1 <= new <= total:
            return count, new, total
    raise argparse.ArgumentTypeError(
        f"{text!r} is not COUNTxNEW:TOTAL with 1 <= NEW <= TOTAL, as in 64x1:4096"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sequences",
        nargs="+",
        type=_sequences,
        help="the step, as COUNTxNEW:TOTAL. 64x1:4096 is 64 decodes at 4,096 tokens; 1x512:512 is a prefill",
    )
    for name, default in (("heads", 32), ("kv-heads", 8), ("head-dim", 128), ("page-size", 64)):
        add(f"--{name}", type=int, default=default, help=f"default: {default}")
    add("--dtype", choices=DTYPES, default="bfloat16", help="default: bfloat16")
    add(
        "--cache-format",
        choices=libraries.FORMATS,
        default="plain",
        help="default: plain, which is unquantised",
    )
    add("--invariant", action="store_true", help="in invariant mode")
    add("--framework", choices=FRAMEWORKS, help="default: the first that has a GPU, or else is installed")
    add("--cpu", action="store_true", help="on the CPU, even if there is a GPU")
    add("--tflops", type=float, help="the floor's arithmetic (default: measured on a large matrix product)")
    add(
        "--gbps", type=float, help="the floor's memory, in GB/s (default: measured by reading a large matrix)"
    )
    add("--repeats", type=int, default=10, help="the best of so many counts (default: 10)")


def run(args: argparse.Namespace) -> int:
    for name in ("repeats", "heads", "kv_heads", "head_dim"):
        whole_number("bench", f"--{name.replace('_', '-')}", getattr(args, name), 1)
    whole_number("the step", "the count of sequences", sum(s[0] for s in args.sequences), 1, MAX_SEQUENCES)
    whole_number("the step", "the longest sequence", max(s[2] for s in args.sequences), 1, 2**30)
    for name in ("tflops", "gbps"):
        if getattr(args, name) is not None:
            positive_number("bench", f"--{name}", getattr(args, name))
    targets = [t for t in find_targets(args.framework and [args.framework]) if not (args.cpu and t.is_gpu)]
    target = max(targets, key=lambda target: target.is_gpu)
    if target.is_gpu and args.dtype == "float32":
        raise ValueError("a GPU needs --dtype bfloat16 or float16")
    flops, num_bytes = _work(args)
    layers = min(_MAX_LAYERS, math.ceil(_COLD_BYTES / max(num_bytes, 1)))
    seconds = _best_seconds(target, _model(target, args, layers), args.repeats) / layers
    tflops, gbps = args.tflops or _product_tflops(target, args), args.gbps or _read_gbps(target, args)
    floors = {"arithmetic": flops / tflops / 1e12, "memory": num_bytes / gbps / 1e9}
    bound = max(floors, key=floors.__getitem__)
    print(f"{target}, {target.chosen_family()} kernels")
    print(f"work   {flops / 1e9:.4g} GFLOP, {num_bytes / 1e6:.4g} MB")
    print(f"floor  {floors[bound] * 1e6:.1f} us, set by {bound}, at {tflops:.4g} TFLOP/s and {gbps:.4g} GB/s")
    print(f"ours   {seconds * 1e6:.1f} us, {seconds / floors[bound]:.2f} times the floor")
    return 0


def _work(args: argparse.Namespace) -> tuple[int, float]:
    """The FLOP of the causal products, and the bytes of the cache without its scales, of qkv and of out."""
    tokens = sum(count * new for count, new, _ in args.sequences)
    keys = sum(count * total for count, _, total in args.sequences)
    pairs = sum(count * (new * total - new * (new - 1) // 2) for count, new, total in args.sequences)
    item_bytes = 4 if args.dtype == "float32" else 2
    code_bytes = {"plain": item_bytes, "int4": 0.5}.get(args.cache_format, 1)
    channel_bytes = keys * args.kv_heads * code_bytes + tokens * (args.heads + args.kv_heads) * item_bytes
    return 4 * pairs * args.heads * args.head_dim, 2 * channel_bytes * args.head_dim


def _model(target: Target, args: argparse.Namespace, num_layers: int) -> Callable[[], Any]:
    """A step through some layers, on shuffled pages of random values."""
    with variable("FD_DETERMINISTIC_MODE", f"{args.invariant:d}"):
        backend = new_backend(args.heads, args.kv_heads, args.head_dim, args.page_size)
    rng, cache_format = np.random.default_rng(0), args.cache_format
    counts, *lengths = np.array(args.sequences).T
    new, total = np.repeat(lengths, counts, axis=1)
    used = np.arange(-(-total.max() // args.page_size)) * args.page_size < total[:, None]
    table = np.full(used.shape, -1)
    table[used] = rng.permutation(pages := int(used.sum()))
    shape, _ = backend.get_kv_cache_shape(pages, "int4_zp" if cache_format == "int4" else None)

    def random(shape: list[int], dtype: str) -> Any:
        codes = rng.integers(0, 256, shape, np.uint8)  # without bit 6 a byte is an fp8 below 2
        return target.tensor(codes & 0xBF if dtype == "uint8" else codes / np.float32(128) - 1, dtype)

    def constant(shape: Any, value: float) -> Any:
        return target.tensor(np.full(shape, value, np.float32), "float32")

    encoding = {"plain": "none", "int8_by_channel": "int8"}.get(cache_format, cache_format)
    options: dict[str, Any] = {"cache_quant_type_str": QUANT_TYPES[encoding]}
    caches = [random(shape, args.dtype if cache_format == "plain" else "uint8")] * 2
    if cache_format == "fp8_by_token":
        caches += [constant(shape[:3], 1)] * 2
    elif cache_format != "plain":
        size = args.kv_heads * (args.head_dim if cache_format in ("int8_by_channel", "int4") else 1)
        scales = {"scale": 64, "out_scale": 1 / 64} | ({"zp": 0} if cache_format == "int4" else {})
        options |= {f"cache_{side}_{name}": constant(size, x) for side in "kv" for name, x in scales.items()}
    new_tensor, cached, block_tables = (target.tensor(x, "int32") for x in (new, total - new, table))
    meta = SimpleNamespace(seq_lens_this_time=new_tensor, seq_lens_decoder=cached, block_tables=block_tables)
    meta.caches = [cache.clone() for cache in caches * num_layers]
    qkv = random([int(new.sum()), (args.heads + 2 * args.kv_heads) * args.head_dim], args.dtype)
    layers = [SimpleNamespace(layer_id=i, **options) for i in range(num_layers)]
    return lambda: [backend.forward(None, None, None, qkv, None, None, layer, meta) for layer in layers]


def _best_seconds(target: Target, function: Callable[[], Any], repeats: int) -> float:
    """On a GPU the function is a CUDA graph, so that the host's time does not count."""
    function()
    if target.is_gpu:
        function, _result = target.capture(function)
    times = []
    for _ in range(repeats):
        target.synchronize()
        start = time.perf_counter()
        function()
        target.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def _matrix(target: Target, args: argparse.Namespace, rows: int, columns: int) -> Any:
    """On the CPU it is NumPy's, in float32: Paddle has no 16-bit product there, and uses one thread."""
    array = np.random.default_rng(0).random((rows, columns), np.float32)
    return target.tensor(array, args.dtype) if target.is_gpu else array


def _product_tflops(target: Target, args: argparse.Namespace) -> float:
    size = 8192 if target.is_gpu else 1536
    matrix = _matrix(target, args, size, size)
    return 2 * size**3 / _best_seconds(target, lambda: matrix @ matrix, args.repeats) / 1e12


def _read_gbps(target: Target, args: argparse.Namespace) -> float:
    """On a GPU it is the better of a product with a vector and a sum, over enough to hide the launch."""
    matrix, vector = _matrix(target, args, 2**14, 4096), _matrix(target, args, 4096, 1)
    reads, num_bytes = [lambda: matrix @ vector], 2**28
    if target.is_gpu:
        matrix, num_bytes = target.framework.cat([matrix] * 15), 15 * 2**27  # indexed in 32 bits
        reads.append(matrix.sum)
    return num_bytes / min(_best_seconds(target, read, args.repeats) for read in reads) / 1e9
