"""Chooses the kernels for a device."""

import ctypes
import functools

from fd_attention.runtime import frameworks, libraries, native, settings
from fd_attention.runtime.abi import Address
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.libraries import Variant
from fd_attention.runtime.specs import Device

_host_words: list[ctypes.Array[ctypes.c_uint64]] = []


class Kernels:
    """One family of kernels, built for one architecture (0 for the CPU)."""

    def __init__(self, family: str, arch: int) -> None:
        self.family, self.arch = family, arch
        self._common = libraries.gpu_common(arch, family) if arch else libraries.cpu(family)
        self._entries: dict[tuple[str, Variant | None, str], Address] = {}
        self.capture_id = self.entry("capture_id") if arch else Address(0)

    def entry(self, name: str, variant: Variant | None = None, beside: str = "") -> Address:
        """The address of fda_<name>. Its library is compiled now if the cache lacks it.

        On a GPU that is the variant's library for this entry point, or for the one that it is `beside`.
        """
        key = name, variant, beside
        if key not in self._entries:
            own = variant and self.arch and variant.libraries(self.family, self.arch)[beside or name]
            self._entries[key] = native.address(own or self._common, f"fda_{name}")
        return self._entries[key]

    def has(self, library: str, variant: Variant) -> bool:
        """Whether the variant has a library of that name for these kernels."""
        return bool(self.arch) and library in variant.libraries(self.family, self.arch)

    def host_words(self, device_number: int, count: int) -> Address:
        """Zeroed 64-bit words of host memory that these kernels can read and write. They are never freed."""
        if self.arch:
            return Address(native.binding().mapped_words(self.entry("mapped_words"), device_number, count))
        _host_words.append(words := (ctypes.c_uint64 * count)())
        return Address(ctypes.addressof(words))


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
