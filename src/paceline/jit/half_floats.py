"""LLVM IR that converts between float32 and the 16-bit floats, for scalars and vectors alike.

Numba has no 16-bit floats, so compiled code holds them as 16-bit integers. A dtype is given by its name.
"""

from llvmlite import ir

_BFLOAT16_NAN = 0x7FC0


def emit_widen(builder: ir.IRBuilder, stored: ir.Value, dtype: str) -> ir.Value:
    """Convert the bits of a "bfloat16" or a "float16" to float32. A "float32" stays as it is."""
    floats = _shaped_like(stored, ir.FloatType())
    if dtype == "bfloat16":
        bits = builder.zext(stored, _shaped_like(stored, ir.IntType(32)))
        return builder.bitcast(builder.shl(bits, bits.type(16)), floats)
    if dtype == "float16":
        return builder.fpext(builder.bitcast(stored, _shaped_like(stored, ir.HalfType())), floats)
    return stored


def emit_narrow(builder: ir.IRBuilder, value: ir.Value, dtype: str, checks_nan: bool = True) -> ir.Value:
    """Round float32 to the bits of the nearest "bfloat16" or "float16". For "float32" it stays as it is.

    Without `checks_nan`, a NaN that has any of its low 16 bits set may round to a bfloat16 number.
    """
    words = _shaped_like(value, ir.IntType(16))
    if dtype == "bfloat16":
        ints = _shaped_like(value, ir.IntType(32))
        bits = builder.bitcast(value, ints)
        is_odd = builder.and_(builder.lshr(bits, ints(16)), ints(1))  # Ties go to the even neighbour.
        rounded = builder.lshr(builder.add(builder.add(bits, ints(0x7FFF)), is_odd), ints(16))
        if checks_nan:
            is_nan = builder.fcmp_unordered("uno", value, value)
            rounded = builder.select(is_nan, ints(_BFLOAT16_NAN), rounded)
        return builder.trunc(rounded, words)
    if dtype == "float16":
        return builder.bitcast(builder.fptrunc(value, _shaped_like(value, ir.HalfType())), words)
    return value


def _shaped_like(value: ir.Value, element: ir.Type) -> ir.Type:
    """The type `element`, or a vector of it if `value` is a vector."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element
