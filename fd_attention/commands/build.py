"""Compile all that a model needs into FDA_CACHE_DIR. Needs no GPU."""

import argparse
import itertools
from pathlib import Path

from fd_attention.commands.model_config import read_attention
from fd_attention.core.formats import head_dim_multiple
from fd_attention.core.layout import DTYPES
from fd_attention.runtime import libraries, precompile
from fd_attention.runtime.libraries import Variant

_BACKEND_FORMATS = {"MLA": "plain", "sparse MLA": "fp8_ds_mla"}  # FastDeploy's have one each


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", type=Path, help="the model's config.json, or its folder")
    add("--dtype", choices=DTYPES, help="the one that it is served in (default: the config's)")
    add(
        "--cache-format",
        choices=dict.fromkeys(libraries.FORMATS + libraries.LATENT_FORMATS),
        default="plain",
        help="default: plain, which is unquantised",
    )
    add("--invariant", action="store_true", help="it is served in invariant mode")
    precompile.add_common_arguments(parser)


def run(args: argparse.Namespace) -> int:
    kind, dtype, head_dims = read_attention(args.config)
    dtype, is_mla = str(args.dtype or dtype), kind in _BACKEND_FORMATS
    if args.cache_format not in (formats := libraries.LATENT_FORMATS if is_mla else libraries.FORMATS):
        raise ValueError(f"the caches of {kind} attention are {', '.join(formats)}, not {args.cache_format}")
    if any(args.arch) and dtype not in DTYPES[1:]:
        raise ValueError(f"the model's dtype is {dtype}, but a GPU needs --dtype bfloat16 or float16")
    if is_mla:  # its long prompts are expanded for the ordinary kernel
        variants = [Variant(dtype, *dims) for dims in head_dims]
        latents = [(dtype, name) for name in (args.cache_format, _BACKEND_FORMATS[kind])]
    else:
        variants, latents = _variants(args, dtype, head_dims, kind == "block-sparse"), []
    return 0 if precompile.build_all(precompile.selected_by(args, variants, latents), args.jobs) else 1


def _variants(
    args: argparse.Namespace, dtype: str, head_dims: list[tuple[int, int]], has_blocks: bool
) -> list[Variant]:
    """A config does not say whether some step has a tree or mask offsets, or whether some layer, the staged
    route or scratch_bytes() needs the plain kernel. So those are built too."""
    multiple = head_dim_multiple(args.cache_format)
    for dim in itertools.chain(*head_dims):
        if dim % multiple:
            raise ValueError(
                f"the head size is {dim}, but {args.cache_format} needs a multiple of {multiple}"
            )
    choices = itertools.product(head_dims, (args.cache_format, "plain"), (False, True), (False, has_blocks))
    return [Variant(dtype, qk, v, name, args.invariant, on, blocks) for (qk, v), name, on, blocks in choices]
