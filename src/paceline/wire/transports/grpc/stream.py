"""A stream on the messages of a gRPC call: two bounded queues between the call's threads and the owner."""

import atexit
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from paceline.wire.stream import READS, WRITES, Bytes, Stream, private

MAX_CHUNK_BYTES = 2 << 20
_CHUNK_BYTES = 1088 << 10  # A mebibyte and its frame's header travel as one.
_QUEUED_BYTES, _QUEUED_CHUNKS = 2 << 20, 256  # Each way.
_LINGER_SECONDS = 5.0  # For what was written to arrive, after `close`.

_unfinished: set["GrpcStream"] = set()


class GrpcStream(Stream):
    """The call sends what `outgoing` yields, runs `take_in` on another thread, and ends with `finish`."""

    carrier = "grpc"

    def __init__(self, cancel: Callable[[], object]) -> None:
        self._bell, self._clapper = map(private, socket.socketpair())
        self._cancel, self._process, self._finished = cancel, os.getpid(), threading.Event()
        self._lock = threading.Lock()
        self._has_outgoing, self._has_room = threading.Condition(self._lock), threading.Condition(self._lock)
        self._inbox: deque[memoryview] = deque()
        self._outbox: deque[bytes] = deque()
        self._unread = self._unsent = self._wishes = 0
        self._is_open, self._is_rung = True, False
        self.failure: OSError | None = None  # Why nothing more will come.
        _unfinished.add(self)

    def read(self, into: memoryview) -> int:
        inbox, failure, nbytes = self._inbox, self.failure, 0
        if failure and not inbox:
            raise failure
        while inbox and nbytes < len(into):  # Only the owner touches the queue's head.
            piece = inbox[0][: len(into) - nbytes]
            into[nbytes : nbytes + len(piece)] = piece
            nbytes += len(piece)
            inbox[0] = inbox[0][len(piece) :]
            if not inbox[0]:
                inbox.popleft()
        if nbytes:
            with self._lock:
                self._unread -= nbytes
                self._has_room.notify()
        return nbytes

    def write(self, views: Sequence[Bytes]) -> int:
        if self._finished.is_set():
            raise BrokenPipeError("the call has ended")
        if _is_full(self._outbox, self._unsent):
            return 0
        pieces, nbytes = [], 0
        for view in views:
            pieces.append(memoryview(view)[: _CHUNK_BYTES - nbytes])
            nbytes += len(pieces[-1])
            if nbytes == _CHUNK_BYTES:
                break
        chunk = b"".join([_prefix(nbytes), *pieces])
        with self._lock:
            self._outbox.append(chunk)
            self._unsent += len(chunk)
            self._has_outgoing.notify()
        return nbytes

    def fileno(self) -> int:
        return self._bell.fileno()

    def want(self, wishes: int) -> int:
        with self._lock:
            self._wishes = wishes
            self._ring()
        return READS

    def woken(self) -> None:
        """The bell is silenced late, with nothing to do: any system call lets gRPC's threads cut in."""
        with self._lock:
            if self._is_open and self._is_rung and not self._can_go_on():
                self._is_rung = False
                self._bell.recv(1)

    def close(self) -> None:
        """What was written still goes out, as from a socket."""
        if self._process == os.getpid() and self._shut() and threading.main_thread().is_alive():
            threading.Thread(target=self._linger, name="paceline-grpc-linger", daemon=False).start()

    def outgoing(self) -> Iterator[bytes]:
        while True:
            with self._lock:
                while not self._outbox:
                    if not self._is_open or self._finished.is_set():
                        return
                    self._has_outgoing.wait()
                chunk = self._outbox.popleft()
                self._unsent -= len(chunk)
                self._ring()
            yield chunk

    def deliver(self, chunk: bytes) -> bool:
        """The call's deserializer. It runs on gRPC's own thread, which saves a hand-off."""
        data = _data(chunk)
        with self._lock:
            if data is None:
                self.failure = ConnectionAbortedError("it sent a message that is not a Chunk of wire.proto")
            elif data and self._is_open and not self.failure:
                self._inbox.append(data)
                self._unread += len(data)
            self._ring()
        return True

    def take_in(self, deliveries: Iterable[object]) -> None:
        """Ask for the next chunk whenever there is room, until the peer's end."""
        try:
            for _ in deliveries:
                with self._lock:
                    while self._is_open and _is_full(self._inbox, self._unread):
                        self._has_room.wait()
            raise ConnectionResetError("it closed the connection")
        except OSError as failure:
            with self._lock:
                self.failure = self.failure or failure
                self._ring()

    def finish(self) -> None:
        with self._lock:
            self._finished.set()
            self._has_outgoing.notify()
            self._ring()
        _unfinished.discard(self)

    def _ring(self) -> None:
        """Under the lock. Keep the bell readable while the owner can do what it waits to."""
        if self._is_open and not self._is_rung and self._can_go_on():
            self._is_rung = True
            self._clapper.send(b".")

    def _can_go_on(self) -> bool:
        if self._wishes & READS and (self._inbox or self.failure):
            return True
        has_room = self._finished.is_set() or not _is_full(self._outbox, self._unsent)
        return has_room and bool(self._wishes & WRITES)

    def _shut(self) -> bool:
        with self._lock, self._bell, self._clapper:
            was_open, self._is_open = self._is_open, False
            self._has_outgoing.notify()
            self._has_room.notify()
        return was_open

    def _linger(self, seconds: float = _LINGER_SECONDS) -> None:
        if not self._finished.wait(seconds):
            self._cancel()


def _is_full(queue: deque, nbytes: int) -> bool:
    return nbytes >= _QUEUED_BYTES or len(queue) >= _QUEUED_CHUNKS


def _prefix(nbytes: int) -> bytes:
    """What precedes the data in a `Chunk` of wire.proto: the tag of field 1, and the length as a varint."""
    prefix = [0x0A]
    while nbytes > 0x7F:
        prefix.append(nbytes & 0x7F | 0x80)
        nbytes >>= 7
    return bytes([*prefix, nbytes])


def _data(chunk: bytes) -> memoryview | None:
    for start in range(2, min(len(chunk), 5) + 1):
        if chunk[start - 1] < 0x80:
            return memoryview(chunk)[start:] if chunk.startswith(_prefix(len(chunk) - start)) else None
    return None if chunk else memoryview(chunk)


@atexit.register  # On import, so that it runs after the hooks of the streams' owners.
def _deliver_at_exit() -> None:
    """No kernel sends for us once we are gone."""
    streams, deadline = list(_unfinished), time.monotonic() + _LINGER_SECONDS
    for stream in streams:
        stream._shut()
    for stream in streams:
        stream._linger(deadline - time.monotonic())


os.register_at_fork(after_in_child=_unfinished.clear)
