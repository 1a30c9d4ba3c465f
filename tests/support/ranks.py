"""Runs a test file as the ranks of a paddle.distributed job.

Paddle's store listens on every interface, so the ranks get a network namespace that has only loopback. Their
message queues vanish with an IPC namespace. As a program, this file launches them in there.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

import pytest
from paths import ROOT, SUPPORT

ISOLATED = ["unshare", "--map-root-user", "--net", "--ipc"]
TIMEOUT_SECONDS = 300


def run_ranks(count, *command, **environment):
    """What they all print. Each runs Python with these arguments."""
    pytest.importorskip("paddle")
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs a network namespace")
    path = os.pathsep.join([str(ROOT), str(SUPPORT), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [*ISOLATED, sys.executable, __file__, str(count), *map(str, command)],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": path, "FDA_NUM_THREADS": "1"} | environment,
    )
    assert not done.returncode, done.stdout + done.stderr
    return done.stdout


def launch(count, command):
    with socket.socket() as any_socket:  # SIOCSIFFLAGS with IFF_UP
        fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 1))
    endpoints = [f"127.0.0.1:{6170 + rank}" for rank in range(count)]
    shared = os.environ | {
        "PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo", "PADDLE_MASTER": endpoints[0],
        "PADDLE_TRAINERS_NUM": str(count), "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
    }  # fmt: skip
    ranks = [
        subprocess.Popen(
            [sys.executable, *command],
            env=shared | {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint},
        )
        for rank, endpoint in enumerate(endpoints)
    ]
    try:
        return any(process.wait(TIMEOUT_SECONDS) for process in ranks)
    finally:
        for process in ranks:
            process.kill()


if __name__ == "__main__":
    sys.exit(launch(int(sys.argv[1]), sys.argv[2:]))
