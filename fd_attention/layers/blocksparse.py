"""vLLM's LocalStridedBlockSparseAttn, on the tensors of either framework."""

import dataclasses
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fd_attention.core.batch import Batch
from fd_attention.core.blocks import BlockSparse, pattern_fields
from fd_attention.core.checks import MAX_HEADS, Arguments, Caller, describe, positive_number, whole_number
from fd_attention.core.graphs import in_graphs
from fd_attention.core.layout import CONTIGUOUS, DTYPES
from fd_attention.core.tensors import check_shape
from fd_attention.operators.attention import operators
from fd_attention.operators.attention.operands import Operands, Options
from fd_attention.runtime import frameworks, tracing
from fd_attention.runtime.frameworks import Tensor

_CALL = "LocalStridedBlockSparseAttn"
_CALLER = Caller(_CALL, new="cu_seqlens_q", key_starts="cu_seqlens_k", key_cache="k", value_cache="v")


class LocalStridedBlockSparseAttnImpl:
    """Causal attention over a ragged batch, under the pattern of fd_attention.BlockSparse.

    Args:
        n_heads: the whole model's query heads.
        max_seqlen: a sequence with more keys is refused.
        local_blocks, vert_stride, block_size, homo_head: as in BlockSparse.
        device, dtype: if given, the inputs must have them.
        active_head_range: (start, end), the heads that this tensor-parallel rank has.
        q_block_size: a multiple of block_size. It never changes the result: the kernels choose their tiles.
        use_spda: picks the method that forward() calls. Both run the same kernels.
    """

    def __init__(
        self,
        n_heads: int,
        max_seqlen: int,
        local_blocks: int,
        vert_stride: int,
        block_size: int,
        device: Any = None,
        dtype: Any = None,
        homo_head: bool = False,
        active_head_range: tuple[int, int] | None = None,
        q_block_size: int | None = None,
        use_spda: bool | None = None,
    ) -> None:
        super().__init__()  # the framework's layer, if a subclass has one
        self.n_heads = whole_number(_CALL, "n_heads", n_heads, 1, MAX_HEADS)
        self.max_seqlen = whole_number(_CALL, "max_seqlen", max_seqlen, 1, CONTIGUOUS)
        pattern = BlockSparse(
            block_size, local_blocks, vert_stride, homo_head=bool(homo_head), total_heads=n_heads
        )
        self.local_blocks, self.vert_stride, self.block_size = local_blocks, vert_stride, block_size
        self.homo_head, self.active_head_range = pattern.homo_head, active_head_range
        self.q_block_size, self.use_spda = q_block_size, bool(use_spda)
        if (
            q_block_size is not None
            and whole_number(_CALL, "q_block_size", q_block_size, block_size) % block_size
        ):
            raise ValueError(
                f"{_CALL}: q_block_size is {q_block_size}, not a multiple of block_size={block_size}"
            )
        self._heads = _head_range(active_head_range, self.n_heads)
        self._pattern = dataclasses.replace(pattern, first_head=self._heads.start)
        self._input_device, self._input_dtype = _device_name(device), dtype and str(dtype).rpartition(".")[2]
        if self._input_dtype not in (None, *DTYPES):
            raise ValueError(f"{_CALL}: dtype is {dtype}, but must be one of {', '.join(DTYPES)}")

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_k: Tensor, cu_seqlens_q: Tensor = None,
        sm_scale: float | None = None,
    ) -> Tensor:  # fmt: skip
        """Returns [tokens, heads, v's dim]. A sequence's queries are its last tokens, any number of them.

        Args:
            q: [tokens, heads, dim]. k and v are [keys, kv_heads, dim], sequence after sequence.
            cu_seqlens_k, cu_seqlens_q: int32 [sequences + 1], running sums. Without the second, q has one
                token for each sequence or one for each key.
            sm_scale: multiplies the scores; None or 0 for dim ** -0.5.
        """
        return (self.spda if self.use_spda else self.varlen_attn)(
            q, k, v, cu_seqlens_k, cu_seqlens_q, sm_scale
        )

    @in_graphs
    def varlen_attn(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_k: Tensor, cu_seqlens_q: Tensor = None,
        sm_scale: float | None = None,
    ) -> Tensor:  # fmt: skip
        """As forward()."""
        tracing.leave_sot(recursive=True)
        if tracing.any_symbolic((q, k, cu_seqlens_k)):
            return self._attend(q, k, v, cu_seqlens_k, self._check_symbolic(q, cu_seqlens_q), sm_scale)
        arguments = describe(_CALL, q=q, k=k, cu_seqlens_k=cu_seqlens_k)
        tokens, keys, sequences = self._check(arguments)
        if cu_seqlens_q is None:
            if tokens not in (sequences, keys):
                raise arguments.error(
                    f"q has {tokens} tokens, neither one for each of {sequences} sequences nor for each of "
                    f"{keys} keys, so it needs cu_seqlens_q"
                )
            cu_seqlens_q = cu_seqlens_k if tokens == keys else frameworks.arange(q, sequences + 1)
        return self._attend(q, k, v, cu_seqlens_k, cu_seqlens_q, sm_scale)

    spda = varlen_attn

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_k: Tensor,
        cu_seqlens_q: Tensor,
        sm_scale: float | None,
    ) -> Tensor:
        options = Options(
            scale=positive_number(_CALL, "sm_scale", sm_scale) if sm_scale else None,
            blocks=self._pattern,
            max_kv_len=self.max_seqlen,
        )
        batch = Batch.packed(_CALLER, cu_seqlens_q, cu_seqlens_k, k.shape[0])
        return operators.attend(_CALLER, batch, Operands(q, None, None, k, v), options)[0]

    @property
    def sparse_layout(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The pattern at max_seqlen, for inspection: it is made on each reading, and attention never uses it.

        CSR over blocks: row pointers [heads, blocks + 1], and rising columns [heads, most] padded with -1.
        """
        blocks = np.arange(-(-self.max_seqlen // self.block_size))
        behind, step = blocks[:, None] - blocks, pattern_fields(_CALL, self._pattern, 1, 1).step
        pointers, columns = [], []
        for head in self._heads:
            seen = (behind >= 0) & (
                (behind < self.local_blocks) | ((blocks + head * step + 1) % self.vert_stride == 0)
            )
            pointers.append(np.append(0, seen.sum(1).cumsum()))
            columns.append(seen.nonzero()[1])
        padded = [np.pad(own, (0, max(map(len, columns)) - len(own)), constant_values=-1) for own in columns]
        return np.array(pointers, np.int32), np.array(padded, np.int32)

    def _check_symbolic(self, q: Tensor, cu_seqlens_q: Tensor) -> Tensor:
        """The op checks the rest when it runs."""
        check_shape(_CALL, "q", q, "tokens", len(self._heads), "head_dim")
        if self._input_dtype not in (None, frameworks.dtype_name(q)):
            raise TypeError(
                f"{_CALL}: q has dtype {frameworks.dtype_name(q)}, but must be {self._input_dtype}"
            )
        if cu_seqlens_q is None:
            raise ValueError(f"{_CALL}: a static graph needs cu_seqlens_q, since its shapes may change")
        return cu_seqlens_q

    def _check(self, arguments: Arguments) -> tuple[int, int, int]:
        """The numbers of tokens, keys and sequences."""
        dtypes, hint = (
            [self._input_dtype] if self._input_dtype else DTYPES,
            " by n_heads and active_head_range",
        )
        q = arguments.expect("q", ("tokens", len(self._heads), "head_dim"), *dtypes, hint=hint)
        k = arguments.expect("k", ("keys", "kv_heads", q.shape[2]), q.dtype)
        if self._input_device not in (None, q.device.kind, str(q.device)):
            raise arguments.error(f"q is on {q.device}, but the layer's device is {self._input_device}")
        return (
            q.shape[0],
            k.shape[0],
            arguments.expect("cu_seqlens_k", ("sequences + 1",), "int32").shape[0] - 1,
        )


def _head_range(active: Any, heads: int) -> range:
    if active is None:
        return range(heads)
    if not isinstance(active, tuple | list) or len(active) != 2:
        raise ValueError(f"{_CALL}: active_head_range is {active!r}, but must be (start, end)")
    start = whole_number(_CALL, "active_head_range[0]", active[0], 0, heads - 1)
    return range(start, whole_number(_CALL, "active_head_range[1]", active[1], start + 1, heads))


def _device_name(device: Any) -> str | None:
    """As runtime/specs.py names it, from a name, a GPU's number, a Paddle place or a torch device."""
    if device is None:
        return None
    name = f"cuda:{device}" if isinstance(device, int) else str(device).replace("gpu", "cuda")
    if not (found := re.fullmatch(r"(?:Place\()?(cpu|cuda(?::\d+)?)\)?", name)):
        raise ValueError(f"{_CALL}: device is {device!r}, but must be the CPU or a CUDA device")
    return found[1]
