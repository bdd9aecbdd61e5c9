"""This process's loops over `executor.batches`: which are open or kept, and what they have delivered.

`attribution` uses this record to find the batch that a tensor is from.
"""

import contextlib
import dataclasses
import inspect
import threading
import weakref
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from paceline.collectives.group import Group
from paceline.errors import PacelineError
from paceline.executor.data.loop import BatchLoop, Delivery, UseObserver
from paceline.executor.data.share import Share, ShareContext
from paceline.executor.data.tracked_tensor import Trace
from paceline.rng import STREAMS
from paceline.util.callsite import caller


@dataclasses.dataclass
class _State:
    """What this process knows of its loops, and of the forward passes since the last backward pass.

    Attributes:
        open_loops: The one that advanced last is last.
        held_loops: Those that have ended, and that were `is_held` when the last one did.
        latest_loop: The loop, open or not, that has delivered the latest batch.
        named: The contexts of the open blocks of `using`.
        delivered: How many batches all loops have delivered.
        in_forward: What rules 4 and 6 of `attribution` have attributed a forward pass's plain tensor to.
        in_loss: The batches of the tracked loss that is being backpropagated.
    """

    open_loops: list[BatchLoop] = dataclasses.field(default_factory=list)
    held_loops: list[BatchLoop] = dataclasses.field(default_factory=list)
    last_ended: BatchLoop | None = None
    latest_loop: BatchLoop | None = None
    named: list[ShareContext] = dataclasses.field(default_factory=list)
    delivered: int = 0
    exact_executors: int = 0
    is_in_backward: bool = False
    has_cross_rank_grad: bool = False
    in_forward: Sequence[ShareContext] = ()
    in_loss: Sequence[Delivery] = ()


STATE = _State()
_iterators: "weakref.WeakSet[Generator[Any, None, None]]" = weakref.WeakSet()


# For the executor and for adapters.


def position() -> int:
    """The number of the batch that the step under way is for, among those of all loops."""
    if STATE.in_loss and not any(delivery.is_current for delivery in STATE.in_loss):
        return max(delivery.number for delivery in STATE.in_loss)
    return STATE.delivered


def latest_loop() -> BatchLoop | None:
    """The loop that has delivered the latest batch. It may have ended."""
    return STATE.latest_loop


def is_in_loop() -> bool:
    """Whether a loop is open."""
    return bool(STATE.open_loops)


def is_named() -> bool:
    """Whether a block of `using` is open."""
    return bool(STATE.named)


def note_joined() -> None:
    """Record that all ranks have been given one value of their shares."""
    for loop in STATE.open_loops or filter(None, [STATE.latest_loop]):
        loop.has_joined = True


def zipped_shares() -> list[Share]:
    """The batches that other loops have delivered for the iteration that begins now."""
    loop = STATE.latest_loop
    return [delivery.as_share() for delivery in loop.zipped_with] if loop else []


def has_untracked_copies() -> bool:
    """Whether the program may go on to use copies of an earlier batch of the latest loop, which are plain."""
    loop = STATE.latest_loop
    return loop is not None and any(delivery.was_plain for delivery in loop.active[:-1])


def joint_size() -> int:
    """The number of samples in the joint batch that the program is working on: see `executor.batch_size`."""
    loop = STATE.open_loops[-1] if STATE.open_loops else STATE.latest_loop
    if STATE.named:
        sizes = {STATE.named[-1].joint_samples}
    elif loop and loop.active:
        sizes = loop.joint_sizes()
    else:
        raise PacelineError(f"executor.batch_size at {caller()} needs a loop over executor.batches.")
    size = sizes.pop()
    if size is None or sizes:
        reason = "batches of several sizes are in use" if sizes else "its tensors do not tell"
        raise PacelineError(
            f"executor.batch_size at {caller()} cannot tell the batch's size, since {reason}. Count the "
            "samples, as in executor.sum(torch.ones_like(labels).sum())."
        )
    return size


def has_cross_rank_grad() -> bool:
    """Whether a forward pass since the last `end_backward` has mixed the ranks' samples.

    This rank's gradient may then matter to the others, although its own loss counts for nothing.
    """
    return STATE.has_cross_rank_grad


def note_cross_rank_grad() -> None:
    """Record that a forward pass has mixed the ranks' samples."""
    STATE.has_cross_rank_grad = True


def is_unweighted_backward() -> bool:
    """Whether the running backward pass is the program's own, in a loop whose executor is exact.

    Each rank then seeds the whole loss, where an executor's seeds add up to 1 over the ranks.
    """
    return STATE.exact_executors > 0 and bool(STATE.open_loops) and not STATE.is_in_backward


