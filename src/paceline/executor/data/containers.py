"""Looks inside samples and batches of any form, objects of the program's own classes included."""

from collections.abc import Mapping
from typing import Any

from paceline.values.ragged import Ragged

_MAX_KEYS = 256  # A larger mapping is something that samples refer to, such as a vocabulary.


def fields(value: Any) -> Mapping[Any, Any]:
    """What a container or an object holds, by key, index or name. A lookup table counts as empty."""
    if isinstance(value, Mapping):
        return value if len(value) <= _MAX_KEYS else {}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Ragged):
        return {"values": value.values}
    return getattr(value, "__dict__", {})
