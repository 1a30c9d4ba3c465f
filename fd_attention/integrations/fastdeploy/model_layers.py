"""What FastDeploy's model config says about each layer, beyond the layer's own attributes."""

import functools
import math
import numbers
from typing import Any, NamedTuple

from fd_attention.core.checks import UnsupportedOptionError, whole_number
from fd_attention.integrations.fastdeploy import config
from fd_attention.runtime.frameworks import Tensor


class LayerSettings(NamedTuple):
    window: int  # in place of the layer's own, unless it is 0
    is_marked: bool  # by window_attn_skip_freq, as a layer with a window
    kv_heads: int | None  # on this rank, if they differ by layer
    model_kv_heads: int | None  # on all ranks


class ModelLayers:
    """Checks the config when it is made, so that what cannot be served is refused at start-up."""

    def __init__(self, call: str, fd_config: Any) -> None:
        self._call, self._config = call, fd_config
        self.of_layer = functools.cache(self._read)
        self._window_size, self.sink_size = self._count("window_size"), self._count("sink_size")
        self._marks = self._list("window_attn_skip_freq", 0, 1)
        self._marked_window = self._count("sliding_window") if any(self._marks) else 0
        self.has_window_rope = self._field("swa_rope_theta") is not None
        # A draft model inherits these two, and has heads of its own.
        is_main = config.is_main_model(fd_config)
        self._kv_heads = self._list("num_key_value_heads_list", 1, 4096) if is_main else []
        self._marked_kv_heads = self._count("swa_num_key_value_heads") if is_main else 0
        self.ranks: int = config.setting(fd_config, "parallel_config", "tensor_parallel_size") or 1
        self._rank: int = config.setting(fd_config, "parallel_config", "tensor_parallel_rank") or 0
        self.window_share = self._field("head_wise_swa_ratio") or 0
        if not (isinstance(self.window_share, numbers.Real) and 0 <= float(self.window_share) <= 1):
            raise ValueError(
                f"{call}: model_config.head_wise_swa_ratio is {self.window_share!r}, but must be from 0 to 1"
            )

    def kv_heads(self, layer_id: int) -> int | None:
        """If they differ by layer. A draft model's never do, and its caches are numbered after the others."""
        return self.of_layer(layer_id).kv_heads if self._kv_heads or self._marked_kv_heads else None

    def full_columns(self, heads: int, v_dim: int) -> int:
        """The output's first columns, to which no window applies. FastDeploy counts within a rank too."""
        if not self.window_share:
            return 0
        return int((1 - self.window_share) * heads * v_dim + 1e-6)

    def own_scales(self, scales: Tensor, layer: LayerSettings, kv_heads: int, dim: int) -> Tensor:
        """This rank's entries, if a checkpoint has left those of all KV heads on every rank."""
        total, count = layer.model_kv_heads, math.prod(getattr(scales, "shape", [0]))
        if not total or total == kv_heads or count not in (total, total * dim):
            return scales
        first, each = self._rank * total // self.ranks, count // total  # ranks may outnumber the heads
        return scales.reshape([-1])[first * each : (first + kv_heads) * each]

    def _read(self, layer_id: int) -> LayerSettings:
        is_marked = self._entry("window_attn_skip_freq", self._marks, layer_id) == 1
        window = (self._window_size or self._marked_window) if is_marked or not self._marks else 0
        total = self._entry("num_key_value_heads_list", self._kv_heads, layer_id)
        if total := total or is_marked * self._marked_kv_heads:
            return LayerSettings(window, is_marked, max(total // self.ranks, 1), total)
        return LayerSettings(window, is_marked, None, self._field("num_key_value_heads"))

    def _field(self, name: str) -> Any:
        return config.setting(self._config, "model_config", name)

    def _count(self, name: str) -> int:
        """None and -1 mean none, like 0."""
        return max(whole_number(self._call, f"model_config.{name}", self._field(name) or 0, -1), 0)

    def _list(self, name: str, low: int, high: int) -> list[int]:
        """One with an entry for each layer, or an empty one."""
        values, label = self._field(name) or [], f"model_config.{name}"
        if not isinstance(values, list | tuple):
            raise UnsupportedOptionError(
                f"{self._call}: {label} is {values!r}, which leaves open which layers are meant. "
                "Give a list with an entry for each layer"
            )
        if list(values) == [0]:  # FastDeploy's default
            return []
        entries = [whole_number(self._call, f"an entry of {label}", x + 0, low, high) for x in values]
        self._entry(name, entries, (self._field("num_hidden_layers") or 1) - 1)
        return entries

    def _entry(self, name: str, entries: list[int], layer_id: int) -> int:
        if entries and layer_id >= len(entries):
            raise ValueError(f"{self._call}: model_config.{name} has no entry for layer {layer_id}")
        return entries[layer_id] if entries else 0
