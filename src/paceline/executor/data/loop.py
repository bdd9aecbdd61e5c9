"""One loop over `batches`: which of its batches are tracked, and which a plain tensor may be from.

`attribution` states the rules. A batch is *active* from its delivery until the loop moves on after a use of
it or of a later one. An ordinary loop therefore has one active batch, and one that reads ahead or skips has
several.
"""

import enum
import itertools
import logging
import threading
from typing import Any, Protocol

import torch

from paceline.collectives.group import Group
from paceline.executor.data.share import Share, ShareContext
from paceline.executor.data.tracked_tensor import Trace
from paceline.rng import STREAMS

logger = logging.getLogger(__name__)

_PRUNE_EVERY = 16  # Batches, at the least.


class Use(enum.Enum):
    """What a batch's tensor is used for."""

    FORWARD = enum.auto()  # Batch norm, or `gather` with a gradient. The batch is still waiting for its loss.
    LOSS = enum.auto()
    ROWS = enum.auto()  # `fetch`, or `gather` with no gradient.


class Delivery(Trace):
    """A batch that a loop has given to the program.

    Attributes:
        number: Its place among the batches of all loops.
        was_plain: Whether it was delivered untracked. Copies that were made of it then stay plain tensors.
        is_used: Whether a loss or fetched rows are known to be from it.
        may_be_used: Whether they are from it or from another, which could not be told apart.
    """

    __slots__ = ("is_used", "loop", "may_be_used", "number", "was_plain")

    def __init__(self, batch: Any, context: ShareContext, loop: "BatchLoop", number: int) -> None:
        Trace.__init__(self, batch, context)
        self.loop = loop
        self.number = number
        self.was_plain = True
        self.is_used = self.may_be_used = False

    @property
    def is_current(self) -> bool:
        """Whether its loop is in the iteration that delivered it."""
        return self.loop.is_open and self.loop.active[-1] is self

    def track_before_delivery(self) -> None:
        """Track a batch that the program has not seen yet, and so has no copies of."""
        self.track()
        self.was_plain = not self.is_tracked

    def may_have_escaped(self, use: Use) -> bool:
        """Whether there is a sign that a plain tensor for this use was made from the tracked ones."""
        if use is Use.ROWS:  # It may be a count of the model's hits, made of Python numbers.
            return self.has_escaped or self.has_reached_model
        is_lost_in_model = self.has_reached_model and not self.has_reached_loss
        return not self.is_used and (self.has_escaped or is_lost_in_model)

    def take_up(self, is_result: bool, is_query: bool) -> None:
        """Tell the loop's observer, unless this is a prefetch thread."""
        loop = self.loop
        if threading.get_ident() == loop.thread:
            Trace.latest = self
            if loop.observer:
                loop.observer.take_up(self, is_result, is_query)

    def as_share(self) -> Share:
        """What the program still has of the batch."""
        return Share(dict(enumerate(self.live_tensors())), self.context)

    def enter_model(self) -> None:
        """A forward pass after the loop's end draws from this rank's own random streams, as in the loop."""
        if not self.loop.is_open and self.loop.group.size > 1:
            STREAMS.hold_own(self.loop.group, self.context.samples)


class UseObserver(Protocol):
    """What follows the program from one tracked batch to the next."""

    def take_up(self, delivery: Delivery, is_result: bool, is_query: bool) -> None:
        """The program is about to use another batch than before: see `Trace.take_up`."""


