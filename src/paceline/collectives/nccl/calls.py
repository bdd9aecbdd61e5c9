"""A `Call` as NCCL's collectives, launched on the current stream."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from paceline.collectives.call import Call
from paceline.kernels.dtypes import dtype_name

_OPS = {name: getattr(dist.ReduceOp, name.upper()) for name in ("sum", "avg", "product", "min", "max")}
_OF_BOOLS = {"bor": "max", "max": "max", "band": "min", "min": "min", "product": "min"}
_INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)


def reduction(call: Call) -> Any:
    """NCCL's reduction for a call that has one. It has none of bits, and few integers."""
    name = _OF_BOOLS.get(call.op) if call.dtype == torch.bool else call.op
    if name not in _OPS or not (call.dtype.is_floating_point or call.dtype in (*_INTEGERS, torch.bool)):
        raise TypeError(f"{call.name} cannot take the {call.op} of {dtype_name(call.dtype)} tensors on GPUs.")
    return _OPS[name]


def launch(nccl: Any, call: Call, buffers: Sequence[Tensor]) -> None:
    """What is only moved travels as bytes, so that any dtype will do."""
    dtype = call.dtype if call.op and call.dtype != torch.bool else torch.uint8
    flats = [buffer.detach().as_strided([buffer.numel()], [1]).view(dtype) for buffer in buffers]
    size = nccl.size()
    sizes, gets = (
        [count * call.dtype.itemsize // dtype.itemsize for count in counts]
        for counts in (call.parts(size), call.gets)
    )
    if not (any(sizes) or gets):
        return
    match call.name:
        case "all_reduce":
            _run(nccl.allreduce, c10d.AllreduceOptions(), call, flats)
        case "reduce":
            _run(nccl.reduce, c10d.ReduceOptions(), call, flats)
        case "broadcast":
            _run(nccl.broadcast, c10d.BroadcastOptions(), call, flats)
        case "gather":
            _run(nccl.gather, c10d.GatherOptions(), call, [flats[1:]] if flats[1:] else [], flats[:1])
        case "scatter":
            _run(nccl.scatter, c10d.ScatterOptions(), call, flats[-1:], [flats[:-1]] if flats[1:] else [])
        case "all_gather" if call.listed:  # Parts are padded to the widest.
            rows = flats[0].new_empty(size, max(sizes))
            own = _padded(flats[:1], max(sizes))
            _run(nccl._allgather_base, c10d.AllgatherOptions(), call, rows.view(-1), own)
            torch._foreach_copy_(flats[1:], [row[:count] for row, count in zip(rows, sizes, strict=True)])
        case "all_gather":
            _run(nccl._allgather_base, c10d.AllgatherOptions(), call, flats[1], flats[0])
        case "reduce_scatter" if call.listed:
            own, given = flats[0].new_empty(max(sizes)), _padded(flats[:-1], max(sizes))
            _run(nccl._reduce_scatter_base, c10d.ReduceScatterOptions(), call, own, given)
            flats[-1].copy_(own[: len(flats[-1])])
        case "reduce_scatter":
            _run(nccl._reduce_scatter_base, c10d.ReduceScatterOptions(), call, flats[1], flats[0])
        case "all_to_all" if call.listed:
            got, given = flats[0].new_empty(sum(gets)), torch.cat(flats[:size])
            _run(nccl.alltoall_base, c10d.AllToAllOptions(), call, got, given, gets, sizes)
            torch._foreach_copy_(flats[size:], got.split(gets))
        case _:
            _run(nccl.alltoall_base, c10d.AllToAllOptions(), call, flats[1], flats[0], gets, sizes)


def _run(collective: Any, options: Any, call: Call, *arguments: Any) -> None:
    options.asyncOp = False  # NCCL then uses the current stream, and the host still does not wait.
    if call.op:
        options.reduceOp = reduction(call)
    if call.root >= 0:
        options.rootRank = call.root
    if (work := collective(*arguments, options)) is not None:
        work.wait()


def _padded(parts: Sequence[Tensor], width: int) -> Tensor:
    pieces = [
        piece
        for part in parts
        for piece in ([part] if len(part) == width else [part, part.new_zeros(width - len(part))])
    ]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
