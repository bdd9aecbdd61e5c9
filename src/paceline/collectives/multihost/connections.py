"""A rank's own connections to its partners on other hosts.

They carry what Gloo cannot: the comparison of calls, in a wait that can be interrupted; whom a rank is
waiting for; and why it left. Their end, or their silence, tells that a rank or its host is gone. Parcels of
a chunk's size take them too: without Gloo's handshake and its thread, an all-reduce is 1.4 to 4 times faster.
"""

import os
import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from paceline.cluster.rendezvous import SET_UP, Rendezvous
from paceline.collectives.failures import CUT_OFF, PRESENT, Words
from paceline.errors import PeerError
from paceline.values.recycling import fresh
from paceline.wire.address import Address
from paceline.wire.connection import BadFrame, Connection
from paceline.wire.dial import dial
from paceline.wire.handshake import Refused
from paceline.wire.listener import Listener
from paceline.wire.loop import Loop
from paceline.wire.secret import VARIABLE
from paceline.wire.stream import Stream
from paceline.wire.tcp import is_silence

_SERVICE, _MAX_BYTES, _LOOK_SECONDS = "group", 64 << 20, 0.1
_HELLO, _DATA, _PARCEL, _AWAITS, _LAST_WORDS = range(5)

Parcels = Sequence[tuple[int, memoryview]]
Stalled = Callable[[list[int]], None]  # Hears of the peers that are late, and may raise.


class Lines:
    """`words` has the partners that are gone, and `awaits` the ranks that a late one is waiting for."""

    def __init__(self, meeting: Rendezvous, address: str, partners: Sequence[int]) -> None:
        self.words: dict[int, Words] = {}
        self.awaits: dict[int, list[int]] = {}
        self._loop, self._driving, self._lines = Loop(), threading.RLock(), dict[int, _Line]()
        # The group's store is all that its ranks have in common, unless they have been given a secret.
        key = os.fsencode(meeting.exchange(secrets.token_hex(16))[0] + os.environ.get(VARIABLE, "").strip())
        listener = Listener(Address("tcp", address, 0), _SERVICE, self._admit, key=key)
        try:
            ports = meeting.exchange(listener.address.port)
            failure = self._dial(meeting, {p: ports[p] for p in partners if p < meeting.rank}, key)
            for text, name in filter(None, meeting.exchange(failure)):  # Or the callee would wait on.
                raise PeerError(text, name)
            patience = meeting.patience(SET_UP)
            while missing := [partner for partner in partners if partner not in self._lines]:
                patience.check(meeting.names[partner] for partner in missing)
                self._loop.turn(_LOOK_SECONDS)
        except BaseException:
            self.close()
            raise
        finally:
            listener.close()

    def exchange(self, peers: Sequence[int], data: bytes, stalled: Stalled) -> list[memoryview]:
        """What each of the peers gives in turn."""
        lines = [self._lines[peer] for peer in peers]
        with self._loop.lock:
            for line in lines:
                line.connection.send((_DATA, []), [data])
        self._drive(
            lambda: [line.peer for line in lines if not line.inbox or line.connection.outbox], stalled
        )
        return [line.inbox.popleft() for line in lines]

    def post(self, sends: Parcels, receives: Parcels, stalled: Stalled) -> Callable[[], None]:
        """Start parcels, which pair up in their order. Their memory is in use until the wait or `abandon`."""
        with self._loop.lock:
            for peer, memory in receives:
                self._lines[peer].expect(memory)
            for peer, memory in sends:
                self._lines[peer].connection.send((_PARCEL, []), [memory])
        counts = {self._lines[peer]: self._lines[peer].expected for peer, _ in (*sends, *receives)}

        def late() -> list[int]:
            return [line.peer for line, n in counts.items() if line.filled < n or line.connection.outbox]

        return lambda: self._drive(late, stalled)

    def abandon(self) -> None:
        """Let go of the memory of all parcels."""
        with self._loop.lock:
            for line in self._lines.values():
                line.wanted.clear()
                line.connection.keep()
                if line.is_filling:
                    line.connection.discard()

    def poll(self) -> None:
        """Take in what has come, unless another thread is doing so."""
        if self._driving.acquire(blocking=False):
            try:
                while self._lines and self._loop.turn(0):
                    pass
            finally:
                self._driving.release()

    def tell_awaited(self, names: Iterable[int]) -> None:
        self._tell(_AWAITS, list(names))

    def tell_last_words(self, words: Words) -> None:
        self._tell(_LAST_WORDS, list(words))

    def close(self) -> None:
        with self._driving:
            self._lines = {}
            self._loop.close()

    def _drive(self, find_late: Callable[[], list[int]], stalled: Stalled) -> None:
        with self._driving:
            while late := find_late():
                if any(peer in self.words for peer in late) or not self._loop.turn(_LOOK_SECONDS):
                    stalled(late)

    def _tell(self, kind: int, numbers: list[int]) -> None:
        with self._loop.lock:
            for line in self._lines.values():
                line.connection.send((kind, numbers))

    def _admit(self, stream: Stream) -> None:
        with self._loop.lock:
            _Line(self, stream, -1)
        self._loop.kick()

    def _dial(self, meeting: Rendezvous, ports: dict[int, int], key: bytes) -> tuple[str, int] | None:
        """If a partner cannot be reached: why, and its rank in the job."""
        for partner, port in ports.items():
            host = meeting.places[partner][1]
            try:
                stream = dial(Address("tcp", host, port), _SERVICE, key=key)
            except (OSError, Refused) as error:
                own, name = meeting.names[meeting.rank], meeting.names[partner]
                return f"rank {own} cannot reach rank {name} at {host}: {str(error).rstrip('.')}.", name
            with self._loop.lock:
                self._lines[partner] = _Line(self, stream, partner)
                self._lines[partner].connection.send((_HELLO, [meeting.rank]))
        return None


