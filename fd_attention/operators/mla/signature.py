"""Checks an MLA call, and keeps what the native call needs."""

from typing import Annotated, Any, NamedTuple

from fd_attention.core.batch_kind import BatchKind
from fd_attention.core.checks import INT32_MAX, Arguments, UnsupportedOptionError, positive_number
from fd_attention.core.layout import FP8, MAX_ROWS, check_page_size, model_dtypes, shared_layout
from fd_attention.core.operator import Signature
from fd_attention.operators.mla.kernels import LATENT_FORMATS, LatentVariant
from fd_attention.runtime import abi
from fd_attention.runtime.abi import Address
from fd_attention.runtime.frameworks import Tensor

# As in custom_ops/rules/mla.h.
LATENT_DIM, ROPE_DIM, INDEX_DIM = 512, 64, 128
MLA_DIM = LATENT_DIM + ROPE_DIM
TILED_BYTES, INDEX_BYTES = 656, INDEX_DIM + 4  # of a token
MAX_MLA_HEADS = 128
MAX_TOP_K = 2**16


@abi.arguments("MlaOperands")
class Operands(NamedTuple):
    """calls.py has their shapes."""

    q: Tensor = None
    latent: Tensor = None
    k_rope: Tensor = None
    index_k: Tensor = None
    latent_cache: Tensor = None
    index_cache: Tensor = None
    k_scale: Tensor = None
    cos_sin: Tensor = None
    norm: Tensor = None
    index_norm: Tensor = None
    index_bias: Tensor = None
    weights: Tensor = None
    indices: Tensor = None
    # int32 [tokens or more, top_k]. The indexer fills it in place of a result, and attention reads it.
    selection: Tensor = None


class Options(NamedTuple):
    scale: float = 1
    k_scale: float | None = None  # in place of the tensor
    eps: float = 1e-6
    index_eps: float = 1e-6
    index_neox: bool = True
    top_k: int = 0
    invariant: bool = False
    max_positions: int = INT32_MAX  # besides the rows of cos_sin


@abi.record("MlaNumbers")
class _Numbers(NamedTuple):
    function: Address
    scratch_bytes: Address
    format: Annotated[str, abi.Enum("LatentFormat", LATENT_FORMATS)]
    neox: bool
    scale: float
    k_scale: float
    eps: float
    index_eps: float


def check_latent_sizes(call: str, model_config: Any) -> None:
    sizes = {"kv_lora_rank": LATENT_DIM, "qk_rope_head_dim": ROPE_DIM, "index_head_dim": INDEX_DIM}
    for name, size in sizes.items():
        if (value := getattr(model_config, name, size)) != size:
            raise UnsupportedOptionError(f"{call}: {name} is {value}, but must be {size}")


def check_call(arguments: Arguments, batch: BatchKind, options: Options, entry: str) -> Signature:
    """`entry` is one of custom_ops/rules/mla.h. The launch is the numbers, and the key of any scratch."""
    call, work = arguments.call, entry.removeprefix("mla_")
    if not batch.plain_mask:
        raise UnsupportedOptionError(f"{call}: MLA takes neither a tree mask nor mask offsets")
    if batch.position_axes > 1:
        raise UnsupportedOptionError(f"{call}: MLA takes positions of one axis, not {batch.position_axes}")
    dtype, tokens, heads = _check_rows(arguments, work)
    if not 1 <= heads <= MAX_MLA_HEADS:
        raise arguments.error(f"q has {heads} heads, but must have from 1 to {MAX_MLA_HEADS}")
    if tokens * heads > MAX_ROWS:
        raise arguments.error(f"{tokens} tokens of {heads} heads exceed the limit of 2**26 rows in a step")
    for name in ("q", "latent", "k_rope", "index_k", "out"):
        if name in arguments and (name, work) != ("out", "select"):
            arguments.expect_aligned(name, written=name == "out")
    count = options.top_k
    if "indices" in arguments:
        count = arguments.expect("indices", (tokens, "top_k"), "int32").shape[1]
        if not 1 <= count <= MAX_TOP_K:
            raise arguments.error(f"indices has {count} for each token, but must have from 1 to {MAX_TOP_K}")
    if "selection" in arguments:
        rows, count = arguments.expect("selection", ("tokens", options.top_k or "top_k"), "int32").shape
        arguments.expect_dense("selection", rows * count, "int32")
        if rows < tokens:
            raise arguments.error(
                f"{arguments.name_of('selection')} has {rows} rows, but the step has {tokens} tokens"
            )
    if work == "select" and "out" in arguments:
        arguments.expect("out", (tokens, options.top_k), "int32")
        arguments.expect_dense("out", tokens * options.top_k, "int32")
    positions = min(_check_prologue(arguments, dtype), options.max_positions)

    cache_format = "plain" if work == "select" else _check_latent_cache(arguments, options, dtype)
    if work == "select" or "index_k" in arguments or "index_cache" in arguments:
        _check_index_cache(arguments, dtype, tokens)
    cache = arguments["index_cache" if work == "select" else "latent_cache"]
    num_pages, page_size, _ = cache.shape
    check_page_size(f"{call}: {cache.name}", page_size)
    if not 1 <= num_pages <= INT32_MAX:
        raise arguments.error(f"{cache.name} has {num_pages} pages, but needs at least one")
    layout = shared_layout(
        dtype, "plain", tokens, heads, 1, MLA_DIM, LATENT_DIM, page_size, num_pages,
        max_positions=positions, invariant=options.invariant, may_share=work == "attend" and not count,
    )  # fmt: skip
    k_scale = 1 if options.k_scale is None else positive_number(call, "k_scale", options.k_scale)
    kernels, variant = batch.kernels, LatentVariant(dtype, cache_format)
    function, has_scratch = kernels.entry(entry, variant), kernels.arch and work in ("attend", "select")
    numbers = _Numbers(
        function, kernels.entry("mla_scratch_bytes", variant, beside=entry) if has_scratch else Address(0),
        cache_format, options.index_neox, options.scale, k_scale, options.eps, options.index_eps,
    )  # fmt: skip
    return Signature(layout, (abi.pack(numbers), (function, count) if has_scratch else None))