class BatchLoop:
    """The state of one pass through `batches`.

    Args:
        thread: The one that uses its batches.
        is_in_background: Whether a prefetch thread runs the loop. To the thread that uses its batches it
            looks like one that has ended, and whose batches were kept.

    Attributes:
        active: The batches that the program may be working on, the latest last.
        zipped_with: The batches that other loops have delivered for this loop's current iteration.
        is_listed: Whether it has ended before any of its batches was used.
        had_filler: Whether any rank has had a filler in this loop, or in one that is zipped with it.
        has_been_used: Whether a loss, fetched rows or a sum have been taken from any of its batches.
        has_had_loss: Whether a tracked loss has.
        has_joined: Whether `fetch`, `gather` or `sum` has given all ranks one value in it.
        has_summed: Whether `sum` has.
        has_own_reductions: Whether the program has called `torch.distributed`'s sums or gathers in it.
        has_assumed_skip: Whether dropped batches were taken for skipped ones, though a plain tensor could
            have been from them. If the loop was reading ahead instead, a use follows its end.
    """

    def __init__(
        self, group: Group, thread: int, observer: UseObserver | None, is_in_background: bool = False
    ) -> None:
        self.group = group
        self.thread = thread
        self.observer = observer
        self.is_open = not is_in_background
        self.active: list[Delivery] = []
        self.zipped_with: list[Delivery] = []
        self.is_listed = False
        self.had_filler = False
        self.has_been_used = False
        self.has_had_loss = False
        self.has_joined = False
        self.has_summed = False
        self.has_own_reductions = False
        self.has_assumed_skip = False
        self._earlier: list[Delivery] = []  # No longer active, but the program may have kept them.
        self._prune_at = _PRUNE_EVERY
        self._reads_ahead = is_in_background  # Whether a batch is known to be used after its own iteration.
        self._ended_waiting = False  # Whether it ended with several active batches, the last untouched.
        self._sized = 0  # The number of the latest batch that `joint_sizes` has found alone.
        self._length = 0
        self._plain_batches = 0  # Among the active ones, forgotten duplicates included.
        self._plain_losses = 0  # Since the last use of a tracked tensor.

    def deliver(self, share: Share, number: int) -> Delivery:
        """Record the batch that the program gets next, and track it if it could be mistaken for another."""
        delivery = Delivery(share.batch, share.context, self, number)
        done = len(self.active) if self.has_been_used else 0  # Up to the latest batch that is used.
        while done and not self.active[done - 1].is_used:
            done -= 1
        if done:
            self._earlier += self.active[:done]
            del self.active[:done]
            self._plain_batches = self._plain_losses = 0
        if self._length >= self._prune_at:
            self._prune()
        may_reduce_filler = self.has_own_reductions and share.context.filler_ranks
        if may_reduce_filler or self._reads_ahead or (self.active and not self._continues_alike(delivery)):
            if self.active and not self.active[-1].is_tracked:
                logger.debug("Batch %d is asked for before the last was used: tracking it.", number)
                for waiting in self.active:
                    waiting.track()
            delivery.track_before_delivery()
        self.active.append(delivery)
        self._length += 1
        self._plain_batches += delivery.was_plain
        if share.context.filler_ranks:
            self.had_filler = True
        return delivery

    def close(self, is_exhausted: bool) -> None:
        """Track the batches that the program keeps, as `list` and `itertools.cycle` do."""
        self.is_open = False
        self.is_listed = not self.has_been_used
        self.zipped_with = []
        if not self.active:
            return
        *others, last = self._earlier + self.active
        keeps_others = any(delivery.is_held() for delivery in others)  # A loop's variable holds the last.
        is_last_waiting = not (last.is_used or last.has_reached_model)
        self._reads_ahead |= keeps_others
        self._ended_waiting = is_last_waiting and len(self.active) > 1
        is_only_batch = is_exhausted and self._length == 1
        if last.context.is_irregular:
            may_keep_last = is_last_waiting or is_only_batch
        else:
            may_keep_last = is_last_waiting and is_only_batch
        if keeps_others or may_keep_last:
            for delivery in (*others, last):
                delivery.track()

    def is_held(self) -> bool:
        """After the loop's end: whether it may have been read ahead, and any of its batches is held."""
        if not (self._reads_ahead or self._ended_waiting):
            return False
        return any(delivery.is_held() for delivery in itertools.chain(reversed(self.active), self._earlier))

    def is_kept(self) -> bool:
        """`is_held`, and by more than the variable of a `for`, which has the last batch itself."""
        return self.is_held() and (self._reads_ahead or not self.active[-1].is_whole())

    def plain_copies(self) -> list[Delivery]:
        """The active batches of which the program can have only untracked copies and results."""
        if self.active[0].is_whole():
            return []
        return [delivery for delivery in self.active if delivery.was_plain and not delivery.is_whole()]

    @property
    def is_ordinary(self) -> bool:
        """Whether it has one active batch, which it has delivered plain."""
        return len(self.active) == 1 and self.active[0].was_plain

    def remembered(self) -> list[Delivery]:
        """All of the loop's batches that have not been forgotten."""
        return self._earlier + self.active

    def joint_sizes(self) -> set[int | None]:
        """The joint size of each batch that the program may be working on."""
        *others, last = self.remembered() if self.is_kept() and not self.is_open else self.active
        if self.is_open:
            others = [each for each in others if each.number > self._sized and not last.is_used]
            self._sized = self._sized if others else last.number
        others = [each for each in others if each.is_held() or (self.is_open and not each.is_tracked)]
        return {delivery.context.joint_samples for delivery in (*others, last)}

    def sources_of_plain(self, use: Use) -> list[Delivery]:
        """The active batches that a plain tensor may be from: all, unless tracking rules some out."""
        plain = [delivery for delivery in self.active if delivery.was_plain]
        tracked = [delivery for delivery in self.active if not delivery.was_plain]
        # Either shows that the program's tensors may have left tracking unseen.
        has_dropped = any(not (delivery.is_used or delivery.is_held()) for delivery in tracked)
        has_more_losses = use is Use.LOSS and self._plain_losses >= self._plain_batches
        if not plain or has_dropped or has_more_losses:
            return list(self.active)
        return plain + [delivery for delivery in tracked if delivery.may_have_escaped(use)]

    def note_use(self, delivery: Delivery) -> None:
        """Record that a loss or fetched rows are known to be from this batch."""
        delivery.is_used = delivery.may_be_used = self.has_been_used = True

    def note_tracked_use(self, delivery: Delivery) -> None:
        """`note_use`, for a tracked tensor."""
        self._plain_losses = 0
        self._reads_ahead |= delivery is not self.active[-1] or not self.is_open
        self.note_use(delivery)

    def note_plain_use(self, sources: list[Delivery], use: Use) -> None:
        """Record that a plain tensor has been used, which is from one of these batches."""
        self.has_been_used = True
        self._plain_losses += use is Use.LOSS
        for delivery in sources:
            delivery.may_be_used = True
        *others, last = sources
        if not others:
            last.is_used = True
        elif not last.was_plain and not any(delivery.is_held() for delivery in others):
            last.is_used = self.has_assumed_skip = True

    def _continues_alike(self, delivery: Delivery) -> bool:
        """Whether nothing has been used yet, and it makes no difference which batch so far a tensor is from.

        So a loop with no step and no fetch, as for evaluation, gets plain tensors until a batch differs.
        """
        previous = self.active[-1]
        old, new = previous.context, delivery.context
        if self.has_been_used or previous.is_tracked or old.placement or new.placement:
            return False
        is_size_alike = old.sizes == new.sizes or not torch.is_grad_enabled()  # A loss's weight needs it.
        return is_size_alike and old.filler_ranks == new.filler_ranks

    def _prune(self) -> None:
        """Forget the batches that the program has dropped, so that an endless loop does not grow.

        Plain tensors may remain of an active one, so those are forgotten only as duplicates.
        """
        self._earlier = [delivery for delivery in self._earlier if delivery.is_held()]
        kinds = set()
        active = []
        for delivery in self.active:
            context = delivery.context
            kind = (delivery.was_plain, context.filler_ranks, None if context.placement else context.sizes)
            if delivery.is_held() or kind not in kinds:
                active.append(delivery)
            if not delivery.is_held():
                kinds.add(kind)
        self.active = active
        self._prune_at = self._length + max(_PRUNE_EVERY, len(active) + len(self._earlier))
