"""Compiles a library on first use and keeps it."""

import hashlib
import os
import subprocess
from pathlib import Path

from fd_attention.runtime import settings
from fd_attention.runtime.libraries import Library

SOURCES = Path(__file__).parents[2] / "custom_ops"


def build(library: Library) -> Path:
    """The library's file, compiled now if the cache lacks it."""
    digest = hashlib.sha256(repr(library).encode())
    folders = {"rules", *(str(Path(source).parent) for source in library.sources)}
    if library.compiler == "nvcc":
        folders.add("cuda")
    for file in sorted(f for folder in folders for f in (SOURCES / folder).glob("*.*")):
        digest.update(file.read_bytes())
    path = settings.cache_dir() / f"{library.name}-{digest.hexdigest()[:16]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        host = ["-fPIC", "-fvisibility=hidden"]
        command = [library.compiler, "-std=c++17", "-O3", "-shared", f"-I{SOURCES}", *library.flags]
        command += [f"-Xcompiler={flag}" for flag in host] if library.compiler == "nvcc" else host
        command += [str(SOURCES / source) for source in library.sources]
        if library.uses_tvm_ffi:
            from tvm_ffi import libinfo

            command += [f"-I{folder}" for folder in libinfo.include_paths()]
            command += [f"-L{Path(libinfo.find_libtvm_ffi()).parent}", "-ltvm_ffi"]
        subprocess.run([*command, "-o", str(partial)], check=True)
        partial.rename(path)
    return path
