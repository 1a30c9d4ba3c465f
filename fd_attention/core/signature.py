"""Checks a whole call, once for each set of shapes and options, and keeps what the native call needs."""

import functools
import struct
from typing import NamedTuple

from fd_attention.core.blocks import pattern_fields
from fd_attention.core.checks import INT32_MAX, Arguments, positive_number, whole_number
from fd_attention.core.formats import FP8, LAYOUT_HINT, Cache, check_contiguous, check_paged
from fd_attention.core.layout import (
    MAX_HEADS,
    MAX_ROWS,
    MAX_ROWS_BYTES,
    Layout,
    check_window,
    model_dtypes,
    shared_layout,
)
from fd_attention.core.operands import Caller, Operands, Options
from fd_attention.runtime.specs import Device

_NAMES = " ".join((*Operands._fields, "out"))
_NUMBERS = struct.Struct("4f3i5fi")  # Numbers in custom_ops/binding/arguments.h


class BatchKind(NamedTuple):
    """What these checks need to know of the batch."""

    device: Device
    contiguous: bool = False
    has_offsets: bool = False
    plain_mask: bool = True


class Signature(NamedTuple):
    layout: Layout
    numbers: bytes
    rope_tables: int  # the most sequences that the RoPE table serves


class _Inputs(NamedTuple):
    dtype: str
    tokens: int
    q_heads: int | None
    kv_heads: int | None
    qk_dim: int
    v_dim: int | None


@functools.lru_cache(maxsize=4096)
def check_call(caller: Caller, records: bytes, batch: BatchKind, options: Options, work: str) -> Signature:
    """`records` describe Operands, then `out`. `work` is write, attend, write_attend or write_gather."""
    arguments = Arguments(caller.call, records, _NAMES, batch.device, caller.names)
    dtype, tokens, q_heads, kv_heads, qk_dim, v_dim = _check_inputs(arguments, options, work)
    if batch.contiguous:
        cache = check_contiguous(arguments, dtype, qk_dim)
    else:
        v_dim = (options.v_dim or qk_dim) if work.startswith("write_") else v_dim
        cache = check_paged(arguments, options, dtype, kv_heads, qk_dim, v_dim)
    q_heads = _check_heads(arguments, tokens, cache.kv_heads if q_heads is None else q_heads, cache)
    for name in "qkv":
        if name in arguments:
            arguments.expect_aligned(name, max_bytes=MAX_ROWS_BYTES if work == "attend" else 2**40)
    positions, rotary_dim, rope_tables = _check_rope(arguments, options, dtype, qk_dim)
    _check_vectors(arguments, dtype, q_heads, cache)
    if "out" in arguments:
        flat = work != "attend" and len(arguments["out"].shape) == 2
        shape = (tokens, q_heads * cache.v_dim) if flat else (tokens, q_heads, cache.v_dim)
        arguments.expect("out", shape, options.output[0] if options.output else dtype)
        arguments.expect_aligned("out", written=True, max_bytes=MAX_ROWS_BYTES)
        if options.output:
            arguments.expect_dense("out", tokens * q_heads * cache.v_dim, options.output[0])

    causal = options.causal or batch.has_offsets  # which replace it
    window = check_window(caller.call, options.window, causal)
    sink_keys = whole_number(caller.call, caller.name_of("sink_keys"), options.sink_keys, 0)
    if sink_keys and not window:
        raise arguments.error(f"{caller.name_of('sink_keys')} needs a window")
    adjusts = options.soft_cap is not None or "slopes" in arguments or not batch.plain_mask or sink_keys > 0
    layout = shared_layout(
        dtype, cache.format, tokens, q_heads, *cache[1:], causal, window, sink_keys,
        min(positions, options.max_kv_len or INT32_MAX), work.endswith("attend"), options.invariant, adjusts,
        pattern_fields(caller.call, options.blocks, q_heads, cache.kv_heads),
    )  # fmt: skip
    if options.blocks and not causal:
        raise arguments.error("block_sparse hides keys on top of the causal mask, so it needs causal=True")
    return Signature(layout, _pack_numbers(arguments, options, layout, rotary_dim), rope_tables)


def _check_inputs(arguments: Arguments, options: Options, work: str) -> _Inputs:
    dtypes = model_dtypes(arguments.device)
    if work == "write":
        k = arguments.expect("k", ("tokens", "kv_heads", "head_dim"), *dtypes)
        return _check_new_keys(arguments, _Inputs(k.dtype, k.shape[0], None, None, k.shape[2], None))
    if options.sizes and options.stores and "k" not in arguments:
        return _check_fused(arguments, options, *options.sizes)
    q_heads, kv_heads, dim = options.sizes or (None, None, None)
    q = arguments.expect("q", ("tokens", q_heads or "heads", dim or "head_dim"), *dtypes)
    inputs = _Inputs(q.dtype, q.shape[0], q.shape[1], kv_heads, q.shape[2], options.v_dim or dim)
    return _check_new_keys(arguments, inputs) if "k" in arguments or "v" in arguments else inputs


def _check_new_keys(arguments: Arguments, inputs: _Inputs) -> _Inputs:
    k = arguments.expect("k", (inputs.tokens, inputs.kv_heads or "kv_heads", inputs.qk_dim), inputs.dtype)
    v = arguments.expect("v", (*k.shape[:2], inputs.v_dim or "v_dim"), inputs.dtype)
    if 0 in v.shape[1:]:
        raise arguments.error(f"{v.name} has shape {list(v.shape)}, with no head or no channel")
    return inputs._replace(kv_heads=v.shape[1], v_dim=v.shape[2])


