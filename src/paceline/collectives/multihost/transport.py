"""`MultiHostTransport`: collectives among ranks that cannot all share memory, and their failures."""

import ctypes
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.cluster.deadline import Deadline
from paceline.cluster.rendezvous import Rendezvous
from paceline.collectives.call import DATA_CALLS, CallFields, CollectiveCall, mismatch_error
from paceline.collectives.failures import ExitReason, RankExit, blame, unusable_error
from paceline.collectives.multihost.comparison import CallComparison
from paceline.collectives.multihost.connections import PeerConnections, RawPieces
from paceline.collectives.multihost.gloo import GlooConnections, GlooError
from paceline.collectives.multihost.hierarchical import HierarchicalCollectives, Piece
from paceline.collectives.multihost.p2p import GlooPointToPoint
from paceline.collectives.multihost.topology import Topology
from paceline.collectives.shm.transport import ShmTransport
from paceline.collectives.transport import ANY_RANK
from paceline.errors import PeerError, WaitTimeout
from paceline.shm.peers import LocalPeers
from paceline.shm.segment import Segment
from paceline.util.threads import start_daemon
from paceline.wire.transports.tcp import SILENT_SECONDS

# A piece up to this size takes the connection to its peer, if there is one. One that comes early is buffered.
_MAX_SMALL_PIECE_BYTES = 4 << 20
_WATCH_SECONDS = 0.2
_EXPLAIN_SECONDS = 1.0  # How long to wait for the reason why a connection of Gloo's failed.


