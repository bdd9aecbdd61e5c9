"""Sixteen float32 lanes as one value, for loops that the compiler does not vectorise well by itself.

Vectors have `+`, `-`, `*` and `/`, where a number stands for all lanes. An address is in bytes, and a `count`
below 16 leaves the memory of the other lanes untouched.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INT = ir.IntType(32)
_INTS = ir.VectorType(_INT, LANES)


class _Vector(types.Type):
    pass


vector = _Vector("vector")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


class Emitter:
    """Writes vector instructions, for intrinsics that unroll more than Numba's front end can."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}")
        return self.builder.call(function, arguments)

    def shuffle(self, first: Any, second: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(first, second, _INTS(lanes))

    def splat(self, scalar: Any) -> Any:
        first = self.builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _INT(0))
        return self.shuffle(first, first, [0] * LANES)

    def least(self, first: Any, second: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed("<", first, second), first, second)

    def mask(self, count: Any) -> Any:
        count = self.least(count, count.type(LANES))
        return self.builder.icmp_signed(
            "<", _INTS(list(range(LANES))), self.splat(self.builder.trunc(count, _INT))
        )

    def pointer(self, address: Any, kind: Any = FLOATS) -> Any:
        return self.builder.inttoptr(address, kind.as_pointer())

    def load(self, pointer: Any, mask: Any = None) -> Any:
        if mask is None:
            return self.builder.load(pointer, align=4)
        return self.call("masked.load.v16f32.p0", FLOATS, pointer, _INT(4), mask, FLOATS(None))

    def store(self, pointer: Any, value: Any, mask: Any = None) -> None:
        if mask is None:
            self.builder.store(value, pointer, align=4)
        else:
            self.call("masked.store.v16f32.p0", ir.VoidType(), value, pointer, _INT(4), mask)

    def fma(self, first: Any, second: Any, third: Any) -> Any:
        return self.call("fmuladd.v16f32", FLOATS, first, second, third)

    def prefetch(self, pointer: Any, level: int = 2) -> None:
        """Ask for a line in the cache of this level. Any address will do."""
        line = self.builder.bitcast(pointer, cgutils.voidptr_t)
        self.call("prefetch.p0", ir.VoidType(), line, *map(_INT, (0, 4 - level, 1)))


def operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(emitter, *values)` into an intrinsic. Arguments are converted to `parameters`."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            emitter, values = Emitter(builder), []
            given = zip(cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], strict=True)
            for (value, kind), wanted in zip(given, parameters, strict=True):
                if wanted == vector != kind:
                    values.append(emitter.splat(context.cast(builder, value, kind, types.float32)))
                else:
                    values.append(context.cast(builder, value, kind, wanted))
            return emit(emitter, *values)

        return intrinsic(lambda _typing, *kinds: (result(types.StarArgTuple.from_types(kinds)), generate))

    return define


@operation(vector, vector)
def splat(_emit: Emitter, value: Any) -> Any:
    return value


@operation(vector, types.int64, types.int64)
def load(emit: Emitter, address: Any, count: Any) -> Any:
    """The lanes from `count` on are zero."""
    return emit.load(emit.pointer(address), emit.mask(count))


@operation(types.void, types.int64, vector, types.int64)
def store(emit: Emitter, address: Any, value: Any, count: Any) -> None:
    emit.store(emit.pointer(address), value, emit.mask(count))


@operation(types.void, types.int64)
def prefetch(emit: Emitter, address: Any) -> None:
    emit.prefetch(emit.pointer(address))


@operation(types.void, types.int64)
def prefetch_near(emit: Emitter, address: Any) -> None:
    emit.prefetch(emit.pointer(address), level=1)


@operation(types.int64, types.int64, types.int64, types.int64)
def find_pair(emit: Emitter, address: Any, left: Any, right: Any) -> Any:
    """The first of four pairs of int64 that begins with `left` or ends with `right`, or else 4."""
    builder, kind = emit.builder, ir.VectorType(left.type, 8)
    wanted = kind(None)
    for lane in range(8):
        wanted = builder.insert_element(wanted, right if lane % 2 else left, _INT(lane))
    matches = builder.icmp_signed("==", builder.load(emit.pointer(address, kind), align=8), wanted)
    lane = builder.cttz(builder.bitcast(matches, ir.IntType(8)), cgutils.false_bit)
    return builder.lshr(builder.zext(lane, left.type), left.type(1))


@operation(vector, types.int64, vector, vector)
def first(emit: Emitter, count: Any, value: Any, rest: Any) -> Any:
    """The first `count` lanes of `value`, then those of `rest`."""
    return emit.builder.select(emit.mask(count), value, rest)


@operation(vector, vector, vector, vector, vector)
def if_less(emit: Emitter, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    return emit.builder.select(emit.builder.fcmp_ordered("<", left, right), then, otherwise)


@operation(types.float32, vector)
def total(emit: Emitter, value: Any) -> Any:
    for half in (8, 4, 2, 1):
        value = emit.builder.fadd(value, emit.shuffle(value, value, [lane ^ half for lane in range(LANES)]))
    return emit.builder.extract_element(value, _INT(0))


@operation(types.float32, vector)
def greatest(emit: Emitter, value: Any) -> Any:
    """The greatest lane that is not a NaN."""
    return emit.call("vector.reduce.fmax.v16f32", ir.FloatType(), value)


@operation(vector, vector)
def exp(emit: Emitter, x: Any) -> Any:
    """Within two units in the last place for x up to 88. Results below 2e-38 are zero."""
    builder = emit.builder

    def constant(number: float) -> Any:
        return FLOATS([number] * LANES)

    tiny = builder.fcmp_ordered("<", x, constant(-86.9))
    x = builder.select(tiny, constant(0), x)
    rounder = constant(1.5 * 2**23 + 127)  # Leaves the biased exponent in the sum's low bits.
    rounded = emit.fma(x, constant(1.4426950408889634), rounder)
    power = builder.fsub(rounded, rounder)
    rest = emit.fma(power, constant(-1.428606765330187e-06), emit.fma(power, constant(-0.693145751953125), x))
    series = constant(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = emit.fma(series, rest, constant(1 / factorial))
    scale = builder.bitcast(builder.shl(builder.bitcast(rounded, _INTS), _INTS([23] * LANES)), FLOATS)
    return builder.select(tiny, constant(0), builder.fmul(series, scale))


@operation(types.void, *[types.int64] * 6)
def transpose(
    emit: Emitter, target: Any, target_step: Any, source: Any, step: Any, rows: Any, columns: Any
) -> None:
    """Write up to 16 `rows` of up to 16 `columns`, `step` bytes apart, as rows `target_step` bytes apart."""
    builder = emit.builder

    def line(start: Any, step: Any, index: int, count: Any) -> Any:
        """Lines past the end stand for the last one."""
        clamped = emit.least(count.type(index), builder.sub(count, count.type(1)))
        return emit.pointer(builder.add(start, builder.mul(step, clamped)))

    lines = [emit.load(line(source, step, row, rows), emit.mask(columns)) for row in range(LANES)]
    for bit in (1, 2, 4, 8):
        low = [lane + LANES - bit if lane & bit else lane for lane in range(LANES)]
        lines = [
            emit.shuffle(lines[row & ~bit], lines[row | bit], [lane + (row & bit) for lane in low])
            for row in range(LANES)
        ]
    for column in reversed(range(LANES)):
        emit.store(line(target, target_step, column, columns), lines[column], emit.mask(rows))


def _define_arithmetic(name: str, instruction: str) -> None:
    @operation(vector, vector, vector)
    def apply(emit: Emitter, left: Any, right: Any) -> Any:
        return getattr(emit.builder, instruction)(left, right, flags=("contract",))

    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba compares it with the lambda's signature.
        return (lambda left, right: apply(left, right)) if vector in (left, right) else None

    for function in (name, f"i{name}"):
        overload(getattr(operator, function), jit_options={"forceinline": True})(choose)


for _names in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define_arithmetic(*_names)
