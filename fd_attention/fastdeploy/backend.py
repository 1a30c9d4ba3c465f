"""FastDeploy's FlashAttentionBackend. Its config, layer and ForwardMeta are duck-typed."""

import functools
from dataclasses import dataclass
from typing import Any

from fd_attention.core.attention import check_sinks
from fd_attention.core.checks import (
    INT32_MAX,
    Arguments,
    UnsupportedOptionError,
    positive_number,
    refuse_options,
)
from fd_attention.core.layout import (
    Layout,
    check_head_and_page,
    check_layout,
    check_window,
    model_dtypes,
)
from fd_attention.core.plan import Prologue
from fd_attention.fastdeploy.step import CALL, SlotBatch
from fd_attention.runtime import frameworks, native, settings
from fd_attention.runtime.faults import FaultFlag
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.specs import Device

_MIXED = 3  # ForwardMode.MIXED, the only mode of FastDeploy's GPU runner


@dataclass
class FlashAttentionMetadata:
    """What the backend keeps on a ForwardMeta between the layers of one step."""

    _batch: SlotBatch | None = None
    _layer_id: int = -1


class FlashAttentionBackend:
    """Bias, RoPE, q/k norm and the cache write in one pass, then attention. One instance serves every layer.

    The head counts are this rank's. The two block shapes tile FastDeploy's own kernels and never change a
    result; these kernels have tiles of their own.
    """

    def __init__(
        self,
        fd_config: Any,
        kv_num_heads: int,
        num_heads: int,
        head_dim: int,
        encoder_block_shape_q: int = -1,
        decoder_block_shape_q: int = -1,
    ) -> None:
        model = fd_config.model_config
        speculative = getattr(fd_config, "speculative_config", None)
        role = getattr(getattr(fd_config, "parallel_config", None), "pd_disaggregation_mode", None)
        rope_3d = getattr(fd_config, "enable_rope_3d_runtime", False)
        refuse_options(
            CALL,
            pd_disaggregation_mode=role not in (None, "None"),
            enable_rope_3d_runtime=bool(rope_3d) and getattr(speculative, "model_type", "main") == "main",
            FD_DETERMINISTIC_MODE=settings.switch("FD_DETERMINISTIC_MODE"),
            USE_TBO=settings.switch("USE_TBO"),
        )
        if not 0 < kv_num_heads <= num_heads or num_heads % kv_num_heads:
            raise ValueError(
                f"{CALL}: num_heads={num_heads} is no whole multiple of kv_num_heads={kv_num_heads}"
            )
        self.num_heads, self.kv_num_heads = num_heads, kv_num_heads
        self.head_dim: int = getattr(model, "head_dim", head_dim)  # the config wins, as in FastDeploy
        self.block_size: int = fd_config.cache_config.block_size
        self.causal = bool(getattr(model, "causal", True))
        check_head_and_page(f"{CALL}: fd_config", self.head_dim, self.block_size)
        self.attention_metadata: FlashAttentionMetadata | None = None
        self._flags: dict[Device, FaultFlag] = {}

    def get_attention_meta(self) -> FlashAttentionMetadata | None:
        """The metadata of the latest init_attention_metadata()."""
        return self.attention_metadata

    def get_kv_cache_shape(
        self, max_num_blocks: int, kv_cache_quant_type: str | None = None
    ) -> tuple[list[int], list[int]]:
        """The shapes of one layer's key cache and value cache."""
        _refuse_quantised("kv_cache_quant_type", kv_cache_quant_type)
        shape = [max_num_blocks, self.kv_num_heads, self.block_size, self.head_dim]
        return shape, list(shape)

    def init_attention_metadata(self, forward_meta: Any) -> None:
        """Starts a step. Raises ValueError, once, if the GPU has refused a sequence of an earlier one."""
        for flag in list(self._flags.values()):
            flag.raise_if_set(f"{CALL}, in an earlier step")
        self.attention_metadata = forward_meta.fd_attention_metadata = FlashAttentionMetadata()

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        qkv: Tensor,
        compressed_kv: Tensor,
        k_pe: Tensor,
        layer: Any,
        forward_meta: Any,
    ) -> Tensor:
        """Runs one layer in the mode that forward_meta names."""
        mode = getattr(forward_meta, "forward_mode", None)
        if mode is not None and mode != _MIXED:
            raise UnsupportedOptionError(f"{CALL}: forward_mode {mode!r} is not supported; use MIXED")
        return self.forward_mixed(q, k, v, qkv, compressed_kv, k_pe, layer, forward_meta)

    def forward_mixed(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        qkv: Tensor,
        compressed_kv: Tensor,
        k_pe: Tensor,
        layer: Any,
        forward_meta: Any,
    ) -> Tensor:
        """From qkv [tokens, (heads + 2 * kv_heads) * dim], left unchanged, to [tokens, heads * dim]."""
        refuse_options(
            CALL,
            compressed_kv=compressed_kv,
            k_pe=k_pe,
            qkv_scale=getattr(layer, "qkv_scale", None),
            out_scale=bool((getattr(layer, "out_scale", None) or 0) > 0),
        )
        _refuse_quantised("cache_quant_type_str", getattr(layer, "cache_quant_type_str", None))
        layer_id = layer.layer_id
        batch, first_layer = self._batch_for(layer_id, forward_meta)
        caches = forward_meta.caches
        if caches is None:
            raise TypeError(f"{CALL}: forward_meta.caches must be a list of tensors, not None")
        if not 0 <= 2 * layer_id < len(caches) - 1:
            raise ValueError(
                f"{CALL}: layer_id is {layer_id}, but forward_meta.caches has {len(caches)} tensors"
            )
        key_cache, value_cache = caches[2 * layer_id], caches[2 * layer_id + 1]
        rotated = getattr(forward_meta, "rope_already_applied", False)
        rope = None if rotated else getattr(forward_meta, "rotary_embs", None)
        neox = bool(getattr(layer, "use_neox_rotary_style", False))
        bias, sinks = getattr(layer, "qkv_bias", None), getattr(layer, "sinks", None)
        norm = q_norm, k_norm, _ = _norm(layer)

        layout, rotary_dim = _check(
            native.binding().describe(qkv, key_cache, value_cache, rope, bias, q_norm, k_norm, sinks),
            batch._device,
            (self.num_heads, self.kv_num_heads, self.head_dim, self.block_size),
            self.causal,
            check_window(CALL, getattr(layer, "sliding_window", None) or None, self.causal),
            neox,
        )
        if first_layer:
            batch.fill_max_lengths(forward_meta)
        plan = batch._plan(CALL, layout, qkv)
        out = frameworks.empty(qkv, (layout.tokens, self.num_heads * self.head_dim), layout.dtype)
        # The write leaves the finished q in `out`, and attention replaces it there.
        plan.write(qkv, qkv, key_cache, value_cache, Prologue(out, bias, rope, rotary_dim, neox, *norm))
        plan.attend(out, key_cache, value_cache, self.head_dim**-0.5, sinks, out, None)
        return out

    def _batch_for(self, layer_id: int, forward_meta: Any) -> tuple[SlotBatch, bool]:
        """The step's batch, and whether this layer is its first.

        FastDeploy warms up and captures with one ForwardMeta, and calls init_attention_metadata() only
        before the first of those runs. So a layer_id that fails to increase starts a new step too.
        """
        metadata = getattr(forward_meta, "fd_attention_metadata", None)
        batch = metadata._batch if metadata and layer_id > metadata._layer_id else None
        first_layer = batch is None
        batch = batch or SlotBatch(forward_meta, self._flags)
        forward_meta.fd_attention_metadata = FlashAttentionMetadata(batch, layer_id)
        return batch, first_layer


