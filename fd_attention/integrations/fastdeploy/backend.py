"""The backend for APPEND_ATTN and FLASH_ATTN. FastDeploy's config, layer and ForwardMeta are duck-typed."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fd_attention.core.batch import Batch
from fd_attention.core.checks import Caller, UnsupportedOptionError, refuse_options, whole_number
from fd_attention.core.layout import check_head_and_page
from fd_attention.core.steps import LayerOrder
from fd_attention.integrations.fastdeploy import attributes, config, staged
from fd_attention.integrations.fastdeploy.base import Backend
from fd_attention.integrations.fastdeploy.host import host_module
from fd_attention.integrations.fastdeploy.layer import (
    BY_TOKEN,
    COMPUTE_DTYPES,
    CONFIG_FORMATS,
    attend_with_full_heads,
    format_of,
    options_of,
    result_dtype,
    result_width,
    tensors_of,
)
from fd_attention.integrations.fastdeploy.model_layers import LayerSettings, ModelLayers
from fd_attention.integrations.fastdeploy.step import (
    CALL,
    CALLER,
    FP8_MATH,
    batch_of,
    describes,
    fill_max_lengths,
    kernels_name,
    sources_of,
)
from fd_attention.operators.attention import fp8_math
from fd_attention.operators.attention.formats import head_dim_multiple
from fd_attention.operators.attention.kernels import Variant
from fd_attention.operators.attention.operands import Operands, Options
from fd_attention.operators.attention.operators import write_and_attend
from fd_attention.runtime import frameworks, settings, tracing
from fd_attention.runtime.frameworks import Tensor, dtype_name
from fd_attention.runtime.kernels import choose_family
from fd_attention.runtime.specs import Device
from fd_attention.runtime.tracing import is_traced

_ROUTES = ("fused", "staged")
_COMPUTE_TYPES = {dtype: name for name, dtype in COMPUTE_DTYPES.items()}
# A quantised cache's static scales as a layer names them, in translate()'s order.
_SCALES = (
    "cache_k_scale",
    "cache_v_scale",
    "cache_k_out_scale",
    "cache_v_out_scale",
    "cache_k_zp",
    "cache_v_zp",
)
# Where FastDeploy has this, it gives a V of another size the norm before RoPE, and always neox pairs.
_HOST_ROPE = "fastdeploy.model_executor.ops.triton_ops.do_rope"
_log = logging.getLogger("fd_attention")
tracing.register("traced_backend", "fd_attention.integrations.fastdeploy.traced")


@dataclass
class FlashAttentionMetadata:
    """What the backend keeps on a ForwardMeta between the layers of one step."""

    _batch: Batch | None = None
    _order: LayerOrder = field(default_factory=LayerOrder)
    _staged: staged.StagedStep | None = None
    _sources: tuple[Tensor, ...] = ()
    _has_max_lengths: bool = False
    _begun_by: Backend | None = None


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
        super().__init__(fd_config)
        model, self._layers = fd_config.model_config, ModelLayers(CALL, fd_config)
        by_layer = map(self._layers.kv_heads, range(getattr(model, "num_hidden_layers", 0)))
        for count in (kv_num_heads, *filter(None, by_layer)):
            if not 0 < count <= num_heads or num_heads % count:
                raise ValueError(
                    f"{CALL}: num_heads={num_heads} is no whole multiple of kv_num_heads={count}"
                )
        self.num_heads, self.kv_num_heads = num_heads, kv_num_heads
        self.head_dim: int = getattr(model, "head_dim", head_dim)  # the config wins, as in FastDeploy
        self.v_head_dim: int = getattr(model, "v_head_dim", None) or self.head_dim
        self.block_size: int = fd_config.cache_config.block_size
        self.causal = bool(getattr(model, "causal", True))
        for dim in (self.head_dim, self.v_head_dim):
            check_head_and_page(f"{CALL}: fd_config", dim, self.block_size)
        self._has_host_rope = self.v_head_dim != self.head_dim and host_module(_HOST_ROPE) is not None
        self._compute_type = _COMPUTE_TYPES.get(dtype_name(model), "bf16")
        self._rope_3d = config.has_rope_3d(fd_config)
        self._invariant = settings.switch("FD_DETERMINISTIC_MODE")
        self._route = route or os.environ.get("FDA_ROUTE") or None
        if self._route not in (None, *_ROUTES):
            name = "route" if route else "FDA_ROUTE"
            raise ValueError(f"{CALL}: {name} is {self._route!r}, but must be {' or '.join(_ROUTES)}")
        self._exchange = None if settings.switch("FDA_ALL_INSTANCES") else config.page_exchange(fd_config)
        self._fp8_math = settings.switch(FP8_MATH)
        quant_type = config.setting(fd_config, "quant_config", "kv_cache_quant_type")
        format = self._format(quant_type) if isinstance(quant_type, str) else "plain"
        variant = Variant(dtype_name(model), self.head_dim, self.v_head_dim, format, self._invariant)
        if variant.is_large and frameworks.current_gpu_arch():
            variant.check_on_gpu(CALL)
        refuse_options(
            CALL,
            **{"FD_DETERMINISTIC_MODE with the staged route": self._invariant and self._route == "staged"},
        )
        if self._fp8_math:
            self._check_fp8_math(fd_config)

    def _check_fp8_math(self, fd_config: Any) -> None:
        refused = {
            "FD_DETERMINISTIC_MODE": self._invariant,
            "the staged route": self._route == "staged",
            "model_config.sink_size": self._layers.sink_size,
            "model_config.head_wise_swa_ratio": 0 < self._layers.window_share < 1,
            "a multimodal model, whose steps have attn_mask_offsets": config.is_multimodal(fd_config),
        }
        fp8_math.refuse_beside(CALL, FP8_MATH, refused)
        slots = config.setting(fd_config, "scheduler_config", "max_num_seqs")
        fp8_math.check_sequences(CALL, FP8_MATH, slots or 0)
        arch = frameworks.current_gpu_arch()
        device = Device("cuda" if arch else "cpu", 0)
        fp8_math.check_family(CALL, FP8_MATH, choose_family(device, arch, settings.forced_kernels()))

    def get_kv_cache_shape(
        self, max_num_blocks: int, kv_cache_quant_type: str | None = None
    ) -> tuple[list[int], list[int]]:
        """The shapes of one layer's key cache and value cache."""
        packing = 2 if self._format(kv_cache_quant_type) == "int4" else 1
        pages = [max_num_blocks, self.kv_num_heads, self.block_size]
        return [*pages, self.head_dim // packing], [*pages, self.v_head_dim // packing]

    def _kv_heads_of(self, layer_id: int) -> int | None:
        return self._layers.kv_heads(layer_id)

    def _begin_step(self, forward_meta: Any) -> FlashAttentionMetadata:
        return FlashAttentionMetadata()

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
        """From qkv, the heads of q, k and v side by side, to [tokens, heads * v_dim]. qkv is not changed."""
        if compressed_kv is not None or k_pe is not None:
            raise UnsupportedOptionError(
                f"{CALL}: {'k_pe' if compressed_kv is None else 'compressed_kv'} is not supported. "
                "A model with MLA needs FD_ATTENTION_BACKEND=MLA_ATTN, or DSA_ATTN"
            )
        if is_traced(qkv):
            return tracing.traced_backend.backend_layer(self, qkv, layer, forward_meta)
        layer_id = layer.layer_id
        out = self._run_layer(qkv, layer_id, layer, forward_meta)
        # After attention too: a launch between the write and attention would keep them from overlapping.
        self._signals.announce(layer_id, forward_meta)
        return out

    # The lengths say all that a mode does, so there is one operation.
    forward_decode = forward_extend = forward_mixed

    def _run_layer(self, qkv: Tensor, layer_id: int, layer: Any, forward_meta: Any) -> Tensor:
        caller, tensors, options = self._translate(qkv, layer_id, attributes.reader(layer), forward_meta)
        step: Any = getattr(forward_meta, "fd_attention_metadata", None)
        if (
            not (step and step._batch)
            or step._order.begins_step(layer_id)
            or not describes(step._sources, forward_meta)
        ):
            if getattr(forward_meta, "seq_lens_this_time", None) is None and _has_no_rows(qkv):
                # An empty micro-batch comes with no lengths or table.
                return frameworks.empty(qkv, (0, result_width(options)), result_dtype(qkv, options))
            step = forward_meta.fd_attention_metadata = self._start_step(forward_meta, layer_id)
        if step._staged:
            operands = Operands._make(tensors)
            if self._route or not step._staged.refusal(caller, operands, options):
                return step._staged.forward(caller, operands, options)
        if not step._has_max_lengths:
            fill_max_lengths(step._batch, forward_meta)
            step._has_max_lengths = True
        return self._attend(caller, step._batch, tensors, options, layer)

    def _attend(
        self, caller: Caller, batch: Batch, tensors: tuple[Tensor, ...], options: Options, layer: Any
    ) -> Tensor:
        if options.window and (columns := self._full_columns(options)):
            return attend_with_full_heads(caller, batch, Operands._make(tensors), options, columns)
        return write_and_attend.output(caller, batch, tensors, options)

    def _full_columns(self, options: Options) -> int:
        return self._layers.full_columns(self.num_heads, options.v_dim or self.head_dim)

    def _start_step(self, forward_meta: Any, layer_id: int) -> FlashAttentionMetadata:
        faults = self._faults[getattr(forward_meta, "tbo_microbatch_id", None)]
        batch, route = batch_of(forward_meta, faults), self._route
        if route is None and not self._invariant and staged.prefers_staged(batch, self.head_dim):
            route = "staged where a layer's options allow"
        if self._announces:
            self._announces = False
            modes = (route or "fused", "on" if self._invariant else "off" + "; fp8 math: on" * self._fp8_math)
            _log.info("%s runs %s; route: %s; invariant mode: %s", self._call, kernels_name(batch), *modes)
        stages = None if route in (None, "fused") else staged.StagedStep(forward_meta, batch)
        return FlashAttentionMetadata(batch, LayerOrder(layer_id), stages, sources_of(batch))

    def _translate(
        self, qkv: Tensor, layer_id: int, get: attributes.Reader, forward_meta: Any
    ) -> tuple[Caller, tuple[Tensor, ...], Options]:
        """The tuple has the fields of Operands. Every layer of every eager step runs this, so it makes no
        more than that, and reads only the attributes that apply."""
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
        layers, bias = self._layers, get("qkv_bias", None)
        model = layers.of_layer(layer_id)
        kv_heads = model.kv_heads or get("kv_num_heads", None) or self.kv_num_heads
        v_dim = get("v_head_dim", None)
        if v_dim is None or v_dim in (-1, self.head_dim):  # the layer's defaults
            v_dim = self.v_head_dim
        host_rope = self._has_host_rope and v_dim != self.head_dim
        scales: Sequence[Tensor] = ()
        if quant_type is not None and quant_type != "none":
            self._check_exchange(quant_type)
            if quant_type == BY_TOKEN:
                scales = caches[first + 2], caches[first + 3], None, None, None, None
            else:
                scales = self._scales(get, model, kv_heads, v_dim)
        qkv_scale, compute_type = get("qkv_scale", None), "bf16"
        if qkv_scale is not None:  # an int32 qkv does not show the model's dtype
            shown = _COMPUTE_TYPES.get(dtype_name(caches[first])) or _COMPUTE_TYPES.get(dtype_name(bias))
            compute_type = shown or self._compute_type
        out_scale, out_range, shift, smooth = get("out_scale", None), None, None, None
        if out_scale is not None and not out_scale <= 0:
            out_range = float(out_scale), get("quant_max_bound", None), get("quant_min_bound", None)
            shift, smooth = get("linear_shift", None), get("linear_smooth", None)
        q_norm, k_norm, eps = get("q_norm_weight", None), get("k_norm_weight", None), 1e-6
        if q_norm is not None or k_norm is not None:
            if get("qk_norm_before_rope", False):  # the model has done it
                q_norm = k_norm = None
            else:
                eps = get("rms_norm_eps", eps)
        rope = None
        if not getattr(forward_meta, "rope_already_applied", False):
            rope = self._window_rope(forward_meta) if model.is_marked else None
            if rope is None:
                rope = getattr(forward_meta, "rotary_embs", None)
        rope_3d = getattr(rope, "ndim", 0) == 6 if self._rope_3d is None else self._rope_3d
        options = options_of(
            CALLER, (self.num_heads, kv_heads, self.head_dim), self.block_size, quant_type, compute_type,
            self.causal, model.window or get("sliding_window", None), layers.sink_size,
            get("logits_soft_cap", None), self._invariant, rope_3d,
            host_rope or get("use_neox_rotary_style", False), eps, out_range,
            None if v_dim == self.head_dim else v_dim, host_rope, self._fp8_math,
        )  # fmt: skip
        caller, tensors = tensors_of(
            CALLER, options, qkv, caches[first], caches[first + 1], scales, qkv_scale, bias, rope,
            q_norm, k_norm, get("sinks", None), get("alibi_slopes", None), shift, smooth,
        )  # fmt: skip
        return caller, tensors, options

    def _scales(
        self, get: attributes.Reader, model: LayerSettings, kv_heads: int, v_dim: int
    ) -> list[Tensor]:
        scales = [get(name, None) for name in _SCALES]
        if self._layers.ranks == 1:
            return scales
        dims = (self.head_dim, v_dim) * 3
        return [self._layers.own_scales(x, model, kv_heads, dim) for x, dim in zip(scales, dims, strict=True)]

    def _window_rope(self, forward_meta: Any) -> Tensor:
        """The table of layers with a window, if they have their own."""
        table = getattr(forward_meta, "swa_rotary_embs", None)
        if table is None and self._layers.has_window_rope:
            raise UnsupportedOptionError(
                f"{CALL}: model_config.swa_rope_theta needs forward_meta.swa_rotary_embs, which this "
                "version of FastDeploy does not make; use a later one"
            )
        return table

    def _format(self, quant_type: str | None) -> str:
        """Of a format as the config names it, if this backend can serve it."""
        format = format_of(CALL, "kv_cache_quant_type", quant_type, CONFIG_FORMATS)
        if self._fp8_math:
            fp8_math.check_format(CALL, FP8_MATH, format)
        if format != "plain":
            self._check_exchange(quant_type)
            for name, dim in (("head_dim", self.head_dim), ("v_head_dim", self.v_head_dim)):
                if dim % (multiple := head_dim_multiple(format)):
                    raise ValueError(
                        f"{CALL}: {name} is {dim}, but {quant_type} needs a multiple of {multiple}"
                    )
        return format

    def _check_exchange(self, quant_type: str | None) -> None:
        if self._exchange:
            raise ValueError(
                f"{CALL}: with {self._exchange}, FastDeploy copies raw pages between instances, and its own "
                f"backends order a page of {quant_type} differently. Set FDA_ALL_INSTANCES=1 to confirm that "
                "every instance runs fd_attention"
            )


def _has_no_rows(qkv: Tensor) -> bool:
    return tuple(getattr(qkv, "shape", ()))[:1] == (0,)
