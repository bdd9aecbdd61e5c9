"""Looks inside samples and batches of any form, objects of the program's own classes included."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

from paceline.values.ragged import Ragged

_MAX_DEPTH = 6  # Objects may refer to each other.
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


def flatten(value: Any, path: str = "", depth: int = 0) -> dict[str, Any]:
    """A batch's tensors, arrays and lists, by their paths."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return {path: value}
    found = {path: value} if isinstance(value, list | tuple) else {}
    is_plain = isinstance(value, list | tuple) and all(isinstance(item, Real | str) for item in value)
    if depth < _MAX_DEPTH and not is_plain:
        for key, field in fields(value).items():
            found |= flatten(field, f"{path}/{key}", depth + 1)
    return found
