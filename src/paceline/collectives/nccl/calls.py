"""Launches a `CollectiveCall` as one of NCCL's collectives, on the current stream."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline._torch.distributed import all_gather_options, flat_all_gather, flat_reduce_scatter
from paceline._torch.tensors import copy_all
from paceline.collectives.call import CollectiveCall
from paceline.kernels.dtypes import dtype_name

_OPS = {name: getattr(dist.ReduceOp, name.upper()) for name in ("sum", "avg", "product", "min", "max")}
_OPS_ON_BOOLS = {"bor": "max", "max": "max", "band": "min", "min": "min", "product": "min"}  # As bytes.
_OTHER_DTYPES = (torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64)  # Beside the floats.


def reduce_op(call: CollectiveCall) -> Any:
    """NCCL's op for a call that reduces. Raises `TypeError` for bitwise ops and for most integer types."""
    name = _OPS_ON_BOOLS.get(call.op) if call.dtype == torch.bool else call.op
    if name not in _OPS or not (call.dtype.is_floating_point or call.dtype in _OTHER_DTYPES):
        raise TypeError(f"{call.name} cannot take the {call.op} of {dtype_name(call.dtype)} tensors on GPUs.")
    return _OPS[name]


def launch(nccl: Any, call: CollectiveCall, buffers: Sequence[Tensor]) -> None:
    """Launch `call` on a `ProcessGroupNCCL`. Data that is not reduced goes as bytes, so any dtype will do."""
    dtype = call.dtype if call.op and call.dtype != torch.bool else torch.uint8
    flats = [buffer.detach().as_strided([buffer.numel()], [1]).view(dtype) for buffer in buffers]
    size = nccl.size()
    scale = call.dtype.itemsize // dtype.itemsize
    sizes = [count * scale for count in call.part_sizes(size)]
    recv_sizes = [count * scale for count in call.recv_sizes]
    if not (any(sizes) or recv_sizes):
        return

    def run(collective: Callable[..., Any], options: Any, *arguments: Any) -> None:
        options.asyncOp = False  # NCCL then uses the current stream, and the host still does not wait.
        if call.op:
            options.reduceOp = reduce_op(call)
        if call.root >= 0:
            options.rootRank = call.root
        work = collective(*arguments, options)
        if work is not None:
            work.wait()

    # Lists go through the flat collectives. For all-gather and reduce-scatter, parts are padded to one width.
    match call.name:
        case "all_reduce":
            run(nccl.allreduce, dist.AllreduceOptions(), flats)
        case "reduce":
            run(nccl.reduce, dist.ReduceOptions(), flats)
        case "broadcast":
            run(nccl.broadcast, dist.BroadcastOptions(), flats)
        case "gather":
            source, *targets = flats
            run(nccl.gather, dist.GatherOptions(), [targets] if targets else [], [source])
        case "scatter":
            *sources, target = flats
            run(nccl.scatter, dist.ScatterOptions(), [target], [sources] if sources else [])
        case "all_gather" if call.is_list:
            source, *targets = flats
            rows = source.new_empty(size, max(sizes))
            run(flat_all_gather(nccl), all_gather_options(), rows.view(-1), _padded([source], max(sizes)))
            copy_all(targets, [row[:count] for row, count in zip(rows, sizes, strict=True)])
        case "all_gather":
            source, target = flats
            run(flat_all_gather(nccl), all_gather_options(), target, source)
        case "reduce_scatter" if call.is_list:
            *sources, target = flats
            result = target.new_empty(max(sizes))
            run(flat_reduce_scatter(nccl), dist.ReduceScatterOptions(), result, _padded(sources, max(sizes)))
            target.copy_(result[: len(target)])
        case "reduce_scatter":
            source, target = flats
            run(flat_reduce_scatter(nccl), dist.ReduceScatterOptions(), target, source)
        case "all_to_all" if call.is_list:
            source = torch.cat(flats[:size])
            result = source.new_empty(sum(recv_sizes))
            run(nccl.alltoall_base, dist.AllToAllOptions(), result, source, recv_sizes, sizes)
            copy_all(flats[size:], result.split(recv_sizes))
        case _:
            source, target = flats
            run(nccl.alltoall_base, dist.AllToAllOptions(), target, source, recv_sizes, sizes)


def _padded(parts: Sequence[Tensor], width: int) -> Tensor:
    """The parts end to end, each padded with zeros to `width`."""
    pieces = []
    for part in parts:
        pieces.append(part)
        if len(part) < width:
            pieces.append(part.new_zeros(width - len(part)))
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
