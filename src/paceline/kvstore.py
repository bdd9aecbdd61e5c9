"""The KVStore: tensors by key, which workers push gradients to and pull values from.

This is the public module. docs/kvstore.md is its manual, and `paceline.store` has the implementation.
"""

import numbers
import operator
from collections.abc import Sequence

from paceline import gpu
from paceline.errors import PacelineError
from paceline.store.api import DISTRIBUTED_TYPES, IN_PROCESS_TYPES, KVStore
from paceline.store.client.connect import distributed_client, in_process_client
from paceline.store.nccl.store import NcclStore
from paceline.store.states import State

__all__ = ["KVStore", "State", "create"]


def create(
    type: str = "local",
    *,
    servers: str | Sequence[str] | None = None,
    staleness: int | None = None,
    rank: int | None = None,
    num_workers: int | None = None,
    timeout: float = 30 * 60,
) -> KVStore:
    """Make a store. All ranks of a job make a `dist` one together, unless they give `rank` and `num_workers`.

    Args:
        type: In any letter case: `"local"`, `"device"` or `"nccl"` for one process; `"dist_sync"` or
            `"dist_device_sync"` to sum all workers' pushes; `"dist_async"` to apply each as it arrives.
        servers: The addresses of a `dist` store's servers, in the same order on all workers. By default
            they are the job's servers, or if it has none, one runs inside each worker.
        staleness: For `"dist_async"`: a pull waits until no worker is more than so many pushes behind this
            one. By default nobody waits.
        rank: This worker's rank, for one outside a job.
        num_workers: How many workers there are, for one outside a job.
        timeout: The seconds after which a call that waits raises `TimeoutError`, naming whom it waited for.
            The call then goes on in the background, so its push still counts.

    Returns:
        The store. Close it, or use it as a context manager.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range, or is not for this type of store.
        MismatchError: The ranks asked for different stores, or named a server in another position.
        PeerError: A server did not answer.
        PacelineError: The type is `"nccl"`, and there is no GPU.
    """
    kind = _checked_type(type)
    if staleness is not None:
        if kind != "dist_async":
            raise ValueError(f"staleness is for dist_async, not for {kind}.")
        staleness = operator.index(staleness)
        if not 0 <= staleness < 1 << 31:
            raise ValueError(f"staleness is a count of pushes, and cannot be {staleness}.")
    if not isinstance(timeout, numbers.Real) or not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")

    if kind in DISTRIBUTED_TYPES:
        client = distributed_client(
            is_sync=kind != "dist_async",
            staleness=staleness,
            servers=servers,
            rank=rank,
            num_workers=num_workers,
            timeout=timeout,
        )
        return KVStore(kind, client)
    if (servers, rank, num_workers) != (None, None, None):
        raise ValueError(
            f"A {kind} store lives in one process: servers, rank and num_workers are for dist types."
        )
    if kind != "nccl":
        return KVStore(kind, in_process_client(is_sync=True, timeout=timeout))
    if not gpu.count():
        raise PacelineError(
            'The nccl store needs CUDA, and PyTorch sees no GPU here. Use "local" or "device".'
        )
    return NcclStore(in_process_client(is_sync=True, timeout=timeout))


def _checked_type(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f'A store\'s type is a string such as "local", not {name!r}.')
    known = IN_PROCESS_TYPES + DISTRIBUTED_TYPES
    if name.lower() not in known:
        raise ValueError(f"There is no store of type {name!r}. There are {', '.join(known)}.")
    return name.lower()
