"""Views and checks that adapters make before a call, in calls that both frameworks have."""

import math

from fd_attention.runtime import frameworks
from fd_attention.runtime.frameworks import Tensor


def shape_of(call: str, name: str, tensor: Tensor) -> list[int]:
    try:
        frameworks.check_tensor(tensor)
    except TypeError:
        raise TypeError(
            f"{call}: {name} must be a Paddle or torch tensor, not {type(tensor).__name__}"
        ) from None
    return list(tensor.shape)


def check_shape(call: str, name: str, tensor: Tensor, *wanted: int | str) -> None:
    """A word stands for any size, as does a static graph's -1."""
    shape = shape_of(call, name, tensor)
    if len(shape) != len(wanted) or any(
        isinstance(want, int) and got != want and min(got, want) >= 0
        for got, want in zip(shape, wanted, strict=True)
    ):
        raise ValueError(f"{call}: {name} has shape {shape}, but must be [{', '.join(map(str, wanted))}]")


def by_head(call: str, name: str, tensor: Tensor, heads: int, dim: int) -> Tensor:
    """[tokens, heads, dim], from rows of heads * dim or of [heads, dim] behind any axes."""
    shape = shape_of(call, name, tensor)
    if shape[1:] == [heads, dim]:
        return tensor
    if shape[-1:] != [heads * dim] and shape[-2:] != [heads, dim]:
        raise ValueError(
            f"{call}: {name} has shape {shape}, not [tokens, {heads * dim}] or [tokens, {heads}, {dim}]"
        )
    return tensor.reshape([-1 if -1 in shape else math.prod(shape) // (heads * dim), heads, dim])


def zeros(call: str, q: Tensor, heads: int, dim: int, output: Tensor | None) -> Tensor:
    """A dummy run's result."""
    if output is None:
        return frameworks.zeros(q, (q.shape[0], heads * dim), frameworks.dtype_name(q))
    check_shape(
        call, "output", output, q.shape[0], *((heads, dim) if len(output.shape) == 3 else [heads * dim])
    )
    output[...] = 0
    return output
