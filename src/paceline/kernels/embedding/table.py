"""An embedding table that grows: ids are admitted once seen often enough, and evicted when least recent."""

from typing import NamedTuple

import numpy as np
import torch

from paceline.kernels.embedding.hash_index import CELL, MAX_ROWS, SEGMENTS, Index
from paceline.kernels.embedding.row_moves import take_rows
from paceline.kernels.embedding.table_rows import TableRows, write_initial_rows

_STAMP_MASK = 0xFFFFFFFF  # A cell's stamp is the low 32 bits of the clock.
_MAX_AGE = 1 << 31  # Stamps wrap around, so greater differences of time cannot be told.


class _LastRead(NamedTuple):
    """The ids of the latest `read`, and their slots."""

    ids: bytes
    slots: np.ndarray


class GrowingTable:
    """The rows that one process holds of an embedding table, with their index.

    An id that has no row reads as the row that it would start with. A *slot* is the number of an id's row, or
    0 for none. Every array of ids is contiguous int64.

    Attributes:
        seed: With an id, it determines the initial values of a row.
        scale: Initial values are uniform within plus and minus this.
        limit: The most rows, and also the most candidates: ids that are counted but have no row yet.
        min_count: How often an id must be seen to get a row.
        index: The map from ids to slots.
        rows: The values and the optimizer state.
        initial: The value that a new row's optimizer state is filled with.
        clock: A count of changes. Each id is stamped with the time of its last one.
    """

    def __init__(
        self, width: int, dtype: torch.dtype, seed: int, scale: float, limit: int | None, min_count: int
    ) -> None:
        self.seed = seed
        self.scale = scale
        self.limit = limit
        self.min_count = min_count
        self.index = Index()
        self.rows = TableRows(width, dtype, 0)
        self.initial = 0.0
        self.clock = 0
        self._evicted_at = 0
        self._placed_at = 0
        self._last_read: _LastRead | None = None  # Valid until the index changes.
        # The queues of the cells that are next to be evicted. `evict` refills one when it is empty.
        self._row_victims = self._candidate_victims = np.zeros(0, CELL)

    def read(self, ids: np.ndarray, target: int) -> bool:
        """Copy the ids' values, back to back, to the address `target`. Returns whether all have a row."""
        rows = self.rows
        slots = self.index.rows_of(ids)
        take_rows(target, rows.address, rows.stride, rows.row_bytes, slots)
        self._last_read = _LastRead(ids.tobytes(), slots)
        if np.count_nonzero(slots) == len(slots):
            return True
        missing = np.flatnonzero(slots == 0)
        write_initial_rows(target, rows.row_bytes, missing, ids[missing], rows, self.seed, self.scale)
        return False

    def rows_last_read(self, ids: np.ndarray) -> np.ndarray | None:
        """The slots of the ids that were just read, which saves an update its `admit`.

        It is None for other ids, if any has no row, or if the table needs stamps or counts.
        """
        last = self._last_read
        if last is None or self.limit is not None or self.min_count != 1 or last.ids != ids.tobytes():
            return None
        return last.slots if np.count_nonzero(last.slots) == len(ids) else None

    def changed(self, ids: np.ndarray, since: int) -> np.ndarray:
        """The indices of the ids whose values may have changed since the clock showed `since`."""
        if self._placed_at > since or not 0 <= self.clock - since < _MAX_AGE:
            return np.arange(len(ids))
        cells = self.index.find(ids)
        is_newer = self.ages(cells) < self.clock - since
        return np.flatnonzero(np.where(cells["slot"] > 0, is_newer, self._evicted_at > since))

    def ages(self, cells: np.ndarray) -> np.ndarray:
        """How far the clock has gone since each cell was stamped."""
        return np.uint32(self.clock & _STAMP_MASK) - cells["stamp"]

    def admit(self, ids: np.ndarray, counts: np.ndarray | None, restamps: bool) -> np.ndarray:
        """Count the ids, give initial rows to those seen often enough, and return each one's slot.

        Call `evict` once the rows have been used. See `Index.enter` for the arguments.
        """
        self.clock += 1
        slots, new = self._enter(ids, counts, np.array([self.clock & _STAMP_MASK], np.uint32), restamps)
        self._initialize(slots[new], ids[new])
        return slots

    def place(self, ids: np.ndarray, counts: np.ndarray, ages: np.ndarray) -> np.ndarray:
        """Enter ids that are being loaded, with their ages, and return each one's slot.

        A count above `MAX_ROWS` marks an id whose row the caller is about to write. The clock stands still,
        so the ages of several calls stay comparable.
        """
        self._placed_at = self.clock + 1
        self._forget_victims()
        slots, new = self._enter(ids, counts, np.uint32(self.clock & _STAMP_MASK) - ages, restamps=True)
        promoted = new[counts[new] <= MAX_ROWS]
        self._initialize(slots[promoted], ids[promoted])
        return slots

    def clear(self) -> None:
        """Remove all ids."""
        self.index = Index()
        self.rows = TableRows(self.rows.width, self.rows.dtype, self.rows.states)
        self._placed_at = self.clock + 1
        self._last_read = None
        self._forget_victims()

    def lay_out(self, states: int, kept: int) -> None:
        """Give each row `states` elements of optimizer state. All but the first `kept` are reset."""
        old = self.rows
        count = self.index.last_row + 1
        if states != old.states:
            self.rows = TableRows(old.width, old.dtype, states)
            self.rows.reserve(count)
            nbytes = old.state_offset + kept * old.working.itemsize
            self.rows.bytes()[:count, :nbytes] = old.bytes()[:count, :nbytes]
        self.rows.state()[:count, kept:] = self.initial

    def evict(self) -> None:
        """Remove the rows, and the candidates, that exceed `limit`.

        The least recent go first, and among equals the lowest ids, so replaying a journal evicts the same.
        """
        if self.limit is None:
            return
        while (excess := self.index.rows - self.limit) > 0:
            self._row_victims = self._remove(self._row_victims, excess, has_row=True)
        while (excess := self.index.candidates - self.limit) > 0:
            self._candidate_victims = self._remove(self._candidate_victims, excess, has_row=False)

    def _forget_victims(self) -> None:
        self._row_victims = self._candidate_victims = np.zeros(0, CELL)

    def _remove(self, victims: np.ndarray, count: int, has_row: bool) -> np.ndarray:
        """Remove up to `count` ids from the front of a queue of victims, and return the rest of the queue."""
        if not len(victims):
            victims = self._oldest(count, has_row)
        self._evicted_at = self.clock
        self._last_read = None
        return victims[self.index.remove(victims, count) :]

    def _oldest(self, count: int, has_row: bool) -> np.ndarray:
        """The cells of the `count` oldest rows or candidates, in the order of eviction.

        It gives at least an eighth of them, so that the search costs each eviction little.
        """
        segments = map(self.index.cells, range(SEGMENTS))
        cells = np.concatenate([each.compress((each["slot"] > 0) == has_row) for each in segments])
        ages = self.ages(cells)
        count = max(count, len(cells) // 8)
        cells = cells.compress(ages >= np.partition(ages, -count)[-count])
        cells = cells.take(cells["id"].argsort())
        # A stable sort by falling age: the high half of a key is the age inverted, and the low its index.
        keys = (~self.ages(cells)).astype(np.uint64) << 32 | np.arange(len(cells), dtype=np.uint64)
        return cells.take(np.sort(keys).astype(np.uint32))

    def _enter(
        self, ids: np.ndarray, counts: np.ndarray | None, stamps: np.ndarray, restamps: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        self._last_read = None
        self.rows.reserve(self.index.last_row + 1 + len(ids))
        return self.index.enter(ids, counts, self.min_count, stamps, restamps)

    def _initialize(self, slots: np.ndarray, ids: np.ndarray) -> None:
        """Give new rows their initial values and state."""
        if len(slots):
            rows = self.rows
            write_initial_rows(rows.address, rows.stride, slots, ids, rows, self.seed, self.scale)
            if rows.states:
                rows.state()[slots] = self.initial
