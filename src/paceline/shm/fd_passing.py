"""Passes file descriptors between the processes of one user, over abstract Unix sockets.

An abstract socket has no file to clean up, and no permissions either: any process in the network namespace
can reach it. So `connect` and `accept` check the user at the other end. Reaching such a socket also proves
that two processes can share memory, which their host names cannot.
"""

import os
import socket
import struct

_CREDENTIALS = struct.Struct("iII")  # Linux's `struct ucred`: process, user and group.


def listen(name: str, kind: int = socket.SOCK_SEQPACKET) -> socket.socket:
    """A socket that listens at the abstract address `paceline-<name>`."""
    listener = socket.socket(socket.AF_UNIX, kind)
    try:
        listener.bind(_address(name))
        listener.listen(socket.SOMAXCONN)
    except BaseException:
        listener.close()
        raise
    return listener


def accept(listener: socket.socket) -> socket.socket:
    """The next connection from a process of this user. Those of other users are closed."""
    while True:
        connection, _ = listener.accept()
        if is_same_user(connection):
            return connection
        connection.close()


def connect(name: str, kind: int = socket.SOCK_SEQPACKET, timeout: float | None = None) -> socket.socket:
    """A connection to the socket that `listen(name, kind)` made. `timeout` also bounds its later calls.

    Raises:
        OSError: Nothing listens there, as on another host.
        PermissionError: The listener belongs to another user.
    """
    connection = socket.socket(socket.AF_UNIX, kind)
    try:
        if timeout is not None:
            connection.settimeout(timeout)
        connection.connect(_address(name))
        if not is_same_user(connection):
            raise PermissionError(f"The socket paceline-{name} belongs to another user.")
    except BaseException:
        connection.close()
        raise
    return connection


def is_same_user(connection: socket.socket) -> bool:
    """Whether the process at the other end of a Unix socket runs as this process's user."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return user == os.geteuid()


def send(connection: socket.socket, descriptor: int | None, message: bytes = b".") -> None:
    """Send `message`, which cannot be empty, with a copy of `descriptor` if there is one."""
    socket.send_fds(connection, [message], [] if descriptor is None else [descriptor])


def receive(connection: socket.socket, max_bytes: int = 1) -> tuple[bytes, int | None]:
    """The next message and its descriptor, which no program that this process runs will inherit.

    The message is empty if the other end has closed. The descriptor is None if none was sent, or if this
    process has too many open files.
    """
    message, descriptors, _, _ = socket.recv_fds(connection, max_bytes, 1)
    for descriptor in descriptors:  # `recv_fds` does not pass on its flags, such as MSG_CMSG_CLOEXEC.
        os.set_inheritable(descriptor, False)
    return message, descriptors[0] if descriptors else None


def _address(name: str) -> str:
    return f"\0paceline-{name}"
