"""Reads a host's config, any section or field of which may be absent."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any


def as_object(config: Any) -> Any:
    """A mapping's items as attributes, or else all of them would count as absent."""
    return SimpleNamespace(**config) if isinstance(config, Mapping) else config


def setting(config: Any, section: str, name: str, default: Any = None) -> Any:
    return getattr(as_object(getattr(as_object(config), section, None)), name, default)
