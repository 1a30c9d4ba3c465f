"""Imports FastDeploy once, and forks for each call: python server.py TREE FOLDER.

A line of standard input names a JSON file with a function of this folder, its arguments and its variables.
The child leaves its result and its output beside that file, and then a line says that it has ended.
"""

import importlib
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import sandbox


def call(path):
    request = json.loads(path.read_text())
    os.environ.update(request["variables"])
    module, name = request["function"].split(".")
    try:
        reply = {"result": getattr(importlib.import_module(module), name)(**request["arguments"])}
    except Exception as error:
        traceback.print_exc()
        reply = {"error": f"{type(error).__name__}: {error}"}
    path.with_suffix(".reply").write_text(json.dumps(reply))


def serve(tree, folder):
    ended = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    sandbox.enter(tree, folder)
    importlib.import_module("fastdeploy.worker.worker_process")  # as a worker starts
    for line in sys.stdin:
        path = Path(line.strip())
        if not (child := os.fork()):
            with path.with_suffix(".log").open("w") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            try:
                call(path)
            finally:
                sys.stdout.flush()
                os._exit(0)
        print(os.waitpid(child, 0)[1], file=ended)


if __name__ == "__main__":
    serve(*sys.argv[1:])
