"""`Connection`: frames on a stream, in the one format that all of Paceline's protocols use.

A frame is the length of its header (four bytes, little-endian), the header, and raw parts one after another.
The header is a MessagePack array of two: the parts' lengths, and a message.
"""

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Annotated, Any, Protocol

import msgspec

from paceline.wire.stream import READABLE, WRITABLE, Bytes, Stream

MAX_HEADER_BYTES = 32 << 20
_SMALL_BYTES = 16 << 10  # Less than this is read through a buffer, and written as one joined piece.
_MAX_VIEWS = 256  # In one gathering write.

_encode = msgspec.msgpack.Encoder().encode


class BadFrame(ValueError):
    """A peer sent what the protocol does not allow. That ends the connection."""


class FrameHandler(Protocol):
    """A connection's owner. Its methods run under the loop's lock."""

    def receive(self, message: Any, lengths: list[int]) -> Iterator[memoryview]:
        """Check the parts' lengths, yield memory for that many bytes, and then act on the message.

        The connection fills each piece of memory before it resumes the generator, so that large parts are
        read straight into their destination.
        """

    def drained(self) -> None:
        """Called when what `send` could not write at once has been written."""

    def lost(self, cause: BaseException) -> None:
        """Called when the connection has ended, unless its owner closed it."""


class Selector(Protocol):
    """What a connection needs of its `Loop`."""

    def register(self, connection: "Connection", events: int) -> None:
        """Call the connection's `process` whenever its descriptor shows one of these events."""

    def unregister(self, connection: "Connection") -> None:
        """Stop serving the connection."""


