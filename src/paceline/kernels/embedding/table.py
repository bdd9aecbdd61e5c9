"""An embedding table that grows: ids are admitted once seen often enough, and evicted when least recent."""

import numpy as np
import torch

from paceline.kernels.embedding.hash_index import CELL, MAX_ROWS, SEGMENTS, Index
from paceline.kernels.embedding.row_moves import take_rows
from paceline.kernels.embedding.table_rows import TableRows, draw_rows


class GrowingTable:
    """An id with no row reads as the row that it would start with. Ids are contiguous.

    `clock` counts changes, and a cell's stamp is its low bits at the id's last one. `limit` bounds the rows,
    and also the candidates that are being counted.
    """

    def __init__(
        self, width: int, dtype: torch.dtype, seed: int, scale: float, limit: int | None, min_count: int
    ) -> None:
        self.seed, self.scale, self.limit, self.min_count = seed, scale, limit, min_count
        self.index, self.rows, self.initial = Index(), TableRows(width, dtype, 0), 0.0
        self.clock = self._evicted_at = self._written_at = 0
        self._victims = {True: np.zeros(0, CELL), False: np.zeros(0, CELL)}  # Rows, and candidates.
        self._found: tuple[bytes, np.ndarray] | None = None  # Ids and their rows, until the index changes.

    def read(self, ids: np.ndarray, target: int) -> bool:
        """Returns whether all have a row."""
        rows, slots = self.rows, self.index.rows_of(ids)
        take_rows(target, rows.address, rows.stride, rows.row_bytes, slots)
        self._found = ids.tobytes(), slots
        if np.count_nonzero(slots) == len(slots):
            return True
        places = np.flatnonzero(slots == 0)
        draw_rows(target, rows.row_bytes, places, ids[places], rows, self.seed, self.scale)
        return False

    def rows_last_read(self, ids: np.ndarray) -> np.ndarray | None:
        """The rows of the ids that were just read, if all have one and no stamp or count is needed."""
        if self._found and self.limit is None and self.min_count == 1 and self._found[0] == ids.tobytes():
            return self._found[1] if np.count_nonzero(self._found[1]) == len(ids) else None
        return None

    def changed(self, ids: np.ndarray, since: int) -> np.ndarray:
        """The places of the ids that may read otherwise than when the clock showed `since`."""
        if self._written_at > since or not 0 <= self.clock - since < 1 << 31:
            return np.arange(len(ids))
        cells = self.index.find(ids)
        is_newer = self.ages(cells) < self.clock - since
        return np.flatnonzero(np.where(cells["slot"] > 0, is_newer, self._evicted_at > since))

    def ages(self, cells: np.ndarray) -> np.ndarray:
        return np.uint32(self.clock & 0xFFFFFFFF) - cells["stamp"]

    def admit(self, ids: np.ndarray, counts: np.ndarray | None, restamps: bool) -> np.ndarray:
        """Count the ids, and return each one's row or 0. Call `evict` once the rows have been used."""
        self.clock += 1
        slots, fresh = self._enter(ids, counts, np.array([self.clock & 0xFFFFFFFF], np.uint32), restamps)
        self._begin(slots[fresh], ids[fresh])
        return slots

    def place(self, ids: np.ndarray, counts: np.ndarray, ages: np.ndarray) -> np.ndarray:
        """`admit`, where the rows of counts past `MAX_ROWS` are about to be written.

        It leaves their ages comparable between calls.
        """
        self._written_at = self.clock + 1
        self._victims = {kind: victims[:0] for kind, victims in self._victims.items()}
        slots, fresh = self._enter(ids, counts, np.uint32(self.clock & 0xFFFFFFFF) - ages, restamps=True)
        promoted = fresh[counts[fresh] <= MAX_ROWS]
        self._begin(slots[promoted], ids[promoted])
        return slots

    def clear(self) -> None:
        self.index, self.rows = Index(), TableRows(self.rows.width, self.rows.dtype, self.rows.states)
        self.place(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.uint32))

    def lay_out(self, states: int, kept: int) -> None:
        """Give rows this many numbers of state, of which all but the first `kept` start afresh."""
        old, count = self.rows, self.index.last_row + 1
        if states != old.states:
            self.rows = TableRows(old.width, old.dtype, states)
            self.rows.reserve(count)
            nbytes = old.state_offset + kept * old.working.itemsize
            self.rows.bytes()[:count, :nbytes] = old.bytes()[:count, :nbytes]
        self.rows.state()[:count, kept:] = self.initial

    def evict(self) -> None:
        """The least recent go, and among equals the lowest ids: a replay evicts the same."""
        for is_row in () if self.limit is None else (True, False):
            while (excess := (self.index.rows if is_row else self.index.candidates) - (self.limit or 0)) > 0:
                if not len(victims := self._victims[is_row]):
                    victims = self._oldest(is_row, excess)
                self._victims[is_row] = victims[self.index.remove(victims, excess) :]
                self._evicted_at, self._found = self.clock, None

    def _enter(
        self, ids: np.ndarray, counts: np.ndarray | None, stamps: np.ndarray, restamps: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        self._found = None
        self.rows.reserve(self.index.last_row + 1 + len(ids))
        return self.index.enter(ids, counts, self.min_count, stamps, restamps)

    def _begin(self, slots: np.ndarray, ids: np.ndarray) -> None:
        if len(slots):
            rows = self.rows
            draw_rows(rows.address, rows.stride, slots, ids, rows, self.seed, self.scale)
            if rows.states:
                rows.state()[slots] = self.initial

    def _oldest(self, is_row: bool, count: int) -> np.ndarray:
        """At least an eighth of them, so that the search costs each eviction little."""
        segments = map(self.index.cells, range(SEGMENTS))
        cells = np.concatenate([each.compress((each["slot"] > 0) == is_row) for each in segments])
        ages, count = self.ages(cells), max(count, len(cells) // 8)
        cells = cells.compress(ages >= np.partition(ages, -count)[-count])
        cells = cells.take(cells["id"].argsort())
        keys = (~self.ages(cells)).astype(np.uint64) << 32 | np.arange(len(cells), dtype=np.uint64)
        return cells.take(np.sort(keys).astype(np.uint32))
