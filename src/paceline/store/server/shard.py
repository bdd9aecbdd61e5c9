"""One server's rows of one value, with their optimizer state."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.jit.buffers import address, allocate
from paceline.kernels.embedding.row_moves import Part, merge_parts, take_rows
from paceline.kernels.optim.row_updates import Rows, update_rows, working_dtype
from paceline.store.layout import Layout
from paceline.store.protocol import Write
from paceline.store.rules import Updater
from paceline.values.memory import NOTHING, bytes_of, tensor_of

_PIECE_BYTES = 512 << 10  # Part of the format of a server's directory.


class Shard:
    """Each block counts its own steps: pushes of different workers interleave block by block."""

    def __init__(self, layout: Layout, server: int) -> None:
        self.layout, self.key, self.form, self.dtype = layout, layout.key, layout.form, layout.dtype
        self.rows, self.row_bytes = layout.rows_on(server), layout.row_bytes
        self.values = allocate(len(self.rows) * self.row_bytes, zeroed=True)
        self.blocks = -(-len(self.rows) // layout.block_rows)
        self.gradient_dtype, self.gradient_bytes = self.dtype, self.row_bytes
        self.filler: object = None  # Who has yet to commit it.
        self.pushes = 0
        self._working = working_dtype(self.dtype)
        self._block_bytes, self._address = layout.block_rows * self.row_bytes, address(self.values)
        self._plane = len(self.rows) * layout.width * self._working.itemsize
        self._reset(None)

    @property
    def nbytes(self) -> tuple[int, int]:
        """Of the values, and of the state."""
        return len(self.values), len(self._state)

    def block(self, number: int) -> memoryview:
        return self.values[number * self._block_bytes : (number + 1) * self._block_bytes]

    def rows_of(self, number: int) -> range:
        return self.rows[number * self.layout.block_rows : (number + 1) * self.layout.block_rows]

    def check_updater(self, updater: Updater | None) -> None:
        if updater and not updater.custom and not self.dtype.is_floating_point:
            raise TypeError(f"{updater.name} cannot update key {self.key!r}, which is {self.form}.")

    def check_ids(self, ids: np.ndarray) -> None:
        if len(ids) and not (self.rows.start <= ids.min() and ids.max() < self.rows.stop):
            raise ValueError(f"A row id of key {self.key!r} is outside this server's {self.rows}.")

    def update_block(self, number: int, gradient: memoryview, updater: Updater | None) -> None:
        stored = self.block(number)
        if updater is None:
            stored[:] = gradient
        elif updater.custom:
            shape = self.layout.shape if len(self.rows_of(number)) == self.layout.height else None
            summed, values = (tensor_of(memory, self.dtype) for memory in (gradient, stored))
            shape = shape if shape is not None else torch.Size((-1, *self.layout.row_shape))
            with torch.no_grad():
                updater.custom(
                    self.key, summed.view(shape).clone(), values.view(shape), **updater.rule.settings
                )
        else:
            self._adopt(updater)
            self._steps[number] += 1
            if updater.is_rowwise:
                span, step = self.rows_of(number), self._steps[number] + self._sparse_steps
                return self.update_rows([(np.arange(span.start, span.stop), gradient)], updater, step)
            gradient, start = self._widened(gradient), number * self._block_bytes
            state = self._state_address + start // self.dtype.itemsize * self._working.itemsize
            count, step = len(stored) // self.dtype.itemsize, self._steps[number] + self._sparse_steps
            updater.for_run(self.dtype)(
                self._address + start, address(gradient), state, self._plane, count, step
            )
        return None

    def begin_rows(self, updater: Updater) -> int:
        """Count a sparse push, and return its step."""
        self._adopt(updater)
        self._sparse_steps += 1
        return self._sparse_steps + self._steps[0]

    def update_rows(self, parts: list[Part], updater: Updater, step: int) -> None:
        self._adopt(updater)
        width, first = self.layout.width, self.rows.start
        parts = [(ids, self._widened(gradients)) for ids, gradients in parts]
        merged = merge_parts(parts, width, self._working)
        spacing = width * self._working.itemsize
        values, state = self._address - first * self.row_bytes, self._state_address - first * spacing
        rows = Rows(values, self.row_bytes, state, spacing, self._plane, width)
        update_rows(updater.for_rows(step), step, self.dtype, rows, merged.ids, merged.addresses)

    def take_rows(self, ids: np.ndarray, into: memoryview) -> Any:
        first = self._address - self.rows.start * self.row_bytes
        take_rows(address(into), first, self.row_bytes, self.row_bytes, ids)

    def read(self, number: int) -> tuple[tuple[str | None, int, int], list[memoryview]]:
        """A block's optimizer, planes and step; and its values and state."""
        step = self._steps[number] + self._sparse_steps
        return (self._optimizer, self._planes, step), [
            self.block(number),
            *self._state_of(self.rows_of(number)),
        ]

    def check_write(self, write: Write, nbytes: int) -> None:
        first, last = write.start - self.rows.start, write.start + write.rows - 1 - self.rows.start
        row = write.has_values * self.row_bytes + write.planes * self.layout.width * self._working.itemsize
        is_one_block = first // self.layout.block_rows == last // self.layout.block_rows
        if not (0 <= first <= last < len(self.rows) and is_one_block and nbytes == write.rows * row):
            raise ValueError(
                f"{nbytes} bytes are not {write.rows} rows of key {self.key!r} from {write.start}."
            )

    def write(self, write: Write, data: memoryview) -> None:
        if write.optimizer != self._optimizer:
            self._reset(write.optimizer)
        self._grow(write.planes, 0)
        first = write.start - self.rows.start
        self._steps[first // self.layout.block_rows] = write.step - self._sparse_steps
        values = [self.values[first * self.row_bytes :][: write.rows * self.row_bytes]] * write.has_values
        for target in values + self._state_of(range(write.start, write.start + write.rows)):
            target[:], data = data[: len(target)] or bytes(len(target)), data[len(target) :]

    def dump(self) -> Iterator[Any]:
        """All that `restore` needs, as values for the codec: none is None, and none is large."""
        yield self._optimizer, self._planes, self._steps, self._sparse_steps
        yield from map(np.asarray, self._pieces())

    def restore(self, pieces: Iterator[Any]) -> None:
        """Fill a new shard, using up `pieces`."""
        self._optimizer, planes, self._steps, self._sparse_steps = next(pieces)
        self._grow(planes, 0)
        for target, piece in zip(self._pieces(), pieces, strict=True):
            target[:] = piece.data

    def _pieces(self) -> Iterator[memoryview]:
        for memory in (self.values, self._state):
            yield from (memory[start : start + _PIECE_BYTES] for start in range(0, len(memory), _PIECE_BYTES))

    def _state_of(self, rows: range) -> list[memoryview]:
        spacing = self.layout.width * self._working.itemsize
        start, nbytes = (rows.start - self.rows.start) * spacing, len(rows) * spacing
        return [self._state[plane * self._plane + start :][:nbytes] for plane in range(self._planes)]

    def _widened(self, gradient: memoryview) -> memoryview:
        if self.dtype is self._working:
            return gradient
        return bytes_of(tensor_of(gradient, self.dtype).to(self._working))

    def _adopt(self, updater: Updater) -> None:
        """Another optimizer starts afresh. Other settings of the same one go on with its state."""
        if updater.name != self._optimizer:
            self.check_updater(updater)
            self._reset(updater.name)
        if updater.planes > self._planes:
            self._grow(updater.planes, updater.initial)

    def _reset(self, optimizer: str | None) -> None:
        self._optimizer, self._planes, self._state, self._state_address = optimizer, 0, NOTHING, 0
        self._steps, self._sparse_steps = [0] * self.blocks, 0

    def _grow(self, planes: int, initial: float) -> None:
        if planes > self._planes:
            state: memoryview = allocate(planes * self._plane, zeroed=True)
            state[: len(self._state)] = self._state
            if initial:
                fresh: Tensor = tensor_of(state[len(self._state) :], self._working)
                fresh.fill_(initial)
            self._planes, self._state, self._state_address = planes, state, address(state)