def _fused_width(q_heads: int, kv_heads: int, qk_dim: int, v_dim: int) -> int:
    return (q_heads + kv_heads) * qk_dim + kv_heads * v_dim


def _check_fused(arguments: Arguments, options: Options, q_heads: int, kv_heads: int, dim: int) -> _Inputs:
    v_dim = options.v_dim or dim
    width, dtypes = _fused_width(q_heads, kv_heads, dim, v_dim), model_dtypes(arguments.device)
    qkv = arguments.expect("q", ("tokens", width), *dtypes, "int32")
    dtype = qkv.dtype
    if (dtype == "int32") != ("input_scale" in arguments):
        raise arguments.error(
            f"{qkv.name} has dtype {dtype}, but {arguments.name_of('input_scale')} and int32 go together"
        )
    if dtype == "int32":
        if options.compute_dtype not in dtypes:
            raise arguments.error(
                f"{arguments.name_of('compute_dtype')} is {options.compute_dtype}, but an int32 {qkv.name} "
                f"needs {' or '.join(dtypes)}"
            )
        dtype = options.compute_dtype
        arguments.expect("input_scale", (width,), "float32")
        arguments.expect_aligned("input_scale")
    return _Inputs(dtype, qkv.shape[0], q_heads, kv_heads, dim, v_dim)


def _check_heads(arguments: Arguments, tokens: int, q_heads: int, cache: Cache) -> int:
    if q_heads % cache.kv_heads or not q_heads:
        raise arguments.error(
            f"{q_heads} query heads are not a whole multiple of {arguments.name_of('key_cache')}'s "
            f"{cache.kv_heads} kv_heads{LAYOUT_HINT * (len(arguments['key_cache'].shape) == 4)}"
        )
    if q_heads > MAX_HEADS:
        raise arguments.error(f"{q_heads} heads exceed the limit of {MAX_HEADS}")
    if tokens * q_heads > MAX_ROWS:
        raise arguments.error(f"{tokens} tokens of {q_heads} heads exceed the limit of 2**26 rows in a step")
    return q_heads


def _check_rope(arguments: Arguments, options: Options, dtype: str, dim: int) -> tuple[int, int, int]:
    """The table's positions, the channels that it turns, and the sequences that it serves."""
    if "rope" not in arguments:
        return INT32_MAX, 0, INT32_MAX
    if options.rope_form == "joined":
        table = arguments.expect_floats("rope", ("positions", "rotary_dim"), dtype)
        positions, rotary_dim = table.shape
        if rotary_dim % 2 or not 0 < rotary_dim <= dim:
            raise arguments.error(
                f"{table.name} has {rotary_dim} columns, not an even number from 2 to {dim}"
            )
        return min(positions, INT32_MAX), rotary_dim, INT32_MAX
    by_sequence = options.rope_form == "by_sequence"
    table = arguments.expect("rope", (*["slots"] * by_sequence, 2, 1, "positions", 1, "columns"), "float32")
    positions, _, columns = table.shape[-3:]
    rotary_dim = dim if options.neox and columns == dim else 2 * columns  # a full neox table repeats its half
    if not 0 < rotary_dim <= dim:
        raise arguments.error(
            f"{table.name} has {columns} columns, but a head_dim of {dim} takes 1 to {dim // 2}, "
            f"or {dim} with use_neox_rotary_style"
        )
    return min(positions, INT32_MAX), rotary_dim, table.shape[0] if by_sequence else INT32_MAX


def _check_vectors(arguments: Arguments, dtype: str, q_heads: int, cache: Cache) -> None:
    if "bias" in arguments:
        columns = _fused_width(q_heads, cache.kv_heads, cache.qk_dim, cache.v_dim)
        arguments.expect("bias", (columns,), dtype)
        arguments.expect_aligned("bias")
    for names, size in (
        (("q_norm", "k_norm"), cache.qk_dim),
        (("sinks", "slopes"), q_heads),
        (("shift", "smooth"), q_heads * cache.v_dim),
    ):
        for name in names:
            if name in arguments:
                arguments.expect_floats(name, (size,), dtype)


def _pack_numbers(arguments: Arguments, options: Options, layout: Layout, rotary_dim: int) -> bytes:
    def positive(field: str, default: float, used: bool = True) -> float:
        value = getattr(options, field) if used else None
        return default if value is None else positive_number(arguments.call, arguments.name_of(field), value)

    out_dtype, out_scale, lowest, highest = options.output or ("int8", 1, 0, 0)
    limit = 448 if out_dtype == FP8 else 127
    if not -limit - (out_dtype != FP8) <= lowest <= highest <= limit:
        raise arguments.error(f"the output's bounds, {lowest} and {highest}, are not a range of {out_dtype}")
    return _NUMBERS.pack(
        positive("scale", layout.qk_dim**-0.5), positive("soft_cap", 0),
        positive("k_scale", 1), positive("v_scale", 1),
        rotary_dim, options.neox, options.norm_first,
        positive("q_eps", 1e-6, "q_norm" in arguments), positive("k_eps", 1e-6, "k_norm" in arguments),
        positive_number(arguments.call, arguments.name_of("output"), out_scale),
        lowest, highest, out_dtype == FP8,
    )  # fmt: skip
