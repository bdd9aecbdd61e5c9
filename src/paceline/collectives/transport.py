"""`Transport`: what a group needs from whatever moves its CPU tensors, in one host or across several."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from torch import Tensor

from paceline.collectives.call import CallFields
from paceline.collectives.failures import ExitReason
from paceline.errors import PeerError
from paceline.shm.segment import Segment
from paceline.work import Work

ANY_RANK = -1

# Runs after an operation's data has arrived, to copy it from temporary buffers into the user's tensors.
Finish = Callable[[], None]


class PointToPoint(Protocol):
    """Tagged messages between two ranks. Any thread may start them, whatever collectives are under way."""

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        """Start sending a contiguous CPU tensor."""

    def receive(self, tensor: Tensor, peer: int, tag: int, finish: Finish | None) -> Work:
        """Start receiving into a contiguous CPU tensor, from `peer` or from `ANY_RANK`."""


class Transport(Protocol):
    """Runs a group's collectives, one at a time. `CallQueue` keeps them in order.

    Ranks are numbered within the group. Only errors show global ranks.
    """

    @property
    def p2p(self) -> PointToPoint:
        """The group's send and recv."""

    def run(self, call: CallFields, buffers: Sequence[Tensor], timeout: float | None = None) -> None:
        """Compare `call` with the other ranks' calls, and run it on contiguous CPU buffers.

        Args:
            call: The collective.
            buffers: Its inputs and then its outputs.
            timeout: Seconds, in place of the group's.

        Raises:
            MismatchError: The calls differ. No buffer has changed, and the group can go on.
            PeerError: A rank is gone. After this or any other error, this rank has left the group.
            WaitTimeout: A rank did not arrive in time.
        """

    def allocate(self, purpose: str, nbytes: int, per_rank: bool) -> Segment:
        """Collectively make zeroed memory that a host's ranks map. Ranks must give the same `purpose`.

        It has `nbytes` in all, or with `per_rank` that much for each of them, in whole pages.
        """

    def find_failure(self, ranks: Iterable[int], call: str) -> PeerError | None:
        """The error for a wait in `call` on these ranks, if one of them is known to be gone."""

    def leave(self, reason: ExitReason | None, error: BaseException) -> None:
        """Fail current and later calls because of `error`, and tell the peers the `reason`, if there is one.

        Any thread may call it. Only the first call counts.
        """

    def close(self) -> None:
        """Release the threads and sockets, after `leave`."""
