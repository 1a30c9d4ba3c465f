"""Finds the compilers and runs them."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from fd_attention.runtime import cuda_releases
from fd_attention.runtime.cuda_releases import Release
from fd_attention.runtime.libraries import Library

# With `-z defs` a call into a library that we do not link, such as libcuda, fails here and not at loading.
_FLAGS = {
    "c++": "-std=c++17 -O3 -shared -fPIC -fvisibility=hidden -Wl,-z,defs",
    "nvcc": "-std=c++17 -O3 -shared -Xcompiler=-fPIC,-fvisibility=hidden -Xlinker=-z,defs -cudart=static "
    "--expt-relaxed-constexpr -Xptxas=-v",
}


class BuildError(RuntimeError):
    """A native library is not in the cache and could not be put there."""


def flags(library: Library) -> list[str]:
    """The arguments that decide what the compiler makes. They name no folder of this machine."""
    return [*_FLAGS[library.compiler].split(), *library.flags]


def find_compiler(library: Library) -> list[str]:
    """The start of the command line."""
    if library.compiler == "c++":
        chosen = shlex.split(os.environ.get("CXX", ""))
        command = chosen or ["c++"]
        problem = f"CXX names {command[0]}, which is no program" if chosen else "there is no c++ on PATH"
        remedy = "Install g++ (`apt-get install g++`), or set CXX to a C++17 compiler that has OpenMP"
    else:
        home = os.environ.get("CUDA_HOME")
        command = [str(Path(home, "bin", "nvcc")) if home else "nvcc"]
        problem = f"CUDA_HOME={home} holds no bin/nvcc" if home else "there is no nvcc on PATH"
        remedy = cuda_releases.remedy(library.arch)
    if not shutil.which(command[0]):
        raise BuildError(
            f"cannot compile {library.name}: {problem}. {remedy}. Or copy into FDA_CACHE_DIR a cache made on "
            f"another machine by `{library.precompile_command}`."
        )
    return command


def check_nvcc(compiler: list[str], library: Library) -> Release:
    """Its release, if it can build this library and the driver can run the result."""
    printed = _run(library, [*compiler, "--version"])
    found = re.search(r"release (\d+)\.(\d+)", printed)
    if not found:
        raise BuildError(f"cannot compile {library.name}: nvcc names no CUDA release:\n{printed}")
    release, elsewhere = Release(int(found[1]), int(found[2])), ""
    if release < cuda_releases.OLDEST:
        problem = f"CUDA {release}, but the kernels need {cuda_releases.OLDEST} or later"
    elif conflict := cuda_releases.driver_conflict(release):
        problem = conflict
        elsewhere = " To compile for another machine, hide this one's GPUs with CUDA_VISIBLE_DEVICES=''."
    elif f"sm_{library.arch}" not in _run(library, [*compiler, "--list-gpu-code"]).split():
        problem = f"CUDA {release}, which cannot build for sm_{library.arch}"
    else:
        return release
    raise BuildError(
        f"cannot compile {library.name}: {shutil.which(compiler[0])} is from {problem}. "
        f"{cuda_releases.remedy(library.arch)}.{elsewhere}"
    )


def paddle_folder() -> Path:
    """Found without importing Paddle, whose GPU build needs a driver for that."""
    spec = importlib.util.find_spec("paddle")
    if not (spec and spec.origin):
        raise BuildError("the op for static graphs is built against Paddle, which is not installed")
    return Path(spec.origin).parent


def compile_library(compiler: list[str], library: Library, sources: Path, output: Path) -> str:
    """Writes `output`, and returns a log: the compiler's version, the command, and what it printed."""
    command = [*compiler, *flags(library), f"-I{sources}", *(str(sources / name) for name in library.sources)]
    if library.uses_tvm_ffi:
        from tvm_ffi import libinfo

        # No rpath: `import tvm_ffi` has loaded its library, from wherever it is, before ours needs it.
        command += [f"-I{folder}" for folder in libinfo.include_paths()]
        command += [f"-L{Path(libinfo.find_libtvm_ffi()).parent}", "-ltvm_ffi"]
    if library.uses_paddle:
        paddle = paddle_folder()
        command += [f"-I{paddle}/include", f"-I{paddle}/include/third_party", f"-L{paddle}/base", "-lpaddle"]
    return _run(library, [*compiler, "--version"]) + _run(library, [*command, "-o", str(output)])


def _run(library: Library, command: list[str]) -> str:
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8", errors="replace"
    )
    log = f"$ {shlex.join(command)}\n{done.stdout}"
    if done.returncode:
        raise BuildError(f"compiling {library.name} failed with exit status {done.returncode}:\n{log}")
    return log
