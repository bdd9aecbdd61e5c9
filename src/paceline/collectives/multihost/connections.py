"""`PeerConnections`: a rank's own TCP connections to its partners on other hosts.

They carry what Gloo cannot: the comparison of calls, in a wait that can be interrupted; whom a rank is
waiting for; and why it left. Their end, or their silence, tells that a rank or its host is gone. Pieces of a
chunk's size take them too: without Gloo's handshake and its thread, an all-reduce is 1.4 to 4 times faster.
"""

import os
import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from paceline.cluster.rendezvous import SET_UP, Rendezvous
from paceline.collectives.failures import ExitReason, RankExit
from paceline.errors import PeerError
from paceline.values.recycling import fresh
from paceline.wire.address import Address
from paceline.wire.connection import BadFrame
from paceline.wire.handshake import Refused
from paceline.wire.loop import Loop
from paceline.wire.rpc.connector import Connector
from paceline.wire.rpc.server import RpcServer, RpcSession
from paceline.wire.secret import TOKEN_VARIABLE
from paceline.wire.stream import Stream
from paceline.wire.transports.tcp import is_silence

_SERVICE = "group"
_MAX_FRAME_BYTES = 64 << 20
_STALL_SECONDS = 0.1
_UNKNOWN_RANK = -1

# A message is a kind and a list of numbers.
_Message = tuple[int, list[int]]
_HELLO = 0  # The rank that connected.
_RECORDS = 1  # No numbers. The frame's part is what `exchange` sends.
_PIECE = 2  # No numbers. The frame's part is a piece of a tensor.
_AWAITING = 3  # The global ranks that the sender is waiting for.
_EXIT = 4  # The fields of the sender's `RankExit`.

RawPieces = Sequence[tuple[int, memoryview]]  # Peers, and the memory that goes to or comes from each.
OnStall = Callable[[list[int]], None]  # Told the peers that are late, ten times a second. It may raise.


class PeerConnections:
    """One connection to each of `partners`. All ranks make theirs together, and the higher rank connects.

    There is no background thread: whichever call waits drives the loop.

    Attributes:
        exits: How each partner that is gone ended.
        awaited_by: For a partner that is late, the global ranks that it says it is waiting for.
    """

    def __init__(self, rendezvous: Rendezvous, address: str, partners: Sequence[int]) -> None:
        self.exits: dict[int, RankExit] = {}
        self.awaited_by: dict[int, list[int]] = {}
        self._sessions: dict[int, _PeerSession] = {}
        self._drive_lock = threading.RLock()
        # The group's store is all that its ranks have in common, unless they have been given a secret.
        group_key = rendezvous.exchange(secrets.token_hex(16))[0]
        key = os.fsencode(group_key + os.environ.get(TOKEN_VARIABLE, "").strip())
        self._loop = Loop()
        server = RpcServer(_SERVICE, lambda stream: _PeerSession(stream, self._loop, self), self._loop)
        try:
            server.listen(Address("tcp", address, 0), key=key)
            self._connect_all(rendezvous, partners, server.address.port, key)
        except BaseException:
            server.close()
            self.close()
            raise
        server.close()  # Nothing listens once the group is set up.

    def exchange(self, peers: Sequence[int], data: bytes, on_stall: OnStall) -> list[memoryview]:
        """Send `data` to each of `peers`, and return what each sends in its own `exchange`."""
        sessions = [self._sessions[peer] for peer in peers]
        with self._loop.lock:
            for session in sessions:
                session.connection.send((_RECORDS, []), [data])

        def find_late() -> list[int]:
            return [session.peer for session in sessions if not session.records or session.connection.outbox]

        self._drive(find_late, on_stall)
        return [session.records.popleft() for session in sessions]

    def post(self, sends: RawPieces, receives: RawPieces, on_stall: OnStall) -> Callable[[], None]:
        """Start pieces, which pair up in their order, and return a function that waits for them.

        Their memory is in use until that returns, or until `abandon`.
        """
        sessions = self._sessions
        with self._loop.lock:
            for peer, memory in receives:
                sessions[peer].expect(memory)
            for peer, memory in sends:
                sessions[peer].connection.send((_PIECE, []), [memory])
        goals = {sessions[peer]: sessions[peer].pieces_expected for peer, _ in (*sends, *receives)}

        def find_late() -> list[int]:
            return [
                session.peer
                for session, goal in goals.items()
                if session.pieces_received < goal or session.connection.outbox
            ]

        return lambda: self._drive(find_late, on_stall)

    def abandon(self) -> None:
        """Stop using the memory of all posted pieces, after a failure."""
        with self._loop.lock:
            for session in self._sessions.values():
                session.abandon()

    def poll(self) -> None:
        """Take in what has come, unless another thread is doing so."""
        if self._drive_lock.acquire(blocking=False):
            try:
                while self._sessions and self._loop.run_once(0):
                    pass
            finally:
                self._drive_lock.release()

    def announce_awaited(self, global_ranks: Iterable[int]) -> None:
        """Tell all partners whom this rank is waiting for, so that they name those and not this one."""
        self._send_to_all((_AWAITING, list(global_ranks)))

    def announce_exit(self, own_exit: RankExit) -> None:
        """Tell all partners why this rank is leaving."""
        self._send_to_all((_EXIT, list(own_exit)))

    def close(self) -> None:
        """Close the connections."""
        with self._drive_lock:
            self._sessions = {}
            self._loop.close()

    def _connect_all(self, rendezvous: Rendezvous, partners: Sequence[int], port: int, key: bytes) -> None:
        ports = rendezvous.exchange(port)
        failure = None
        try:
            for partner in partners:
                if partner < rendezvous.rank:
                    self._connect(rendezvous, partner, ports[partner], key)
        except PeerError as error:
            failure = (str(error), error.rank)
        # Every rank hears of a failure, or the one that was not reached would wait on.
        if failures := list(filter(None, rendezvous.exchange(failure))):
            raise PeerError(*failures[0])
        deadline = rendezvous.deadline(SET_UP)
        while missing := [partner for partner in partners if partner not in self._sessions]:
            deadline.check(rendezvous.global_ranks[partner] for partner in missing)
            self._loop.run_once(_STALL_SECONDS)

    def _connect(self, rendezvous: Rendezvous, partner: int, port: int, key: bytes) -> None:
        _, host = rendezvous.places[partner]
        try:
            stream = Connector(Address("tcp", host, port), _SERVICE, key=key).open()
        except (OSError, Refused) as error:
            own = rendezvous.global_ranks[rendezvous.rank]
            other = rendezvous.global_ranks[partner]
            cause = str(error).rstrip(".")
            raise PeerError(f"rank {own} cannot reach rank {other} at {host}: {cause}.", other) from None
        with self._loop.lock:
            session = self._sessions[partner] = _PeerSession(stream, self._loop, self, partner)
            session.connection.send((_HELLO, [rendezvous.rank]))

    def _drive(self, find_late: Callable[[], list[int]], on_stall: OnStall) -> None:
        """Run the loop until no peer is late."""
        with self._drive_lock:
            while late := find_late():
                if any(peer in self.exits for peer in late) or not self._loop.run_once(_STALL_SECONDS):
                    on_stall(late)

    def _send_to_all(self, message: _Message) -> None:
        with self._loop.lock:
            for session in self._sessions.values():
                session.connection.send(message)


