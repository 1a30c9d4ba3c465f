"""Closes the ways in which a static graph would silently lose a write to a cache, or a gradient.

Paddle has no hook for most of them, so install() wraps three of its functions. They give the same results as
before on a program that has no op of ours.
"""

import functools
import weakref
from typing import Any

import numpy as np
import paddle
from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer
from paddle.static import pir_io

from fd_attention.integrations.static import programs
from fd_attention.runtime import gradients, tracing
from fd_attention.runtime.frameworks import Tensor

_CALL = "fd_attention"
# Ops whose result is no copy of memory that the caller holds.
_OWNERS = (
    programs.OP, "pd_op.data", "builtin.parameter", "pd_op.empty", "pd_op.full", "pd_op.full_with_tensor",
)  # fmt: skip


def check_not_a_copy(subject: str, cache: Any) -> None:
    maker = cache.get_defining_op()
    if maker is not None and maker.name() not in _OWNERS:
        raise ValueError(
            f"{subject} comes from {maker.name()}, which copies in a static graph, so the write would be "
            "lost. Make each cache an argument or a buffer of its own"
        )


def check_place(cache: Tensor, place: Any, remedy: str) -> None:
    """`place` is where the graph runs. A NumPy array is on the CPU."""
    own = paddle.CPUPlace() if isinstance(cache, np.ndarray) else cache.place
    if not own._equals(place):
        raise ValueError(
            f"{_CALL}: a cache is on {own}, but the static graph runs on {place} and would write to a copy "
            f"there. Move the cache, or {remedy}"
        )


def _uses(layer: Any) -> programs.Uses:
    if "_fd_attention_uses" not in vars(layer):
        inputs = [*layer._inputs.var_list, *layer._param_values]
        layer._fd_attention_uses = programs.uses_of(
            layer._origin_main_program, inputs, layer._outputs.var_list
        )
    uses: programs.Uses = layer._fd_attention_uses
    return uses


def _check_on_default_device(caches: list[Tensor]) -> None:
    place = paddle.framework._current_expected_place()
    for cache in caches:
        check_place(cache, place, "choose its device with paddle.set_device()")


def _check_caches(caches: list[Tensor]) -> None:
    _check_on_default_device(caches)
    tracing.refuse_copies(_CALL, *caches)
    for cache in caches:
        if not cache.is_contiguous():
            raise ValueError(
                f"{_CALL}: a cache of shape {list(cache.shape)} has strides {cache.strides}, but a "
                "static graph would write to a dense copy of it; allocate each cache without gaps"
            )


def _note_copy(result: Tensor, source: Tensor, maker: str) -> None:
    if 0 not in result.shape and not result._is_shared_buffer_with(source):
        tracing.copies[result.data_ptr()] = weakref.ref(result), maker
        weakref.finalize(result, tracing.copies.pop, result.data_ptr(), None)


@functools.cache
def install() -> None:
    prune = pir_io.pir_prune_with_input
    prepare, run = PartialProgramLayer._prepare_inputs, PartialProgramLayer.call_run_impl_with_hook

    def prune_but_keep_writes(program: Any, feed_vars: list[Any], target_vars: list[Any]) -> Any:
        """Saving drops each op that no result depends on."""
        writers = [op for op in program.global_block().ops if list(programs.written(op))]
        if not all(op.num_results() for op in writers):
            raise ValueError(f"{_CALL}: saving would drop a branch that writes a cache and has no result")
        return prune(program, feed_vars, [*target_vars, *(op.result(0) for op in writers)])

    def prepare_but_move_no_cache(layer: Any, inputs: list[Any]) -> Any:
        """A full graph copies its arguments to the default device."""
        if caches := _uses(layer).caches:
            given = [x for x in paddle.utils.flatten(inputs) if isinstance(x, paddle.Tensor | np.ndarray)]
            _check_on_default_device([given[index] for index in caches if index < len(given)])
        return prepare(layer, inputs)

    def run_checked(layer: Any, inputs: list[Any], parameters: list[Any], attrs: Any) -> Any:
        uses = _uses(layer)
        if not (uses.sources or uses.copies):
            return run(layer, inputs, parameters, attrs)
        given = [*inputs, *parameters]
        caches = [given[index] for index in uses.caches]
        _check_caches(caches)
        outputs = run(layer, inputs, parameters, attrs)
        for result, source, maker in uses.copies:
            _note_copy(outputs[result], given[source], maker)
        if uses.sources and paddle.is_grad_enabled():
            results = [outputs[index] for index in uses.results]
            sources, stored = ([given[index] for index in part] for part in (uses.sources, uses.stored))
            gradients.refuse("a static graph's attention", results, sources, caches, stored)
        return outputs

    pir_io.pir_prune_with_input = prune_but_keep_writes
    PartialProgramLayer._prepare_inputs = prepare_but_move_no_cache
    PartialProgramLayer.call_run_impl_with_hook = run_checked
