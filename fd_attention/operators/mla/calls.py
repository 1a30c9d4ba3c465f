"""MLA's public calls: the write, the indexer and attention."""

from fd_attention.core.batch import Batch, check_batch
from fd_attention.core.checks import INT32_MAX, Caller, positive_number, split_scale, whole_number
from fd_attention.core.graphs import in_graphs
from fd_attention.core.tensors import shape_of
from fd_attention.operators.mla import operators
from fd_attention.operators.mla.signature import MAX_TOP_K, Operands, Options
from fd_attention.runtime import tracing
from fd_attention.runtime.frameworks import Tensor

_WRITE, _SELECT, _ATTEND = map(Caller, ("write_mla_cache", "select_top_k", "mla_attention"))


@in_graphs
def write_mla_cache(
    latent: Tensor,
    k_rope: Tensor,
    latent_cache: Tensor,
    batch: Batch,
    *,
    k_scale: Tensor | float | None = None,
    norm: Tensor | None = None,
    eps: float = 1e-6,
    cos_sin: Tensor | None = None,
    index_k: Tensor | None = None,
    index_cache: Tensor | None = None,
    index_norm: Tensor | None = None,
    index_bias: Tensor | None = None,
    index_eps: float = 1e-6,
    index_interleaved: bool = False,
) -> None:
    """Norms, turns, quantises and stores each sequence's new tokens, in float32 and in one pass.

    Args:
        latent, k_rope: [tokens, 512] and [tokens, 64].
        latent_cache: [pages, page_size, 576] in the dtype of `latent`, or in float8_e4m3fn or uint8 for fp8.
            With 656 bytes a token it is fp8_ds_mla.
        k_scale: an fp8 cache holds x / k_scale. A number above 0 (1 by default), or a tensor of one such.
        norm, eps: the weight [512] of an RMS norm on `latent`.
        cos_sin: [positions, 64], 32 cosines and then 32 sines. It turns `k_rope` in interleaved pairs, and
            the first 64 channels of `index_k`.
        index_k, index_cache: the indexer's keys [tokens, 128], and uint8 [pages, page_size, 132].
        index_norm, index_bias, index_eps: the weight and bias [128] of a LayerNorm on `index_k`, before RoPE.
        index_interleaved: `index_k` turns in interleaved pairs, as GLM-5's does, and not in neox ones.
    """
    if tracing.is_traced(latent):
        tracing.leave_sot(recursive=True)
    call = _WRITE.call
    scale, number = split_scale(k_scale)
    operands = Operands(
        None, latent, k_rope, index_k, latent_cache, index_cache, scale, cos_sin, norm, index_norm, index_bias
    )
    options = Options(
        k_scale=number,
        eps=positive_number(call, "eps", eps),
        index_eps=positive_number(call, "index_eps", index_eps),
        index_neox=not index_interleaved,
    )
    # So that later calls do not read what this one refuses for its RoPE table.
    rows = -1 if cos_sin is None else (*shape_of(call, "cos_sin", cos_sin), -1)[0]
    check_batch(call, batch)._max_positions = INT32_MAX if rows < 0 else min(rows, INT32_MAX)
    operators.write(_WRITE, batch, operands, options)


@in_graphs
def select_top_k(
    q: Tensor,
    weights: Tensor,
    index_cache: Tensor,
    batch: Batch,
    *,
    top_k: int,
    cos_sin: Tensor | None = None,
    interleaved: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """DeepSeek's lightning indexer: each new token's best keys, from those up to its own.

    A key's score is the sum over heads of weight * max(0, q . key), with q quantised to fp8 as the keys are.

    Args:
        q: [tokens, heads, 128], the index queries.
        weights: [tokens, heads], float32 or q's dtype, of either sign.
        index_cache, cos_sin, interleaved: as in write_mla_cache(), which has stored this step's keys.
        out: where to put the result.

    Returns:
        int32 [tokens, top_k]: positions in rising order, then -1. Of equal scores the lower position wins.
    """
    if tracing.is_traced(q):
        tracing.leave_sot(recursive=True)
    call = _SELECT.call
    operands = Operands(q, index_cache=index_cache, cos_sin=cos_sin, weights=weights)
    options = Options(index_neox=not interleaved, top_k=whole_number(call, "top_k", top_k, 1, MAX_TOP_K))
    options = options._replace(max_positions=check_batch(call, batch)._max_positions)
    return operators.select(_SELECT, batch, operands, options, out)[0]


@in_graphs
def mla_attention(
    q: Tensor,
    latent_cache: Tensor,
    batch: Batch,
    *,
    scale: float,
    indices: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    invariant: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Absorbed attention: a cached token is every head's key, and its first 512 channels are the value.

    Args:
        q: [tokens, heads, 576]: each head's query times W_UK, and then its rotary channels.
        latent_cache, k_scale: as in write_mla_cache(), which has stored this step's tokens.
        scale: multiplies the scores. It is the model's, which is not 576 ** -0.5.
        indices: int32 [tokens, top_k], the positions that each token sees, in any order and with -1 anywhere
            for none. A repeated one counts twice. It replaces the causal mask, which applies without it.
        invariant, return_lse, out: as in paged_attention().

    Returns:
        out [tokens, heads, 512], or (out, lse). A row that sees no key is 0, with a log-sum-exp of -inf.
    """
    if tracing.is_traced(q):
        tracing.leave_sot(recursive=True)
    call = _ATTEND.call
    tensor, number = split_scale(k_scale)
    operands = Operands(q, latent_cache=latent_cache, k_scale=tensor, indices=indices)
    options = Options(
        positive_number(call, "scale", scale),
        number,
        invariant=bool(invariant),
        max_positions=check_batch(call, batch)._max_positions,
    )
    out, lse = operators.attend(_ATTEND, batch, operands, options, out, return_lse)
    return (out, lse) if return_lse else out