class Connection:
    """Sends and receives frames on a stream, without ever blocking. Make and use it under the loop's lock.

    Args:
        stream: An authenticated stream, which the connection then owns.
        loop: The loop that serves it.
        handler: Hears of each frame, and of the connection's end.
        message_type: The msgspec type that incoming messages must have.
        backpressure: Read nothing while anything waits to be written. If both ends did, they could deadlock.

    Attributes:
        outbox: What `send` could not write yet.
    """

    def __init__(
        self,
        stream: Stream,
        loop: Selector,
        handler: FrameHandler,
        message_type: Any,
        backpressure: bool = False,
    ) -> None:
        self.stream = stream
        self.descriptor = stream.fileno()
        self.is_open = True
        self.outbox: deque[Bytes] = deque()
        self._loop = loop
        self._handler = handler
        self._decode = _decoder(message_type).decode
        self._interest = 0
        self._interest_while_writing = WRITABLE if backpressure else READABLE | WRITABLE
        # Bytes that were read ahead are `_buffer[_start:_stop]`.
        self._buffer = memoryview(bytearray(_SMALL_BYTES))
        self._start = 0
        self._stop = 0
        # `_targets` yields the memory for each next piece of the stream. `_target` is what is left to fill.
        self._header_length = memoryview(bytearray(4))
        self._targets = self._parse_frames()
        self._target = next(self._targets)
        self._set_interest(READABLE)

    def send(self, message: Any, parts: Sequence[Bytes] = ()) -> None:
        """Send a frame: write what can be written now, and put the rest in `outbox`.

        The parts are borrowed until the outbox is empty, or until `keep`. On a closed connection the frame
        is dropped.

        Raises:
            ValueError: The header is too large. Nothing was sent.
        """
        lengths = list(map(len, parts))
        header = _encode((lengths, message))
        if len(header) > MAX_HEADER_BYTES:
            raise ValueError(f"A header of {len(header)} bytes is past the limit of {MAX_HEADER_BYTES}.")
        if not self.is_open:
            return
        was_idle = not self.outbox
        head = len(header).to_bytes(4, "little") + header
        if sum(lengths) < _SMALL_BYTES:
            self.outbox.append(b"".join([head, *parts]))
        else:
            self.outbox.extend([head, *filter(None, parts)])
        if was_idle:
            try:
                self._write()
            except BaseException as interruption:
                self.abort(interruption)
                raise

    def keep(self) -> None:
        """Copy what is still to be written, so that its owners may change it."""
        if self.outbox:
            self.outbox = deque([b"".join(self.outbox)])

    def discard(self) -> None:
        """Stop filling the memory that the handler last yielded. The rest of its bytes are thrown away."""
        self._target = memoryview(bytearray(len(self._target)))

    def process(self) -> None:
        """Write and read what can be without waiting. An interruption may lose bytes, so it aborts."""
        try:
            if self.outbox and self._write():
                self._handler.drained()
            if self.is_open and self._interest & READABLE:
                self._read()
        except BadFrame as cause:
            self.abort(cause)
        except BaseException as interruption:
            self.abort(interruption)
            raise

    def close(self) -> None:
        """Close the stream and drop the outbox. The handler is not told."""
        if self.is_open:
            self.is_open = False
            self.outbox.clear()
            self._loop.unregister(self)
            self.stream.close()
            # Both refer back to this, and cycles would keep its rings and buffers until a full collection.
            del self._handler
            self._targets = iter(())

    def abort(self, cause: BaseException) -> None:
        """Close the connection, and tell the handler that it was lost."""
        if self.is_open:
            handler = self._handler
            try:
                self.close()
            finally:
                if not self.is_open:  # Even after Ctrl-C, since no later call would tell the handler.
                    handler.lost(cause)

    def _set_interest(self, interest: int) -> None:
        if interest != self._interest:
            self._interest = interest
            self._loop.register(self, self.stream.set_interest(interest))

    def _write(self) -> bool:
        """Write from the outbox, and return whether that emptied it."""
        outbox = self.outbox
        while outbox:
            try:
                nbytes = self.stream.write(list(islice(outbox, _MAX_VIEWS)))
            except OSError:  # What the peer sent before it went is still to be read. The read then fails.
                self._set_interest(READABLE | WRITABLE)
                return False
            if not nbytes:
                self._set_interest(self._interest_while_writing)
                return False
            while nbytes and nbytes >= len(outbox[0]):
                nbytes -= len(outbox.popleft())
            if nbytes:
                outbox[0] = memoryview(outbox[0])[nbytes:]
        self._set_interest(READABLE)
        return True

    def _read(self) -> None:
        """Fill targets until nothing more has come, or a frame has ended and nothing is read ahead."""
        target = self._target
        buffer = self._buffer
        while True:
            nbytes = min(self._stop - self._start, len(target))
            if nbytes:
                target[:nbytes] = buffer[self._start : self._start + nbytes]
                self._start += nbytes
            elif target:
                is_direct = len(target) >= _SMALL_BYTES
                try:
                    nbytes = self.stream.read(target if is_direct else buffer)
                except OSError as cause:
                    self.abort(cause)
                if not nbytes:
                    return
                if not is_direct:
                    self._start = 0
                    self._stop = nbytes
                    continue
            if nbytes < len(target):
                target = self._target = target[nbytes:]
                continue
            target = self._target = next(self._targets)
            if not self.is_open or (target is self._header_length and self._start == self._stop):
                return

    def _parse_frames(self) -> Iterator[memoryview]:
        """Yield the memory for each piece of each frame. `_read` resumes this when the piece is whole."""
        while True:
            yield self._header_length
            nbytes = int.from_bytes(self._header_length, "little")
            if nbytes > MAX_HEADER_BYTES:
                raise BadFrame(f"it sent a header of {nbytes} bytes, and the limit is {MAX_HEADER_BYTES}")
            if nbytes <= self._stop - self._start:
                header = self._buffer[self._start : self._start + nbytes]
                self._start += nbytes
            else:
                header = memoryview(bytearray(nbytes))
                yield header
            try:
                lengths, message = self._decode(header)
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                raise BadFrame(f"it sent a malformed header ({error})") from None
            yield from self._handler.receive(message, lengths)


@functools.cache
def _decoder(message_type: Any) -> msgspec.msgpack.Decoder:
    return msgspec.msgpack.Decoder(tuple[list[Annotated[int, msgspec.Meta(ge=0)]], message_type])
