"""Which ranks of a group are still there, and who is to blame when one is not."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from paceline.cluster.meeting import Meeting
from paceline.errors import PacelineError, PeerError, WaitTimeout
from paceline.shm.neighbours import Neighbours
from paceline.shm.segment import Segment, aligned

PRESENT, LEFT, ABORTED, TIMED_OUT, INTERRUPTED, LOST_PEER = range(6)
_FATES = {
    PRESENT: "died",
    LEFT: "left the group",
    ABORTED: "aborted the group",
    TIMED_OUT: "reached its timeout and left the group",
    INTERRUPTED: "was interrupted in a collective",
}


def refusal(reason: BaseException) -> PacelineError:
    """The error of any call on a group that this rank has left for `reason`."""
    if isinstance(reason, PeerError):
        return PeerError(str(reason), reason.rank)
    return PacelineError(f"This process group can no longer be used: {str(reason) or 'it was interrupted.'}")


class Presence:
    """Each rank's last words, at the start of the group's segment: why it left, and on whose account."""

    def __init__(
        self, segment: Segment, neighbours: Neighbours, meeting: Meeting, on_leave: Callable[[], None]
    ) -> None:
        self._words = np.frombuffer(segment, np.int64, 2 * meeting.size).reshape(-1, 2)
        self._neighbours, self._rank, self._names = neighbours, meeting.rank, meeting.names
        self._on_leave = on_leave
        self.reason: BaseException | None = None  # Why this rank can no longer use the group.

    @staticmethod
    def nbytes(size: int) -> int:
        return aligned(16 * size)

    def leave(self, fate: int | None, reason: BaseException) -> None:
        """Refuse all further calls, and tell the peers of this rank's `fate`, if one is given."""
        if self.reason is None:
            self.reason = reason
            self._on_leave()
            if fate == LOST_PEER and isinstance(reason, PeerError) and reason.rank is not None:
                self._words[self._rank, 1] = self._names.index(reason.rank)
            if fate is not None:
                self._words[self._rank, 0] = fate

    def break_off(self, reason: BaseException) -> None:
        """Leave in the middle of a collective, after which the ranks are out of step for good."""
        fates = {PeerError: LOST_PEER, WaitTimeout: TIMED_OUT}
        self.leave(fates.get(type(reason), INTERRUPTED), reason)

    def gone(self, ranks: Iterable[int]) -> list[int]:
        return [rank for rank in ranks if self._words[rank, 0] != PRESENT or self._neighbours.has_ended(rank)]

    def any_died(self, gone: Iterable[int]) -> bool:
        return any(self._words[rank, 0] != LEFT for rank in gone)

    def blame(self, gone: Sequence[int], call: str) -> PeerError:
        """The error that names the rank whose end began it, and not one that merely followed."""
        culprit = min(gone, key=lambda rank: self._words[rank, 0] != PRESENT)
        for _ in self._names:
            if self._words[culprit, 0] == LOST_PEER:
                culprit = self._words[culprit, 1]
        name, fate = self._names[culprit], _FATES.get(self._words[culprit, 0], "failed")
        return PeerError(f"rank {name} {fate} while rank {self._names[self._rank]} waited in {call}.", name)
