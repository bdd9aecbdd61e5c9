"""One server's rows of an embedding table."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from paceline.jit.buffers import address, allocate
from paceline.kernels.embedding.hash_index import CELL, MAX_ROWS, SEGMENTS
from paceline.kernels.embedding.ids import owners
from paceline.kernels.embedding.row_moves import Part, merge_parts, take_rows
from paceline.kernels.embedding.table import GrowingTable
from paceline.kernels.optim.row_updates import update_rows, working_dtype
from paceline.store import protocol
from paceline.store.layout import BLOCK_BYTES, check_table_spec, dtype_of
from paceline.store.protocol import Key, TableHeader, TensorSpec
from paceline.store.rules import Updater
from paceline.values.memory import NOTHING
from paceline.values.recycling import fresh

check_form = check_table_spec


class TableShard:
    """It takes sparse pushes and pulls as a `Shard` of one block does.

    Where ids must be counted, a pushed row has one more number: how often its id was seen. A shard that
    `is_private` has one client, in this process, who never prefetches and may repeat ids in a push.
    """

    blocks = 1

    def __init__(self, key: Key, form: TensorSpec, server: int, servers: int, is_private: bool) -> None:
        check_table_spec(form)
        assert form.growth
        self.key, self.form, self.dtype = key, form, dtype_of(form.dtype)
        growth, self._width = form.growth, form.shape[0]
        limit = growth.max_rows and (growth.max_rows + servers - 1 - server) // servers
        self.table = GrowingTable(self._width, self.dtype, growth.seed, growth.scale, limit, growth.min_count)
        self.row_bytes, self.gradient_dtype = self.table.rows.row_bytes, working_dtype(self.dtype)
        self.gradient_bytes = (self._width + (growth.min_count > 1)) * self.gradient_dtype.itemsize
        self._is_private = is_private
        self.filler: object = None
        self.pushes = self._step = 0
        self._optimizer: str | None = None

    @property
    def nbytes(self) -> tuple[int, int]:
        """Of the values and their index, and of the state."""
        rows, index = self.table.rows, self.table.index
        return index.rows * rows.row_bytes + index.nbytes, index.rows * (rows.stride - rows.row_bytes)

    def check_updater(self, updater: Updater | None) -> None:
        if updater is None or updater.custom:
            raise ValueError(f"Table {self.key!r} needs one of the built-in optimizers.")

    def check_ids(self, ids: np.ndarray) -> None:
        """Any id will do."""

    def begin_rows(self, updater: Updater) -> int:
        self._adopt(updater)
        self._step += 1
        return self._step

    def update_rows(self, parts: list[Part], updater: Updater, step: int) -> None:
        self._adopt(updater)
        table, size = self.table, self.gradient_dtype.itemsize
        width, known = (
            self.gradient_bytes // size,
            table.rows_last_read(parts[0][0]) if self._is_private else None,
        )
        parts = parts if known is None else [(known, parts[0][1])]
        ids, gradients, _sums = merge_parts(parts, width, self.gradient_dtype, may_repeat=self._is_private)
        if known is not None:
            slots = ids
        elif table.min_count == 1:
            slots = table.admit(ids, None, restamps=True)
        else:
            counts = np.empty(len(ids), table.rows.number)
            take_rows(counts.ctypes.data, self._width * size, 1, size, gradients)
            slots = table.admit(ids, counts.astype(np.int64), restamps=True)
            slots, gradients = slots[slots > 0], gradients[slots > 0]
        update_rows(updater.for_rows(step), step, self.dtype, table.rows.for_update(), slots, gradients)
        table.evict()

    def take_rows(self, ids: np.ndarray, into: memoryview) -> int:
        """Returns the time of this reading, for `Refresh`."""
        self.table.read(ids, address(into))
        return self.table.clock

    def check(self, change: protocol.TableChange, ids: memoryview, data: memoryview) -> None:
        rows = self.table.rows
        match change:
            case protocol.Admit():
                fits = len(ids) % 8 == 0 and len(data) in (0, len(ids))
            case protocol.Fill():
                count = int((np.frombuffer(ids, CELL)["slot"] > 0).sum())
                fits = len(data) == count * (rows.stride if change.has_state else rows.row_bytes)
            case protocol.Clear():
                fits = change.head.states <= protocol.MAX_PLANES * self._width
        if not fits:
            raise ValueError(
                f"{type(change).__name__} with {len(data)} bytes does not fit table {self.key!r}."
            )

    def apply(
        self, change: protocol.TableChange, ids: memoryview, data: memoryview, updater: Updater | None
    ) -> None:
        table = self.table
        if isinstance(change, protocol.Clear):
            return self._clear(change.head)
        has_state = isinstance(change, protocol.Fill) and change.has_state
        if self._optimizer is None and updater and not updater.custom and not has_state:
            self._adopt(updater)  # Rows are then laid out only once.
        if isinstance(change, protocol.Admit):
            counts = np.frombuffer(data, np.int64) if data else None
            table.admit(np.frombuffer(ids, np.int64), counts, restamps=table.limit is not None)
        else:
            self._fill(np.frombuffer(ids, CELL), data, change.has_state)
        return None if has_state else table.evict()

    def produce(
        self, query: protocol.TableQuery, ids: np.ndarray, _into: memoryview | None
    ) -> tuple[Any, memoryview]:
        table = self.table
        match query:
            case protocol.Describe():
                return self._head(), NOTHING
            case protocol.ListIds():
                held = np.ascontiguousarray(table.index.cells(query.segment % SEGMENTS)["id"])
                return None, held[owners(held, query.parts, salt=1) == query.part].view(np.uint8).data
            case protocol.Dump():
                return None, self._records(table.index.find(ids))
            case protocol.Refresh():
                places = table.changed(ids, query.since)
                data = allocate(len(places) * (8 + self.row_bytes))
                data[: places.nbytes] = places.view(np.uint8).data
                self.take_rows(ids[places], data[places.nbytes :])
                return None, data

    def dump(self) -> Iterator[Any]:
        yield msgspec.to_builtins(self._head()), self.table.clock
        count = max(1, BLOCK_BYTES // self.table.rows.stride)
        for cells in map(self.table.index.cells, range(SEGMENTS)):
            for start in range(0, len(cells), count):
                some = cells[start : start + count]
                yield tuple(np.split(np.asarray(self._records(some)), [some.nbytes]))

    def restore(self, pieces: Iterator[Any]) -> None:
        head, self.table.clock = next(pieces)
        self._clear(msgspec.convert(head, TableHeader))
        for cells, rows in pieces:
            self._fill(cells.view(CELL), rows.data, has_state=True)

    def _head(self) -> TableHeader:
        table, index = self.table, self.table.index
        state = self._optimizer, table.rows.states, table.initial, self._step
        return TableHeader(index.rows, index.candidates, table.seed, table.scale, *state)

    def _clear(self, head: TableHeader) -> None:
        table, self._optimizer, self._step = self.table, head.optimizer, head.step
        table.seed, table.scale, table.initial = head.seed, head.scale, head.initial
        table.clear()
        table.lay_out(head.states, 0)

    def _records(self, cells: np.ndarray) -> memoryview:
        """The cells and then their rows, as `Fill` takes them."""
        rows, slots = self.table.rows, cells["slot"][cells["slot"] > 0].astype(np.int64)
        cells["stamp"], cells["slot"] = self.table.ages(cells), np.minimum(cells["slot"], 1)
        data = fresh(cells.nbytes + len(slots) * rows.stride)
        data[: cells.nbytes] = cells.view(np.uint8).data
        take_rows(address(data) + cells.nbytes, rows.address, rows.stride, rows.stride, slots)
        return data

    def _fill(self, cells: np.ndarray, data: memoryview, has_state: bool) -> None:
        is_row, table = cells["slot"] > 0, self.table
        counts = np.where(is_row, MAX_ROWS + 1, -cells["slot"].astype(np.int64))
        if not has_state:
            table.clock += 1
        slots = table.place(np.ascontiguousarray(cells["id"]), counts, cells["stamp"])[is_row]
        nbytes = table.rows.stride if has_state else self.row_bytes
        if not has_state:
            table.rows.state()[slots] = table.initial
        table.rows.bytes()[slots, :nbytes] = np.frombuffer(data, np.uint8).reshape(len(slots), nbytes)

    def _adopt(self, updater: Updater) -> None:
        """Another optimizer starts afresh. Other settings of the same one go on with its state."""
        table, states = self.table, 1 if updater.is_rowwise else updater.planes * self._width
        table.initial = updater.initial
        if updater.name != self._optimizer:
            table.lay_out(states, 0)
            self._optimizer, self._step = updater.name, 0
        elif states > table.rows.states:
            table.lay_out(states, table.rows.states)
