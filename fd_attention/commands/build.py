"""Compile all that a model needs into FDA_CACHE_DIR. Needs no GPU."""

import argparse
import itertools
from pathlib import Path

from fd_attention.commands.model_config import Attention, read_attention
from fd_attention.core.formats import head_dim_multiple
from fd_attention.core.layout import DTYPES
from fd_attention.fastdeploy.layer import CONFIG_ENCODINGS, encoding_of
from fd_attention.runtime import libraries, precompile
from fd_attention.runtime.libraries import Variant

_GPU_DTYPES = DTYPES[1:]
# The formats of FastDeploy's backends for each kv_cache_quant_type. Its int8 has a scale for each channel.
_GQA_FORMATS = CONFIG_ENCODINGS | {"none": "plain", "int8": "int8_by_channel"}
_MLA_FORMATS = {"MLA": {"none": "plain"}, "sparse MLA": {"none": "fp8_ds_mla", "uint8": "fp8_ds_mla"}}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", type=Path, help="the model's config.json, or its folder")
    add("--dtype", choices=DTYPES, help="the one that it is served in (default: the config's, or else both)")
    add(
        "--head-dim",
        type=_head_fields,
        default={},
        help="one number, or QK/V as in 192/128 (default: the config's, or what transformers knows)",
    )
    add(
        "--cache-format",
        choices=dict.fromkeys(libraries.FORMATS + libraries.LATENT_FORMATS),
        help="built beside the config's kv_cache_quant_type and plain, which is unquantised",
    )
    add("--invariant", action="store_true", help="it is served in invariant mode")
    precompile.add_common_arguments(parser)


def _head_fields(text: str) -> dict[str, int]:
    qk_dim, v_dim = precompile.parse_head_dims(text)
    return {"head_dim": qk_dim, "v_head_dim": v_dim} if "/" in text else {"head_dim": qk_dim}


def run(args: argparse.Namespace) -> int:
    attention = read_attention(args.config, args.head_dim, needs_head_dims=any(args.arch))
    formats = _formats(args, attention)
    dtypes = _gpu_dtypes([args.dtype] if args.dtype else attention.dtypes) if any(args.arch) else []
    if attention.kind in _MLA_FORMATS:  # its long prompts are expanded for the ordinary kernel
        variants = [Variant(dtype, *dims) for dtype in dtypes for dims in attention.head_dims]
        latents = list(itertools.product(dtypes, formats))
    else:
        variants, latents = _variants(attention, dtypes, formats, args.invariant), []
    return 0 if precompile.build_all(precompile.selected_by(args, variants, latents), args.jobs) else 1


def _gpu_dtypes(named: list[str]) -> list[str]:
    """A model that names none may be served in either."""
    usable = [dtype for dtype in named if dtype in _GPU_DTYPES]
    if named and not usable:
        raise ValueError(f"the model's dtype is {named[0]}, but a GPU needs --dtype bfloat16 or float16")
    return usable[:1] or list(_GPU_DTYPES)


def _formats(args: argparse.Namespace, attention: Attention) -> list[str]:
    """The one asked for, and the one that FastDeploy would take from the config, if its backend has that."""
    kind, asked, quant_type = attention.kind, args.cache_format, str(attention.quant_type or "none")
    offered = libraries.LATENT_FORMATS if kind in _MLA_FORMATS else libraries.FORMATS
    if asked and asked not in offered:
        raise ValueError(f"the caches of {kind} attention are {', '.join(offered)}, not {asked}")
    served = _MLA_FORMATS.get(kind, _GQA_FORMATS)
    if asked and quant_type not in served:
        return [asked]
    return [asked or "plain", encoding_of(str(args.config), "kv_cache_quant_type", quant_type, served)]


def _variants(attention: Attention, dtypes: list[str], formats: list[str], invariant: bool) -> list[Variant]:
    """A config does not say whether some step has a tree or mask offsets, or whether some layer, the staged
    route or scratch_bytes() needs the plain kernel. So those are built too."""
    for name, dim in itertools.product(formats, itertools.chain(*attention.head_dims)):
        if dim % (multiple := head_dim_multiple(name)):
            raise ValueError(f"the head size is {dim}, but {name} needs a multiple of {multiple}")
    patterns = (False, attention.kind == "block-sparse")
    choices = itertools.product(dtypes, attention.head_dims, (*formats, "plain"), (False, True), patterns)
    return [Variant(dtype, *dims, name, invariant, on, blocks) for dtype, dims, name, on, blocks in choices]
