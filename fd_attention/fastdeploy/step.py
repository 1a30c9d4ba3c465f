"""A ForwardMeta's slots as a Batch."""

import ctypes
import functools
from typing import Any

import numpy as np

from fd_attention.core.batch import Batch, check_sequence_count
from fd_attention.core.checks import Arguments, refuse_options
from fd_attention.runtime import native
from fd_attention.runtime.faults import FaultFlag
from fd_attention.runtime.specs import Device

CALL = "FlashAttentionBackend"
_LENGTHS = ("seq_lens_this_time", "seq_lens_decoder", "seq_lens_encoder")
_UNSUPPORTED = ("attn_mask", "attn_mask_offsets", "rope_3d_delta")


class SlotBatch(Batch):
    """Rows and lengths come from the seq_lens_* tensors: the tail of cu_seqlens_q is stale on a replay."""

    def __init__(self, forward_meta: Any, flags: dict[Device, FaultFlag]) -> None:
        refuse_options(CALL, **{f"forward_meta.{n}": getattr(forward_meta, n, None) for n in _UNSUPPORTED})
        new, cached, prompt = (getattr(forward_meta, name, None) for name in _LENGTHS)
        tables = getattr(forward_meta, "block_tables", None)
        device, slots = _check(native.binding().describe(new, cached, prompt, tables))
        self._start((True, new, cached), tables, device, slots, flags.get(device))
        self._flag = flags.setdefault(device, self._flag)

    def fill_max_lengths(self, forward_meta: Any) -> None:
        """Fills max_len_tensor_cpu if there is one. That waits for the device, so a capture skips it."""
        target = getattr(forward_meta, "max_len_tensor_cpu", None)
        if target is None or self._context() < 0:
            return
        _check_max_lengths(native.binding().describe(target))
        new, cached, prompt = (
            getattr(forward_meta, name).cpu().numpy().reshape(-1)[: self._num_seqs] for name in _LENGTHS
        )
        total, live = cached + new, new > 0
        columns = (new, prompt, cached, total[live], cached[live & (prompt == 0)], total[live & (cached > 0)])
        maxima = np.array([column.max(initial=0) for column in columns], np.int32)
        ctypes.memmove(target.data_ptr(), maxima.ctypes.data, maxima.nbytes)


@functools.lru_cache(maxsize=4096)
def _check(records: bytes) -> tuple[Device, int]:
    arguments = Arguments(CALL, records, " ".join((*_LENGTHS, "block_tables")))
    for name in _LENGTHS:
        spec = arguments.expect(
            name, ("slots", 1) if len(arguments[name].shape) == 2 else ("slots",), "int32"
        )
        if spec.shape[0] > 1 and spec.strides[0] != 1:
            raise arguments.error(f"{name} has stride {spec.strides[0]}, but needs 1; pass a copy")
    arguments.expect("block_tables", ("slots", "width"), "int32")
    slots = arguments[_LENGTHS[0]].shape[0]
    for name in (*_LENGTHS, "block_tables"):
        if arguments[name].shape[0] < slots:
            raise arguments.error(
                f"{name} has {arguments[name].shape[0]} slots, but {_LENGTHS[0]} has {slots}"
            )
    check_sequence_count(arguments, slots)
    return arguments.device, slots


@functools.lru_cache(maxsize=16)
def _check_max_lengths(records: bytes) -> None:
    arguments = Arguments(CALL, records, "max_len_tensor_cpu")
    spec = arguments.expect("max_len_tensor_cpu", ("entries",), "int32")
    if spec.device.kind != "cpu" or spec.shape[0] < 6:
        raise arguments.error("max_len_tensor_cpu must be on the CPU, with at least 6 entries")
