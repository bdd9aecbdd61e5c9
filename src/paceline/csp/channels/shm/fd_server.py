"""Passes a shared channel's memory to another process of this host and user, as a file descriptor.

A client sends a handle. Alone, that asks for the channel's descriptor. With a descriptor, it asks the server
to keep that channel until the handle is redeemed.
"""

import contextlib
import logging
import os
import secrets
import socket
import time
from collections.abc import Iterator

import msgspec

from paceline.csp.channels.core import refs
from paceline.csp.channels.core.leases import LeasePool, sharing_lock
from paceline.csp.channels.core.refs import ChannelHandle, ChannelRef
from paceline.csp.channels.shm.attachment import reopen
from paceline.csp.channels.shm.backend import ShmBackend
from paceline.shm import fd_passing
from paceline.util.threads import start_daemon
from paceline.wire.stream import close_on_fork

logger = logging.getLogger(__name__)

_MAX_REQUEST_BYTES = 16 << 10
_TIMEOUT_SECONDS = 10.0
_RETRY_SECONDS = 0.01


class FdServer:
    """This process's listener for such requests, which one thread answers in order."""

    def __init__(self) -> None:
        self.name = secrets.randbits(62) + 1  # A number, so that it fits a holder's record.
        self.is_open = True
        self._listener = close_on_fork(fd_passing.listen(_socket_name(self.name)))
        start_daemon(self._serve, "channel-fd-server")

    def close(self) -> None:
        """Stop listening, without waiting for the thread."""
        self.is_open = False
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _serve(self) -> None:
        with self._listener:
            while self.is_open:
                try:
                    connection = close_on_fork(fd_passing.accept(self._listener))
                except OSError:
                    if self.is_open:  # Out of descriptors, for now.
                        time.sleep(_RETRY_SECONDS)
                    continue
                with connection, contextlib.suppress(OSError, KeyError, msgspec.DecodeError):
                    _answer(connection)


fd_servers = LeasePool(FdServer)


def fetch(handle: ChannelHandle) -> ChannelRef | None:
    """Redeem a handle at whichever of its descriptor servers has the channel. None if none is in reach."""
    for server in handle.fd_servers:
        with contextlib.suppress(OSError), _request(server, handle, None) as descriptor:
            if descriptor is not None:
                return _attach(handle, descriptor)
    return None


def transfer_ownership(handle: ChannelHandle, backend: ShmBackend) -> None:
    """As this process exits, have another of a pinned handle's descriptor servers keep the channel."""
    for server in handle.fd_servers:
        if server != backend.fd_server:
            with contextlib.suppress(OSError), _request(server, handle, backend.descriptor):
                return


def _socket_name(server: int) -> str:
    return f"channels-{server:x}"


@contextlib.contextmanager
def _request(server: int, handle: ChannelHandle, descriptor: int | None) -> Iterator[int | None]:
    """Yield the descriptor in a server's answer. The server keeps the handle pinned until the block ends."""
    with close_on_fork(fd_passing.connect(_socket_name(server), timeout=_TIMEOUT_SECONDS)) as connection:
        fd_passing.send(connection, descriptor, msgspec.msgpack.encode(handle))
        answer, received = fd_passing.receive(connection)
        if not answer:
            raise ConnectionResetError
        yield received


def _answer(connection: socket.socket) -> None:
    connection.settimeout(_TIMEOUT_SECONDS)
    request, descriptor = fd_passing.receive(connection, _MAX_REQUEST_BYTES)
    handle = msgspec.msgpack.decode(request, type=ChannelHandle)
    if descriptor is not None:
        _attach(handle, descriptor).pin(handle)
        fd_passing.send(connection, None)
        return
    ref = refs.by_name[handle.name]
    if type(ref.backend) is ShmBackend:
        fd_passing.send(connection, ref.backend.descriptor)
        connection.recv(1)  # The client hangs up once it is a holder.
        ref.unpin(handle.serial)


def _attach(handle: ChannelHandle, received: int) -> ChannelRef:
    """Hold the channel whose descriptor was received, which is closed."""
    try:
        descriptor = reopen(received)
    finally:
        os.close(received)
    with sharing_lock:
        if ref := refs.by_name.get(handle.name):
            os.close(descriptor)
            return ref
        backend = ShmBackend(descriptor, fd_servers.lease)
        backend.join()
        logger.debug("Attached to the shared memory of channel %s.", handle.name)
        return ChannelRef.from_handle(handle, backend)
