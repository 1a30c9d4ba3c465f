"""How much memory attention takes besides its arguments, known before the cache exists."""

import ctypes

from fd_attention.core.batch_kind import MAX_SEQUENCES
from fd_attention.core.blocks import BlockSparse, check_pattern, pattern_fields
from fd_attention.core.checks import MAX_HEADS, describe, whole_number
from fd_attention.core.layout import MAX_ROWS, PAGE_STEP, Layout, check_head_dim, model_dtypes
from fd_attention.core.plan import Plan
from fd_attention.operators.attention.kernels import Variant
from fd_attention.operators.attention.signature import tiling_of
from fd_attention.runtime import settings
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.kernels import kernels_for

_CALL = "scratch_bytes"
_AttendBytes = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int] * 6)  # in custom_ops/cpu/attention/attend.cc


def scratch_bytes(
    like: Tensor,
    *,
    tokens: int,
    sequences: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    v_dim: int | None = None,
    invariant: bool = False,
    block_sparse: BlockSparse | None = None,
) -> int:
    """The most that a step takes for one kind of layer besides its results, whatever its lengths.

    From the framework's allocator that is the plans of attention and of write_cache(), and the worst case of
    what a call takes until it returns:

    - a copy of q, if V is narrower than K or the mask is more than a causal one with a window or a chunk;
    - the result before it is quantised, if FastDeploy's layer has an out_scale;
    - scales and zero points for each channel, if an integer cache is given fewer.

    On the CPU it adds what the kernels take during a call, with the present number of threads. It leaves out
    the keys that FastDeploy's staged route gathers.

    Layers are of one kind if they make the same calls, with the same shapes and masks. This also compiles the
    kernels that such a layer needs with an unquantised cache.

    Args:
        like: any tensor of the model's dtype, on the device.
        tokens, sequences: the most in a step, padding and empty slots included.
        heads, kv_heads, head_dim, v_dim: the layer's on this rank; v_dim is head_dim by default.
        invariant, block_sparse: as in paged_attention().
    """
    arguments = describe(_CALL, like=like)
    spec = arguments.expect_dtype("like", *model_dtypes(arguments.device))
    dtype = spec.dtype
    heads = whole_number(_CALL, "heads", heads, 1, MAX_HEADS)
    kv_heads = whole_number(_CALL, "kv_heads", kv_heads, 1, heads)
    tokens = whole_number(_CALL, "tokens", tokens, 0, MAX_ROWS // heads)
    sequences = whole_number(_CALL, "sequences", sequences, 0, MAX_SEQUENCES)
    head_dim = whole_number(_CALL, "head_dim", head_dim, 0)
    v_dim = head_dim if v_dim is None else whole_number(_CALL, "v_dim", v_dim, 0)
    for dim in (head_dim, v_dim):
        check_head_dim(f"{_CALL}: the layer", dim)
    blocks = pattern_fields(_CALL, check_pattern(_CALL, block_sparse), heads, kv_heads)
    kernels = kernels_for(arguments.device, like)
    # The size depends on neither the pages, their format nor any other mask.
    variant = Variant(dtype, head_dim, v_dim, invariant=bool(invariant), blocks=block_sparse is not None)
    layout = Layout(
        dtype, "plain", tokens, heads, kv_heads, head_dim, v_dim, PAGE_STEP, 1, blocks=blocks,
        invariant=variant.invariant, tiling=tiling_of(kernels, variant),
    )  # fmt: skip
    write = Layout(dtype, "plain", tokens, kv_heads, kv_heads, head_dim, v_dim, PAGE_STEP, 1, attends=False)
    size = sum(Plan(kernels, arguments.device, each, sequences).num_bytes for each in (layout, write))
    size += tokens * heads * (head_dim + v_dim) * spec.item_bytes  # q's copy and the unquantised result
    size += 2 * kv_heads * (head_dim + v_dim) * 4  # scales and zero points, in float32
    if not kernels.arch:
        attend_bytes = _AttendBytes(kernels.entry("attend_bytes"))
        size += attend_bytes(settings.cpu_threads(), tokens, sequences, heads, kv_heads, bool(invariant))
    return size
