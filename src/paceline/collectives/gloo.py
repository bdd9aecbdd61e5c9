"""Collectives among ranks that cannot share memory: the same calls and checks, carried by Gloo."""

import os
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from paceline.cluster.address import own_address
from paceline.cluster.meeting import Meeting
from paceline.collectives.call import DATA_CALLS, DESCRIPTION_BYTES, Call, mismatch
from paceline.collectives.mailbox import ANYONE
from paceline.collectives.presence import refusal
from paceline.errors import PeerError, WaitTimeout
from paceline.kernels.fold import fold
from paceline.work import Work


def connect(meeting: Meeting, address: str | None = None) -> Any:
    """A Gloo backend. Given an `address` it listens there, and connects to a peer only on first use."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = timedelta(seconds=meeting.timeout)
    if address:
        options._devices = [gloo.create_device(hostname=address, lazy_init=True)]
    elif interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        options._devices = [gloo.create_device(interface=name) for name in interfaces.split(",")]
    else:
        routed = own_address()
        options._devices = [gloo.create_device(hostname=routed) if routed else gloo.create_default_device()]
    return gloo(dist.PrefixStore("gloo", meeting.store), meeting.rank, meeting.size, options)


class GlooTransport:
    """Gloo only moves bytes here. Reductions are ours, so their bits are the same as on shared memory."""

    def __init__(self, meeting: Meeting) -> None:
        self.backend = connect(meeting)
        self._rank, self._size, self._names = meeting.rank, meeting.size, meeting.names
        self._meeting, self.calls, self.mailbox = meeting, 0, _Mailbox(self.backend, self._names[self._rank])
        self._reason: BaseException | None = None

    def run(self, call: tuple, buffers: Sequence[torch.Tensor], timeout: float | None = None) -> None:
        if self._reason is not None:
            raise refusal(self._reason)
        self.calls += 1
        self._call, self._timeout = (
            Call(*call),
            self._meeting.timeout if timeout is None else max(timeout, 0.001),
        )
        self._compare(self._call)
        if self._call.name in DATA_CALLS:
            self._move(self._call, [b.data.as_strided([b.numel()], [1]).view(torch.uint8) for b in buffers])

    def _compare(self, call: Call) -> None:
        marks = torch.empty(self._size, 2, dtype=torch.int64)
        self._all_gather(marks, torch.tensor([call.signature(), call.balance(self._rank)]))
        signatures, balance = set(marks[:, 0].tolist()), 0
        for mark in marks[:, 1].tolist():
            balance ^= mark
        if balance or len(signatures) > 1:
            descriptions = torch.empty(self._size, DESCRIPTION_BYTES, dtype=torch.uint8)
            self._all_gather(descriptions, call.description())
            raise mismatch(self.calls, self._names, descriptions)

    def _move(self, call: Call, buffers: list[torch.Tensor]) -> None:
        size, root, nothing = self._size, call.root, buffers[0][:0]
        sizes = [count * call.dtype.itemsize for count in call.parts(size)]

        def parts(first: int, sizes: list[int]) -> list[torch.Tensor]:
            return buffers[first : first + size] if call.listed else list(buffers[first].split(sizes))

        def to_root(tensor: torch.Tensor) -> list[torch.Tensor]:
            return [tensor if root in (-1, rank) else nothing for rank in range(size)]

        at_root, none = root in (-1, self._rank), [nothing] * size
        if call.name == "broadcast":
            options = dist.BroadcastOptions()
            options.rootRank = root
            self._await(self.backend.broadcast, options, buffers)
        elif call.name in ("all_reduce", "reduce"):
            slices = [part.view(torch.uint8) for part in buffers[0].view(call.dtype).tensor_split(size)]
            reduced = torch.empty_like(slices[self._rank])
            self._reduce_scatter(call, reduced, slices)
            self._all_to_all(slices if at_root else none, to_root(reduced))
        elif call.name == "reduce_scatter":
            self._reduce_scatter(call, buffers[-1], parts(0, sizes))
        elif call.name in ("all_gather", "gather"):
            self._all_to_all(parts(1, sizes) if at_root else none, to_root(buffers[0]))
        elif call.name == "scatter":
            self._all_to_all(to_root(buffers[-1]), parts(0, sizes) if at_root else none)
        else:
            gets = [count * call.dtype.itemsize for count in call.gets]
            self._all_to_all(parts(len(buffers) // 2, gets), parts(0, sizes))

    def _reduce_scatter(self, call: Call, output: torch.Tensor, parts: list[torch.Tensor]) -> None:
        fold(output, self._swap([len(output)] * self._size, parts), call.dtype, call.op)

    def _all_to_all(self, outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> None:
        for output, part in zip(outputs, self._swap(list(map(len, outputs)), inputs), strict=True):
            output.copy_(part)

    def _swap(self, sizes: list[int], inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        got = torch.empty(sum(sizes), dtype=torch.uint8)
        arguments = got, torch.cat(inputs), sizes, list(map(len, inputs))
        self._await(self.backend.alltoall_base, dist.AllToAllOptions(), *arguments)
        return got.split(sizes)

    def _all_gather(self, rows: torch.Tensor, row: torch.Tensor) -> None:
        options = torch._C._distributed_c10d.AllgatherOptions()
        self._await(self.backend.allgather, options, [list(rows)], [row])

    def _await(self, operation: Callable[..., dist.Work], options: Any, *arguments: Any) -> None:
        options.timeout = timedelta(seconds=self._timeout)
        try:
            operation(*arguments, options).wait()
        except RuntimeError as error:
            kind = WaitTimeout if "Timed out" in str(error) else PeerError
            self._reason = kind(f"rank {self._names[self._rank]} lost a peer in {self._call}: {error}")
            raise self._reason from error

    def leave(self, fate: int | None, reason: BaseException) -> None:
        self._reason = self._reason or reason

    def close(self) -> None:
        self.backend.shutdown()


class _Mailbox:
    def __init__(self, backend: Any, name: int) -> None:
        self.backend, self._name = backend, name

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Any:
        return self.backend.send([tensor], peer, tag)

    def receive(self, tensor: torch.Tensor, peer: int, tag: int, finish: Callable[[], None] | None) -> Work:
        backend = self.backend
        pending = (
            backend.recv_anysource([tensor], tag) if peer == ANYONE else backend.recv([tensor], peer, tag)
        )

        def advance() -> None:  # Gloo's receive ends only inside `wait`.
            try:
                pending.wait()
                work.source = pending._source_rank()
                if finish:
                    finish()
            except RuntimeError as error:
                work.complete(PeerError(f"rank {self._name} lost a peer in recv: {error}"))
            else:
                work.complete()

        work = Work(None, [tensor])
        threading.Thread(target=advance, daemon=True).start()
        return work
