"""What outlives a Batch: a caller's faults, and the rule for when its next step begins."""

from typing import Any

from fd_attention.runtime.faults import FaultFlag
from fd_attention.runtime.kernels import Kernels
from fd_attention.runtime.specs import Device


class Faults:
    """Where one caller's batches leave their faults. A GPU reports late, so the next step raises them."""

    def __init__(self) -> None:
        self._flags: dict[Device, FaultFlag] = {}

    def flag(self, kernels: Kernels, device: Device) -> FaultFlag:
        return self._flags.get(device) or self._flags.setdefault(device, FaultFlag(kernels, device.number))

    @property
    def are_set(self) -> bool:
        return any(flag.is_set for flag in self._flags.values())

    def raise_earlier(self, call: str) -> None:
        """Raises ValueError, once, for what a GPU has refused so far."""
        for flag in list(self._flags.values()):
            flag.raise_if_set(call)


class LayerOrder:
    """A step's layers share batches, and so plans. A host may run its model again without saying so, as
    FastDeploy does to warm up and capture. So a call that does not come after the latest begins a step."""

    def __init__(self, latest: Any = None) -> None:
        self._latest = latest

    def begins_step(self, place: Any) -> bool:
        """`place` orders a step's calls: a layer's number, or a tuple that starts with it."""
        latest, self._latest = self._latest, place
        return latest is not None and place <= latest
