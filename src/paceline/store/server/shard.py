"""A server's part of one key, with its optimizer state: the base class, and the shard of a dense tensor."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from paceline.jit.buffers import address, allocate
from paceline.kernels.dtypes import working_dtype
from paceline.kernels.embedding.row_moves import Part, merge_parts, take_rows
from paceline.kernels.optim.row_updates import Rows, update_rows
from paceline.store.layout import ShardLayout, ceil_div, dtype_of
from paceline.store.protocol import Key, TensorSpec, Write
from paceline.store.rules import Updater
from paceline.values.memory import NOTHING, bytes_of, tensor_of

_SNAPSHOT_PIECE_BYTES = 512 << 10  # Part of the format of a server's directory.


class Shard(ABC):
    """The rows of one key that one server holds. Every kind takes sparse pushes and pulls."""

    num_blocks: int
    row_bytes: int
    gradient_dtype: torch.dtype
    gradient_row_bytes: int  # Of one row of a sparse push.

    def __init__(self, key: Key, spec: TensorSpec) -> None:
        self.key = key
        self.spec = spec
        self.dtype = dtype_of(spec.dtype)
        # The client that is creating the key. Until it commits the key, no other may use it.
        self.creator_id: str | None = None
        self.num_pushes = 0

    @property
    @abstractmethod
    def value_bytes(self) -> int:
        """The memory that the values take."""

    @property
    @abstractmethod
    def state_bytes(self) -> int:
        """The memory that the optimizer state takes."""

    @abstractmethod
    def check_updater(self, updater: Updater | None) -> None:
        """Raise unless pushes can be applied with this updater."""

    @abstractmethod
    def check_ids(self, ids: np.ndarray) -> None:
        """Raise unless these row ids are this shard's."""

    @abstractmethod
    def begin_sparse_step(self, updater: Updater) -> int:
        """Count one sparse update, and return its step number for `update_rows`."""

    @abstractmethod
    def update_rows(self, parts: list[Part], updater: Updater, step: int) -> None:
        """Sum these (ids, gradients) in order, and apply a built-in optimizer to the rows that they name."""

    @abstractmethod
    def read_rows(self, ids: np.ndarray, into: memoryview) -> int | None:
        """Copy these rows `into` memory, and return the result of a `PullRows`."""

    @abstractmethod
    def dump(self) -> Iterator[Any]:
        """All that `restore` needs, as values for the codec: none is None, and none is large."""

    @abstractmethod
    def restore(self, pieces: Iterator[Any]) -> None:
        """Fill a new shard from what `dump` gave, using up `pieces`."""


