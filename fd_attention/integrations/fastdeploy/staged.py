"""FastDeploy's own route through a layer, made of what stands behind its ops.

    split blocks -> write and gather -> flash_attn_func (prefill) -> append_attention (decode) -> merge

The first three size their work on the host, and a graph would freeze those sizes. So a capture records
append_attention alone, for every row, which is right for any lengths that a replay brings.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from fd_attention.core.batch import Batch
from fd_attention.core.checks import Caller, UnsupportedOptionError
from fd_attention.core.plan import Metadata, Select
from fd_attention.integrations.fastdeploy.flash import attend_contiguous, default_version
from fd_attention.integrations.fastdeploy.host_tensors import host_view, read, read_lengths
from fd_attention.integrations.fastdeploy.ops.mask import get_attn_mask_q
from fd_attention.integrations.fastdeploy.ops.merge import merge_prefill_decode_output
from fd_attention.integrations.fastdeploy.ops.tiles import (
    get_block_shape_and_split_kv_block,
    pre_cache_len_concat,
)
from fd_attention.operators.attention.operands import Operands, Options
from fd_attention.operators.attention.operators import write_and_attend, write_and_gather
from fd_attention.runtime import frameworks
from fd_attention.runtime.frameworks import Tensor

_CALL = "the staged route"
# What gqa_rope_write_cache and flash_attn_func have no argument for, in the core's words.
_REFUSED_OPERANDS = ("input_scale", "bias", "sinks", "slopes")
_REFUSED_OPTIONS = ("window", "soft_cap", "output", "invariant", "v_dim")
_OPTION_NAMES = {"window": "sliding_window", "invariant": "FD_DETERMINISTIC_MODE", "v_dim": "v_head_dim"}
# Of a ForwardMeta, in the order of get_block_shape_and_split_kv_block.
_TILE_FIELDS = (
    "decoder_batch_ids", "decoder_tile_ids_per_batch", "decoder_num_blocks_cpu",
    "decoder_num_blocks_device", "decoder_chunk_size_device", "max_len_tensor_cpu",
    "encoder_batch_ids", "encoder_tile_ids_per_batch", "encoder_num_blocks_x_cpu",
    "kv_batch_ids", "kv_tile_ids_per_batch", "kv_num_blocks_x_cpu",
)  # fmt: skip
_BLOCK_SHAPES_Q = (64, 16)  # the encoder's and the decoder's, as FastDeploy's runner has them


def prefers_staged(batch: Batch, head_dim: int) -> bool:
    """Whether this route would reach FlashAttention 4."""
    return default_version(batch._kernels.arch, frameworks.is_paddle(batch._any), head_dim) == 4


class _Prefill(NamedTuple):
    prompts: Batch  # with key_starts
    decodes: Batch
    cu_seqlens_q: Tensor
    mask: Tensor


class StagedStep:
    """One step's layers. The first of them makes what all share."""

    def __init__(self, forward_meta: Any, batch: Batch) -> None:
        self._batch, self._tiles = batch, {name: getattr(forward_meta, name, None) for name in _TILE_FIELDS}
        self._prompt, self._cached, self._new = batch._metadata.prompt, batch._lengths.kv, batch._lengths.new
        self._table, self._offsets = batch._metadata.table, batch._metadata.offsets
        self._prefill: _Prefill | None = None
        self._started_in_capture: bool | None = None

    def refusal(self, caller: Caller, operands: Operands, options: Options) -> str | None:
        """The first option that this route cannot honour on every row."""
        fields = [field for field in _REFUSED_OPERANDS if getattr(operands, field) is not None]
        fields += [field for field in _REFUSED_OPTIONS if getattr(options, field)]
        if fields:
            return _OPTION_NAMES.get(fields[0]) or caller.name_of(fields[0])
        if self._offsets is not None and not self._is_capturing() and not self._offsets_fit_flashmask:
            return f"{caller.name_of('offsets')} with a prefill row whose start is above 0 or whose end falls"
        return None

    def forward(self, caller: Caller, operands: Operands, options: Options) -> Tensor:
        """From the backend's operands, with a fused q, to [tokens, heads * dim]."""
        if refused := self.refusal(caller, operands, options):
            raise UnsupportedOptionError(f"{caller.call}: {_CALL} cannot honour {refused}; use the fused one")
        # Work in several passes must fail before its first. Only the CPU's plan can tell.
        call = write_and_attend.rehearse(caller, self._batch, operands, options)
        if not self._batch._kernels.arch:
            self._batch._plan(caller.call, call.signature.layout, operands.key_cache, False)
        if self._started_in_capture != (capturing := self._is_capturing()):
            self._prefill = None if capturing else self._split(operands.q, options)
            self._started_in_capture = capturing
        if self._prefill is None:
            return write_and_attend(caller, self._batch, operands, options)[0]
        return self._layer(self._prefill, caller, operands, options)

    def _is_capturing(self) -> bool:
        return self._batch._context() < 0

    @functools.cached_property
    def _host_lengths(self) -> tuple[Any, Any]:
        """The running sums of rows, and which slots are prefill."""
        new, prompt, _ = read_lengths(_CALL, self._new, self._prompt, self._cached)
        return np.append(0, np.cumsum(new)), prompt > 0

    @functools.cached_property
    def _offsets_fit_flashmask(self) -> bool:
        """get_attn_mask_q keeps only the first row of a slot to see each key."""
        (offsets,), (sums, prefill) = read(_CALL, attn_mask_offsets=self._offsets), self._host_lengths
        slots = [offsets[2 * sums[slot] : 2 * sums[slot + 1]] for slot in np.flatnonzero(prefill)]
        return not any((rows[::2] > 0).any() or (np.diff(rows[1::2]) < 0).any() for rows in slots)

    def _split(self, qkv: Tensor, options: Options) -> _Prefill | None:
        assert options.sizes and options.page_size
        tiles, (heads, kv_heads, dim), page_size = self._tiles, options.sizes, options.page_size
        if tiles["max_len_tensor_cpu"] is None:
            tiles["max_len_tensor_cpu"] = frameworks.from_numpy(qkv, np.zeros(6, np.int32), host=True)
        slots = self._prompt, self._cached, self._new
        arguments: list[Any] = [*slots, *tiles.values(), *_BLOCK_SHAPES_Q, heads // kv_heads, page_size]
        get_block_shape_and_split_kv_block(*arguments)
        maxima = host_view(_CALL, "max_len_tensor_cpu", tiles["max_len_tensor_cpu"], 6)
        # Lengths past the table would size K and V. One pass flags their slot and serves the others.
        if not maxima[1] or maxima[3] > self._table.shape[1] * page_size:
            return None
        cu_seqlens_k, *_, keys = pre_cache_len_concat(*slots, int(maxima[2]), page_size)
        # Not the ForwardMeta's, whose tail may be stale.
        cu_seqlens_q = frameworks.from_numpy(qkv, self._host_lengths[0].astype(np.int32))
        mask = None
        if self._offsets is not None or (options.causal and prefers_staged(self._batch, dim)):
            mask = get_attn_mask_q(cu_seqlens_q, cu_seqlens_k, self._offsets, keys.item())
        whole, lengths = self._batch, self._batch._lengths
        gathered = lengths._replace(select=Select.PREFILL, key_starts=cu_seqlens_k, key_rows=keys.item())
        prompts = whole._with(gathered, Metadata(self._table, prompt=self._prompt))
        return _Prefill(
            prompts, whole._with(lengths._replace(select=Select.DECODE), whole._metadata), cu_seqlens_q, mask
        )

    def _layer(self, prefill: _Prefill, caller: Caller, operands: Operands, options: Options) -> Tensor:
        assert options.sizes
        (heads, _, dim), prompts = options.sizes, prefill.prompts
        finished, k, v = write_and_gather(caller, prompts, operands, options)
        q = finished[:, : heads * dim].clone().reshape([finished.shape[0], heads, dim])
        prefilled, _ = attend_contiguous(
            q, k, v, prefill.cu_seqlens_q, prompts._lengths.key_starts, prefill.mask, options.causal,
            faults=prompts._faults,
        )  # fmt: skip
        decoded = write_and_attend(caller, prefill.decodes, operands, options)[0]
        # The new tokens stand in for the cached ones, so that a decode slot with no history counts too.
        return merge_prefill_decode_output(
            prefilled.reshape(decoded.shape), decoded, self._prompt, self._new, self._new,
            prefill.cu_seqlens_q, heads, dim, decoded.shape[0],
        )  # fmt: skip
