"""What the layers that hold a checkpoint's matrices share."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fd_attention.runtime import frameworks
from fd_attention.runtime.frameworks import Tensor

Floats = NDArray[np.float32]
Weights = Mapping[str, Any] | Iterable[tuple[str, Any]]


def own_weights(call: str, weights: Weights, prefix: str) -> Mapping[str, Any]:
    """Those under the prefix, without it. If there are none, all."""
    if isinstance(weights, str | os.PathLike):
        raise TypeError(f"{call}: takes names and weights, not a path; load the file first")
    given, start = weights if isinstance(weights, Mapping) else dict(weights), f"{prefix}."
    return {name.removeprefix(start): given[name] for name in given if name.startswith(start)} or given


def as_floats(weight: Any) -> Floats:
    array = weight if isinstance(weight, np.ndarray) else weight.detach().cpu().float().numpy()
    return np.asarray(array, np.float32)


def overwrite(held: Tensor, array: Any) -> None:
    held[...] = frameworks.from_numpy(held, np.ascontiguousarray(array)).type_as(held)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x [..., rows, in] by weight [..., out, in], in x's dtype."""
    if not frameworks.is_paddle(x):
        return x @ weight.mT
    if not frameworks.on_gpu(x):  # the CPU has no 16-bit product
        return x.float().matmul(weight.float(), transpose_y=True).type_as(x)
    return x.matmul(weight, transpose_y=True)
