"""These tests run FastDeploy's own Python on the CPU. docs/contributing/testing.md has the set-up."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TREES = [Path(tree) for tree in os.environ.get("FDA_FASTDEPLOY_TREE", "").split(os.pathsep) if tree]
PYTHON = os.environ.get("FDA_FASTDEPLOY_PYTHON", sys.executable)
_SKIP = pytest.mark.skip(reason="needs a FastDeploy source tree, named by FDA_FASTDEPLOY_TREE")


class Host:
    """A process that has imported FastDeploy, with no variable of its own but these."""

    def __init__(self, tree, folder, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("FD_")}
        self.tree, self._folder, self._calls, self.log = tree, folder, 0, ""
        self._process = subprocess.Popen(
            [PYTHON, Path(__file__).with_name("host") / "server.py", tree, folder],
            env=inherited | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | variables,
            cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
        )  # fmt: skip

    def call(self, function, variables=None, **arguments):
        """Runs a function of host/ in a fork. Raises RuntimeError with the text of what it raised."""
        self._calls += 1
        path = self._folder / f"{self._calls}.json"
        request = {"function": function, "arguments": arguments, "variables": variables or {}}
        path.write_text(json.dumps(request, default=str))
        print(path, file=self._process.stdin, flush=True)
        status = self._process.stdout.readline().strip()
        assert status, "FastDeploy did not import"
        self.log = path.with_suffix(".log").read_text(errors="replace")
        print(self.log)
        assert status == "0", f"the call ended with status {status}"
        reply = json.loads(path.with_suffix(".reply").read_text())
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["result"]

    def has(self, path, text=""):
        """Whether the tree has this file, with this text in it."""
        file = self.tree / path
        return file.exists() and text in file.read_text(encoding="utf-8")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()


@pytest.fixture(
    scope="session",
    params=[pytest.param(tree, id=tree.name) for tree in TREES]
    or [pytest.param(None, id="absent", marks=_SKIP)],
)
def tree(request):
    assert (request.param / "fastdeploy" / "envs.py").exists(), (
        f"{request.param} is no FastDeploy source tree"
    )
    return request.param.resolve()


@pytest.fixture(scope="session")
def start_host(tree, tmp_path_factory):
    return lambda **variables: Host(tree, tmp_path_factory.mktemp("host"), **variables)


@pytest.fixture(scope="session")
def host(start_host):
    """With the README's switch."""
    with start_host(FD_PLUGINS="fd_attention") as host:
        yield host


@pytest.fixture(scope="module")
def stock_host(start_host):
    with start_host() as host:
        yield host


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(family) is the folder of a model from checkpoints.py."""
    import checkpoints

    return functools.cache(lambda family: checkpoints.make(family, tmp_path_factory.mktemp(family)))
