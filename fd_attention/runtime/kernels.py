"""Chooses the kernels for a device."""

import functools
from typing import NamedTuple

from fd_attention.runtime import frameworks, libraries, native, settings
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.libraries import Variant
from fd_attention.runtime.specs import Device


class Attend(NamedTuple):
    """Addresses of an attention kernel and, on a GPU, of the function that tells the planner its tiles."""

    function: int
    tiling: int


class Mla(NamedTuple):
    """Addresses of an entry point of custom_ops/rules/mla.h, and of what sizes its scratch, if any."""

    function: int
    scratch_bytes: int = 0


class Kernels:
    """One family of kernels, built for one architecture (0 for the CPU). The attributes are addresses."""

    def __init__(self, family: str, arch: int) -> None:
        self.family, self.arch = family, arch
        self._common = common = libraries.gpu_common(arch, family) if arch else libraries.cpu(family)
        names = ("plan_bytes", "plan", "write", "gather", "quantise", "recompute")
        self.common = [native.address(common, f"fda_{name}") for name in names]
        if arch:
            self.capture_id = native.address(common, "fda_capture_id")
            self.mapped_words = native.address(common, "fda_mapped_words")

    def attend(self, variant: Variant) -> Attend:
        return _attend(self, variant)

    def mla(self, work: str, dtype: str, latent_format: str) -> Mla:
        return _mla(self, work, dtype, latent_format)


@functools.cache
def _mla(kernels: Kernels, work: str, dtype: str, latent_format: str) -> Mla:
    if not kernels.arch:
        return Mla(native.address(kernels._common, f"fda_mla_{work}"))
    library = libraries.gpu_mla(work, kernels.family, kernels.arch, dtype, latent_format)
    names = (work, "scratch_bytes") if work in ("attend", "select") else (work,)
    return Mla(*(native.address(library, f"fda_mla_{name}") for name in names))


@functools.cache
def _attend(kernels: Kernels, variant: Variant) -> Attend:
    if not kernels.arch:
        return Attend(native.address(kernels._common, "fda_attend"), 0)
    library = libraries.gpu_attend(kernels.family, kernels.arch, variant)
    return Attend(native.address(library, "fda_attend"), native.address(library, "fda_tiling"))


_kernels = functools.cache(Kernels)
_chosen: dict[tuple[Device, str], Kernels] = {}


def gpu_families(arch: int) -> list[str]:
    """The families that run on an architecture, best first."""
    if arch < 80:
        raise ValueError(f"fd_attention needs a GPU of compute capability 8.0 or later, not {arch / 10}")
    return ["sm90", "sm80"] if arch == 90 else ["sm80"]


def kernels_for(device: Device, like: Tensor, family: str | None = None) -> Kernels:
    """The best kernels for the device that `like` is on, or those that `family` or else FDA_KERNELS names."""
    key = (device, family or settings.forced_kernels())
    if key not in _chosen:
        arch = frameworks.gpu_arch(like, device.number) if device.kind == "cuda" else 0
        _chosen[key] = _kernels(choose_family(device, arch, key[1]), arch)
    return _chosen[key]


def is_capturing(device: Device, like: Tensor) -> bool:
    """Whether a CUDA graph is capturing the current stream of the framework that `like` is from."""
    return device.kind == "cuda" and native.binding().context(like, kernels_for(device, like).capture_id) < 0


def choose_family(device: Device, arch: int, forced: str) -> str:
    """`forced` is as FDA_KERNELS. This loads no kernels."""
    known = [*libraries.GPU_FAMILIES, *libraries.CPU_FLAGS]
    names = [name.strip() for name in forced.split(",") if name.strip()]
    if any(name not in known for name in names):
        raise ValueError(f"FDA_KERNELS={forced!r}: the names are {', '.join(known)}")
    available = gpu_families(arch) if arch else native.binding().cpu_kernels
    wanted = [name for name in names if (name in libraries.GPU_FAMILIES) == bool(arch)]
    if len(wanted) > 1 or (wanted and wanted[0] not in available):
        raise ValueError(f"FDA_KERNELS={forced!r}: {device} can run one of {', '.join(available)}")
    return (wanted or available)[0]
