"""The job that this process belongs to."""

import contextlib
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from paceline.cluster import bootstrap, gpus, identity
from paceline.cluster.rendezvous import Rendezvous
from paceline.collectives.group import Group
from paceline.collectives.objects import broadcast_object
from paceline.collectives.process_group import ProcessGroupPaceline
from paceline.errors import PeerError
from paceline.register import NAME, register

Result = TypeVar("Result")

_TIMEOUT_SECONDS = 30 * 60
_onces: list[None] = []
_joining = threading.Lock()
_beside: "weakref.WeakKeyDictionary[dist.ProcessGroup, Group]" = weakref.WeakKeyDictionary()


def init() -> None:
    """Join the job that a launcher or an engine describes, or under plain `python` make a job of one.

    A default process group that already exists, of any backend, is adopted. Whatever needs a job calls this.
    """
    with _joining:
        register()
        if not dist.is_initialized():
            if place := identity.described():
                bootstrap.arrive(place, _TIMEOUT_SECONDS)
                gpus.take_own()  # Only now does a task of Slurm's know how many share its node.
                dist.init_process_group(NAME)
            else:
                dist.init_process_group(NAME, store=dist.HashStore(), rank=0, world_size=1)


def rank() -> int:
    return _world().rank()


def world_size() -> int:
    return _world().size()


def _world() -> Any:
    if dist.group.WORLD is None:
        init()
    return dist.group.WORLD


def group(of: dist.ProcessGroup | None = None) -> Group:
    """Our collectives among the ranks of a process group, the default one if none is named."""
    init()
    of = of or dist.group.WORLD
    if isinstance(of, ProcessGroupPaceline):
        return of.group
    if not isinstance(of, dist.ProcessGroup):
        raise ValueError(f"rank {rank()} is not a member of this process group.")
    if of not in _beside:
        _beside[of] = another_group(of)
        weakref.finalize(of, _beside[of].close).atexit = False
    return _beside[of]


def another_group(of: dist.ProcessGroup | None = None) -> Group:
    """Called by all ranks of a process group: a new group of them, whose collectives have their own order."""
    ranks: Any = of or dist.group.WORLD
    timeout = ranks.group.meeting.timeout if isinstance(ranks, ProcessGroupPaceline) else _TIMEOUT_SECONDS
    return Group(
        Rendezvous(ranks.get_group_store(), ranks.rank(), dist.get_process_group_ranks(ranks), timeout)
    )


def group_of_one() -> Group:
    """A group of this rank alone, whose collectives wait for nobody."""
    return Group(Rendezvous(dist.HashStore(), 0, [rank()], _TIMEOUT_SECONDS))


_group = group


def shared_empty(
    shape: int | Sequence[int], dtype: torch.dtype = torch.float32, group: dist.ProcessGroup | None = None
) -> torch.Tensor:
    """Called by all ranks: give each a tensor of its own that collectives use with no staging copy."""
    return _group(group).shared_empty([shape] if isinstance(shape, int) else shape, dtype)


def is_alone() -> bool:
    """Whether this rank is inside `once`, where the others take part in nothing."""
    return bool(_onces)


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    _onces.append(None)
    try:
        yield
    finally:
        _onces.pop()


def once(fn: Callable[..., Result], *args: Any) -> Result:
    """Run `fn(*args)` on rank 0 while the others wait, and give every rank its result.

    If it raises, rank 0 raises that error and the others a `PeerError` that shows it.
    """
    if is_alone():
        return fn(*args)
    ranks = group()
    ranks.barrier(f"once({getattr(fn, '__name__', type(fn).__name__)})")
    if ranks.rank == 0:
        try:
            with _alone():
                result = fn(*args)
            broadcast_object((result, None))
        except Exception:
            broadcast_object((None, traceback.format_exc()))
            raise
        return result
    result, failure = broadcast_object(None)
    if failure:
        raise PeerError(f"rank 0 failed in paceline.once:\n{failure}", 0)
    return result
