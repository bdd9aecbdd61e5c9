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
    distinct, places = np.empty_like(ids), np.empty_like(ids)
    table = np.zeros(1 << (3 * len(ids)).bit_length(), np.uint32)
    return distinct[: _unique(ids, distinct, places, table.ctypes.data, len(table) - 1)], places


@kernel
def _unique(ids: Any, distinct: Any, places: Any, table: int, mask: int) -> int:
    numbers, count = at(table, np.uint32), 0
    for index in range(len(ids)):
        cell = np.int64(mix(ids[index]) >> np.uint64(1)) & mask
        while numbers[cell] and distinct[numbers[cell] - 1] != ids[index]:
            cell = (cell + 1) & mask
        if not numbers[cell]:
            distinct[count] = ids[index]
            count += 1
            numbers[cell] = count
        places[index] = numbers[cell] - 1
    return count


def regroup(owners: np.ndarray, count: int) -> tuple[np.ndarray, list[int]]:
    """The order that brings together what belongs to each of `count` owners, and where each one's begins."""
    bounds = [0, *np.bincount(owners, minlength=count).cumsum().tolist()]
    return owners.argsort(kind="stable"), bounds


def owners(ids: np.ndarray, count: int, salt: int = 0) -> np.ndarray:
    """Which of `count` owners each id belongs to: evenly, whatever pattern the ids have."""
    found = np.empty(len(ids), np.uint16)
    _owners(ids, count, salt, found)
    return found


@kernel
def _owners(ids: Any, count: int, salt: int, found: Any) -> None:
    for index in range(len(ids)):
        found[index] = np.int64(mix(ids[index] + salt) & np.uint64(0xFFFFFFFF)) * count >> 32
