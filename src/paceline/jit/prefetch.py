"""Software prefetching for compiled code. An invalid address does no harm."""

from llvmlite import ir
from numba import types

from paceline.jit.compile import helper
from paceline.jit.emitter import Emitter, vector_intrinsic
from paceline.jit.target import CACHE_LINE

ROWS_AHEAD = 24  # A loop over scattered rows prefetches each one this many iterations early.
_MAX_ROW_BYTES = 1024  # The hardware prefetcher follows a longer row by itself.


@vector_intrinsic(types.void, types.int64)
def prefetch(emit: Emitter, address: ir.Value) -> None:
    """Ask for the cache line at `address` to be brought to the second-level cache."""
    emit.prefetch(emit.pointer(address))


@vector_intrinsic(types.void, types.int64)
def prefetch_l1(emit: Emitter, address: ir.Value) -> None:
    """Ask for the cache line at `address` to be brought to the first-level cache."""
    emit.prefetch(emit.pointer(address), level=1)


@helper
def prefetch_row(start: int, nbytes: int) -> None:
    """Ask for the beginning of a row to be brought to the first-level cache."""
    for line in range(start & -CACHE_LINE, start + min(nbytes, _MAX_ROW_BYTES), CACHE_LINE):
        prefetch_l1(line)
