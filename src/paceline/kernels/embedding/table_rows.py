"""The memory of a growing table: each row's values, and beside them its optimizer state."""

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
from paceline.kernels.dtypes import FORMATS, dtype_name
from paceline.kernels.embedding.ids import mix
from paceline.kernels.embedding.row_moves import GRAIN
from paceline.kernels.optim.row_updates import Rows, working_dtype

_HUGE_PAGE = 2 << 20
_IS_LINUX = sys.platform == "linux"


def state_offset(width: int, dtype: torch.dtype) -> int:
    """Where a row's state begins: after its values, on a whole number of the state's dtype."""
    size = working_dtype(dtype).itemsize
    return -(-width * dtype.itemsize // size) * size


class TableRows:
    """A row has `width` values and `states` numbers of state. Pages cost nothing until a row lies on them."""

    def __init__(self, width: int, dtype: torch.dtype, states: int) -> None:
        self.width, self.dtype, self.states, self.working = width, dtype, states, working_dtype(dtype)
        self.number = np.dtype(dtype_name(self.working))
        self.row_bytes, size = width * dtype.itemsize, self.working.itemsize
        self.state_offset = state_offset(width, dtype)
        self.stride = self.state_offset + states * size
        self._memory = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
        self.address = 0
        self.reserve(1)

    def reserve(self, count: int) -> None:
        """On Linux this moves page tables, and no rows."""
        if (nbytes := count * self.stride) > len(self._memory):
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
        """A line for each row. The table cannot grow while this is in use."""
        count = len(self._memory) // self.stride
        return np.frombuffer(self._memory, np.uint8, count * self.stride).reshape(count, self.stride)

    def state(self) -> np.ndarray:
        return self.bytes()[:, self.state_offset :].view(self.number)

    def for_update(self) -> Rows:
        plane = min(self.width, self.states) * self.working.itemsize
        return Rows(
            self.address, self.stride, self.address + self.state_offset, self.stride, plane, self.width
        )

    def _grow(self, nbytes: int, is_large: bool) -> None:
        if _IS_LINUX:
            self._memory.resize(nbytes)
            if is_large and _has_huge_pages():
                self._memory.madvise(mmap.MADV_HUGEPAGE)
        else:
            old, self._memory = self._memory, mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
            self._memory.write(old)


@functools.cache
def _has_huge_pages() -> bool:
    try:
        mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE).madvise(mmap.MADV_HUGEPAGE)
    except OSError:
        return False
    return True


def draw_rows(
    target: int, stride: int, places: np.ndarray, ids: np.ndarray, like: TableRows, seed: int, scale: float
) -> None:
    """Write the ids' first values, uniform within +-`scale`, at `target + place * stride`."""
    where = target, stride, places.ctypes.data, ids.ctypes.data
    _drawer(like.dtype)(len(ids), GRAIN, 0, *where, like.width, seed, float(scale))


@functools.cache
def _drawer(dtype: torch.dtype) -> Callable[..., None]:
    stored, wide, _, narrow = FORMATS[dtype]

    def draw(start: int, stop: int, _work: int, *shared: int) -> None:
        target, stride, places, ids, width, seed, scale = shared
        salt, unit = mix(mix(seed) + np.uint64(1)), np.float32(scale / 2**23)
        for i in range(start, stop):
            row, first = (
                at(target + at(places, np.int64)[i] * stride, stored),
                mix(at(ids, np.int64)[i]) ^ salt,
            )
            for k in range(width):
                bits = mix(first + np.uint64(k + 1) * np.uint64(0x9E3779B97F4A7C15))
                row[k] = narrow(wide(np.float32(np.int32(np.int64(bits) >> 40)) * unit))

    return parallel(variant(draw, dtype_name(dtype)))
