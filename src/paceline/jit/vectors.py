"""A register of float32 lanes as one value, for loops that the compiler does not vectorise well by itself.

Vectors have `+`, `-`, `*` and `/`, where a number stands for all lanes. An address is in bytes, and a `count`
below `LANES` leaves the memory of the other lanes untouched.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from paceline.jit.target import HAS_MASKS, LANES

FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INT = ir.IntType(32)
_INTS = ir.VectorType(_INT, LANES)
_WORDS = ir.VectorType(ir.IntType(16), LANES)
_LANE_BITS = [1 << bit for bit in range(LANES.bit_length() - 1)]
_HALVES = ir.VectorType(ir.HalfType(), LANES)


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

    def load(self, address: Any, count: Any = None, dtype: str = "float32") -> Any:
        """Read elements of `dtype`, and widen them. The lanes from `count` on are zero."""
        kind, suffix = (FLOATS, "f32") if dtype == "float32" else (_WORDS, "i16")
        pointer = self.pointer(address, kind)
        loaded = cgutils.alloca_once(self.builder, kind)

        def read(mask: Any) -> None:
            if mask is None:
                value = self.builder.load(pointer, align=2)
            else:
                value = self.call(
                    f"masked.load.v{LANES}{suffix}.p0", kind, pointer, _INT(2), mask, kind(None)
                )
            self.builder.store(value, loaded)

        self.masked(count, read)
        return self._widen(self.builder.load(loaded), dtype)

    def store(self, address: Any, value: Any, count: Any = None, dtype: str = "float32") -> None:
        """Round the first `count` lanes to `dtype`, and write them."""
        value = self._narrow(value, dtype)
        pointer = self.pointer(address, value.type)
        suffix = "f32" if dtype == "float32" else "i16"

        def write(mask: Any) -> None:
            if mask is None:
                self.builder.store(value, pointer, align=2)
            else:
                self.call(f"masked.store.v{LANES}{suffix}.p0", ir.VoidType(), value, pointer, _INT(2), mask)

        self.masked(count, write)

    def fma(self, first: Any, second: Any, third: Any) -> Any:
        return self.call(f"fmuladd.v{LANES}f32", FLOATS, first, second, third)

    def prefetch(self, pointer: Any, level: int = 2) -> None:
        """Ask for a line in the cache of this level. Any address will do."""
        line = self.builder.bitcast(pointer, cgutils.voidptr_t)
        self.call("prefetch.p0", ir.VoidType(), line, *map(_INT, (0, 4 - level, 1)))

    def masked(self, count: Any, access: Callable[[Any], None]) -> None:
        """Emit `access(mask)`. Where masks are slow, a whole vector takes a branch that has none."""
        if count is None:
            access(None)
        elif HAS_MASKS:
            access(self.mask(count))
        else:
            is_whole = self.builder.icmp_signed(">=", count, count.type(LANES))
            with self.builder.if_else(is_whole, likely=True) as (whole, partial):
                with whole:
                    access(None)
                with partial:
                    access(self.mask(count))

    def _widen(self, stored: Any, dtype: str) -> Any:
        builder = self.builder
        if dtype == "bfloat16":
            return builder.bitcast(builder.shl(builder.zext(stored, _INTS), _ints(16)), FLOATS)
        if dtype == "float16":
            return builder.fpext(builder.bitcast(stored, _HALVES), FLOATS)
        return stored

    def _narrow(self, value: Any, dtype: str) -> Any:
        builder = self.builder
        if dtype == "bfloat16":
            bits = builder.bitcast(value, _INTS)
            is_odd = builder.and_(builder.lshr(bits, _ints(16)), _ints(1))
            to_nearest_even = builder.lshr(builder.add(bits, builder.add(is_odd, _ints(0x7FFF))), _ints(16))
            is_nan = builder.fcmp_unordered("uno", value, value)
            return builder.trunc(builder.select(is_nan, _ints(0x7FC0), to_nearest_even), _WORDS)
        if dtype == "float16":
            return builder.bitcast(builder.fptrunc(value, _HALVES), _WORDS)
        return value


def _ints(number: int) -> Any:
    return _INTS([number] * LANES)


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


@functools.cache
def loader(dtype: str) -> Any:
    """`load(address, count)` for elements of this dtype. The lanes from `count` on are zero."""
    return operation(vector, types.int64, types.int64)(
        lambda emit, address, count: emit.load(address, count, dtype)
    )


@functools.cache
def storer(dtype: str) -> Any:
    """`store(address, value, count)` for elements of this dtype."""
    return operation(types.void, types.int64, vector, types.int64)(
        lambda emit, address, value, count: emit.store(address, value, count, dtype)
    )


load = loader("float32")
store = storer("float32")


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
    chosen = cgutils.alloca_once(emit.builder, FLOATS)

    def choose(mask: Any) -> None:
        emit.builder.store(value if mask is None else emit.builder.select(mask, value, rest), chosen)

    emit.masked(count, choose)
    return emit.builder.load(chosen)


@operation(vector, vector, vector, vector, vector)
def if_less(emit: Emitter, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    return emit.builder.select(emit.builder.fcmp_ordered("<", left, right), then, otherwise)


@operation(vector, vector, vector, vector)
def if_nan(emit: Emitter, value: Any, then: Any, otherwise: Any) -> Any:
    return emit.builder.select(emit.builder.fcmp_unordered("uno", value, value), then, otherwise)


@operation(types.boolean, vector)
def any_nonzero(emit: Emitter, value: Any) -> Any:
    """Whether a lane is not zero. A NaN is not."""
    lanes = emit.builder.bitcast(emit.builder.fcmp_unordered("!=", value, FLOATS(None)), ir.IntType(LANES))
    return emit.builder.icmp_unsigned("!=", lanes, lanes.type(0))


@operation(types.float32, vector)
def total(emit: Emitter, value: Any) -> Any:
    for half in reversed(_LANE_BITS):
        value = emit.builder.fadd(value, emit.shuffle(value, value, [lane ^ half for lane in range(LANES)]))
    return emit.builder.extract_element(value, _INT(0))


@operation(types.float32, vector)
def greatest(emit: Emitter, value: Any) -> Any:
    """The greatest lane that is not a NaN."""
    return emit.call(f"vector.reduce.fmax.v{LANES}f32", ir.FloatType(), value)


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
    scale = builder.bitcast(builder.shl(builder.bitcast(rounded, _INTS), _ints(23)), FLOATS)
    return builder.select(tiny, constant(0), builder.fmul(series, scale))


def emit_transpose(emit: Emitter, lines: list[Any]) -> list[Any]:
    """The columns of `LANES` vectors. All but the last rounds shuffle within 128 bits, which is cheaper."""
    groups = range(0, LANES, 4)

    def within_groups(first: Any, second: Any, *picks: int) -> Any:
        lanes = [group + pick % 4 + pick // 4 * LANES for group in groups for pick in picks]
        return emit.shuffle(first, second, lanes)

    turned = []
    for group in groups:
        a, b, c, d = lines[group : group + 4]
        for picks in ((0, 4, 1, 5), (2, 6, 3, 7)):
            upper, lower = within_groups(a, b, *picks), within_groups(c, d, *picks)
            turned += [within_groups(upper, lower, 0, 1, 4, 5), within_groups(upper, lower, 2, 3, 6, 7)]
    for bit in _LANE_BITS[2:]:
        low = [lane + LANES - bit if lane & bit else lane for lane in range(LANES)]
        turned = [
            emit.shuffle(turned[row & ~bit], turned[row | bit], [lane + (row & bit) for lane in low])
            for row in range(LANES)
        ]
    return turned


@functools.cache
def transposer(dtype: str) -> Any:
    """`transpose(target, target_step, source, step, rows, columns)`, from this dtype to float32.

    It writes up to `LANES` rows of up to `LANES` columns, `step` bytes apart, as rows `target_step` apart.
    """

    @operation(types.void, *[types.int64] * 6)
    def transpose(
        emit: Emitter, target: Any, target_step: Any, source: Any, step: Any, rows: Any, columns: Any
    ) -> None:
        builder = emit.builder

        def line(start: Any, step: Any, index: int, count: Any) -> Any:
            """Lines past the end stand for the last one."""
            clamped = emit.least(count.type(index), builder.sub(count, count.type(1)))
            return builder.add(start, builder.mul(step, clamped))

        lines = [emit.load(line(source, step, row, rows), columns, dtype) for row in range(LANES)]
        lines = emit_transpose(emit, lines)
        for column in reversed(range(LANES)):
            emit.store(line(target, target_step, column, columns), lines[column], rows)

    return transpose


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
