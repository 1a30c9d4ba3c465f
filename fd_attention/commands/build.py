"""Compile all that a model needs into FDA_CACHE_DIR. Needs no GPU."""

import argparse
import itertools
from pathlib import Path

from fd_attention.commands.model_config import read_attention
from fd_attention.core.formats import head_dim_multiple
from fd_attention.core.layout import DTYPES
from fd_attention.runtime import libraries, precompile
from fd_attention.runtime.libraries import Variant


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", type=Path, help="the model's config.json, or its folder")
    add("--dtype", choices=DTYPES, help="the one that it is served in (default: the config's)")
    add(
        "--cache-format",
        choices=libraries.FORMATS,
        default="plain",
        help="default: plain, which is unquantised",
    )
    add("--invariant", action="store_true", help="it is served in invariant mode")
    precompile.add_common_arguments(parser)


def run(args: argparse.Namespace) -> int:
    kind, dtype, head_dims = read_attention(args.config)
    dtype = args.dtype or dtype
    if kind == "MLA" and args.cache_format not in ("plain", "fp8"):
        raise ValueError(f"MLA's caches are plain or fp8, not {args.cache_format}")
    multiple = head_dim_multiple(args.cache_format)
    for dim in itertools.chain(*head_dims):
        if dim % multiple:
            raise ValueError(
                f"the head size is {dim}, but {args.cache_format} needs a multiple of {multiple}"
            )
    if any(args.arch):
        if kind != "dense":
            raise ValueError(f"this model has {kind} attention, which has no GPU kernels; use --arch cpu")
        if dtype not in DTYPES[1:]:
            raise ValueError(f"the model's dtype is {dtype}, but a GPU needs --dtype bfloat16 or float16")
    # A config does not say whether some step has a tree or mask offsets, or whether some layer, the staged
    # route or scratch_bytes() needs the plain kernel. So those are built too.
    choices = itertools.product(head_dims, (args.cache_format, "plain"), (False, True))
    variants = [Variant(str(dtype), qk, v, name, args.invariant, on) for (qk, v), name, on in choices]
    return 0 if precompile.build_all(precompile.selected_by(args, variants), args.jobs) else 1
