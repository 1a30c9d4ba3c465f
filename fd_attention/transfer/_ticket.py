"""A ticket: the handshake and one request's target pages, as bytes that the user carries to the sender."""

import json
import zlib
from typing import NamedTuple

from fd_attention.transfer._layout import Part, Place
from fd_attention.transfer._states import Slot

VERSION = 1  # of the ticket, and of the messages that _endpoint.py lists
WITH_STATES = 2  # one more field, and the same messages. A sender that would leave the states out refuses it
_MAGIC = b"FDKV"


class Ticket(NamedTuple):
    receiver: str  # its NIXL agent's name
    metadata: str  # that agent's address and memory keys, in hex
    place: str  # a Place in JSON: the same text in all of a receiver's tickets
    timeout: float
    number: int
    num_tokens: int
    first: int  # how many of the request's pages the receiver has already
    pages: list[int]  # for the rest
    states: Slot | None = None

    def encode(self) -> bytes:
        version, fields = (VERSION, self[:-1]) if self.states is None else (WITH_STATES, self[:])
        return _MAGIC + bytes([version]) + zlib.compress(json.dumps(fields).encode(), 1)


def decode(call: str, data: bytes, with_states: bool = False) -> Ticket:
    if not isinstance(data, bytes):
        raise TypeError(f"{call}: a ticket must be bytes, not {type(data).__name__}")
    if not data[:-1].startswith(_MAGIC):
        raise ValueError(f"{call}: these bytes are not a ticket from Receiver.receive()")
    version, body = data[len(_MAGIC)], data[len(_MAGIC) + 1 :]
    if version != (own := WITH_STATES if with_states else VERSION):
        side = {WITH_STATES: "receiver", VERSION: "sender"}.get(version)
        cause = f"only the {side}'s CacheLayout has states, so " if side else ""
        raise ValueError(f"{call}: {cause}the protocol version is {own} here, but {version} at the receiver")
    try:
        return Ticket(*json.loads(zlib.decompress(body)))  # zlib's checksum covers it
    except zlib.error as error:
        raise ValueError(f"{call}: the ticket is damaged ({error})") from None


def read_place(text: str) -> Place:
    place = Place(*json.loads(text))
    return place._replace(layers=[[Part(*part) for part in layer] for layer in place.layers])
