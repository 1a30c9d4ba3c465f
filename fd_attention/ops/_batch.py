"""The batch of one call. Ops have no step to keep a plan for, so each call plans for itself."""

import contextlib
import contextvars
from collections.abc import Iterator

from fd_attention.core.batch import AdapterBatch
from fd_attention.core.checks import describe
from fd_attention.core.operands import Caller, Operands, Options
from fd_attention.core.plan import Lengths, Metadata
from fd_attention.core.signature import check_call
from fd_attention.fastdeploy.layer import encoding_of
from fd_attention.runtime import native
from fd_attention.runtime.faults import FaultFlag
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.specs import Device

Flags = dict[Device, FaultFlag]
_own_flags: Flags = {}
_lent_flags = contextvars.ContextVar[Flags | None]("lent_flags", default=None)


@contextlib.contextmanager
def faults_to(flags: Flags) -> Iterator[None]:
    """Ops in this block leave a GPU's faults in `flags`, for their owner to raise."""
    token = _lent_flags.set(flags)
    try:
        yield
    finally:
        _lent_flags.reset(token)


def is_within_backend() -> bool:
    """Whether this op is a stage of a backend's layer. That backend then signals for the layer."""
    return _lent_flags.get() is not None


class OpBatch(AdapterBatch):
    """Making one raises ValueError, once, if its GPU has refused a sequence of an earlier op."""

    def __init__(
        self, caller: Caller, device: Device, lengths: Lengths, metadata: Metadata, family: str | None = None
    ) -> None:
        flags = _lent_flags.get()
        if device.kind != "cuda":
            flags = {}  # the call raises by itself, and another thread must not take its fault
        super().__init__(caller, lengths, metadata, _own_flags if flags is None else flags, family)
        if flags is None:
            self._flag.raise_if_set(f"{caller.call}, in an earlier op")

    def rehearse(self, caller: Caller, operands: Operands, options: Options) -> None:
        """Raises what write_and_attend() would, so that work in several passes fails before its first."""
        records = native.binding().describe(*operands, None)
        layout = check_call(caller, records, self._kind, options, "write_attend").layout
        if not self._kernels.arch:
            self._plan(caller.call, layout, operands.key_cache)


def layer_of(
    call: str, qkv: Tensor, key_cache: Tensor, quant_type: str
) -> tuple[Device, tuple[int, int, int]]:
    """The device, and the query heads, KV heads and head_dim that the two shapes imply."""
    arguments = describe(call, qkv=qkv, key_cache=key_cache)
    width = arguments.expect("qkv", ("tokens", "width"), arguments["qkv"].dtype).shape[1]
    axes = ("pages", "kv_heads", "page_size", "head_dim")
    _, kv_heads, _, dim = arguments.expect("key_cache", axes, arguments["key_cache"].dtype).shape
    dim *= 2 if encoding_of(call, "cache_quant_type", quant_type) == "int4" else 1
    if not dim or width % dim or width // dim <= 2 * kv_heads:
        raise arguments.error(
            f"qkv has {width} columns, but key_cache's {kv_heads} heads of {dim} need "
            f"(heads + {2 * kv_heads}) * {dim}; its layout is [{', '.join(axes)}]"
        )
    return arguments.device, (width // dim - 2 * kv_heads, kv_heads, dim)
