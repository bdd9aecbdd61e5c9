"""Numba intrinsics: sequentially consistent atomics on 64-bit words, and the system calls that waits need.

Only compiled code can call them. Addresses are plain integers.
"""

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_WORD = ir.IntType(64)
_CLOCK_MONOTONIC = 1
_X86 = platform.machine() == "x86_64"

SUPPORTED = platform.system() == "Linux" and platform.machine() in ("x86_64", "aarch64")
SYS_FUTEX = 202 if _X86 else 98
SYS_SCHED_YIELD = 24 if _X86 else 124


@intrinsic
def load(_typing: Any, _address: Any) -> Any:
    """`load(address)` reads a word."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(arguments[0], _WORD.as_pointer()), "seq_cst", 8)

    return types.int64(types.int64), generate


def _read_modify_write(operation: str) -> Any:
    """An intrinsic `f(address, value)` that updates a word, and returns what it held before."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        word = builder.inttoptr(arguments[0], _WORD.as_pointer())
        return builder.atomic_rmw(operation, word, arguments[1], "seq_cst")

    return intrinsic(lambda _typing, _address, _value: (types.int64(types.int64, types.int64), generate))


swap = _read_modify_write("xchg")  # It also serves as the atomic store.
add = _read_modify_write("add")


@intrinsic
def pause(_typing: Any) -> Any:
    """`pause()` tells the core that this is a spin loop."""

    def generate(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> None:
        name = "llvm.x86.sse2.pause" if _X86 else "llvm.aarch64.hint"
        hints = [] if _X86 else [ir.IntType(32)(1)]  # ARM's hint 1 is YIELD.
        kind = ir.FunctionType(ir.VoidType(), [hint.type for hint in hints])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), hints)

    return types.void(), generate


@intrinsic
def syscall(_typing: Any, _number: Any, _first: Any, _second: Any, _third: Any, _fourth: Any) -> Any:
    """`syscall(number, a, b, c, d)` makes a system call, and returns its result."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_WORD, [_WORD], var_arg=True)
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, "syscall"), arguments)

    return types.int64(*[types.int64] * 5), generate


@intrinsic
def nanoseconds(_typing: Any) -> Any:
    """`nanoseconds()` reads the monotonic clock."""

    def generate(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        clock = ir.IntType(32)
        kind = ir.FunctionType(clock, [clock, _WORD.as_pointer()])
        time = cgutils.alloca_once(builder, _WORD, 2)
        builder.call(
            cgutils.get_or_insert_function(builder.module, kind, "clock_gettime"),
            [clock(_CLOCK_MONOTONIC), time],
        )
        seconds = builder.load(time)
        rest = builder.load(builder.gep(time, [_WORD(1)]))
        return builder.add(builder.mul(seconds, _WORD(10**9)), rest)

    return types.int64(), generate
