"""Finds the batch that a tensor was computed from, for the loss, `fetch`, `gather` and batch norm.

1. In a block of `using`, it is the batch that the block names.
2. A loop that uses each batch before it asks for the next gets plain tensors, which are from its latest.
3. A loop that asks sooner, or keeps batches, gets `TrackedTensor`s, which know the batches they are from.
   Tracking begins with the first batch that differs from those before, or that follows a use.
4. A plain tensor of such a loop is from a batch that came before tracking began, or whose data has left it.
5. A loss is also from the plain latest batch of each open loop, as in a `zip`.
6. Outside all loops, a plain tensor is from no batch, unless rule 4 finds one among the kept ones.
7. Where this leaves several batches, only what they agree on is known (`merge`). If they disagree on
   something that the call needs, such as who has a filler, all ranks raise.
"""

import contextlib
import dataclasses
import gc
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar, cast

from torch import Tensor

from paceline.collectives.group import Group
from paceline.errors import PacelineError
from paceline.executor.data import digests
from paceline.executor.data.loop import BatchLoop, Delivery, Use, UseObserver
from paceline.executor.data.share import Share, ShareContext
from paceline.executor.data.tracked_tensor import Trace, TrackedTensor
from paceline.rng import STREAMS
from paceline.util.callsite import caller

UNTRACKED_ADVICE = (
    "Batches that are read ahead or kept are followed through PyTorch's operations on their tensors, but not "
    "through NumPy, Python values, scripted functions, vmap or a buffer. Use each batch in its own iteration"
)

T = TypeVar("T")


@dataclasses.dataclass
class _State:
    """What this process knows of its loops, and of the forward passes since the last backward pass.

    Attributes:
        open_loops: The one that advanced last is last.
        kept_loops: Those that have ended, and whose batches the program may have kept.
        latest_loop: The loop, open or not, that has delivered the latest batch.
        named: The contexts of the open blocks of `using`.
        delivered: How many batches all loops have delivered.
        in_forward: What rules 4 and 6 have attributed a forward pass's plain tensor to.
        in_loss: The batches of the tracked loss that is being backpropagated.
    """

    open_loops: list[BatchLoop] = dataclasses.field(default_factory=list)
    kept_loops: list[BatchLoop] = dataclasses.field(default_factory=list)
    last_ended: BatchLoop | None = None
    latest_loop: BatchLoop | None = None
    named: list[ShareContext] = dataclasses.field(default_factory=list)
    delivered: int = 0
    exact_executors: int = 0
    is_in_backward: bool = False
    has_cross_rank_grad: bool = False
    in_forward: Sequence[ShareContext] = ()
    in_loss: Sequence[Delivery] = ()


_state = _State()
_iterators: "weakref.WeakSet[Generator[Any, None, None]]" = weakref.WeakSet()


# For the executor and for adapters.


def position() -> int:
    """The number of the batch that the step under way is for, among those of all loops."""
    if _state.in_loss and not any(delivery.is_current for delivery in _state.in_loss):
        return max(delivery.number for delivery in _state.in_loss)
    return _state.delivered


def latest_loop() -> BatchLoop | None:
    """The loop that has delivered the latest batch. It may have ended."""
    return _state.latest_loop


def is_in_loop() -> bool:
    """Whether a loop is open."""
    return bool(_state.open_loops)


def zipped_shares() -> list[Share]:
    """The batches that other loops have delivered for the iteration that begins now."""
    loop = _state.latest_loop
    return [delivery.as_share() for delivery in loop.zipped_with] if loop else []


def has_untracked_copies() -> bool:
    """Whether the program may go on to use copies of an earlier batch of the latest loop, which are plain."""
    loop = _state.latest_loop
    return loop is not None and any(delivery.was_plain for delivery in loop.active[:-1])


def joint_size() -> int:
    """The number of samples in the joint batch that the program is working on: see `executor.batch_size`."""
    loop = _state.open_loops[-1] if _state.open_loops else _state.latest_loop
    if _state.named:
        sizes = {_state.named[-1].joint_samples}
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
    return _state.has_cross_rank_grad


def note_cross_rank_grad() -> None:
    """Record that a forward pass has mixed the ranks' samples."""
    _state.has_cross_rank_grad = True


