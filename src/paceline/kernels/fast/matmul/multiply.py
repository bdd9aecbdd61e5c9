"""The matrix product of tensors, divided among PyTorch's threads."""

import functools
import math

import torch
from torch import Tensor

from paceline.jit.compile import helper
from paceline.jit.prefetch import prefetch
from paceline.jit.target import CACHE_LINE
from paceline.jit.team import parallel
from paceline.kernels.fast.matmul.blocking import BLOCK_M, TILE_COLUMNS, TILE_ROWS
from paceline.kernels.fast.matmul.gemm import Routines, gemm, gemm_routines, workspace
from paceline.kernels.fast.tensors import GRAIN_MULTIPLICATIONS

_SMALL_BYTES = (
    64 << 10
)  # A product this small ends before the hardware prefetcher learns to read ahead of it.
_MAX_HALF_ROWS = 16 * BLOCK_M  # In a block of a 16-bit result, so that its float32 sums stay in the cache.
_NO_ADDEND = 0, 0, 0, 0


def multiply(out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None = None, alpha: float = 1.0) -> Tensor:
    """Compute `out = alpha * a @ b + addend`, and return `out`. Nothing is checked, and no size may be zero.

    Args:
        out: A matrix or a batch of them, with contiguous rows. If it is one float32 matrix and `a` is a
            batch, it gets the sum over the batch.
        a: A matrix or a batch of them, with any strides and the dtype of `out`.
        b: Likewise.
        addend: Float32, with contiguous rows. It may be one row for all, or `out` itself.
        alpha: The factor of the product.
    """
    count, m, n = (1, *out.shape)[-3:]
    a_shape = a.shape
    dtype = a.dtype
    k = a_shape[-1]
    terms = a_shape[0] if len(a_shape) > out.dim() else 1  # The products that are summed into one result.
    threads = min(torch.get_num_threads(), count * terms * m * n * k // GRAIN_MULTIPLICATIONS) or 1
    height, width = m, n
    if count % threads and count < 4 * threads:  # Whole matrices would not keep the threads equally busy.
        height, width = _block_shape(m, n, threads)
    if dtype is not torch.float32:
        height = math.ceil(height / math.ceil(height / _MAX_HALF_ROWS))
    if height != m or width != n:
        count *= -(-m // height) * -(-n // width)
    itemsize = dtype.itemsize
    # Numba dispatches on flat arguments faster than on nested tuples.
    _multiply_blocks(
        count, count // threads, workspace(dtype, height), gemm_routines(dtype), alpha,
        m, n, k, terms, height, width,
        *_batch_layout(out, itemsize), *_batch_layout(a, itemsize), *_batch_layout(b, itemsize),
        *(_NO_ADDEND if addend is None else _batch_layout(addend, 4)),
    )  # fmt: skip
    return out


def _batch_layout(tensor: Tensor, itemsize: int) -> tuple[int, int, int, int]:
    """A tensor's address, and its batch, row and column strides in bytes. Those that it lacks are 0."""
    strides = (0, 0, *tensor.stride())
    return tensor.data_ptr(), itemsize * strides[-3], itemsize * strides[-2], itemsize * strides[-1]


@functools.lru_cache(256)
def _block_shape(m: int, n: int, blocks: int) -> tuple[int, int]:
    """The height and the width of the squarest blocks of whole tiles that cut a matrix into so many."""
    divisors = [down for down in range(1, blocks + 1) if blocks % down == 0]
    down = min(divisors, key=lambda down: m / down + n * down / blocks)
    across = blocks // down
    return -(-m // (down * TILE_ROWS)) * TILE_ROWS, -(-n // (across * TILE_COLUMNS)) * TILE_COLUMNS


@helper
def _prefetch_range(start: int, nbytes: int) -> None:
    for line in range(start, start + nbytes, CACHE_LINE):
        prefetch(line)


@parallel
def _multiply_blocks(start: int, stop: int, work: int, routines: Routines, alpha: float, *sizes: int) -> None:
    """Each matrix of the result is cut into blocks of `height` by `width`, numbered through the batch."""
    (
        m, n, k, terms, height, width,
        c, c_batch, c_row, c_column,
        a, a_batch, a_row, a_column,
        b, b_batch, b_row, b_column,
        addend, addend_batch, addend_row, _,
    ) = sizes  # fmt: skip
    context = routines, work
    down = (m + height - 1) // height
    across = (n + width - 1) // width
    for block in range(start, stop):
        item = block // (down * across)
        i = block // across % down * height
        j = block % across * width
        result = c + item * c_batch + i * c_row + j * c_column, c_row
        so_far = addend + item * addend_batch + i * addend_row + 4 * j if addend else 0, addend_row
        for term in range(item, item + terms):
            if 0 < a_batch + b_batch + c_batch <= _SMALL_BYTES:
                _prefetch_range(a + (term + 1) * a_batch, a_batch)
                _prefetch_range(b + (term + 1) * b_batch, b_batch * (a != b))
                _prefetch_range(c + (item + 1) * c_batch, c_batch)
            left = a + term * a_batch + i * a_row, a_row, a_column
            right = b + term * b_batch + j * b_column, b_row, b_column
            gemm(context, result, left, right, min(height, m - i), min(width, n - j), k, alpha, so_far)
            so_far = result
