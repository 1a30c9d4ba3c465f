"""flash_attn_func: attention over contiguous K and V, and the choice of its version."""

import sys
from typing import Any

from fd_attention.core.batch import Batch
from fd_attention.core.checks import Arguments, Caller, UnsupportedOptionError, describe, whole_number
from fd_attention.core.graphs import between_graphs
from fd_attention.core.layout import model_dtypes
from fd_attention.core.plan import Lengths, LengthsForm, Metadata
from fd_attention.core.steps import Faults
from fd_attention.core.tensors import by_head
from fd_attention.integrations.fastdeploy import flash_mask
from fd_attention.integrations.fastdeploy.ops.mask import key_bounds
from fd_attention.operators.attention import operators
from fd_attention.operators.attention.operands import Operands, Options
from fd_attention.runtime import frameworks, gradients, settings
from fd_attention.runtime.frameworks import Tensor

_CALL = "flash_attn_func"
_CALLER = Caller(
    _CALL,
    key_cache="k",
    value_cache="v",
    new="cu_seqlens_q",
    key_starts="cu_seqlens_k",
    key_bounds="attn_mask_q",
)
_FAMILIES = {2: "sm80", 3: "sm90"}
_forced: int | None = None


def init_flash_attn_version(fa_version: int | None = None) -> int | None:
    """Sets the version that flash_attn_func() uses on GPUs by default, or with None lets it choose the best.

    Returns:
        The version for the current GPU, or None if there is no GPU.

    Raises:
        ValueError: that GPU cannot run `fa_version`.
    """
    global _forced
    arch, paddle = frameworks.current_gpu_arch(), "paddle" in sys.modules
    if fa_version is not None:
        _require("init_flash_attn_version", "fa_version", fa_version, arch, paddle)
    _forced = fa_version
    return default_version(arch, paddle)