def is_unweighted_backward() -> bool:
    """Whether the running backward pass is the program's own, in a loop whose executor is exact.

    Each rank then seeds the whole loss, where an executor's seeds add up to 1 over the ranks.
    """
    return _state.exact_executors > 0 and bool(_state.open_loops) and not _state.is_in_backward


@contextlib.contextmanager
def with_exact_executor() -> Iterator[None]:
    """While an executor with `exact=True` is open."""
    _state.exact_executors += 1
    try:
        yield
    finally:
        _state.exact_executors -= 1


def begin_backward() -> None:
    """Call before each backward pass of an executor."""
    _state.is_in_backward = True


def end_backward() -> None:
    """Call after each backward pass of an executor, even one that failed."""
    _state.is_in_backward = _state.has_cross_rank_grad = False
    for delivery in _state.in_loss:
        delivery.retire_results()
    _state.in_forward = _state.in_loss = ()
    Trace.latest = None
    STREAMS.end_backward()


@contextlib.contextmanager
def using(context: ShareContext) -> Iterator[None]:
    """Attribute all that happens in a block to one share of `Batches.with_contexts`."""
    _state.named.append(context)
    try:
        yield
    finally:
        _state.named.pop()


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
        if loop in _state.open_loops:
            _state.open_loops.remove(loop)
        loop.close(is_exhausted)
        _note_ended(loop)


def deliver(loop: BatchLoop, share: Share) -> None:
    """Record that `loop` is about to give this share to the program."""
    previous = loop.active[-1] if loop.active else None
    _state.delivered += 1
    _state.latest_loop = loop
    delivery = loop.deliver(share, _state.delivered)
    if loop.zipped_with or _state.open_loops != [loop]:
        others = [other for other in _state.open_loops if other is not loop]
        _state.open_loops = [*others, loop]
        _zip(delivery, [other.active[-1] for other in others], previous.number if previous else 0)
    if share.context.filler_ranks and _kept_loops():  # It may meet their batches in one loss.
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
    for index, (number, share) in enumerate(enumerate(shares, _state.delivered + 1)):
        loop.deliver(share, number)
        if index == 0:
            _state.latest_loop = loop
            _note_ended(loop)
        yield share.batch


def _begin_loop() -> None:
    """What was computed from earlier loops, such as the data's mean, is a constant to a new one."""
    _state.in_forward = ()
    for ended in filter(None, (*_state.kept_loops, _state.last_ended)):
        for delivery in ended.remembered():
            delivery.retire_results(are_constants=True)


def _note_ended(loop: BatchLoop) -> None:
    _state.last_ended = loop
    _state.kept_loops = [each for each in (*_state.kept_loops, loop) if each.is_held()]


def _kept_loops() -> list[BatchLoop]:
    return [loop for loop in _state.kept_loops if loop.is_kept()]


def _loops_with_plain_copies() -> list[BatchLoop]:
    """The kept loops that a plain tensor may be from. While a loop is open, those are only listed ones."""
    kept = (loop for loop in _kept_loops() if loop.is_listed or not _state.open_loops)
    return [loop for loop in kept if loop.plain_copies()]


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


# For what uses a share.


def is_named() -> bool:
    """Whether a block of `using` is open."""
    return bool(_state.named)


def is_in_batch(tensor: Any) -> bool:
    """Whether a tensor may have been computed from a share."""
    return bool(_state.open_loops or _state.named or _traced(tensor))


def has_filler(tensor: Any) -> bool:
    """Whether a tensor is tracked to a batch in which a rank has a filler, and is not that of a past step."""
    origins = tensor.origins if type(tensor) is TrackedTensor else ()
    return any(origin.trace.context.filler_ranks and not origin.is_stale for origin in origins)


def note_joined() -> None:
    """Record that all ranks have been given one value of their shares."""
    for loop in _state.open_loops or filter(None, [_state.latest_loop]):
        loop.has_joined = True