def _refuse_quantised(name: str, value: str | None) -> None:
    if value not in (None, "none"):
        raise UnsupportedOptionError(f"{CALL}: {name}={value!r}: this release has no quantised caches")


def _norm(layer: Any) -> tuple[Tensor | None, Tensor | None, float]:
    """The q and k weights and the epsilon of the norm after RoPE."""
    q_norm, k_norm = getattr(layer, "q_norm_weight", None), getattr(layer, "k_norm_weight", None)
    if (q_norm is None and k_norm is None) or getattr(layer, "qk_norm_before_rope", False):
        return None, None, 0.0
    return q_norm, k_norm, positive_number(CALL, "rms_norm_eps", getattr(layer, "rms_norm_eps", 1e-6))


@functools.lru_cache(maxsize=4096)
def _check(
    records: bytes, device: Device, sizes: tuple[int, int, int, int], causal: bool, window: int, neox: bool
) -> tuple[Layout, int]:
    """The layer's layout, and how many channels its RoPE table turns."""
    names = "qkv key_cache value_cache rotary_embs qkv_bias q_norm_weight k_norm_weight sinks"
    arguments = Arguments(CALL, records, names, device)
    q_heads, kv_heads, dim, page_size = sizes
    width = (q_heads + 2 * kv_heads) * dim
    qkv = arguments.expect("qkv", ("tokens", width), *model_dtypes(arguments))
    arguments.expect_aligned("qkv")
    arguments.expect("key_cache", ("pages", kv_heads, page_size, dim), qkv.dtype)
    for name, size, dtype in (
        ("qkv_bias", width, qkv.dtype),
        ("q_norm_weight", dim, "float32"),
        ("k_norm_weight", dim, "float32"),
    ):
        if name in arguments:
            arguments.expect(name, (size,), dtype)
            arguments.expect_aligned(name)

    positions, rotary_dim = INT32_MAX, 0
    if "rotary_embs" in arguments:
        table = arguments.expect("rotary_embs", (2, 1, "positions", 1, "columns"), "float32")
        positions, columns = min(table.shape[2], INT32_MAX), table.shape[4]
        rotary_dim = dim if neox and columns == dim else 2 * columns  # a full neox table repeats its half
        if not 0 < rotary_dim <= dim:
            raise arguments.error(
                f"rotary_embs has {columns} columns, but a head_dim of {dim} takes 1 to {dim // 2}, "
                f"or {dim} with use_neox_rotary_style"
            )
    layout = check_layout(
        arguments, qkv.dtype, qkv.shape[0], dim,
        q_heads=q_heads, v_dim=dim, causal=causal, window=window, max_positions=positions,
    )  # fmt: skip
    check_sinks(arguments, layout)
    return layout, rotary_dim