@contextlib.contextmanager
def with_exact_executor() -> Iterator[None]:
    """While an executor with `exact=True` is open."""
    STATE.exact_executors += 1
    try:
        yield
    finally:
        STATE.exact_executors -= 1


def begin_backward() -> None:
    """Call before each backward pass of an executor."""
    STATE.is_in_backward = True


def end_backward() -> None:
    """Call after each backward pass of an executor, even one that failed."""
    STATE.is_in_backward = STATE.has_cross_rank_grad = False
    for delivery in STATE.in_loss:
        delivery.retire_results()
    STATE.in_forward = STATE.in_loss = ()
    Trace.latest = None
    STREAMS.end_backward()


@contextlib.contextmanager
def using(context: ShareContext) -> Iterator[None]:
    """Attribute all that happens in a block to one share of `Batches.with_contexts`."""
    STATE.named.append(context)
    try:
        yield
    finally:
        STATE.named.pop()


# For `Batches`.


def register(iterator: Generator[Any, None, None]) -> Iterator[Any]:
    """Count an iterator in `count_loops` from now on, before it has begun."""
    _iterators.add(iterator)
    return iterator


def count_loops() -> int:
    """How many loops are open or about to begin."""
    return sum(inspect.getgeneratorstate(iterator) != inspect.GEN_CLOSED for iterator in _iterators)


@contextlib.contextmanager
def open_loop(group: Group, observer: UseObserver | None) -> Iterator[BatchLoop]:
    """Around one pass through `Batches`."""
    _begin_loop()
    loop = BatchLoop(group, threading.get_ident(), observer)
    is_exhausted = False
    try:
        yield loop
        is_exhausted = True
    finally:
        if loop in STATE.open_loops:
            STATE.open_loops.remove(loop)
        loop.close(is_exhausted)
        _note_ended(loop)


def deliver(loop: BatchLoop, share: Share) -> None:
    """Record that `loop` is about to give this share to the program."""
    previous = loop.active[-1] if loop.active else None
    STATE.delivered += 1
    STATE.latest_loop = loop
    delivery = loop.deliver(share, STATE.delivered)
    if loop.zipped_with or STATE.open_loops != [loop]:
        others = [other for other in STATE.open_loops if other is not loop]
        STATE.open_loops = [*others, loop]
        _zip(delivery, [other.active[-1] for other in others], previous.number if previous else 0)
    if share.context.filler_ranks and kept_loops():  # It may meet their batches in one loss.
        delivery.track_before_delivery()


def in_background(
    group: Group, shares: Iterator[Share], body_thread: int, observer: UseObserver | None
) -> Iterator[Any]:
    """The batches of a loop that a prefetch thread runs, all tracked so that timing decides nothing.

    How far that thread has come differs between ranks. So the loop is never among the open ones, and its
    batches do not advance the count that `position` gives for those.
    """
    _begin_loop()
    loop = BatchLoop(group, body_thread, observer, is_in_background=True)
    for index, (number, share) in enumerate(enumerate(shares, STATE.delivered + 1)):
        loop.deliver(share, number)
        if index == 0:
            STATE.latest_loop = loop
            _note_ended(loop)
        yield share.batch


def _begin_loop() -> None:
    """What was computed from earlier loops, such as the data's mean, is a constant to a new one."""
    STATE.in_forward = ()
    for ended in filter(None, (*STATE.held_loops, STATE.last_ended)):
        for delivery in ended.remembered():
            delivery.retire_results(are_constants=True)


def _note_ended(loop: BatchLoop) -> None:
    STATE.last_ended = loop
    STATE.held_loops = [each for each in (*STATE.held_loops, loop) if each.is_held()]


def kept_loops() -> list[BatchLoop]:
    """The loops that have ended, and whose batches the program keeps beyond a `for`'s variable."""
    return [loop for loop in STATE.held_loops if loop.is_kept()]


def _zip(delivery: Delivery, others: list[Delivery], previous_number: int) -> None:
    """Find which of the other loops' latest batches come with this one. Track all if their fillers differ."""
    zipped = [
        other
        for other in others
        if other.number > previous_number and not (other.is_used or other.context.placement)
    ]
    delivery.loop.zipped_with = zipped
    if any(other.context.filler_ranks != delivery.context.filler_ranks for other in zipped):
        delivery.loop.had_filler = True
        delivery.track_before_delivery()
        for other in zipped:
            other.track()
