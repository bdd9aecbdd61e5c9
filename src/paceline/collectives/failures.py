"""Which ranks of a group are still there, and who is to blame when one is not."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paceline.cluster.rendezvous import Rendezvous
from paceline.errors import PacelineError, PeerError, WaitTimeout
from paceline.shm.peers import LocalPeers
from paceline.shm.segment import Segment, aligned

PRESENT, LEFT, ABORTED, TIMED_OUT, INTERRUPTED, LOST_PEER, CUT_OFF = range(7)
_FATES = {
    PRESENT: "died",
    LEFT: "left the group",
    ABORTED: "aborted the group",
    TIMED_OUT: "reached its timeout and left the group",
    INTERRUPTED: "was interrupted in a collective",
    CUT_OFF: "went down or was cut off",
}
_FATE, _AWAITED, _WORDS = 0, 3, 4


class Words(NamedTuple):
    """Why a rank is gone. One that lost a peer tells which rank of the job began it, and how."""

    fate: int
    culprit: int = -1
    culprit_fate: int = LOST_PEER


def refusal(reason: BaseException) -> PacelineError:
    """The error of any call on a group that this rank has left for `reason`."""
    if isinstance(reason, PeerError):
        return PeerError(str(reason), reason.rank)
    return PacelineError(f"This process group can no longer be used: {str(reason) or 'it was interrupted.'}")


def fate_after(reason: BaseException) -> int:
    """Of a rank that leaves in the middle of a collective."""
    return {PeerError: LOST_PEER, WaitTimeout: TIMED_OUT}.get(type(reason), INTERRUPTED)


def last_words(fate: int, reason: BaseException) -> Words:
    if fate == LOST_PEER and isinstance(reason, PeerError) and reason.rank is not None:
        return Words(fate, reason.rank, vars(reason).get("_fate", LOST_PEER))
    return Words(fate)


def blame(gone: Mapping[int, Words], meeting: Rendezvous, call: str) -> PeerError:
    """The error that names, of these ranks of the job, the one whose end began it."""
    causes = [(name, w.fate) if w.culprit < 0 else (w.culprit, w.culprit_fate) for name, w in gone.items()]
    name, fate = min(causes, key=lambda cause: cause[1] not in (PRESENT, CUT_OFF))
    own, happened = meeting.names[meeting.rank], _FATES.get(fate, "failed")
    error = PeerError(
        f"rank {name}{meeting.remote.get(name, '')} {happened} while rank {own} waited in {call}.", name
    )
    vars(error)["_fate"] = fate
    return error


class Presence:
    """Each rank's last words, at the start of the host's segment; and whom it awaits on another host."""

    def __init__(
        self, segment: Segment, neighbours: LocalPeers, meeting: Rendezvous, on_leave: Callable[[], None]
    ) -> None:
        self._words = np.frombuffer(segment, np.int64, _WORDS * meeting.size).reshape(-1, _WORDS)
        self._neighbours, self._meeting, self._rank, self._on_leave = (
            neighbours,
            meeting,
            meeting.rank,
            on_leave,
        )
        self.reason: BaseException | None = None  # Why this rank can no longer use the group.

    @staticmethod
    def nbytes(size: int) -> int:
        return aligned(8 * _WORDS * size)

    def leave(self, fate: int | None, reason: BaseException) -> None:
        """Refuse all further calls, and tell the peers of this rank's `fate`, if one is given."""
        if self.reason is None:
            self.reason = reason
            self._on_leave()
            if fate is not None:
                self._words[self._rank, 1:_AWAITED] = last_words(fate, reason)[1:]
                self._words[self._rank, _FATE] = fate

    def break_off(self, reason: BaseException) -> None:
        """Leave in the middle of a collective, after which the ranks are out of step for good."""
        self.leave(fate_after(reason), reason)

    def words(self, rank: int) -> Words:
        return Words(*self._words[rank, :_AWAITED].tolist()) if self._words[rank, _FATE] else Words(PRESENT)

    def note_awaited(self, name: int | None) -> None:
        self._words[self._rank, _AWAITED] = 0 if name is None else name + 1

    def awaited(self, ranks: Iterable[int]) -> list[int]:
        """The ranks of the job on whose account these are late."""
        return [int(self._words[rank, _AWAITED] or self._meeting.names[rank] + 1) - 1 for rank in ranks]

    def gone(self, ranks: Iterable[int]) -> list[int]:
        return [rank for rank in ranks if self._words[rank, _FATE] or self._neighbours.has_ended(rank)]

    def any_died(self, gone: Iterable[int]) -> bool:
        return any(self._words[rank, _FATE] != LEFT for rank in gone)

    def blame(self, gone: Sequence[int], call: str) -> PeerError:
        return blame({self._meeting.names[rank]: self.words(rank) for rank in gone}, self._meeting, call)
