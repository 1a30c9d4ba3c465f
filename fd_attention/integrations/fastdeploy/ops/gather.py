"""gqa_rope_write_cache: the write of prefill slots, and their keys and values as contiguous rows."""

from fd_attention.core.checks import Caller
from fd_attention.core.graphs import between_graphs
from fd_attention.core.plan import Lengths, LengthsForm, Metadata, Select
from fd_attention.integrations.fastdeploy.host_tensors import count_of
from fd_attention.integrations.fastdeploy.layer import NAMES, sizes_of, translate
from fd_attention.integrations.fastdeploy.ops.signals import prepare_signal
from fd_attention.integrations.fastdeploy.step import slot_batch
from fd_attention.operators.attention import operators
from fd_attention.runtime.frameworks import Tensor

_CALL = "gqa_rope_write_cache"
_OWN_NAMES = {
    "key_starts": "cu_seqlens_k", "k_write": "cache_k_quant_scales", "v_write": "cache_v_quant_scales",
    "k_scale": "cache_k_dequant_scales", "v_scale": "cache_v_dequant_scales",
}  # fmt: skip
_CALLER = Caller(_CALL, **NAMES | _OWN_NAMES)


@between_graphs
def gqa_rope_write_cache(
    qkv: Tensor, key_cache: Tensor, value_cache: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    rotary_embs: Tensor, seq_lens_this_time: Tensor, seq_lens_encoder: Tensor, seq_lens_decoder: Tensor,
    batch_id_per_token: Tensor, block_tables: Tensor, kv_batch_ids: Tensor, kv_tile_ids_per_batch: Tensor,
    kv_num_blocks: Tensor, cache_batch_ids: Tensor, cache_tile_ids_per_batch: Tensor,
    cache_num_blocks: Tensor,
    q_norm_weight: Tensor = None, k_norm_weight: Tensor = None, cache_k_quant_scales: Tensor = None,
    cache_v_quant_scales: Tensor = None, cache_k_dequant_scales: Tensor = None,
    cache_v_dequant_scales: Tensor = None, cache_k_zp: Tensor = None, cache_v_zp: Tensor = None,
    kv_signal_data: Tensor = None,
    kv_token_num: int = 1, max_seq_len: int = 0, rms_norm_eps: float = 1e-6,
    use_neox_rotary_style: bool = False, cache_quant_type: str = "none", rope_3d: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Rotates and norms the rows of prefill slots, stores their K and V, and signals if that is on.

    Returns:
        q [tokens, heads, head_dim]; k and v [kv_token_num, kv_heads, head_dim], where a slot's dequantised
        prefix and then its new tokens start at cu_seqlens_k[slot]; and qkv after RoPE and the norm. Rows of
        other slots are 0 in all four.
    """
    if cu_seqlens_k is None:
        raise TypeError(f"{_CALL}: cu_seqlens_k must be a tensor, not None")
    sizes = sizes_of(_CALL, qkv, key_cache, cache_quant_type)
    caller, operands, options = translate(
        _CALLER, qkv, key_cache, value_cache, sizes,
        rotary_embs=rotary_embs, use_neox_rotary_style=use_neox_rotary_style, rope_3d=rope_3d,
        q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight, rms_norm_eps=rms_norm_eps,
        cache_quant_type=cache_quant_type, cache_k_zp=cache_k_zp, cache_v_zp=cache_v_zp,
        k_quant_scale=cache_k_quant_scales, v_quant_scale=cache_v_quant_scales,
        k_dequant_scale=cache_k_dequant_scales, v_dequant_scale=cache_v_dequant_scales,
    )  # fmt: skip
    key_rows = count_of(_CALL, "kv_token_num", kv_token_num)
    lengths = Lengths(
        LengthsForm.SLOTS, seq_lens_this_time, seq_lens_decoder, Select.PREFILL, cu_seqlens_k, key_rows
    )
    batch = slot_batch(caller, lengths, Metadata(block_tables, prompt=seq_lens_encoder))
    signal = prepare_signal(_CALL, kv_signal_data, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder)
    finished, k, v = operators.write_and_gather(caller, batch, operands, options)
    if signal:
        signal()
    heads, _, dim = sizes
    return finished[:, : heads * dim].clone().reshape([qkv.shape[0], heads, dim]), k, v, finished
