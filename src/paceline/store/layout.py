"""Where a value's rows lie. Each server holds one run of them, which travels and is updated in blocks."""

import math
import zlib

import torch

from paceline.kernels.dtypes import FORMATS, dtype_name
from paceline.store.protocol import MAX_WIDTH, Key, TensorSpec

BLOCK_BYTES = 512 << 10  # Stays in a core's cache from its arrival to its update.
WHOLE = 1 << 62  # The size of a block where nothing travels.
_MIN_ELEMENTS = 8192  # Of a server's run.
_DTYPES = {dtype_name(dtype): dtype for dtype in FORMATS}


def dtype_of(name: str) -> torch.dtype:
    if name not in _DTYPES:
        raise TypeError(f"A store holds {', '.join(_DTYPES)}, but not {name}.")
    return _DTYPES[name]


def check_table_spec(form: TensorSpec) -> None:
    dtype = dtype_of(form.dtype)
    if not dtype.is_floating_point:
        raise TypeError(f"A table holds floats, not {form.dtype}.")
    if len(form.shape) != 1 or not 0 < form.shape[0] <= MAX_WIDTH:
        raise ValueError(f"A table's rows have 1 to {MAX_WIDTH} values, not {list(form.shape)}.")


class Layout:
    """A value whose rows are larger than a block is laid out as if it were flat."""

    def __init__(self, key: Key, form: TensorSpec, servers: int, block_bytes: int) -> None:
        self.key, self.form, self.dtype, self.shape = key, form, dtype_of(form.dtype), torch.Size(form.shape)
        self.addition = "max" if self.dtype is torch.bool else "sum"  # A bool's byte must stay 0 or 1.
        count, width = math.prod(form.shape), math.prod(form.shape[1:])
        self.has_rows = bool(form.shape) and 0 < width * self.dtype.itemsize <= BLOCK_BYTES
        self.width, self.row_shape = (width, form.shape[1:]) if self.has_rows else (1, ())
        self.height, self.row_bytes = count // self.width, self.width * self.dtype.itemsize
        self.block_rows = block_bytes // self.row_bytes
        runs = max(1, min(servers, self.height // -(-_MIN_ELEMENTS // self.width)))
        self._bounds = [self.height * run // runs for run in range(runs + 1)]
        self._servers, self._first = servers, zlib.crc32(repr(key).encode()) % servers

    @property
    def holders(self) -> list[int]:
        """The servers that hold any rows, in the order of their rows."""
        runs = len(self._bounds) - 1 if self.height else 0
        return [(self._first + run) % self._servers for run in range(runs)]

    def rows_on(self, server: int) -> range:
        run = (server - self._first) % self._servers
        return range(*self._bounds[run : run + 2]) if run + 1 < len(self._bounds) else range(0)

    def blocks_on(self, server: int) -> list[range]:
        rows = self.rows_on(server)
        return [rows[start : start + self.block_rows] for start in range(0, len(rows), self.block_rows)]

    def require_rows(self) -> None:
        if not self.has_rows:
            raise ValueError(
                f"Key {self.key!r} is {self.form}, but a sparse pull needs rows of 1 to {BLOCK_BYTES} bytes."
            )
