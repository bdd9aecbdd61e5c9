"""A hash table from any int64 to a row's number, with no collisions.

It is cut into segments of linear probing that grow one at a time, and their sizes are staggered, so that no
call moves more than a small part of it. A probe starts on a cache line, and compares its four cells at once.
"""

from typing import Any

import numpy as np

from paceline.jit.buffers import allocate
from paceline.jit.compile import helper, kernel
from paceline.jit.pointers import at
from paceline.jit.vectors import find_pair, prefetch_near
from paceline.kernels.embedding.ids import mix

# A slot is 0 in an empty cell, a row's number, or minus the count of a candidate, which has no row yet.
CELL = np.dtype([("id", np.int64), ("slot", np.int32), ("stamp", np.uint32)])
SEGMENTS, MAX_ROWS = 32, 2**31 - 2
_GROWTH, _FIRST_CELLS, _AHEAD = 1.5, 32, 32
_ADDRESS, _CELLS, _SALT, _ROOM = range(4)  # Of a segment.
_ROWS, _CANDIDATES, _FREE, _FRESH = range(4)  # Counts.


class Index:
    """Rows are numbered from 1, and the numbers of removed ones are used again."""

    def __init__(self) -> None:
        self._segments = [np.zeros(0, CELL)] * SEGMENTS
        self._table, self._counts = np.zeros((SEGMENTS, 4), np.int64), np.zeros(4, np.int64)
        self._free = np.zeros(0, np.int32)
        for number in range(SEGMENTS):
            self._resize(number, int(_FIRST_CELLS * _GROWTH ** (number / SEGMENTS)))

    @property
    def rows(self) -> int:
        return int(self._counts[_ROWS])

    @property
    def candidates(self) -> int:
        return int(self._counts[_CANDIDATES])

    @property
    def last_row(self) -> int:
        return int(self._counts[_ROWS] + self._counts[_FREE])

    @property
    def nbytes(self) -> int:
        return sum(segment.nbytes for segment in self._segments)

    def cells(self, segment: int) -> np.ndarray:
        cells = self._segments[segment]
        return cells.compress(cells["slot"] != 0)  # Far quicker than indexing, for records.

    def find(self, ids: np.ndarray) -> np.ndarray:
        """A copy of each id's cell."""
        cells = np.empty(len(ids), CELL)
        _find(self._table, ids.ctypes.data, len(ids), cells.ctypes.data)
        return cells

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        """Each id's row, or 0."""
        rows = np.empty(len(ids), np.int64)
        _find_rows(self._table, ids.ctypes.data, rows, np.empty(len(ids), np.int64))
        return rows

    def enter(
        self, ids: np.ndarray, counts: np.ndarray | None, needed: int, stamps: np.ndarray, restamps: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add to ids' counts, by default 1, and give a row to each whose count reaches the `needed` one.

        There is one stamp for all or one for each, and old rows get theirs if it `restamps`. Returns each
        id's row or 0, and the places of the ids whose rows are new.
        """
        if self.rows + len(ids) > MAX_ROWS:
            raise MemoryError(f"A table holds at most {MAX_ROWS} rows on each server.")
        rows, fresh, done = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64), 0
        given = ids.ctypes.data, len(ids), 0 if counts is None else counts.ctypes.data, needed
        self._counts[_FRESH] = 0
        while True:
            done, full = _enter(
                self._table, self._counts, self._free, done, *given, stamps, restamps, rows, fresh
            )
            if full < 0:
                return rows, fresh[: self._counts[_FRESH]]
            self._resize(full, int(len(self._segments[full]) * _GROWTH))

    def remove(self, cells: np.ndarray, wanted: int) -> int:
        """Remove the first `wanted` of these that are unchanged, and return how many were gone through."""
        if len(self._free) < (needed := self._counts[_FREE] + wanted):
            self._free = np.resize(self._free, 2 * needed)
        return _remove(self._table, self._counts, self._free, cells.ctypes.data, len(cells), wanted)

    def _resize(self, number: int, capacity: int) -> None:
        capacity += -capacity % 4
        old = self._segments[number]
        new = np.frombuffer(allocate(capacity * CELL.itemsize, zeroed=True), CELL)
        self._table[number, :_SALT] = new.ctypes.data, capacity
        _move(self._table, number, old.ctypes.data, len(old))
        self._segments[number] = new


@helper
def _segment(key: Any) -> Any:
    return np.int64(mix(key) >> np.uint64(59))


@helper
def _home(table: Any, key: Any) -> Any:
    """The salt differs by size, or ids listed from one table would crowd into one end of a smaller one."""
    lines, salt = np.uint64(table[_segment(key), _CELLS] >> 2), np.uint64(table[_segment(key), _SALT])
    return 4 * np.int64((((mix(key) * salt) >> np.uint64(32)) * lines) >> np.uint64(32))


@helper
def _line(table: Any, key: Any) -> Any:
    return table[_segment(key), _ADDRESS] + 16 * _home(table, key)


@helper
def _probe(table: Any, key: Any) -> Any:
    """The address of the key's cell, or of the empty one where it belongs."""
    start, place = table[_segment(key), _ADDRESS], _home(table, key)
    within = find_pair(start + 16 * place, key, 0)
    while within == 4:
        place = place + 4 if place + 4 < table[_segment(key), _CELLS] else 0
        within = find_pair(start + 16 * place, key, 0)
    return start + 16 * (place + within)


@helper
def _cell(table: Any, keys: Any, stride: Any, index: Any, count: Any) -> Any:
    home = _line(table, at(keys, np.int64)[stride * min(index + _AHEAD, count - 1)])
    prefetch_near(home)
    prefetch_near(home + 64)
    return _probe(table, at(keys, np.int64)[stride * index])


@helper
def _copy(target: Any, source: Any) -> None:
    at(target, np.int64)[0], at(target, np.int64)[1] = at(source, np.int64)[0], at(source, np.int64)[1]


@kernel
def _find(table: Any, ids: int, count: int, found: int) -> None:
    for i in range(count):
        at(found, np.int64)[2 * i + 1] = at(_cell(table, ids, 1, i, count), np.int64)[1]
        at(found, np.int64)[2 * i] = at(ids, np.int64)[i]


@kernel
def _find_rows(table: Any, ids: int, rows: Any, late: Any) -> None:
    """The few ids that are not on their first line are put off, so that no branch waits for memory."""
    keys, last, count = at(ids, np.int64), len(rows) - 1, 0
    for i in range(len(rows)):
        rows[i] = _line(table, keys[i])
    for i in range(len(rows)):
        prefetch_near(rows[min(i + 2 * _AHEAD, last)])
        within = find_pair(rows[i], keys[i], 0)
        rows[i], late[count] = max(at(rows[i] + 16 * (within & 3), np.int32)[2], 0), i
        count += within >> 2
    for i in range(count):
        prefetch_near(_line(table, keys[late[min(i + _AHEAD, count - 1)]]) + 64)
        rows[late[i]] = max(at(_probe(table, keys[late[i]]), np.int32)[2], 0)


@kernel
def _enter(table: Any, totals: Any, free: Any, start: int, *given: Any) -> tuple[int, int]:
    """How far it came, and the segment that must grow before it can go on, or -1."""
    ids, count, counts, needed, stamps, restamps, rows, fresh = given
    for i in range(start, count):
        cell, key = _cell(table, ids, 1, i, count), at(ids, np.int64)[i]
        slot = np.int64(at(cell, np.int32)[2])
        seen = (at(counts, np.int64)[i] if counts else 1) - slot
        if (slot > 0 and restamps) or (slot <= 0 and seen > 0):
            if slot == 0:
                if table[_segment(key), _ROOM] == 0:
                    return i, _segment(key)
                table[_segment(key), _ROOM] -= 1
                totals[_CANDIDATES] += 1
            if slot <= 0 and seen < needed:
                slot = -seen
            elif slot <= 0:
                totals[_CANDIDATES] -= 1
                totals[_ROWS] += 1
                slot = np.int64(free[totals[_FREE] - 1]) if totals[_FREE] else totals[_ROWS]
                totals[_FREE] = max(totals[_FREE] - 1, 0)
                fresh[totals[_FRESH]] = i
                totals[_FRESH] += 1
            at(cell, np.int64)[0], at(cell, np.int32)[2] = key, slot
            at(cell, np.uint32)[3] = stamps[min(i, len(stamps) - 1)]
        rows[i] = max(slot, 0)
    return count, -1


@kernel
def _remove(table: Any, totals: Any, free: Any, victims: int, count: int, wanted: int) -> int:
    for i in range(count):
        if wanted == 0:
            return i
        hole, segment = _cell(table, victims, 2, i, count), _segment(at(victims, np.int64)[2 * i])
        if at(hole, np.int64)[1] != at(victims, np.int64)[2 * i + 1]:
            continue
        wanted -= 1
        table[segment, _ROOM] += 1
        if at(hole, np.int32)[2] > 0:
            free[totals[_FREE]] = at(hole, np.int32)[2]
            totals[_FREE] += 1
            totals[_ROWS] -= 1
        else:
            totals[_CANDIDATES] -= 1
        _close(table, segment, (hole - table[segment, _ADDRESS]) // 16)
    return count


@helper
def _close(table: Any, segment: Any, hole: Any) -> None:
    """Move back the cells that probed past a hole, so that no tombstones build up."""
    start, capacity = table[segment, _ADDRESS], table[segment, _CELLS]
    place = hole + 1 if hole + 1 < capacity else 0
    while at(start, np.int32)[4 * place + 2] != 0:
        home = _home(table, at(start, np.int64)[2 * place])
        if place - home + capacity * (home > place) >= place - hole + capacity * (hole > place):
            _copy(start + 16 * hole, start + 16 * place)
            hole = place
        place = place + 1 if place + 1 < capacity else 0
    at(start, np.int64)[2 * hole + 1] = 0


@kernel
def _move(table: Any, segment: int, old: int, count: int) -> None:
    """Fill an empty segment with the cells of its old memory."""
    capacity = table[segment, _CELLS]
    table[segment, _SALT], table[segment, _ROOM] = np.int64(mix(capacity)) | 1, capacity * 4 // 5
    for place in range(count):
        if at(old, np.int32)[4 * place + 2] != 0:
            _copy(_cell(table, old, 2, place, count), old + 16 * place)
            table[segment, _ROOM] -= 1
