"""Finds the share that a tensor was computed from, for the loss, `fetch`, `gather` and batch norm.

In order of precedence, that is:

1. the share that a framework's adapter has named with `using`;
2. the shares that a `TrackedTensor` was computed from;
3. the latest share of an ordinary loop;
4. any share that the program may be using. If those differ in a way that matters, all ranks raise.
"""

import contextlib
import dataclasses
import inspect
import weakref
from collections.abc import Generator, Iterator, Sequence
from typing import Any, cast

from torch import Tensor

from paceline.collectives.group import Group
from paceline.errors import PacelineError
from paceline.executor.data.loop import BatchLoop, Delivery, Use
from paceline.executor.data.share import Share, ShareContext
from paceline.executor.data.tracked_tensor import TrackedTensor
from paceline.rng import STREAMS

UNTRACKED_ADVICE = (
    "Batches that are read ahead or kept are followed through PyTorch's operations on their tensors, but not "
    "through NumPy, Python values, TorchScript or a buffer. Use each batch in its own iteration"
)


@dataclasses.dataclass
class _State:
    """What this process knows of its loops, and of the forward passes since the last backward pass."""

    open_loops: list[BatchLoop] = dataclasses.field(
        default_factory=list
    )  # The one that advanced last is last.
    last_ended: BatchLoop | None = None
    kept_loops: list[BatchLoop] = dataclasses.field(
        default_factory=list
    )  # Ended, with shares still to be used.
    named: list[ShareContext] = dataclasses.field(default_factory=list)
    delivered: int = 0  # Batches of all loops.
    used_out_of_order: list[Delivery] = dataclasses.field(default_factory=list)  # By the latest tracked use.
    # Since the last backward pass:
    has_cross_rank_grad: bool = False
    assumed_head: Delivery | None = None  # To which a forward pass's untracked tensor was attributed.
    tracked_in_loss: list[Delivery] = dataclasses.field(default_factory=list)


_state = _State()
_iterators: "weakref.WeakSet[Generator[Any, None, None]]" = weakref.WeakSet()


# For the executor and for adapters.


def position() -> int:
    """The number of the batch that the step under way is for, among those of all loops."""
    if _state.tracked_in_loss and not any(delivery.is_current for delivery in _state.tracked_in_loss):
        return max(delivery.number for delivery in _state.tracked_in_loss)
    return _state.delivered


def has_cross_rank_grad() -> bool:
    """Whether a forward pass since the last `end_backward` has mixed the ranks' samples.

    This rank's gradient may then matter to the others, although its own loss counts for nothing.
    """
    return _state.has_cross_rank_grad


def note_cross_rank_grad() -> None:
    """Record that a forward pass has mixed the ranks' samples."""
    _state.has_cross_rank_grad = True


def end_backward() -> None:
    """Call after each backward pass of an executor, even one that failed."""
    _state.has_cross_rank_grad = False
    _state.assumed_head = None
    if _state.tracked_in_loss:
        for delivery in _state.tracked_in_loss:
            delivery.retire_activations()
        _state.tracked_in_loss = []
    STREAMS.release_own()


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
def open_loop(group: Group) -> Iterator[BatchLoop]:
    """Around one pass through `Batches`."""
    loop = BatchLoop(group)
    _state.open_loops.append(loop)
    is_exhausted = False
    try:
        yield loop
        is_exhausted = True
    finally:
        _state.open_loops.remove(loop)
        loop.close(is_exhausted)
        _state.last_ended = loop
        _keep_loops(loop)


def in_background(group: Group, shares: Iterator[Share]) -> Iterator[Any]:
    """The batches of a loop that a prefetch thread runs.

    How far that thread has come differs between ranks. So the loop is never among the open ones, and its
    batches do not advance the count that `position` gives for those.
    """
    loop = BatchLoop(group, is_in_background=True)
    _state.last_ended = loop
    for number, share in enumerate(shares, _state.delivered + 1):
        is_first = loop.latest is None
        loop.deliver_in_background(share, number)
        if is_first:
            _keep_loops(loop)
        yield share.batch


def _keep_loops(new: BatchLoop) -> None:
    _state.kept_loops = [loop for loop in (*_state.kept_loops, new) if loop.may_be_read_later()]


def deliver(loop: BatchLoop, share: Share) -> None:
    """Record that `loop` is about to give this share to the program."""
    _state.delivered += 1
    if _state.used_out_of_order:
        _state.used_out_of_order = []
    previous = loop.latest
    loop.deliver(share, _state.delivered)
    if len(_state.open_loops) > 1 or loop.partners:
        _state.open_loops.remove(loop)
        _find_partners(loop, share.context, previous.number if previous else 0)
        _state.open_loops.append(loop)


def _find_partners(loop: BatchLoop, context: ShareContext, since: int) -> None:
    """Find the unused shares that other loops have delivered since this one's last, as in a `zip`."""
    latest = (other.latest for other in _state.open_loops)
    loop.partners = [
        other
        for other in latest
        if other and other.number > since and not (other.is_used or other.context.placement)
    ]
    if any(partner.context.filler_ranks != context.filler_ranks for partner in loop.partners):
        loop.track_latest()
        for partner in loop.partners:
            partner.track()


# For what uses a share.


def is_in_batch(tensor: Tensor) -> bool:
    """Whether a tensor may have been computed from a share."""
    return bool(_state.open_loops or _state.named) or type(tensor) is TrackedTensor


