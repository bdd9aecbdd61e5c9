"""A server's part of an embedding table."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from paceline.jit.buffers import address, allocate
from paceline.kernels.dtypes import working_dtype
from paceline.kernels.embedding.hash_index import CELL, MAX_ROWS, SEGMENTS
from paceline.kernels.embedding.ids import owners
from paceline.kernels.embedding.row_moves import Part, merge_parts, take_rows
from paceline.kernels.embedding.table import GrowingTable
from paceline.kernels.optim.row_updates import update_rows
from paceline.store import protocol
from paceline.store.layout import BLOCK_BYTES, check_table_spec
from paceline.store.protocol import ID_BYTES, Key, TableHeader, TensorSpec
from paceline.store.rules import Updater
from paceline.store.server.shard import Shard
from paceline.values.memory import NOTHING
from paceline.values.recycling import fresh


class TableShard(Shard):
    """The rows of a table whose ids hash to this server. In rounds it counts as one block.

    With a `min_count` above 1, each pushed row ends in one more number: how often its id was seen.

    Args:
        is_local: Whether its only client is in this process. That client never prefetches, and may repeat
            ids in a push.
    """

    num_blocks = 1

    def __init__(self, key: Key, spec: TensorSpec, server: int, num_servers: int, is_local: bool) -> None:
        check_table_spec(spec)
        super().__init__(key, spec)
        options = spec.table_options
        assert options
        (self._width,) = spec.shape
        self._is_local = is_local
        self._optimizer: str | None = None
        self._step = 0

        # The servers' limits add up to the table's.
        max_rows = options.max_rows and (options.max_rows + num_servers - 1 - server) // num_servers
        self.table = GrowingTable(
            self._width, self.dtype, options.seed, options.scale, max_rows, options.min_count
        )
        self.row_bytes = self.table.rows.row_bytes
        self.gradient_dtype = working_dtype(self.dtype)
        self._gradient_width = self._width + 1 if options.min_count > 1 else self._width
        self.gradient_row_bytes = self._gradient_width * self.gradient_dtype.itemsize

    @property
    def value_bytes(self) -> int:
        """The memory that the rows' values and their index take."""
        return self.table.index.rows * self.row_bytes + self.table.index.nbytes

    @property
    def state_bytes(self) -> int:
        """The memory that the optimizer state takes, which lies after each row's values."""
        return self.table.index.rows * (self.table.rows.stride - self.row_bytes)

    def check_updater(self, updater: Updater | None) -> None:
        """Raise `ValueError` unless it is a built-in optimizer."""
        if updater is None or updater.custom:
            raise ValueError(f"Table {self.key!r} needs one of the built-in optimizers.")

    def check_ids(self, ids: np.ndarray) -> None:
        """Accept any ids: a table has no height."""

    def begin_sparse_step(self, updater: Updater) -> int:
        """Count one update, and return its step number for `update_rows`."""
        self._prepare_state(updater)
        self._step += 1
        return self._step

    def update_rows(self, parts: list[Part], updater: Updater, step: int) -> None:
        """Sum these (ids, gradients) in order, admit the ids, update those that have rows, and evict."""
        self._prepare_state(updater)
        table = self.table
        known_slots = None
        if self._is_local:  # Its push is one part, usually of the ids that it has just looked up.
            ids, data = parts[0]
            known_slots = table.rows_last_read(ids)
            if known_slots is not None:
                parts = [(known_slots, data)]
        merged = merge_parts(parts, self._gradient_width, self.gradient_dtype, may_repeat=self._is_local)
        gradients = merged.addresses
        if known_slots is not None:
            slots = merged.ids
        elif table.min_count == 1:
            slots = table.admit(merged.ids, None, restamps=True)
        else:
            slots = table.admit(merged.ids, self._pushed_counts(gradients), restamps=True)
            has_row = slots > 0
            slots = slots[has_row]
            gradients = gradients[has_row]
        update_rows(updater.sparse_update(step), step, self.dtype, table.rows.for_update(), slots, gradients)
        table.evict()

    def read_rows(self, ids: np.ndarray, into: memoryview) -> int:
        """Copy these rows `into` memory, and return the table's clock, for a later `Refresh`."""
        self.table.read(ids, address(into))
        return self.table.clock

    def check_change(self, change: protocol.TableChange, ids: memoryview, data: memoryview) -> None:
        """Raise `ValueError` unless the ids and the data have the sizes that the change needs."""
        match change:
            case protocol.Admit():
                fits = len(ids) % ID_BYTES == 0 and len(data) in (0, len(ids))
            case protocol.Fill():
                num_rows = int((np.frombuffer(ids, CELL)["slot"] > 0).sum())
                row_bytes = self.table.rows.stride if change.has_state else self.row_bytes
                fits = len(data) == num_rows * row_bytes
            case protocol.Clear():
                fits = change.header.states <= protocol.MAX_STATE_BUFFERS * self._width
        if not fits:
            raise ValueError(
                f"{type(change).__name__} with {len(data)} bytes does not fit table {self.key!r}."
            )

    def apply_change(
        self, change: protocol.TableChange, ids: memoryview, data: memoryview, updater: Updater | None
    ) -> None:
        """Apply a change that has been checked. `updater` is the one that a push would use now."""
        if isinstance(change, protocol.Clear):
            self._clear(change.header)
            return
        if isinstance(change, protocol.Fill) and change.has_state:
            self._fill(np.frombuffer(ids, CELL), data, has_state=True)
            return
        if self._optimizer is None and updater and not updater.custom:
            self._prepare_state(updater)  # Now, so that the first push need not move every row to make room.
        if isinstance(change, protocol.Admit):
            counts = np.frombuffer(data, np.int64) if data else None
            self.table.admit(np.frombuffer(ids, np.int64), counts, restamps=self.table.limit is not None)
        else:
            self._fill(np.frombuffer(ids, CELL), data, has_state=False)
        self.table.evict()

    def answer_query(
        self, query: protocol.TableQuery, ids: np.ndarray, _into: memoryview | None
    ) -> tuple[Any, memoryview]:
        """The result and the data of the reply to a query."""
        table = self.table
        match query:
            case protocol.Describe():
                return self._header(), NOTHING
            case protocol.ListIds():
                listed = np.ascontiguousarray(table.index.cells(query.segment % SEGMENTS)["id"])
                is_in_part = owners(listed, query.parts, salt=1) == query.part
                return None, listed[is_in_part].view(np.uint8).data
            case protocol.Dump():
                return None, self._cells_and_rows(table.index.find(ids))
            case protocol.Refresh():
                positions = table.changed(ids, query.since)
                data = allocate(positions.nbytes + len(positions) * self.row_bytes)
                data[: positions.nbytes] = positions.view(np.uint8).data
                self.read_rows(ids[positions], data[positions.nbytes :])
                return None, data

    def dump(self) -> Iterator[Any]:
        """The header and the clock, and then (cells, rows) in pieces."""
        yield msgspec.to_builtins(self._header()), self.table.clock
        piece_rows = max(1, BLOCK_BYTES // self.table.rows.stride)
        for segment in range(SEGMENTS):
            cells = self.table.index.cells(segment)
            for start in range(0, len(cells), piece_rows):
                piece = cells[start : start + piece_rows]
                data = np.asarray(self._cells_and_rows(piece))
                yield data[: piece.nbytes], data[piece.nbytes :]

    def restore(self, pieces: Iterator[Any]) -> None:
        """Fill a new shard from what `dump` gave, using up `pieces`."""
        header, self.table.clock = next(pieces)
        self._clear(msgspec.convert(header, TableHeader))
        for cells, rows in pieces:
            self._fill(cells.view(CELL), rows.data, has_state=True)

    def _pushed_counts(self, gradients: np.ndarray) -> np.ndarray:
        """How often each id was seen: the last number of the gradient row at each of these addresses."""
        itemsize = self.gradient_dtype.itemsize
        counts = np.empty(len(gradients), self.table.rows.number)
        take_rows(counts.ctypes.data, self._width * itemsize, 1, itemsize, gradients)
        return counts.astype(np.int64)

    def _header(self) -> TableHeader:
        table = self.table
        return TableHeader(
            rows=table.index.rows,
            candidates=table.index.candidates,
            seed=table.seed,
            scale=table.scale,
            optimizer=self._optimizer,
            states=table.rows.states,
            initial=table.initial,
            step=self._step,
        )

    def _clear(self, header: TableHeader) -> None:
        self._optimizer = header.optimizer
        self._step = header.step
        table = self.table
        table.seed = header.seed
        table.scale = header.scale
        table.initial = header.initial
        table.clear()
        table.lay_out(header.states, 0)

    def _cells_and_rows(self, cells: np.ndarray) -> memoryview:
        """These cells and then their rows, as `Fill` takes them. It overwrites `cells`."""
        rows = self.table.rows
        slots = cells["slot"][cells["slot"] > 0].astype(np.int64)
        cells["stamp"] = self.table.ages(cells)
        cells["slot"] = np.minimum(cells["slot"], 1)
        data = fresh(cells.nbytes + len(slots) * rows.stride)
        data[: cells.nbytes] = cells.view(np.uint8).data
        take_rows(address(data) + cells.nbytes, rows.address, rows.stride, rows.stride, slots)
        return data

    def _fill(self, cells: np.ndarray, data: memoryview, has_state: bool) -> None:
        """Enter these cells, and set the rows of those with one. A candidate's slot is minus its count."""
        table = self.table
        has_row = cells["slot"] > 0
        counts = np.where(has_row, MAX_ROWS + 1, -cells["slot"].astype(np.int64))
        if not has_state:
            table.clock += 1
        slots = table.place(np.ascontiguousarray(cells["id"]), counts, cells["stamp"])[has_row]
        if not has_state:
            table.rows.state()[slots] = table.initial
        nbytes = table.rows.stride if has_state else self.row_bytes
        table.rows.bytes()[slots, :nbytes] = np.frombuffer(data, np.uint8).reshape(len(slots), nbytes)

    def _prepare_state(self, updater: Updater) -> None:
        """Start afresh for another optimizer. Other settings of the same one go on with its state."""
        table = self.table
        state_width = 1 if updater.update_rule.is_rowwise else updater.num_buffers * self._width
        table.initial = updater.initial_state
        if updater.name != self._optimizer:
            table.lay_out(state_width, 0)
            self._optimizer = updater.name
            self._step = 0
        elif state_width > table.rows.states:
            table.lay_out(state_width, table.rows.states)
