"""A group of ranks and its collectives, with the checks of their arguments."""

import multiprocessing.util
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch

from paceline import gpu
from paceline.cluster.rendezvous import Rendezvous
from paceline.collectives.buffers import NATIVE, Buffers, is_ready, overlap
from paceline.collectives.call_queue import Order
from paceline.collectives.multihost.transport import HostsTransport
from paceline.collectives.nccl.transport import GpuCollectives, stage_for_receiving
from paceline.collectives.shm.transport import SharedTransport
from paceline.collectives.sparse import sum_sparse
from paceline.errors import PeerError
from paceline.shm.peers import LocalPeers
from paceline.shm.segment import Segment
from paceline.values.memory import plain
from paceline.work import Work

Tensor = torch.Tensor
Parts = Tensor | Sequence[Tensor]  # A part for each rank: one flat tensor, or a list.

_orders: "weakref.WeakSet[Order]" = weakref.WeakSet()
_inherited: list[Order] = []  # Never freed in a forked child: Gloo would join threads that are not there.


class Group:
    """Collectives run one at a time, in the order of their calls.

    Each checks its arguments at once. With `later` it then returns a pending `Work`; otherwise it blocks.
    """

    def __init__(self, meeting: Rendezvous) -> None:
        self.rank, self.size, self.names = meeting.rank, meeting.size, meeting.names
        neighbours, hosts = LocalPeers.connect(meeting)
        self.shares_memory, self.has_memory = (
            neighbours is not None and len(hosts) == 1,
            neighbours is not None,
        )
        self.transport: SharedTransport | HostsTransport = (
            SharedTransport(meeting, neighbours)
            if neighbours and self.shares_memory
            else HostsTransport(meeting, hosts, neighbours)
        )
        self.neighbours = next(ranks for ranks in hosts if self.rank in ranks)  # With this rank.
        self.meeting, self.order = meeting, Order(self.transport)
        self._submit, self.enqueue, self.close = self.order.submit, self.order.enqueue, self.order.close
        self.gpus = GpuCollectives(self)
        self._submits = self._submit, self.gpus.submit  # By whether a call's tensors are on a GPU.
        _orders.add(self.order)
        if multiprocessing.parent_process():  # Such a process may end without running `atexit`.
            multiprocessing.util.Finalize(self, self.order.exit, exitpriority=-100)

    def all_reduce(self, tensor: Tensor, op: str = "sum", later: bool = False, root: int = -1) -> Work:
        """With a `root`, only that rank gets the result, and the others' tensors stay as they are."""
        name, dtype = "all_reduce" if root < 0 else "reduce", tensor.dtype
        if (dtype, op) in NATIVE and is_ready(tensor):
            tensors = [tensor]
            return self._submit((name, dtype, tensor.numel(), op, root), tensors, later, tensors)
        if tensor.is_sparse and root < 0 and not gpu.holds(tensor):
            if op != "sum":
                raise ValueError(f"all_reduce can only sum sparse tensors, not take their {op}.")
            return self.enqueue(partial(sum_sparse, tensor, self.transport.run, self.size), later, [tensor])
        buffers = Buffers(name, dtype, op)
        buffer = buffers.write(tensor)
        call = (name, buffers.dtype, buffer.numel(), buffers.op, root)
        return self._submits[buffers.is_on_gpu](call, [buffer], later, [tensor], buffers.finish)

    def reduce_slices(self, flat: Tensor) -> None:
        """Across hosts: sum a flat tensor, but leave the result only in this rank's `slices` of it."""
        self._submit(("reduce_slices", flat.dtype, flat.numel(), "sum"), [flat], False, [])

    def slices(self, flat: Tensor) -> list[slice]:
        """The ranks of each host have all of it between them."""
        assert isinstance(self.transport, HostsTransport)
        return self.transport.crossing.slices(flat.numel(), flat.itemsize)

    def broadcast(self, tensor: Tensor, root: int = 0, later: bool = False) -> Work:
        call, tensors = ("broadcast", tensor.dtype, tensor.numel(), "", self.check_rank(root)), [tensor]
        if is_ready(tensor):
            return self._submit(call, tensors, later, tensors)
        buffers = Buffers("broadcast", tensor.dtype)
        buffer = buffers.read(tensor) if root == self.rank else buffers.write(tensor)
        return self._submits[buffers.is_on_gpu](call, [buffer], later, tensors, buffers.finish)

    def all_gather(self, outputs: Parts, tensor: Tensor, later: bool = False, root: int = -1) -> Work:
        """With a `root`, only that rank has `outputs`."""
        name = "all_gather" if root < 0 else "gather"
        buffers = Buffers(name, tensor.dtype)
        given = buffers.read(tensor)
        if root not in (-1, self.rank):
            submit = self._submits[buffers.is_on_gpu]
            return submit((name, tensor.dtype, given.numel(), "", root), [given], later, [])
        got, sizes = self._parts(name, buffers, outputs, buffers.write, given, even=root >= 0)
        listed = not isinstance(outputs, Tensor)
        if not listed and self._clashes(got[0], given):
            given = given.clone()
        call = (name, tensor.dtype, sizes, "", root, listed)
        return self._submits[buffers.is_on_gpu](call, [given, *got], later, _as_list(outputs), buffers.finish)

    def exchange(self, purpose: str, rows: Tensor, own: Tensor) -> None:
        """A blocking all-gather of our own contiguous tensors, which errors show by its `purpose`."""
        self._submit(
            ("all_gather", own.dtype, own.numel(), "", -1, False, (), purpose), [own, rows], False, []
        )

    def reduce_scatter(self, output: Tensor, inputs: Parts, op: str = "sum", later: bool = False) -> Work:
        buffers = Buffers("reduce_scatter", output.dtype, op)
        got = buffers.write(output)
        given, sizes = self._parts("reduce_scatter", buffers, inputs, buffers.read, got)
        listed = not isinstance(inputs, Tensor)
        if not listed and self._clashes(given[0], got):
            given = [given[0].clone()]
        call = ("reduce_scatter", buffers.dtype, sizes, buffers.op, -1, listed)
        return self._submits[buffers.is_on_gpu](call, [*given, got], later, [output], buffers.finish)

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int, later: bool = False) -> Work:
        buffers = Buffers("scatter", output.dtype)
        got = buffers.write(output)
        at_root = self.check_rank(root) == self.rank
        given = self._parts("scatter", buffers, inputs, buffers.read, got, even=True)[0] if at_root else []
        call = ("scatter", output.dtype, got.numel(), "", root, True)
        return self._submits[buffers.is_on_gpu](call, [*given, got], later, [output], buffers.finish)

    def all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], later: bool = False) -> Work:
        buffers = Buffers("all_to_all", inputs[0].dtype if inputs else torch.uint8)
        given, got = (
            buffers.parts(inputs, self.size, buffers.read),
            buffers.parts(outputs, self.size, buffers.write),
        )
        gives, gets = tuple([part.numel() for part in given]), tuple([part.numel() for part in got])
        call = ("all_to_all", buffers.dtype, gives, "", -1, True, gets)
        return self._submits[buffers.is_on_gpu](call, given + got, later, list(outputs), buffers.finish)

    def all_to_all_rows(
        self,
        output: Tensor,
        tensor: Tensor,
        rows_got: Sequence[int],
        rows_given: Sequence[int],
        later: bool = False,
    ) -> Work:
        """An all-to-all of parts of dimension 0. Where no rows are stated, the parts are equal."""
        buffers = Buffers("all_to_all", tensor.dtype)
        given, got = buffers.read(tensor), buffers.write(output)
        gives, gets = self._row_sizes("input", given, rows_given), self._row_sizes("output", got, rows_got)
        call = ("all_to_all", tensor.dtype, gives, "", -1, False, gets)
        given = given.clone() if overlap(given, got) else given
        return self._submits[buffers.is_on_gpu](call, [given, got], later, [output], buffers.finish)

    def barrier(self, name: str = "barrier", later: bool = False, timeout: float | None = None) -> Work:
        """Wait for all ranks, which must give the same `name`."""
        if timeout is None:
            return self._submit((name,), [], later, [])
        return self.enqueue(partial(self.transport.run, (name,), (), timeout), later, [])

    def send(self, tensor: Tensor, peer: int, tag: int = 0) -> Work:
        given = tensor if is_ready(tensor) else plain(Buffers("send", tensor.dtype).read(tensor))
        return self.transport.mailbox.send(given, peer, tag)

    def receive(self, tensor: Tensor, peer: int, tag: int = 0) -> Work:
        if is_ready(tensor):
            return self.transport.mailbox.receive(tensor, peer, tag, None)
        buffers = Buffers("recv", tensor.dtype)
        buffer = buffers.write(tensor)
        buffer, finish = stage_for_receiving(tensor) if buffers.is_on_gpu else (buffer, buffers.finish)
        return self.transport.mailbox.receive(buffer, peer, tag, finish)

    def allocate(self, purpose: str, nbytes: int, per_rank: bool = False) -> Segment:
        """Zeroed memory that a host's ranks map: `nbytes` in all, or at least that much for each in turn."""
        transport, made = self.transport, []
        self.enqueue(lambda: made.append(transport.allocate(purpose, nbytes, per_rank)), False, [])
        return made[0]

    def shared_empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A tensor of this rank's own, which the other ranks can read and write during collectives."""
        private = torch.empty(shape, dtype=dtype, device="meta")
        purpose = f"shared_empty({list(private.shape)}, {dtype})"
        if not self.has_memory:
            self.barrier(purpose)
            return torch.empty(shape, dtype=dtype)
        segment = self.allocate(purpose, private.nbytes, per_rank=True)
        return segment.tensor(
            self.neighbours.index(self.rank) * (len(segment) // len(self.neighbours)), private.shape, dtype
        )

    def lost(self, names: Iterable[int], call: str) -> PeerError | None:
        """The error for a wait in `call` on these ranks of the job, if one is known to be gone."""
        return self.transport.loss(map(self.names.index, names), call)

    def check_rank(self, rank: int) -> int:
        if not 0 <= rank < self.size:
            raise ValueError(f"There is no rank {rank} in a group of {self.size}.")
        return rank

    def _parts(
        self,
        name: str,
        buffers: Buffers,
        parts: Parts,
        convert: Callable[[Tensor], Tensor],
        own: Tensor,
        even: bool = False,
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
        listed = buffers.parts(parts, self.size, convert)
        sizes = tuple([part.numel() for part in listed])
        if sizes[self.rank] != count or (even and len(set(sizes)) > 1):
            raise ValueError(
                f"{name} on rank {self.rank} needs a part of {count} elements, but got {list(sizes)}."
            )
        return listed, sizes

    def _clashes(self, flat: Tensor, own: Tensor) -> bool:
        """Whether `own` lies in `flat` other than as this rank's part, which is the usual in-place call."""
        return overlap(flat, own) and own.data_ptr() != flat.data_ptr() + self.rank * own.nbytes

    def _row_sizes(self, side: str, tensor: Tensor, rows: Sequence[int]) -> tuple[int, ...]:
        total = tensor.shape[0] if tensor.dim() else 1
        if not rows and total % self.size == 0:
            return (tensor.numel() // self.size,) * self.size
        if len(rows) != self.size or sum(rows) != total or min(rows) < 0:
            raise ValueError(
                f"all_to_all cannot split the {total} rows of its {side} among {self.size} ranks "
                + (f"as {list(rows)}." if rows else "equally.")
            )
        return tuple([count * (tensor.numel() // max(total, 1)) for count in rows])


def _as_list(parts: Parts) -> list[Tensor]:
    return [parts] if isinstance(parts, Tensor) else list(parts)


def leave_all() -> None:
    for order in list(_orders):
        order.exit()


def _disown_all() -> None:
    for order in _orders:
        order.disown()
        _inherited.append(order)


os.register_at_fork(after_in_child=_disown_all)
