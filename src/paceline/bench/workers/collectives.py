"""One rank of a `torch.distributed` candidate in `paceline bench collectives`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import paceline
from paceline.bench.harness.process_group import join
from paceline.bench.harness.worker import seconds_per_call
from paceline.work import DONE


class _IdleProcessGroup(dist.ProcessGroup):
    """A Python backend that does nothing, which shows the part of a call's cost that is PyTorch's."""

    def allreduce(self, *_: Any, **__: Any) -> Any:
        """Return at once."""
        return DONE


class CollectiveWorker:
    """Calls collectives on the `"paceline"`, `"gloo"` or `"idle"` backend.

    With `is_shared`, its tensors come from `paceline.shared_empty`.
    """

    def __init__(self, backend: str, is_shared: bool = False) -> None:
        idle: Any = _IdleProcessGroup
        dist.Backend.register_backend("idle", lambda _, rank, size, __: idle(rank, size), devices=["cpu"])
        join(backend, pinned=backend != "gloo")
        self._empty: Callable[..., Tensor] = paceline.shared_empty if is_shared else torch.empty
        self._barrier: Callable[[], object] = (lambda: None) if backend == "idle" else dist.barrier
        self._call: Callable[[], object] = self._barrier

    def prepare(self, operation: str, count: int, dtype: str) -> None:
        """Make an operation's tensors, and call it once.

        `count` elements make the whole message. Where each rank has a part of it, the parts are equal.
        """
        self._call = self._barrier  # That frees the last case's tensors first.
        rank = dist.get_rank()
        world_size = dist.get_world_size()
        part = max(1, count // world_size)
        whole = world_size * part

        def zeros(length: int) -> Tensor:
            return self._empty(length, dtype=getattr(torch, dtype)).zero_()

        def root_parts() -> list[Tensor] | None:
            parts = list(zeros(whole).chunk(world_size))
            return parts if rank == 0 else None

        # These two were renamed in torch 2.13, and the old names warn.
        all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        factories: dict[str, Callable[[], Callable[[], object]]] = {
            "all_reduce": lambda: partial(dist.all_reduce, zeros(count)),
            "broadcast": lambda: partial(dist.broadcast, zeros(count), 0),
            "reduce": lambda: partial(dist.reduce, zeros(count), 0),
            "all_gather": lambda: partial(all_gather, zeros(whole), zeros(part)),
            "gather": lambda: partial(dist.gather, zeros(part), root_parts(), 0),
            "scatter": lambda: partial(dist.scatter, zeros(part), root_parts(), 0),
            "reduce_scatter": lambda: partial(reduce_scatter, zeros(part), zeros(whole)),
            "all_to_all": lambda: partial(dist.all_to_all_single, zeros(whole), zeros(whole)),
            "send_recv": lambda: partial(_round_trip, zeros(count), rank, world_size),
            "barrier": lambda: dist.barrier,
            "memcpy": lambda: partial(zeros(count).copy_, zeros(count)),
        }
        self._call = factories[operation]()
        self._call()

    def time(self, calls: int) -> float:
        """The seconds of one call of the prepared operation."""
        self._barrier()
        return seconds_per_call(self._call, calls)


class MemcpyWorker(CollectiveWorker):
    """Copies the message once in place of any operation, as a measure of the memory's speed."""

    def __init__(self) -> None:
        super().__init__("idle")

    def prepare(self, operation: str, count: int, dtype: str) -> None:
        """Make the two tensors of a copy."""
        super().prepare("memcpy", count, dtype)


def _round_trip(tensor: Tensor, rank: int, world_size: int) -> None:
    """Each even rank sends to the next rank, which sends back. A last rank with no partner does nothing."""
    partner = rank ^ 1
    if partner >= world_size:
        return
    if rank % 2:
        dist.recv(tensor, partner)
        dist.send(tensor, partner)
    else:
        dist.send(tensor, partner)
        dist.recv(tensor, partner)
