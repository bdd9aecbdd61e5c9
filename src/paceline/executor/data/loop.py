"""One loop over `batches`: the shares that it has delivered, and which of them the program may be using.

An ordinary loop uses each share before it asks for the next, so an untracked tensor belongs to the latest.
A loop that asks sooner is either skipping a share or reading ahead, and tracking shows which.
"""

import enum
import logging
from typing import Any

from paceline.collectives.group import Group
from paceline.executor.data.share import Share, ShareContext
from paceline.executor.data.tracked_tensor import Trace
from paceline.rng import STREAMS

logger = logging.getLogger(__name__)

_MIN_PRUNED = 8  # Deliveries that are remembered before any is forgotten.


class Use(enum.Enum):
    """What a share's tensor is used for."""

    FORWARD = enum.auto()  # Batch norm, or `gather` with a gradient. A loss follows.
    LOSS = enum.auto()
    ROWS = enum.auto()  # `fetch`, or `gather` with no gradient.


class Delivery(Trace):
    """A share that a loop has given to the program."""

    __slots__ = ("is_used", "loop", "may_have_copies", "number")

    def __init__(self, batch: Any, context: ShareContext, loop: "BatchLoop", number: int) -> None:
        Trace.__init__(self, batch, context)
        self.loop = loop
        self.number = number  # Among the batches of all loops.
        self.is_used = False  # By a loss, `fetch` or `gather`.
        self.may_have_copies = True  # Untracked ones, since it was delivered untracked.

    @property
    def is_current(self) -> bool:
        """Whether its loop is in the iteration that delivered it."""
        return self.loop.is_open and self.loop.latest is self

    def enter_model(self) -> None:
        """A forward pass after the loop's end draws from this rank's own random streams, as in the loop."""
        if not self.loop.is_open and self.loop.group.size > 1:
            STREAMS.hold_own(self.loop.group)


