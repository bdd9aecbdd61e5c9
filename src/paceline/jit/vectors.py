"""Explicit SIMD for compiled code, for loops that LLVM does not vectorise well by itself.

A vector is one register of `LANES` float32 values. Vectors have `+`, `-`, `*` and `/`, and wherever one is
expected a number stands for all lanes. Addresses are in bytes. A load or a store takes the `count` of
elements that are left, and touches no memory past them, so a loop needs no separate tail:

    for i in range(0, length, LANES):
        store(y + 4 * i, exp(load(x + 4 * i, length - i)), length - i)

Callers leave out each function's first parameter, `emit`.
"""

import functools
import math
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import overload

from paceline.jit.emitter import FLOATS, INT32, INTS, Emitter, vector, vector_intrinsic
from paceline.jit.target import LANES

LANE_BITS = [1 << bit for bit in range(LANES.bit_length() - 1)]  # The bits of a lane's number: 1, 2, 4, ...

_LOG2_E = 1.4426950408889634
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.428606765330187e-06  # An integer times the first is exact.
_MIN_EXP_ARGUMENT = -86.9
_EXP_DEGREE = 7
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127


@functools.cache
def loader(dtype: str) -> Any:
    """Make `load(address, count)` for elements of the named dtype. The lanes from `count` on are zero."""

    @vector_intrinsic(vector, types.int64, types.int64)
    def load(emit: Emitter, address: ir.Value, count: ir.Value) -> ir.Value:
        return emit.load(address, count, dtype)

    return load


@functools.cache
def storer(dtype: str) -> Any:
    """Make `store(address, value, count)` for elements of the named dtype."""

    @vector_intrinsic(types.void, types.int64, vector, types.int64)
    def store(emit: Emitter, address: ir.Value, value: ir.Value, count: ir.Value) -> None:
        emit.store(address, value, count, dtype)

    return store


load = loader("float32")
store = storer("float32")


@vector_intrinsic(vector, vector)
def splat(_emit: Emitter, value: ir.Value) -> ir.Value:
    """A vector with a number in every lane."""
    return value


@vector_intrinsic(vector, types.int64, vector, vector)
def first_lanes(emit: Emitter, count: ir.Value, value: ir.Value, rest: ir.Value) -> ir.Value:
    """The first `count` lanes of `value`, and the other lanes of `rest`."""
    chosen = cgutils.alloca_once(emit.builder, FLOATS)

    def choose(mask: ir.Value | None) -> None:
        emit.builder.store(value if mask is None else emit.builder.select(mask, value, rest), chosen)

    emit.with_mask(count, choose)
    return emit.builder.load(chosen)


@vector_intrinsic(vector, vector, vector, vector, vector)
def where_less(
    emit: Emitter, left: ir.Value, right: ir.Value, then: ir.Value, otherwise: ir.Value
) -> ir.Value:
    """`torch.where(left < right, then, otherwise)`."""
    return emit.builder.select(emit.builder.fcmp_ordered("<", left, right), then, otherwise)


@vector_intrinsic(vector, vector, vector, vector)
def where_nan(emit: Emitter, value: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    """`torch.where(value.isnan(), then, otherwise)`."""
    return emit.builder.select(emit.builder.fcmp_unordered("uno", value, value), then, otherwise)


@vector_intrinsic(types.boolean, vector)
def any_nonzero(emit: Emitter, value: ir.Value) -> ir.Value:
    """Whether any lane is not zero. A NaN counts as not zero."""
    lanes = emit.builder.bitcast(emit.builder.fcmp_unordered("!=", value, FLOATS(None)), ir.IntType(LANES))
    return emit.builder.icmp_unsigned("!=", lanes, lanes.type(0))


@vector_intrinsic(types.float32, vector)
def reduce_sum(emit: Emitter, value: ir.Value) -> ir.Value:
    """The sum of the lanes, added in pairs."""
    for half in reversed(LANE_BITS):
        value = emit.builder.fadd(value, emit.shuffle(value, value, [lane ^ half for lane in range(LANES)]))
    return emit.builder.extract_element(value, INT32(0))


@vector_intrinsic(types.float32, vector)
def reduce_max(emit: Emitter, value: ir.Value) -> ir.Value:
    """The greatest lane that is not a NaN."""
    return emit.call(f"vector.reduce.fmax.v{LANES}f32", ir.FloatType(), value)


@vector_intrinsic(vector, vector)
def exp(emit: Emitter, x: ir.Value) -> ir.Value:
    """e to the power of x, within two units in the last place for x up to 88. Results below 2e-38 are zero.

    It writes x as `power * ln(2) + rest`, and multiplies 2 ** power by a Taylor series in `rest`.
    """
    builder = emit.builder

    def constant(number: float) -> ir.Value:
        return FLOATS([number] * LANES)

    underflows = builder.fcmp_ordered("<", x, constant(_MIN_EXP_ARGUMENT))
    x = builder.select(underflows, constant(0), x)
    # Adding this rounds to an integer, and leaves that integer's biased exponent in the sum's low bits.
    rounder = constant(1.5 * 2**_MANTISSA_BITS + _EXPONENT_BIAS)
    rounded = emit.fma(x, constant(_LOG2_E), rounder)
    power = builder.fsub(rounded, rounder)
    rest = emit.fma(power, constant(-_LN2_LOW), emit.fma(power, constant(-_LN2_HIGH), x))
    series = constant(1 / math.factorial(_EXP_DEGREE))
    for degree in reversed(range(_EXP_DEGREE)):
        series = emit.fma(series, rest, constant(1 / math.factorial(degree)))
    scale = builder.bitcast(builder.shl(builder.bitcast(rounded, INTS), INTS(_MANTISSA_BITS)), FLOATS)
    return builder.select(underflows, constant(0), builder.fmul(series, scale))


def _define_operator(name: str, instruction: str) -> None:
    """Give vectors the binary operator of this name in `operator`, and its in-place form."""

    @vector_intrinsic(vector, vector, vector)
    def apply(emit: Emitter, left: ir.Value, right: ir.Value) -> ir.Value:
        return getattr(emit.builder, instruction)(left, right, flags=("contract",))  # May become an FMA.

    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba compares it with the lambda's signature.
        return (lambda left, right: apply(left, right)) if vector in (left, right) else None

    for function in (name, f"i{name}"):
        overload(getattr(operator, function), jit_options={"forceinline": True})(choose)


_define_operator("add", "fadd")
_define_operator("sub", "fsub")
_define_operator("mul", "fmul")
_define_operator("truediv", "fdiv")