class _PeerSession(RpcSession):
    """Either end of the connection between two ranks. The accepting end learns `peer` from its hello.

    A piece is read straight into the memory that is expected for it, unless it comes early.
    """

    def __init__(self, stream: Stream, loop: Loop, owner: PeerConnections, peer: int = _UNKNOWN_RANK) -> None:
        self.peer = peer
        self.records: deque[memoryview] = deque()
        self.pieces_expected = 0
        self.pieces_received = 0
        self._owner = owner
        self._targets: deque[memoryview] = deque()  # For the expected pieces that have not begun to come.
        self._early_pieces: deque[memoryview] = deque()
        self._is_filling_target = False
        super().__init__(stream, loop, _Message)

    def expect(self, target: memoryview) -> None:
        """Give the memory for the next piece."""
        self.pieces_expected += 1
        self._targets.append(target)
        self._deliver_early_pieces()

    def abandon(self) -> None:
        """Stop using the memory of the pieces that are being sent or expected."""
        self._targets.clear()
        self.connection.keep()
        if self._is_filling_target:
            self.connection.discard()

    def receive(self, message: _Message, lengths: list[int]) -> Iterator[memoryview]:
        """Read one message of any kind."""
        kind, numbers = message
        owner = self._owner
        nbytes = sum(lengths)
        if nbytes > _MAX_FRAME_BYTES:
            raise BadFrame(f"it sent {nbytes} bytes")
        if kind in (_RECORDS, _PIECE):  # The peer is no longer waiting.
            owner.awaited_by.pop(self.peer, None)

        if kind == _PIECE and self._targets and len(self._targets[0]) == nbytes:
            self._is_filling_target = True
            yield self._targets.popleft()
            self._is_filling_target = False
            self.pieces_received += 1
            return

        data = fresh(nbytes)
        yield data
        if kind == _PIECE:
            self._early_pieces.append(data)
            self._deliver_early_pieces()
        elif kind == _RECORDS:
            self.records.append(data)
        elif kind == _AWAITING:
            owner.awaited_by[self.peer] = numbers
        elif kind == _EXIT:
            owner.exits[self.peer] = RankExit(*numbers)
        else:
            (self.peer,) = numbers
            owner._sessions[self.peer] = self

    def lost(self, cause: BaseException) -> None:
        """Count the peer as dead or cut off, unless it has given a reason."""
        if isinstance(cause, Exception):  # Not this rank's own interruption.
            reason = ExitReason.CUT_OFF if is_silence(cause) else ExitReason.DIED
            self._owner.exits.setdefault(self.peer, RankExit(reason))

    def _deliver_early_pieces(self) -> None:
        while self._targets and self._early_pieces:
            self._targets.popleft()[:] = self._early_pieces.popleft()
            self.pieces_received += 1
