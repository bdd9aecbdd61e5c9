"""The one protocol: frames on a stream.

A frame is the length of its header (four bytes, little-endian), the header, and raw parts one after another.
The header is a MessagePack array of two: the parts' lengths, and a message.
"""

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Annotated, Any, Protocol

import msgspec

from paceline.wire.loop import Loop
from paceline.wire.stream import READS, WRITES, Bytes, Stream

MAX_HEADER_BYTES = 32 << 20
_INBOX_BYTES = 16 << 10  # Shorter things are read ahead, and written joined.
_MAX_VIEWS = 256  # In one gathering write.

_encode = msgspec.msgpack.Encoder().encode


class BadFrame(ValueError):
    """A peer sent what the protocol does not allow. That ends the connection."""


class Receiver(Protocol):
    """A connection's owner. Its methods run under the loop's lock."""

    def receive(self, message: Any, lengths: list[int]) -> Iterator[memoryview]:
        """Check the lengths, yield memory for that many bytes, and then act on the frame."""

    def drained(self) -> None:
        """What `send` could not write at once has now been written."""

    def lost(self, cause: BaseException) -> None:
        """The connection has ended, and not by its owner's `close`."""


class Connection:
    """`form` is the type that incoming messages must have. Make and use one under the loop's lock.

    With `pushes_back` nothing is read while anything waits to be written. One end at most may do that.
    """

    def __init__(
        self, stream: Stream, loop: Loop, receiver: Receiver, form: Any, pushes_back: bool = False
    ) -> None:
        self.stream, self.descriptor, self.is_open = stream, stream.fileno(), True
        self.outbox: deque[Bytes] = deque()
        self._loop, self._receiver, self._decode = loop, receiver, _decoder(form).decode
        self._while_writing, self._wishes = WRITES if pushes_back else READS | WRITES, 0
        self._inbox, self._start, self._stop = memoryview(bytearray(_INBOX_BYTES)), 0, 0
        self._prefix = memoryview(bytearray(4))
        self._targets = self._frames()
        self._target = next(self._targets)
        self._wish(READS)

    def send(self, message: Any, parts: Sequence[Bytes] = ()) -> None:
        """Write what can be written now. The parts are borrowed until the outbox is empty, or `keep`."""
        lengths = list(map(len, parts))
        header = _encode((lengths, message))
        if len(header) > MAX_HEADER_BYTES:
            raise ValueError(f"A header of {len(header)} bytes is past the limit of {MAX_HEADER_BYTES}.")
        if not self.is_open:
            return
        was_idle, head = not self.outbox, len(header).to_bytes(4, "little") + header
        if sum(lengths) < _INBOX_BYTES:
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
        """Stop filling the memory that the receiver last yielded. The rest of its bytes are thrown away."""
        self._target = memoryview(bytearray(len(self._target)))

    def pump(self) -> None:
        """Write and read what can be without waiting. An interruption may lose bytes, so it ends all."""
        try:
            if self.outbox and self._write():
                self._receiver.drained()
            if self.is_open and self._wishes & READS:
                self._read()
        except BadFrame as cause:
            self.abort(cause)
        except BaseException as interruption:
            self.abort(interruption)
            raise

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.outbox.clear()
            self._loop.forget(self)
            self.stream.close()
            # Both refer back to this, and cycles would keep its rings and buffers until a full collection.
            del self._receiver
            self._targets = iter(())

    def abort(self, cause: BaseException) -> None:
        """Close the connection, and tell its owner that it was lost."""
        if self.is_open:
            receiver = self._receiver
            self.close()
            receiver.lost(cause)

    def _wish(self, wishes: int) -> None:
        if wishes != self._wishes:
            self._wishes = wishes
            self._loop.watch(self, self.stream.want(wishes))

    def _write(self) -> bool:
        outbox = self.outbox
        while outbox:
            try:
                nbytes = self.stream.write(list(islice(outbox, _MAX_VIEWS)))
            except OSError:  # What the peer said before it went is still to be read, and then its end.
                self._wish(READS | WRITES)
                return False
            if not nbytes:
                self._wish(self._while_writing)
                return False
            while nbytes and nbytes >= len(outbox[0]):
                nbytes -= len(outbox.popleft())
            if nbytes:
                outbox[0] = memoryview(outbox[0])[nbytes:]
        self._wish(READS)
        return True

    def _read(self) -> None:
        """Until nothing more has come, or a frame has ended and nothing is read ahead."""
        target, inbox = self._target, self._inbox
        while True:
            nbytes = min(self._stop - self._start, len(target))
            if nbytes:
                target[:nbytes] = inbox[self._start : self._start + nbytes]
                self._start += nbytes
            elif target:
                is_direct = len(target) >= _INBOX_BYTES
                try:
                    nbytes = self.stream.read(target if is_direct else inbox)
                except OSError as cause:
                    self.abort(cause)
                if not nbytes:
                    return
                if not is_direct:
                    self._start, self._stop = 0, nbytes
                    continue
            if nbytes < len(target):
                target = self._target = target[nbytes:]
                continue
            target = self._target = next(self._targets)
            if not self.is_open or (target is self._prefix and self._start == self._stop):
                return

    def _frames(self) -> Iterator[memoryview]:
        while True:
            yield self._prefix
            nbytes = int.from_bytes(self._prefix, "little")
            if nbytes > MAX_HEADER_BYTES:
                raise BadFrame(f"it sent a header of {nbytes} bytes, and the limit is {MAX_HEADER_BYTES}")
            if nbytes <= self._stop - self._start:
                header = self._inbox[self._start : self._start + nbytes]
                self._start += nbytes
            else:
                yield (header := memoryview(bytearray(nbytes)))
            try:
                lengths, message = self._decode(header)
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                raise BadFrame(f"it sent a malformed header ({error})") from None
            yield from self._receiver.receive(message, lengths)


@functools.cache
def _decoder(form: Any) -> msgspec.msgpack.Decoder:
    return msgspec.msgpack.Decoder(tuple[list[Annotated[int, msgspec.Meta(ge=0)]], form])
