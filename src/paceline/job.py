"""The job that this process belongs to: joining it, its ranks, and the groups that Paceline uses in it."""

import contextlib
import logging
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from paceline.cluster import bootstrap, gpus, identity
from paceline.cluster.deadline import DEFAULT_TIMEOUT_SECONDS
from paceline.cluster.rendezvous import Rendezvous
from paceline.collectives.group import Group
from paceline.collectives.objects import broadcast_object
from paceline.collectives.process_group import ProcessGroupPaceline
from paceline.errors import PeerError
from paceline.register import NAME, register

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
OnceContext = Callable[[list[Callable[[], None]]], contextlib.AbstractContextManager[None]]

_init_lock = threading.Lock()
_alone_depth = 0
_once_contexts: list[OnceContext] = []
# For each process group of another backend, the group of the same ranks that runs Paceline's collectives.
_companion_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, Group]" = weakref.WeakKeyDictionary()
# For a default process group, the one that takes its place in `alone`.
_lone_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup]" = weakref.WeakKeyDictionary()


def init() -> None:
    """Join the job that the environment describes, or under plain `python` make a job of one.

    A default process group that exists already, of any backend, is adopted. Whatever needs a job calls this.

    Raises:
        ValueError: The environment's variables do not describe a rank of a job.
        TimeoutError: Other ranks did not arrive within 30 minutes. No process group is made.
    """
    with _init_lock:
        register()  # `import torch` has not done so if its plug-ins are turned off.
        if dist.is_initialized():
            return
        process = identity.from_environment()
        if process is None:
            logger.info("The environment describes no job, so this process makes a job of one.")
            dist.init_process_group(NAME, store=dist.HashStore(), rank=0, world_size=1)
            return
        logger.info("Joining as rank %d of %d (source: %s).", process.rank, process.size, process.source)
        bootstrap.prepare_environment(process, DEFAULT_TIMEOUT_SECONDS)
        gpus.take_own()  # Only now does a Slurm task have `LOCAL_WORLD_SIZE`.
        dist.init_process_group(NAME)


def rank() -> int:
    """This process's rank in the job, from 0. It joins the job first if it has not."""
    return _world().rank()


def world_size() -> int:
    """The number of ranks in the job. This process joins it first if it has not."""
    return _world().size()


def _world() -> dist.ProcessGroup:
    world = dist.group.WORLD
    if world is None:
        init()
        return _world()
    return world


def group(of: dist.ProcessGroup | None = None) -> Group:
    """The `Group` that runs Paceline's collectives among the ranks of a process group, by default all.

    For a process group of another backend, the first call makes it, and so all its ranks must call.
    """
    init()
    process_group = of or dist.group.WORLD
    if isinstance(process_group, ProcessGroupPaceline):
        return process_group.group
    if not isinstance(process_group, dist.ProcessGroup):
        raise ValueError(f"rank {rank()} is not a member of this process group.")
    if process_group not in _companion_groups:
        companion = another_group(process_group)
        _companion_groups[process_group] = companion
        weakref.finalize(process_group, companion.close).atexit = False
    return _companion_groups[process_group]


def another_group(of: dist.ProcessGroup | None = None) -> Group:
    """Called by all ranks of a process group: a new group of them, whose collectives have their own order."""
    process_group = of or _world()
    timeout: float = DEFAULT_TIMEOUT_SECONDS
    if isinstance(process_group, ProcessGroupPaceline):
        timeout = process_group.group.rendezvous.timeout
    global_ranks = dist.get_process_group_ranks(process_group)
    return Group(Rendezvous(process_group.get_group_store(), process_group.rank(), global_ranks, timeout))


def group_of_one() -> Group:
    """A group of this rank alone, whose collectives wait for nobody."""
    return Group(Rendezvous(dist.HashStore(), 0, [rank()], DEFAULT_TIMEOUT_SECONDS))


_group_of = group  # For `shared_empty`, whose public parameter hides the name.


def shared_empty(
    shape: int | Sequence[int], dtype: torch.dtype = torch.float32, group: dist.ProcessGroup | None = None
) -> torch.Tensor:
    """Give each rank a tensor of its own that collectives use with no staging copy. All ranks must call it.

    Args:
        shape: The tensor's shape, or its length.
        dtype: The type of its elements.
        group: The process group whose collectives will use it. By default, that of all ranks.

    Returns:
        An uninitialised CPU tensor. It is in shared memory where the group's ranks can share any.

    Raises:
        ValueError: This rank is not a member of `group`.
    """
    return _group_of(group).shared_empty([shape] if isinstance(shape, int) else shape, dtype)


def once(fn: Callable[..., Result], *args: Any) -> Result:
    """Run `fn(*args)` on rank 0 while the others wait, and give every rank its result. All must call it.

    Args:
        fn: A function that needs no other rank, such as a download.
        *args: Its arguments. Only rank 0's are used.

    Returns:
        What `fn` returned. The other ranks get a copy, made with pickle.

    Raises:
        PeerError: On the other ranks, if `fn` raised. It shows the traceback; rank 0 raises the error itself.
    """
    if is_alone():
        return fn(*args)
    world = group()
    world.barrier(f"once({getattr(fn, '__name__', type(fn).__name__)})")
    follow_ups: list[Callable[[], None]] = []
    if world.rank == 0:
        result = _run_and_broadcast(fn, args, follow_ups)
    else:
        result, follow_ups, failure = broadcast_object(None)
        if failure:
            raise PeerError(f"rank 0 failed in paceline.once:\n{failure}", 0)
    for follow_up in follow_ups:
        follow_up()
    return result


def _run_and_broadcast(
    fn: Callable[..., Result], args: tuple, follow_ups: list[Callable[[], None]]
) -> Result:
    """Rank 0's part of `once`."""
    try:
        with _without_other_ranks(), contextlib.ExitStack() as stack:
            for context in list(_once_contexts):
                stack.enter_context(context(follow_ups))
            result = fn(*args)
        broadcast_object((result, follow_ups, None))
    except Exception:  # A result that cannot be pickled comes here too.
        broadcast_object((None, [], traceback.format_exc()))
        raise
    return result


@contextlib.contextmanager
def around_once(context: OnceContext) -> Iterator[None]:
    """A block in which rank 0 runs each function of `once` inside `context(follow_ups)`.

    All ranks call the functions that it adds to that list, before `once` returns. They must pickle.
    """
    _once_contexts.append(context)
    try:
        yield
    finally:
        _once_contexts.remove(context)


def is_alone() -> bool:
    """Whether this rank is inside `once` or `alone`, where the other ranks take part in no collective."""
    return _alone_depth > 0


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """A block in which the default process group is this rank alone, so that code sees a job of one."""
    world = _world()
    if world.size() > 1 and world not in _lone_groups:
        timeout = timedelta(seconds=DEFAULT_TIMEOUT_SECONDS)
        _lone_groups[world] = ProcessGroupPaceline(dist.HashStore(), 0, 1, timeout, [])
    with _without_other_ranks():
        dist.group.WORLD = _lone_groups.get(world, world)
        try:
            yield
        finally:
            dist.group.WORLD = world


@contextlib.contextmanager
def _without_other_ranks() -> Iterator[None]:
    global _alone_depth
    _alone_depth += 1
    try:
        yield
    finally:
        _alone_depth -= 1