class _Line:
    """A parcel is read straight into the memory that is `wanted` for it, unless it comes early."""

    def __init__(self, lines: Lines, stream: Stream, peer: int) -> None:
        self._lines, self.peer, self.inbox = lines, peer, deque[memoryview]()
        self.wanted, self._early = deque[memoryview](), deque[memoryview]()
        self.expected, self.filled, self.is_filling = 0, 0, False
        self.connection = Connection(stream, lines._loop, self, tuple[int, list[int]])

    def expect(self, memory: memoryview) -> None:
        self.expected += 1
        self.wanted.append(memory)
        self._match()

    def _match(self) -> None:
        while self.wanted and self._early:
            self.wanted.popleft()[:] = self._early.popleft()
            self.filled += 1

    def receive(self, message: tuple[int, list[int]], lengths: list[int]) -> Iterator[memoryview]:
        (kind, numbers), lines, nbytes = message, self._lines, sum(lengths)
        if nbytes > _MAX_BYTES:
            raise BadFrame(f"it sent {nbytes} bytes")
        if kind in (_DATA, _PARCEL):
            lines.awaits.pop(self.peer, None)
        self.is_filling = kind == _PARCEL and bool(self.wanted) and len(self.wanted[0]) == nbytes
        yield (data := self.wanted.popleft() if self.is_filling else fresh(nbytes))
        if self.is_filling:
            self.filled, self.is_filling = self.filled + 1, False
        elif kind == _PARCEL:
            self._early.append(data)
            self._match()
        elif kind == _DATA:
            self.inbox.append(data)
        elif kind == _AWAITS:
            lines.awaits[self.peer] = numbers
        elif kind == _LAST_WORDS:
            lines.words[self.peer] = Words(*numbers)
        else:
            (self.peer,) = numbers
            lines._lines[self.peer] = self

    def drained(self) -> None:
        pass

    def lost(self, cause: BaseException) -> None:
        if isinstance(cause, Exception):  # Not this rank's own interruption.
            self._lines.words.setdefault(self.peer, Words(CUT_OFF if is_silence(cause) else PRESENT))
