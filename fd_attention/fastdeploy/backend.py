"""FastDeploy's FlashAttentionBackend. Its config, layer and ForwardMeta are duck-typed."""

import logging
import os
from dataclasses import dataclass
from typing import Any

from fd_attention.core import operations
from fd_attention.core.checks import refuse_options, whole_number
from fd_attention.core.layout import check_head_and_page
from fd_attention.core.operands import Caller, Operands, Options
from fd_attention.fastdeploy import attributes, config, staged
from fd_attention.fastdeploy.base import Backend
from fd_attention.fastdeploy.layer import (
    BY_TOKEN,
    COMPUTE_DTYPES,
    CONFIG_ENCODINGS,
    encoding_of,
    result_dtype,
    translate,
)
from fd_attention.fastdeploy.step import CALL, CALLER, SlotBatch
from fd_attention.runtime import frameworks, settings, tracing
from fd_attention.runtime.frameworks import Tensor, dtype_name
from fd_attention.signals.backend import BackendSignals

_ROUTES = ("fused", "staged")
_COMPUTE_TYPES = {dtype: name for name, dtype in COMPUTE_DTYPES.items()}
_log = logging.getLogger("fd_attention")


@dataclass
class FlashAttentionMetadata:
    """What the backend keeps on a ForwardMeta between the layers of one step."""

    _batch: SlotBatch | None = None
    _layer_id: int = -1
    _staged: staged.StagedStep | None = None
    _has_max_lengths: bool = False


