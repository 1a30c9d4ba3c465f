"""Moves requests' pages and states from a prefill to a decode process. NIXL loads with the first endpoint."""

from fd_attention.transfer._endpoint import Transfer
from fd_attention.transfer._layout import CacheLayout
from fd_attention.transfer._receiver import Receiver
from fd_attention.transfer._sender import Sender

__all__ = ["CacheLayout", "Receiver", "Sender", "Transfer"]
