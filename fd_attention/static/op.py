"""Loads custom_ops/paddle/op.cc, and does its work when a graph runs.

That is on a thread of Paddle's executor, perhaps in static mode, where Paddle's tensor functions must not be
called. So the tensors here are tvm-ffi's views, and the op allocates.
"""

import functools
from collections.abc import Sequence
from typing import Any

import paddle
import tvm_ffi

from fd_attention.core import operations
from fd_attention.core.batch import AdapterBatch
from fd_attention.core.operands import Operands
from fd_attention.core.plan import Lengths, LengthsForm, Metadata
from fd_attention.runtime import compile_cache, frameworks, kernels, libraries
from fd_attention.runtime.faults import FaultFlag
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.specs import Device
from fd_attention.static import description, faults, guards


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


def _flags_for(cache: Tensor, table: Tensor) -> dict[Device, FaultFlag]:
    if cache is None or table is None or cache.device.type != "cuda":
        return {}  # the op raises by itself, and another thread must not take its fault
    return faults.flags_for(cache, table, kernels.is_capturing(Device("cuda", cache.device.index), cache))


def _run(text: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns out and the log-sum-exp, either of which may have no columns."""
    work, caller, options, form, fields, wants_lse = description.decode(str(text))
    given = dict(zip(fields, tensors, strict=True))

    def take(kind: Any) -> dict[str, Tensor]:
        return {field: given[field] for field in kind._fields if field in given}

    flags = _flags_for(given.get("key_cache"), given.get("table"))
    batch = AdapterBatch(caller, Lengths(form, **take(Lengths)), Metadata(**take(Metadata)), flags)
    batch._claims_slots = form == LengthsForm.BATCH  # as the core's own
    arguments = (caller, batch, Operands(**take(Operands)), options)
    if work == "attend":
        results = operations.attend(*arguments, lse=wants_lse)
    else:
        results = getattr(operations, work)(*arguments), None
    rows = given[fields[0]]
    return [frameworks.empty(rows, (rows.shape[0], 0), "float32") if x is None else x for x in results]
