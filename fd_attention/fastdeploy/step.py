"""A ForwardMeta's slots as a Batch."""

from typing import Any

from fd_attention.core.batch import AdapterBatch
from fd_attention.core.checks import UnsupportedOptionError
from fd_attention.core.layout import Layout
from fd_attention.core.operands import Caller
from fd_attention.core.plan import Lengths, LengthsForm, Metadata, Plan, Select
from fd_attention.fastdeploy.layer import NAMES
from fd_attention.ops._host import host_view, read
from fd_attention.ops._tiles import max_lengths
from fd_attention.runtime.faults import FaultFlag
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.specs import Device

CALL = "FlashAttentionBackend"
CALLER = Caller(
    CALL, **NAMES | {
        "offsets": "attn_mask_offsets", "encoding": "cache_quant_type_str", "output": "out_scale",
        "k_write": "cache_k_scale", "v_write": "cache_v_scale",
        "k_scale": "cache_k_out_scale", "v_scale": "cache_v_out_scale",
    },
)  # fmt: skip
_LENGTHS = ("seq_lens_this_time", "seq_lens_encoder", "seq_lens_decoder")
_FIELDS = (*_LENGTHS, "block_tables", "attn_mask_offsets", "attn_mask", "rope_3d_delta", "pre_caches_length")


class SlotBatch(AdapterBatch):
    """Rows and lengths come from the seq_lens_* tensors: the tail of cu_seqlens_q is stale on a replay."""

    def __init__(
        self,
        forward_meta: Any,
        flags: dict[Device, FaultFlag],
        caller: Caller = CALLER,
        select: int = Select.ALL,
    ) -> None:
        new, prompt, cached, table, offsets, tree, delta, pre_caches = [
            getattr(forward_meta, name, None) for name in _FIELDS
        ]
        if delta is not None or pre_caches:
            raise UnsupportedOptionError(
                f"{caller.call}: forward_meta.{'pre_caches_length' if delta is None else 'rope_3d_delta'} is "
                "not supported, since its maths is not known. Unset FD_PLUGINS to serve this model"
            )
        lengths = Lengths(LengthsForm.SLOTS, new, cached, select)
        super().__init__(caller, lengths, Metadata(table, offsets, tree, prompt), flags)
        self._bounds = getattr(getattr(forward_meta, "_step", None), "_bounds", None)  # of a serving Step

    def _plan(self, call: str, layout: Layout, cache: Tensor, writes: bool = False) -> Plan:
        if self._bounds is None:
            return super()._plan(call, layout, cache, writes)
        with self._bounds.planning(call, layout):
            return super()._plan(call, layout, cache, writes)

    def describes(self, forward_meta: Any) -> bool:
        """False once a model has given later layers other masks or pages, or a micro-batch other lengths."""
        return (
            getattr(forward_meta, "seq_lens_this_time", None) is self._lengths.new
            and getattr(forward_meta, "block_tables", None) is self._metadata.table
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
        maxima = host_view(CALL, "max_len_tensor_cpu", target, 6)
        maxima[:] = max_lengths(*read(CALL, **{name: getattr(forward_meta, name, None) for name in _LENGTHS}))
