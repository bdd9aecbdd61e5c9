"""What a carrier provides: a stream of bytes each way that never blocks, and a descriptor to sleep on."""

import os
import select
import socket
import weakref
from collections.abc import Sequence
from typing import TypeVar

Bytes = bytes | memoryview
READS, WRITES = select.POLLIN, select.POLLOUT

Socket = TypeVar("Socket", bound=socket.socket)
_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class Stream:
    """`read` and `write` return how many bytes they moved, and raise `OSError` once the peer is gone."""

    carrier: str
    rings: tuple[int, ...] = ()  # Where the loop can watch this stream without a system call.

    def read(self, into: memoryview) -> int:
        raise NotImplementedError

    def write(self, views: Sequence[Bytes]) -> int:
        raise NotImplementedError

    def fileno(self) -> int:
        raise NotImplementedError

    def want(self, wishes: int) -> int:
        """Note whether the owner waits to read, to write or both; return the events to poll for."""
        return wishes

    def woken(self) -> None:
        """The descriptor has shown an event."""

    def check(self) -> None:
        """About once a second: end the stream if its peer has vanished in a way that shows no event."""

    def close(self) -> None:
        raise NotImplementedError


def private(made: Socket) -> Socket:
    """Close this socket in forked children, such as a DataLoader's, or it would hide this process's death."""
    _sockets.add(made)
    return made


def _close_inherited() -> None:
    for inherited in list(_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_inherited)