class BatchLoop:
    """The state of one pass through `batches`.

    The *head* is the run of alike shares that the program has asked for before it used any. They are
    delivered untracked, so the copies that a prefetcher makes of them at once are untracked too.

    Args:
        is_in_background: Whether a prefetch thread runs the loop. To the thread that uses its shares it looks
            like one that has ended, and whose shares were kept.
    """

    def __init__(self, group: Group, is_in_background: bool = False) -> None:
        self.group = group
        self.latest: Delivery | None = None
        self.is_open = not is_in_background
        self.is_ordinary = not is_in_background  # Whether every share before the latest is done with.
        self.reads_ahead = is_in_background  # Whether a share is known to be used after its own iteration.
        self.is_paired = False  # Whether its losses also use the kept shares of another loop.
        self.partners: list[Delivery] = []  # The shares of loops that are zipped with this one.
        self._deliveries: list[Delivery] = []
        self._prune_at = _MIN_PRUNED
        self._had_filler = False  # On any rank.
        self._has_forgotten_unused_filler = False
        self._was_used = False
        self._is_listed = False  # Whether it ended before any of its shares was used.
        self._has_used_tracked = False
        self._has_passed_head = False  # Whether a later share was used before the loop's end.
        self._head: Delivery | None = None  # Its last share, which stands for all.
        self._head_length = 0
        self._head_losses = 0  # Attributed to the head since a tracked share was last used.
        self._head_was_used = False

    def deliver(self, share: Share, number: int) -> None:
        """Record the share that the program gets next, and track it if it could be mistaken for another."""
        previous = self.latest
        self.latest = delivery = Delivery(share.batch, share.context, self, number)
        self._remember(delivery)
        if previous is None or (previous.is_used and not self.reads_ahead):
            self.is_ordinary = True
            self._head = None
            if self.is_paired:
                self.track_latest()
        else:
            self._deliver_early(delivery, previous)

    def deliver_in_background(self, share: Share, number: int) -> None:
        """Record a share that a prefetch thread gets, tracked at once so that timing decides nothing."""
        delivery = Delivery(share.batch, share.context, self, number)
        delivery.track()
        delivery.may_have_copies = not delivery.is_tracked
        self.latest = delivery
        self._remember(delivery)

    def track_latest(self) -> None:
        """Track the latest share, which the program has not seen yet."""
        assert self.latest is not None
        self.latest.track()
        self.latest.may_have_copies = not self.latest.is_tracked

    def close(self, is_exhausted: bool) -> None:
        """Track the shares that the program keeps, as `list` and `itertools.cycle` do."""
        self.is_open = False
        self.partners = []
        last = self.latest
        if last is None:
            return
        self._prune()
        self._is_listed = not self._was_used
        kept = [delivery for delivery in self._deliveries[:-1] if delivery.is_held()]
        self.reads_ahead |= any(not delivery.is_used for delivery in kept)
        is_only_share = is_exhausted and self.is_ordinary and not self._was_used
        if kept or is_only_share or (last.context.is_irregular and not last.is_used):
            for delivery in self._deliveries:
                delivery.track()

    def note_tracked_use(self, delivery: Delivery) -> None:
        """Record that a tensor has been traced to this share."""
        self._has_used_tracked = True
        self._has_passed_head |= self.is_open
        self._head_losses = 0
        self.reads_ahead |= not delivery.is_current and len(self._deliveries) > 1
        self.note_use(delivery)

    def note_use(self, delivery: Delivery) -> None:
        """Record that a loss, `fetch` or `gather` has used this share."""
        delivery.is_used = self._was_used = True

    def note_guess(self, candidates: list[Delivery]) -> None:
        """Record that one of these shares has been used."""
        self._was_used = True
        if len(candidates) == 1:
            candidates[0].is_used = True

    def note_head_use(self, use: Use) -> None:
        """Record that a tensor has been attributed to the head."""
        self._was_used = self._head_was_used = True
        self._head_losses += use is Use.LOSS
        self.reads_ahead |= self._head is not self.latest

    def head_for(self, use: Use) -> Delivery | None:
        """The head, if an untracked tensor must be from it: anything from a later share would be tracked."""
        if self._head is None or (use is Use.ROWS and self._has_used_tracked):  # It may be a mere count.
            return None
        if use is Use.LOSS and self._head_losses >= self._head_length:
            return None
        for delivery in self._deliveries:
            if delivery.number > self._head.number and self._may_be_untracked_source(delivery):
                return None
        return self._head

    def listed_head(self) -> Delivery | None:
        """After the loop's end: the head, if the program keeps a list of copies of the loop's batches."""
        head = self._head
        if head is None or self.latest is None or not self._is_listed or head.is_whole():
            return None
        is_copied = self.latest.is_held() and not self.latest.is_whole()
        return self.head_for(Use.FORWARD) if is_copied else None

    def unused_copied_head(self) -> Delivery | None:
        """The head, if it was never used and the program can have only untracked results of it."""
        head = self._head
        if head is None or head.is_used or head.is_whole():
            return None
        return None if self._head_was_used or self._has_passed_head else head

    def waiting_shares(self) -> list[Delivery]:
        """After the loop's end: the shares that the program keeps in order to use or reuse them."""
        if not (self.reads_ahead or self.listed_head()):
            return []
        held = [delivery for delivery in self._deliveries if delivery.is_held()]
        is_loop_variable = len(held) == 1 and held[0].is_used
        return [] if is_loop_variable else held

    def candidates(self) -> list[Delivery]:
        """The shares that an untracked tensor may be from, the latest last."""
        if self.latest is None:
            return []
        if self.is_ordinary and not self.reads_ahead:
            return [self.latest]
        earlier = [
            delivery
            for delivery in self._deliveries[:-1]
            if (delivery.is_held() and (self.reads_ahead or not delivery.is_used))
            or (delivery.has_escaped and not delivery.is_used)
        ]
        if self._head is not None and self._head is not self.latest and self._is_near_head():
            earlier.insert(0, self._head)
        return [*earlier, self.latest]

    def had_filler(self, only_unused: bool) -> bool:
        """Whether any rank has had a filler in this loop, or with `only_unused` in a batch not yet used."""
        if not only_unused:
            return self._had_filler
        unused = (delivery for delivery in self._deliveries if not delivery.is_used)
        return self._has_forgotten_unused_filler or any(delivery.context.filler_ranks for delivery in unused)

    def may_be_read_later(self) -> bool:
        """After the loop's end: whether the program may still use its shares after their iterations."""
        is_irregular = self.reads_ahead or self._head is not None
        return is_irregular and any(delivery.is_held() for delivery in self._deliveries)

    def _remember(self, delivery: Delivery) -> None:
        if len(self._deliveries) >= self._prune_at:
            self._prune()
        self._deliveries.append(delivery)
        if delivery.context.filler_ranks:
            self._had_filler = True

    def _deliver_early(self, delivery: Delivery, previous: Delivery) -> None:
        """Deliver a share while earlier ones may still be waiting for their use."""
        self.is_ordinary = False
        if not self._was_used and not previous.is_tracked:
            is_alike = delivery.context.is_like(previous.context)
            self._head = delivery if is_alike else previous
            self._head_length = (self._head_length or 1) + is_alike
            if is_alike:
                return
        if not previous.is_tracked:
            logger.debug("Batch %d is asked for before the last was used: tracking it.", delivery.number)
            for earlier in self._deliveries[:-1]:
                if not earlier.is_used and (earlier is previous or earlier.is_held()):
                    earlier.track()
        self.track_latest()

    def _may_be_untracked_source(self, delivery: Delivery) -> bool:
        """Whether there is a sign that tracking has lost this share's data."""
        if delivery.may_have_copies or delivery.has_escaped:
            return True
        if delivery.is_used:
            return False
        is_lost_in_model = delivery.has_reached_model and not delivery.has_reached_loss
        return not delivery.is_held() or (is_lost_in_model and not self._head_was_used)

    def _is_near_head(self) -> bool:
        """Whether the head may still be in use: no later share was dropped unused, as skipping does."""
        return not any(
            not (delivery.may_have_copies or delivery.is_used or delivery.is_held())
            for delivery in self._deliveries[:-1]
        )

    def _prune(self) -> None:
        """Forget the shares that the program has dropped, so that an endless loop does not grow."""
        *earlier, latest = self._deliveries
        kept = []
        for delivery in earlier:
            if delivery.is_held() or (delivery.has_escaped and not delivery.is_used):
                kept.append(delivery)
            elif not delivery.is_used:
                self._has_forgotten_unused_filler |= bool(delivery.context.filler_ranks)
                if delivery.is_tracked and not delivery.may_have_copies:
                    self._head = None  # See `_may_be_untracked_source`.
        self._deliveries = [*kept, latest]
        self._prune_at = max(_MIN_PRUNED, 2 * len(self._deliveries))
