"""`GrpcStream`: a stream of bytes on the messages of one gRPC call."""

import atexit
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from paceline.wire.stream import READABLE, WRITABLE, Bytes, Stream, close_on_fork

MAX_CHUNK_BYTES = 2 << 20
MAX_PREFIX_BYTES = 5  # A chunk's tag and length.
_CHUNK_BYTES = 1088 << 10  # A mebibyte and its frame's header travel as one.
_MAX_QUEUED_BYTES = 2 << 20  # Each way.
_MAX_QUEUED_CHUNKS = 256
_LINGER_SECONDS = 5.0  # For what was written to arrive, after `close`.
_DATA_TAG = 0x0A  # Protobuf's tag for field 1, of bytes.

_unfinished: set["GrpcStream"] = set()


class GrpcStream(Stream):
    """Two bounded queues of chunks between a call's threads and the stream's owner.

    The call sends what `outgoing` yields, passes what it receives to `deliver`, runs `pull_incoming` on a
    thread, and ends with `finish`. A socket pair gives the owner a descriptor to poll: it is readable while
    the owner can do what it waits to.

    Args:
        cancel: Cancels the call.

    Attributes:
        failure: Why nothing more will come, once that is so.
    """

    transport = "grpc"

    def __init__(self, cancel: Callable[[], object]) -> None:
        self.failure: OSError | None = None
        self._cancel = cancel
        self._pid = os.getpid()
        self._is_open = True
        self._finished = threading.Event()
        self._lock = threading.Lock()

        self._inbox: deque[memoryview] = deque()
        self._inbox_bytes = 0
        self._has_room = threading.Condition(self._lock)
        self._outbox: deque[bytes] = deque()
        self._outbox_bytes = 0
        self._has_outgoing = threading.Condition(self._lock)

        self._interest = 0
        self._wakeup_reader, self._wakeup_writer = map(close_on_fork, socket.socketpair())
        self._is_signalled = False
        _unfinished.add(self)

    # The owner's side.

    def read(self, into: memoryview) -> int:
        """Copy from the chunks that have come."""
        inbox = self._inbox
        failure = self.failure  # Read first: no chunk is added after it is set.
        if failure and not inbox:
            raise failure
        nbytes = 0
        while inbox and nbytes < len(into):  # Only the owner touches the queue's head.
            piece = inbox[0][: len(into) - nbytes]
            into[nbytes : nbytes + len(piece)] = piece
            nbytes += len(piece)
            inbox[0] = inbox[0][len(piece) :]
            if not inbox[0]:
                inbox.popleft()
        if nbytes:
            with self._lock:
                self._inbox_bytes -= nbytes
                self._has_room.notify()
        return nbytes

    def write(self, views: Sequence[Bytes]) -> int:
        """Queue one chunk, unless the queue is full."""
        if self._finished.is_set():
            raise BrokenPipeError("the call has ended")
        if _is_full(self._outbox, self._outbox_bytes):
            return 0
        pieces = []
        nbytes = 0
        for view in views:
            piece = memoryview(view)[: _CHUNK_BYTES - nbytes]
            pieces.append(piece)
            nbytes += len(piece)
            if nbytes == _CHUNK_BYTES:
                break
        chunk = b"".join([_chunk_prefix(nbytes), *pieces])
        with self._lock:
            self._outbox.append(chunk)
            self._outbox_bytes += len(chunk)
            self._has_outgoing.notify()
        return nbytes

    def fileno(self) -> int:
        """The descriptor of the socket pair's reading end."""
        return self._wakeup_reader.fileno()

    def set_interest(self, interest: int) -> int:
        """Note the interest. Whatever it is, a wake-up comes as a byte to read."""
        with self._lock:
            self._interest = interest
            self._signal_if_ready()
        return READABLE

    def on_event(self) -> None:
        """Take the wake-up byte, but only with nothing to do: any system call lets gRPC's threads cut in."""
        with self._lock:
            if self._is_open and self._is_signalled and not self._is_ready():
                self._is_signalled = False
                self._wakeup_reader.recv(1)

    def close(self) -> None:
        """Close the stream. What was written still goes out, as from a socket."""
        if self._pid != os.getpid():
            return
        was_open = self._shut_down()
        if was_open and threading.main_thread().is_alive():
            threading.Thread(target=self._linger, name="paceline-grpc-linger", daemon=False).start()

    # The call's side.

    def outgoing(self) -> Iterator[bytes]:
        """The serialized chunks to send, until the stream is closed and empty."""
        while True:
            with self._lock:
                while not self._outbox:
                    if not self._is_open or self._finished.is_set():
                        return
                    self._has_outgoing.wait()
                chunk = self._outbox.popleft()
                self._outbox_bytes -= len(chunk)
                self._signal_if_ready()
            yield chunk

    def deliver(self, chunk: bytes) -> bool:
        """Queue an incoming chunk. As the call's deserializer it runs on gRPC's thread, saving a hand-off."""
        data = _chunk_data(chunk)
        with self._lock:
            if data is None:
                self.failure = ConnectionAbortedError("it sent a message that is not a Chunk of wire.proto")
            elif data and self._is_open and not self.failure:
                self._inbox.append(data)
                self._inbox_bytes += len(data)
            self._signal_if_ready()
        return True  # gRPC takes None for a failure to deserialize.

    def pull_incoming(self, deliveries: Iterable[object]) -> None:
        """Ask the call for its next chunk whenever there is room, until the peer's end."""
        try:
            for _ in deliveries:
                with self._lock:
                    while self._is_open and _is_full(self._inbox, self._inbox_bytes):
                        self._has_room.wait()
            raise ConnectionResetError("it closed the connection")
        except OSError as failure:
            with self._lock:
                self.failure = self.failure or failure
                self._signal_if_ready()

    def finish(self) -> None:
        """Note that the call has ended."""
        with self._lock:
            self._finished.set()
            self._has_outgoing.notify()
            self._signal_if_ready()
        _unfinished.discard(self)

    def _signal_if_ready(self) -> None:
        """Make the descriptor readable if the owner can go on. Call it under the lock."""
        if self._is_open and not self._is_signalled and self._is_ready():
            self._is_signalled = True
            self._wakeup_writer.send(b".")

    def _is_ready(self) -> bool:
        if self._interest & READABLE and (self._inbox or self.failure):
            return True
        can_write = self._finished.is_set() or not _is_full(self._outbox, self._outbox_bytes)
        return can_write and bool(self._interest & WRITABLE)

    def _shut_down(self) -> bool:
        """Close the owner's side, and return whether it was open."""
        with self._lock:
            was_open = self._is_open
            self._is_open = False
            self._has_outgoing.notify()
            self._has_room.notify()
            self._wakeup_reader.close()
            self._wakeup_writer.close()
        return was_open

    def _linger(self, seconds: float = _LINGER_SECONDS) -> None:
        if not self._finished.wait(seconds):
            self._cancel()


