"""Raw memory for compiled code. An address is an int64, which costs a call from Python next to nothing."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def at(_typing: Any, address: Any, dtype: Any) -> Any:
    """`at(address, np.float32)[i]` is element i of the array at `address`."""
    pointer = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64, dtype), generate


@intrinsic
def address_of(_typing: Any, pointer: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], ir.IntType(64))

    return types.int64(pointer), generate


@intrinsic
def start_of(_typing: Any, buffer: Any) -> Any:
    """The address of a buffer that Python passed."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        data = context.make_array(buffer)(context, builder, arguments[0]).data
        return builder.ptrtoint(data, ir.IntType(64))

    return types.int64(buffer), generate


@intrinsic(prefer_literal=True)
def scratch(_typing: Any, count: Any, dtype: Any) -> Any:
    """A pointer to a constant `count` of elements on the stack, aligned to a cache line."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        memory = cgutils.alloca_once(builder, context.get_data_type(dtype.dtype), count.literal_value)
        memory.align = 64
        return memory

    return types.CPointer(dtype.dtype)(count, dtype), generate


@intrinsic
def copy(_typing: Any, _target: Any, _source: Any, _nbytes: Any) -> Any:
    """`copy(target, source, nbytes)` is C's memmove."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        target, source = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memmove(builder, target, source, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def call(_typing: Any, _address: Any, integers: Any) -> Any:
    """`call(address, (a, b, ...))` runs what `compile.routine` compiled."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        values = [
            context.cast(builder, value, kind, types.int64)
            for value, kind in zip(cgutils.unpack_tuple(builder, arguments[1]), integers, strict=True)
        ]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), values)

    return types.void(types.int64, integers), generate
