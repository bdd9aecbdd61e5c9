"""The face that `torch.distributed` sees.

A real Gloo backend is registered on the group, because FSDP, DTensor and checkpointing look for one. PyTorch
would silently run on it any operation that is not defined here, under any name that it has had.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from paceline.cluster.address import LOOPBACK
from paceline.cluster.meeting import Meeting
from paceline.collectives import gloo
from paceline.collectives.group import Group
from paceline.collectives.mailbox import ANYONE
from paceline.register import NAME
from paceline.work import DONE, Work

Tensor = torch.Tensor
Tensors = Sequence[Tensor]

# A reduction hashes to its number, which is the quickest way to read it.
_OPS = {op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_AllreduceOptions = dist.AllreduceOptions
_DEFAULTS = dist.ReduceOptions()  # It has every field that is read here, at its default.


class ProcessGroupPaceline(dist.ProcessGroup):
    """Besides PyTorch's options, methods take the short forms of its own groups, such as `allreduce(tensor)`."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta, names: Sequence[int]
    ) -> None:
        super().__init__(rank, size)  # type: ignore[call-overload]
        self._store = store
        meeting = Meeting(store, rank, list(names or range(size)), timeout.total_seconds())
        self.group = Group(meeting)
        transport, self._all_reduce_again = self.group.transport, self.group.all_reduce_again
        self._gloo = (
            transport.backend
            if isinstance(transport, gloo.GlooTransport)
            else gloo.connect(meeting, LOOPBACK)
        )
        self._register_backend(torch.device("cpu"), self.BackendType.GLOO, self._gloo)
        self._set_default_backend(self.BackendType.GLOO)

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> dist.Store:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        transport = self.group.transport
        transport.timeout = transport.mailbox.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self.group.close()

    def abort(self) -> None:
        self.group.close(abort=True)

    def allreduce(self, tensors: Any, opts: Any = _DEFAULTS, op: Any = None) -> Work:
        if type(opts) is _AllreduceOptions and not opts.asyncOp:
            (tensor,) = tensors
            if self._all_reduce_again(tensor, _OPS[hash(opts.reduceOp)]):
                return DONE
        opts = _options(opts, op)
        return self._reduce(_one(tensors, "all_reduce"), opts, opts.asyncOp, -1)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        return self._each(opts, lambda tensor, later: self._reduce(tensor, opts, later, -1), tensors)

    def reduce(self, tensors: Any, opts: Any = _DEFAULTS, op: Any = None) -> Work:
        opts = _options(opts, op)
        return self._reduce(_one(tensors, "reduce"), opts, opts.asyncOp, self.group.check_rank(opts.rootRank))

    def broadcast(self, tensors: Any, opts: Any = _DEFAULTS) -> Work:
        opts = _options(opts)
        return self.group.broadcast(_one(tensors, "broadcast"), opts.rootRank, opts.asyncOp)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = _DEFAULTS) -> Work:
        return self.group.all_gather(_parts(outputs, "all_gather"), _one(inputs, "all_gather"), opts.asyncOp)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = _DEFAULTS) -> Work:
        return self.group.all_gather(output, tensor, opts.asyncOp)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        return self._each(opts, self.group.all_gather, outputs, inputs)

    def allgather_coalesced(self, by_rank: Sequence[Tensors], inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        return self._each(opts, self.group.all_gather, list(zip(*by_rank, strict=True)), inputs)

    def gather(self, outputs: Any, inputs: Any, opts: Any = _DEFAULTS) -> Work:
        opts = _options(opts)
        root = self.group.check_rank(opts.rootRank)
        return self.group.all_gather(_parts(outputs, "gather"), _one(inputs, "gather"), opts.asyncOp, root)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = _DEFAULTS) -> Work:
        opts = _options(opts)
        return self.group.scatter(
            _one(outputs, "scatter"), _parts(inputs, "scatter"), opts.rootRank, opts.asyncOp
        )

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = _DEFAULTS, op: Any = None) -> Work:
        opts, name = _options(opts, op), "reduce_scatter"
        return self._reduce_scatter(_one(outputs, name), _parts(inputs, name), opts, opts.asyncOp)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = _DEFAULTS) -> Work:
        return self._reduce_scatter(output, tensor, opts, opts.asyncOp)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS
    ) -> Work:
        return self._each(
            opts, lambda got, given, later: self._reduce_scatter(got, given, opts, later), outputs, inputs
        )

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        return self.group.all_to_all(outputs, inputs, opts.asyncOp)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        rows_got: list[int],
        rows_given: list[int],
        opts: Any = _DEFAULTS,
    ) -> Work:
        return self.group.all_to_all_rows(output, tensor, rows_got, rows_given, opts.asyncOp)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = _DEFAULTS, timeout: timedelta | None = None) -> Work:
        return self.group.barrier("barrier", opts.asyncOp, _seconds(timeout or opts.timeout))

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every rank that waits in vain names all the missing ranks, whatever `wait_all_ranks` says."""
        self.group.barrier(
            "monitored_barrier", timeout=timeout.total_seconds() or 1e-9 if timeout is not None else None
        )

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self.group.send(_one(tensors, "send"), self.group.check_rank(peer), tag)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self.group.receive(_one(tensors, "recv"), self.group.check_rank(peer), tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.group.receive(_one(tensors, "recv"), ANYONE, tag)

    def _reduce(self, tensor: Tensor, opts: Any, later: bool, root: int) -> Work:
        name = _OPS[hash(opts.reduceOp)]
        if name != "premul_sum":
            return self.group.all_reduce(tensor, name, later, root)
        scaled = _premultiplied(tensor, opts)
        work = self.group.all_reduce(scaled, "sum", later, root)
        wanted = root in (-1, self.group.rank)
        return self.group.enqueue(
            lambda: work.wait() and wanted and tensor.data.copy_(scaled), later, [tensor]
        )

    def _reduce_scatter(self, output: Tensor, inputs: Any, opts: Any, later: bool) -> Work:
        name = _OPS[hash(opts.reduceOp)]
        if name == "premul_sum":
            listed = not isinstance(inputs, Tensor)
            name, inputs = (
                "sum",
                [_premultiplied(part, opts) for part in inputs] if listed else _premultiplied(inputs, opts),
            )
        return self.group.reduce_scatter(output, inputs, name, later)

    def _each(self, opts: Any, collective: Callable[..., Work], outputs: Sequence, *inputs: Sequence) -> Work:
        """One `Work` for a collective on each of several tensors."""
        works = [
            collective(*arguments, opts.asyncOp) for arguments in list(zip(outputs, *inputs, strict=True))
        ]
        if not opts.asyncOp:
            return DONE
        results = [tensor for part in outputs for tensor in ([part] if isinstance(part, Tensor) else part)]
        return (
            works[0]
            if len(works) == 1
            else self.group.enqueue(lambda: [w.wait() for w in works], True, results)
        )


def _options(opts: Any, op: Any = None) -> Any:
    """The options that a short form's root or reduction stand for."""
    if op is None and hasattr(opts, "asyncOp"):
        return opts
    options = dist.ReduceOptions()
    for value in (opts, op):
        if isinstance(value, int):
            options.rootRank = value
        elif isinstance(value, dist.ReduceOp | dist.ReduceOp.RedOpType):
            options.reduceOp = value
    return options


def _premultiplied(tensor: Tensor, opts: Any) -> Tensor:
    if not tensor.is_floating_point():
        raise TypeError(f"A premultiplied sum takes floating-point tensors, not {tensor.dtype}.")
    return tensor.detach() * float(opts.reduceOp.__getstate__()[1])


def _seconds(timeout: timedelta) -> float | None:
    return timeout.total_seconds() if timeout.days >= 0 else None  # PyTorch's "unset" is -1 ms.


def _one(tensors: Any, name: str) -> Any:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"{name} takes one tensor a process, but got {len(tensors)}.")
    return tensors[0]


def _parts(parts: Any, name: str) -> Tensors:
    """A tensor for each rank, which PyTorch's long forms wrap in another list."""
    return parts if not parts or isinstance(parts[0], Tensor) else _one(parts, name)
