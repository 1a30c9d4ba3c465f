"""append_attention: the fused write and attention."""

from typing import Any

from fd_attention.core.checks import Caller, whole_number
from fd_attention.core.graphs import between_graphs
from fd_attention.core.plan import Lengths, LengthsForm, Metadata, Select
from fd_attention.integrations.fastdeploy.host_tensors import host_view
from fd_attention.integrations.fastdeploy.layer import NAMES, attend_with_full_heads, sizes_of, translate
from fd_attention.integrations.fastdeploy.ops.signals import prepare_signal
from fd_attention.integrations.fastdeploy.step import slot_batch
from fd_attention.runtime import settings
from fd_attention.runtime.frameworks import Tensor

_APPEND, _WITH_OUTPUT = Caller("append_attention", **NAMES), Caller("append_attention_with_output", **NAMES)
# translate() takes these under the same names.
_LAYER_ARGUMENTS = (
    "qkv", "key_cache", "value_cache", "rotary_embs", "use_neox_rotary_style", "rope_3d",
    "qkv_bias", "qkv_scale", "compute_type", "q_norm_weight", "k_norm_weight", "rms_norm_eps",
    "cache_quant_type", "k_quant_scale", "v_quant_scale", "k_dequant_scale", "v_dequant_scale",
    "cache_k_zp", "cache_v_zp", "sinks", "causal", "sliding_window",
    "out_linear_in_scale", "quant_max_bound", "quant_min_bound", "linear_shift", "linear_smooth",
)  # fmt: skip


@between_graphs
def append_attention(
    qkv: Tensor, key_cache: Tensor, value_cache: Tensor, seq_lens_encoder: Tensor, seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor, batch_id_per_token: Tensor, cu_seqlens_q: Tensor, block_tables: Tensor,
    encoder_batch_ids: Tensor, encoder_tile_ids_per_batch: Tensor, encoder_num_blocks: Tensor,
    kv_batch_ids: Tensor, kv_tile_ids_per_batch: Tensor, kv_num_blocks: Tensor, decoder_batch_ids: Tensor,
    decoder_tile_ids_per_batch: Tensor, decoder_num_blocks: Tensor, set_max_lengths: Tensor,
    rotary_embs: Tensor = None, attn_mask: Tensor = None, qkv_bias: Tensor = None, qkv_scale: Tensor = None,
    k_quant_scale: Tensor = None, v_quant_scale: Tensor = None, k_dequant_scale: Tensor = None,
    v_dequant_scale: Tensor = None, cache_k_zp: Tensor = None, cache_v_zp: Tensor = None,
    linear_shift: Tensor = None, linear_smooth: Tensor = None, mask_offset: Tensor = None,
    kv_signal_data: Tensor = None, q_norm_weight: Tensor = None, k_norm_weight: Tensor = None,
    sinks: Tensor = None,
    rms_norm_eps: float = 1e-6, compute_type: str = "bf16", cache_quant_type: str = "none",
    use_neox_rotary_style: bool = False, rope_3d: bool = False, max_input_length: int = 0,
    quant_max_bound: float = 0.0, quant_min_bound: float = 0.0, out_linear_in_scale: float = -1.0,
    encoder_block_shape_q: int = 64, decoder_block_shape_q: int = 16, max_partition_size: int = 32768,
    encoder_max_partition_size: int = 32768, speculate_max_draft_token_num: int = 1, causal: bool = True,
    speculate_decoder: bool = False, sliding_window: int = 0, sink_size: int = 0,
    head_wise_full_hidden: int = 0,
) -> Tensor:  # fmt: skip
    """Rotates and norms qkv, stores K and V, and attends. Returns [tokens, heads * head_dim].

    Prefill slots are handled if set_max_lengths[1] is above 0, and decode slots if entry 4 is. Other rows are
    0. Rows and tiles are planned on the device from the seq_lens_* tensors, so the arguments that describe
    FastDeploy's own tiling are not read. qkv is left unchanged. Prefill slots signal, if that is on.
    """
    return _append(_APPEND, locals(), None, sink_size, head_wise_full_hidden)