def context_of(tensor: Any, use: Use) -> ShareContext:
    """The context of the share that a forward pass's or a fetched tensor was computed from.

    Raises:
        PacelineError: If it may be from several shares, and a rank has a filler in only some.
    """
    if _state.named:
        return _state.named[-1]
    if type(tensor) is TrackedTensor and (traced := _traced(tensor)):
        context = merge([delivery.context for delivery in _sources_of_tracked(traced, use)])
        if context.has_unknown_order and not _state.open_loops:  # Collected rows have no particular order.
            return dataclasses.replace(context, has_unknown_order=False)
        return context
    context_in_loop = _context_of_plain(_state.open_loops[-1:], use)
    if context_in_loop:
        return context_in_loop
    context = _without_garbage(_context_of_no_batch, use, False)
    if use is Use.FORWARD:
        _state.in_forward = [context]
    return context


def contexts_of_loss(loss: Tensor, is_weighted: bool) -> list[ShareContext]:
    """The contexts of the shares that a loss was computed from: several if it adds up several batches' terms.

    Args:
        is_weighted: Whether the program has stated the loss's weight.

    Raises:
        PacelineError: If the loss is not tracked, and a rank has a filler in only some of the shares that it
            may be from.
    """
    if _state.named:
        return [_state.named[-1]]
    if type(loss) is not TrackedTensor or not (traced := _traced(loss)):
        context = _context_of_plain(_state.open_loops, Use.LOSS)
        return [context or _context_of_other_loss(loss, is_weighted)]
    sources = _state.in_loss = _sources_of_tracked(traced, Use.LOSS)
    contexts = [delivery.context for delivery in sources]
    if not set(_state.in_forward) <= set(contexts):  # The forward pass was taken for another batch's.
        merge([*_state.in_forward, *contexts])
    return contexts


def merge(contexts: Sequence[ShareContext]) -> ShareContext:
    """What is known of a tensor that is from one, or from several, of these shares.

    Raises:
        PacelineError: If a rank has a filler in only some of them.
    """
    last = contexts[-1]
    if all(context is last for context in contexts):
        return last
    if any(context.filler_ranks != last.filler_ranks for context in contexts):
        raise _ambiguous_filler()
    has_one_size = all(context.sizes == last.sizes for context in contexts)
    return ShareContext(
        is_filler=last.is_filler,
        samples=last.samples if has_one_size else None,
        filler_ranks=last.filler_ranks,
        sizes=last.sizes if has_one_size else (),
        has_unknown_order=any(context.placement or context.has_unknown_order for context in contexts),
    )


def _traced(tensor: Tensor) -> list[Delivery]:
    """The batches that a tensor is tracked to. None if it is plain, or a constant to the open loop."""
    if type(tensor) is not TrackedTensor:
        return []
    origins = [origin for origin in tensor.origins if not (origin.is_constant and _state.open_loops)]
    return cast(list[Delivery], list(dict.fromkeys(origin.trace for origin in origins)))


def _sources_of_tracked(traced: list[Delivery], use: Use) -> list[Delivery]:
    """Rules 3 and 5: the batches that a tensor is tracked to, and plain ones that may have gone into it."""
    if use is Use.FORWARD:
        return traced
    zipped = [loop.active[0] for loop in _state.open_loops if loop.is_ordinary and use is Use.LOSS]
    joined = _joined_unseen(traced)
    for delivery in traced:
        delivery.loop.note_tracked_use(delivery)
        delivery.loop.has_had_loss |= use is Use.LOSS
    for delivery in zipped:
        delivery.loop.note_use(delivery)
    return list(dict.fromkeys(traced + zipped + joined))


def _joined_unseen(traced: list[Delivery]) -> list[Delivery]:
    """Plain batches that were never used alone, and whose results may be in a sum or a `cat` with these.

    In an open loop they may as well have been skipped, so there it takes such an operation to suspect them.
    """
    loops = list(dict.fromkeys(delivery.loop for delivery in traced))
    suspects = [delivery for loop in loops if not loop.is_open for delivery in loop.plain_copies()]
    if any(delivery.has_joined_plain for delivery in traced):
        fillers = traced[-1].context.filler_ranks
        for loop in loops + _kept_loops():
            suspects += [each for each in loop.plain_copies() if each.context.filler_ranks != fillers]
    return [delivery for delivery in suspects if not delivery.may_be_used]


