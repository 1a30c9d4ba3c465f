"""The structs that cross into the binding. Python declares each one, and its C++ is generated from that.

The binding is compiled with declarations() as a macro, so the two sides cannot disagree.
"""

import ctypes
import enum
import functools
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, NamedTuple, NewType, TypeVar

Address = NewType("Address", int)
_Class = TypeVar("_Class", bound=type)
_Enum = TypeVar("_Enum", bound=type[enum.IntEnum])
_SCALARS: dict[Any, tuple[str, Any]] = {
    int: ("int", ctypes.c_int),
    bool: ("bool", ctypes.c_bool),
    float: ("float", ctypes.c_float),
    Address: ("int64_t", ctypes.c_int64),
}
_CPP_KEYWORDS = ("new",)
_declarations: dict[str, str] = {}  # by C++ name, each after those that it uses
_records: dict[type, tuple[str, Any]] = {}  # the C++ name and the ctypes.Structure


class Enum(NamedTuple):
    """In Annotated[str, ...]: the C++ enum whose members these names are. "fp8_by_token" is kFp8ByToken."""

    cpp_name: str
    names: Sequence[str]


class Bytes(NamedTuple):
    """In Annotated[bytes, ...]: an array of uint8_t, padded with zeros."""

    size: int


def declarations() -> str:
    return " ".join(_declarations.values())


def enumeration(cls: _Enum) -> _Enum:
    """Holds an IntEnum to the values of its namesake in custom_ops/rules/."""
    _check_enum(cls.__name__, ((member.name, member.value) for member in cls))
    return cls


def record(cpp_name: str, *, in_rules: bool = False) -> Callable[[_Class], _Class]:
    """Declares a NamedTuple or dataclass of scalars and records as a struct, which pack() then fills.

    The kernels do not see these declarations. So a struct that they read is `in_rules`: custom_ops/rules/
    defines it, and the binding does not compile unless each field has this name, type and place there.
    """

    def declare(cls: _Class) -> _Class:
        members = {name: _member(hint) for name, hint in _hints(cls).items()}
        layout = [(name, kind) for name, (_, kind) in members.items()]
        struct: Any = type(cpp_name, (ctypes.Structure,), {"_fields_": layout})
        _records[cls] = cpp_name, struct
        lines = [f"static_assert(sizeof({cpp_name}) == {ctypes.sizeof(struct)});"]
        if in_rules:
            for name, (kind, _) in members.items():
                lines.append(
                    f"static_assert(offsetof({cpp_name}, {name}) == {getattr(struct, name).offset});"
                )
                lines.append(f"static_assert(std::is_same_v<decltype({cpp_name}::{name}), {kind}>);")
        else:
            body = " ".join(f"{kind} {name};" for name, (kind, _) in members.items())
            lines.insert(0, f"struct {cpp_name} {{ {body} }};")
        _declarations[cpp_name] = " ".join(lines)
        return cls

    return declare


def arguments(cpp_name: str) -> Callable[[_Class], _Class]:
    """Declares a NamedTuple of tensors and scalars as a struct that reads so many arguments of a call."""

    def declare(cls: _Class) -> _Class:
        members = []
        for name, hint in _hints(cls).items():
            name += "_" * (name in _CPP_KEYWORDS)
            kind = _SCALARS[hint][0] if hint in _SCALARS else None
            members.append(f"{kind} {name} = r.next<{kind}>();" if kind else f"Argument {name} = r;")
        count = f"static constexpr int kCount = {len(members)};"
        _declarations[cpp_name] = f"struct {cpp_name} {{ Reader& r; {' '.join(members)} {count} }};"
        return cls

    return declare


def pack(value: Any) -> bytes:
    return bytes(_filled(value))


pack_once = functools.lru_cache(maxsize=4096, typed=True)(pack)


def _filled(value: Any) -> Any:
    struct = _records[type(value)][1]()
    for name, hint in _hints(value.__class__).items():
        field, note = getattr(value, name), _note(hint)
        if isinstance(note, Enum):
            field = note.names.index(field)
        elif isinstance(note, Bytes):
            field = tuple(field)
        setattr(struct, name, _filled(field) if hint in _records else field)
    return struct


@functools.cache
def _hints(cls: type) -> dict[str, Any]:
    return typing.get_type_hints(cls, include_extras=True)


def _note(hint: Any) -> Any:
    return hint.__metadata__[0] if typing.get_origin(hint) is Annotated else None


def _member(hint: Any) -> tuple[str, Any]:
    """Its type in C++ and in ctypes."""
    note = _note(hint)
    if isinstance(note, Enum):
        _check_enum(note.cpp_name, ((name, value) for value, name in enumerate(note.names)))
        return note.cpp_name, ctypes.c_int
    if isinstance(note, Bytes):
        return f"std::array<uint8_t, {note.size}>", ctypes.c_uint8 * note.size
    return _records.get(hint) or _SCALARS[hint]


def _check_enum(cpp_name: str, members: Iterable[tuple[str, int]]) -> None:
    _declarations[cpp_name] = " ".join(
        f"static_assert(int({cpp_name}::k{''.join(map(str.capitalize, name.split('_')))}) == {value});"
        for name, value in members
    )
