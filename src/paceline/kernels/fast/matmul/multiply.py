"""The matrix product of tensors, shared among PyTorch's threads."""

import functools
import math

import torch
from torch import Tensor

from paceline.jit.compile import helper
from paceline.jit.prefetch import prefetch
from paceline.jit.target import CACHE_LINE
from paceline.jit.team import parallel
from paceline.kernels.fast.matmul.blocking import COLUMNS, HEIGHT, ROWS
from paceline.kernels.fast.matmul.gemm import Routines, gemm, gemm_routines, workspace
from paceline.kernels.fast.tensors import THREAD_MULTIPLICATIONS

_SMALL_BYTES = 64 << 10  # A product this small ends before the processor learns to read ahead of it.
# The rows in a block of a half-width result, whose float32 sums are to stay in the cache.
_MAX_HALF_ROWS = 16 * HEIGHT


@helper
def _fetch(start: int, nbytes: int) -> None:
    for line in range(start, start + nbytes, CACHE_LINE):
        prefetch(line)


@parallel
def _blocks(first: int, last: int, work: int, routines: Routines, alpha: float, *sizes: int) -> None:
    """Each matrix of the result is cut into blocks of `height` by `width`, numbered through the batch."""
    m, n, k, terms, height, width = sizes[:6]
    c, c_batch, c_row, c_column, a, a_batch, a_row, a_column, b, b_batch, b_row, b_column = sizes[6:18]
    start, start_batch, start_row, _ = sizes[18:]
    engine = routines, work
    down, across = (m + height - 1) // height, (n + width - 1) // width
    for block in range(first, last):
        item, i, j = block // (down * across), block // across % down * height, block % across * width
        result = c + item * c_batch + i * c_row + j * c_column, c_row
        so_far = start + item * start_batch + i * start_row + 4 * j if start else 0, start_row
        for term in range(item, item + terms):
            if 0 < a_batch + b_batch + c_batch <= _SMALL_BYTES:
                _fetch(a + (term + 1) * a_batch, a_batch)
                _fetch(b + (term + 1) * b_batch, b_batch * (a != b))
                _fetch(c + (item + 1) * c_batch, c_batch)
            left = a + term * a_batch + i * a_row, a_row, a_column
            right = b + term * b_batch + j * b_column, b_row, b_column
            gemm(engine, result, left, right, min(height, m - i), min(width, n - j), k, alpha, so_far)
            so_far = result


def _stack(tensor: Tensor, itemsize: int) -> tuple[int, int, int, int]:
    """The layout of a batch of matrices, of one matrix that serves them all, or of one row."""
    strides = (0, 0, *tensor.stride())
    return tensor.data_ptr(), itemsize * strides[-3], itemsize * strides[-2], itemsize * strides[-1]


@functools.lru_cache(256)
def _block(m: int, n: int, parts: int) -> tuple[int, int]:
    """The size of the squarest blocks that cut a matrix into `parts`."""
    down = min(
        (down for down in range(1, parts + 1) if parts % down == 0), key=lambda d: m / d + n * d / parts
    )
    return -(-m // (down * ROWS)) * ROWS, -(-n // (parts // down * COLUMNS)) * COLUMNS


def multiply(out: Tensor, a: Tensor, b: Tensor, start: Tensor | None = None, alpha: float = 1.0) -> Tensor:
    """out = alpha * a @ b + start. A float32 `out` that has no batch gets the sum over the batch.

    `out`, `a` and `b` have one dtype, and `start` is float32. The rows of `out` and `start` are contiguous,
    and no size is zero.
    """
    count, m, n = (1, *out.shape)[-3:]
    shape, dtype = a.shape, a.dtype
    k, terms = shape[-1], shape[0] if len(shape) > out.dim() else 1
    threads = min(torch.get_num_threads(), count * terms * m * n * k // THREAD_MULTIPLICATIONS) or 1
    height, width = m, n
    if count % threads and count < 4 * threads:
        height, width = _block(m, n, threads)
    if dtype is not torch.float32:
        height = math.ceil(height / math.ceil(height / _MAX_HALF_ROWS))
    if height != m or width != n:
        count *= -(-m // height) * -(-n // width)
    itemsize = dtype.itemsize
    _blocks(
        count, count // threads, workspace(dtype, height), gemm_routines(dtype), alpha,
        m, n, k, terms, height, width,
        *_stack(out, itemsize), *_stack(a, itemsize), *_stack(b, itemsize),
        *((0, 0, 0, 0) if start is None else _stack(start, 4)),
    )  # fmt: skip
    return out
