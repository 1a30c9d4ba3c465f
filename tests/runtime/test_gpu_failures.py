"""A CUDA call that fails is an error with its cause, and spoils no later call."""

import os
import shlex
import subprocess
import sys

from paths import SUPPORT


def test_a_call_is_right_after_each_of_its_cuda_calls_has_failed(gpu):
    environment = {
        "FDA_NVCC_FLAGS": shlex.join(["-include", str(SUPPORT / "fail_once.h")]),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    name = f"{gpu.framework.__name__}-{gpu.kernels}"
    subprocess.run([sys.executable, SUPPORT / "retry.py", name], env=os.environ | environment, check=True)
