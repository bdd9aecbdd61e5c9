"""Cuts a batch that is already collated into the ranks' shares."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from paceline.values.ragged import Ragged

_PLAIN = (str, bytes, int, float, complex, np.generic, type(None))
MIN_SAMPLES = 2  # Batch normalisation refuses to train on one.


def share(samples: int, rank: int, ranks: int) -> tuple[slice, bool]:
    """This rank's part of a batch, and whether that is a filler. Shares join up in the order of ranks."""
    each, extra = divmod(samples, ranks)
    start = rank * each + min(rank, extra)
    stop = start + each + (rank < extra)
    return (slice(start, stop), False) if stop > start else (slice(0, MIN_SAMPLES), True)


def in_order(samples: int, ranks: int) -> list[range]:
    """Every rank's positions in a batch that has a sample for each."""
    return [range(samples)[share(samples, rank, ranks)[0]] for rank in range(ranks)]


def count_samples(batch: Any) -> int:
    """The length of dimension 0, on which all of a batch's tensors must agree."""
    lengths: dict[str, int] = {}

    def note(path: str, leaf: Any) -> Any:
        if not isinstance(leaf, list | tuple):
            lengths[path] = len(leaf)
        return leaf

    _map(note, batch, "batch")
    if len(set(lengths.values())) != 1:
        found = ", ".join(f"{path} has {length}" for path, length in lengths.items()) or "it has no tensors"
        raise ValueError(
            f"Cannot split this batch along dimension 0: {found}. Pass the DataLoader itself, whose indices "
            "can be split, or give each rank its own data with sharded=True."
        )
    return next(iter(lengths.values()))


def take(batch: Any, samples: int, part: slice) -> Any:
    """A part of a batch. A list of plain values with one for each sample, such as names, is cut as well."""
    return _map(lambda _, leaf: leaf[part] if len(leaf) == samples else leaf, batch, "batch")


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _PLAIN)


def _map(change: Callable[[str, Any], Any], value: Any, path: str) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray):
        return change(path, value) if value.ndim else value
    if isinstance(value, Ragged):
        return change(path, value)
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list | tuple):
        if not hasattr(value, "_fields") and _is_plain(value):
            return change(path, value)
        items = [_map(change, item, f"{path}[{index}]") for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        changed = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            changed[key] = _map(change, item, f"{path}[{key!r}]")
        return changed
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(
            value, **{n: _map(change, getattr(value, n), f"{path}.{n}") for n in names}
        )
    raise ValueError(
        f"Cannot split {path}, a {type(value).__name__}. Pass the DataLoader itself, whose indices can be "
        "split, or give each rank its own data with sharded=True."
    )
