"""vLLM's DeepseekV32MLAAttention, from hidden states to hidden states."""

import importlib
import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fd_attention.core import tensors
from fd_attention.core.batch import Batch
from fd_attention.core.checks import describe, positive_number, whole_number
from fd_attention.core.layout import check_head_and_page, model_dtypes
from fd_attention.core.mla.calls import mla_attention, select_top_k, write_mla_cache
from fd_attention.core.mla.rope import Rope
from fd_attention.core.mla.signature import INDEX_BYTES, INDEX_DIM, ROPE_DIM
from fd_attention.core.operands import Caller
from fd_attention.core.untraced import between_graphs
from fd_attention.layers import context
from fd_attention.layers.deepseek import checkpoint, forms, storage
from fd_attention.layers.deepseek.algebra import by_head, joined, linear, rms_norm, rows_of, turned
from fd_attention.layers.deepseek.config import CACHE_WIDTHS, CALL, LayerConfig, check_choice
from fd_attention.runtime import frameworks
from fd_attention.runtime.frameworks import Tensor, dtype_name
from fd_attention.runtime.libraries import Variant

_CALLER = Caller(CALL, new="cu_seqlens_q", kv="context_lens", table="block_tables", slots="slot_mapping")


class DeepseekV32MLAAttentionImpl:
    """One layer of DeepSeek-V3, V3.2 or GLM-5: the projections, the cache write, the indexer and attention.

    It holds one rank's heads, on the framework's default device. Its weights are 0 until load_weights().

    Args:
        vllm_config: None, or has any of `model_config.dtype`, `model_config.max_model_len`,
            `cache_config.cache_dtype` ("auto", "fp8" or "fp8_ds_mla"), and
            `parallel_config.tensor_parallel_size` with `parallel_config.tensor_parallel_rank`.
        config: has the fields of the model's config.json. Without `index_topk` the layer is dense. Either
            config, and any section, may be an object or a dict.
        prefix: the layer's name in the checkpoint, such as "model.layers.3.self_attn". It gives `layer_num`.
        topk_indices_buffer: int32 [most tokens, index_topk], one for all layers. An indexer leaves its
            selection there, for the later layers that have none.
        kv_b_dtype: how W_UK and W_UV are stored: "auto" for the model's dtype, "fp8" or "mxfp4".
        k_scale: an "fp8" cache holds x / k_scale, which is 1 by default.
        invariant: as in mla_attention(), and nothing is expanded. The products remain the framework's.
    """

    _framework = "torch"
    # As checkpoint.held_layout() names them.
    input_proj: Tensor
    q_norm: Tensor
    kv_norm: Tensor
    q_b_proj: Tensor
    o_proj: Tensor
    index_q_proj: Tensor

    def __init__(
        self,
        vllm_config: Any,
        config: Any,
        prefix: str,
        topk_indices_buffer: Tensor | None = None,
        *,
        kv_b_dtype: str = "auto",
        k_scale: float | None = None,
        invariant: bool = False,
    ) -> None:
        super().__init__()  # the framework's layer, if a subclass has one
        framework = importlib.import_module(self._framework)
        self._config = c = LayerConfig(vllm_config, config, prefix, framework.get_default_dtype())
        check_choice("kv_b_dtype", kv_b_dtype, *storage.FORMATS)
        if kv_b_dtype == "mxfp4" and c.nope_dim % storage.GROUP:
            raise ValueError(f"{CALL}: qk_nope_head_dim is {c.nope_dim}, but mxfp4 needs a multiple of 32")
        if k_scale is not None and c.cache_dtype != "fp8":
            raise ValueError(f"{CALL}: k_scale needs a cache_dtype of 'fp8', not {c.cache_dtype!r}")
        if c.top_k and not c.index_heads and topk_indices_buffer is None:
            raise ValueError(
                f"{CALL}: layer {c.layer_num} reuses an earlier selection, so all layers need one "
                "topk_indices_buffer"
            )
        self.layer_num, self.topk_indices_buffer = c.layer_num, topk_indices_buffer
        self._k_scale = None if k_scale is None else positive_number(CALL, "k_scale", k_scale)
        self._kv_b_dtype, self._invariant = kv_b_dtype, bool(invariant)
        for name, (shape, dtype) in checkpoint.held_layout(c, kv_b_dtype).items():
            self._hold(name, framework.zeros(shape, dtype=getattr(framework, dtype)))

    def _hold(self, name: str, tensor: Tensor) -> None:
        setattr(self, name, tensor)

    def load_weights(self, weights: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Takes this rank's share of the layer's weights, in place. If it raises, nothing has changed.

        Args:
            weights: arrays or tensors by their names in the checkpoint, where other layers' are passed over,
                or by those names without the prefix. An fp8 matrix needs its `weight_scale_inv`.
        """
        if isinstance(weights, str | os.PathLike):
            raise TypeError(f"{CALL}.load_weights: takes names and weights, not a path; load the file first")
        weights = weights if isinstance(weights, Mapping) else dict(weights)
        for name, array in checkpoint.convert(self._config, self._kv_b_dtype, weights, self.o_proj):
            held = getattr(self, name)
            held[...] = frameworks.from_numpy(held, np.ascontiguousarray(array)).type_as(held)

    def create_kv_cache(self, num_pages: int, page_size: int = 64) -> tuple[Tensor, ...]:
        """Zeroed caches for forward_context(): the latents', and the indexer's if this layer has one."""
        c, call = self._config, f"{CALL}.create_kv_cache"
        check_head_and_page(f"{call}: the cache", c.v_dim, whole_number(call, "page_size", page_size, 1))
        pages = (whole_number(call, "num_pages", num_pages, 1), page_size)
        kinds = [(CACHE_WIDTHS[c.cache_dtype], c.dtype if c.cache_dtype == "auto" else "uint8")]
        kinds += [(INDEX_BYTES, "uint8")] * bool(c.index_heads)
        return tuple(frameworks.zeros(self.o_proj, (*pages, width), dtype) for width, dtype in kinds)

    @between_graphs
    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        """One step, within forward_context(). Returns [tokens, hidden_size], to be summed over the ranks.

        Args:
            positions: int64 or int32 [tokens], for RoPE.
            hidden_states: [tokens, hidden_size]. Padding rows may hold anything, and give 0.
        """
        c, step = self._config, context.current.get()
        if step is None:
            raise ValueError(f"{CALL}: call the layer within forward_context()")
        self._check_inputs(positions, hidden_states)
        metadata, tokens = step.attn_metadata, hidden_states.shape[0]
        if not tokens or context.is_dummy_run(CALL, metadata, hidden_states):
            return frameworks.zeros(hidden_states, (tokens, c.hidden), c.dtype)
        batch = context.batch_of(_CALLER, c.layer_num, metadata, positions)
        cache, index_cache = self._caches(step.kv_caches)
        indices = self._selection(hidden_states)
        if c.top_k:
            context.pass_selection(CALL, c.layer_num, self.topk_indices_buffer, bool(c.index_heads))
        longest = getattr(metadata, "max_seqlen_q", None)
        longest = None if longest is None else whole_number(CALL, "max_seqlen_q", longest, 0)
        table = frameworks.constant(hidden_states, Rope.table, c.rope, c.positions)

        inputs = linear(hidden_states, self.input_proj)
        ends = itertools.accumulate(checkpoint.input_widths(c), initial=0)
        latent, k_rope, index_k, q_latent, index_weights = (
            inputs[:, a:b] for a, b in itertools.pairwise(ends)
        )
        index_operands = {}
        if c.index_heads:
            index_operands = {"index_k": index_k, "index_cache": index_cache}
            index_operands |= {name: getattr(self, name) for name in ("index_norm", "index_bias")}
        write_mla_cache(
            latent, k_rope, cache, batch, k_scale=self._k_scale, norm=self.kv_norm, eps=c.eps, cos_sin=table,
            index_interleaved=c.index_interleaved, **index_operands,
        )  # fmt: skip

        q_latent = rms_norm(q_latent, self.q_norm, c.eps)
        if c.index_heads:  # the model's two constant factors on the scores change no choice
            index_q = linear(q_latent, self.index_q_proj).reshape([tokens, c.index_heads, INDEX_DIM])
            indices = select_top_k(
                index_q, index_weights, index_cache, batch, top_k=c.top_k, cos_sin=table,
                interleaved=c.index_interleaved, out=indices,
            )  # fmt: skip
        q = linear(q_latent, self.q_b_proj).reshape([tokens, len(c.heads), c.nope_dim + ROPE_DIM])
        # A padding row's position may be anything. The planner has checked the others.
        q_rope = turned(q[..., c.nope_dim :], rows_of(table, positions.clip(0, c.positions - 1)))
        parts = []
        if not self._invariant:  # a warm-up compiles the expanded form's kernel, even with no long prompt
            batch._kernels.attend(Variant(c.dtype, c.nope_dim + ROPE_DIM, c.v_dim))
            parts = forms.split(c, batch, tokens, longest, cache.shape[1])
        out = self._attend(q[..., : c.nope_dim], q_rope, cache, indices, batch, parts)
        return linear(out.reshape([tokens, -1]), self.o_proj)

    def _attend(
        self, q: Tensor, q_rope: Tensor, cache: Tensor, indices: Tensor, batch: Batch, parts: list[forms.Part]
    ) -> Tensor:
        """[tokens, heads, v_head_dim]."""
        w_uk, w_uv = (
            storage.decode(self._kv_b_dtype, getattr(self, name), getattr(self, f"{name}_scale", None), q)
            for name in ("w_uk", "w_uv")
        )
        scale, k_scale = self._config.scale, self._k_scale

        def absorbed(batch: Batch, q: Tensor, q_rope: Tensor, indices: Tensor) -> Tensor:
            q = joined([by_head(q, w_uk), q_rope])
            options: dict[str, Any] = {"indices": indices, "k_scale": k_scale, "invariant": self._invariant}
            return by_head(mla_attention(q, cache, batch, scale=scale, **options), w_uv)

        def attend(part: forms.Part) -> Tensor:
            own = rows_of(q, part.rows), rows_of(q_rope, part.rows)
            if part.lengths.key_starts is not None:
                return forms.expanded(part, batch, joined(own), w_uk, w_uv, cache, k_scale, scale)
            return absorbed(part.batch(batch), *own, None if indices is None else rows_of(indices, part.rows))

        if not parts:
            return absorbed(batch, q, q_rope, indices)
        order = joined([part.rows for part in parts]).argsort()
        return rows_of(joined([attend(part) for part in parts], 0), order)

    def _check_inputs(self, positions: Tensor, hidden_states: Tensor) -> None:
        tensors.check_shape(CALL, "hidden_states", hidden_states, "tokens", self._config.hidden)
        tensors.check_shape(CALL, "positions", positions, hidden_states.shape[0])
        for name, tensor in (("positions", positions), ("hidden_states", hidden_states)):
            if frameworks.module_of(tensor).__name__ != self._framework:
                raise TypeError(f"{CALL}: {name} must be a {self._framework} tensor, as the weights are")
        arguments = describe(CALL, o_proj=self.o_proj, hidden_states=hidden_states, positions=positions)
        for name in ("hidden_states", "o_proj"):
            arguments.expect_dtype(name, self._config.dtype)
        if self._config.dtype not in model_dtypes(arguments.device):
            raise TypeError(f"{CALL}: the layer is float32, but a GPU needs a model_config.dtype of 16 bits")

    def _caches(self, kv_caches: Mapping[str, Any]) -> tuple[Tensor, Tensor | None]:
        c, name = self._config, f"layer_{self.layer_num}"
        if name not in kv_caches:
            raise ValueError(f"{CALL}: give forward_context() a cache named {name!r}")
        caches = kv_caches[name] if isinstance(kv_caches[name], list | tuple) else [kv_caches[name]]
        if not 1 + bool(c.index_heads) <= len(caches) <= 1 + bool(c.top_k):
            wanted = "(latent_cache, index_cache)" if c.index_heads else "latent_cache"
            raise ValueError(f"{CALL}: {name} has {len(caches)} tensors, but must be {wanted}")
        label = f"the {c.cache_dtype!r} cache of {name}"
        tensors.check_shape(CALL, label, caches[0], "pages", "page_size", CACHE_WIDTHS[c.cache_dtype])
        if (dtype_name(caches[0]) == c.dtype) != (c.cache_dtype == "auto"):
            raise TypeError(f"{CALL}: {label} cannot have dtype {dtype_name(caches[0])}")
        return caches[0], caches[1] if c.index_heads else None

    def _selection(self, hidden_states: Tensor) -> Tensor | None:
        """This step's rows of the buffer."""
        buffer, top_k, tokens = self.topk_indices_buffer, self._config.top_k, hidden_states.shape[0]
        if buffer is None or not top_k:
            return None
        arguments = describe(CALL, hidden_states=hidden_states, topk_indices_buffer=buffer)
        rows = arguments.expect("topk_indices_buffer", ("tokens", top_k), "int32").shape[0]
        arguments.expect_dense("topk_indices_buffer", rows * top_k, "int32")
        if rows < tokens:
            raise arguments.error(f"topk_indices_buffer has {rows} rows, but the step has {tokens} tokens")
        return buffer[:tokens]
