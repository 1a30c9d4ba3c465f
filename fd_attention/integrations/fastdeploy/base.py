"""What all backends share: FastDeploy's base class, the start of a step, and the choice of a method."""

import collections
from typing import Any

from fd_attention.core.checks import refuse_options
from fd_attention.core.steps import Faults
from fd_attention.integrations.fastdeploy.allocation import CacheAllocation
from fd_attention.integrations.fastdeploy.host import with_host_base
from fd_attention.integrations.fastdeploy.signals.backend import BackendSignals
from fd_attention.integrations.static.faults import raise_graph_faults
from fd_attention.runtime import tracing
from fd_attention.runtime.frameworks import Tensor

_DECODE, _MIXED, _NATIVE = 2, 3, 4  # of ForwardMode. FastDeploy's GPU runner uses only MIXED


class Backend(CacheAllocation):
    """Where FastDeploy is installed, an instance is also its AttentionBackend."""

    _call: str
    forward_mixed: Any
    forward_decode: Any
    forward_extend: Any

    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        return object.__new__(with_host_base(cls))

    def __init__(self, fd_config: Any) -> None:
        super().__init__()
        self._config, self._signals = fd_config, BackendSignals(self._call, fd_config)
        self._announces = True  # its kernels, at its first step
        self.attention_metadata: Any = None
        # By micro-batch: their slots are numbered apart, and one thread must not take the other's fault.
        self._faults: dict[int | None, Faults] = collections.defaultdict(Faults)

    def get_attention_meta(self) -> Any:
        """The metadata of the latest init_attention_metadata()."""
        return self.attention_metadata

    def init_attention_metadata(self, forward_meta: Any) -> None:
        """Starts a step. Raises ValueError, once, if the GPU has refused a sequence of an earlier one.

        A runner may build a backend for each layer, and call this on every one. The first does it for all.
        """
        tracing.leave_sot(recursive=True)
        self._raise_earlier_faults()
        step = getattr(forward_meta, "fd_attention_metadata", None)
        first = getattr(step, "_begun_by", None)
        if first is not None and first is not self and first._config is self._config:
            self._signals, self._announces = first._signals, False
        else:
            raise_graph_faults(self._call, getattr(forward_meta, "caches", None))
            step = forward_meta.fd_attention_metadata = self._begin_step(forward_meta)
            self._signals.begin_step(forward_meta)
            step._begun_by = self
        self.attention_metadata = step

    def _begin_step(self, forward_meta: Any) -> Any:
        """The step's metadata, whose `_begun_by` is None once a layer has run."""
        raise NotImplementedError

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        qkv: Tensor,
        compressed_kv: Tensor,
        k_pe: Tensor,
        layer: Any,
        forward_meta: Any,
    ) -> Tensor:
        """Runs one layer through the method that forward_meta.forward_mode names."""
        mode = getattr(forward_meta, "forward_mode", None)
        mode = getattr(mode, "value", mode)  # comparing an IntEnum itself would break SOT's graph
        if mode is None or mode == _MIXED:
            return self.forward_mixed(q, k, v, qkv, compressed_kv, k_pe, layer, forward_meta)
        if mode == _NATIVE:
            refuse_options(self._call, compressed_kv=compressed_kv, k_pe=k_pe)
            return self.forward_native_backend(q, k, v, qkv, layer, forward_meta)
        method = self.forward_decode if mode == _DECODE else self.forward_extend
        return method(q, k, v, qkv, compressed_kv, k_pe, layer, forward_meta)

    def forward_native_backend(
        self, q: Tensor, k: Tensor, v: Tensor, qkv: Tensor, layer: Any, forward_meta: Any
    ) -> Tensor:
        """The same as forward_mixed()."""
        return self.forward_mixed(q, k, v, qkv, None, None, layer, forward_meta)

    def _raise_earlier_faults(self) -> None:
        for microbatch, faults in list(self._faults.items()):
            part = "" if microbatch is None else f"micro-batch {microbatch} of "
            faults.raise_earlier(f"{self._call}, in {part}an earlier step")
