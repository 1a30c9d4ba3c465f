"""FastDeploy's backend for DSA_ATTN."""

from typing import Any

from fd_attention.core.checks import Arguments, UnsupportedOptionError
from fd_attention.integrations.fastdeploy import config
from fd_attention.integrations.fastdeploy.allocation import Key, framework_of
from fd_attention.integrations.fastdeploy.latent import LatentBackend, Write
from fd_attention.integrations.fastdeploy.latent_step import LatentStep
from fd_attention.operators.mla.calls import mla_attention, write_mla_cache
from fd_attention.operators.mla.operators import positions_of
from fd_attention.operators.mla.signature import (
    INDEX_BYTES,
    LATENT_DIM,
    MLA_DIM,
    TILED_BYTES,
)
from fd_attention.runtime.frameworks import Tensor

_OWN_ROWS = "the model selects a prompt's keys from the step's own rows"


class DSAAttentionBackend(LatentBackend):
    """Sparse MLA over an fp8_ds_mla cache, from q [tokens, heads, 576] to [tokens, heads, 512].

    `v` is the model's selection, int32 [tokens, 1, top_k], with -1 for none. A prompt's entries are rows of
    the step, and a decode's are slots of the cache. `k` is not read: every key comes back from the cache.
    """

    _call, _quant_types = "DSAAttentionBackend", (None, "none", "uint8")
    _caches_per_layer, _cache_width = 2, TILED_BYTES

    def get_kv_cache_shape(
        self, max_num_blocks: int, kv_cache_quant_type: str | None = None
    ) -> tuple[list[int], list[int], list[int]]:
        """Of a layer's latent cache, of no value cache, and of the indexer's, which the model writes."""
        latents = self._latent_shape(max_num_blocks, kv_cache_quant_type)
        return latents, [], [max_num_blocks, self.block_size, INDEX_BYTES]

    def create_kv_cache(
        self,
        num_layers: int,
        num_blocks: int,
        cache_dtype: Any = None,
        kv_cache_quant_type: str | None = None,
        layer_offset: int = 0,
    ) -> dict[Key, Tensor]:
        """Zeroed uint8 caches with the roles "key" and "indexer". `cache_dtype` only picks the framework."""
        uint8 = framework_of(cache_dtype).uint8
        return super().create_kv_cache(num_layers, num_blocks, uint8, kv_cache_quant_type, layer_offset)

    def create_host_kv_cache(self, *args: Any, **keywords: Any) -> dict[Key, int]:
        raise UnsupportedOptionError(
            f"{self._call}: a host cache is not supported, since prompts over a cached prefix are not"
        )

    def _check_config(self, fd_config: Any) -> None:
        if config.continues_prompts(fd_config):
            raise UnsupportedOptionError(
                f"{self._call}: prefix caching and chunked prefill are not supported, since {_OWN_ROWS}. "
                f"{config.WHOLE_PROMPTS}"
            )
        if config.has_drafts(fd_config):
            raise UnsupportedOptionError(
                f"{self._call}: speculative decoding is not supported, since the model selects keys only for "
                "a slot's first token. Turn it off"
            )

    def _check_step(self, step: LatentStep) -> None:
        """Before the model runs its indexer, and on replays too."""
        if not step.is_captured:
            step.refuse_prefixes(_OWN_ROWS)

    def _check_call(
        self, arguments: Arguments, tokens: int, dtype: str, forward_meta: Any
    ) -> tuple[int, ...]:
        arguments.expect("q", (tokens, self.num_heads, MLA_DIM), dtype)
        arguments.expect_aligned("q")
        if "k" in arguments:
            arguments.expect("k", (tokens, 1, MLA_DIM), dtype)
        arguments.expect("v", (tokens, 1, "top_k"), "int32")
        return self.num_heads, LATENT_DIM

    def _run(
        self, step: LatentStep, q: Tensor, k: Tensor, v: Tensor, write: Write, forward_meta: Any
    ) -> Tensor:
        batch, cache, invariant = step.every, write[2], self._invariant
        indices = positions_of(self._caller, q, v[:, 0], cache, batch, invariant)
        write_mla_cache(*write, batch)
        return mla_attention(
            q, cache, batch, scale=self.attn_softmax_scale, indices=indices, invariant=invariant
        )
