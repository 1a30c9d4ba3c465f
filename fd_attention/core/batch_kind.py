"""Checks the tensors of a Batch, in each form that the planner reads."""

import functools
import math
from typing import NamedTuple

from fd_attention.core.checks import Arguments, Caller, describe
from fd_attention.core.plan import Lengths, LengthsForm, Metadata
from fd_attention.runtime import native
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.kernels import Kernels, kernels_for
from fd_attention.runtime.specs import Device

MAX_SEQUENCES = 16384
_FIELDS = " ".join(("new kv key_starts slots", *Metadata._fields))


class BatchKind(NamedTuple):
    """What an operator's checks know of the batch."""

    device: Device
    kernels: Kernels
    contiguous: bool
    key_rows: int  # of contiguous K and V, which are read or gathered into
    has_offsets: bool
    has_key_bounds: bool
    tree_size: int | None
    position_axes: int  # 0 without positions

    @property
    def plain_mask(self) -> bool:
        return not (self.has_offsets or self.has_key_bounds or self.tree_size is not None)


def check_tensors(
    caller: Caller, lengths: Lengths, tensors: tuple[Tensor, ...], like: Tensor, family: str | None
) -> tuple[BatchKind, int]:
    """The kind, and the number of sequences. `tensors` are the _FIELDS, and `like` is one of them."""
    records = native.binding().describe(*tensors)
    device, num_seqs, facts = _check(caller, records, lengths.form, lengths.select, lengths.key_rows)
    return BatchKind(device, kernels_for(device, like, family), *facts), num_seqs


def kind_of_device(caller: Caller, like: Tensor) -> BatchKind:
    device = describe(caller.call, **{caller.name_of("like"): like}).device
    return BatchKind(device, kernels_for(device, like), False, 0, False, False, None, 0)


@functools.lru_cache(maxsize=4096)
def _check(
    caller: Caller, records: bytes, form: int, select: int, key_rows: int
) -> tuple[Device, int, tuple[bool, int, bool, bool, int | None, int]]:
    arguments = Arguments(caller.call, records, _FIELDS, names=caller.names)
    if form in (LengthsForm.SLOTS, LengthsForm.ROW_BY_SLOT):
        num_seqs = _check_slots(arguments, bool(select) or "tree" in arguments)
    elif form == LengthsForm.BATCH:
        (num_seqs,) = arguments.expect("kv", ("sequences",), "int32").shape
        kv = arguments["kv"].name
        arguments.expect("new", (num_seqs + 1,), "int32", hint=f", one more than {kv}")
        arguments.expect("table", (num_seqs, "width"), "int32", hint=f", a row for each of {kv}")
        if "tree" in arguments:
            _check_tree(arguments, num_seqs)
    elif form == LengthsForm.PACKED:
        num_seqs = max(arguments.expect("new", ("sequences + 1",), "int32").shape[0] - 1, 0)
        for name in ("new", "key_starts"):
            arguments.expect(name, (num_seqs + 1,), "int32")
    else:
        num_seqs = 1
        bounds = arguments.expect("key_bounds", (1, 1, key_rows, "2 or 4"), "int32")
        if bounds.shape[3] not in (2, 4):
            raise arguments.error(f"{bounds.name} has {bounds.shape[3]} bounds for each key, not 2 or 4")
        arguments.expect_dense("key_bounds", key_rows * bounds.shape[3], "int32")
    if num_seqs > MAX_SEQUENCES:
        raise arguments.error(f"{num_seqs} sequences exceed the limit of {MAX_SEQUENCES} in a step")
    for name, dtypes in (("slots", "int32 int64"), ("offsets", "int32")):
        if name in arguments:
            arguments.expect_dense(name, math.prod(arguments[name].shape), *dtypes.split())
    contiguous = form in (LengthsForm.PACKED, LengthsForm.SINGLETON)
    tree_size = arguments["tree"].shape[1] if "tree" in arguments else None
    masks = "offsets" in arguments, "key_bounds" in arguments, tree_size
    return arguments.device, num_seqs, (contiguous, key_rows, *masks, _check_positions(arguments))


def _check_positions(arguments: Arguments) -> int:
    """Returns their axes."""
    if "positions" not in arguments:
        return 0
    spec = arguments.expect_dtype("positions", "int32", "int64")
    axes = spec.shape[0] if len(spec.shape) == 2 else 1
    if len(spec.shape) not in (1, 2) or not 1 <= axes <= 255:
        raise arguments.error(
            f"{spec.name} has shape {list(spec.shape)}, but must be [tokens], or [1 to 255 axes, tokens]"
        )
    arguments.expect("positions", spec.shape, spec.dtype)
    return axes


def _check_tree(arguments: Arguments, sequences: int | str) -> None:
    sequences, nodes, _ = arguments.expect("tree", (sequences, "drafts", "drafts"), "bool").shape
    arguments.expect("tree", (sequences, nodes, nodes), "bool")
    arguments.expect_dense("tree", sequences * nodes * nodes, "bool")


def _check_slots(arguments: Arguments, needs_prompt: bool) -> int:
    """Each tensor may have more slots than the first."""
    by_slot = ["new", "kv"] + ["prompt"] * (needs_prompt or "prompt" in arguments)
    by_slot += ["key_starts"] * ("key_starts" in arguments)
    for name in by_slot:
        spec = arguments.expect(
            name, ("slots", 1) if len(arguments[name].shape) == 2 else ("slots",), "int32"
        )
        arguments.expect_dense(name, spec.shape[0], "int32")
    arguments.expect("table", ("slots", "width"), "int32")
    if "tree" in arguments:
        _check_tree(arguments, "slots")
    first = arguments["new"]
    for name in (*by_slot, "table", *["tree"] * ("tree" in arguments)):
        if (spec := arguments[name]).shape[0] < first.shape[0]:
            raise arguments.error(
                f"{spec.name} has {spec.shape[0]} slots, but {first.name} has {first.shape[0]}"
            )
    return first.shape[0]
