"""`mm`, `addmm`, `bmm` and `baddbmm`, with their `out=` forms."""

import functools
from typing import Any

import torch
from torch import Tensor

from paceline.jit.compile import helper
from paceline.jit.team import parallel
from paceline.jit.vectors import prefetch
from paceline.kernels.fast.gemm import COLUMNS, ROWS, WORKSPACE, gemm, gemm_routines
from paceline.kernels.fast.placement import claim
from paceline.kernels.fast.tensors import THREAD_MULTIPLICATIONS, apart, empty
from paceline.kernels.overrides import Kernel

_LEAST_MULTIPLICATIONS = 1 << 20
_SMALL_BYTES = 64 << 10  # A product this small ends before the processor learns to read ahead of it.


@helper
def _fetch(start: int, nbytes: int) -> None:
    for line in range(start, start + nbytes, 64):
        prefetch(line)


@parallel
def _blocks(first: int, last: int, work: int, routines: tuple[int, int], alpha: float, *sizes: int) -> None:
    """Each matrix of the result is cut into blocks of `height` by `width`, numbered through the batch."""
    m, n, k, terms, height, width = sizes[:6]
    c, c_batch, c_row, _, a, a_batch, a_row, a_column, b, b_batch, b_row, b_column = sizes[6:18]
    start, start_batch, start_row, _ = sizes[18:]
    engine = routines, work
    down, across = (m + height - 1) // height, (n + width - 1) // width
    for block in range(first, last):
        item, i, j = block // (down * across), block // across % down * height, block % across * width
        result = c + item * c_batch + i * c_row + 4 * j, c_row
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


def _stack(tensor: Tensor) -> tuple[int, int, int, int]:
    """The layout of a batch of matrices, of one matrix that serves them all, or of one row."""
    strides = (0, 0, *tensor.stride())
    return tensor.data_ptr(), 4 * strides[-3], 4 * strides[-2], 4 * strides[-1]


@functools.lru_cache(256)
def _block(m: int, n: int, parts: int) -> tuple[int, int]:
    """The size of the squarest blocks that cut a matrix into `parts`."""
    down = min(
        (down for down in range(1, parts + 1) if parts % down == 0), key=lambda d: m / d + n * d / parts
    )
    return -(-m // (down * ROWS)) * ROWS, -(-n // (parts // down * COLUMNS)) * COLUMNS


def multiply(out: Tensor, a: Tensor, b: Tensor, start: Tensor | None = None, alpha: float = 1.0) -> Tensor:
    """out = alpha * a @ b + start, summed over the batch if `out` has none.

    The rows of `out` and `start` are contiguous, and no size is zero.
    """
    count, m, n = (1, *out.shape)[-3:]
    k, terms = a.shape[-1], a.shape[0] if a.dim() > out.dim() else 1
    threads = min(torch.get_num_threads(), count * terms * m * n * k // THREAD_MULTIPLICATIONS)
    height, width = m, n
    if threads > 1 and count % threads and count < 4 * threads:
        height, width = _block(m, n, threads)
        count *= -(-m // height) * -(-n // width)
    begin = (0, 0, 0, 0) if start is None else _stack(start)
    layouts = (*_stack(out), *_stack(a), *_stack(b), *begin)
    _blocks(
        count,
        count // (threads or 1),
        WORKSPACE,
        gemm_routines(),
        alpha,
        m,
        n,
        k,
        terms,
        height,
        width,
        *layouts,
    )
    return out


def _shape(dims: int, a: Tensor, b: Tensor) -> tuple[int, ...] | None:
    """The result's shape, if the product is valid and ours is the faster one."""
    left, right = a.shape, b.shape
    if len(left) != dims or len(right) != dims or a.numel() * right[-1] < _LEAST_MULTIPLICATIONS:
        return None
    *batch, m, k = left
    n = right[-1]
    if right != (*batch, k, n) or not a.dtype is b.dtype is torch.float32:
        return None
    return (*batch, m, n) if min(m, n) >= 8 and k >= 4 else None


def _fits(out: Tensor, shape: tuple[int, ...], *inputs: Tensor) -> bool:
    return out.shape == shape and out.dtype is torch.float32 and out.is_contiguous() and apart(out, *inputs)


def _product(dims: int, original: Kernel, a: Tensor, b: Tensor, **options: Tensor) -> Tensor:
    shape, out = _shape(dims, a, b), options.get("out")
    if shape is None or not (out is None or _fits(out, shape, a, b)):
        return original(a, b, **options)
    if out is None:
        out = claim(shape, a.shape[-1])
    return multiply(empty(*shape) if out is None else out, a, b)


def _sum(dims: int, original: Kernel, start: Tensor, a: Tensor, b: Tensor, **options: Any) -> Tensor:
    shape, out = _shape(dims, a, b), options.get("out")
    alpha, beta = options.get("alpha", 1), options.get("beta", 1)
    if (
        shape is None
        or start.dtype is not torch.float32
        or not (out is None or _fits(out, shape, start, a, b))
        or not all(type(factor) in (int, float) and abs(factor) < 1e38 for factor in (alpha, beta))
        or alpha == 0
        or start.dim() > dims
        or any(size not in (1, whole) for size, whole in zip(start.shape[::-1], shape[::-1], strict=False))
    ):
        return original(start, a, b, **options)
    if out is None:
        out = empty(*shape)
    if start.shape != shape[-1:]:
        start = start.expand(shape)
    if beta not in (0, 1) or start.stride(-1) != 1:
        start = torch.mul(start.expand(shape), beta, out=out)
    return multiply(out, a, b, start if beta else None, float(alpha))


_FORMS: dict[str, Kernel] = {
    "mm": functools.partial(_product, 2),
    "bmm": functools.partial(_product, 3),
    "addmm": functools.partial(_sum, 2),
    "baddbmm": functools.partial(_sum, 3),
}
KERNELS = _FORMS | {f"{name}.out": function for name, function in _FORMS.items()}
