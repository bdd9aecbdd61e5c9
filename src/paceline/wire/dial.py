"""Opens a stream to a listener, on the best carrier that the address allows."""

import contextlib
import socket

from paceline.shm import peers
from paceline.wire import handshake
from paceline.wire.address import Address
from paceline.wire.secret import secret
from paceline.wire.stream import Stream
from paceline.wire.tcp import SocketStream
from paceline.wire.transports.grpc import calls
from paceline.wire.transports.shm import SharedStream


def dial(address: Address, service: str, seconds: float = handshake.SECONDS, key: bytes = b"") -> Stream:
    """Raises `OSError` if nobody answers, and `Refused` if that is no peer."""
    key = key or secret()
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(contextlib.closing(_open(address, seconds)))
        try:
            door = handshake.respond(stream, key, service, seconds)
        except handshake.Refused as refusal:
            raise handshake.Refused(f"Cannot talk to {address}: {refusal}.") from None
        if door and not address.scheme and (shared := _through_door(door, key, service, seconds)):
            return shared
        stack.pop_all()
        return stream


def _open(address: Address, seconds: float) -> Stream:
    if address.scheme == "grpc":
        return calls.call(address, seconds)
    return SocketStream(socket.create_connection((address.host, address.port), seconds))


def _through_door(door: str, key: bytes, service: str, seconds: float) -> Stream | None:
    """Sharing is proved, never guessed: only a process beside the listener can reach its Unix socket."""
    if not peers.is_enabled():
        return None
    with contextlib.ExitStack() as stack:
        line = stack.enter_context(socket.socket(socket.AF_UNIX))
        if line.connect_ex(f"\0paceline-{door}") or not peers.is_same_user(line):
            return None
        handshake.respond(SocketStream(line), key, service, seconds)
        line.settimeout(seconds)
        stream = SharedStream.accept(line)
        stack.pop_all()
        return stream
