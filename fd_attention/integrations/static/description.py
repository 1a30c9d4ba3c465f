"""What a graph stores of a call besides its tensors. Saved models hold this text, so it has a version."""

import dataclasses
import functools
import json
from typing import Any, NamedTuple

import numpy as np

from fd_attention.core.blocks import BlockSparse
from fd_attention.core.checks import Caller
from fd_attention.core.operator import OPERATORS
from fd_attention.core.plan import LengthsForm

_VERSION = 2


class Description(NamedTuple):
    work: str  # an operator's name
    caller: Caller
    options: Any  # that operator's
    form: int  # of the batch's Lengths
    tensors: list[str]  # for each input of the op, its field of the operands, Lengths or Metadata
    lse: bool
    claims_slots: bool


def encode(description: Description) -> str:
    """Options at their defaults are left out, so that a new option changes no stored text."""
    caller, defaults = description.caller, description.options._field_defaults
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
    if (version := fields.pop("version")) not in (1, _VERSION):
        raise ValueError(
            f"this model's fd_attention op has format {version}, but this release reads up to {_VERSION}; "
            "save the model again, or install the release that saved it"
        )
    if version == 1:
        _migrate(fields)
    call, names = fields["caller"]
    options: Any = {name: tuple(x) if isinstance(x, list) else x for name, x in fields["options"].items()}
    if "blocks" in options:
        options["blocks"] = BlockSparse(**options["blocks"])
    options = OPERATORS[fields["work"]].Options(**options)
    return Description(**fields | {"caller": Caller(call, **names), "options": options})


def _migrate(fields: dict[str, Any]) -> None:
    """From format 1, which called a cache's format its encoding, and a plain one "none"."""
    fields["claims_slots"] = fields["form"] == LengthsForm.BATCH
    if encoding := fields["options"].pop("encoding", None):
        fields["options"]["cache_format"] = "plain" if encoding == "none" else encoding
