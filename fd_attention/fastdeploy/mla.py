"""FastDeploy's backend for MLA_ATTN."""

from fd_attention.core import operations
from fd_attention.core.checks import Arguments, UnsupportedOptionError
from fd_attention.core.mla.calls import mla_attention, write_mla_cache
from fd_attention.core.mla.signature import (
    LATENT_DIM,
    MLA_DIM,
)
from fd_attention.core.operands import Operands, Options
from fd_attention.fastdeploy.latent import LatentBackend, Write
from fd_attention.fastdeploy.latent_step import LatentStep
from fd_attention.runtime import frameworks
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.libraries import Variant


class MLAAttentionBackend(LatentBackend):
    """Dense MLA. The model calls it up to twice for each layer, and each call leaves the other's rows 0.

    For prompts: from q [tokens, heads, 192], and k and v [keys, heads, 192], to [tokens, heads, 192]. The
    channels of v from v_head_dim on are padding.
    For decodes: from q [tokens, heads * 576], with no k or v, to [tokens, heads * 512].
    """

    _call, _quant_types = "MLAAttentionBackend", (None, "none")
    _caches_per_layer, _cache_width = 1, MLA_DIM

    def get_kv_cache_shape(
        self, max_num_blocks: int, kv_cache_quant_type: str | None = None
    ) -> tuple[list[int], list[int]]:
        """That of a layer's latent cache. It has no value cache."""
        return self._latent_shape(max_num_blocks, kv_cache_quant_type), []

    def _check_mode(self) -> None:
        if self._invariant:
            raise UnsupportedOptionError(
                f"{self._call}: FD_DETERMINISTIC_MODE is not supported: the model expands a prompt's keys "
                "and absorbs a decode's, so a token's bits depend on which it is"
            )

    def _is_for_decodes(self, k: Tensor) -> bool:
        return k is None

    def _check_call(self, arguments: Arguments, tokens: int, dtype: str) -> tuple[int, ...]:
        heads, dim = self.num_heads, self.qk_head_dim
        if "k" not in arguments and "v" not in arguments:
            arguments.expect("q", (tokens, heads * MLA_DIM), dtype, hint=" without k and v")
            arguments.expect_aligned("q")
            return (heads * LATENT_DIM,)
        arguments.expect("q", (tokens, heads, dim), dtype)
        keys = arguments.expect("k", ("keys", heads, dim), dtype).shape[0]
        return arguments.expect("v", (keys, heads, "v_dim"), dtype).shape[1:]

    def _run(self, step: LatentStep, q: Tensor, k: Tensor, v: Tensor, write: Write) -> Tensor:
        tokens, scale = q.shape[0], self.attn_softmax_scale
        # A warm-up compiles the kernels of both calls, whichever it makes.
        dtype, kernels = frameworks.dtype_name(q), step.every._kernels
        kernels.attend(Variant(dtype, self.qk_head_dim, self._v_dim))
        kernels.mla("attend", dtype, "plain")
        if k is None:
            write_mla_cache(*write, step.decodes)
            q = q.reshape([tokens, self.num_heads, MLA_DIM])
            attended: Tensor = mla_attention(q, write[2], step.decodes, scale=scale)
            return attended.reshape([tokens, -1])
        # Attention first: it does not read the cache, and so all that it refuses leaves the cache untouched.
        batch, operands = step.packed(tokens, k.shape[0]), Operands(q, None, None, k, v[..., : self._v_dim])
        out = frameworks.zeros(q, (tokens, *v.shape[1:]), dtype)
        operations.attend(self._caller, batch, operands, Options(scale=scale), out[..., : self._v_dim])
        write_mla_cache(*write, step.prompts)
        return out
