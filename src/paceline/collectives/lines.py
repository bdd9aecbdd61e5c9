"""A rank's own connections to its partners on other hosts.

They carry what Gloo cannot: the comparison of calls, in a wait that can be interrupted; whom a rank is
waiting for; and why it left. Their end, or their silence, tells that a rank or its host is gone. Small
parcels take them too, which saves Gloo's handshake and its thread.
"""

import os
import secrets
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from paceline.cluster.meeting import SET_UP, Meeting
from paceline.collectives.presence import CUT_OFF, PRESENT, Words
from paceline.errors import PeerError
from paceline.wire.address import Address
from paceline.wire.connection import BadFrame, Connection
from paceline.wire.dial import dial
from paceline.wire.handshake import Refused
from paceline.wire.listener import Listener
from paceline.wire.loop import Loop
from paceline.wire.secret import VARIABLE
from paceline.wire.stream import Stream
from paceline.wire.tcp import is_silence

_SERVICE, _MOST_BYTES, _LOOK_SECONDS = "group", 64 << 20, 0.1
_HELLO, _DATA, _AWAITS, _LAST_WORDS = range(4)


class Lines:
    """`words` has the partners that are gone, and `awaits` the ranks that a late one is waiting for."""

    def __init__(self, meeting: Meeting, address: str, partners: Sequence[int]) -> None:
        self.words: dict[int, Words] = {}
        self.awaits: dict[int, list[int]] = {}
        self._loop, self._driving, self._lines = Loop(), threading.RLock(), dict[int, _Line]()
        self._unsent: set[_Line] = set()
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

    def give(self, peer: int, data: bytes) -> None:
        """It may not leave before the next `take`."""
        with self._loop.lock:
            (line := self._lines[peer]).connection.send((_DATA, []), [data])
        if line.connection.outbox:
            self._unsent.add(line)

    def take(self, peers: Sequence[int], stalled: Callable[[list[int]], None]) -> list[bytearray]:
        """What each of the peers gave next. `stalled` hears of those that are late, and may raise."""
        wanted = [(self._lines[peer], count) for peer, count in Counter(peers).items()]
        with self._driving:
            while late := [
                *(line.peer for line, count in wanted if len(line.inbox) < count),
                *(line.peer for line in self._unsent if line.connection.outbox),
            ]:
                if any(peer in self.words for peer in late) or not self._loop.turn(_LOOK_SECONDS):
                    stalled(late)
        self._unsent.clear()
        return [self._lines[peer].inbox.popleft() for peer in peers]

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

    def _tell(self, kind: int, numbers: list[int]) -> None:
        with self._loop.lock:
            for line in self._lines.values():
                line.connection.send((kind, numbers))

    def _admit(self, stream: Stream) -> None:
        with self._loop.lock:
            _Line(self, stream, -1)
        self._loop.kick()

    def _dial(self, meeting: Meeting, ports: dict[int, int], key: bytes) -> tuple[str, int] | None:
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
    def __init__(self, lines: Lines, stream: Stream, peer: int) -> None:
        self._lines, self.peer, self.inbox = lines, peer, deque[bytearray]()
        self.connection = Connection(stream, lines._loop, self, tuple[int, list[int]])

    def receive(self, message: tuple[int, list[int]], lengths: list[int]) -> Iterator[memoryview]:
        (kind, numbers), lines = message, self._lines
        if sum(lengths) > _MOST_BYTES:
            raise BadFrame(f"it sent {sum(lengths)} bytes")
        yield memoryview(data := bytearray(sum(lengths)))
        if kind == _DATA:
            self.inbox.append(data)
            lines.awaits.pop(self.peer, None)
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
