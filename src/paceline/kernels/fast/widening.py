"""Attention and convolutions of 16-bit floats, computed in float32 and rounded once."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline._torch.operators.aten_operators import ATTENTION, ATTENTION_BACKWARD
from paceline.kernels.fast import cpu
from paceline.kernels.overrides import Kernel


class _HalfOperands(NamedTuple):
    """How many of an operator's first arguments, and of its first results, have the 16-bit dtype."""

    arguments: int
    results: int


# Attention's log-sum-exp, which follows these, is float32 in any case.
_OPERATORS = {
    "convolution": _HalfOperands(arguments=3, results=1),
    "convolution_backward": _HalfOperands(arguments=3, results=3),
    ATTENTION: _HalfOperands(arguments=3, results=1),
    ATTENTION_BACKWARD: _HalfOperands(arguments=5, results=3),
}


def widened_kernels(kernels: Mapping[str, Kernel]) -> dict[str, Kernel]:
    """Kernels that widen 16-bit operands for the float32 ones in `kernels`, or else for PyTorch's own."""
    widened: dict[str, Kernel] = {}
    for name, operands in _OPERATORS.items():
        # Our float32 attention beats PyTorch's 16-bit one even where that has instructions of its own.
        always_gains = name in (ATTENTION, ATTENTION_BACKWARD) and name in kernels
        dtypes = cpu.HALF_DTYPES if always_gains else cpu.slow_half_dtypes()
        widened[name] = functools.partial(_run_widened, kernels.get(name), dtypes, operands)
    return widened


def _run_widened(
    kernel: Kernel | None,
    dtypes: frozenset[torch.dtype],
    operands: _HalfOperands,
    original: Kernel,
    *arguments: Any,
    **options: Any,
) -> Any:
    run = functools.partial(kernel, original) if kernel else original
    dtype = arguments[0].dtype
    if dtype not in dtypes:
        return run(*arguments, **options)
    if any(tensor is not None and tensor.dtype is not dtype for tensor in arguments[: operands.arguments]):
        return original(*arguments, **options)
    mask = options.get("attn_mask")
    if mask is not None and mask.dtype is dtype:
        options["attn_mask"] = mask.float()
    results = run(*_convert_first(arguments, operands.arguments, torch.float32), **options)
    if isinstance(results, Tensor):
        return results.to(dtype)
    return _convert_first(results, operands.results, dtype)


def _convert_first(values: tuple[Any, ...], count: int, dtype: torch.dtype) -> tuple[Any, ...]:
    converted = [None if tensor is None else tensor.to(dtype) for tensor in values[:count]]
    return *converted, *values[count:]
