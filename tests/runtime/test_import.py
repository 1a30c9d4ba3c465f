"""What importing the package does."""

import subprocess
import sys
from pathlib import Path

import pytest

import fd_attention


def test_importing_loads_no_framework():
    program = "import sys, fd_attention; print(sorted({'paddle', 'torch', 'tvm_ffi'} & set(sys.modules)))"
    root = Path(fd_attention.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True).strip() == "[]"


_HIDE = """
import sys, paddle
del paddle.base.dygraph.base.in_sot_simulation_mode
for name in ["paddle.static.pir_io", *(name for name in sys.modules if name.startswith("paddle.jit."))]:
    sys.modules[name] = None
"""
_EAGER = """
import fd_attention as fda
x, caches = paddle.ones([3, 2, 16], "bfloat16"), [paddle.zeros([2, 2, 16, 16], "bfloat16") for _ in "kv"]
starts, lengths, table = (paddle.to_tensor(x, "int32") for x in ([0, 3], [3], [[1]]))
batch = fda.Batch(starts, lengths, table)
fda.write_cache(x, x, *caches, batch)
outs = fda.paged_attention(x, *caches, batch), fda.flash_attn_func(x, x, x, starts, starts)[0]
print([float(out.astype("float32").mean()) for out in outs])
"""


@pytest.mark.long
def test_eager_calls_need_none_of_paddle_s_jit_names():
    pytest.importorskip("paddle")
    root = Path(fd_attention.__file__).parents[1]
    printed = subprocess.check_output([sys.executable, "-c", _HIDE + _EAGER], cwd=root, text=True)
    assert printed.splitlines()[-1] == "[1.0, 1.0]"
