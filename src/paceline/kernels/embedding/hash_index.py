"""A hash map from any int64 id to the number of its row. No two ids share a row.

The map is cut into segments, each with linear probing. They grow one at a time and their sizes are staggered,
so no call rehashes more than a small part of the map. A probe starts at the beginning of a cache line, and
compares its four cells at once.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from paceline.jit.buffers import allocate
from paceline.jit.compile import helper, kernel
from paceline.jit.emitter import INT32, Emitter, vector_intrinsic
from paceline.jit.pointers import at
from paceline.jit.prefetch import prefetch_l1
from paceline.jit.target import CACHE_LINE
from paceline.kernels.embedding.ids import hash64

# One entry of the map. Cells are also sent and stored, so this layout is fixed.
# - `slot` is 0 if the cell is empty, and a row's number if it is positive. If it is negative, the id is a
#   *candidate*, which has no row yet, and has been seen `-slot` times.
# - `stamp` is the caller's time of the id's last change.
CELL = np.dtype([("id", np.int64), ("slot", np.int32), ("stamp", np.uint32)])
SEGMENTS = 32
MAX_ROWS = 2**31 - 2

_CELL_BYTES = CELL.itemsize
_LINE_CELLS = 4  # The cells in a cache line.
_ID, _PAYLOAD = 0, 1  # A cell as two int64. The payload is the slot and the stamp, and is 0 if it is empty.
_SLOT, _STAMP = 2, 3  # A cell as four 32-bit words.

_SEGMENT_SHIFT = 64 - 5  # The top five bits of an id's hash choose its segment.
_INITIAL_CAPACITY = 32  # The cells of the smallest segment.
_GROWTH = 1.5
_AHEAD = 32  # A cell is prefetched this many ids early.

# The columns of `directory`, which has a row for each segment. `_ROOM` is how many more ids it may take.
_ADDRESS, _CAPACITY, _SALT, _ROOM = range(4)
# The elements of `totals`: rows, candidates, row numbers that are free, and rows made by the current call.
_ROWS, _CANDIDATES, _FREE, _NEW = range(4)


class Index:
    """The hash map of one table. Rows are numbered from 1, and the numbers of removed ones are used again.

    Every array of ids is contiguous int64.
    """

    def __init__(self) -> None:
        self._segments = [np.zeros(0, CELL)] * SEGMENTS
        self._directory = np.zeros((SEGMENTS, 4), np.int64)
        self._totals = np.zeros(4, np.int64)
        self._free_rows = np.zeros(0, np.int32)  # A stack.
        for number in range(SEGMENTS):
            self._resize(number, int(_INITIAL_CAPACITY * _GROWTH ** (number / SEGMENTS)))

    @property
    def rows(self) -> int:
        """The number of ids that have a row."""
        return int(self._totals[_ROWS])

    @property
    def candidates(self) -> int:
        """The number of ids that are being counted, and have no row yet."""
        return int(self._totals[_CANDIDATES])

    @property
    def last_row(self) -> int:
        """The highest row number that has been given out."""
        return int(self._totals[_ROWS] + self._totals[_FREE])

    @property
    def nbytes(self) -> int:
        """The memory of all cells, empty ones included."""
        return sum(segment.nbytes for segment in self._segments)

    def cells(self, segment: int) -> np.ndarray:
        """A copy of the cells of a segment that are not empty."""
        cells = self._segments[segment]
        return cells.compress(cells["slot"] != 0)  # Far quicker than indexing, for records.

    def find(self, ids: np.ndarray) -> np.ndarray:
        """A copy of each id's cell. An unknown id has the slot 0."""
        cells = np.empty(len(ids), CELL)
        _find(self._directory, ids.ctypes.data, len(ids), cells.ctypes.data)
        return cells

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        """Each id's row, or 0 if it has none."""
        rows = np.empty(len(ids), np.int64)
        _find_rows(self._directory, ids.ctypes.data, rows, np.empty(len(ids), np.int64))
        return rows

    def enter(
        self, ids: np.ndarray, counts: np.ndarray | None, min_count: int, stamps: np.ndarray, restamps: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Count occurrences of ids, and give a row to each that has now been seen `min_count` times.

        Args:
            ids: The ids.
            counts: What to add to each id's count, as int64. None means 1.
            min_count: The count at which an id gets a row.
            stamps: One uint32 stamp for all the ids, or one for each.
            restamps: Whether the ids that already have a row get their stamp too.

        Returns:
            Each id's row or 0, and the indices into `ids` of those whose rows are new.
        """
        if self.rows + len(ids) > MAX_ROWS:
            raise MemoryError(f"A table holds at most {MAX_ROWS} rows on each server.")
        rows = np.empty(len(ids), np.int64)
        new = np.empty(len(ids), np.int64)
        counts_address = 0 if counts is None else counts.ctypes.data
        request = ids.ctypes.data, len(ids), counts_address, min_count, stamps, restamps
        self._totals[_NEW] = 0
        done = 0
        while True:
            done, full = _enter(self._directory, self._totals, self._free_rows, done, *request, rows, new)
            if full < 0:
                return rows, new[: self._totals[_NEW]]
            self._resize(full, int(len(self._segments[full]) * _GROWTH))

    def remove(self, cells: np.ndarray, limit: int) -> int:
        """Remove the ids of these copies of cells, in order, until `limit` are gone.

        An id whose cell has changed since it was copied stays. Returns how many of `cells` were looked at.
        """
        needed = self._totals[_FREE] + limit
        if len(self._free_rows) < needed:
            self._free_rows = np.resize(self._free_rows, 2 * needed)
        return _remove(self._directory, self._totals, self._free_rows, cells.ctypes.data, len(cells), limit)

    def _resize(self, number: int, capacity: int) -> None:
        capacity += -capacity % _LINE_CELLS
        old = self._segments[number]
        new = np.frombuffer(allocate(capacity * _CELL_BYTES, zeroed=True), CELL)
        self._directory[number, _ADDRESS] = new.ctypes.data
        self._directory[number, _CAPACITY] = capacity
        _rehash(self._directory, number, old.ctypes.data, len(old))
        self._segments[number] = new


@vector_intrinsic(types.int64, types.int64, types.int64)
def _search_line(emit: Emitter, address: ir.Value, key: ir.Value) -> ir.Value:
    """The index of the first cell in a cache line that has this id or is empty, or else `_LINE_CELLS`."""
    builder = emit.builder
    int64 = key.type
    line_type = ir.VectorType(int64, 2 * _LINE_CELLS)
    wanted = line_type(None)  # The key in the lanes of the ids, and 0 in those of the payloads.
    for cell in range(_LINE_CELLS):
        wanted = builder.insert_element(wanted, key, INT32(2 * cell + _ID))
    matches = builder.icmp_signed("==", builder.load(emit.pointer(address, line_type), align=8), wanted)
    lane = builder.cttz(builder.bitcast(matches, ir.IntType(2 * _LINE_CELLS)), cgutils.false_bit)
    return builder.lshr(builder.zext(lane, int64), int64(1))


@helper
def _segment(key: Any) -> Any:
    return np.int64(hash64(key) >> np.uint64(_SEGMENT_SHIFT))


@helper
def _home(directory: Any, key: Any) -> Any:
    """The index in its segment of the cell where the probe for a key starts.

    The salt differs by capacity, or ids listed from one map would crowd into one end of a smaller one.
    """
    lines = np.uint64(directory[_segment(key), _CAPACITY] >> 2)
    salt = np.uint64(directory[_segment(key), _SALT])
    return _LINE_CELLS * np.int64((((hash64(key) * salt) >> np.uint64(32)) * lines) >> np.uint64(32))


@helper
def _home_address(directory: Any, key: Any) -> Any:
    return directory[_segment(key), _ADDRESS] + _CELL_BYTES * _home(directory, key)


@helper
def _probe(directory: Any, key: Any) -> Any:
    """The address of the key's cell, or of the empty one where it belongs."""
    start = directory[_segment(key), _ADDRESS]
    line = _home(directory, key)
    within = _search_line(start + _CELL_BYTES * line, key)
    while within == _LINE_CELLS:
        line = line + _LINE_CELLS if line + _LINE_CELLS < directory[_segment(key), _CAPACITY] else 0
        within = _search_line(start + _CELL_BYTES * line, key)
    return start + _CELL_BYTES * (line + within)


@helper
def _probe_and_prefetch(directory: Any, keys: Any, stride: Any, index: Any, count: Any) -> Any:
    """`_probe` for one of `count` keys, which lie `stride` int64 apart. It prefetches for a later one."""
    ahead = _home_address(directory, at(keys, np.int64)[stride * min(index + _AHEAD, count - 1)])
    prefetch_l1(ahead)
    prefetch_l1(ahead + CACHE_LINE)
    return _probe(directory, at(keys, np.int64)[stride * index])


@helper
def _slot(cell: Any) -> Any:
    return at(cell, np.int32)[_SLOT]


@helper
def _copy_cell(target: Any, source: Any) -> None:
    key = at(source, np.int64)[_ID]
    payload = at(source, np.int64)[_PAYLOAD]
    at(target, np.int64)[_ID] = key
    at(target, np.int64)[_PAYLOAD] = payload


@kernel
def _find(directory: Any, ids: int, count: int, copies: int) -> None:
    for i in range(count):
        cell = _probe_and_prefetch(directory, ids, 1, i, count)
        at(copies, np.int64)[2 * i + _PAYLOAD] = at(cell, np.int64)[_PAYLOAD]
        at(copies, np.int64)[2 * i + _ID] = at(ids, np.int64)[i]


@kernel
def _find_rows(directory: Any, ids: int, rows: Any, deferred: Any) -> None:
    """The few ids that are not in their first cache line are deferred, so that no branch waits for memory."""
    keys = at(ids, np.int64)
    last = len(rows) - 1
    count = 0
    for i in range(len(rows)):
        rows[i] = _home_address(directory, keys[i])
    for i in range(len(rows)):
        prefetch_l1(rows[min(i + 2 * _AHEAD, last)])
        within = _search_line(rows[i], keys[i])
        rows[i] = max(_slot(rows[i] + _CELL_BYTES * (within & (_LINE_CELLS - 1))), 0)
        deferred[count] = i
        count += within >> 2  # 1 if the line had no match.
    for i in range(count):
        prefetch_l1(_home_address(directory, keys[deferred[min(i + _AHEAD, count - 1)]]) + CACHE_LINE)
        rows[deferred[i]] = max(_slot(_probe(directory, keys[deferred[i]])), 0)


@kernel
def _enter(directory: Any, totals: Any, free_rows: Any, start: int, *arguments: Any) -> tuple[int, int]:
    """`Index.enter` from id `start` on. Returns how far it came, and the segment that must grow, or -1."""
    ids, count, counts, min_count, stamps, restamps, rows, new = arguments
    for i in range(start, count):
        cell = _probe_and_prefetch(directory, ids, 1, i, count)
        key = at(ids, np.int64)[i]
        slot = np.int64(_slot(cell))
        seen = (at(counts, np.int64)[i] if counts else 1) - slot
        if (slot > 0 and restamps) or (slot <= 0 and seen > 0):
            if slot == 0:
                if directory[_segment(key), _ROOM] == 0:
                    return i, _segment(key)
                directory[_segment(key), _ROOM] -= 1
                totals[_CANDIDATES] += 1
            if slot <= 0 and seen < min_count:
                slot = -seen
            elif slot <= 0:
                totals[_CANDIDATES] -= 1
                totals[_ROWS] += 1
                slot = np.int64(free_rows[totals[_FREE] - 1]) if totals[_FREE] else totals[_ROWS]
                totals[_FREE] = max(totals[_FREE] - 1, 0)
                new[totals[_NEW]] = i
                totals[_NEW] += 1
            at(cell, np.int64)[_ID] = key
            at(cell, np.int32)[_SLOT] = slot
            at(cell, np.uint32)[_STAMP] = stamps[min(i, len(stamps) - 1)]
        rows[i] = max(slot, 0)
    return count, -1


@kernel
def _remove(directory: Any, totals: Any, free_rows: Any, copies: int, count: int, limit: int) -> int:
    for i in range(count):
        if limit == 0:
            return i
        cell = _probe_and_prefetch(directory, copies, 2, i, count)
        segment = _segment(at(copies, np.int64)[2 * i + _ID])
        if at(cell, np.int64)[_PAYLOAD] != at(copies, np.int64)[2 * i + _PAYLOAD]:
            continue
        limit -= 1
        directory[segment, _ROOM] += 1
        if _slot(cell) > 0:
            free_rows[totals[_FREE]] = _slot(cell)
            totals[_FREE] += 1
            totals[_ROWS] -= 1
        else:
            totals[_CANDIDATES] -= 1
        _shift_back(directory, segment, (cell - directory[segment, _ADDRESS]) // _CELL_BYTES)
    return count


@helper
def _shift_back(directory: Any, segment: Any, hole: Any) -> None:
    """Empty the cell at index `hole`, moving back the cells that probed past it: this needs no tombstones."""
    start = directory[segment, _ADDRESS]
    capacity = directory[segment, _CAPACITY]
    index = hole + 1 if hole + 1 < capacity else 0
    while at(start, np.int32)[4 * index + _SLOT] != 0:
        home = _home(directory, at(start, np.int64)[2 * index + _ID])
        past_home = index - home + capacity * (home > index)
        past_hole = index - hole + capacity * (hole > index)
        if past_home >= past_hole:
            _copy_cell(start + _CELL_BYTES * hole, start + _CELL_BYTES * index)
            hole = index
        index = index + 1 if index + 1 < capacity else 0
    at(start, np.int64)[2 * hole + _PAYLOAD] = 0


@kernel
def _rehash(directory: Any, segment: int, old: int, count: int) -> None:
    """Fill an empty segment from the `count` cells of its old memory."""
    capacity = directory[segment, _CAPACITY]
    directory[segment, _SALT] = np.int64(hash64(capacity)) | 1
    directory[segment, _ROOM] = capacity * 4 // 5  # The highest load factor.
    for index in range(count):
        if at(old, np.int32)[4 * index + _SLOT] != 0:
            _copy_cell(_probe_and_prefetch(directory, old, 2, index, count), old + _CELL_BYTES * index)
            directory[segment, _ROOM] -= 1