@between_graphs
def append_attention_with_output(
    qkv: Tensor, key_cache: Tensor, value_cache: Tensor, seq_lens_encoder: Tensor, seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor, batch_id_per_token: Tensor, cu_seqlens_q: Tensor, block_tables: Tensor,
    encoder_batch_ids: Tensor, encoder_tile_ids_per_batch: Tensor, encoder_num_blocks: Tensor,
    kv_batch_ids: Tensor, kv_tile_ids_per_batch: Tensor, kv_num_blocks: Tensor, decoder_batch_ids: Tensor,
    decoder_tile_ids_per_batch: Tensor, decoder_num_blocks: Tensor, set_max_lengths: Tensor, out: Tensor,
    rotary_embs: Tensor = None, attn_mask: Tensor = None, qkv_bias: Tensor = None, qkv_scale: Tensor = None,
    k_quant_scale: Tensor = None, v_quant_scale: Tensor = None, k_dequant_scale: Tensor = None,
    v_dequant_scale: Tensor = None, cache_k_zp: Tensor = None, cache_v_zp: Tensor = None,
    linear_shift: Tensor = None, linear_smooth: Tensor = None, mask_offset: Tensor = None,
    kv_signal_data: Tensor = None, q_norm_weight: Tensor = None, k_norm_weight: Tensor = None,
    sinks: Tensor = None,
    rms_norm_eps: float = 1e-6, compute_type: str = "bf16", cache_quant_type: str = "none",
    use_neox_rotary_style: bool = False, rope_3d: bool = False, max_input_length: int = 0,
    quant_max_bound: float = 0.0, quant_min_bound: float = 0.0, out_linear_in_scale: float = -1.0,
    encoder_block_shape_q: int = 64, decoder_block_shape_q: int = 16, max_partition_size: int = 32768,
    encoder_max_partition_size: int = 32768, speculate_max_draft_token_num: int = 1, causal: bool = True,
    speculate_decoder: bool = False, sliding_window: int = 0,
) -> Tensor:  # fmt: skip
    """append_attention() into `out`, which lies apart from qkv and is returned. Every row is written."""
    if out is None:
        raise TypeError(f"{_WITH_OUTPUT.call}: out must be a tensor, not None")
    return _append(_WITH_OUTPUT, locals(), out)


def _append(
    caller: Caller, given: dict[str, Any], out: Tensor, sink_size: int = 0, full_columns: int = 0
) -> Tensor:
    call = caller.call
    sizes = sizes_of(call, given["qkv"], given["key_cache"], given["cache_quant_type"])
    full_columns = whole_number(call, "head_wise_full_hidden", full_columns, 0, sizes[0] * sizes[2])
    caller, operands, options = translate(
        caller,
        sizes=sizes,
        sink_size=whole_number(call, "sink_size", sink_size, 0),
        invariant=settings.switch("FD_DETERMINISTIC_MODE"),
        **{name: given[name] for name in _LAYER_ARGUMENTS},
    )
    metadata = Metadata(
        given["block_tables"], given["mask_offset"], given["attn_mask"], given["seq_lens_encoder"]
    )
    maxima = host_view(call, "set_max_lengths", given["set_max_lengths"], 5)
    prefill, decode = maxima[1] > 0, maxima[4] > 0
    batch = slot_batch(caller, _lengths(given, prefill, decode), metadata)
    lengths = (given[f"seq_lens_{name}"] for name in ("this_time", "encoder", "decoder"))
    signal = prepare_signal(call, given["kv_signal_data"], *lengths)
    out = attend_with_full_heads(caller, batch, operands, options, full_columns, out)
    if signal and prefill:
        signal()
    return out


def _lengths(given: dict[str, Any], prefill: bool, decode: bool) -> Lengths:
    new = given["seq_lens_this_time"]
    select = Select.ALL if prefill == decode else Select.PREFILL if prefill else Select.DECODE
    if not (prefill or decode) and new is not None:
        new = new * 0
    return Lengths(LengthsForm.SLOTS, new, given["seq_lens_decoder"], select)