def _check_rows(arguments: Arguments, work: str) -> tuple[str, int, int]:
    """The model's dtype, the tokens and the heads."""
    dtypes = model_dtypes(arguments.device)
    if work == "write":
        latent = arguments.expect("latent", ("tokens", LATENT_DIM), *dtypes)
        arguments.expect("k_rope", (latent.shape[0], ROPE_DIM), latent.dtype)
        return latent.dtype, latent.shape[0], 1
    q = arguments.expect(
        "q", ("tokens", "heads", {"select": INDEX_DIM, "attend": MLA_DIM}.get(work, "dim")), *dtypes
    )
    if work == "select":
        arguments.expect_floats("weights", q.shape[:2], q.dtype)
    if work == "attend" and "out" in arguments:
        arguments.expect("out", (*q.shape[:2], LATENT_DIM), q.dtype)
    return q.dtype, q.shape[0], q.shape[1]


def _check_prologue(arguments: Arguments, dtype: str) -> int:
    """Returns the positions that RoPE allows."""
    if "norm" in arguments:
        arguments.expect_floats("norm", (LATENT_DIM,), dtype)
    if "index_norm" in arguments or "index_bias" in arguments:
        for name in ("index_norm", "index_bias"):
            arguments.expect_floats(name, (INDEX_DIM,), dtype)
        if "index_k" not in arguments:
            raise arguments.error("index_norm and index_bias need an index_k")
    if "cos_sin" not in arguments:
        return INT32_MAX
    return min(arguments.expect_floats("cos_sin", ("positions", ROPE_DIM), dtype).shape[0], INT32_MAX)


def _check_latent_cache(arguments: Arguments, options: Options, dtype: str) -> str:
    cache = arguments.expect_dtype("latent_cache", dtype, FP8, "uint8")
    tiled = cache.dtype != dtype and cache.shape[-1:] == (TILED_BYTES,)
    hint = f", or {TILED_BYTES} bytes a token for fp8_ds_mla"
    arguments.expect(
        "latent_cache", ("pages", "page_size", TILED_BYTES if tiled else MLA_DIM), cache.dtype, hint=hint
    )
    arguments.expect_aligned("latent_cache", written=True)
    cache_format = "fp8_ds_mla" if tiled else "plain" if cache.dtype == dtype else "fp8"
    if cache_format != "fp8" and ("k_scale" in arguments or options.k_scale is not None):
        raise arguments.error(f"k_scale is not supported with a cache of {'fp8_ds_mla' if tiled else dtype}")
    if "k_scale" in arguments:
        arguments.expect_dense("k_scale", 1, "float32", dtype)
    return cache_format


def _check_index_cache(arguments: Arguments, dtype: str, tokens: int) -> None:
    pages: tuple[int | str, ...] = ("pages", "page_size")
    if "latent_cache" in arguments:
        pages = arguments["latent_cache"].shape[:2]
        arguments.expect("index_k", (tokens, INDEX_DIM), dtype)
    cache = arguments.expect("index_cache", (*pages, INDEX_BYTES), "uint8", FP8)
    page_stride, token_stride, _ = cache.strides
    apart = cache.shape[0] < 2 or page_stride >= cache.shape[1] * INDEX_BYTES
    if cache.shape[1] > 1 and (
        token_stride != INDEX_BYTES or not apart or page_stride % 16 or cache.misalignment_bytes
    ):
        raise arguments.error(
            f"index_cache has strides {list(cache.strides)} and starts {cache.misalignment_bytes} bytes past "
            "a 16-byte boundary, but each page must be dense and start on one; pass a copy"
        )
