"""The flags of a GPU's ops. An op runs on the executor's threads, so its cache stands for its caller."""

import collections
import dataclasses
import threading
from collections.abc import Iterable

from fd_attention.core.steps import Faults
from fd_attention.runtime import tracing
from fd_attention.runtime.frameworks import Tensor

MAX_CACHES = 4096  # beyond it, the flags of the longest unused cache go. Those of a CUDA graph's stay


@dataclasses.dataclass
class _Cache:
    faults: Faults = dataclasses.field(default_factory=Faults)
    step: tuple[int, int] = (0, 0)  # its latest op's thread and table, which a model's layers have in common


_recent = collections.OrderedDict[int, _Cache]()  # by address
_captured: dict[int, _Cache] = {}
_lock = threading.Lock()


def faults_for(cache: Tensor, table: Tensor, is_captured: bool) -> Faults:
    """For an op's batch. Raises ValueError, once, if the GPU has refused a sequence of an earlier op's."""
    address = cache.data_ptr()
    with _lock:
        entry = _captured.get(address) or _recent.pop(address, None) or _Cache()
        (_captured if is_captured or address in _captured else _recent)[address] = entry
        if len(_recent) > MAX_CACHES:
            _recent.popitem(last=False)
        if entry.faults.are_set:
            layers = [other for other in (*_recent.values(), *_captured.values()) if other.step == entry.step]
            _raise_once("an earlier op of a static graph", [entry, *layers])
        entry.step = threading.get_ident(), table.data_ptr()
    return entry.faults


def raise_graph_faults(call: str, caches: Iterable[Tensor] | None) -> None:
    """Raises ValueError, once, for what the GPU has refused in a static graph's ops on these caches.

    No op's Python runs in a CUDA graph's replay, so a step's start must ask.
    """
    if not (_recent or _captured):
        return
    given = tuple(cache for cache in caches or () if cache is not None)
    if tracing.any_symbolic(given):
        return
    addresses = [cache.data_ptr() for cache in given]
    with _lock:
        entries = [
            entry for x in addresses if (entry := _captured.get(x) or _recent.get(x)) and entry.faults.are_set
        ]
        _raise_once(f"{call}, in an earlier step of a static graph", entries)


def _raise_once(call: str, entries: list[_Cache]) -> None:
    """Each layer of a step meets the same bad sequence. This clears all their flags."""
    errors = []
    for entry in entries:
        try:
            entry.faults.raise_earlier(call)
        except ValueError as error:
            errors.append(error)
    if errors:
        raise errors[0]
