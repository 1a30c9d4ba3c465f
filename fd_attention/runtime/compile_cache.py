"""Compiles a library on first use and keeps it.

An entry is `<name>-<key>.so`, with the compiler's version and output beside it in `<name>-<key>.log`. The
library ends with the SHA-256 of its other bytes, which the loader ignores. So one rename publishes it, and a
reader can tell a whole library from a damaged one without a lock or a write. In a CUDA library, nvcc's
release comes just before the checksum.
"""

import contextlib
import hashlib
import json
import os
import platform
import re
import shutil
import struct
import sys
import tempfile
from pathlib import Path

import filelock

from fd_attention.runtime import cuda_releases, settings, toolchain
from fd_attention.runtime.cuda_releases import Release
from fd_attention.runtime.libraries import SOURCES, Library
from fd_attention.runtime.toolchain import BuildError

_INCLUDE = re.compile(rb'^\s*#\s*include\s*"([^"\n]+)"', re.MULTILINE)
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_TOO_NEW = "built with"
_RELEASE = struct.Struct("<2H")


def build(library: Library) -> Path:
    """The library's file, compiled now if the cache lacks it."""
    path = _entry(library)
    try:
        if not (defect := _defect(library, path)):
            return path
        if settings.switch("FDA_NO_COMPILE"):
            nvcc = f" {cuda_releases.remedy(library.arch)}." if defect.startswith(_TOO_NEW) else ""
            raise BuildError(
                f"{path} is {defect}, and FDA_NO_COMPILE=1 forbids compiling it. Build it with "
                f"`{library.precompile_command}`, where that variable is unset and FDA_CACHE_DIR names this "
                f"cache or one that you then copy here.{nvcc}"
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        # The kernel releases this lock when its holder dies, however that happens.
        with filelock.FileLock(path.with_name(f"{_own_stem(path)}.lock")):
            defect = _defect(library, path)
            published = not defect or _compile(library, path, defect)
    except OSError as error:
        raise BuildError(
            f"cannot keep {path.name} in the compile cache {path.parent}: {error}. Set FDA_CACHE_DIR to a "
            f"folder that you can write, or have its owner run `{library.precompile_command}`."
        ) from error
    return path if published else build(library)


def log_of(path: Path) -> Path:
    """Where the compiler's version and output are for a library that build() returned."""
    return path.with_suffix(".log")


def _entry(library: Library) -> Path:
    """Nothing that differs between two machines that can run the same library may enter the key."""
    key = [platform.machine(), library.compiler, toolchain.flags(library), library.sources, _digests(library)]
    if library.compiler == "nvcc":
        key.append(_RELEASE.format)  # an entry without this record is another entry
    if library.uses_tvm_ffi:
        import tvm_ffi

        key.append(tvm_ffi.__version__)  # stands for its headers
    if library.uses_paddle:  # this file names the release, its commit and its CUDA
        key.append((toolchain.paddle_folder() / "version" / "__init__.py").read_text(encoding="utf-8"))
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return settings.cache_dir() / f"{library.name}-{digest[:16]}.so"


def _digests(library: Library) -> dict[str, str]:
    """A hash of each source, and of each header that they reach through `#include "..."`."""
    digests: dict[str, str] = {}
    pending = list(library.sources)
    while pending:
        name = os.path.normpath(pending.pop())
        if name not in digests:
            text = (SOURCES / name).read_bytes()
            digests[name] = hashlib.sha256(text).hexdigest()
            for header in map(os.fsdecode, _INCLUDE.findall(text)):
                places = (os.path.join(os.path.dirname(name), header), header)  # in the compiler's order
                pending += [place for place in places if (SOURCES / place).is_file()][:1]
    return digests


def _defect(library: Library, path: Path) -> str | None:
    """Why the entry cannot be used, if so. Loading a truncated library would kill the process with SIGBUS."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return "missing"
    data, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    if hashlib.sha256(data).digest() != checksum:
        return "damaged"
    if library.compiler == "nvcc":
        release = Release(*_RELEASE.unpack(data[-_RELEASE.size :]))
        if conflict := cuda_releases.driver_conflict(release):
            return f"{_TOO_NEW} {conflict}"
    return None


def _compile(library: Library, path: Path, defect: str) -> bool:
    """Needs the entry's lock. Publishes nothing if a source is edited meanwhile: the key would be wrong."""
    compiler = toolchain.find_compiler(library)
    release = _RELEASE.pack(*toolchain.check_nvcc(compiler, library)) if library.compiler == "nvcc" else b""
    sys.stderr.write(f"fd_attention: compiling {library.name} into {path.parent}, where it is {defect}\n")
    sys.stderr.flush()
    prefix = f"{_own_stem(path)}.partial-"
    for abandoned in path.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # A folder of our own, since the compiler of a killed builder may still be writing to that builder's.
    with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as folder:
        partial = Path(folder, path.name)
        log = toolchain.compile_library(compiler, library, SOURCES, partial)
        if _entry(library) != path:
            return False
        data = partial.read_bytes() + release
        partial.write_bytes(data + hashlib.sha256(data).digest())
        log_of(partial).write_text(log, encoding="utf-8", errors="replace")
        _publish(library, partial, path)
    return True


def _publish(library: Library, partial: Path, path: Path) -> None:
    """The folder's mode decides who may read an entry. If it is sticky, another user's files must stay."""
    partial.chmod(0o755)
    log_of(partial).chmod(0o644)
    with contextlib.suppress(PermissionError):
        log_of(partial).replace(log_of(path))
    try:
        partial.replace(path)
    except PermissionError:
        if _defect(library, path):
            raise


def _own_stem(path: Path) -> str:
    """For a lock or a folder of work. Each user has their own, since they may not open another's."""
    return f"{path.stem}.{os.geteuid()}"
