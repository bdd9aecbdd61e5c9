"""The face that `torch.distributed` sees.

A real Gloo backend is registered on the group, because FSDP, DTensor and checkpointing look for one. PyTorch
would silently run on it any operation that is not defined here, under any name that it has had.
"""

# One method here stands for all the overloads in PyTorch's stubs.
# mypy: disable-error-code="assignment, override"

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from paceline import gpu
from paceline.cluster.address import LOOPBACK
from paceline.cluster.rendezvous import Rendezvous
from paceline.collectives.group import Group
from paceline.collectives.multihost import gloo
from paceline.collectives.multihost.transport import HostsTransport
from paceline.collectives.options import DEFAULTS, OPS, one, options_of, parts, reduction, seconds
from paceline.collectives.shm.p2p import ANYONE
from paceline.errors import WaitTimeout
from paceline.register import NAME
from paceline.work import DONE, Work

Tensor = torch.Tensor
Tensors = Sequence[Tensor]

_AllreduceOptions = dist.AllreduceOptions


class ProcessGroupPaceline(dist.ProcessGroup):
    """Methods also take the short forms of PyTorch's own groups, such as `allreduce(tensor)`."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta, names: Sequence[int]
    ) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store = store
        world = dist.group.WORLD
        lost = world.group.lost if isinstance(world, ProcessGroupPaceline) else None
        meeting = Rendezvous(store, rank, list(names or range(size)), timeout.total_seconds(), lost)
        self.group: Group = Group(meeting)
        transport, self._all_reduce_again = self.group.transport, self.group.order.express()
        self._gloo = (
            transport.backend
            if isinstance(transport, HostsTransport)
            else gloo.connect(meeting, LOOPBACK, is_lazy=True)
        )
        self._register_backend(torch.device("cpu"), self.BackendType.GLOO, self._gloo)
        if gpu.count():  # PyTorch asks for the backend of a device, though our methods take its calls.
            self._register_backend(torch.device("cuda"), self.BackendType.GLOO, self._gloo)
        self._set_default_backend(self.BackendType.GLOO)

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> dist.Store:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self.group.meeting.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self.group.close()

    def abort(self) -> None:
        self.group.close(abort=True)

    def allreduce(self, tensors: Any, opts: Any = DEFAULTS, *more: Any, **named: Any) -> Work:
        if type(opts) is _AllreduceOptions and not opts.asyncOp:
            (tensor,) = tensors
            if self._all_reduce_again(tensor, OPS[hash(opts.reduceOp)]):
                return DONE
        opts = options_of(opts, more, named)
        return self._reduce(one(tensors, "all_reduce"), opts, opts.asyncOp, -1)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = DEFAULTS) -> Work:
        return self._each(opts, lambda tensor, later: self._reduce(tensor, opts, later, -1), tensors)

    def reduce(self, tensors: Any, opts: Any = DEFAULTS, *more: Any, **named: Any) -> Work:
        opts = options_of(opts, more, named)
        return self._reduce(one(tensors, "reduce"), opts, opts.asyncOp, self.group.check_rank(opts.rootRank))

    def broadcast(self, tensors: Any, opts: Any = DEFAULTS, *more: Any, **named: Any) -> Work:
        opts = options_of(opts, more, named)
        return self.group.broadcast(one(tensors, "broadcast"), opts.rootRank, opts.asyncOp)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = DEFAULTS) -> Work:
        return self.group.all_gather(parts(outputs, "all_gather"), one(inputs, "all_gather"), opts.asyncOp)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = DEFAULTS) -> Work:
        return self.group.all_gather(output, tensor, opts.asyncOp)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = DEFAULTS) -> Work:
        return self._each(opts, self.group.all_gather, outputs, inputs)

    def allgather_coalesced(self, by_rank: Sequence[Tensors], inputs: Tensors, opts: Any = DEFAULTS) -> Work:
        return self._each(opts, self.group.all_gather, list(zip(*by_rank, strict=True)), inputs)

    def gather(self, outputs: Any, inputs: Any, opts: Any = DEFAULTS, *more: Any, **named: Any) -> Work:
        opts = options_of(opts, more, named)
        root = self.group.check_rank(opts.rootRank)
        return self.group.all_gather(parts(outputs, "gather"), one(inputs, "gather"), opts.asyncOp, root)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = DEFAULTS) -> Work:
        return self.group.all_gather(output, tensor, opts.asyncOp, self.group.check_rank(opts.rootRank))

    def scatter(self, outputs: Any, inputs: Any, opts: Any = DEFAULTS, *more: Any, **named: Any) -> Work:
        opts = options_of(opts, more, named)
        return self.group.scatter(
            one(outputs, "scatter"), parts(inputs, "scatter"), opts.rootRank, opts.asyncOp
        )

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = DEFAULTS, *more: Any, **named: Any
    ) -> Work:
        opts, name = options_of(opts, more, named), "reduce_scatter"
        return self._reduce_scatter(one(outputs, name), parts(inputs, name), opts, opts.asyncOp)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = DEFAULTS) -> Work:
        return self._reduce_scatter(output, tensor, opts, opts.asyncOp)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = DEFAULTS
    ) -> Work:
        return self._each(
            opts, lambda got, given, later: self._reduce_scatter(got, given, opts, later), outputs, inputs
        )

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = DEFAULTS) -> Work:
        return self.group.all_to_all(outputs, inputs, opts.asyncOp)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        rows_got: list[int],
        rows_given: list[int],
        opts: Any = DEFAULTS,
    ) -> Work:
        return self.group.all_to_all_rows(output, tensor, rows_got, rows_given, opts.asyncOp)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = DEFAULTS, timeout: timedelta | None = None) -> Work:
        return self.group.barrier("barrier", opts.asyncOp, seconds(timeout or opts.timeout))

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every rank that waits in vain names all the missing ranks, whatever `wait_all_ranks` says."""
        try:
            self.group.barrier("monitored_barrier", timeout=seconds(timeout))
        except WaitTimeout as error:  # Programs look for Gloo's words.
            raise WaitTimeout(f"Rank {self.rank()} timed out in monitoredBarrier: {error}") from None

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self.group.send(one(tensors, "send"), self.group.check_rank(peer), tag)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self.group.receive(one(tensors, "recv"), self.group.check_rank(peer), tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.group.receive(one(tensors, "recv"), ANYONE, tag)

    def _reduce(self, tensor: Tensor, opts: Any, later: bool, root: int) -> Work:
        name, reduced = reduction(opts, tensor)
        work = self.group.all_reduce(reduced, name, later, root)
        if reduced is tensor or root not in (-1, self.group.rank):
            return work
        if gpu.holds(tensor):
            work.wait()
            tensor.data.copy_(reduced)
            return self.group.gpus.after_all([tensor])

        @torch.inference_mode()
        def copy_back() -> None:
            work.wait()
            tensor.data.copy_(reduced)

        return self.group.enqueue(copy_back, later, [tensor])

    def _reduce_scatter(self, output: Tensor, inputs: Any, opts: Any, later: bool) -> Work:
        name, inputs = reduction(opts, inputs)
        return self.group.reduce_scatter(output, inputs, name, later)

    def _each(self, opts: Any, collective: Callable[..., Work], outputs: Sequence, *inputs: Sequence) -> Work:
        """One `Work` for a collective on each of several tensors."""
        works = [
            collective(*arguments, opts.asyncOp) for arguments in list(zip(outputs, *inputs, strict=True))
        ]
        if not opts.asyncOp:
            return DONE
        results = [tensor for part in outputs for tensor in ([part] if isinstance(part, Tensor) else part)]
        if any(map(gpu.holds, results)):
            return self.group.gpus.after_all(results)
        return (
            works[0]
            if len(works) == 1
            else self.group.enqueue(lambda: [w.wait() for w in works], True, results)
        )
