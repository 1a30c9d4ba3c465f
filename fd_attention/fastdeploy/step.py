"""A ForwardMeta's slots as a Batch."""

import ctypes
import functools
from typing import Any

import numpy as np

from fd_attention.core.batch import AdapterBatch
from fd_attention.core.checks import Arguments, refuse_options
from fd_attention.core.operands import Caller
from fd_attention.core.plan import Lengths, LengthsForm, Metadata
from fd_attention.fastdeploy.layer import NAMES
from fd_attention.runtime import native
from fd_attention.runtime.faults import FaultFlag
from fd_attention.runtime.specs import Device

CALL = "FlashAttentionBackend"
CALLER = Caller(
    CALL, **NAMES | {
        "offsets": "attn_mask_offsets", "encoding": "cache_quant_type_str", "output": "out_scale",
        "k_write": "cache_k_scale", "v_write": "cache_v_scale",
        "k_scale": "cache_k_out_scale", "v_scale": "cache_v_out_scale",
    },
)  # fmt: skip
_LENGTHS = ("seq_lens_this_time", "seq_lens_decoder", "seq_lens_encoder")
_FIELDS = (*_LENGTHS, "block_tables", "attn_mask_offsets", "attn_mask", "rope_3d_delta", "pre_caches_length")


class SlotBatch(AdapterBatch):
    """Rows and lengths come from the seq_lens_* tensors: the tail of cu_seqlens_q is stale on a replay."""

    def __init__(self, forward_meta: Any, flags: dict[Device, FaultFlag]) -> None:
        new, cached, prompt, table, offsets, tree, delta, pre_caches = [
            getattr(forward_meta, name, None) for name in _FIELDS
        ]
        refuse_options(CALL, rope_3d_delta=delta, pre_caches_length=bool(pre_caches))
        lengths = Lengths(LengthsForm.SLOTS, new, cached)
        super().__init__(CALLER, lengths, Metadata(table, offsets, tree, prompt), flags)

    def describes(self, forward_meta: Any) -> bool:
        """False once a model has given later layers other masks, or a micro-batch's copy other lengths."""
        return (
            getattr(forward_meta, "seq_lens_this_time", None) is self._lengths.new
            and getattr(forward_meta, "attn_mask_offsets", None) is self._metadata.offsets
            and getattr(forward_meta, "attn_mask", None) is self._metadata.tree
        )

    @property
    def kernels_name(self) -> str:
        return f"the {self._kernels.family} kernels on {self._device}"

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
