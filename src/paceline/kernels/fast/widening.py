"""Attention and convolutions of half-width floats, computed in float32 and rounded once."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from paceline.kernels.fast import cpu
from paceline.kernels.fast.layers import attention
from paceline.kernels.overrides import Kernel

# For each operator, how many of its first arguments and of its first results are of the half-width dtype.
# Attention's log-sum-exp, which follows them, is float32 in any case.
_OPERATORS = {
    "convolution": (3, 1),
    "convolution_backward": (3, 3),
    attention.FORWARD: (3, 1),
    attention.BACKWARD: (5, 3),
}


def _convert(values: tuple[Any, ...], count: int, dtype: torch.dtype) -> tuple[Any, ...]:
    return *(None if tensor is None else tensor.to(dtype) for tensor in values[:count]), *values[count:]


def _widened(
    kernel: Kernel | None,
    dtypes: frozenset[torch.dtype],
    counts: tuple[int, int],
    original: Kernel,
    *arguments: Any,
    **options: Any,
) -> Any:
    run = functools.partial(kernel, original) if kernel else original
    dtype = arguments[0].dtype
    if dtype not in dtypes:
        return run(*arguments, **options)
    if any(tensor is not None and tensor.dtype is not dtype for tensor in arguments[: counts[0]]):
        return original(*arguments, **options)
    mask = options.get("attn_mask")
    if mask is not None and mask.dtype is dtype:
        options["attn_mask"] = mask.float()
    results = run(*_convert(arguments, counts[0], torch.float32), **options)
    return results.to(dtype) if isinstance(results, Tensor) else _convert(results, counts[1], dtype)


def around(kernels: Mapping[str, Kernel]) -> dict[str, Kernel]:
    """Kernels that widen their operands for the float32 ones among `kernels`, or else for PyTorch's."""
    widened: dict[str, Kernel] = {}
    for name, counts in _OPERATORS.items():
        # Our float32 attention beats PyTorch's half-width one even where that has instructions of its own.
        is_faster = name in attention.KERNELS and name in kernels
        dtypes = cpu.HALF_DTYPES if is_faster else cpu.slow_half_dtypes()
        widened[name] = functools.partial(_widened, kernels.get(name), dtypes, counts)
    return widened
