"""The native libraries that every operator shares, and what an operator's own are made of."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from fd_attention.runtime import abi, settings

# A wheel has the sources inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).resolve().parents[1]
SOURCES = (_PACKAGE if (_PACKAGE / "custom_ops").is_dir() else _PACKAGE.parent) / "custom_ops"

_AVX512 = ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c")
CPU_FLAGS = {
    "amx": (*_AVX512, "-mavx512bf16", "-mamx-tile", "-mamx-bf16"),
    "avx512": _AVX512,
    "avx2": ("-mavx2", "-mfma", "-mf16c"),
    "portable": (),
}
GPU_FAMILIES = ("sm90", "sm80")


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
        return f"python -m fd_attention build {self.precompile_args}"


class Variant(Protocol):
    """All that an operator's own GPU kernels are compiled for. It is hashable."""

    def libraries(self, family: str, arch: int) -> dict[str, Library]:
        """By the name of an entry point in it, without its fda_."""


def binding() -> Library:
    flags = (f"-DFDA_DECLARATIONS={abi.declarations()}",)
    return Library("binding", "c++", ("binding.cc",), flags, uses_tvm_ffi=True)


def paddle_op() -> Library:
    """The op of static graphs. As with Paddle's own recipe, what libpaddle.so loads defines its symbols."""
    flags = ("-O1", "-Wl,-z,undefs", "-Wl,--no-as-needed")
    return Library("paddle_op", "c++", ("paddle/op.cc",), flags, True, "--paddle-op", uses_paddle=True)


def cpu(family: str) -> Library:
    """Every operator for one instruction set, at every dtype and shape."""
    return Library(f"cpu_{family}", "c++", sources("cpu/**/*.cc"), ("-fopenmp", *CPU_FLAGS[family]))


def gpu_common(arch: int, family: str | None = None) -> Library:
    """The kernels of every shape, for an architecture (90 is sm_90) and by default its best family.

    They are the sources directly in an operator's folder. Those in its subfolders go into its own libraries.
    """
    return gpu_any_shape("cuda", sources("cuda/*/*.cu"), family, arch)


def sources(pattern: str) -> tuple[str, ...]:
    return tuple(sorted(path.relative_to(SOURCES).as_posix() for path in SOURCES.glob(pattern)))


def gpu_any_shape(
    name: str, files: tuple[str, ...], family: str | None, arch: int, args: str = ""
) -> Library:
    """Kernels whose source is the same for every family. `args` are those of `build` that ask for them."""
    if _stands_in_for_sm80(family, arch):
        name, args = f"{name}_{family}", f" --kernels {family}{args}"
    flags = (_target(family, arch), *settings.nvcc_flags())
    return Library(
        f"{name}_sm{arch}", "nvcc", files, flags, precompile_args=f"--arch {arch}{args}", arch=arch
    )


def gpu_kernel(
    name: str, source: str, family: str, arch: int, macros: dict[str, object], args: str
) -> Library:
    """One of a family's own kernels. `name` has a {} for the target, and `source` one for the family."""
    debug = settings.switch("FDA_DEBUG")
    flags = (
        _target(family, arch),
        *(f"-DFDA_{macro}={value}" for macro, value in macros.items()),
        *(("-DFDA_DEBUG", "-lineinfo") if debug else ()),
        *settings.nvcc_flags(),
    )
    name, args = (
        name.format(f"{family}_sm{arch}") + "_debug" * debug,
        f"--arch {arch} --kernels {family} {args}",
    )
    return Library(name, "nvcc", (source.format(family),), flags, precompile_args=args, arch=arch)


def cuda_element(dtype: str) -> str:
    return "__half" if dtype == "float16" else "__nv_bfloat16"


def _stands_in_for_sm80(family: str | None, arch: int) -> bool:
    """Hopper has a family of its own, so there the sm80 family is the very PTX that an A100 runs."""
    return (family, arch) == ("sm80", 90)


def _target(family: str | None, arch: int) -> str:
    if _stands_in_for_sm80(family, arch):
        return f"-gencode=arch=compute_80,code=sm_{arch}"
    name = "90a" if arch == 90 else str(arch)
    return f"-gencode=arch=compute_{name},code=sm_{name}"
