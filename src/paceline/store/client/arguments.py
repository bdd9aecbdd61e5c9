"""How a store's calls take keys and tensors."""

import numbers
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from paceline.store.client.keys import Entry


def is_list(given: Any) -> bool:
    return isinstance(given, list | tuple | range)


def paired_up(key: Any, value: Any) -> Any:
    if not is_list(key):
        return ((key, value),)
    if not is_list(value) or len(value) != len(key):
        found = len(value) if is_list(value) else f"a {type(value).__name__}"
        raise ValueError(f"{len(key)} keys need a list of {len(key)} values, not {found}.")
    return zip(key, value, strict=True)


def variables_of(entries: Mapping[Entry, Any]) -> list[str]:
    return [entry.variable for entry in entries]


def users_of(pushes: Mapping[Entry, list[Any]]) -> dict[int, Entry]:
    """The key that each tensor is pushed to, or None for several."""
    users: dict[int, Any] = {}
    for entry, values in pushes.items():
        for value in values:
            start = (value if isinstance(value, Tensor) else value.values).data_ptr()
            users[start] = entry if users.get(start, entry) is entry else None
    return users


def all_writable(paired: dict[Entry, list[Tensor]]) -> dict[Entry, list[Tensor]]:
    for outs in paired.values():
        for tensor in outs:
            check_writable(tensor)
    return paired


def check_writable(out: Tensor) -> None:
    if not out.is_contiguous() and any(n > 1 and not s for n, s in zip(out.shape, out.stride(), strict=True)):
        raise ValueError("A result cannot be written to an expanded tensor, whose elements share memory.")


def check_priority(priority: int) -> None:
    if type(priority) is not int and not isinstance(priority, numbers.Integral):
        raise TypeError(f"A priority is an int, not {type(priority).__name__}.")
