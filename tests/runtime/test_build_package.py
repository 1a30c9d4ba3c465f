"""What an installation holds and requires."""

import os
import subprocess
import sys
import zipfile
from email import message_from_bytes

import pytest
from paths import ROOT


def python(*arguments, cwd, **variables):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, so that a file missing from either is missing here."""
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("dist")
    python("-m", "hatchling", "build", "--target=sdist", f"--directory={folder}", cwd=ROOT)
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")
    python("-m", "pip", "wheel", *offline, *folder.glob("*.tar.gz"), cwd=folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_is_one_package_with_every_native_source(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    sources = [path.relative_to(ROOT) for path in (ROOT / "custom_ops").rglob("*.*")]
    assert sources and {f"fd_attention/{source}" for source in sources} <= set(names)
    assert all(name.startswith(("fd_attention/", "fd_attention-")) for name in names)


def test_only_the_cpu_extra_installs_paddle(wheel):
    (info,) = (entry for entry in zipfile.Path(wheel).iterdir() if entry.name.endswith(".dist-info"))
    requirements = message_from_bytes((info / "METADATA").read_bytes()).get_all("Requires-Dist")
    (paddle,) = (requirement for requirement in requirements if requirement.startswith("paddlepaddle"))
    assert paddle.endswith("extra == 'cpu'")


@pytest.mark.long
def test_the_wheel_runs_attention_outside_the_checkout(wheel, tmp_path):
    pytest.importorskip("paddle")
    python("-m", "pip", "install", "--no-index", "--no-deps", f"--target={tmp_path}", wheel, cwd=tmp_path)
    report = python(ROOT / "tests/support/attend_once.py", cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert f"attention is right: {tmp_path}/fd_attention/" in report
