"""Writing SIMD operations in LLVM IR: the `vector` type, an IR builder for it, and `vector_intrinsic`.

Most kernels need only the finished operations in `vectors`. This is for adding one, and for inner loops that
must be unrolled further than Numba's front end can.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from paceline.jit.half_floats import emit_narrow, emit_widen
from paceline.jit.target import HAS_MASKS, LANES

INT32 = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTS = ir.VectorType(INT32, LANES)
_WORDS = ir.VectorType(ir.IntType(16), LANES)
_ALIGNMENT = 2  # Bytes. No more than that of the smallest element is assumed.


class _VectorType(types.Type):
    """Numba's type for a register of `LANES` float32 values."""


vector = _VectorType("vector")
register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, FLOATS))


class Emitter:
    """An LLVM IR builder with methods for vectors. Addresses are int64 values, in bytes."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Call the intrinsic `llvm.<name>`."""
        function_type = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, function_type, f"llvm.{name}")
        return self.builder.call(function, arguments)

    def shuffle(self, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
        """Pick lanes from two vectors. Those of `second` are numbered from `LANES`."""
        return self.builder.shuffle_vector(first, second, INTS(lanes))

    def splat(self, scalar: ir.Value) -> ir.Value:
        """A vector with `scalar` in every lane."""
        first = self.builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, INT32(0))
        return self.shuffle(first, first, [0] * LANES)

    def minimum(self, first: ir.Value, second: ir.Value) -> ir.Value:
        """The lesser of two signed integers."""
        return self.builder.select(self.builder.icmp_signed("<", first, second), first, second)

    def fma(self, first: ir.Value, second: ir.Value, third: ir.Value) -> ir.Value:
        """`first * second + third`, fused where the CPU can."""
        return self.call(f"fmuladd.v{LANES}f32", FLOATS, first, second, third)

    def pointer(self, address: ir.Value, pointee: ir.Type = FLOATS) -> ir.Value:
        """Convert an address to a pointer."""
        return self.builder.inttoptr(address, pointee.as_pointer())

    def load(self, address: ir.Value, count: ir.Value | None = None, dtype: str = "float32") -> ir.Value:
        """Read elements of `dtype`, and widen them to float32. The lanes from `count` on are zero."""
        stored = FLOATS if dtype == "float32" else _WORDS
        pointer = self.pointer(address, stored)
        loaded = cgutils.alloca_once(self.builder, stored)

        def read(mask: ir.Value | None) -> None:
            if mask is None:
                value = self.builder.load(pointer, align=_ALIGNMENT)
            else:
                name = _masked_name("load", dtype)
                value = self.call(name, stored, pointer, INT32(_ALIGNMENT), mask, stored(None))
            self.builder.store(value, loaded)

        self.with_mask(count, read)
        return emit_widen(self.builder, self.builder.load(loaded), dtype)

    def store(
        self, address: ir.Value, value: ir.Value, count: ir.Value | None = None, dtype: str = "float32"
    ) -> None:
        """Round the first `count` lanes to `dtype`, and write them."""
        value = emit_narrow(self.builder, value, dtype)
        pointer = self.pointer(address, value.type)

        def write(mask: ir.Value | None) -> None:
            if mask is None:
                self.builder.store(value, pointer, align=_ALIGNMENT)
            else:
                name = _masked_name("store", dtype)
                self.call(name, ir.VoidType(), value, pointer, INT32(_ALIGNMENT), mask)

        self.with_mask(count, write)

    def prefetch(self, pointer: ir.Value, level: int = 2) -> None:
        """Ask for a cache line to be brought to the cache of this level. An invalid address does no harm."""
        line = self.builder.bitcast(pointer, cgutils.voidptr_t)
        is_write = INT32(0)
        locality = INT32(4 - level)
        is_data = INT32(1)
        self.call("prefetch.p0", ir.VoidType(), line, is_write, locality, is_data)

    def with_mask(self, count: ir.Value | None, access: Callable[[ir.Value | None], None]) -> None:
        """Emit `access(mask)`, with a mask of the first `count` lanes, or None for all.

        Where masks are slow, `access` is emitted twice, and a whole vector takes the branch that has none.
        """
        if count is None:
            access(None)
        elif HAS_MASKS:
            access(self._mask(count))
        else:
            is_whole = self.builder.icmp_signed(">=", count, count.type(LANES))
            with self.builder.if_else(is_whole, likely=True) as (whole, partial):
                with whole:
                    access(None)
                with partial:
                    access(self._mask(count))

    def _mask(self, count: ir.Value) -> ir.Value:
        count = self.builder.trunc(self.minimum(count, count.type(LANES)), INT32)
        return self.builder.icmp_signed("<", INTS(list(range(LANES))), self.splat(count))


def _masked_name(access: str, dtype: str) -> str:
    element = "f32" if dtype == "float32" else "i16"
    return f"masked.{access}.v{LANES}{element}.p0"


def vector_intrinsic(result: types.Type, *parameters: types.Type) -> Callable[[Callable[..., Any]], Any]:
    """A decorator that turns `emit(emitter, *values)` into a function for compiled code to call.

    Callers leave out `emitter`. Their arguments are converted to the Numba types in `parameters`, and a
    number that is given for a `vector` stands for all its lanes.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
            emitter = Emitter(builder)
            values = []
            given = cgutils.unpack_tuple(builder, arguments[0])
            for value, given_type, wanted_type in zip(given, signature.args[0], parameters, strict=True):
                if wanted_type == vector and given_type != vector:
                    values.append(emitter.splat(context.cast(builder, value, given_type, types.float32)))
                else:
                    values.append(context.cast(builder, value, given_type, wanted_type))
            return emit(emitter, *values)

        return intrinsic(lambda _typing, *given: (result(types.StarArgTuple.from_types(given)), generate))

    return define
