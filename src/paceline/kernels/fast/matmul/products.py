"""`mm`, `addmm`, `bmm` and `baddbmm`, with their `out=` forms."""

import functools
from typing import Any

import torch
from torch import Tensor

from paceline.kernels.fast import cpu
from paceline.kernels.fast.matmul.multiply import multiply
from paceline.kernels.fast.matmul.zero_rows import may_skip_rows, multiply_nonzero
from paceline.kernels.fast.placement import claim
from paceline.kernels.fast.tensors import VECTOR_DTYPES, apart
from paceline.kernels.overrides import Kernel

# PyTorch's product of half-width floats is so slow that a much smaller one repays a call from Python.
_MIN_MULTIPLICATIONS, _MIN_HALF_MULTIPLICATIONS = 1 << 20, 1 << 15


def _shape(dims: int, a: Tensor, b: Tensor) -> tuple[int, ...] | None:
    """The result's shape, if the product is valid and of a size and dtype that may gain."""
    left, right, dtype = a.shape, b.shape, a.dtype
    if len(left) != dims or len(right) != dims:
        return None
    is_slow = dtype in cpu.slow_half_dtypes()
    if a.numel() * right[-1] < (_MIN_HALF_MULTIPLICATIONS if is_slow else _MIN_MULTIPLICATIONS):
        return None
    *batch, m, k = left
    n = right[-1]
    if right != (*batch, k, n) or dtype is not b.dtype or dtype not in VECTOR_DTYPES:
        return None
    if is_slow:  # PyTorch is fast only on a matrix's dot products with one or two vectors.
        is_covered = min(m, n) > 2 or a.stride(-1) != 1 or b.stride(-2) != 1
    else:
        is_covered = min(m, n) >= 8 and k >= 4
    return (*batch, m, n) if is_covered else None


def _fits(out: Tensor | None, shape: tuple[int, ...], *inputs: Tensor) -> bool:
    if out is None:
        return True
    return out.shape == shape and out.dtype is inputs[0].dtype and out.is_contiguous() and apart(out, *inputs)


def _library_multiply(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """PyTorch's own product, through an operator that is not rerouted."""
    return out.addmm_(a, b, beta=0)


def _mm(original: Kernel, a: Tensor, b: Tensor, **options: Tensor) -> Tensor:
    shape, out = _shape(2, a, b), options.get("out")
    if shape is None or not _fits(out, shape, a, b):
        return original(a, b, **options)
    if out is None:
        out = claim(shape, a.dtype, a.shape[1])
    is_ours = a.dtype in cpu.gemm_dtypes()
    if not is_ours and out is None and not may_skip_rows(a, b):
        return original(a, b)
    if out is None:
        out = a.new_empty(shape)
    return multiply_nonzero(multiply if is_ours else _library_multiply, out, a, b)


def _bmm(original: Kernel, a: Tensor, b: Tensor, **options: Tensor) -> Tensor:
    shape, out = _shape(3, a, b), options.get("out")
    if shape is None or a.dtype not in cpu.gemm_dtypes() or not _fits(out, shape, a, b):
        return original(a, b, **options)
    return multiply(a.new_empty(shape) if out is None else out, a, b)


def _sum(dims: int, original: Kernel, start: Tensor, a: Tensor, b: Tensor, **options: Any) -> Tensor:
    shape, out = _shape(dims, a, b), options.get("out")
    alpha, beta = options.get("alpha", 1), options.get("beta", 1)
    if (
        shape is None
        or a.dtype not in cpu.gemm_dtypes()
        or start.dtype is not a.dtype
        or not _fits(out, shape, start, a, b)
        or not all(type(factor) in (int, float) and abs(factor) < 1e38 for factor in (alpha, beta))
        or alpha == 0
        or start.dim() > dims
        or any(size not in (1, whole) for size, whole in zip(start.shape[::-1], shape[::-1], strict=False))
    ):
        return original(start, a, b, **options)
    if out is None:
        out = a.new_empty(shape)
    if start.dtype is not torch.float32:
        start = start.float()
    if start.shape != shape[-1:]:
        start = start.expand(shape)
    if beta not in (0, 1) or start.stride(-1) != 1:
        scaled = out if out.dtype is torch.float32 else start.new_empty(shape)
        start = torch.mul(start.expand(shape), beta, out=scaled)
    return multiply(out, a, b, start if beta else None, float(alpha))


_FORMS: dict[str, Kernel] = {
    "mm": _mm,
    "bmm": _bmm,
    "addmm": functools.partial(_sum, 2),
    "baddbmm": functools.partial(_sum, 3),
}
KERNELS = _FORMS | {f"{name}.out": function for name, function in _FORMS.items()}
