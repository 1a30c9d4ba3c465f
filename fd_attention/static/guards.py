"""Closes the ways in which a static graph would silently lose a write to a cache.

Paddle has no hook for two of them, so install() wraps two of its functions. They act as before on a program
that has no op of ours.
"""

from collections.abc import Iterator
from typing import Any

import paddle
from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer
from paddle.static import pir_io

_OP = "custom_op.fd_attention_"
# Ops whose result is no copy of memory that the caller holds.
_OWNERS = (_OP, "pd_op.data", "builtin.parameter", "pd_op.empty", "pd_op.full", "pd_op.full_with_tensor")


def check_not_a_copy(subject: str, cache: Any) -> None:
    maker = cache.get_defining_op()
    if maker is not None and maker.name() not in _OWNERS:
        raise ValueError(
            f"{subject} comes from {maker.name()}, which copies in a static graph, so the write would be "
            "lost. Make each cache an argument or a buffer of its own"
        )


def _written(op: Any) -> Iterator[Any]:
    """The caches that an op writes, or that those in its branches or loop do."""
    if op.name() == _OP:
        yield from (cache for cache in op.operands_source()[1:] if cache.initialized())
    for block in op.blocks():
        for inner in block.ops:
            yield from _written(inner)


def install() -> None:
    prune, run = pir_io.pir_prune_with_input, PartialProgramLayer.call_run_impl_with_hook

    def prune_but_keep_writes(program: Any, feed_vars: list[Any], target_vars: list[Any]) -> Any:
        """Saving drops each op that no result depends on."""
        writers = [op for op in program.global_block().ops if list(_written(op))]
        if not all(op.num_results() for op in writers):
            raise ValueError("fd_attention: saving would drop a branch that writes a cache and has no result")
        return prune(program, feed_vars, [*target_vars, *(op.result(0) for op in writers)])

    def run_on_dense_caches(layer: Any, inputs: list[Any], parameters: list[Any], attrs: Any) -> Any:
        """A graph works on a dense copy of an argument that has gaps."""
        if "_fd_attention_caches" not in vars(layer):
            ops = layer._origin_main_program.global_block().ops
            caches = paddle.autograd.backward_utils.ValueSet([cache for op in ops for cache in _written(op)])
            values = [*layer._inputs.var_list, *layer._param_values]
            layer._fd_attention_caches = [index for index, value in enumerate(values) if value in caches]
        for index in layer._fd_attention_caches:
            cache = inputs[index] if index < len(inputs) else parameters[index - len(inputs)]
            if not cache.is_contiguous():
                raise ValueError(
                    f"fd_attention: a cache of shape {list(cache.shape)} has strides {cache.strides}, but a "
                    "static graph would write to a dense copy of it; allocate each cache without gaps"
                )
        return run(layer, inputs, parameters, attrs)

    pir_io.pir_prune_with_input = prune_but_keep_writes
    PartialProgramLayer.call_run_impl_with_hook = run_on_dense_caches