class MultiHostTransport:
    """The `Transport` of a group on several hosts, or without shared memory.

    Every call begins with a `CallComparison`, so long waits for a rank happen there, on connections of our
    own, where they can be interrupted and explained. Only then do `algorithms` move its data.

    Args:
        rendezvous: The group's ranks.
        hosts: Each host's ranks.
        local_peers: This host's, or None if this rank cannot use shared memory.

    Attributes:
        calls: How many collectives have started.
        gloo_backend: The backend of send and recv, which is also the one that PyTorch is shown.
    """

    def __init__(
        self, rendezvous: Rendezvous, hosts: list[list[int]], local_peers: LocalPeers | None
    ) -> None:
        self._rendezvous = rendezvous
        self.topology = topology = Topology(hosts, rendezvous.rank)
        self._partners = frozenset(topology.partners())
        is_leader = topology.local_rank == 0
        self._other_leaders = [hosts[host][0] for host in topology.other_hosts] if is_leader else []

        address = rendezvous.locate()
        self._connections = PeerConnections(rendezvous, address, topology.partners())
        self._local: ShmTransport | None = None
        if local_peers:
            self._local = ShmTransport(rendezvous.subgroup(topology.local_ranks), local_peers)
            if self._other_leaders:
                self._local.on_stall = self._connections.announce_awaited
        # Two backends, so that a program's messages never pair up with a collective's pieces.
        self._collectives_gloo = GlooConnections(rendezvous, address, "collectives")
        self._p2p_gloo = GlooConnections(rendezvous, address, "gloo")
        self.gloo_backend = self._p2p_gloo.backend

        self.p2p = GlooPointToPoint(self._p2p_gloo, rendezvous, self._explain)
        self.algorithms = HierarchicalCollectives(topology, self._run_local, self._post)
        self._comparison = CallComparison(topology, self._run_local, self._exchange_with_leaders)

        self.calls = 0
        self._call = CollectiveCall("")  # The one under way, with its timeout.
        self._timeout = rendezvous.timeout
        self._stall_deadline: Deadline | None = None
        self._error: BaseException | None = None  # Why this rank has left.
        self._closed = threading.Event()
        self._watchdog = start_daemon(self._watch, "hosts")

    def run(self, call: CallFields, buffers: Sequence[Tensor], timeout: float | None = None) -> None:
        """Run a collective. See `Transport.run`."""
        if self._error is not None:
            raise unusable_error(self._error)
        self.calls += 1
        self._call = call = CollectiveCall(*call)
        self._timeout = self._rendezvous.timeout if timeout is None else timeout
        if self._local:
            self._local.outer_call = call
        try:
            flats = [buffer.data.as_strided([buffer.numel()], [1]) for buffer in buffers]
            is_inline = self._comparison.is_inline(call)
            differing_calls = self._comparison.compare(call, flats if is_inline else None)
            if not differing_calls and not is_inline and call.name in DATA_CALLS:
                with torch.inference_mode():
                    self.algorithms.run(call, flats)
        except BaseException as failure:
            self._connections.abandon()
            error = self._explain(failure, str(call)) if isinstance(failure, GlooError) else failure
            self.leave(ExitReason.after(error), error)
            raise error from None
        if differing_calls:
            raise mismatch_error(self.calls, self._rendezvous.global_ranks, differing_calls)

    def allocate(self, purpose: str, nbytes: int, per_rank: bool) -> Segment:
        """Make memory that this host's ranks map. See `Transport.allocate`."""
        assert self._local
        self.run(CollectiveCall(purpose), ())
        return self._local.allocate(purpose, nbytes, per_rank)

    def find_failure(self, ranks: Iterable[int], call: str) -> PeerError | None:
        """The error for a wait in `call` on these ranks, if one of them is known to be gone."""
        exits = self._known_exits()
        return self._blame({rank: exits[rank] for rank in ranks if rank in exits}, call)

    def leave(self, reason: ExitReason | None, error: BaseException) -> None:
        """Leave the group. See `Transport.leave`."""
        if self._error is not None:
            return
        self._error = error
        if reason == ExitReason.LEFT and self._collectives_gloo.waiters:  # It leaves a collective unfinished.
            reason = ExitReason.ABORTED
        if self._local:
            self._local.leave(reason, error)
        if reason is None:
            return
        self._connections.announce_exit(RankExit.of(reason, error))
        if reason != ExitReason.LEFT or self._p2p_gloo.waiters:
            self._collectives_gloo.abort()
            self._p2p_gloo.abort()

    def close(self) -> None:
        """Stop the watchdog, and close all connections."""
        self._closed.set()
        self._watchdog.join()
        self._connections.close()
        if self._local:
            self._local.close()
        self._collectives_gloo.close()
        self._p2p_gloo.close()

    # What the comparison and the algorithms move data with.

    def _run_local(self, call: CallFields, buffers: Sequence[Tensor]) -> None:
        assert self._local
        self._local.run(call, buffers, self._timeout)

    def _exchange_with_leaders(self, data: bytes) -> list[memoryview]:
        answers = self._connections.exchange(self._other_leaders, data, self._on_stall)
        self._end_stall()
        return answers

    def _post(self, sends: list[Piece], receives: list[Piece]) -> Callable[[], None]:
        """Start pieces between hosts, and return a function that waits for them."""
        small_sends, gloo_sends = self._split_by_route(sends)
        small_receives, gloo_receives = self._split_by_route(receives)
        pending = self._collectives_gloo.post(gloo_sends, gloo_receives)
        wait_for_small = self._connections.post(small_sends, small_receives, self._on_stall)

        def wait() -> None:
            wait_for_small()
            self._end_stall()
            if pending:
                self._collectives_gloo.wait(pending, self._timeout)

        return wait

    def _split_by_route(self, pieces: list[Piece]) -> tuple[RawPieces, list[Piece]]:
        """The pieces for our own connections, and those for Gloo."""
        small = []
        others = []
        for peer, flat in pieces:
            if 0 < flat.nbytes <= _MAX_SMALL_PIECE_BYTES and peer in self._partners:
                small.append((peer, _memory_of(flat)))
            else:
                others.append((peer, flat))
        return small, others

    # Failures.

    def _on_stall(self, late: list[int]) -> None:
        """Raise if the call cannot end or has timed out, while these ranks of other hosts are late."""
        if self._error is not None:
            raise unusable_error(self._error)
        call = str(self._call)
        # A rank that came and then reached its timeout was waiting for the same ranks as this one.
        culprits = {
            rank: rank_exit
            for rank, rank_exit in self._known_exits().items()
            if rank in late or rank_exit.reason not in (ExitReason.LEFT, ExitReason.TIMED_OUT)
        }
        if failure := self._blame(culprits, call):
            raise failure
        stragglers = []
        for rank in late:
            stragglers += self._connections.awaited_by.get(rank) or [self._rendezvous.global_ranks[rank]]
        if self._local:
            self._local.liveness.set_awaited(stragglers[0])
        if self._stall_deadline is None:
            self._stall_deadline = self._rendezvous.deadline(call, self._timeout)
        self._stall_deadline.check(stragglers)

    def _end_stall(self) -> None:
        if self._stall_deadline and self._local:
            self._local.liveness.set_awaited(None)
        self._stall_deadline = None

    def _known_exits(self) -> dict[int, RankExit]:
        """The partners and the ranks of this host that are gone."""
        self._connections.poll()
        exits = dict(self._connections.exits)
        if self._local and not self._closed.is_set():
            local_ranks = self.topology.local_ranks
            others = [index for index in range(len(local_ranks)) if index != self.topology.local_rank]
            for index in self._local.liveness.gone(others):
                exits[local_ranks[index]] = self._local.liveness.exit_of(index)
        return exits

    def _blame(self, exits: dict[int, RankExit], call: str) -> PeerError | None:
        if not exits:
            return None
        by_global_rank = {self._rendezvous.global_ranks[rank]: rank_exit for rank, rank_exit in exits.items()}
        return blame(by_global_rank, self._rendezvous, call)

    def _explain(self, failure: GlooError, call: str) -> Exception:
        """The user's error for a failure in Gloo, which tells only that a connection failed.

        The reason is known here already, or is on its way.
        """
        own = self._rendezvous.global_ranks[self._rendezvous.rank]
        peer = None if failure.peer == ANY_RANK else self._rendezvous.global_ranks[failure.peer]
        other = "any rank" if peer is None else f"rank {peer}"
        deadline = time.monotonic() + _EXPLAIN_SECONDS
        while self._error is None:
            culprits = {
                rank: rank_exit
                for rank, rank_exit in self._known_exits().items()
                if rank == failure.peer or rank_exit.reason != ExitReason.LEFT
            }
            if error := self._blame(culprits, call):
                return error
            if failure.timeout is not None:
                limit = f"its timeout of {failure.timeout:g} s"
                return WaitTimeout(f"rank {own} reached {limit} in {call}, waiting for {other}.")
            if time.monotonic() > deadline:
                return PeerError(f"rank {own} lost its connection to {other} in {call}: {failure}", peer)
            time.sleep(0.01)
        return unusable_error(self._error)

    def _watch(self) -> None:
        """The watchdog. Gloo would wait on for a silent host, or a dead rank whose children hold sockets."""
        first_seen_gone: dict[int, float] = {}
        while not self._closed.wait(_WATCH_SECONDS):
            busy = [gloo for gloo in (self._collectives_gloo, self._p2p_gloo) if gloo.waiters]
            if not busy:
                continue
            exits = self._known_exits()
            now = time.monotonic()
            if any(rank_exit.reason != ExitReason.LEFT for rank_exit in exits.values()):
                for gloo in busy:
                    gloo.abort()
            # What a rank sent before it left may be on its way still, or may be half a message.
            awaited = exits.keys() & self._p2p_gloo.waiters.copy().values()
            if any(now - first_seen_gone.setdefault(peer, now) > SILENT_SECONDS for peer in awaited):
                self._p2p_gloo.abort()


def _memory_of(flat: Tensor) -> memoryview:
    """A view that keeps the tensor alive. Not through `numpy()`, after which FSDP could not resize it."""
    memory: Any = (ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())
    memory.owner = flat
    return memoryview(memory).cast("B")
