"""The three signalling ops, and the signal that the write ops send."""

import functools
import importlib
import sys
from collections.abc import Callable

import numpy as np

from fd_attention.core.checks import INT32_MAX, whole_number
from fd_attention.core.graphs import between_graphs
from fd_attention.integrations.fastdeploy.host_tensors import host_view
from fd_attention.integrations.fastdeploy.signals import destinations
from fd_attention.integrations.fastdeploy.signals.outbox import NEXT_LAYER, outbox, slots_of
from fd_attention.runtime import frameworks, settings
from fd_attention.runtime.frameworks import Tensor


@between_graphs
def init_kv_signal_per_query(
    seq_lens_encoder: Tensor, seq_lens_this_time: Tensor, seq_lens_decoder: Tensor, rank: int, num_layers: int
) -> None:
    """Starts a per_chunk step, whatever the name says: each write op then sends its next message."""
    call = "init_kv_signal_per_query"
    rank, layers = whole_number(call, "rank", rank, 0), range(whole_number(call, "num_layers", num_layers, 1))
    if destinations.signals_are_on():
        slots = slots_of(call, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder)
        outbox().begin(call, destinations.open_queue(rank), slots, layers)


@between_graphs
def open_shm_and_get_meta_signal(
    rank: int = 0, device_id: int = 0, keep_pd_step_flag: bool = False
) -> Tensor:
    """Starts a per_query step, or with `keep_pd_step_flag` continues the one under way.

    Returns:
        int64 [3] on the host: -1, the layer word's address and its descriptor, or (-1, 0, -1) while signals
        are off. It is Paddle's, unless torch alone has been imported.
    """
    call, word = "open_shm_and_get_meta_signal", destinations.Word()
    rank, device_id = whole_number(call, "rank", rank, 0), whole_number(call, "device_id", device_id, 0)
    if destinations.signals_are_on():
        words = destinations.open_words(rank, device_id)
        if not (keep_pd_step_flag and outbox().is_sending_to(words)):
            outbox().begin(call, words, None)
        word = words.layer
    framework = sys.modules.get("paddle") or sys.modules.get("torch") or importlib.import_module("paddle")
    return framework.tensor(np.array([-1, *word], np.int64), device="cpu")


@between_graphs
def init_signal_layerwise(kv_signal_metadata: Tensor, layer_id: int = 0) -> Tensor:
    """A write op's kv_signal_data for this layer: a copy of the metadata that starts with `layer_id`."""
    call = "init_signal_layerwise"
    _, *word = _read(call, "kv_signal_metadata", kv_signal_metadata)
    entries = [whole_number(call, "layer_id", layer_id, 0, INT32_MAX - 1), *word]
    return frameworks.from_numpy(kv_signal_metadata, np.array(entries, np.int64), host=True)


def prepare_signal(
    call: str, kv_signal_data: Tensor, new: Tensor, prompt: Tensor, cached: Tensor
) -> Callable[[], None] | None:
    """Checks a write op's signal. Returns what sends it after the write, if there is one to send."""
    data = None if kv_signal_data is None else _read(call, "kv_signal_data", kv_signal_data)
    if not destinations.signals_are_on():
        return None
    if settings.switch("FLAGS_use_pd_disaggregation_per_chunk"):
        layer = NEXT_LAYER
    elif data is None:
        return None
    else:
        layer, address, _ = data
        current = outbox().destination
        if not (current and 0 != address == current.layer.address and 0 <= layer < INT32_MAX):
            raise ValueError(
                f"{call}: kv_signal_data is {data}, but must come from init_signal_layerwise() and this "
                "step's open_shm_and_get_meta_signal()"
            )
    slots = slots_of(call, new, prompt, cached)
    return functools.partial(outbox().announce, call, layer, slots)  # which is to see the write's plan


def _read(call: str, name: str, tensor: Tensor) -> list[int]:
    return [int(entry) for entry in host_view(call, name, tensor, 3, "int64")]
