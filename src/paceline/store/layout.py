"""How a tensor is cut: into one shard of consecutive rows for each server, and each shard into blocks.

A block is the unit that travels in one request and is updated at once. Clients and servers each compute
the layout from the key, its spec and the number of servers, so it is never sent.
"""

import math
import zlib

import torch

from paceline.kernels.dtypes import FORMATS, dtype_name
from paceline.store.protocol import MAX_WIDTH, Key, TensorSpec

BLOCK_BYTES = 512 << 10  # Stays in a core's cache from its arrival to its update.
UNLIMITED_BLOCK_BYTES = 1 << 62  # Where nothing travels, a whole tensor is one block.
_MIN_SHARD_ELEMENTS = 8192
_DTYPES = {dtype_name(dtype): dtype for dtype in FORMATS}


def dtype_of(name: str) -> torch.dtype:
    """The dtype of this name. Raises `TypeError` if a store cannot hold it."""
    if name not in _DTYPES:
        raise TypeError(f"A store holds {', '.join(_DTYPES)}, but not {name}.")
    return _DTYPES[name]


def check_table_spec(spec: TensorSpec) -> None:
    """Raise unless an embedding table can have rows of this dtype and shape."""
    if not dtype_of(spec.dtype).is_floating_point:
        raise TypeError(f"A table holds floats, not {spec.dtype}.")
    if len(spec.shape) != 1 or not 0 < spec.shape[0] <= MAX_WIDTH:
        raise ValueError(f"A table's rows have 1 to {MAX_WIDTH} values, not {list(spec.shape)}.")


def ceil_div(dividend: int, divisor: int) -> int:
    """The quotient, rounded up."""
    return -(-dividend // divisor)


class ShardLayout:
    """Which rows of one tensor each server holds, and in which blocks.

    The tensor is seen as `height` rows of `width` elements. A scalar, or a tensor whose rows are empty or
    larger than a block, is laid out flat, as rows of one element: `has_rows` is then false.
    """

    def __init__(self, key: Key, spec: TensorSpec, num_servers: int, block_bytes: int) -> None:
        self.key = key
        self.spec = spec
        self.dtype = dtype_of(spec.dtype)
        self.shape = torch.Size(spec.shape)
        self.sum_op = "max" if self.dtype is torch.bool else "sum"  # A bool's byte must stay 0 or 1.

        row_elements = math.prod(spec.shape[1:])
        self.has_rows = bool(spec.shape) and 0 < row_elements * self.dtype.itemsize <= BLOCK_BYTES
        self.row_shape = spec.shape[1:] if self.has_rows else ()
        self.width = math.prod(self.row_shape)
        self.height = math.prod(spec.shape) // self.width
        self.row_bytes = self.width * self.dtype.itemsize
        self.block_rows = block_bytes // self.row_bytes

        min_shard_rows = ceil_div(_MIN_SHARD_ELEMENTS, self.width)
        self._num_shards = max(1, min(num_servers, self.height // min_shard_rows))
        self._num_servers = num_servers
        self._first_server = zlib.crc32(repr(key).encode()) % num_servers  # This spreads small keys.

    @property
    def servers(self) -> list[int]:
        """The servers that hold any rows, in the order of their rows."""
        if not self.height:
            return []
        return [(self._first_server + shard) % self._num_servers for shard in range(self._num_shards)]

    def rows_on(self, server: int) -> range:
        """The rows that a server holds, which may be none."""
        shard = (server - self._first_server) % self._num_servers
        if shard >= self._num_shards:
            return range(0)
        return range(self.height * shard // self._num_shards, self.height * (shard + 1) // self._num_shards)

    def blocks_on(self, server: int) -> list[range]:
        """The rows of each block that a server holds."""
        rows = self.rows_on(server)
        return [rows[start : start + self.block_rows] for start in range(0, len(rows), self.block_rows)]

    def require_rows(self) -> None:
        """Raise `ValueError` if the tensor is laid out flat, so that its rows cannot be pulled."""
        if not self.has_rows:
            raise ValueError(
                f"Key {self.key!r} is {self.spec}, but a sparse pull needs rows of 1 to {BLOCK_BYTES} bytes."
            )
