"""`ProcessGroupPaceline`: the adapter between `torch.distributed` and `Group`.

A real Gloo backend is registered on the group, because FSDP, DTensor and checkpointing look for one. PyTorch
would silently run on it any operation that is not defined here, under any name that it has had.
"""

# One method here stands for all the overloads in PyTorch's stubs.
# mypy: disable-error-code="assignment, override"

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline import gpu
from paceline._torch.distributed import register_gloo
from paceline.cluster.address import LOOPBACK
from paceline.cluster.rendezvous import Rendezvous
from paceline.collectives.call import NO_ROOT
from paceline.collectives.group import Group, as_list
from paceline.collectives.multihost import gloo
from paceline.collectives.multihost.transport import MultiHostTransport
from paceline.collectives.options import (
    DEFAULTS,
    OP_NAMES,
    only,
    parse_options,
    parse_reduction,
    per_rank,
    timeout_seconds,
)
from paceline.collectives.transport import ANY_RANK
from paceline.errors import WaitTimeout
from paceline.work import DONE, Work

Tensors = Sequence[Tensor]

_SUMS = ("sum", "avg")
_AllreduceOptions = dist.AllreduceOptions  # Saves a look-up on the fast path.


class ProcessGroupPaceline(dist.ProcessGroup):
    """The process group of the `"paceline"` backend.

    Its methods also take the short forms of PyTorch's own groups, such as `allreduce(tensor)`.

    Args:
        store: Where the ranks find each other.
        rank: This process's rank within the group.
        size: The number of ranks.
        timeout: How long a call waits for other ranks.
        global_ranks: Each rank's global rank. Empty for the default group.

    Attributes:
        group: What runs its operations.
        before_combining: If set, it is shown each tensor before it is summed or gathered, and may raise.
    """

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta, global_ranks: Sequence[int]
    ) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store = store
        # While a subgroup is being set up, only the default group can tell that a rank has died.
        world = dist.group.WORLD
        find_failure = world.group.find_failure if isinstance(world, ProcessGroupPaceline) else None
        members = list(global_ranks or range(size))
        rendezvous = Rendezvous(store, rank, members, timeout.total_seconds(), find_failure)
        self.group: Group = Group(rendezvous)
        self.before_combining: Callable[[Tensor], None] | None = None
        self._try_fast_all_reduce = self.group.queue.all_reduce_fast_path()

        if isinstance(self.group.transport, MultiHostTransport):
            self._gloo = self.group.transport.gloo_backend
        else:
            self._gloo = gloo.create_backend(rendezvous, LOOPBACK, "gloo", is_lazy=True)
        # PyTorch asks for the backend of a tensor's device, though our methods take its calls.
        register_gloo(self, self._gloo, ["cpu", "cuda"] if gpu.count() else ["cpu"])

    def getBackendName(self) -> str:
        """The name under which `paceline.register` registers the backend."""
        return "paceline"

    def get_group_store(self) -> dist.Store:
        """The store that the group was made with."""
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        """Change how long later waits may take."""
        self.group.rendezvous.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        """Leave the group once its pending collectives have ended."""
        self.group.close()

    def abort(self) -> None:
        """Leave the group at once, and fail its pending operations."""
        self.group.close(abort=True)

    def allreduce(self, tensors: Any, opts: Any = DEFAULTS, *args: Any, **kwargs: Any) -> Work:
        """`dist.all_reduce`. A blocking call that has been made before takes a fast path."""
        if type(opts) is _AllreduceOptions and not opts.asyncOp:
            (tensor,) = tensors
            op = OP_NAMES[hash(opts.reduceOp)]
            if self.before_combining and op in _SUMS:
                self.before_combining(tensor)
            if self._try_fast_all_reduce(tensor, op):
                return DONE
        opts = parse_options(opts, args, kwargs)
        return self._reduce_tensor(only(tensors, "all_reduce"), opts, NO_ROOT)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = DEFAULTS) -> Work:
        """`dist.all_reduce` of each of several tensors."""
        return self._coalesce(opts, lambda tensor: self._reduce_tensor(tensor, opts, NO_ROOT), tensors)

    def reduce(self, tensors: Any, opts: Any = DEFAULTS, *args: Any, **kwargs: Any) -> Work:
        """`dist.reduce`."""
        opts = parse_options(opts, args, kwargs)
        return self._reduce_tensor(only(tensors, "reduce"), opts, self.group.check_rank(opts.rootRank))

    def broadcast(self, tensors: Any, opts: Any = DEFAULTS, *args: Any, **kwargs: Any) -> Work:
        """`dist.broadcast`."""
        opts = parse_options(opts, args, kwargs)
        return self.group.broadcast(only(tensors, "broadcast"), opts.rootRank, opts.asyncOp)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = DEFAULTS) -> Work:
        """`dist.all_gather`, into a list."""
        name = "all_gather"
        return self.group.all_gather(per_rank(outputs, name), self._shown(only(inputs, name)), opts.asyncOp)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = DEFAULTS) -> Work:
        """An all-gather into one tensor."""
        return self.group.all_gather(output, self._shown(tensor), opts.asyncOp)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = DEFAULTS) -> Work:
        """`all_gather_single` of each of several tensors."""
        return self._coalesce(opts, partial(self.group.all_gather, async_op=opts.asyncOp), outputs, inputs)

    def allgather_coalesced(self, by_rank: Sequence[Tensors], inputs: Tensors, opts: Any = DEFAULTS) -> Work:
        """`dist.all_gather_coalesced`: `by_rank[r][i]` gets rank r's `inputs[i]`."""
        outputs = list(zip(*by_rank, strict=True))
        return self._coalesce(opts, partial(self.group.all_gather, async_op=opts.asyncOp), outputs, inputs)

    def gather(self, outputs: Any, inputs: Any, opts: Any = DEFAULTS, *args: Any, **kwargs: Any) -> Work:
        """`dist.gather`, into a list."""
        opts = parse_options(opts, args, kwargs)
        root = self.group.check_rank(opts.rootRank)
        tensor = self._shown(only(inputs, "gather"))
        return self.group.all_gather(per_rank(outputs, "gather"), tensor, opts.asyncOp, root)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = DEFAULTS) -> Work:
        """A gather into one tensor."""
        return self.group.all_gather(output, tensor, opts.asyncOp, self.group.check_rank(opts.rootRank))

    def scatter(self, outputs: Any, inputs: Any, opts: Any = DEFAULTS, *args: Any, **kwargs: Any) -> Work:
        """`dist.scatter`."""
        opts = parse_options(opts, args, kwargs)
        output = only(outputs, "scatter")
        return self.group.scatter(output, per_rank(inputs, "scatter"), opts.rootRank, opts.asyncOp)

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = DEFAULTS, *args: Any, **kwargs: Any
    ) -> Work:
        """`dist.reduce_scatter`, out of a list."""
        opts = parse_options(opts, args, kwargs)
        name = "reduce_scatter"
        return self._reduce_scatter(only(outputs, name), per_rank(inputs, name), opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = DEFAULTS) -> Work:
        """A reduce-scatter out of one tensor."""
        return self._reduce_scatter(output, tensor, opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = DEFAULTS
    ) -> Work:
        """`reduce_scatter_single` of each of several tensors."""
        return self._coalesce(opts, partial(self._reduce_scatter, opts=opts), outputs, inputs)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = DEFAULTS) -> Work:
        """`dist.all_to_all`."""
        return self.group.all_to_all(outputs, inputs, opts.asyncOp)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, recv_rows: list[int], send_rows: list[int], opts: Any = DEFAULTS
    ) -> Work:
        """`dist.all_to_all_single`."""
        return self.group.all_to_all_rows(output, tensor, recv_rows, send_rows, opts.asyncOp)

    # The older names of these methods, which PyTorch still calls. Two are private, and a backend cannot help
    # overriding them: tests/private_api/test_distributed.py checks that the overrides are reached.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = DEFAULTS, timeout: timedelta | None = None) -> Work:
        """`dist.barrier`."""
        return self.group.barrier("barrier", opts.asyncOp, timeout_seconds(timeout or opts.timeout))

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """A barrier. Each rank that times out names all the missing ranks, whatever `wait_all_ranks` says."""
        try:
            self.group.barrier("monitored_barrier", timeout=timeout_seconds(timeout))
        except WaitTimeout as error:  # Programs look for Gloo's words.
            raise WaitTimeout(f"Rank {self.rank()} timed out in monitoredBarrier: {error}") from None

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        """`dist.isend`."""
        return self.group.send(only(tensors, "send"), self.group.check_rank(peer), tag)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        """`dist.irecv`."""
        return self.group.receive(only(tensors, "recv"), self.group.check_rank(peer), tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        """`dist.irecv` without a source."""
        return self.group.receive(only(tensors, "recv"), ANY_RANK, tag)

    def _shown(self, tensor: Tensor) -> Tensor:
        if self.before_combining:
            self.before_combining(tensor)
        return tensor

    def _reduce_tensor(self, tensor: Tensor, opts: Any, root: int) -> Work:
        op, reduced = parse_reduction(opts, tensor)
        if op in _SUMS:
            self._shown(tensor)
        work = self.group.all_reduce(reduced, op, opts.asyncOp, root)
        if reduced is tensor or root not in (NO_ROOT, self.group.rank):
            return work

        # A premultiplied sum has reduced a scaled copy, whose result must still reach the tensor.
        if gpu.holds(tensor):
            work.wait()
            tensor.data.copy_(reduced)
            return self.group.gpus.after_all([tensor])

        @torch.inference_mode()
        def copy_back() -> None:
            work.wait()
            tensor.data.copy_(reduced)

        return self.group.queue.enqueue(copy_back, opts.asyncOp, [tensor])

    def _reduce_scatter(self, output: Tensor, inputs: Any, opts: Any) -> Work:
        op, inputs = parse_reduction(opts, inputs)
        return self.group.reduce_scatter(output, inputs, op, opts.asyncOp)

    def _coalesce(
        self, opts: Any, collective: Callable[..., Work], outputs: Sequence, *inputs: Sequence
    ) -> Work:
        """Run `collective(output, *input)` for each output, and return one `Work` for them all."""
        calls = list(zip(outputs, *inputs, strict=True))  # Lists of unequal length raise before any call.
        works = [collective(*arguments) for arguments in calls]
        if not opts.asyncOp:
            return DONE
        results = [tensor for output in outputs for tensor in as_list(output)]
        if any(map(gpu.holds, results)):
            return self.group.gpus.after_all(results)
        if len(works) == 1:
            return works[0]
        return self.group.queue.enqueue(lambda: [work.wait() for work in works], True, results)