@between_graphs
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor = None,
    cu_seqlens_k: Tensor = None,
    max_seqlen_q: Any = None,
    max_seqlen_k: Any = None,
    attn_mask_q: Tensor = None,
    causal: bool = True,
    num_heads: int | None = None,
    kv_num_heads: int | None = None,
    head_dim: int = 128,
    version: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends a ragged batch whose sequences lie one after the other in q, k and v.

    Args:
        q: [tokens, heads, dim]. k and v are [keys, kv_heads, dim], and v's dim may differ. With
            attn_mask_q, num_heads and kv_num_heads, their rows may have any shape, such as [tokens, columns].
        cu_seqlens_q, cu_seqlens_k: int32 [sequences + 1], the running sums of rows and of keys.
        max_seqlen_q, max_seqlen_k: not read; the kernels go by the running sums.
        attn_mask_q: FlashMask's bounds, int32 [1, 1, keys, 2 or 4], in place of the sums and `causal`.
        causal: aligned bottom right, so a sequence's last row sees all its keys.
        num_heads, kv_num_heads, head_dim: checked against the shapes, unless they have their defaults.
        version: 2 for the sm_80 kernel, 3 for the Hopper kernel, 4 for the flash-mask package. With CPU
            tensors, 2 and 3 both mean the CPU kernel.

    Returns:
        out [tokens, heads, v's dim], and the log-sum-exp, float32 [heads, tokens] (version 4: as flash-mask
        gives it). A row that sees no key is 0, with a log-sum-exp of -inf.
    """
    if attn_mask_q is not None and num_heads and kv_num_heads:
        q, k, v = (
            x if getattr(x, "ndim", 3) == 3 else by_head(_CALL, name, x, heads, head_dim)
            for name, x, heads in (("q", q, num_heads), ("k", k, kv_num_heads), ("v", v, kv_num_heads))
        )
    _check_shapes(describe(_CALL, q=q, k=k, v=v), num_heads, kv_num_heads, head_dim)
    return attend_contiguous(q, k, v, cu_seqlens_q, cu_seqlens_k, attn_mask_q, causal, version)


def attend_contiguous(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, attn_mask_q: Tensor,
    causal: bool, version: int | None = None, faults: Faults | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """flash_attn_func(), once q, k and v have been checked."""
    keys = k.shape[0]
    arch, paddle = _arch(q), frameworks.is_paddle(q)
    sizes = max(q.shape[2], v.shape[2]), 4 if tuple(getattr(attn_mask_q, "shape", ()))[-1:] == (4,) else 2
    chosen = default_version(arch, paddle, *sizes) if version is None else version
    if chosen is not None and (arch or chosen not in _FAMILIES):
        _require(_CALL, "version", chosen, arch, paddle, *sizes)
    invariant = settings.switch("FD_DETERMINISTIC_MODE")
    if invariant and (attn_mask_q is not None or chosen == 4):
        cause = (
            "version 4"
            if chosen == 4
            else "attn_mask_q, under which a row's bits depend on where its keys lie"
        )
        raise UnsupportedOptionError(f"{_CALL}: FD_DETERMINISTIC_MODE is not supported with {cause}")

    if chosen == 4 and keys and q.shape[0]:
        if attn_mask_q is None:
            attn_mask_q = key_bounds(_CALL, cu_seqlens_q, cu_seqlens_k, None, keys, bool(causal))
        results = flash_mask.attend(q, k, v, attn_mask_q)
        if gradients.are_due(q, (q, k, v)):
            gradients.refuse(_CALL, results, (q, k, v))
        return results

    if attn_mask_q is None:
        lengths = Lengths(LengthsForm.PACKED, cu_seqlens_q, key_starts=cu_seqlens_k, key_rows=keys)
    else:
        lengths, causal = Lengths(LengthsForm.SINGLETON, key_rows=keys), False
    if not keys:  # the kernels want a row to address, though `lengths` lets no sequence have it
        k, v = (frameworks.zeros(q, (1, *x.shape[1:]), frameworks.dtype_name(x)) for x in (k, v))
    family = _FAMILIES.get(chosen) if arch and chosen else None
    batch = Batch.of(_CALLER, lengths, Metadata(key_bounds=attn_mask_q), faults, family=family)
    options = Options(causal=bool(causal), invariant=invariant)
    out, lse = operators.attend(_CALLER, batch, Operands(q, None, None, k, v), options, lse=True)
    return out, lse.T


def _check_shapes(arguments: Arguments, heads: int | None, kv_heads: int | None, head_dim: int) -> None:
    shape = ("tokens", heads or "heads", "head_dim" if head_dim == 128 else head_dim)
    hint = " by num_heads and head_dim"
    q = arguments.expect("q", shape, *model_dtypes(arguments.device), hint=hint)
    k = arguments.expect(
        "k", ("keys", kv_heads or "kv_heads", q.shape[2]), q.dtype, hint=" by kv_num_heads and q"
    )
    arguments.expect("v", (*k.shape[:2], "v_dim"), q.dtype)


def _arch(like: Tensor) -> int:
    """0 for the CPU."""
    device = describe(_CALL, q=like).device
    return frameworks.gpu_arch(like, device.number) if device.kind == "cuda" else 0


def default_version(arch: int, paddle: bool, *sizes: int) -> int | None:
    """What flash_attn_func() would use, or None for the CPU kernel.

    `sizes` are the last arguments of flash_mask.why_unavailable().
    """
    if not arch:
        return None
    kernels = settings.forced_kernels()
    named = [version for version, family in _FAMILIES.items() if family in kernels]
    if _forced or named:
        return _forced or named[0]
    return 3 if arch == 90 else 2 if flash_mask.why_unavailable(arch, paddle, *sizes) else 4


def _require(call: str, name: str, version: int, arch: int, paddle: bool, *sizes: int) -> None:
    if whole_number(call, name, version, 2, 4) == 4:
        reason = flash_mask.why_unavailable(arch, paddle, *sizes)
    elif arch == 90 or (arch >= 80 and version == 2):
        reason = None
    else:
        have = f"this one has {arch / 10}" if arch else "there is none"
        reason = (
            f"it needs a GPU of compute capability {'9.0' if version == 3 else '8.0 or later'}, and {have}"
        )
    if reason:
        raise ValueError(f"{call}: version {version} is not available: {reason}")
