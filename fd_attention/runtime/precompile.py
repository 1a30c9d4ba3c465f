"""Compile fd_attention's kernels ahead of time into FDA_CACHE_DIR. Needs no GPU and no framework."""

import argparse
import itertools
import os
import platform
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from fd_attention.runtime import compile_cache, libraries
from fd_attention.runtime.kernels import gpu_families
from fd_attention.runtime.libraries import Library, Variant
from fd_attention.runtime.toolchain import BuildError
from fd_attention.signals import libraries as signals

Latents = Sequence[tuple[str, str]]  # MLA's dtypes, each with one of LATENT_FORMATS
_FRAME = re.compile(
    r"Function properties for (\S+)\s+"
    r"((\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads)"
)
_LOST_SPEED = re.compile(r"wgmma\S* instructions are serialized.*|\S*setmaxnreg\S* ignored.*")


def select(
    archs: Sequence[int], variants: Sequence[Variant], kernels: Sequence[str], latents: Latents = ()
) -> list[Library]:
    """Every library that serving these variants and latent caches loads. Architecture 0 is the CPU."""
    attend, others, unused = [], [], set(kernels)
    for arch in archs:
        available = gpu_families(arch) if arch else _cpu_families()
        named = [family for family in available if family in kernels]
        unused -= set(named)
        if arch:
            for family in named or available[:1]:
                attend += [libraries.gpu_attend(family, arch, variant) for variant in variants]
                for work, latent in itertools.product(("attend", "select", "write"), latents):
                    attend.append(libraries.gpu_mla(work, family, arch, *latent))
                others.append(libraries.gpu_common(arch, family))
        else:  # all of them by default, as the machine that serves may have another processor
            others += [libraries.cpu(family) for family in named or available]
    if unused:
        raise ValueError(f"--kernels {' '.join(sorted(unused))} runs on no architecture that --arch names")
    return list(dict.fromkeys([*attend, *others, libraries.binding()]))  # the slowest start first


def _cpu_families() -> list[str]:
    return list(libraries.CPU_FLAGS) if platform.machine() == "x86_64" else ["portable"]


def slow_code(log: str) -> list[str]:
    """What ptxas reported of local memory, serialised wgmma and ignored setmaxnreg."""
    frames = _FRAME.findall(log)
    if not frames:
        return ["no report from ptxas was found; delete the library and build it again"]
    local = [f"{function}: {line}" for function, line, *sizes in frames if any(map(int, sizes))]
    return local + _LOST_SPEED.findall(log)


def build_all(
    wanted: Sequence[Library], jobs: int | None = None, strict: bool = False, quiet: bool = False
) -> bool:
    """Prints each error and, unless quiet, each path. Returns whether all were built."""
    with ThreadPoolExecutor(jobs or len(os.sched_getaffinity(0))) as pool:
        return all(list(pool.map(lambda library: _build(library, strict, quiet), dict.fromkeys(wanted))))


def _build(library: Library, strict: bool, quiet: bool) -> bool:
    try:
        path = compile_cache.build(library)
    except BuildError as error:
        sys.stderr.write(f"error: {error}\n")
        return False
    if not quiet:
        sys.stdout.write(f"{path}\n")
    if not strict or library.compiler != "nvcc":
        return True
    log = compile_cache.log_of(path)
    findings = slow_code(log.read_text(encoding="utf-8") if log.exists() else "")
    sys.stderr.writelines(f"error: {library.name}: {finding}\n" for finding in findings)
    return not findings


def _arch(text: str) -> int:
    if text == "cpu":
        return 0
    if match := re.fullmatch(r"(?:sm_?)?([1-9]\d\d?)", text.replace("90a", "90")):
        return int(match[1])
    raise argparse.ArgumentTypeError(f"{text!r} is neither cpu nor a compute capability such as 80 or 90")


def parse_head_dims(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"(\d+)(?:/(\d+))?", text):
        dims = int(match[1]), int(match[2] or match[1])
        if all(dim in range(8, 257, 8) for dim in dims):
            return dims
    raise argparse.ArgumentTypeError(f"{text!r} is not like 128 or 192/128, in multiples of 8 up to 256")


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that `python -m fd_attention build` has too."""
    add = parser.add_argument
    add("--arch", nargs="+", type=_arch, default=[0], help="cpu (the default), 80, 86, 89, 90, 100, ...")
    add(
        "--kernels",
        nargs="+",
        choices=[*libraries.GPU_FAMILIES, *libraries.CPU_FLAGS],
        default=[],
        help="families as in FDA_KERNELS (default: each GPU's best, and all for the CPU)",
    )
    add("--paddle-op", action="store_true", help="also the op of static graphs; needs Paddle installed")
    add("--jobs", type=int, help="compilers at once (default: cores)")


def selected_by(args: argparse.Namespace, variants: Sequence[Variant], latents: Latents) -> list[Library]:
    """The kernels, and the small libraries that a prefill instance loads to signal."""
    if args.jobs is not None and args.jobs < 1:
        raise ValueError("--jobs must be at least 1")
    signalling = [signals.library(arch) for arch in (0, *args.arch)]
    kernels = select(args.arch, variants, args.kernels, latents)
    # Beside flash_attn_func(version=2), the ops that write the cache are the best family's.
    kernels += [libraries.gpu_common(arch) for arch in args.arch if arch]
    return kernels + signalling + [libraries.paddle_op()] * args.paddle_op


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    add = parser.add_argument
    add(
        "--head-dim",
        nargs="+",
        type=parse_head_dims,
        help="GPU head sizes: one number, or QK/V as in 192/128 (default: 128, or 192/128 with --mla)",
    )
    add(
        "--dtype",
        nargs="+",
        choices=["bfloat16", "float16"],
        default=["bfloat16"],
        help="GPU dtypes (default: bfloat16); a CPU library has every dtype, head size, format and option",
    )
    add(
        "--cache-format",
        nargs="+",
        choices=libraries.FORMATS,
        default=["plain"],
        help="GPU cache formats (default: plain, which is unquantised)",
    )
    add("--invariant", action="store_true", help="the GPU kernels of invariant mode, not the default ones")
    add(
        "--adjusts",
        action="store_true",
        help="the GPU kernels for a soft cap, ALiBi, a tree, mask offsets or key bounds, not those without",
    )
    add("--blocks", action="store_true", help="the GPU kernels for a block-sparse pattern, not those without")
    add(
        "--mla",
        nargs="*",
        choices=libraries.LATENT_FORMATS,
        help="also MLA's GPU kernels and its indexer, for these formats of its cache (default: all)",
    )
    add(
        "--strict",
        action="store_true",
        help="fail on a CUDA kernel with spills, local memory, serialised wgmma or ignored setmaxnreg",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Prints each library's path, and returns the exit status."""
    parser = _parser()
    args = parser.parse_args(argv)
    latent_formats = [] if args.mla is None else args.mla or libraries.LATENT_FORMATS
    head_dims = args.head_dim or [(192, 128) if latent_formats else (128, 128)]
    variants = [
        Variant(dtype, qk_dim, v_dim, cache_format, args.invariant, args.adjusts, args.blocks)
        for dtype, (qk_dim, v_dim), cache_format in itertools.product(
            args.dtype, head_dims, args.cache_format
        )
    ]
    try:
        wanted = selected_by(args, variants, list(itertools.product(args.dtype, latent_formats)))
    except ValueError as error:
        parser.error(str(error))
    return 0 if build_all(wanted, args.jobs, strict=args.strict) else 1


if __name__ == "__main__":
    sys.exit(main())