class DenseShard(Shard):
    """Consecutive rows of a tensor.

    The optimizer state is up to three buffers of the shard's shape, one after another in one allocation.
    Each block counts its own dense steps, since the pushes of different workers interleave block by block.
    Sparse steps are counted for the whole shard, and a block's step is the sum of the two.
    """

    def __init__(self, layout: ShardLayout, server: int) -> None:
        super().__init__(layout.key, layout.spec)
        self.layout = layout
        self.rows = layout.rows_on(server)
        self.row_bytes = layout.row_bytes
        self.num_blocks = ceil_div(len(self.rows), layout.block_rows)
        self.gradient_dtype = self.dtype
        self.gradient_row_bytes = self.row_bytes
        self.values = allocate(len(self.rows) * self.row_bytes, zeroed=True)

        self._values_address = address(self.values)
        self._block_bytes = layout.block_rows * self.row_bytes
        self._state_dtype = working_dtype(self.dtype)
        self._state_row_bytes = layout.width * self._state_dtype.itemsize
        self._buffer_bytes = len(self.rows) * self._state_row_bytes
        self._reset_state(None)

    @property
    def value_bytes(self) -> int:
        """The memory that the values take."""
        return len(self.values)

    @property
    def state_bytes(self) -> int:
        """The memory that the state buffers take."""
        return len(self._state)

    def block(self, block: int) -> memoryview:
        """A view of one block's values."""
        return self.values[block * self._block_bytes : (block + 1) * self._block_bytes]

    def rows_of(self, block: int) -> range:
        """The rows of the tensor that are in one block."""
        return self.rows[block * self.layout.block_rows : (block + 1) * self.layout.block_rows]

    def check_updater(self, updater: Updater | None) -> None:
        """Raise `TypeError` for a built-in optimizer on a tensor that does not hold floats."""
        if updater and not updater.custom and not self.dtype.is_floating_point:
            raise TypeError(f"{updater.name} cannot update key {self.key!r}, which is {self.spec}.")

    def check_ids(self, ids: np.ndarray) -> None:
        """Raise `ValueError` for an id outside `rows`."""
        if len(ids) and not (self.rows.start <= ids.min() and ids.max() < self.rows.stop):
            raise ValueError(f"A row id of key {self.key!r} is outside this server's {self.rows}.")

    def update_block(self, block: int, gradient: memoryview, updater: Updater | None) -> None:
        """Apply a dense gradient to one block. With no updater it replaces the values."""
        stored = self.block(block)
        if updater is None:
            stored[:] = gradient
            return
        if updater.custom:
            shape = self._shape_of(block)
            summed = tensor_of(gradient, self.dtype).view(shape).clone()
            values = tensor_of(stored, self.dtype).view(shape)
            with torch.no_grad():
                updater.custom(self.key, summed, values, **updater.rule.settings)
            return

        self._prepare_state(updater)
        self._dense_steps[block] += 1
        step = self._dense_steps[block] + self._sparse_steps
        if updater.update_rule.is_rowwise:
            rows = self.rows_of(block)
            self.update_rows([(np.arange(rows.start, rows.stop), gradient)], updater, step)
            return
        gradient = self._in_state_dtype(gradient)
        values_address = self._values_address + block * self._block_bytes
        state_address = self._state_address + block * self.layout.block_rows * self._state_row_bytes
        count = len(stored) // self.dtype.itemsize
        kernel = updater.dense_kernel(self.dtype)
        kernel(values_address, address(gradient), state_address, self._buffer_bytes, count, step)

    def begin_sparse_step(self, updater: Updater) -> int:
        """Count one sparse update, and return its step number for `update_rows`."""
        self._prepare_state(updater)
        self._sparse_steps += 1
        return self._sparse_steps + self._dense_steps[0]

    def update_rows(self, parts: list[Part], updater: Updater, step: int) -> None:
        """Sum these (ids, gradients) in order, and apply a built-in optimizer to the rows that they name."""
        self._prepare_state(updater)
        width = self.layout.width
        parts = [(ids, self._in_state_dtype(gradients)) for ids, gradients in parts]
        merged = merge_parts(parts, width, self._state_dtype)
        # Ids count from the tensor's first row, so these are the addresses at which that row would lie.
        values = self._values_address - self.rows.start * self.row_bytes
        state = self._state_address - self.rows.start * self._state_row_bytes
        rows = Rows(values, self.row_bytes, state, self._state_row_bytes, self._buffer_bytes, width)
        update_rows(updater.sparse_update(step), step, self.dtype, rows, merged.ids, merged.addresses)

    def read_rows(self, ids: np.ndarray, into: memoryview) -> None:
        """Copy these rows `into` memory."""
        row_zero = self._values_address - self.rows.start * self.row_bytes
        take_rows(address(into), row_zero, self.row_bytes, self.row_bytes, ids)

    def read(self, block: int) -> tuple[tuple[str | None, int, int], memoryview]:
        """The result and the data of a `Read`: a copy of one block's values and state."""
        step = self._dense_steps[block] + self._sparse_steps
        data = bytearray().join([self.block(block), *self._state_of(self.rows_of(block))])
        return (self._optimizer, self._num_buffers, step), memoryview(data)

    def check_write(self, write: Write, nbytes: int) -> None:
        """Raise `ValueError` unless the rows lie in one block, and `nbytes` is the size of their data."""
        first = write.start - self.rows.start
        last = first + write.rows - 1
        is_one_block = first // self.layout.block_rows == last // self.layout.block_rows
        row_bytes = write.has_values * self.row_bytes + write.num_buffers * self._state_row_bytes
        if not (0 <= first <= last < len(self.rows) and is_one_block and nbytes == write.rows * row_bytes):
            raise ValueError(
                f"{nbytes} bytes are not {write.rows} rows of key {self.key!r} from {write.start}."
            )

    def write(self, write: Write, data: memoryview) -> None:
        """Set some rows' values and state. State buffers that the data lacks become zeros there."""
        if write.optimizer != self._optimizer:
            self._reset_state(write.optimizer)
        self._grow_state(write.num_buffers, 0)
        first = write.start - self.rows.start
        self._dense_steps[first // self.layout.block_rows] = write.step - self._sparse_steps
        targets = self._state_of(range(write.start, write.start + write.rows))
        if write.has_values:
            targets.insert(0, self.values[first * self.row_bytes : (first + write.rows) * self.row_bytes])
        for target in targets:
            target[:] = data[: len(target)] or bytes(len(target))
            data = data[len(target) :]

    def dump(self) -> Iterator[Any]:
        """The optimizer and its step counts, and then views of the values and the state, in pieces."""
        yield self._optimizer, self._num_buffers, self._dense_steps, self._sparse_steps
        yield from map(np.asarray, self._snapshot_pieces())

    def restore(self, pieces: Iterator[Any]) -> None:
        """Fill a new shard from what `dump` gave, using up `pieces`."""
        self._optimizer, num_buffers, self._dense_steps, self._sparse_steps = next(pieces)
        self._grow_state(num_buffers, 0)
        for target, piece in zip(self._snapshot_pieces(), pieces, strict=True):
            target[:] = piece.data

    def _snapshot_pieces(self) -> Iterator[memoryview]:
        for memory in (self.values, self._state):
            for start in range(0, len(memory), _SNAPSHOT_PIECE_BYTES):
                yield memory[start : start + _SNAPSHOT_PIECE_BYTES]

    def _shape_of(self, block: int) -> tuple[int, ...]:
        """The shape in which a custom rule sees a block: the tensor's own, if the block is all of it."""
        if len(self.rows_of(block)) == self.layout.height:
            return self.layout.shape
        return (-1, *self.layout.row_shape)

    def _state_of(self, rows: range) -> list[memoryview]:
        """A view of these rows in each state buffer."""
        start = (rows.start - self.rows.start) * self._state_row_bytes
        nbytes = len(rows) * self._state_row_bytes
        starts = (index * self._buffer_bytes + start for index in range(self._num_buffers))
        return [self._state[start : start + nbytes] for start in starts]

    def _in_state_dtype(self, gradient: memoryview) -> memoryview:
        if self.dtype is self._state_dtype:
            return gradient
        return bytes_of(tensor_of(gradient, self.dtype).to(self._state_dtype))

    def _prepare_state(self, updater: Updater) -> None:
        """Start afresh for another optimizer. Other settings of the same one go on with its state."""
        if updater.name != self._optimizer:
            self.check_updater(updater)
            self._reset_state(updater.name)
        if updater.num_buffers > self._num_buffers:
            self._grow_state(updater.num_buffers, updater.initial_state)

    def _reset_state(self, optimizer: str | None) -> None:
        self._optimizer = optimizer
        self._num_buffers = 0
        self._state = NOTHING
        self._state_address = 0
        self._dense_steps = [0] * self.num_blocks
        self._sparse_steps = 0

    def _grow_state(self, num_buffers: int, initial: float) -> None:
        """Have at least so many state buffers. New ones are filled with `initial`."""
        if num_buffers <= self._num_buffers:
            return
        state = allocate(num_buffers * self._buffer_bytes, zeroed=True)
        state[: len(self._state)] = self._state
        if initial:
            tensor_of(state[len(self._state) :], self._state_dtype).fill_(initial)
        self._num_buffers = num_buffers
        self._state = state
        self._state_address = address(state)
