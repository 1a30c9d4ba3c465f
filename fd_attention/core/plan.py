"""The three native calls: plan, write and attend. Their arguments have been checked."""

from typing import NamedTuple

from fd_attention.core.layout import Layout
from fd_attention.runtime import frameworks, native, settings
from fd_attention.runtime.faults import FaultFlag
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.kernels import Kernels
from fd_attention.runtime.specs import Device


class Prologue(NamedTuple):
    """What happens to a fused qkv row before the cache: the arguments of write() in custom_ops/binding.cc."""

    q_out: Tensor = None
    bias: Tensor = None
    rope: Tensor = None
    rotary_dim: int = 0
    neox: bool = False
    q_norm: Tensor = None
    k_norm: Tensor = None
    norm_eps: float = 0.0


class Plan:
    """The device's account of one step for one kind of layer. Its buffer holds the kernels' scratch too."""

    def __init__(self, kernels: Kernels, device: Device, layout: Layout, num_seqs: int) -> None:
        self._binding = native.binding()
        self._kernels = kernels
        self._attend, self._tiling = (
            kernels.attend(layout.dtype, layout.qk_dim, layout.v_dim) if layout.attends else (0, 0)
        )
        workers = settings.max_sms() if kernels.arch else settings.cpu_threads()
        self._shape = (workers, layout.packed, num_seqs)
        self.num_bytes = self._binding.plan_bytes(
            kernels.plan_bytes, self._tiling, device.number, *self._shape
        )
        self._settled = False

    def allocate(self, like: Tensor, block_tables: Tensor) -> None:
        """The framework's allocator keeps the buffer to one stream, and in place for a graph's replays."""
        self._buffer = frameworks.empty(like, (self.num_bytes,), "uint8")
        self._table = block_tables

    def fill(self, lengths: tuple[bool, Tensor, Tensor], flag: FaultFlag) -> None:
        self._binding.plan(
            self._buffer, self._kernels.plan, self._tiling, *self._shape,
            *lengths, self._table, flag.address, flag.tag,
        )  # fmt: skip

    def write(self, k: Tensor, v: Tensor, key_cache: Tensor, value_cache: Tensor, prologue: Prologue) -> None:
        self._binding.write(
            self._buffer, self._kernels.write, *self._shape,
            k, v, key_cache, value_cache, *prologue,
        )  # fmt: skip
        self._settled = True

    def attend(
        self,
        q: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        scale: float,
        sinks: Tensor | None,
        out: Tensor,
        lse: Tensor | None,
    ) -> None:
        self._binding.attend(
            self._buffer, self._attend, *self._shape, self._settled,
            q, key_cache, value_cache, self._table, scale, sinks, out, lse,
        )  # fmt: skip
        self._settled = True