def context_of(tensor: Tensor, use: Use) -> ShareContext:
    """The context of the share that a forward pass's or a fetched tensor was computed from.

    Raises:
        PacelineError: If it may be from several shares, and a rank has a filler in only some.
    """
    if _state.named:
        return _state.named[-1]
    if type(tensor) is TrackedTensor and tensor.origins:
        context = merge([delivery.context for delivery in _tracked_shares(tensor, use)])
        if context.has_unknown_order and not _state.open_loops:  # Collected rows have no particular order.
            return dataclasses.replace(context, has_unknown_order=False)
        return context
    if not _state.open_loops:
        return _context_outside_loops(use, is_weighted=False)
    loop = _state.open_loops[-1]
    context = _context_in_loops([loop], loop.partners, use)
    if use is Use.ROWS and (_state.kept_loops or _state.used_out_of_order):
        # The program may be going through a kept list of batches, inside the open loop.
        heads = filter(None, (kept.listed_head() for kept in _state.kept_loops))
        merge([context, *(delivery.context for delivery in (*heads, *_state.used_out_of_order))])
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
    if type(loss) is not TrackedTensor or not loss.origins:
        if not _state.open_loops:
            return [_context_outside_loops(Use.LOSS, is_weighted)]
        return [_context_in_loops(_state.open_loops, (), Use.LOSS)]
    deliveries = _tracked_shares(loss, Use.LOSS)
    _state.tracked_in_loss = list(deliveries)
    for loop in _state.open_loops:  # Their untracked shares leave no sign in the loss.
        latest = loop.latest
        if latest and loop.is_ordinary and latest.may_have_copies and latest not in deliveries:
            loop.is_paired |= any(not delivery.is_current for delivery in deliveries)
            loop.note_use(latest)
            deliveries.append(latest)
    contexts = [delivery.context for delivery in deliveries]
    if _state.assumed_head and _state.assumed_head not in deliveries:
        merge([_state.assumed_head.context, *contexts])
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


def _tracked_shares(tensor: TrackedTensor, use: Use) -> list[Delivery]:
    """The shares that a tracked tensor is from, and the untracked ones that may have gone into it unseen."""
    deliveries = cast(list[Delivery], list(dict.fromkeys(origin.trace for origin in tensor.origins)))
    if use is not Use.FORWARD:
        for delivery in deliveries:
            delivery.loop.note_tracked_use(delivery)
        _state.used_out_of_order = [delivery for delivery in deliveries if not delivery.is_current]
    for loop in dict.fromkeys(delivery.loop for delivery in deliveries):
        if loop.is_open:
            unseen = loop.latest if loop.is_ordinary and loop.latest and loop.latest.may_have_copies else None
        else:
            unseen = None if use is Use.FORWARD else loop.unused_copied_head()
        if unseen and unseen not in deliveries:
            deliveries.append(unseen)
    return deliveries


def _context_in_loops(loops: Sequence[BatchLoop], partners: Sequence[Delivery], use: Use) -> ShareContext:
    """The context of an untracked tensor, which is from one of these open loops' shares."""
    only = loops[0]
    if len(loops) == 1 and not partners and only.is_ordinary and only.latest:  # The usual case.
        if use is not Use.FORWARD:
            only.note_use(only.latest)
            if _state.used_out_of_order and use is Use.LOSS:
                _state.used_out_of_order = []
        return only.latest.context
    deliveries = list(partners)
    for loop in loops:
        deliveries += _untracked_shares(loop, use)
    if use is not Use.FORWARD:
        for partner in partners:
            partner.loop.note_use(partner)
    return merge([delivery.context for delivery in deliveries] or [ShareContext()])


def _untracked_shares(loop: BatchLoop, use: Use) -> list[Delivery]:
    """The shares of one loop that an untracked tensor may be from. If it is one, that counts as used."""
    head = loop.head_for(use)
    if head is not None:
        if use is Use.FORWARD:
            _state.assumed_head = head
        else:
            loop.note_head_use(use)
        return [head]
    candidates = loop.candidates()
    if use is not Use.FORWARD:
        loop.note_guess(candidates)
    return candidates


def _context_outside_loops(use: Use, is_weighted: bool) -> ShareContext:
    """The context of an untracked tensor when no loop is open. It may be from no share at all."""
    last = _state.last_ended
    if last is None or last.latest is None:
        return ShareContext()
    with_head = [loop for loop in _state.kept_loops if loop.listed_head() and loop.head_for(use)]
    if not with_head and last.waiting_shares() and last.head_for(use):
        with_head = [last]
    if with_head:
        return merge([delivery.context for loop in with_head for delivery in _untracked_shares(loop, use)])
    may_be_filler = use is Use.ROWS and last.had_filler(only_unused=True)
    if use is Use.LOSS and not is_weighted:
        sources = [last, *(loop for loop in _state.kept_loops if loop.may_be_read_later())]
        may_be_filler = any(loop.had_filler(only_unused=False) for loop in sources)
    waiting = last.waiting_shares() + (_state.used_out_of_order if use is Use.ROWS else [])
    if may_be_filler or any(delivery.context.filler_ranks for delivery in waiting):
        raise _ambiguous_filler()
    if use is Use.ROWS and any(delivery.context.placement for delivery in waiting):
        return ShareContext(has_unknown_order=True)
    return ShareContext(placement=last.latest.context.placement, may_span_batches=True)


def _ambiguous_filler() -> PacelineError:
    if len(_state.open_loops) > 1:
        return PacelineError(
            "This tensor may be from either of two loops over executor.batches, and only one of them has "
            "samples left for every rank. Use drop_last=True, or one loop over batches that hold both."
        )
    return PacelineError(
        "Cannot tell which one batch of executor.batches this tensor is from, and in one of them a rank has "
        f"a filler, which must not count. {UNTRACKED_ADVICE}, or use drop_last=True."
    )
