"""`LivenessMonitor`: which ranks of a host are still in the group, and why the others are not."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from paceline.cluster.rendezvous import Rendezvous
from paceline.collectives.failures import ExitReason, RankExit, blame, unusable_error
from paceline.errors import PeerError
from paceline.shm.peers import LocalPeers
from paceline.shm.segment import Segment, aligned

# The words of a rank's record: the fields of its `RankExit`, and 1 + the global rank that it is waiting for.
_REASON, _CULPRIT, _CULPRIT_REASON, _AWAITED, _RECORD_WORDS = range(5)


class LivenessMonitor:
    """Reads and writes the ranks' records at the start of the group's segment, and watches their processes.

    Args:
        segment: The group's segment.
        local_peers: Tells whose process has ended.
        rendezvous: The ranks of this host.
        on_leave: Called when this rank leaves.

    Attributes:
        error: Why this rank can no longer use the group, once it has left.
    """

    def __init__(
        self, segment: Segment, local_peers: LocalPeers, rendezvous: Rendezvous, on_leave: Callable[[], None]
    ) -> None:
        self.error: BaseException | None = None
        words = np.frombuffer(segment, np.int64, _RECORD_WORDS * rendezvous.size)
        self._records = words.reshape(-1, _RECORD_WORDS)
        self._own_record = self._records[rendezvous.rank]
        self._local_peers = local_peers
        self._rendezvous = rendezvous
        self._on_leave = on_leave

    @staticmethod
    def nbytes(size: int) -> int:
        """The room that it takes in the segment of a group of `size` ranks."""
        return aligned(8 * _RECORD_WORDS * size)

    def leave(self, reason: ExitReason | None, error: BaseException) -> None:
        """Refuse all further calls, and tell the peers the `reason`, if there is one."""
        if self.error is not None:
            return
        self.error = error
        self._on_leave()
        if reason is not None:
            own_exit = RankExit.of(reason, error)
            self._own_record[_CULPRIT] = own_exit.culprit
            self._own_record[_CULPRIT_REASON] = own_exit.culprit_reason
            self._own_record[_REASON] = reason  # Last, since peers read the rest once they see this.

    def fail(self, error: BaseException) -> None:
        """Leave in the middle of an operation, after which the ranks are out of step for good."""
        self.leave(ExitReason.after(error), error)

    def check_usable(self) -> None:
        """Raise if this rank has left."""
        if self.error is not None:
            raise unusable_error(self.error)

    def gone(self, ranks: Iterable[int]) -> list[int]:
        """Those of `ranks` that have left, or whose process has ended."""
        return [rank for rank in ranks if self._records[rank, _REASON] or self._local_peers.has_ended(rank)]

    def exit_of(self, rank: int) -> RankExit:
        """How a rank that is gone ended."""
        record = self._records[rank]
        if not record[_REASON]:
            return RankExit(ExitReason.DIED)
        return RankExit(int(record[_REASON]), int(record[_CULPRIT]), int(record[_CULPRIT_REASON]))

    def any_failed(self, gone: Iterable[int]) -> bool:
        """Whether any of these ranks, which are gone, did not leave in good order."""
        return any(self.exit_of(rank).reason != ExitReason.LEFT for rank in gone)

    def blame(self, gone: Sequence[int], call: str) -> PeerError:
        """The error for a wait in `call` on these ranks, which are gone."""
        exits = {self._rendezvous.global_ranks[rank]: self.exit_of(rank) for rank in gone}
        return blame(exits, self._rendezvous, call)

    def set_awaited(self, global_rank: int | None) -> None:
        """Publish the rank of another host that this one is waiting for, or that there is none."""
        self._own_record[_AWAITED] = 0 if global_rank is None else global_rank + 1

    def stragglers(self, late: Iterable[int]) -> list[int]:
        """The global ranks to name for `late` ranks: each itself, or the rank that it is waiting for."""
        global_ranks = []
        for rank in late:
            awaited = int(self._records[rank, _AWAITED])
            global_ranks.append(awaited - 1 if awaited else self._rendezvous.global_ranks[rank])
        return global_ranks