def _is_full(queue: deque, nbytes: int) -> bool:
    return nbytes >= _MAX_QUEUED_BYTES or len(queue) >= _MAX_QUEUED_CHUNKS


def _chunk_prefix(nbytes: int) -> bytes:
    """What precedes the data in a serialized `Chunk` of wire.proto: its tag, and the length as a varint."""
    prefix = [_DATA_TAG]
    while nbytes > 0x7F:
        prefix.append(nbytes & 0x7F | 0x80)
        nbytes >>= 7
    return bytes([*prefix, nbytes])


def _chunk_data(chunk: bytes) -> memoryview | None:
    """The data in a serialized `Chunk`, or None if it is not one."""
    if not chunk:  # Protobuf leaves an empty field out.
        return memoryview(chunk)
    for start in range(2, min(len(chunk), MAX_PREFIX_BYTES) + 1):
        if chunk[start - 1] < 0x80:  # The varint's last byte.
            is_whole = chunk.startswith(_chunk_prefix(len(chunk) - start))
            return memoryview(chunk)[start:] if is_whole else None
    return None


@atexit.register  # On import, so that it runs after the hooks of the streams' owners.
def _deliver_at_exit() -> None:
    """Let the calls send what is queued. Unlike a socket's data, it would be lost with the process."""
    streams = list(_unfinished)
    deadline = time.monotonic() + _LINGER_SECONDS
    for stream in streams:
        stream._shut_down()
    for stream in streams:
        stream._linger(deadline - time.monotonic())


os.register_at_fork(after_in_child=_unfinished.clear)
