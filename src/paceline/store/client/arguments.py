"""Checks the keys and tensors that a user passes to a store.

A call takes one key or a list of keys, and for each key one tensor or a list with one for each device.
"""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.store.client.keys import KeyEntry
from paceline.values.sparse_rows import SparseRows

TensorsByKey = dict[KeyEntry, list[Any]]  # Each key's per-device tensors, or in a push also `SparseRows`.


def is_list(given: Any) -> bool:
    """Whether an argument stands for several keys, or several keys' values."""
    return isinstance(given, list | tuple | range)


def as_list(given: Any) -> list[Any]:
    """The items of an argument that `is_list`, or else a list of the argument alone."""
    return list(given) if isinstance(given, list | tuple | range) else [given]


def zip_keys(key: Any, value: Any) -> Iterable[tuple[Any, Any]]:
    """The (key, value) pairs of a call's two arguments."""
    if not is_list(key):
        return ((key, value),)
    if not is_list(value) or len(value) != len(key):
        found = len(value) if is_list(value) else f"a {type(value).__name__}"
        raise ValueError(f"{len(key)} keys need a list of {len(key)} values, not {found}.")
    return zip(key, value, strict=True)


def per_device(given: Any) -> Sequence[Any]:
    """One key's value as a sequence, with an item for each device."""
    if not isinstance(given, list | tuple):
        return (given,)
    if not given:
        raise ValueError("A list of per-device tensors cannot be empty.")
    return given


def checked_value(entry: KeyEntry, value: Any, may_be_sparse: bool) -> Any:
    """`value`, with a sparse tensor as `SparseRows`. Raises unless it has the key's shape and dtype."""
    if not (isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested):
        is_sparse = isinstance(value, Tensor | SparseRows)
        if not (may_be_sparse and is_sparse):
            needed = "a tensor" if may_be_sparse else "a dense tensor"
            found = "a sparse or nested one" if is_sparse else type(value).__name__
            raise TypeError(f"Key {entry.key!r} needs {needed}, not {found}.")
        if not isinstance(value, SparseRows):
            value = SparseRows.from_sparse(value)
    if value.shape != entry.shape:
        raise ValueError(f"Key {entry.key!r} has shape {list(entry.shape)}, not {list(value.shape)}.")
    if value.dtype is not entry.dtype:
        raise TypeError(f"Key {entry.key!r} holds {entry.dtype}, not {value.dtype}.")
    return value


def check_writable(out: Tensor) -> None:
    """Raise `ValueError` if a result cannot be written to this tensor."""
    if out.is_contiguous():
        return
    if any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError("A result cannot be written to an expanded tensor, whose elements share memory.")


def checked_outputs(outs: TensorsByKey) -> TensorsByKey:
    """`outs`, once each tensor has passed `check_writable`."""
    for tensors in outs.values():
        for tensor in tensors:
            check_writable(tensor)
    return outs


def check_priority(priority: int) -> None:
    """Raise `TypeError` unless it is an integer."""
    if type(priority) is not int and not isinstance(priority, numbers.Integral):
        raise TypeError(f"A priority is an int, not {type(priority).__name__}.")


def variables_of(entries: Iterable[KeyEntry]) -> list[str]:
    """These keys' names in the scheduler of calls."""
    return [entry.variable for entry in entries]


def keys_by_address(pushes: TensorsByKey) -> dict[int, KeyEntry | None]:
    """The key that the tensor at each address is pushed to, or None if it goes to several.

    A `pushpull` must not pull one key into memory that another key has yet to push from.
    """
    keys: dict[int, KeyEntry | None] = {}
    for entry, values in pushes.items():
        for value in values:
            tensor = value if isinstance(value, Tensor) else value.values
            address = tensor.data_ptr()
            keys[address] = entry if keys.get(address, entry) is entry else None
    return keys
