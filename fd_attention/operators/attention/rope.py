"""Rotary position embedding, for write_and_attend()."""

import dataclasses
from collections.abc import Sequence

from fd_attention.core.checks import whole_number
from fd_attention.runtime.frameworks import Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Rope:
    """A table that turns the first rotary_dim channels of each head of q and k.

    Args:
        cos_sin: [positions, rotary_dim], a cosine for each frequency and then as many sines. It has float32
            or the model's dtype.
        neox: frequency i turns channels i and i + rotary_dim / 2. Otherwise it turns 2i and 2i + 1.
        axes: M-RoPE. For each frequency, the axis of the batch's `positions` [axes, tokens] that turns it.
            Positions of one axis stand for all, as a text token's do.
    """

    cos_sin: Tensor
    _: dataclasses.KW_ONLY
    neox: bool = True
    axes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.cos_sin is None:
            raise TypeError("Rope: cos_sin must be a tensor, not None")
        if self.axes is not None:
            listed = self.axes.tolist() if hasattr(self.axes, "tolist") else self.axes
            if not isinstance(listed, Sequence):
                raise TypeError(f"Rope: axes must be a list of whole numbers, not {type(listed).__name__}")
            axes = tuple(whole_number("Rope", f"axes[{i}]", axis, 0, 254) for i, axis in enumerate(listed))
            object.__setattr__(self, "axes", axes)


def mrope_axes(call: str, sections: Sequence[int], interleaved: bool) -> tuple[int, ...]:
    """Rope.axes from mrope_section, which counts each axis's frequencies, and mrope_interleaved."""
    if not isinstance(sections, list | tuple):
        raise TypeError(f"{call}: mrope_section must be a list, not {type(sections).__name__}")
    counts = [whole_number(call, f"mrope_section[{i}]", count, 0, 128) for i, count in enumerate(sections)]
    if not interleaved:
        return tuple(axis for axis, count in enumerate(counts) for _ in range(count))
    # The axes take turns, and axis 0 has the turns of one whose frequencies have run out.
    turns = (divmod(frequency, len(counts)) for frequency in range(sum(counts)))
    return tuple(axis if turn < counts[axis] else 0 for turn, axis in turns)
