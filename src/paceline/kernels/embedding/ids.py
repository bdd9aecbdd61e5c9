"""Hashing ids, removing repeats and assigning ids to their owners, all in linear time.

Every array of ids here is contiguous int64.
"""

from typing import Any

import numpy as np

from paceline.jit.compile import helper, kernel
from paceline.jit.pointers import at


@helper
def hash64(word: Any) -> Any:
    """SplitMix64's finaliser: a one-to-one map of 64 bits in which each input bit affects all the others.

    Stored tables depend on it, both for which server holds an id and for a row's initial values.
    """
    bits = np.uint64(word)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def unique(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids in order of first appearance, and the inverse: each id's index among them."""
    distinct = np.empty(len(ids) + 1, np.int64)
    inverse = np.empty_like(ids)
    buckets = np.zeros(1 << (3 * len(ids)).bit_length(), np.uint32)
    count = _unique(ids, distinct, inverse, buckets.ctypes.data, len(buckets) - 1)
    return distinct[1 : 1 + count], inverse


@kernel
def _unique(ids: Any, distinct: Any, inverse: Any, buckets: int, mask: int) -> int:
    """Linear probing, where a bucket is 0 or an index into `distinct`, from 1. Returns how many are distinct.

    The CPU cannot predict whether an id is new, so no branch depends on that.
    """
    numbers = at(buckets, np.uint32)
    count = 0
    for index in range(len(ids)):
        key = ids[index]
        bucket = np.int64(hash64(key) >> np.uint64(1)) & mask
        # While the bucket is in use and holds another id, as one test.
        while min(np.uint64(numbers[bucket]), np.uint64(distinct[numbers[bucket]] ^ key)):
            bucket = (bucket + 1) & mask
        is_new = numbers[bucket] == 0
        distinct[count + 1] = key
        count += is_new
        numbers[bucket] += count * is_new
        inverse[index] = numbers[bucket] - 1
    return count


def regroup(ids: np.ndarray, places: np.ndarray, count: int) -> tuple[np.ndarray, list[int]]:
    """Sort ids by their owner, stably.

    Args:
        ids: The ids.
        places: Indices into `ids`. They are changed in place to index the same ids in the result.
        count: The number of owners.

    Returns:
        The sorted ids, and `count + 1` offsets: owner k has the ids from offset k up to offset k + 1.
    """
    grouped = np.empty_like(ids)
    offsets = np.zeros(count + 2, np.int64)
    _regroup(ids, places, grouped, np.empty_like(ids), offsets)
    return grouped, offsets[:-1].tolist()


@kernel
def _regroup(ids: Any, places: Any, grouped: Any, destinations: Any, offsets: Any) -> None:
    """A counting sort. `destinations` first holds each id's owner, and then its index in `grouped`."""
    count = len(offsets) - 2
    for index in range(len(ids)):
        destinations[index] = _owner(ids[index], count)
        offsets[destinations[index] + 2] += 1
    for owner in range(count):
        offsets[owner + 2] += offsets[owner + 1]
    for index in range(len(ids)):
        owner = destinations[index]
        destinations[index] = offsets[owner + 1]
        grouped[destinations[index]] = ids[index]
        offsets[owner + 1] += 1
    for index in range(len(places)):
        places[index] = destinations[places[index]]


def owners(ids: np.ndarray, count: int, salt: int = 0) -> np.ndarray:
    """Which of `count` owners each id belongs to: evenly, whatever pattern the ids have.

    Another `salt` gives an independent assignment.
    """
    result = np.empty(len(ids), np.uint16)
    _owners(ids, count, salt, result)
    return result


@kernel
def _owners(ids: Any, count: int, salt: int, result: Any) -> None:
    for index in range(len(ids)):
        result[index] = _owner(ids[index] + salt, count)


@helper
def _owner(key: Any, count: Any) -> Any:
    return np.int64(hash64(key) & np.uint64(0xFFFFFFFF)) * count >> 32
