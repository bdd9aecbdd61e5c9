"""The sizes of samples of any form: tensors, lists, text, and the containers and objects that hold them."""

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from numbers import Number, Real
from typing import Any

import numpy as np
import torch

from paceline.executor.data.containers import fields

Cost = Callable[[Any], float]

# The rows of the array that `sizes` returns.
NUMBERS = 0
CHARACTERS = 1

_SEQUENCES = (list, tuple, str, bytes)
_MAX_DEPTH = 6  # Objects may refer to each other.
_MAX_FIELDS = 16  # A longer list is a sequence, not a record.
_MAX_NAME = 256  # A longer string is text.
_MIN_LOADED = 1024  # Numbers in an array that may be a file's content.
_FILE_NAME = re.compile(r".*\w\.[A-Za-z]\w{1,4}")
_NAME = re.compile(rf"(?=.*[\d/_])[!-~]+|{_FILE_NAME.pattern}")  # An id, a path or a file's name.


def sizes(values: Sequence[Any], depth: int = 0) -> np.ndarray:
    """Two rows: how many numbers each value holds, and how many characters of text.

    A name counts as one number. Values of one form are measured a field at a time, which is much faster.
    """
    first = values[0]
    found = np.zeros((2, len(values)))
    if len(set(map(type, values))) > 1:
        return _one_by_one(values, depth)
    if type(first) in (tuple, list, dict) and depth < _MAX_DEPTH:  # The usual ones, without further tests.
        return _of_containers(values, depth)
    if isinstance(first, torch.Tensor):
        found[NUMBERS] = np.fromiter(map(torch.Tensor.numel, values), np.int64, len(values))
    elif isinstance(first, Number):
        found[NUMBERS] = 1
    elif isinstance(first, bytes):
        found[NUMBERS] = list(map(len, values))
    elif isinstance(first, str):
        if all(len(text) <= _MAX_NAME and _NAME.fullmatch(text) for text in values):
            found[NUMBERS] = 1
        else:
            found[CHARACTERS] = list(map(len, values))
    elif shape_of(first) is not None:
        found[NUMBERS] = [math.prod(shape_of(value) or ()) for value in values]
    elif depth < _MAX_DEPTH:
        return _of_containers(values, depth)
    return found


def checked_cost(cost: Cost, sample: Any) -> float:
    """The result of the program's `cost` function, checked."""
    result: Any = cost(sample)
    if isinstance(result, torch.Tensor | np.ndarray) and math.prod(result.shape) == 1:
        result = result.item()
    if not isinstance(result, Real):
        raise TypeError(f"cost must return one number for a sample, not a {type(result).__name__}.")
    if not 0 <= float(result) < math.inf:
        raise ValueError(f"cost must return a finite number that is not negative, but returned {result}.")
    return float(result)


def dimensions(sample: Any) -> dict[str, int]:
    """The length of every list and of every tensor's dimensions in a sample, by where it is."""
    found: dict[str, int] = {}
    for path, part in _parts(sample):
        shape = shape_of(part)
        if shape is not None:
            found |= {f"{path}:{axis}": length for axis, length in enumerate(shape)}
        elif isinstance(part, _SEQUENCES):
            found[path] = len(part)
    return found


def is_unloaded(sample: Any) -> bool:
    """Whether a sample names a file and holds no large array, so that the collate function may load it."""
    parts = [part for _, part in _parts(sample)]
    if not any(map(_is_file_name, parts)):
        return False
    return all(math.prod(shape_of(part) or ()) < _MIN_LOADED for part in parts)


def shape_of(value: Any) -> tuple[int, ...] | None:
    """The shape of a tensor, an array or an image."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return tuple(value.shape)
    name = "shape" if hasattr(type(value), "shape") else "size"
    shape = getattr(value, name) if hasattr(type(value), name) else None
    return shape if isinstance(shape, tuple) else None


def _parts(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """A value and the fields within it, each with its path. Arrays and long sequences are not entered."""
    yield path, value
    is_long = isinstance(value, _SEQUENCES) and len(value) > _MAX_FIELDS
    if depth < _MAX_DEPTH and not is_long and shape_of(value) is None:
        for key, field in fields(value).items():
            if not isinstance(field, int | float):
                yield from _parts(field, f"{path}/{key}", depth + 1)


def _is_file_name(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) <= _MAX_NAME and bool(_FILE_NAME.fullmatch(value))
    return isinstance(value, os.PathLike)


def _of_containers(values: Sequence[Any], depth: int) -> np.ndarray:
    """The `sizes` of containers of one type: column by column if they are records of one form."""
    first = values[0]
    found = np.zeros((2, len(values)))
    columns: Any
    if not isinstance(first, list | tuple):
        records = list(map(fields, values))
        keys = records[0].keys()
        if any(record.keys() != keys for record in records):
            return _one_by_one(values, depth)
        columns = ([record[key] for record in records] for key in keys)
    elif len(first) <= _MAX_FIELDS and len(set(map(len, values))) == 1:
        columns = zip(*values, strict=True)
    else:
        for index, value in enumerate(values):
            if len(value) > _MAX_FIELDS and isinstance(value[0], int | float):
                found[NUMBERS, index] = len(value)
            elif value:
                found[:, index] = sizes(value, depth + 1).sum(1)
        return found
    for column in columns:
        found += sizes(column, depth + 1)
    return found


def _one_by_one(values: Sequence[Any], depth: int) -> np.ndarray:
    return np.hstack([sizes([value], depth) for value in values])
