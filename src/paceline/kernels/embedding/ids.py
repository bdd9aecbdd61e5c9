"""Merging repeated ids, in linear time."""

from typing import Any

import numpy as np

from paceline.jit.compile import helper, kernel
from paceline.jit.pointers import at


@helper
def mix(word: Any) -> Any:
    """SplitMix64's finaliser: a one-to-one map of 64 bits in which each bit sways all."""
    bits = np.uint64(word)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def unique(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ones of contiguous int64 ids, in order of appearance, and each id's place among them."""
    distinct, places = np.empty(len(ids) + 1, np.int64), np.empty_like(ids)
    table = np.zeros(1 << (3 * len(ids)).bit_length(), np.uint32)
    return distinct[1 : 1 + _unique(ids, distinct, places, table.ctypes.data, len(table) - 1)], places


@kernel
def _unique(ids: Any, distinct: Any, places: Any, table: int, mask: int) -> int:
    """Ids are numbered from 1. Whether one is new cannot be foreseen, so no branch depends on it."""
    numbers, count = at(table, np.uint32), 0
    for index in range(len(ids)):
        cell, key = np.int64(mix(ids[index]) >> np.uint64(1)) & mask, ids[index]
        while min(np.uint64(numbers[cell]), np.uint64(distinct[numbers[cell]] ^ key)):
            cell = (cell + 1) & mask
        is_new, distinct[count + 1] = numbers[cell] == 0, key
        count += is_new
        numbers[cell] += count * is_new
        places[index] = numbers[cell] - 1
    return count


def regroup(ids: np.ndarray, places: np.ndarray, count: int) -> tuple[np.ndarray, list[int]]:
    """The ids by owner, and where each of `count` owners' begin. `places` are changed to follow them."""
    grouped, bounds = np.empty_like(ids), np.zeros(count + 2, np.int64)
    _regroup(ids, places, grouped, np.empty_like(ids), bounds)
    return grouped, bounds[:-1].tolist()


@kernel
def _regroup(ids: Any, places: Any, grouped: Any, moves: Any, bounds: Any) -> None:
    count = len(bounds) - 2
    for index in range(len(ids)):
        moves[index] = _owner(ids[index], count)
        bounds[moves[index] + 2] += 1
    for owner in range(count):
        bounds[owner + 2] += bounds[owner + 1]
    for index in range(len(ids)):
        owner = moves[index]
        moves[index] = bounds[owner + 1]
        grouped[moves[index]] = ids[index]
        bounds[owner + 1] += 1
    for index in range(len(places)):
        places[index] = moves[places[index]]


def owners(ids: np.ndarray, count: int, salt: int = 0) -> np.ndarray:
    """Which of `count` owners each id belongs to: evenly, whatever pattern the ids have."""
    found = np.empty(len(ids), np.uint16)
    _owners(ids, count, salt, found)
    return found


@kernel
def _owners(ids: Any, count: int, salt: int, found: Any) -> None:
    for index in range(len(ids)):
        found[index] = _owner(ids[index] + salt, count)


@helper
def _owner(key: Any, count: Any) -> Any:
    return np.int64(mix(key) & np.uint64(0xFFFFFFFF)) * count >> 32
