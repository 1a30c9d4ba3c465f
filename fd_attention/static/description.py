"""What a graph stores of a call besides its tensors. Saved models hold this text, so it has a version."""

import dataclasses
import functools
import json
from typing import Any, NamedTuple

import numpy as np

from fd_attention.core.blocks import BlockSparse
from fd_attention.core.operands import Caller, Options

_VERSION = 1


class Description(NamedTuple):
    work: str  # a function of core.operations
    caller: Caller
    options: Options
    form: int  # of the batch's Lengths
    tensors: list[str]  # for each input of the op, its field of Operands, Lengths or Metadata
    lse: bool


def encode(description: Description) -> str:
    """Options at their defaults are left out, so that a new option changes no stored text."""
    caller, defaults = description.caller, Options._field_defaults
    options = {name: x for name, x in description.options._asdict().items() if x != defaults[name]}
    names = {
        field: caller.names[field] for field in (*description.tensors, *options) if field in caller.names
    }
    fields = description._asdict() | {"caller": [caller.call, names], "options": options}
    return json.dumps({"version": _VERSION, **fields}, default=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, BlockSparse):
        return dataclasses.asdict(value)
    if not isinstance(value, np.generic):
        raise TypeError(f"an option in a static graph must be a constant, not {type(value).__name__}")
    return value.item()


@functools.cache
def decode(text: str) -> Description:
    fields = json.loads(text)
    if (version := fields.pop("version")) != _VERSION:
        raise ValueError(
            f"this model's fd_attention op has format {version}, but this release reads {_VERSION}; "
            "save the model again, or install the release that saved it"
        )
    call, names = fields["caller"]
    options: Any = {name: tuple(x) if isinstance(x, list) else x for name, x in fields["options"].items()}
    if "blocks" in options:
        options["blocks"] = BlockSparse(**options["blocks"])
    return Description(**fields | {"caller": Caller(call, **names), "options": Options(**options)})
