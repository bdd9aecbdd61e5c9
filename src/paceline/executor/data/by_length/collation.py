"""Finds out how a collate function treats its samples, by calling it on a few of them.

Samples may change ranks only if the function treats them alike wherever they stand. Then collating them
rotated by one place gives the same batch, rotated.

It gets copies of the samples, which it may change in place, and its own state is restored afterwards.
"""

import enum
from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch

from paceline.executor.data.by_length import lengths, partition
from paceline.executor.data.by_length.rollback import rolled_back
from paceline.executor.data.by_length.transfer import pack, unpack
from paceline.executor.data.containers import fields

Collate = Callable[[list[Any]], Any]

PROBED_SAMPLES = 6
_MAX_DEPTH = 8


class Collation(enum.IntEnum):
    """What a collate function does with samples of different lengths."""

    OTHER = 0  # It looks at their positions, sorts them, gives them one size, or fails here.
    PADS = 1
    CONCATENATES = 2


class _Field(enum.Enum):
    """What becomes of one of the batch's fields when the samples are rotated."""

    ROWS = enum.auto()  # It rotates by a sample's equal part of a dimension.
    RUNS = enum.auto()  # It rotates by some other amount.
    POSITIONAL = enum.auto()  # It has a row for each sample, which does not follow its sample.
    CHANGED = enum.auto()  # In another way, as the indices of a batch of graphs are.


class _Trials(NamedTuple):
    """A batch, or one of its fields, from three calls of the collate function."""

    first: Any
    repeated: Any  # Of the same samples, which shows what is random.
    rotated: Any


def probe(collate: Collate, ascending: list[Any]) -> Collation:
    """Classify `collate` from samples sorted by length."""
    try:
        with rolled_back(collate):
            shortest = _collated_size(collate, ascending[0])
            longest = _collated_size(collate, ascending[-1])
            if partition.are_alike([shortest, longest]):
                return Collation.OTHER
            rotated = ascending[1:] + ascending[:1]
            trials = _Trials(*(collate(_copied(samples)) for samples in (ascending, ascending, rotated)))
        found = set(_compare(trials, len(ascending), depth=0))
    except Exception:  # The program's own code. If it is at fault, it raises again on a real share.
        return Collation.OTHER
    if _Field.POSITIONAL in found:
        return Collation.OTHER
    if _Field.RUNS in found:
        return Collation.CONCATENATES
    return Collation.PADS if found == {_Field.ROWS} else Collation.OTHER


def collated_sizes(collate: Collate, samples: list[Any]) -> list[float]:
    """The size of a batch of each sample alone: after tokenising and truncation, if `collate` does those."""
    with rolled_back(collate):
        return [_collated_size(collate, sample) for sample in samples]


def _collated_size(collate: Collate, sample: Any) -> float:
    numbers, characters = lengths.sizes([collate(_copied([sample]))])[:, 0]
    is_tokenised = numbers > lengths.sizes([sample])[lengths.NUMBERS, 0]
    return float(numbers if is_tokenised else numbers + characters)


def _copied(samples: list[Any]) -> list[Any]:
    return unpack(pack(samples))


def _compare(trials: _Trials, samples: int, depth: int) -> Iterator[_Field]:
    """Classify a batch's fields. Those that are random, or do not depend on the samples, tell nothing."""
    first, _, rotated = trials
    arrays = _Trials(*map(_as_array, trials))
    if all(array is not None for array in arrays):
        if _are_equal(arrays.first, arrays.repeated):
            yield from _compare_arrays(arrays.first, arrays.rotated, samples)
    elif isinstance(first, list | tuple) and len(first) == samples and _is_rotated_list(first, rotated):
        yield _Field.ROWS
    elif depth < _MAX_DEPTH:
        records = _Trials(*map(fields, trials))
        for key in records.first:
            yield from _compare(_Trials(*(record[key] for record in records)), samples, depth + 1)


def _compare_arrays(first: np.ndarray, rotated: np.ndarray, samples: int) -> Iterator[_Field]:
    """Classify one field, unless it tells nothing."""
    has_rows = first.shape[:1] == (samples,)
    if has_rows and are_offsets(first) and are_offsets(rotated):
        return
    if _are_equal(first, rotated):
        if has_rows and not _is_rolled(first, rotated, axis=0, shift=1):
            yield _Field.POSITIONAL
    elif any(_is_rolled(first, rotated, axis, size // samples) for axis, size in enumerate(first.shape)):
        yield _Field.ROWS
    elif has_rows or first.shape != rotated.shape:
        yield _Field.POSITIONAL
    elif any(_is_rotation(first, rotated, axis) for axis in range(first.ndim)):
        yield _Field.RUNS
    else:
        yield _Field.CHANGED


def _as_array(value: Any) -> np.ndarray | None:
    """A tensor, an array or plain values as an array. None for any other container."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense()
        return (dense.float() if dense.dtype is torch.bfloat16 else dense).numpy()
    items = value if isinstance(value, list | tuple) else [value]
    is_plain = all(isinstance(item, Number | str | bytes) for item in items)
    return np.asarray(value) if is_plain or isinstance(value, np.ndarray) else None


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and first.tobytes() == second.tobytes()


def are_offsets(array: np.ndarray) -> bool:
    """Whether these may be where each sample starts, or the samples' own numbers."""
    return array.ndim == 1 and array.dtype.kind in "iu" and array[0] == 0 and bool((np.diff(array) > 0).all())


def _is_rolled(first: np.ndarray, rotated: np.ndarray, axis: int, shift: int) -> bool:
    return _are_equal(np.roll(first, -shift, axis), rotated)


def _is_rotation(first: np.ndarray, rotated: np.ndarray, axis: int) -> bool:
    """Whether the arrays differ by a rotation of any amount along an axis."""
    return np.moveaxis(rotated, axis, 0).tobytes() in np.moveaxis(first, axis, 0).tobytes() * 2


def _is_rotated_list(first: Any, rotated: Any) -> bool:
    return list(map(pack, [*first[1:], first[0]])) == list(map(pack, rotated))