def _context_of_plain(loops: list[BatchLoop], use: Use) -> ShareContext | None:
    """Rules 2, 4 and 6, for a plain tensor in these open loops. None if it can be from no batch."""
    copied = _loops_with_plain_copies() if _state.kept_loops else ()
    if len(loops) == 1 and loops[0].is_ordinary and not (loops[0].zipped_with or copied):  # Rule 2.
        (delivery,) = loops[0].active
        if use is not Use.FORWARD:
            delivery.loop.note_use(delivery)
        return delivery.context
    return _without_garbage(_context_of_uncertain, loops, use)


def _without_garbage(find_context: Callable[..., T], *arguments: Any) -> T:
    """Call a function, and again after a garbage collection if it refuses while batches seem to be kept.

    A reference cycle may hold a batch that the program has dropped, and for longer on some ranks.
    """
    try:
        return find_context(*arguments)
    except PacelineError:
        if not _kept_loops():
            raise
    gc.collect()
    return find_context(*arguments)


def _context_of_uncertain(loops: list[BatchLoop], use: Use) -> ShareContext | None:
    """`_context_of_plain`, where more than one batch is in use."""
    copied = _loops_with_plain_copies()
    zipped = loops[-1].zipped_with if loops else []
    by_loop = {loop: loop.sources_of_plain(use) for loop in loops or copied}
    sources = [*zipped, *itertools.chain(*by_loop.values())]
    if not sources:
        return None
    context = merge([delivery.context for delivery in sources])
    if loops and copied:  # The program may be going through a list of copies, inside the open loop.
        either = merge([context, *(each.context for loop in copied for each in loop.plain_copies())])
        context = either if use is Use.ROWS else context

    if use is Use.FORWARD:
        _state.in_forward = [delivery.context for delivery in sources if not delivery.is_current]
    else:
        for loop, deliveries in by_loop.items():
            loop.note_plain_use(deliveries, use)
        for delivery in zipped:
            delivery.loop.note_use(delivery)
    return context


def _context_of_other_loss(loss: Tensor, is_weighted: bool) -> ShareContext:
    """Rule 6 for a loss. One that is the same on all ranks is from a whole batch, and so from no filler."""
    try:
        return _without_garbage(_context_of_no_batch, Use.LOSS, is_weighted)
    except PacelineError:
        last = _state.last_ended
        assert last is not None
        if last.is_kept() or _kept_loops() or last.has_assumed_skip:
            raise
        if not digests.is_same_everywhere(loss, last.group):
            raise
    return ShareContext()


def _context_of_no_batch(use: Use, is_weighted: bool) -> ShareContext:
    """Rule 6, unless the tensor may as well be from a filler that tracking has lost.

    A loss with no weight is always suspected of that after a loop that had a filler.
    """
    last = _state.last_ended
    if last is None or not last.active:
        return ShareContext()
    kept = _kept_loops()
    if use is Use.LOSS and not is_weighted and any(loop.had_filler for loop in (last, *kept)):
        raise _ambiguous_filler()
    if last.has_assumed_skip and last.had_filler:
        raise _ambiguous_filler()
    suspects = [each for loop in kept for each in loop.remembered() if each.may_have_escaped(use)]
    unused = [each for each in last.remembered() if not each.is_used]
    if use is Use.FORWARD and last not in kept:  # The loss is checked in its turn.
        unused = []
    if use is not Use.ROWS and last not in kept:
        unused = [each for each in unused if each.has_escaped or each.was_plain]
    if any(delivery.context.filler_ranks for delivery in suspects + unused):
        raise _ambiguous_filler()
    if use is Use.ROWS and last in kept and any(each.context.placement for each in suspects + unused):
        return ShareContext(has_unknown_order=True)
    return ShareContext(placement=last.active[0].context.placement, may_span_batches=True)


def _ambiguous_filler() -> PacelineError:
    if len(_state.open_loops) > 1:
        return PacelineError(
            f"The tensor at {caller()} may be from either of two loops over executor.batches, and only one "
            "of them has samples left for every rank. Use drop_last=True, or one loop over batches that hold "
            "both."
        )
    return PacelineError(
        f"Cannot tell which one batch of executor.batches the tensor at {caller()} is from, and in one of "
        f"them a rank has a filler, which must not count. {UNTRACKED_ADVICE}, or use drop_last=True."
    )
