"""Describe this installation, and test each family of kernels on each framework and device."""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import traceback
from collections.abc import Callable, Iterator

from fd_attention.commands import precompile, trials
from fd_attention.commands.target import FRAMEWORKS, Target, find_targets, variable
from fd_attention.core.checks import UnsupportedOptionError
from fd_attention.integrations.fastdeploy import plugin
from fd_attention.runtime import libraries, settings, toolchain
from fd_attention.runtime.libraries import Library

_PACKAGES = "fd-attention apache-tvm-ffi numpy paddlepaddle paddlepaddle-gpu torch fastdeploy-gpu"
_VARIABLES = (
    "FDA_",
    "FD_ATTENTION_BACKEND",
    "FD_DETERMINISTIC_MODE",
    "FD_PLUGINS",
    "CUDA_HOME",
    "CUDA_VISIBLE_DEVICES",
    "CXX",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--framework", nargs="+", choices=FRAMEWORKS, help="default: all that are installed")
    families = [*libraries.GPU_FAMILIES, *libraries.CPU_FLAGS]
    add("--kernels", nargs="+", choices=families, help="default: all that this machine can run")


def run(args: argparse.Namespace) -> int:
    for name, value in _installation():
        print(f"{name:<17}{value}", flush=True)
    failures = int(importlib.util.find_spec("fastdeploy") is not None and not _fastdeploy_selects())
    chosen = {target: target.chosen_family() for target in find_targets(args.framework)}
    for target, family in chosen.items():
        print(f"{'device':<17}{target}: uses {family}, of {', '.join(target.families())}", flush=True)
    tried = [(t, family) for t in chosen for family in t.families() if family in (args.kernels or [family])]
    if absent := set(args.kernels or ()) - {family for _, family in tried}:
        raise ValueError(f"no device here can run {' or '.join(sorted(absent))}")
    needed = [
        library
        for target, family in tried
        for library in precompile.select([target.arch], trials.VARIANTS, [family])
    ]
    precompile.build_all(needed, quiet=True)  # at once, to be quick. A trial reports what is still missing
    failures += sum(_try_family(target, family, family == chosen[target]) for target, family in tried)
    print(f"\n{failures} failed. Attach this output to a bug report." if failures else "\nAll passed.")
    return 1 if failures else 0


def _installation() -> Iterator[tuple[str, str]]:
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    for name in _PACKAGES.split():
        for distribution in list(importlib.metadata.distributions(name=name))[:1]:
            yield name, distribution.version
    yield "c++", _compiler_version(libraries.binding(), 0)
    yield "nvcc", _compiler_version(libraries.gpu_common(90), 3)
    yield "compile cache", str(settings.cache_dir())
    yield "CPU threads", str(settings.cpu_threads())
    for name, value in sorted(os.environ.items()):
        if name.startswith(_VARIABLES):
            yield "variable", f"{name}={value}"


def _fastdeploy_selects() -> bool:
    """Says which backend, and returns whether any."""
    try:
        backend = plugin.selected_backend()
    except Exception as error:
        print(f"{'FastDeploy':<17}FAILED to select a backend: {type(error).__name__}: {error}", flush=True)
        return False
    package = backend.__module__.partition(".")[0]
    advice = "" if package == "fd_attention" else "; for this package's, set FD_PLUGINS=fd_attention"
    print(f"{'FastDeploy':<17}selects {package}.{backend.__name__}{advice}", flush=True)
    return True


def _compiler_version(library: Library, line: int) -> str:
    try:
        command = [*toolchain.find_compiler(library), "--version"]
    except toolchain.BuildError:
        return "not found"
    printed = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    return "".join(printed[line : line + 1])


def _try_family(target: Target, family: str, is_chosen: bool) -> int:
    print(f"\n{target}, {family} kernels")
    with variable("FDA_KERNELS", family):
        return sum(not _passes(name, trial) for name, trial in trials.trials_for(target, is_chosen).items())


def _passes(name: str, trial: Callable[[], float]) -> bool:
    print(f"  {name:<15}", end="", flush=True)  # first, so that a crash shows where it came
    try:
        error = trial()
    except UnsupportedOptionError as refusal:
        print(f"not available: {refusal}")
        return True
    except Exception:
        print(f"FAILED\n{traceback.format_exc()}")
        return False
    passed = error <= trials.TOLERANCE
    print(f"{'ok' if passed else 'FAILED'}, error {error:.4f}")
    return passed
