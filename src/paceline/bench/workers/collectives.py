"""One rank of a `torch.distributed` contender in `paceline bench collectives`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import paceline
from paceline.bench.harness.process_group import join
from paceline.bench.harness.worker import seconds_each
from paceline.work import DONE


class _Idle(dist.ProcessGroup):
    """A Python backend that does nothing: the part of a call's cost that is PyTorch's."""

    def allreduce(self, *_: Any, **__: Any) -> Any:
        return DONE


class Player:
    def __init__(self, backend: str, is_shared: bool) -> None:
        idle: Any = _Idle
        dist.Backend.register_backend("idle", lambda _, rank, size, __: idle(rank, size), devices=["cpu"])
        join(backend, pinned=backend != "gloo")
        self._empty: Any = paceline.shared_empty if is_shared else torch.empty
        self._barrier: Callable[[], object] = (lambda: None) if backend == "idle" else dist.barrier
        self._call: Callable[[], object] = self._barrier

    def prepare(self, operation: str, count: int, dtype: str) -> None:
        """`count` elements make the whole message, of which a rank's part is an equal share."""
        self._call = self._barrier  # Frees the last buffers first.
        rank, size = dist.get_rank(), dist.get_world_size()
        each = max(1, count // size)

        def zeros(length: int) -> torch.Tensor:
            return self._empty(length, dtype=getattr(torch, dtype)).zero_()

        def parts() -> list[torch.Tensor] | None:
            listed = list(zeros(size * each).chunk(size))
            return None if rank else listed

        # These two were renamed in 2.13, and the old names warn.
        all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        calls: dict[str, Callable[[], Callable[[], object]]] = {
            "all_reduce": lambda: partial(dist.all_reduce, zeros(count)),
            "broadcast": lambda: partial(dist.broadcast, zeros(count), 0),
            "reduce": lambda: partial(dist.reduce, zeros(count), 0),
            "all_gather": lambda: partial(all_gather, zeros(size * each), zeros(each)),
            "gather": lambda: partial(dist.gather, zeros(each), parts(), 0),
            "scatter": lambda: partial(dist.scatter, zeros(each), parts(), 0),
            "reduce_scatter": lambda: partial(reduce_scatter, zeros(each), zeros(size * each)),
            "all_to_all": lambda: partial(dist.all_to_all_single, zeros(size * each), zeros(size * each)),
            "send_recv": lambda: partial(_round_trip, zeros(count), rank, size),
            "barrier": lambda: dist.barrier,
            "memcpy": lambda: partial(zeros(count).copy_, zeros(count)),
        }
        self._call = calls[operation]()
        self._call()

    def time(self, repeats: int) -> float:
        self._barrier()
        return seconds_each(self._call, repeats)


def _round_trip(tensor: torch.Tensor, rank: int, size: int) -> None:
    if rank ^ 1 < size:
        for half in (dist.recv, dist.send) if rank % 2 else (dist.send, dist.recv):
            half(tensor, rank ^ 1)
