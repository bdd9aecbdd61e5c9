"""The replacements of `mm`, `addmm`, `bmm` and `baddbmm`, and of their `out=` forms."""

import functools
from typing import Any

import torch
from torch import Tensor

from paceline.kernels.fast import cpu
from paceline.kernels.fast.matmul.multiply import multiply
from paceline.kernels.fast.matmul.zero_rows import may_skip_rows, multiply_nonzero
from paceline.kernels.fast.placement import claim_slot
from paceline.kernels.fast.tensors import VECTOR_DTYPES, has_own_storage
from paceline.kernels.overrides import Kernel

_MIN_MULTIPLICATIONS = 1 << 20
# PyTorch's product of 16-bit floats is so slow that a much smaller one repays a call from Python.
_MIN_HALF_MULTIPLICATIONS = 1 << 15
_MAX_FACTOR = 1e38  # A larger `alpha` or `beta` may not fit float32.


def _mm(original: Kernel, a: Tensor, b: Tensor, **options: Tensor) -> Tensor:
    shape = _result_shape(2, a, b)
    out = options.get("out")
    if shape is None or not _can_write(out, shape, a, b):
        return original(a, b, **options)
    if out is None:
        out = claim_slot(shape, a.dtype, a.shape[1])
    uses_gemm = a.dtype in cpu.gemm_dtypes()
    if not uses_gemm and out is None and not may_skip_rows(a, b):
        return original(a, b)
    if out is None:
        out = a.new_empty(shape)
    return multiply_nonzero(multiply if uses_gemm else _library_multiply, out, a, b)


def _bmm(original: Kernel, a: Tensor, b: Tensor, **options: Tensor) -> Tensor:
    shape = _result_shape(3, a, b)
    out = options.get("out")
    if shape is None or a.dtype not in cpu.gemm_dtypes() or not _can_write(out, shape, a, b):
        return original(a, b, **options)
    return multiply(a.new_empty(shape) if out is None else out, a, b)


def _addmm(dims: int, original: Kernel, addend: Tensor, a: Tensor, b: Tensor, **options: Any) -> Tensor:
    """`addmm` if `dims` is 2, and `baddbmm` if it is 3."""
    shape = _result_shape(dims, a, b)
    out = options.get("out")
    alpha = options.get("alpha", 1)
    beta = options.get("beta", 1)
    if (
        shape is None
        or a.dtype not in cpu.gemm_dtypes()
        or addend.dtype is not a.dtype
        or not _can_write(out, shape, addend, a, b)
        or not (_is_plain_factor(alpha) and _is_plain_factor(beta))
        or alpha == 0
    ):
        return original(addend, a, b, **options)
    is_bias = addend.shape == shape[-1:]
    if not (is_bias or _broadcasts(addend, shape)):
        return original(addend, a, b, **options)
    if out is None:
        out = a.new_empty(shape)
    if addend.dtype is not torch.float32:
        addend = addend.float()
    if not is_bias:  # `multiply` itself broadcasts a plain bias.
        addend = addend.expand(shape)
    if beta not in (0, 1) or addend.stride(-1) != 1:
        scaled = out if out.dtype is torch.float32 else addend.new_empty(shape)
        addend = torch.mul(addend.expand(shape), beta, out=scaled)
    return multiply(out, a, b, addend if beta else None, float(alpha))


def _is_plain_factor(factor: Any) -> bool:
    return type(factor) in (int, float) and abs(factor) < _MAX_FACTOR


def _broadcasts(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether a tensor can be expanded to this shape."""
    sizes = zip(tensor.shape[::-1], shape[::-1], strict=False)
    return tensor.dim() <= len(shape) and all(size in (1, whole) for size, whole in sizes)


def _result_shape(dims: int, a: Tensor, b: Tensor) -> tuple[int, ...] | None:
    """The shape of the product, if it is valid and of a size and dtype that may gain."""
    a_shape = a.shape
    b_shape = b.shape
    dtype = a.dtype
    if len(a_shape) != dims or len(b_shape) != dims:
        return None
    is_slow_half = dtype in cpu.slow_half_dtypes()
    n = b_shape[-1]
    if a.numel() * n < (_MIN_HALF_MULTIPLICATIONS if is_slow_half else _MIN_MULTIPLICATIONS):
        return None
    *batch, m, k = a_shape
    if b_shape != (*batch, k, n) or dtype is not b.dtype or dtype not in VECTOR_DTYPES:
        return None
    if is_slow_half:  # PyTorch is fast only on a matrix's dot products with one or two vectors.
        gains = min(m, n) > 2 or a.stride(-1) != 1 or b.stride(-2) != 1
    else:
        gains = min(m, n) >= 8 and k >= 4
    return (*batch, m, n) if gains else None


def _can_write(out: Tensor | None, shape: tuple[int, ...], *inputs: Tensor) -> bool:
    """Whether the caller's `out`, if there is one, can take the result as it is."""
    if out is None:
        return True
    return (
        out.shape == shape
        and out.dtype is inputs[0].dtype
        and out.is_contiguous()
        and has_own_storage(out, *inputs)
    )


def _library_multiply(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """PyTorch's own product, through an operator that is not rerouted."""
    return out.addmm_(a, b, beta=0)


_FUNCTIONAL: dict[str, Kernel] = {
    "mm": _mm,
    "bmm": _bmm,
    "addmm": functools.partial(_addmm, 2),
    "baddbmm": functools.partial(_addmm, 3),
}
KERNELS = _FUNCTIONAL | {f"{name}.out": kernel for name, kernel in _FUNCTIONAL.items()}
