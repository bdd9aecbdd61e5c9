"""`Stream`, the interface that every transport implements."""

import os
import select
import socket
import weakref
from collections.abc import Sequence
from typing import TypeVar

Bytes = bytes | memoryview

# The bits of an *interest*: what a stream's owner is waiting to be able to do.
READABLE = select.POLLIN
WRITABLE = select.POLLOUT

Socket = TypeVar("Socket", bound=socket.socket)
_closed_on_fork: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class Stream:
    """A stream of bytes each way that never blocks, and a file descriptor to sleep on.

    Attributes:
        transport: The transport's name: "shm", "tcp" or "grpc".
        rings: The addresses of its inbound and outbound rings, if it lies in shared memory. The loop can
            watch those without a system call.
    """

    transport: str
    rings: tuple[int, ...] = ()

    def read(self, into: memoryview) -> int:
        """Read what has come, and return how many bytes. Raises `OSError` once the peer is gone."""
        raise NotImplementedError

    def write(self, views: Sequence[Bytes]) -> int:
        """Write what fits, and return how many bytes. Raises `OSError` once the peer is gone."""
        raise NotImplementedError

    def fileno(self) -> int:
        """The descriptor to poll."""
        raise NotImplementedError

    def set_interest(self, interest: int) -> int:
        """Note whether the owner waits to read, to write or both, and return the events to poll for."""
        return interest

    def on_event(self) -> None:
        """Called when a poll has shown an event on the descriptor."""

    def check_liveness(self) -> None:
        """End the stream if its peer has vanished in a way that shows no event. Called about every second."""

    def close(self) -> None:
        """Close the stream. What was written still arrives."""
        raise NotImplementedError


def close_on_fork(sock: Socket) -> Socket:
    """Have forked children close `sock`, and return it.

    A child that held it, such as a DataLoader's worker, would hide this process's death from its peer.
    """
    _closed_on_fork.add(sock)
    return sock


def _close_inherited() -> None:
    for sock in list(_closed_on_fork):
        sock.close()


os.register_at_fork(after_in_child=_close_inherited)
