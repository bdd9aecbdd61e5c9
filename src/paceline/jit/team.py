"""Shares a loop among PyTorch's threads without the GIL, for kernels that last only microseconds."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from paceline.jit.cache import KernelCache
from paceline.jit.compile import helper, kernel, variant

_START = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_START_ADDRESS = ctypes.cast(_START or 0, ctypes.c_void_p).value or 0
_NO_MEMORY = torch.UntypedStorage(0)
_TASK = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])


@intrinsic
def _on_team(typing: Any, _start: Any, _threads: Any, function: Any, shared: Any) -> Any:
    """Call `function(part, *shared)` for each part below `shared[0]`, on whichever thread is free."""
    inner = typing.resolve_function_type(function, (types.int64, *shared), {})
    compiled = function.dispatcher.overloads[inner.args]

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        start, threads, _, values = arguments
        state = cgutils.alloca_once_value(
            builder, cgutils.make_anonymous_struct(builder, [start.type(0), values])
        )

        task = ir.Function(builder.module, _TASK, builder.module.get_unique_name("task"))
        task.linkage = "internal"
        body = ir.IRBuilder(task.append_basic_block())
        seen = body.bitcast(task.args[0], state.type)
        values = cgutils.unpack_tuple(body, body.load(cgutils.gep_inbounds(body, seen, 0, 1)))
        loop = task.append_basic_block()
        body.branch(loop)
        body.position_at_end(loop)
        part = body.atomic_rmw("add", cgutils.gep_inbounds(body, seen, 0, 0), start.type(1), "monotonic")
        with body.if_then(body.icmp_signed(">=", part, values[0])):
            body.ret_void()
        context.call_internal_no_propagate(body, compiled.fndesc, inner, [part, *values])
        body.branch(loop)
        context.add_linking_libs([compiled.library])

        data = builder.bitcast(state, cgutils.voidptr_t)
        with builder.if_else(builder.icmp_signed(">", threads, threads.type(1))) as (many, one):
            with many:
                given = [task, data, builder.trunc(threads, cgutils.int32_t), cgutils.int32_t(0)]
                kind = ir.FunctionType(ir.VoidType(), [value.type for value in given])
                builder.call(builder.inttoptr(start, kind.as_pointer()), given)
            with one:
                builder.call(task, [data], attrs=("noinline",))

    return types.void(types.int64, types.int64, function, shared), generate


def parallel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile `function(start, stop, work, *arguments)` into `run(count, grain, workspace, *arguments)`.

    The ranges cover `count`, each at least `grain` long, and `work` is `workspace` bytes of a range's own.
    """
    body, labels = helper(function), (function.__module__, function.__name__)

    def one_range(part: int, parts: int, count: int, work: int, workspace: int, arguments: Any) -> None:
        body(count * part // parts, count * (part + 1) // parts, work + part * workspace, *arguments)

    each = helper(variant(one_range, *labels))

    def all_ranges(start: int, threads: int, *shared: Any) -> None:
        _on_team(start, threads, each, shared)

    compiled: Any = kernel(variant(all_ranges, *labels))
    compiled._cache = KernelCache(function)

    def run(count: int, grain: int, workspace: int, *arguments: Any) -> None:
        threads = torch.get_num_threads() if _START_ADDRESS and count >= 2 * grain else 1
        parts = min(threads, count // (grain or 1)) or 1
        workspace = (workspace + 63) & -64
        memory = torch.UntypedStorage(parts * workspace) if workspace else _NO_MEMORY
        # A smaller team would make OpenMP end the spare threads, and start them again for the next operator.
        compiled(
            _START_ADDRESS, threads if parts > 1 else 1, parts, count, memory.data_ptr(), workspace, arguments
        )

    return run
