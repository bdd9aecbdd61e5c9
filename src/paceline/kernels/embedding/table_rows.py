"""The memory of a growing table, in which each row's optimizer state follows its values."""

import functools
import mmap
import sys
from collections.abc import Callable

import numpy as np
import torch

from paceline.jit.buffers import address
from paceline.jit.compile import variant
from paceline.jit.pointers import at
from paceline.jit.team import parallel
from paceline.kernels.dtypes import FORMATS, dtype_name, working_dtype
from paceline.kernels.embedding.ids import hash64
from paceline.kernels.embedding.row_moves import ROWS_GRAIN
from paceline.kernels.optim.row_updates import Rows

_HUGE_PAGE = 2 << 20
_IS_LINUX = sys.platform == "linux"
_SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15


def state_offset(width: int, dtype: torch.dtype) -> int:
    """The offset of a row's state in bytes: after its values, and aligned for the state's dtype."""
    size = working_dtype(dtype).itemsize
    return -(-width * dtype.itemsize // size) * size


class TableRows:
    """The rows of one table, in an anonymous memory map. A page costs nothing until a row lies on it.

    Attributes:
        width: The number of values in a row.
        dtype: That of the values.
        states: The number of elements of optimizer state in a row.
        working: The dtype of the state. `number` is the same dtype for NumPy.
        row_bytes: The size of a row's values.
        state_offset: The bytes from the start of a row to its state.
        stride: The bytes from one row to the next.
        address: That of row 0. `reserve` may change it.
    """

    def __init__(self, width: int, dtype: torch.dtype, states: int) -> None:
        self.width = width
        self.dtype = dtype
        self.states = states
        self.working = working_dtype(dtype)
        self.number = np.dtype(dtype_name(self.working))
        self.row_bytes = width * dtype.itemsize
        self.state_offset = state_offset(width, dtype)
        self.stride = self.state_offset + states * self.working.itemsize
        self._memory = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
        self.address = 0
        self.reserve(1)

    def reserve(self, count: int) -> None:
        """Make room for `count` rows. On Linux this moves page tables, and copies no rows."""
        nbytes = count * self.stride
        if nbytes > len(self._memory):
            nbytes = max(nbytes, len(self._memory) * 5 // 4)
            is_large = nbytes > 4 * _HUGE_PAGE
            nbytes += -nbytes % (_HUGE_PAGE if is_large else mmap.PAGESIZE)
            try:
                self._grow(nbytes, is_large)
            except OSError as error:
                raise MemoryError(f"A table cannot grow to {nbytes} bytes: {error.strerror}.") from None
        with memoryview(self._memory) as view:
            self.address = address(view)

    def bytes(self) -> np.ndarray:
        """A view of all rows, as a matrix of bytes. The table cannot grow while the view is alive."""
        count = len(self._memory) // self.stride
        return np.frombuffer(self._memory, np.uint8, count * self.stride).reshape(count, self.stride)

    def state(self) -> np.ndarray:
        """A view of all rows' optimizer state. The table cannot grow while the view is alive."""
        return self.bytes()[:, self.state_offset :].view(self.number)

    def for_update(self) -> Rows:
        """The layout of the rows, as `update_rows` takes it."""
        return Rows(
            values=self.address,
            stride=self.stride,
            state=self.address + self.state_offset,
            state_stride=self.stride,
            buffer_stride=min(self.width, self.states) * self.working.itemsize,
            width=self.width,
        )

    def _grow(self, nbytes: int, is_large: bool) -> None:
        if _IS_LINUX:
            self._memory.resize(nbytes)
            if is_large and _has_huge_pages():
                self._memory.madvise(mmap.MADV_HUGEPAGE)
        else:
            old = self._memory
            self._memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
            self._memory.write(old)


@functools.cache
def _has_huge_pages() -> bool:
    try:
        mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE).madvise(mmap.MADV_HUGEPAGE)
    except OSError:
        return False
    return True


def write_initial_rows(
    target: int, stride: int, indices: np.ndarray, ids: np.ndarray, like: TableRows, seed: int, scale: float
) -> None:
    """Write the initial values of each id's row at `target + index * stride`.

    They are uniform within +-`scale` and depend only on the seed and the id, so every process agrees on them.
    The rows have the width and the dtype of those in `like`.
    """
    addresses = target, stride, indices.ctypes.data, ids.ctypes.data
    _initializer(like.dtype)(len(ids), ROWS_GRAIN, 0, *addresses, like.width, seed, float(scale))


@functools.cache
def _initializer(dtype: torch.dtype) -> Callable[..., None]:
    stored, wide, _, narrow = FORMATS[dtype]

    def initialize(start: int, stop: int, _work: int, *arguments: int) -> None:
        """Each row is a SplitMix64 sequence. The top 24 bits of a number, with their sign, give a value."""
        target, stride, indices, ids, width, seed, scale = arguments
        salt = hash64(hash64(seed) + np.uint64(1))
        unit = np.float32(scale / 2**23)
        for i in range(start, stop):
            row = at(target + at(indices, np.int64)[i] * stride, stored)
            row_seed = hash64(at(ids, np.int64)[i]) ^ salt
            for k in range(width):
                bits = hash64(row_seed + np.uint64(k + 1) * np.uint64(_SPLITMIX_INCREMENT))
                row[k] = narrow(wide(np.float32(np.int32(np.int64(bits) >> 40)) * unit))

    return parallel(variant(initialize, dtype_name(dtype)))
