"""The step that a model is running, for layers that are handed neither its metadata nor their caches."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fd_attention.core import tensors
from fd_attention.core.batch import AdapterBatch
from fd_attention.core.checks import refuse_options
from fd_attention.core.operands import Caller
from fd_attention.core.plan import Lengths, LengthsForm, Metadata
from fd_attention.runtime import frameworks
from fd_attention.runtime.faults import FaultFlag
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.specs import Device


class ForwardContext(NamedTuple):
    attn_metadata: Any
    kv_caches: Mapping[str, Any]
    # By the identity of a thread and of the tensors, which the batch keeps alive.
    batches: dict[tuple[int, ...], AdapterBatch]


class _Thread(threading.local):
    """Flags outlive a step, since the GPU sets them late. No thread is told of another's bad metadata."""

    def __init__(self) -> None:
        self.flags: dict[Device, FaultFlag] = {}
        self.layer_num = -1
        self.indexer: tuple[int, int] | None = None  # the step's latest: its layer, and its buffer's address

    def start_step(self, call: str) -> None:
        self.layer_num, self.indexer = -1, None
        for flag in self.flags.values():
            flag.raise_if_set(f"{call}, in an earlier step")


_thread = _Thread()
current = contextvars.ContextVar[ForwardContext | None]("forward_context", default=None)


@contextlib.contextmanager
def forward_context(attn_metadata: Any, kv_caches: Mapping[str, Any] | None = None) -> Iterator[None]:
    """One step: within the block, this thread's layers find their metadata and caches here, and share plans.

    Change the metadata's tensors between blocks, not within one. Entering raises ValueError, once, if the GPU
    has refused a sequence of an earlier step or replay of this thread's.

    Args:
        attn_metadata: as in PagedAttention.forward(). None makes the step a dummy run.
        kv_caches: each layer's `kv_cache`, under the key f"layer_{layer_num}".
    """
    if not isinstance(kv_caches, Mapping | None):
        raise TypeError(
            "forward_context: kv_caches must map names such as 'layer_0' to caches, "
            f"but is a {type(kv_caches).__name__}"
        )
    _thread.start_step("forward_context")
    token = current.set(ForwardContext(attn_metadata, kv_caches or {}, {}))
    try:
        yield
    finally:
        current.reset(token)


def is_dummy_run(call: str, attn_metadata: Any, like: Tensor) -> bool:
    if attn_metadata is not None and not getattr(attn_metadata, "is_dummy_run", False):
        return False
    if frameworks.is_capturing(like):
        raise ValueError(
            f"{call}: a dummy run cannot be captured, since every replay would give zeros; capture a step "
            "that has metadata and caches, with a slot_mapping of -1 if it is to store nothing"
        )
    return True


def batch_of(caller: Caller, layer_num: int, attn_metadata: Any, positions: Tensor | None) -> AdapterBatch:
    """Outside a context nothing says that the tensors are unchanged, so every call gets a new batch.

    Inside one, a layer_num that fails to increase means that the model is being run again.
    """
    if isinstance(attn_metadata, Mapping):
        raise TypeError(f"{caller.call}: attn_metadata needs attributes, not items; use a SimpleNamespace")
    new, kv, table, slots, dropout = (
        getattr(attn_metadata, name, None)
        for name in ("cu_seqlens_q", "context_lens", "block_tables", "slot_mapping", "dropout_p")
    )
    refuse_options(caller.call, dropout_p=bool(dropout))
    for field, tensor in (("slots", slots), ("positions", positions)):
        if tensor is not None:
            tensors.check_shape(caller.call, caller.name_of(field), tensor, "tokens")
    lengths, metadata = Lengths(LengthsForm.BATCH, new, kv, slots=slots, positions=positions), Metadata(table)
    context = current.get()
    batches = context.batches if context else {}
    if layer_num <= _thread.layer_num:
        batches.clear()
        _thread.start_step(caller.call)
    _thread.layer_num = layer_num
    key = (threading.get_ident(), *map(id, lengths), *map(id, metadata))
    return batches.get(key) or batches.setdefault(key, AdapterBatch(caller, lengths, metadata, _thread.flags))


def pass_selection(call: str, layer_num: int, buffer: Tensor | None, has_indexer: bool) -> None:
    """A layer that reuses a selection must read it where the step's latest indexer left it.

    Before any indexer, as at the start of a pipeline's stage, the caller has filled the buffer.
    """
    address = 0 if buffer is None else buffer.data_ptr()
    if has_indexer:
        _thread.indexer = layer_num, address
    elif _thread.indexer and _thread.indexer[1] != address:
        raise ValueError(
            f"{call}: layer {layer_num} reuses the selection of layer {_thread.indexer[0]}, so both need "
            "the same topk_indices_buffer"
        )
