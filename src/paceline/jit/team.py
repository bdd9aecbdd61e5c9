"""Parallel loops on the team of OpenMP threads that PyTorch's own operators use.

No thread takes the GIL, so this pays even for kernels that last only microseconds.
"""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from paceline._torch.openmp import parallel_region_address
from paceline.jit.cache import KernelCache
from paceline.jit.compile import helper, kernel, variant
from paceline.jit.target import CACHE_LINE

_NO_WORKSPACE = torch.UntypedStorage(0)
_TASK_TYPE = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
_NEXT_CHUNK, _ARGUMENTS = range(2)  # The fields of the struct that a team's threads share.


def parallel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile the body of a loop into a function that divides the loop among PyTorch's threads.

    Args:
        function: `function(start, stop, work, *arguments)` does the iterations from `start` up to `stop`.
            `work` is the address of scratch memory that no other call shares.

    Returns:
        `run(count, grain, workspace, *arguments)`, which does `count` iterations. As in `at::parallel_for`,
        `grain` is the fewest that are worth a thread. `workspace` is the size of `work` in bytes.
    """
    body = helper(function)
    labels = function.__module__, function.__name__

    def one_chunk(chunk: int, chunks: int, count: int, work: int, workspace: int, arguments: Any) -> None:
        body(count * chunk // chunks, count * (chunk + 1) // chunks, work + chunk * workspace, *arguments)

    run_chunk = helper(variant(one_chunk, *labels))

    def all_chunks(region: int, threads: int, *shared: Any) -> None:
        _run_on_team(region, threads, run_chunk, shared)

    compiled: Any = kernel(variant(all_chunks, *labels))
    compiled._cache = KernelCache(function)  # So that the entry depends on the file of the loop's body.

    def run(count: int, grain: int, workspace: int, *arguments: Any) -> None:
        region = parallel_region_address() if count >= 2 * grain else 0
        threads = torch.get_num_threads() if region else 1
        chunks = min(threads, count // (grain or 1)) or 1
        workspace = (workspace + CACHE_LINE - 1) & -CACHE_LINE
        memory = torch.UntypedStorage(chunks * workspace) if workspace else _NO_WORKSPACE
        # A smaller team would make OpenMP end the spare threads, and start them again for the next operator.
        compiled(region, threads if chunks > 1 else 1, chunks, count, memory.data_ptr(), workspace, arguments)

    return run


@intrinsic
def _run_on_team(typing: Any, _region: Any, _threads: Any, function: Any, shared: Any) -> Any:
    """Call `function(chunk, *shared)` for each chunk below `shared[0]`, on whichever thread is free.

    `region` is the address of `GOMP_parallel`. It is not used if `threads` is 1.
    """
    signature = typing.resolve_function_type(function, (types.int64, *shared), {})
    compiled = function.dispatcher.overloads[signature.args]

    def define_task(context: Any, module: ir.Module, state_type: ir.Type) -> ir.Function:
        """What each thread runs: it takes chunks from an atomic counter until none is left."""
        task = ir.Function(module, _TASK_TYPE, module.get_unique_name("task"))
        task.linkage = "internal"
        builder = ir.IRBuilder(task.append_basic_block())
        state = builder.bitcast(task.args[0], state_type)
        packed = builder.load(cgutils.gep_inbounds(builder, state, 0, _ARGUMENTS))
        chunks, *rest = cgutils.unpack_tuple(builder, packed)
        loop = task.append_basic_block()
        builder.branch(loop)
        builder.position_at_end(loop)
        counter = cgutils.gep_inbounds(builder, state, 0, _NEXT_CHUNK)
        chunk = builder.atomic_rmw("add", counter, chunks.type(1), "monotonic")
        with builder.if_then(builder.icmp_signed(">=", chunk, chunks)):
            builder.ret_void()
        context.call_internal_no_propagate(builder, compiled.fndesc, signature, [chunk, chunks, *rest])
        builder.branch(loop)
        context.add_linking_libs([compiled.library])
        return task

    def generate(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        region, threads, _, packed = arguments
        fields = cgutils.make_anonymous_struct(builder, [threads.type(0), packed])
        state = cgutils.alloca_once_value(builder, fields)
        task = define_task(context, builder.module, state.type)
        data = builder.bitcast(state, cgutils.voidptr_t)
        with builder.if_else(builder.icmp_signed(">", threads, threads.type(1))) as (on_team, alone):
            with on_team:
                values = [task, data, builder.trunc(threads, cgutils.int32_t), cgutils.int32_t(0)]
                region_type = ir.FunctionType(ir.VoidType(), [value.type for value in values])
                builder.call(builder.inttoptr(region, region_type.as_pointer()), values)
            with alone:
                builder.call(task, [data], attrs=("noinline",))

    return types.void(types.int64, types.int64, function, shared), generate
