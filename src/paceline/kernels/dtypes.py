"""How compiled code reads and writes each of PyTorch's dtypes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from paceline.jit.compile import helper
from paceline.jit.half_floats import emit_narrow, emit_widen
from paceline.jit.target import HAS_FLOAT16


class ElementFormat(NamedTuple):
    """The types and conversions with which a kernel handles the elements of one dtype.

    Attributes:
        stored: The NumPy type of an element in memory. Numba has no 16-bit floats, so those are `uint16`.
        wide: The NumPy type in which to do arithmetic.
        widen: A compiled function from `stored` to `wide`.
        narrow: A compiled function that rounds `wide` to `stored`.
    """

    stored: Any
    wide: Any
    widen: Any
    narrow: Any


def dtype_name(dtype: torch.dtype) -> str:
    """The name of a dtype without its prefix, such as "float32"."""
    return str(dtype).removeprefix("torch.")


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the gradients and optimizer state that a server or a table keeps for values of `dtype`."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def half_format(dtype: torch.dtype, checks_nan: bool = True) -> ElementFormat:
    """The format of bfloat16 or float16, which are widened to float32. See `emit_narrow` for `checks_nan`."""
    name = dtype_name(dtype)

    @intrinsic
    def widen(_typing: Any, _word: Any) -> Any:
        def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
            return emit_widen(builder, arguments[0], name)

        return types.float32(types.uint16), generate

    @intrinsic
    def narrow(_typing: Any, _value: Any) -> Any:
        def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
            return emit_narrow(builder, arguments[0], name, checks_nan)

        return types.uint16(types.float32), generate

    return ElementFormat(np.uint16, np.float32, widen, narrow)


@helper
def _identity(value: Any) -> Any:
    return value


_NATIVE = ("float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")

# Every dtype that compiled code can handle on this CPU.
FORMATS = {
    getattr(torch, name): ElementFormat(getattr(np, name), getattr(np, name), _identity, _identity)
    for name in _NATIVE
}
FORMATS[torch.bool] = FORMATS[torch.uint8]
FORMATS[torch.bfloat16] = half_format(torch.bfloat16)
if HAS_FLOAT16:
    FORMATS[torch.float16] = half_format(torch.float16)
