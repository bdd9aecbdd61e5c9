"""Finds the batch that a tensor was computed from, for the loss, `fetch`, `gather` and batch norm.

1. In a block of `batch_context.using`, it is the batch that the block names.
2. A loop that uses each batch before it asks for the next gets plain tensors, which are from its latest.
3. A loop that asks sooner, or keeps batches, gets `TrackedTensor`s, which know the batches they are from.
   Tracking begins with the first batch that differs from those before, or that follows a use.
4. A plain tensor of such a loop is from a batch that came before tracking began, or whose data has left it.
5. A loss is also from the plain latest batch of each open loop, as in a `zip`.
6. Outside all loops, a plain tensor is from no batch, unless rule 4 finds one among the kept ones.
7. Where this leaves several batches, only what they agree on is known (`merge`). If they disagree on
   something that the call needs, such as who has a filler, all ranks raise.
"""

import dataclasses
import gc
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from torch import Tensor

from paceline.errors import PacelineError
from paceline.executor.data import digests
from paceline.executor.data.batch_context import STATE, kept_loops
from paceline.executor.data.loop import BatchLoop, Delivery, Use
from paceline.executor.data.share import ShareContext
from paceline.executor.data.tracked_tensor import TrackedTensor
from paceline.util.callsite import caller

UNTRACKED_ADVICE = (
    "Batches that are read ahead or kept are followed through PyTorch's operations on their tensors, but not "
    "through NumPy, Python values, scripted functions, vmap or a buffer. Use each batch in its own iteration"
)

T = TypeVar("T")


def is_in_batch(tensor: Any) -> bool:
    """Whether a tensor may have been computed from a share."""
    return bool(STATE.open_loops or STATE.named or _traced(tensor))


def has_filler(tensor: Any) -> bool:
    """Whether a tensor is tracked to a batch in which a rank has a filler, and is not that of a past step."""
    origins = tensor.origins if type(tensor) is TrackedTensor else ()
    return any(origin.trace.context.filler_ranks and not origin.is_stale for origin in origins)


def context_of(tensor: Any, use: Use) -> ShareContext:
    """The context of the share that a forward pass's or a fetched tensor was computed from.

    Raises:
        PacelineError: If it may be from several shares, and a rank has a filler in only some.
    """
    if STATE.named:
        return STATE.named[-1]
    if type(tensor) is TrackedTensor and (traced := _traced(tensor)):
        context = merge([delivery.context for delivery in _sources_of_tracked(traced, use)])
        if context.has_unknown_order and not STATE.open_loops:  # Collected rows have no particular order.
            return dataclasses.replace(context, has_unknown_order=False)
        return context
    context_in_loop = _without_garbage(_context_of_plain, STATE.open_loops[-1:], use)
    if context_in_loop:
        return context_in_loop
    context = _without_garbage(_context_of_no_batch, use, False)
    if use is Use.FORWARD:
        STATE.in_forward = [context]
    return context


def contexts_of_loss(loss: Tensor, is_weighted: bool) -> list[ShareContext]:
    """The contexts of the shares that a loss was computed from: several if it adds up several batches' terms.

    Args:
        is_weighted: Whether the program has stated the loss's weight.

    Raises:
        PacelineError: If the loss is not tracked, and a rank has a filler in only some of the shares that it
            may be from.
    """
    if STATE.named:
        return [STATE.named[-1]]
    if type(loss) is not TrackedTensor or not (traced := _traced(loss)):
        context = _without_garbage(_context_of_plain, STATE.open_loops, Use.LOSS)
        return [context or _context_of_other_loss(loss, is_weighted)]
    sources = STATE.in_loss = _sources_of_tracked(traced, Use.LOSS)
    contexts = [delivery.context for delivery in sources]
    if not set(STATE.in_forward) <= set(contexts):  # The forward pass was taken for another batch's.
        merge([*STATE.in_forward, *contexts])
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
    origins = [origin for origin in tensor.origins if not (origin.is_constant and STATE.open_loops)]
    return cast(list[Delivery], list(dict.fromkeys(origin.trace for origin in origins)))


def _sources_of_tracked(traced: list[Delivery], use: Use) -> list[Delivery]:
    """Rules 3 and 5: the batches that a tensor is tracked to, and plain ones that may have gone into it."""
    if use is Use.FORWARD:
        return traced
    zipped = [loop.active[0] for loop in STATE.open_loops if loop.is_ordinary and use is Use.LOSS]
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
        for loop in loops + kept_loops():
            suspects += [each for each in loop.plain_copies() if each.context.filler_ranks != fillers]
    return [delivery for delivery in suspects if not delivery.may_be_used]


def _context_of_plain(loops: list[BatchLoop], use: Use) -> ShareContext | None:
    """Rules 2, 4 and 6, for a plain tensor in these open loops. None if it can be from no batch."""
    copied = _loops_with_plain_copies() if STATE.held_loops else ()
    if len(loops) == 1 and loops[0].is_ordinary and not (loops[0].zipped_with or copied):  # Rule 2.
        (delivery,) = loops[0].active
        if use is not Use.FORWARD:
            delivery.loop.note_use(delivery)
        return delivery.context
    return _context_of_uncertain(loops, copied, use)


def _loops_with_plain_copies() -> list[BatchLoop]:
    """The kept loops that a plain tensor may be from. While a loop is open, those are only listed ones."""
    kept = (loop for loop in kept_loops() if loop.is_listed or not STATE.open_loops)
    return [loop for loop in kept if loop.plain_copies()]


def _without_garbage(find_context: Callable[..., T], *arguments: Any) -> T:
    """Call a function, and again after a garbage collection if it refuses while batches seem to be kept.

    A reference cycle may hold a batch that the program has dropped, and for longer on some ranks.
    """
    try:
        return find_context(*arguments)
    except PacelineError:
        if not kept_loops():
            raise
    gc.collect()
    return find_context(*arguments)


def _context_of_uncertain(
    loops: list[BatchLoop], copied: Sequence[BatchLoop], use: Use
) -> ShareContext | None:
    """`_context_of_plain`, where more than one batch is in use. `copied` are `_loops_with_plain_copies`."""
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
        STATE.in_forward = [delivery.context for delivery in sources if not delivery.is_current]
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
        last = STATE.last_ended
        assert last is not None
        if last.is_kept() or kept_loops() or last.has_assumed_skip:
            raise
        if not digests.is_same_everywhere(loss, last.group):
            raise
    return ShareContext()


def _context_of_no_batch(use: Use, is_weighted: bool) -> ShareContext:
    """Rule 6, unless the tensor may as well be from a filler that tracking has lost.

    A loss with no weight is always suspected of that after a loop that had a filler.
    """
    last = STATE.last_ended
    if last is None or not last.active:
        return ShareContext()
    kept = kept_loops()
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
    if len(STATE.open_loops) > 1:
        return PacelineError(
            f"The tensor at {caller()} may be from either of two loops over executor.batches, and only one "
            "of them has samples left for every rank. Use drop_last=True, or one loop over batches that hold "
            "both."
        )
    return PacelineError(
        f"Cannot tell which one batch of executor.batches the tensor at {caller()} is from, and in one of "
        f"them a rank has a filler, which must not count. {UNTRACKED_ADVICE}, or use drop_last=True."
    )
