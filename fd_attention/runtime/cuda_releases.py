"""Which releases of CUDA suit a GPU and this machine's driver.

The libraries hold machine code and no PTX, so a driver runs those of any release whose major version is no
later than its own.
"""

import ctypes
import os
from typing import NamedTuple


class Release(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


OLDEST = Release(12, 6)
# What to install for each architecture. 12.9 runs on the most drivers, of the releases that know Blackwell.
_ADVISED = dict.fromkeys((80, 86, 87, 89, 90, 100, 101, 103, 120, 121), Release(12, 9))
_ADVISED |= dict.fromkeys((88, 110), Release(13, 0))
_DRIVER = "libcuda.so.1"


def of_driver() -> Release | None:
    """None if there is no driver, or if the GPUs are hidden. This does not initialise CUDA."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return None
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)):  # the toolkit's stub, in an image that only builds
        return None
    return Release(version.value // 1000, version.value % 1000 // 10)


def driver_conflict(release: Release) -> str | None:
    """Why the driver cannot run what this release compiles, if it cannot."""
    driver = of_driver()
    if driver and driver.major < release.major:
        return f"CUDA {release}, too new for this machine, whose driver supports CUDA {driver}"
    return None


def remedy(arch: int) -> str:
    """How to get an nvcc that builds for this architecture, and a driver that runs the result."""
    advised = _ADVISED.get(arch)
    if not advised:
        toolkit = f"in a release whose `nvcc --list-gpu-code` lists sm_{arch}"
    elif driver_conflict(advised):
        return f"Update the driver to one for CUDA {advised.major} or later, and use nvcc {advised}"
    else:
        toolkit = f"{advised} (`conda install -c conda-forge cuda-nvcc={advised}`)"
    return f"Install the CUDA toolkit {toolkit}, and set CUDA_HOME to its folder"
