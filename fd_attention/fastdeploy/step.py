"""A ForwardMeta's slots as a Batch."""

import ctypes
import functools
from typing import Any

import numpy as np

from fd_attention.core.batch import AdapterBatch
from fd_attention.core.checks import Arguments, refuse_options
from fd_attention.core.operands import Caller
from fd_attention.core.plan import Lengths, LengthsForm, Metadata
from fd_attention.runtime import native
from fd_attention.runtime.faults import FaultFlag
from fd_attention.runtime.specs import Device

CALL = "FlashAttentionBackend"
CALLER = Caller(
    CALL, new="seq_lens_this_time", kv="seq_lens_decoder", prompt="seq_lens_encoder", table="block_tables",
    q="qkv", rope="rotary_embs", bias="qkv_bias", q_norm="q_norm_weight", k_norm="k_norm_weight",
    q_eps="rms_norm_eps", k_eps="rms_norm_eps",
)  # fmt: skip
_LENGTHS = ("seq_lens_this_time", "seq_lens_decoder", "seq_lens_encoder")
_UNSUPPORTED = ("attn_mask", "attn_mask_offsets", "rope_3d_delta")


class SlotBatch(AdapterBatch):
    """Rows and lengths come from the seq_lens_* tensors: the tail of cu_seqlens_q is stale on a replay."""

    def __init__(self, forward_meta: Any, flags: dict[Device, FaultFlag]) -> None:
        refuse_options(CALL, **{f"forward_meta.{n}": getattr(forward_meta, n, None) for n in _UNSUPPORTED})
        new, cached, prompt = (getattr(forward_meta, name, None) for name in _LENGTHS)
        tables = getattr(forward_meta, "block_tables", None)
        super().__init__(
            CALLER, Lengths(LengthsForm.SLOTS, new, cached), Metadata(tables, prompt=prompt), flags
        )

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


@functools.lru_cache(maxsize=16)
def _check_max_lengths(records: bytes) -> None:
    arguments = Arguments(CALL, records, "max_len_tensor_cpu")
    spec = arguments.expect("max_len_tensor_cpu", ("entries",), "int32")
    if spec.device.kind != "cpu" or spec.shape[0] < 6:
        raise arguments.error("max_len_tensor_cpu must be on the CPU, with at least 6 entries")
