"""Raw memory for compiled code. An address is an int64, which costs next to nothing to pass from Python.

These are Numba intrinsics: each takes the types of its arguments, after a typing context that callers leave
out, and returns a signature and a function that emits LLVM IR. Python cannot call them.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from paceline.jit.target import CACHE_LINE


@intrinsic
def at(_typing: Any, address: Any, dtype: Any) -> Any:
    """A typed pointer: `at(address, np.float32)[i]` is element i of the array at `address`."""
    pointer = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64, dtype), generate


@intrinsic
def address_of(_typing: Any, pointer: Any) -> Any:
    """The address that a pointer from `at` or `scratch` holds."""

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        return builder.ptrtoint(arguments[0], ir.IntType(64))

    return types.int64(pointer), generate


@intrinsic
def start_of(_typing: Any, buffer: Any) -> Any:
    """The address of a buffer that Python passed."""

    def generate(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        data = context.make_array(buffer)(context, builder, arguments[0]).data
        return builder.ptrtoint(data, ir.IntType(64))

    return types.int64(buffer), generate


@intrinsic(prefer_literal=True)
def scratch(_typing: Any, count: Any, dtype: Any) -> Any:
    """A pointer to `count` elements on the stack, aligned to a cache line. `count` must be a constant."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: ir.IRBuilder, _signature: Any, _arguments: Any) -> ir.Value:
        memory = cgutils.alloca_once(builder, context.get_data_type(dtype.dtype), count.literal_value)
        memory.align = CACHE_LINE
        return memory

    return types.CPointer(dtype.dtype)(count, dtype), generate


@intrinsic
def copy(_typing: Any, _target: Any, _source: Any, _nbytes: Any) -> Any:
    """C's `memmove`: `copy(target, source, nbytes)`."""

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        *addresses, nbytes = arguments
        target, source = (builder.inttoptr(address, cgutils.voidptr_t) for address in addresses)
        cgutils.raw_memmove(builder, target, source, nbytes, 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def call(_typing: Any, _address: Any, integers: Any) -> Any:
    """Run a function that `compile.routine` compiled: `call(address, (a, b, ...))`."""

    def generate(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        address, packed = arguments
        values = [
            context.cast(builder, value, value_type, types.int64)
            for value, value_type in zip(cgutils.unpack_tuple(builder, packed), integers, strict=True)
        ]
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(address, function_type.as_pointer()), values)

    return types.void(types.int64, integers), generate
