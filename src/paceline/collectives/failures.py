"""Why a rank is gone from a group, and the errors that name the rank whose end was the cause."""

import enum
from collections.abc import Mapping
from typing import NamedTuple, Self

from paceline.cluster.rendezvous import Rendezvous
from paceline.errors import PacelineError, PeerError, WaitTimeout

_NO_CULPRIT = -1
_CULPRIT_REASON = "_culprit_reason"  # An attribute that `blame` adds to its errors.


class ExitReason(enum.IntEnum):
    """Why a rank is gone. The numbers lie in shared memory and travel between hosts."""

    DIED = 0  # It gave no reason. So zeroed memory is right for a rank whose process has ended.
    LEFT = 1
    ABORTED = 2
    TIMED_OUT = 3
    INTERRUPTED = 4
    LOST_PEER = 5
    CUT_OFF = 6

    @classmethod
    def after(cls, error: BaseException) -> "ExitReason":
        """The reason of a rank that leaves because `error` ended one of its collectives."""
        return {PeerError: cls.LOST_PEER, WaitTimeout: cls.TIMED_OUT}.get(type(error), cls.INTERRUPTED)


_PHRASES: dict[int, str] = {
    ExitReason.DIED: "died",
    ExitReason.LEFT: "left the group",
    ExitReason.ABORTED: "aborted the group",
    ExitReason.TIMED_OUT: "reached its timeout and left the group",
    ExitReason.INTERRUPTED: "was interrupted in a collective",
    ExitReason.CUT_OFF: "went down or was cut off",
}


class RankExit(NamedTuple):
    """What the others learn of a rank that is gone.

    A rank that leaves because it lost a peer passes on the root cause, so that all ranks name the same one.

    Attributes:
        reason: Its `ExitReason`.
        culprit: The global rank whose end caused this one's, if any.
        culprit_reason: That rank's `ExitReason`.
    """

    reason: int
    culprit: int = _NO_CULPRIT
    culprit_reason: int = ExitReason.LOST_PEER

    @classmethod
    def of(cls, reason: ExitReason, error: BaseException) -> Self:
        """The exit of this rank, which leaves with `error`."""
        if reason == ExitReason.LOST_PEER and isinstance(error, PeerError) and error.rank is not None:
            return cls(reason, error.rank, vars(error).get(_CULPRIT_REASON, ExitReason.LOST_PEER))
        return cls(reason)


def blame(exits: Mapping[int, RankExit], rendezvous: Rendezvous, call: str) -> PeerError:
    """The error for a wait in `call` on ranks that are gone, by global rank. It names the root cause."""
    causes = [_root_cause(rank, rank_exit) for rank, rank_exit in exits.items()]
    deaths = [(rank, reason) for rank, reason in causes if reason in (ExitReason.DIED, ExitReason.CUT_OFF)]
    culprit, reason = (deaths or causes)[0]
    where = rendezvous.remote.get(culprit, "")
    happened = _PHRASES.get(reason, "failed")
    own = rendezvous.global_ranks[rendezvous.rank]
    error = PeerError(f"rank {culprit}{where} {happened} while rank {own} waited in {call}.", culprit)
    vars(error)[_CULPRIT_REASON] = int(reason)
    return error


def unusable_error(cause: BaseException) -> PacelineError:
    """The error for any call on a group that this rank has left because of `cause`."""
    if isinstance(cause, PeerError):
        return PeerError(str(cause), cause.rank)
    return PacelineError(f"This process group can no longer be used: {str(cause) or 'it was interrupted.'}")


def _root_cause(rank: int, rank_exit: RankExit) -> tuple[int, int]:
    if rank_exit.culprit == _NO_CULPRIT:
        return rank, rank_exit.reason
    return rank_exit.culprit, rank_exit.culprit_reason
