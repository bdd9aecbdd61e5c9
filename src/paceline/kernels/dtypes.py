"""How compiled code reads and writes torch's dtypes. Numba has no 16-bit floats, so they are words here."""

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from paceline.jit.compile import helper
from paceline.jit.target import HAS_FLOAT16


class Format(NamedTuple):
    """`widen` turns a `stored` element into the `wide` type that arithmetic uses; `narrow` rounds it back."""

    stored: Any
    wide: Any
    widen: Any
    narrow: Any


@helper
def _same(value: Any) -> Any:
    return value


@intrinsic
def _float_of_bits(_typing: Any, _bits: Any) -> Any:
    return types.float32(types.uint32), lambda _c, builder, _s, x: builder.bitcast(x[0], ir.FloatType())


@intrinsic
def _bits_of_float(_typing: Any, _value: Any) -> Any:
    return types.uint32(types.float32), lambda _c, builder, _s, x: builder.bitcast(x[0], ir.IntType(32))


@helper
def _from_bfloat16(word: Any) -> Any:
    return _float_of_bits(np.uint32(np.uint32(word) << np.uint32(16)))


@helper
def _to_bfloat16(value: Any) -> Any:
    bits = _bits_of_float(value)
    to_nearest_even = np.uint32(bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1)))
    return np.uint16(to_nearest_even >> np.uint32(16)) if value == value else np.uint16(0x7FC0)


@intrinsic
def _from_float16(_typing: Any, _word: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.uint16), generate


@intrinsic
def _to_float16(_typing: Any, _value: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.fptrunc(arguments[0], ir.HalfType()), ir.IntType(16))

    return types.uint16(types.float32), generate


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


_PLAIN = ("float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
FORMATS = {
    getattr(torch, name): Format(getattr(np, name), getattr(np, name), _same, _same) for name in _PLAIN
}
FORMATS[torch.bool] = FORMATS[torch.uint8]
FORMATS[torch.bfloat16] = Format(np.uint16, np.float32, _from_bfloat16, _to_bfloat16)
if HAS_FLOAT16:
    FORMATS[torch.float16] = Format(np.uint16, np.float32, _from_float16, _to_float16)
