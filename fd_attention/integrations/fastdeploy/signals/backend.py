"""The two hooks through which any of FastDeploy's attention backends signals."""

import os
import threading
from typing import Any

from fd_attention.core.checks import UnsupportedOptionError, whole_number
from fd_attention.core.configs import setting
from fd_attention.integrations.fastdeploy.signals import destinations
from fd_attention.integrations.fastdeploy.signals.outbox import Slots, outbox, slots_of
from fd_attention.runtime import settings
from fd_attention.runtime.frameworks import Tensor

_MODES = ("per_chunk", "per_query")
_LENGTHS = ("seq_lens_this_time", "seq_lens_encoder", "seq_lens_decoder")


class BackendSignals:
    """One for each backend. Without a pd_disaggregation_mode, or on a decode instance, it does nothing.

    Call begin_step() from init_attention_metadata(). Call announce() once a layer's last write of prefill
    rows is on the stream: in captures too, and for an empty micro-batch.
    """

    def __init__(self, call: str, fd_config: Any) -> None:
        def number(section: str, name: str, default: int | None = 0, low: int = 0) -> int:
            return whole_number(call, f"{section}.{name}", setting(fd_config, section, name, default), low)

        self._call, self._mode = call, setting(fd_config, "parallel_config", "pd_disaggregation_mode")
        self._slots: Slots | None = None  # while this backend signals
        self._is_in_graph = False
        if self._mode in (None, "None"):
            self._mode = None
            return
        if self._mode not in _MODES:
            raise ValueError(
                f"{call}: pd_disaggregation_mode is {self._mode!r}, but must be {', '.join(_MODES)} or 'None'"
            )
        replica = number("parallel_config", "local_data_parallel_id")
        self._rank = replica * number("parallel_config", "tensor_parallel_size", 1, 1)
        self._rank += number("parallel_config", "tensor_parallel_rank")
        self._is_draft = setting(fd_config, "speculative_config", "model_type") == "mtp"
        has_draft = setting(fd_config, "speculative_config", "method") == "mtp"
        first = number("model_config", "start_layer_index")
        self._layers = range(first, first + number("model_config", "num_hidden_layers", None, 1) + has_draft)
        self._lock = threading.Lock()
        self._whole: Tensor = None  # the step's seq_lens_this_time
        self._halves: dict[int, int] = {}  # the micro-batch that has written a layer which the other has not

    def begin_step(self, forward_meta: Any) -> None:
        """Raises TimeoutError if the reader has stayed away, or OSError if its queue is gone."""
        if not self._mode:
            return
        if not _are_wanted():
            if self._slots:  # graphs may still hold this backend's announcements
                outbox().begin(self._call, None, self._slots)
            self._slots = None
            return
        if self._is_in_graph:
            self.enter_static_graph()
        lengths = [getattr(forward_meta, name, None) for name in _LENGTHS]
        slots = slots_of(self._call, *lengths)
        self._slots, self._whole, self._halves = slots.unread(), lengths[0], {}
        if self._mode == "per_query":
            words = destinations.open_words(self._rank, _device_id(self._rank))
            if not (self._is_draft and outbox().is_sending_to(words)):
                outbox().begin(self._call, words, slots)
        elif not self._is_draft:  # a draft model's layer is one more of the main model's step
            is_dummy = getattr(forward_meta, "is_dummy_or_profile_run", False)
            queue = None if is_dummy else destinations.open_queue(self._rank)
            outbox().begin(self._call, queue, slots, self._layers)

    def enter_static_graph(self) -> None:
        """Such a graph's layers announce nothing, so it is refused as soon as they should."""
        if self._mode and _are_wanted():
            raise UnsupportedOptionError(
                f"{self._call}: signalling in a static graph is not supported. Give a prefill instance a "
                "graph_opt_level of 0"
            )
        self._is_in_graph = True

    def announce(self, layer_id: int, forward_meta: Any) -> None:
        """Announces the layer if the step has a prefill slot, which the device decides. Repeats are free."""
        if not self._slots:
            return
        half = getattr(forward_meta, "tbo_microbatch_id", None)
        if half is not None and getattr(forward_meta, "seq_lens_this_time", None) is not self._whole:
            outbox().withhold_refused(self._slots, by_slot=False)
            with self._lock:
                if self._halves.pop(layer_id, half) == half:
                    self._halves[layer_id] = half
                    return
        outbox().announce(self._call, self._layers.start + int(layer_id), self._slots)


def _are_wanted() -> bool:
    return destinations.signals_are_on() and not settings.switch("FD_PD_TRANSFER_VIA_STORAGE")


def _device_id(rank: int) -> int | str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
    return visible[rank % len(visible)] if visible else rank