class FlashAttentionBackend(Backend):
    """Bias, RoPE, q/k norm and the cache write in one pass, then attention. One instance serves every layer.

    The head counts are this rank's. The two block shapes tile FastDeploy's own kernels and never change a
    result; these kernels have tiles of their own. Where FastDeploy is installed, an instance is also its
    AttentionBackend.

    `route` is "fused", or "staged" for FastDeploy's own sequence of ops. FDA_ROUTE is its default. With
    neither, a layer is staged only where that reaches FlashAttention 4.
    """

    _call = CALL

    def __init__(
        self,
        fd_config: Any,
        kv_num_heads: int,
        num_heads: int,
        head_dim: int,
        encoder_block_shape_q: int = -1,
        decoder_block_shape_q: int = -1,
        *,
        route: str | None = None,
    ) -> None:
        super().__init__()
        if not 0 < kv_num_heads <= num_heads or num_heads % kv_num_heads:
            raise ValueError(
                f"{CALL}: num_heads={num_heads} is no whole multiple of kv_num_heads={kv_num_heads}"
            )
        model = fd_config.model_config
        self.num_heads, self.kv_num_heads = num_heads, kv_num_heads
        self.head_dim: int = getattr(model, "head_dim", head_dim)  # the config wins, as in FastDeploy
        self.block_size: int = fd_config.cache_config.block_size
        self.causal = bool(getattr(model, "causal", True))
        check_head_and_page(f"{CALL}: fd_config", self.head_dim, self.block_size)
        self._sizes = (num_heads, kv_num_heads, self.head_dim)
        self._compute_type = _COMPUTE_TYPES.get(dtype_name(model), "bf16")
        self._rope_3d = config.has_rope_3d(fd_config)
        self._invariant = settings.switch("FD_DETERMINISTIC_MODE")
        self._route = route or os.environ.get("FDA_ROUTE") or None
        if self._route not in (None, *_ROUTES):
            name = "route" if route else "FDA_ROUTE"
            raise ValueError(f"{CALL}: {name} is {self._route!r}, but must be {' or '.join(_ROUTES)}")
        self._exchange = None if settings.switch("FDA_ALL_INSTANCES") else config.page_exchange(fd_config)
        if isinstance(quant_type := config.setting(fd_config, "quant_config", "kv_cache_quant_type"), str):
            self._encoding(quant_type)
        config.refuse_unimplemented(CALL, fd_config)
        refuse_options(
            CALL,
            **{"FD_DETERMINISTIC_MODE with the staged route": self._invariant and self._route == "staged"},
        )
        self._signals = BackendSignals(CALL, fd_config)
        self.attention_metadata: FlashAttentionMetadata | None = None
        self._announces = settings.switch("FDA_ENABLE")  # a script that builds one needs no telling

    def get_attention_meta(self) -> FlashAttentionMetadata | None:
        """The metadata of the latest init_attention_metadata()."""
        return self.attention_metadata

    def get_kv_cache_shape(
        self, max_num_blocks: int, kv_cache_quant_type: str | None = None
    ) -> tuple[list[int], list[int]]:
        """The shapes of one layer's key cache and value cache."""
        packing = 2 if self._encoding(kv_cache_quant_type) == "int4" else 1
        shape = [max_num_blocks, self.kv_num_heads, self.block_size, self.head_dim // packing]
        return shape, list(shape)

    def init_attention_metadata(self, forward_meta: Any) -> None:
        """Starts a step. Raises ValueError, once, if the GPU has refused a sequence of an earlier one."""
        tracing.leave_sot(recursive=True)
        self._raise_earlier_faults()
        self._signals.begin_step(forward_meta)
        self.attention_metadata = forward_meta.fd_attention_metadata = FlashAttentionMetadata()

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
        if compressed_kv is not None or k_pe is not None:
            refuse_options(CALL, compressed_kv=compressed_kv, k_pe=k_pe)
        if tracing.is_traced(qkv):
            return tracing.tracer.backend_layer(self, qkv, layer, forward_meta)
        layer_id = layer.layer_id
        out = self._run_layer(qkv, layer_id, layer, forward_meta)
        # After attention too: a launch between the write and attention would keep them from overlapping.
        self._signals.announce(layer_id, forward_meta)
        return out

    # The lengths say all that a mode does, so there is one operation.
    forward_decode = forward_extend = forward_mixed

    def _run_layer(self, qkv: Tensor, layer_id: int, layer: Any, forward_meta: Any) -> Tensor:
        caller, operands, options = self._translate(qkv, layer_id, attributes.reader(layer), forward_meta)
        # FastDeploy warms up and captures with one ForwardMeta, and calls init_attention_metadata() only
        # before the first of those runs. So a layer_id that fails to increase starts a new step too.
        step: Any = getattr(forward_meta, "fd_attention_metadata", None)
        if not (step and step._batch and layer_id > step._layer_id and step._batch.describes(forward_meta)):
            if getattr(forward_meta, "seq_lens_this_time", None) is None and _has_no_rows(qkv):
                # An empty micro-batch comes with no lengths or table.
                return frameworks.empty(qkv, (0, self.num_heads * self.head_dim), result_dtype(qkv, options))
            step = forward_meta.fd_attention_metadata = self._start_step(forward_meta)
        step._layer_id = layer_id
        if step._staged and (self._route or not step._staged.refusal(caller, operands, options)):
            return step._staged.forward(caller, operands, options)
        if not step._has_max_lengths:
            step._batch.fill_max_lengths(forward_meta)
            step._has_max_lengths = True
        return operations.write_and_attend(caller, step._batch, operands, options)

    def _start_step(self, forward_meta: Any) -> FlashAttentionMetadata:
        flags = self._flags[getattr(forward_meta, "tbo_microbatch_id", None)]
        batch, route = SlotBatch(forward_meta, flags), self._route
        if route is None and not self._invariant and staged.prefers_staged(forward_meta.seq_lens_this_time):
            route = "staged where a layer's options allow"
        if self._announces:
            self._announces = False
            modes = (route or "fused", "on" if self._invariant else "off")
            _log.info("%s runs %s; route: %s; invariant mode: %s", CALL, batch.kernels_name, *modes)
        stages = None if route in (None, "fused") else staged.StagedStep(forward_meta, flags)
        return FlashAttentionMetadata(batch, _staged=stages)

    def _translate(
        self, qkv: Tensor, layer_id: int, get: attributes.Reader, forward_meta: Any
    ) -> tuple[Caller, Operands, Options]:
        """Reads only the attributes that apply, since this runs for every layer of every eager step."""
        if not isinstance(layer_id, int):
            layer_id = whole_number(CALL, "layer_id", layer_id, 0)
        quant_type, caches = get("cache_quant_type_str", None), getattr(forward_meta, "caches", None)
        per_layer = 4 if quant_type == BY_TOKEN else 2
        first = per_layer * layer_id
        if caches is None:
            raise TypeError(f"{CALL}: forward_meta.caches must be a list of tensors, not None")
        if not 0 <= first <= len(caches) - per_layer:
            raise ValueError(
                f"{CALL}: layer_id is {layer_id}, but forward_meta.caches has {len(caches)} tensors, "
                f"{per_layer} for each layer"
            )
        bias, more = get("qkv_bias", None), {}
        if quant_type is not None and quant_type != "none":
            self._check_exchange(quant_type)
            more["cache_quant_type"] = quant_type
            if quant_type == BY_TOKEN:
                more["k_quant_scale"], more["v_quant_scale"] = caches[first + 2], caches[first + 3]
            else:
                more.update(
                    k_quant_scale=get("cache_k_scale", None), v_quant_scale=get("cache_v_scale", None),
                    k_dequant_scale=get("cache_k_out_scale", None),
                    v_dequant_scale=get("cache_v_out_scale", None),
                    cache_k_zp=get("cache_k_zp", None), cache_v_zp=get("cache_v_zp", None),
                )  # fmt: skip
        if (qkv_scale := get("qkv_scale", None)) is not None:
            # An int32 qkv does not show the model's dtype.
            shown = _COMPUTE_TYPES.get(dtype_name(caches[first])) or _COMPUTE_TYPES.get(dtype_name(bias))
            more.update(qkv_scale=qkv_scale, compute_type=shown or self._compute_type)
        out_scale = get("out_scale", None)
        if out_scale is not None and not out_scale <= 0:
            more.update(
                out_linear_in_scale=float(out_scale),
                quant_max_bound=get("quant_max_bound", None), quant_min_bound=get("quant_min_bound", None),
                linear_shift=get("linear_shift", None), linear_smooth=get("linear_smooth", None),
            )  # fmt: skip
        q_norm, k_norm, eps = get("q_norm_weight", None), get("k_norm_weight", None), 1e-6
        if q_norm is not None or k_norm is not None:
            if get("qk_norm_before_rope", False):  # the model has done it
                q_norm = k_norm = None
            else:
                eps = get("rms_norm_eps", eps)
        rotated = getattr(forward_meta, "rope_already_applied", False)
        return translate(
            CALLER, qkv, caches[first], caches[first + 1], self._sizes, self.block_size,
            None if rotated else getattr(forward_meta, "rotary_embs", None),
            get("use_neox_rotary_style", False), self._rope_3d, bias, get("sinks", None),
            self.causal, get("sliding_window", None), self._invariant,
            get("alibi_slopes", None), get("logits_soft_cap", None), q_norm, k_norm, eps, **more,
        )  # fmt: skip

    def _encoding(self, quant_type: str | None) -> str:
        """Of a format as the config names it, if this backend can serve it."""
        encoding = encoding_of(CALL, "kv_cache_quant_type", quant_type, CONFIG_ENCODINGS)
        if encoding != "none":
            self._check_exchange(quant_type)
            if self.head_dim % (multiple := 32 if encoding == "int4" else 16):
                raise ValueError(
                    f"{CALL}: head_dim is {self.head_dim}, but {quant_type} needs a multiple of {multiple}"
                )
        return encoding

    def _check_exchange(self, quant_type: str | None) -> None:
        if self._exchange:
            raise ValueError(
                f"{CALL}: with {self._exchange}, FastDeploy copies raw pages between instances, and its own "
                f"backends order a page of {quant_type} differently. Set FDA_ALL_INSTANCES=1 to confirm that "
                "every instance runs fd_attention"
            )


def _has_no_rows(qkv: Tensor) -> bool:
    return tuple(getattr(qkv, "shape", ()))[:1] == (0,)
