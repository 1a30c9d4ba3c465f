"""nvcc against the driver and the GPU, with a stand-in for nvcc and one for the driver's library."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
from paths import ROOT

from fd_attention.integrations.fastdeploy.signals import libraries as signals
from fd_attention.operators.attention.kernels import Variant
from fd_attention.operators.mla.kernels import LatentVariant
from fd_attention.runtime import cuda_releases, libraries
from fd_attention.runtime.compile_cache import build, log_of
from fd_attention.runtime.toolchain import BuildError

HOPPER = libraries.gpu_common(90)
ARCHS = {"12.4": "80 90", "12.6": "80 86 89 90", "12.9": "80 90 100 120", "13.0": "80 90 100 110 120"}
NVCC = """#!/bin/bash
case $1 in
  --version) echo "Cuda compilation tools, release {0}, V{0}.1";;
  --list-gpu-code) printf 'sm_%s\\n' {1};;
  *) echo {0} >> {2}; echo "made by {0}" > "${{@: -1}}";;
esac
"""


class Machine:
    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        (folder / "compiles").touch()
        monkeypatch.setenv("FDA_CACHE_DIR", str(folder / "cache"))
        monkeypatch.setattr(cuda_releases, "_DRIVER", str(folder / "absent.so"))
        for name in ("FDA_NO_COMPILE", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)

    def install_nvcc(self, release):
        script = self.folder / release / "bin/nvcc"
        script.parent.mkdir(parents=True)
        script.write_text(NVCC.format(release, ARCHS.get(release, ""), self.folder / "compiles"))
        script.chmod(0o755)
        self.monkeypatch.setenv("CUDA_HOME", str(script.parents[1]))

    def install_driver(self, version, status=0):
        path = self.folder / f"driver{version}" / "libcuda.so.1"
        path.parent.mkdir()
        source = f'extern "C" int cuDriverGetVersion(int* v) {{ *v = {version}; return {status}; }}'
        subprocess.run(
            ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", path], input=source.encode(), check=True
        )
        self.monkeypatch.setattr(cuda_releases, "_DRIVER", str(path))
        return path

    def compiles(self):
        return (self.folder / "compiles").read_text().split()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("nvcc", "driver", "arch", "message"),
    [
        ("13.0", 12080, 90, r"CUDA 13\.0.*driver supports CUDA 12\.8.*cuda-nvcc=12\.9"),
        ("12.6", 11080, 80, r"driver supports CUDA 11\.8.*Update the driver to one for CUDA 12"),
        ("12.6", 12080, 100, r"CUDA 12\.6.*sm_100.*cuda-nvcc=12\.9"),
        ("12.6", None, 120, r"CUDA 12\.6.*sm_120.*cuda-nvcc=12\.9"),
        ("12.9", 13000, 110, r"CUDA 12\.9.*sm_110.*cuda-nvcc=13\.0"),
        ("13.0", 12080, 110, r"Update the driver to one for CUDA 13"),
        ("13.0", None, 990, r"sm_990.*`nvcc --list-gpu-code` lists sm_990"),
        ("12.4", 12040, 80, r"CUDA 12\.4.*12\.6 or later.*cuda-nvcc=12\.9"),
        ("unknown", None, 90, "names no CUDA release"),
    ],
)
def test_an_nvcc_that_does_not_suit_is_refused_before_it_compiles(nvcc, driver, arch, message, machine):
    machine.install_nvcc(nvcc)
    if driver:
        machine.install_driver(driver)
    for library in (
        libraries.gpu_common(arch),
        Variant("bfloat16", 128, 128).libraries("sm80", arch)["attend"],
        LatentVariant("bfloat16", "plain").libraries("sm80", arch)["mla_write"],
        LatentVariant("bfloat16", "plain").libraries("sm80", arch)["mla_attend"],
        signals.library(arch),
    ):
        with pytest.raises(BuildError, match=message):
            build(library)
    assert machine.compiles() == []


@pytest.mark.parametrize(
    ("nvcc", "driver"),
    [
        pytest.param("12.9", (12000,), id="older_minor_release"),
        pytest.param("12.6", (13010,), id="newer_major_release"),
        pytest.param("13.0", None, id="no_driver"),
        pytest.param("13.0", (12060, 34), id="the_toolkits_stub"),
    ],
)
def test_an_nvcc_that_suits_compiles_once(nvcc, driver, machine):
    machine.install_nvcc(nvcc)
    if driver:
        machine.install_driver(*driver)
    assert build(HOPPER) == build(HOPPER)
    assert machine.compiles() == [nvcc]


def test_a_cached_library_that_the_driver_cannot_run_is_rebuilt(machine, capsys):
    machine.install_nvcc("13.0")
    log_of(build(HOPPER)).unlink()
    machine.install_driver(12040)
    with pytest.raises(BuildError, match=r"cuda-nvcc=12\.9"):
        build(HOPPER)

    machine.install_nvcc("12.6")
    assert build(HOPPER).read_bytes().startswith(b"made by 12.6")
    assert "built with CUDA 13.0" in capsys.readouterr().err
    machine.install_driver(13000)  # another machine that shares the cache
    build(HOPPER)
    assert machine.compiles() == ["13.0", "12.6"]


def test_a_copied_cache_serves_where_the_driver_can_run_it_and_says_why_not(machine, monkeypatch):
    machine.install_nvcc("13.0")
    path = build(HOPPER)
    monkeypatch.setenv("CUDA_HOME", "/absent")
    monkeypatch.setenv("FDA_NO_COMPILE", "1")
    machine.install_driver(13000)
    assert build(HOPPER) == path
    machine.install_driver(12080)
    with pytest.raises(BuildError, match=r"built with CUDA 13\.0.*supports CUDA 12\.8.*cuda-nvcc=12\.9"):
        build(HOPPER)


def test_the_driver_does_not_concern_the_cpus_libraries(machine, monkeypatch):
    machine.install_nvcc("13.0")
    machine.install_driver(11080)
    monkeypatch.setenv("CXX", f"{os.environ['CUDA_HOME']}/bin/nvcc")
    build(replace(HOPPER, compiler="c++"))
    assert machine.compiles() == ["13.0"]


def test_the_loader_finds_the_driver_and_hiding_the_gpus_builds_for_another_machine(machine):
    machine.install_nvcc("13.0")
    variables = {"LD_LIBRARY_PATH": str(machine.install_driver(12020).parent)}
    program = (
        "from fd_attention.runtime import compile_cache as c, libraries; c.build(libraries.gpu_common(90))"
    )

    def run(**more):
        command, root = [sys.executable, "-c", program], ROOT
        return subprocess.run(command, cwd=root, env=os.environ | variables | more, capture_output=True)

    assert b"driver supports CUDA 12.2" in run().stderr
    assert run(CUDA_VISIBLE_DEVICES="").returncode == 0
    assert machine.compiles() == ["13.0"]
