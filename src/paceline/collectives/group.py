"""`Group`: a set of ranks and their collectives, with the checks of their arguments."""

import functools
import logging
import multiprocessing.util
import operator
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from paceline import gpu
from paceline.cluster.rendezvous import Rendezvous
from paceline.collectives import sparse
from paceline.collectives.buffers import NATIVE_REDUCTIONS, CallBuffers, is_ready, overlap
from paceline.collectives.call import NO_OP, NO_ROOT, CallFields, CollectiveCall
from paceline.collectives.call_queue import CallQueue
from paceline.collectives.multihost.transport import MultiHostTransport
from paceline.collectives.nccl.transport import GpuCollectives, stage_for_receiving
from paceline.collectives.shm.transport import ShmTransport
from paceline.collectives.transport import Transport
from paceline.errors import PeerError
from paceline.shm.peers import LocalPeers
from paceline.shm.segment import Segment
from paceline.values.memory import plain
from paceline.work import Work

logger = logging.getLogger(__name__)

Parts = Tensor | Sequence[Tensor]  # A part for each rank: one flat tensor, or a list.

_queues: "weakref.WeakSet[CallQueue]" = weakref.WeakSet()
_inherited: list[CallQueue] = []  # Never freed in a forked child: Gloo would join threads that are not there.


