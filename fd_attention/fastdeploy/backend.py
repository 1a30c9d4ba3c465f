"""FastDeploy's FlashAttentionBackend. Its config, layer and ForwardMeta are duck-typed."""

from dataclasses import dataclass
from typing import Any

from fd_attention.core import operations
from fd_attention.core.checks import UnsupportedOptionError, refuse_options
from fd_attention.core.layout import check_head_and_page
from fd_attention.core.operands import Operands, Options
from fd_attention.fastdeploy.step import CALL, CALLER, SlotBatch
from fd_attention.runtime import settings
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
        q_norm, k_norm, eps = _norm(layer)
        operands = Operands(
            qkv,
            None,
            None,
            key_cache,
            value_cache,
            bias=bias,
            rope=rope,
            q_norm=q_norm,
            k_norm=k_norm,
            sinks=sinks,
        )
        options = Options(
            (self.num_heads, self.kv_num_heads, self.head_dim), self.block_size, encoding="none", causal=self.causal,
            window=getattr(layer, "sliding_window", None) or None, neox=neox, q_eps=eps, k_eps=eps,
        )  # fmt: skip
        if first_layer:
            batch.fill_max_lengths(forward_meta)
        return operations.write_and_attend(CALLER, batch, operands, options)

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
    return q_norm, k_norm, getattr(layer, "rms_norm_eps", 1e-6)
