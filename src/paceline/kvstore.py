"""The KVStore: values by key that workers push sums or gradients to, and pull."""

import numbers
import operator
from collections.abc import Sequence

from paceline import gpu
from paceline.errors import PacelineError
from paceline.store.api import KVStore
from paceline.store.client import connect
from paceline.store.client.pieces import State

__all__ = ["KVStore", "State", "create"]

_IN_PROCESS, _DISTRIBUTED = ("local", "device", "nccl"), ("dist_sync", "dist_device_sync", "dist_async")


def create(
    type: str = "local",
    *,
    servers: str | Sequence[str] | None = None,
    staleness: int | None = None,
    rank: int | None = None,
    num_workers: int | None = None,
    timeout: float = 30 * 60,
) -> "KVStore":
    """Make a store. All ranks of a job make a `dist` one together; a worker outside a job gives its place.

    It uses `servers`, else the job's servers, else shares that the workers hold themselves. With `staleness`,
    an async pull waits until no worker is more than so many pushes behind this one. A call that has waited
    `timeout` seconds raises, naming whom it waited for.
    """
    if not isinstance(type, str):
        raise TypeError(f'A store\'s type is a string such as "local", not {type!r}.')
    if (kind := type.lower()) not in _IN_PROCESS + _DISTRIBUTED:
        raise ValueError(
            f"There is no store of type {type!r}. There are {', '.join(_IN_PROCESS + _DISTRIBUTED)}."
        )
    if staleness is not None:
        if kind != "dist_async":
            raise ValueError(f"staleness is for dist_async, not for {kind}.")
        if not 0 <= (staleness := operator.index(staleness)) < 1 << 31:
            raise ValueError(f"staleness is a count of pushes, and cannot be {staleness}.")
    if not isinstance(timeout, numbers.Real) or not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if kind in _DISTRIBUTED:
        return KVStore(
            kind, connect.join(kind != "dist_async", staleness, servers, rank, num_workers, timeout)
        )
    if (servers, rank, num_workers) != (None, None, None):
        raise ValueError(
            f"A {kind} store lives in one process: servers, rank and num_workers are for dist types."
        )
    if kind != "nccl":
        return KVStore(kind, connect.alone(True, timeout))
    if not gpu.count():
        raise PacelineError(
            'The nccl store needs CUDA, and PyTorch sees no GPU here. Use "local" or "device".'
        )
    from paceline.store.nccl.store import NcclStore

    return NcclStore(connect.alone(True, timeout))
