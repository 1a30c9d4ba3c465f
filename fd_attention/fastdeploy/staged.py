"""FastDeploy's own route through a layer, made of its ops.

    split blocks -> write and gather -> flash_attn_func (prefill) -> append_attention (decode) -> merge

The first three size their work on the host, and a graph would freeze those sizes. So a capture records
append_attention alone, for every row, which is right for any lengths that a replay brings.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from fd_attention import ops
from fd_attention.core.checks import UnsupportedOptionError, describe
from fd_attention.core.operands import Caller, Operands, Options
from fd_attention.core.plan import Lengths, LengthsForm, Metadata
from fd_attention.fastdeploy.flash import default_version, flash_attn_func
from fd_attention.fastdeploy.layer import QUANT_TYPES
from fd_attention.ops._batch import Flags, OpBatch, faults_to
from fd_attention.ops._host import host_view, read, read_lengths
from fd_attention.runtime import frameworks
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.kernels import is_capturing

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


def prefers_staged(like: Tensor, head_dim: int) -> bool:
    """Whether this route would reach FlashAttention 4."""
    return default_version(like, head_dim) == 4


class _Prefill(NamedTuple):
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    keys: int
    mask: Tensor


class StagedStep:
    """One step's layers. The first of them makes what all share."""

    def __init__(self, forward_meta: Any, flags: Flags) -> None:
        def field(name: str) -> Tensor:
            return getattr(forward_meta, name, None)

        self._flags, self._tiles = flags, {name: field(name) for name in _TILE_FIELDS}
        self._lengths = field("seq_lens_encoder"), field("seq_lens_decoder"), field("seq_lens_this_time")
        self._prompt, self._cached, self._new = self._lengths
        self._table, self._offsets, self._tree = map(
            field, ("block_tables", "attn_mask_offsets", "attn_mask")
        )
        self._device = describe(_CALL, seq_lens_this_time=self._new).device
        self._selection: Tensor = None  # append_attention's set_max_lengths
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
        with faults_to(self._flags):
            lengths = Lengths(LengthsForm.SLOTS, self._new, self._cached)
            metadata = Metadata(self._table, self._offsets, self._tree, self._prompt)
            OpBatch(caller, self._device, lengths, metadata).rehearse(caller, operands, options)
            if self._started_in_capture != (capturing := self._is_capturing()):
                self._start(operands, options, capturing)
            return self._layer(operands, options)

    def _is_capturing(self) -> bool:
        return is_capturing(self._device, self._new)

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

    def _start(self, operands: Operands, options: Options, capturing: bool) -> None:
        assert options.sizes and options.page_size
        self._prefill = (
            None if capturing else self._split(operands.q, options.sizes, options.page_size, options.causal)
        )
        selection = np.array([0, self._prefill is None, 0, 0, 1, 0], np.int32)
        self._selection = frameworks.from_numpy(self._new, selection, host=True)
        self._started_in_capture = capturing

    def _split(
        self, qkv: Tensor, sizes: tuple[int, int, int], page_size: int, causal: bool
    ) -> _Prefill | None:
        tiles = self._tiles
        if tiles["max_len_tensor_cpu"] is None:
            tiles["max_len_tensor_cpu"] = frameworks.from_numpy(qkv, np.zeros(6, np.int32), host=True)
        arguments = [*self._lengths, *tiles.values(), *_BLOCK_SHAPES_Q, sizes[0] // sizes[1], page_size]
        ops.get_block_shape_and_split_kv_block(*arguments)
        maxima = host_view(_CALL, "max_len_tensor_cpu", tiles["max_len_tensor_cpu"], 6)
        # Lengths past the table would size K and V. append_attention flags their slot and serves the others.
        if not maxima[1] or maxima[3] > self._table.shape[1] * page_size:
            return None
        cu_seqlens_k, *_, keys = ops.pre_cache_len_concat(*self._lengths, int(maxima[2]), page_size)
        # Not the ForwardMeta's, whose tail may be stale.
        cu_seqlens_q = frameworks.from_numpy(qkv, self._host_lengths[0].astype(np.int32))
        mask = None
        if self._offsets is not None or (causal and prefers_staged(qkv, sizes[2])):
            mask = ops.get_attn_mask_q(cu_seqlens_q, cu_seqlens_k, self._offsets, keys.item())
        return _Prefill(cu_seqlens_q, cu_seqlens_k, keys.item(), mask)

    def _layer(self, t: Operands, options: Options) -> Tensor:
        assert options.sizes and options.encoding
        heads, kv_heads, dim = options.sizes
        caches, prefill = (t.key_cache, t.value_cache), self._prefill
        by_token = options.encoding == "fp8_by_token"
        scales = (
            (t.k_scale, t.v_scale, None, None) if by_token else (t.k_write, t.v_write, t.k_scale, t.v_scale)
        )
        shared: dict[str, Any] = {
            "q_norm_weight": t.q_norm, "k_norm_weight": t.k_norm, "rms_norm_eps": options.q_eps,
            "cache_quant_type": QUANT_TYPES[options.encoding],
            "cache_k_zp": t.k_zero, "cache_v_zp": t.v_zero,
            "use_neox_rotary_style": options.neox, "rope_3d": options.rope_form == "by_sequence",
        }  # fmt: skip
        # The Nones are the tile lists and row maps that only FastDeploy's own kernels read.
        if prefill:
            q, k, v, _ = ops.gqa_rope_write_cache(
                t.q, *caches, prefill.cu_seqlens_q, prefill.cu_seqlens_k, t.rope,
                self._new, self._prompt, self._cached, None, self._table, None, None, None, None, None, None,
                cache_k_quant_scales=scales[0], cache_v_quant_scales=scales[1],
                cache_k_dequant_scales=scales[2], cache_v_dequant_scales=scales[3],
                kv_token_num=prefill.keys, **shared,
            )  # fmt: skip
            prefilled, _ = flash_attn_func(
                q, k, v, prefill.cu_seqlens_q, prefill.cu_seqlens_k, attn_mask_q=prefill.mask,
                causal=options.causal, num_heads=heads, kv_num_heads=kv_heads, head_dim=dim,
            )  # fmt: skip
        decoded = ops.append_attention(
            t.q, *caches, self._prompt, self._cached, self._new, None, None, self._table,
            None, None, None, None, None, None, None, None, None, self._selection, t.rope, self._tree,
            k_quant_scale=scales[0], v_quant_scale=scales[1],
            k_dequant_scale=scales[2], v_dequant_scale=scales[3],
            mask_offset=self._offsets, causal=options.causal, **shared,
        )  # fmt: skip
        if not prefill:
            return decoded
        # The new tokens stand in for the cached ones, so that a decode slot with no history counts too.
        return ops.merge_prefill_decode_output(
            prefilled.reshape(decoded.shape), decoded, self._prompt, self._new, self._new,
            prefill.cu_seqlens_q, heads, dim, decoded.shape[0],
        )  # fmt: skip
