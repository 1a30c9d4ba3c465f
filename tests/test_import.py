"""What importing the package does."""

import subprocess
import sys
from pathlib import Path

import fd_attention


def test_importing_loads_no_framework():
    program = "import sys, fd_attention; print(sorted({'paddle', 'torch', 'tvm_ffi'} & set(sys.modules)))"
    root = Path(fd_attention.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True).strip() == "[]"