class Group:
    """The ranks of a process group. Its collectives run one at a time, in the order of their calls.

    Each checks its arguments at once. With `async_op` it then returns a pending `Work`; otherwise it blocks.
    Calls are described by plain tuples here, for speed: see `CallFields`.

    Attributes:
        rendezvous: How the ranks met. It holds the group's store and its timeout.
        rank: This process's rank within the group.
        size: The number of ranks.
        global_ranks: Each rank's global rank, which is what errors show.
        local_ranks: The ranks that share memory with this one, and this one.
        has_shm: Whether this rank can use shared memory at all.
        shares_memory: Whether all the ranks share memory with each other.
    """

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.rendezvous = rendezvous
        self.rank = rendezvous.rank
        self.size = rendezvous.size
        self.global_ranks = rendezvous.global_ranks

        local_peers, hosts = LocalPeers.connect(rendezvous)
        self.local_ranks = next(ranks for ranks in hosts if self.rank in ranks)
        self.has_shm = local_peers is not None
        self.shares_memory = self.has_shm and len(hosts) == 1
        self.transport: Transport
        if local_peers and self.shares_memory:
            self.transport = ShmTransport(rendezvous, local_peers)
        else:
            self.transport = MultiHostTransport(rendezvous, hosts, local_peers)
        logger.info("Rank %d uses %s. Ranks by host: %s.", self.rank, type(self.transport).__name__, hosts)

        self.queue = CallQueue(self.transport)
        self.gpus = GpuCollectives(self)
        self._submit_to_cpu = self.queue.submit
        self._submit = {False: self.queue.submit, True: self.gpus.submit}  # By `CallBuffers.is_on_gpu`.
        _queues.add(self.queue)
        if multiprocessing.parent_process():
            # Such a process may end without `atexit`. Unlike an `ExitHook`, this also runs if the group is
            # dropped, and does not keep it alive.
            multiprocessing.util.Finalize(self, self.queue.close_at_exit, exitpriority=-100)

    def all_reduce(
        self, tensor: Tensor, op: str = "sum", async_op: bool = False, root: int = NO_ROOT
    ) -> Work:
        """Reduce in place. With a `root`, only that rank gets the result, and the others' tensors stay."""
        name = "all_reduce" if root < 0 else "reduce"
        dtype = tensor.dtype
        tensors = [tensor]
        if (dtype, op) in NATIVE_REDUCTIONS and is_ready(tensor):
            return self._submit_to_cpu((name, dtype, tensor.numel(), op, root), tensors, async_op, tensors)
        if tensor.is_sparse and root < 0 and not gpu.holds(tensor):
            if op != "sum":
                raise ValueError(f"all_reduce can only sum sparse tensors, not take their {op}.")
            task = partial(sparse.all_reduce_sparse, tensor, self.transport, self.size)
            return self.queue.enqueue(task, async_op, tensors)
        buffers = CallBuffers(name, dtype, op)
        buffer = buffers.output(tensor)
        call = (name, buffers.dtype, buffer.numel(), buffers.op, root)
        return self._submit[buffers.is_on_gpu](call, [buffer], async_op, tensors, buffers.finish)

    def sum_sparse(self, tensor: Tensor) -> Tensor:
        """The sum of the ranks' COO tensors, on any device, as a new tensor that is not coalesced."""
        return sparse.uncoalesced_sum(tensor, self.all_gather, self.size)

    def reduce_slices(self, flat: Tensor) -> None:
        """Across hosts: sum a flat tensor, but leave the result only in this rank's `slices` of it."""
        self._submit_to_cpu(("reduce_slices", flat.dtype, flat.numel(), "sum"), [flat], False, [])

    def slices(self, flat: Tensor) -> list[slice]:
        """Where `reduce_slices` leaves this rank the sum. Each host's ranks have all of it between them."""
        assert isinstance(self.transport, MultiHostTransport)
        return self.transport.algorithms.own_slices(flat.numel(), flat.itemsize)

    def broadcast(self, tensor: Tensor, root: int = 0, async_op: bool = False) -> Work:
        """Copy the root's tensor into every other rank's."""
        call = ("broadcast", tensor.dtype, tensor.numel(), NO_OP, self.check_rank(root))
        tensors = [tensor]
        if is_ready(tensor):
            return self._submit_to_cpu(call, tensors, async_op, tensors)
        buffers = CallBuffers("broadcast", tensor.dtype)
        buffer = buffers.input(tensor) if root == self.rank else buffers.output(tensor)
        return self._submit[buffers.is_on_gpu](call, [buffer], async_op, tensors, buffers.finish)

    def all_gather(self, outputs: Parts, tensor: Tensor, async_op: bool = False, root: int = NO_ROOT) -> Work:
        """Put each rank's `tensor` in its part of `outputs`. With a `root`, only that rank has outputs."""
        name = "all_gather" if root < 0 else "gather"
        buffers = CallBuffers(name, tensor.dtype)
        source = buffers.input(tensor)
        call: CallFields
        if root not in (NO_ROOT, self.rank):
            call = (name, tensor.dtype, source.numel(), NO_OP, root)
            return self._submit[buffers.is_on_gpu](call, [source], async_op, [])
        targets, sizes = self._part_buffers(name, buffers, outputs, buffers.output, source, is_even=root >= 0)
        is_list = not isinstance(outputs, Tensor)
        if not is_list and self._is_misaligned(targets[0], source):
            source = source.clone()
        call = (name, tensor.dtype, sizes, NO_OP, root, is_list)
        results = as_list(outputs)
        return self._submit[buffers.is_on_gpu](call, [source, *targets], async_op, results, buffers.finish)

    def exchange(self, purpose: str, rows: Tensor, own: Tensor) -> None:
        """A blocking all-gather of contiguous CPU tensors, unchecked. Errors show it by its `purpose`."""
        self._submit_to_cpu(_exchange_call(own.dtype, own.numel(), purpose), [own, rows], False, [])

    def reduce_scatter(self, output: Tensor, inputs: Parts, op: str = "sum", async_op: bool = False) -> Work:
        """Reduce the ranks' `inputs`, and leave each rank its own part of the result."""
        buffers = CallBuffers("reduce_scatter", output.dtype, op)
        target = buffers.output(output)
        sources, sizes = self._part_buffers("reduce_scatter", buffers, inputs, buffers.input, target)
        is_list = not isinstance(inputs, Tensor)
        if not is_list and self._is_misaligned(sources[0], target):
            sources = [sources[0].clone()]
        call = ("reduce_scatter", buffers.dtype, sizes, buffers.op, NO_ROOT, is_list)
        return self._submit[buffers.is_on_gpu](call, [*sources, target], async_op, [output], buffers.finish)

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int, async_op: bool = False) -> Work:
        """Give each rank its part of the root's `inputs`."""
        buffers = CallBuffers("scatter", output.dtype)
        target = buffers.output(output)
        sources: list[Tensor] = []
        if self.check_rank(root) == self.rank:
            sources, _ = self._part_buffers("scatter", buffers, inputs, buffers.input, target, is_even=True)
        is_list = True
        call = ("scatter", output.dtype, target.numel(), NO_OP, root, is_list)
        return self._submit[buffers.is_on_gpu](call, [*sources, target], async_op, [output], buffers.finish)

    def all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], async_op: bool = False) -> Work:
        """Send `inputs[r]` to rank r, and receive `outputs[r]` from it."""
        buffers = CallBuffers("all_to_all", inputs[0].dtype if inputs else torch.uint8)
        sources = buffers.per_rank(inputs, self.size, buffers.input)
        targets = buffers.per_rank(outputs, self.size, buffers.output)
        send_sizes = tuple([part.numel() for part in sources])
        recv_sizes = tuple([part.numel() for part in targets])
        call = _all_to_all_call(buffers.dtype, send_sizes, recv_sizes, is_list=True)
        results = list(outputs)
        return self._submit[buffers.is_on_gpu](call, sources + targets, async_op, results, buffers.finish)

    def all_to_all_rows(
        self,
        output: Tensor,
        tensor: Tensor,
        recv_rows: Sequence[int],
        send_rows: Sequence[int],
        async_op: bool = False,
    ) -> Work:
        """An all-to-all of parts of dimension 0. Where no counts of rows are given, the parts are equal."""
        buffers = CallBuffers("all_to_all", tensor.dtype)
        source = buffers.input(tensor)
        target = buffers.output(output)
        send_sizes = self._row_sizes("input", source, send_rows)
        recv_sizes = self._row_sizes("output", target, recv_rows)
        call = _all_to_all_call(tensor.dtype, send_sizes, recv_sizes)
        if overlap(source, target):
            source = source.clone()
        return self._submit[buffers.is_on_gpu](call, [source, target], async_op, [output], buffers.finish)

    def barrier(self, name: str = "barrier", async_op: bool = False, timeout: float | None = None) -> Work:
        """Wait for all ranks, which must give the same `name`. A `timeout` replaces the group's."""
        if timeout is None:
            return self._submit_to_cpu((name,), [], async_op, [])
        return self.queue.enqueue(partial(self.transport.run, (name,), (), timeout), async_op, [])

    def send(self, tensor: Tensor, peer: int, tag: int = 0) -> Work:
        """Start sending a message. One from a GPU goes through host memory."""
        source = tensor if is_ready(tensor) else plain(CallBuffers("send", tensor.dtype).input(tensor))
        return self.transport.p2p.send(source, peer, tag)

    def receive(self, tensor: Tensor, peer: int, tag: int = 0) -> Work:
        """Start receiving a message from `peer`, or from `ANY_RANK`."""
        if is_ready(tensor):
            return self.transport.p2p.receive(tensor, peer, tag, None)
        buffers = CallBuffers("recv", tensor.dtype)
        target = buffers.output(tensor)
        finish = buffers.finish
        if buffers.is_on_gpu:
            target, finish = stage_for_receiving(tensor)
        return self.transport.p2p.receive(target, peer, tag, finish)

    def allocate(self, purpose: str, nbytes: int, per_rank: bool = False) -> Segment:
        """Zeroed memory that a host's ranks map: `nbytes` in all, or at least that much for each of them."""
        transport = self.transport
        segments = []
        self.queue.enqueue(lambda: segments.append(transport.allocate(purpose, nbytes, per_rank)), False, [])
        return segments[0]

    def shared_empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A tensor of this rank's own, which the other ranks can read and write during collectives."""
        meta = torch.empty(shape, dtype=dtype, device="meta")
        purpose = f"shared_empty({list(meta.shape)}, {dtype})"
        if not self.has_shm:
            self.barrier(purpose)
            return torch.empty(shape, dtype=dtype)
        segment = self.allocate(purpose, meta.nbytes, per_rank=True)
        spacing = len(segment) // len(self.local_ranks)
        return segment.tensor(self.local_ranks.index(self.rank) * spacing, meta.shape, dtype)

    def find_failure(self, global_ranks: Iterable[int], call: str) -> PeerError | None:
        """The error for a wait in `call` on these ranks, if one of them is known to be gone."""
        return self.transport.find_failure(map(self.global_ranks.index, global_ranks), call)

    def check_rank(self, rank: int) -> int:
        """Return `rank`, or raise `ValueError` if the group has no such rank."""
        if not 0 <= rank < self.size:
            raise ValueError(f"There is no rank {rank} in a group of {self.size}.")
        return rank

    def close(self, abort: bool = False) -> None:
        """Leave the group: after the pending collectives, or with `abort` by making them fail."""
        self.queue.close(abort)

    def _part_buffers(
        self,
        name: str,
        buffers: CallBuffers,
        parts: Parts,
        convert: Callable[[Tensor], Tensor],
        own: Tensor,
        is_even: bool = False,
    ) -> tuple[list[Tensor], int | tuple[int, ...]]:
        """The buffers and sizes of the side with a part for each rank. This rank's is as large as `own`."""
        count = own.numel()
        if isinstance(parts, Tensor):
            flat = convert(parts)
            if flat.numel() != self.size * count:
                raise ValueError(
                    f"{name} needs {self.size} parts of {count} elements, but got {flat.numel()} in all."
                )
            return [flat], count
        converted = buffers.per_rank(parts, self.size, convert)
        sizes = tuple([part.numel() for part in converted])
        if sizes[self.rank] != count or (is_even and len(set(sizes)) > 1):
            raise ValueError(
                f"{name} on rank {self.rank} needs a part of {count} elements, but got {list(sizes)}."
            )
        return converted, sizes

    def _is_misaligned(self, flat: Tensor, own: Tensor) -> bool:
        """Whether `own` overlaps `flat` other than as this rank's part, which is the usual in-place call."""
        return overlap(flat, own) and own.data_ptr() != flat.data_ptr() + self.rank * own.nbytes

    def _row_sizes(self, side: str, tensor: Tensor, rows: Sequence[int]) -> tuple[int, ...]:
        """The number of elements in each rank's part, given its number of rows."""
        total = tensor.shape[0] if tensor.dim() else 1
        if len(rows) == 0 and total % self.size == 0:
            return (tensor.numel() // self.size,) * self.size
        rows = list(map(operator.index, rows))  # Ranks compare sizes as text, in which NumPy's ints differ.
        if len(rows) != self.size or sum(rows) != total or min(rows) < 0:
            how = f"as {rows}" if rows else "equally"
            raise ValueError(
                f"all_to_all cannot split the {total} rows of its {side} among {self.size} ranks {how}."
            )
        row_size = tensor.numel() // max(total, 1)
        return tuple([count * row_size for count in rows])


def as_list(parts: Parts) -> list[Tensor]:
    """A list of the tensors, or of the one flat tensor."""
    return [parts] if isinstance(parts, Tensor) else list(parts)


# These two calls set late fields, and would be unreadable as tuples. A cache makes them about as cheap.
@functools.lru_cache(256)
def _exchange_call(dtype: torch.dtype, count: int, purpose: str) -> CallFields:
    return tuple(CollectiveCall("all_gather", dtype, count, purpose=purpose))


@functools.lru_cache(256)
def _all_to_all_call(
    dtype: torch.dtype, send_sizes: tuple[int, ...], recv_sizes: tuple[int, ...], is_list: bool = False
) -> CallFields:
    return tuple(CollectiveCall("all_to_all", dtype, send_sizes, is_list=is_list, recv_sizes=recv_sizes))


def leave_all() -> None:
    """Leave every group, as the process exits."""
    for queue in list(_queues):
        queue.close_at_exit()


def _disown_all() -> None:
    for queue in _queues:
        queue.disown()
        _inherited.append(queue)


os.register_at_fork(after_in_child=_disown_all)
