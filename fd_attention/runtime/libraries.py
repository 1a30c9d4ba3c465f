"""Which native libraries exist, and the sources and flags of each."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from fd_attention.runtime import settings

_AVX512 = ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c")
CPU_FLAGS = {
    "amx": (*_AVX512, "-mavx512bf16", "-mamx-tile", "-mamx-bf16"),
    "avx512": _AVX512,
    "avx2": ("-mavx2", "-mfma", "-mf16c"),
    "portable": (),
}
GPU_FAMILIES = ("sm90", "sm80")
FORMATS = ("plain", "int8", "int8_by_channel", "fp8", "fp8_by_token", "int4")  # as in custom_ops/rules/abi.h
LATENT_FORMATS = ("plain", "fp8", "fp8_ds_mla")  # as LatentFormat in custom_ops/rules/mla.h


class Variant(NamedTuple):
    """All that a GPU's attention kernel is compiled for."""

    dtype: str
    qk_dim: int
    v_dim: int
    format: str = "plain"
    invariant: bool = False
    adjusts: bool = False  # has a soft cap, ALiBi, or a mask beyond the causal one and a window
    blocks: bool = False  # has a block-sparse pattern


@dataclass(frozen=True)
class Library:
    """One shared object. Paths are relative to custom_ops/."""

    name: str
    compiler: Literal["c++", "nvcc"]
    sources: tuple[str, ...]
    flags: tuple[str, ...] = ()
    uses_tvm_ffi: bool = False
    precompile_args: str = "--arch cpu"
    uses_paddle: bool = False
    arch: int = 0  # of the GPU that it runs on

    @property
    def precompile_command(self) -> str:
        """What builds this library ahead of time, for error messages."""
        return f"python -m fd_attention.runtime.precompile {self.precompile_args}"


def binding() -> Library:
    return Library("binding", "c++", ("binding.cc",), uses_tvm_ffi=True)


def paddle_op() -> Library:
    """The op of static graphs. As with Paddle's own recipe, what libpaddle.so loads defines its symbols."""
    flags = ("-O1", "-Wl,-z,undefs", "-Wl,--no-as-needed")
    return Library("paddle_op", "c++", ("paddle/op.cc",), flags, True, "--paddle-op", uses_paddle=True)


def cpu(family: str) -> Library:
    """Plan, write and attend for one instruction set, at every dtype and shape."""
    sources = tuple(
        f"cpu/{name}.cc" for name in ("plan", "write", "gather", "attend", "quantise", "recompute")
    )
    mla = ("cpu/mla/write.cc", "cpu/mla/attend.cc", "cpu/mla/indexer.cc", "cpu/mla/indices.cc")
    return Library(f"cpu_{family}", "c++", sources + mla, ("-fopenmp", *CPU_FLAGS[family]))


def _stands_in_for_sm80(family: str | None, arch: int) -> bool:
    """Hopper has a family of its own, so there the sm80 family is the very PTX that an A100 runs."""
    return (family, arch) == ("sm80", 90)


def _target(family: str | None, arch: int) -> str:
    if _stands_in_for_sm80(family, arch):
        return f"-gencode=arch=compute_80,code=sm_{arch}"
    name = "90a" if arch == 90 else str(arch)
    return f"-gencode=arch=compute_{name},code=sm_{name}"


def _element(dtype: str) -> str:
    return f"-DFDA_ELEMENT={'__half' if dtype == 'float16' else '__nv_bfloat16'}"


def _any_shape(name: str, sources: tuple[str, ...], family: str | None, arch: int, args: str = "") -> Library:
    if _stands_in_for_sm80(family, arch):
        name, args = f"{name}_{family}", f" --kernels {family}{args}"
    flags = (_target(family, arch), *settings.nvcc_flags())
    args = f"--arch {arch}{args}"
    return Library(f"{name}_sm{arch}", "nvcc", sources, flags, precompile_args=args, arch=arch)


def gpu_common(arch: int, family: str | None = None) -> Library:
    """Plan and write for an architecture (90 is sm_90) and a family, by default its best, at every shape."""
    sources = tuple(
        f"cuda/{name}.cu" for name in ("device", "plan", "write", "gather", "quantise", "recompute")
    )
    return _any_shape("cuda", sources, family, arch)


def gpu_attend(family: str, arch: int, variant: Variant) -> Library:
    """One attention kernel. Head sizes share the kernel of the next multiple of 64."""
    dtype, qk_dim, v_dim, cache_format, invariant, adjusts, blocks = variant
    qk_dim, v_dim = (-(-dim // 64) * 64 for dim in (qk_dim, v_dim))
    debug = settings.switch("FDA_DEBUG")
    flags = (
        _target(family, arch),
        _element(dtype),
        f"-DFDA_QK_DIM={qk_dim}",
        f"-DFDA_V_DIM={v_dim}",
        f"-DFDA_FORMAT={FORMATS.index(cache_format)}",
        f"-DFDA_INVARIANT={invariant:d}",
        f"-DFDA_ADJUSTS={adjusts:d}",
        f"-DFDA_BLOCKS={blocks:d}",
        *(("-DFDA_DEBUG", "-lineinfo") if debug else ()),
        *settings.nvcc_flags(),
    )
    name = f"attend_{family}_sm{arch}_{dtype}_{qk_dim}_{v_dim}" + f"_{cache_format}" * (
        cache_format != "plain"
    )
    name += "_invariant" * invariant + "_adjusts" * adjusts + "_blocks" * blocks + "_debug" * debug
    args = f"--arch {arch} --kernels {family} --dtype {dtype} --head-dim {qk_dim}/{v_dim}"
    args += f" --cache-format {cache_format}" * (cache_format != "plain")
    args += " --invariant" * invariant + " --adjusts" * adjusts + " --blocks" * blocks
    return Library(name, "nvcc", (f"{family}/attend.cu",), flags, precompile_args=args, arch=arch)


def gpu_mla(work: str, family: str, arch: int, dtype: str, latent_format: str) -> Library:
    """The library that has fda_mla_<work>. Only attention is compiled for a dtype and a format."""
    if work not in ("attend", "select"):
        sources = ("cuda/mla/write.cu", "cuda/mla/gather.cu", "cuda/mla/indices.cu")
        return _any_shape("mla", sources, family, arch, " --mla")
    flags, args = (_target(family, arch), *settings.nvcc_flags()), f"--arch {arch} --kernels {family} --mla"
    name = f"mla_{work}_{family}_sm{arch}"
    if work == "attend":
        name, args = f"{name}_{dtype}_{latent_format}", f"{args} {latent_format} --dtype {dtype}"
        flags += (_element(dtype), f"-DFDA_LATENT_FORMAT={LATENT_FORMATS.index(latent_format)}")
    if settings.switch("FDA_DEBUG"):
        name, flags = f"{name}_debug", (*flags, "-DFDA_DEBUG", "-lineinfo")
    return Library(name, "nvcc", (f"{family}/mla/{work}.cu",), flags, precompile_args=args, arch=arch)
