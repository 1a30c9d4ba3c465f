"""Loads custom_ops/paddle/op.cc, and does its work when a graph runs.

That is on a thread of Paddle's executor, perhaps in static mode, where Paddle's tensor functions must not be
called. So the tensors here are tvm-ffi's views, and the op allocates.
"""

import functools
from collections.abc import Sequence
from typing import Any

import paddle
import tvm_ffi

from fd_attention.core.batch import NO_LENGTHS, Batch
from fd_attention.core.operator import OPERATORS
from fd_attention.core.plan import Lengths, LengthsForm, Metadata
from fd_attention.core.steps import Faults
from fd_attention.integrations.static import description, faults, guards
from fd_attention.runtime import compile_cache, frameworks, kernels, libraries
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.specs import Device


@functools.cache
def load() -> None:
    guards.install()
    path = compile_cache.build(libraries.paddle_op())
    tvm_ffi.register_global_func("fd_attention.static.run", _run_on_stream, override=True)
    paddle.utils.cpp_extension.load_op_meta_info_and_register_op(str(path))


def _run_on_stream(text: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    device = tensors[0].device
    if device.type != "cuda":
        return _run(text, tensors)
    # A view does not bring its stream along, as a Paddle tensor does.
    with tvm_ffi.use_raw_stream(device, paddle.base.libpaddle._get_current_raw_stream(device.index)):
        return _run(text, tensors)


def _faults_for(cache: Tensor, step: Tensor) -> Faults:
    if cache is None or step is None or cache.device.type != "cuda":
        return Faults()  # the op raises by itself, and another thread must not take its fault
    return faults.faults_for(cache, step, kernels.is_capturing(Device("cuda", cache.device.index), cache))


def _run(text: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns out and the log-sum-exp, either of which may have no columns."""
    work, caller, options, form, fields, wants_lse, claims_slots = description.decode(str(text))
    operator, given = OPERATORS[work], dict(zip(fields, tensors, strict=True))

    def take(kind: Any) -> dict[str, Tensor]:
        return {field: given[field] for field in kind._fields if field in given}

    operands = operator.Operands(**take(operator.Operands))
    cache = operator.cache_of(operands)
    key_rows = cache.shape[0] if form == LengthsForm.PACKED else 0
    lengths, metadata = Lengths(form, key_rows=key_rows, **take(Lengths)), Metadata(**take(Metadata))
    owner = _faults_for(cache, given.get("table", lengths.new))
    rows = given[fields[0]]
    if form == NO_LENGTHS:
        batch = Batch.unplanned(caller, rows)
    else:
        batch = Batch.of(caller, lengths, metadata, owner, claims_slots=claims_slots)
    out, lse, *_ = *operator(caller, batch, operands, options, lse=wants_lse), None, None
    return [frameworks.empty(rows, (rows.shape[0], 0), "float32") if x is None else x for x in (out, lse)]
