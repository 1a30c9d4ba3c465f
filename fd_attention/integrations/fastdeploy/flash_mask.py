"""FlashAttention 4, from the optional flash-mask package. Only a stand-in for that package has been run."""

import functools
import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable
from typing import Any

from fd_attention.runtime.frameworks import Tensor

_FLAG = "FLAGS_flash_attn_version"
MAX_HEAD_DIM = 128  # above it, as with four bounds for a key, the package turns to Paddle's own kernels
_flag_lock = threading.Lock()  # or one thread would restore the value that another had set


@functools.cache
def _load() -> Callable[..., Any] | str:
    """The package's function, or why there is none."""
    try:
        if "flash_mask" not in sys.modules and importlib.util.find_spec("flash_mask"):
            # It is written against torch's names, which Paddle then answers to.
            sys.modules["paddle"].enable_compat(scope={"flash_mask", "cutlass"})
        function: Callable[..., Any] = importlib.import_module(
            "flash_mask.cute.interface"
        ).flashmask_attention
    except ImportError as error:
        return f"the flash-mask package does not import: {error}"
    return function


def why_unavailable(arch: int, paddle: bool, head_dim: int = MAX_HEAD_DIM, bounds: int = 2) -> str | None:
    """`head_dim` is the larger of q's and v's, and `bounds` the mask's for each key."""
    if arch // 10 != 10:
        have = f"this one has {arch / 10}" if arch else "there is none"
        return f"the flash-mask package needs a GPU of compute capability 10.x, and {have}"
    if not paddle:
        return "the flash-mask package takes Paddle tensors only"
    if head_dim > MAX_HEAD_DIM:
        return f"the flash-mask package takes heads of up to {MAX_HEAD_DIM}, not {head_dim}"
    if bounds != 2:
        return f"the flash-mask package takes 2 bounds for each key, not {bounds}"
    loaded = _load()
    return loaded if isinstance(loaded, str) else None


def attend(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """For Paddle tensors [rows, heads, dim], once why_unavailable() has found no reason."""
    paddle, function = sys.modules["paddle"], _load()
    assert callable(function)
    with _flag_lock, paddle.no_grad():
        before = paddle.get_flags([_FLAG])
        try:
            paddle.set_flags({_FLAG: 4})
            out, lse = function(
                q[None], k[None], v[None],
                startend_row_indices=bounds, causal=False, return_softmax_lse=True, training=True,
            )  # fmt: skip
        finally:
            paddle.set_flags(before)
    return out[0], lse
