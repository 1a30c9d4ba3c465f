"""Makes MLA's native calls, and holds the two that only adapters need."""

from fd_attention.core.batch import Batch
from fd_attention.core.checks import UnsupportedOptionError
from fd_attention.core.layout import Layout
from fd_attention.core.mla.signature import MLA_DIM, Operands, Options, check_call
from fd_attention.core.operands import split_scale
from fd_attention.core.overlap import check_apart
from fd_attention.runtime import frameworks, gradients, native, tracing
from fd_attention.runtime.frameworks import Tensor


class Operation:
    """A call that has been checked and planned. Its layout says what results to allocate."""

    layout: Layout

    def __init__(self, call: str, work: str, batch: Batch, operands: Operands, options: Options) -> None:
        if not batch._kind.plain_mask:
            raise UnsupportedOptionError(f"{call}: MLA takes neither a tree mask nor mask offsets")
        if work != "write":  # so that what the write has refused for its RoPE table is not read
            options = options._replace(max_positions=batch._max_positions)
        elif tracing.copies:
            tracing.refuse_copies(call, operands.latent_cache, operands.index_cache)
        records = native.binding().describe(*operands)
        self.layout, latent_format, self._top_k, self._numbers = check_call(
            call, records, batch._device, options, work
        )
        if operands.out is not None or operands.chosen is not None:
            inputs = operands._replace(out=None, chosen=None)._asdict()
            out, twin = (operands.chosen, "") if operands.out is None else (operands.out, "q")
            check_apart(call, "out", out, inputs, twin)
        if work == "write":
            batch._max_positions = self.layout.max_positions
        self._entry = batch._kernels.mla(work, self.layout.dtype, latent_format)
        cache = operands.index_cache if operands.latent_cache is None else operands.latent_cache
        self._plan = batch._plan(call, self.layout, cache, work == "write")
        self._call, self._batch, self._operands = call, batch, operands

    def run(self, **results: Tensor) -> None:
        self._plan.run_mla(self._entry, self._top_k, self._numbers, self._operands._replace(**results))
        self._plan.raise_on_cpu(self._call)
        t = self._operands
        # A choice of keys has no gradient, so the indexer's needs none.
        if gradients.are_due(t.latent_cache, t):
            stored = () if results else (t.latent, t.k_rope, t.k_scale, t.cos_sin, t.norm)
            read = t._replace(out=None)
            gradients.refuse(self._call, [*results.values()], read, [t.latent_cache], stored, self._batch)


def gather(
    call: str, q: Tensor, latent_cache: Tensor, batch: Batch, k_scale: Tensor | float | None
) -> Tensor:
    """[key_rows, 576] in q's dtype, for a batch that has key_starts: all of each live sequence's keys.

    `q` is any [tokens, heads, dim] of the step. Rows that belong to no live sequence are 0.
    """
    assert batch._lengths.key_starts is not None  # or the plan has not checked the rows
    tensor, number = split_scale(k_scale)
    operands = Operands(q, latent_cache=latent_cache, k_scale=tensor)
    operation = Operation(call, "gather", batch, operands, Options(k_scale=number))
    out = frameworks.zeros(q, (batch._lengths.key_rows, MLA_DIM), operation.layout.dtype)
    operation.run(out=out)
    return out


def positions_of(
    call: str, q: Tensor, indices: Tensor, latent_cache: Tensor, batch: Batch, invariant: bool = False
) -> Tensor:
    """FastDeploy's indices [tokens, top_k] as mla_attention() takes them, for a batch that has `prompt`.

    A prompt's are rows of the step, and a decode's are slots. One that is not its sequence's is a fault.
    They come in no fixed order, so `invariant` sorts them.
    """
    assert batch._metadata.prompt is not None
    operands = Operands(q, latent_cache=latent_cache, indices=indices)
    operation = Operation(call, "positions", batch, operands, Options(invariant=invariant))
    chosen = frameworks.empty(q, indices.shape, "int32")
    operation.run(chosen=chosen)
    return chosen
