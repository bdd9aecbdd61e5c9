"""How a channel's memory reaches another process of this host: as a descriptor, over an abstract Unix socket.

A caller sends a ticket. Alone, that asks for the memory; with a descriptor, it asks us to keep that memory
until the ticket is redeemed. Only a process of the same user is answered.
"""

import contextlib
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator

import msgspec

from paceline.csp.channels.core import refs
from paceline.csp.channels.core.element_types import named
from paceline.csp.channels.core.leases import Lender
from paceline.csp.channels.core.refs import Hold, Ticket
from paceline.csp.channels.shm.attachment import reopen
from paceline.csp.channels.shm.backend import SharedCore
from paceline.shm.peers import is_same_user, receive_with_descriptor
from paceline.wire.handshake import SECONDS
from paceline.wire.stream import private

_MAX_BYTES = 16 << 10


class Door:
    def __init__(self) -> None:
        self.name, self.is_open = secrets.randbits(62) + 1, True
        self._socket = private(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self._socket.bind(_path(self.name))
        self._socket.listen(socket.SOMAXCONN)
        threading.Thread(target=self._serve, name="paceline-channel-door", daemon=True).start()

    def close(self) -> None:
        self.is_open = False
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _serve(self) -> None:
        with self._socket:
            while self.is_open:
                try:
                    line = private(self._socket.accept()[0])
                except OSError:  # Closed, or out of descriptors for now.
                    time.sleep(0.01 * self.is_open)
                    continue
                with line, contextlib.suppress(OSError, KeyError, msgspec.DecodeError):
                    if is_same_user(line):
                        _answer(line)


open_door = Lender(Door)


def fetch(ticket: Ticket) -> Hold | None:
    """Redeem a ticket at whichever of its doors has the channel."""
    for door in ticket.doors:
        with contextlib.suppress(OSError), _knock(door, ticket, []) as descriptors:
            if descriptors:
                return _attach(ticket, descriptors[0])
    return None


def bequeath(ticket: Ticket, core: SharedCore) -> None:
    """Before this process ends, leave an unredeemed ticket's memory with another of its doors."""
    for door in ticket.doors:
        if not core.door or door != core.door.it.name:
            with contextlib.suppress(OSError), _knock(door, ticket, [core.descriptor]):
                return


def _path(name: int) -> str:
    return f"\0paceline-channels-{name:x}"


@contextlib.contextmanager
def _knock(door: int, ticket: Ticket, given: list[int]) -> Iterator[list[int]]:
    with private(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)) as line:
        line.settimeout(SECONDS)
        line.connect(_path(door))
        if not is_same_user(line):
            raise PermissionError
        socket.send_fds(line, [msgspec.msgpack.encode(ticket)], given)
        answer, descriptors = receive_with_descriptor(line, 1)
        if not answer:
            raise ConnectionResetError
        yield descriptors


def _answer(line: socket.socket) -> None:
    line.settimeout(SECONDS)
    message, given = receive_with_descriptor(line, _MAX_BYTES)
    ticket = msgspec.msgpack.decode(message, type=Ticket)
    if given:
        _attach(ticket, given[0]).pin(ticket)
        line.send(b".")
    elif type((hold := refs.known[ticket.name]).core) is SharedCore:
        socket.send_fds(line, [b"."], [hold.core.descriptor])
        line.recv(1)  # The caller hangs up once it is a holder.
        hold.unpin(ticket.number)


def _attach(ticket: Ticket, given: int) -> Hold:
    try:
        own = reopen(given)
    finally:
        os.close(given)
    with refs.lock:
        if hold := refs.known.get(ticket.name):
            os.close(own)
            return hold
        core = SharedCore(own, open_door)
        core.join()
        return Hold(core, ticket.capacity, named(ticket.kinds), ticket.name)
