"""The TCP transport: gathering writes, reads straight into the destination, and a check for silent hosts."""

import contextlib
import errno
import socket
import struct
import sys
from collections.abc import Sequence

from paceline.wire.stream import Bytes, Stream, close_on_fork

# A host that answers nothing, not even from its kernel, is given up after about ten seconds. Keepalive does
# that only while nothing waits to be acknowledged; then Linux tries for a quarter of an hour. Its remedy,
# TCP_USER_TIMEOUT, also drops a live peer that is slow to read. Hence `check_liveness`.
SILENT_SECONDS = 10
_KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3}
_MIN_PROBES = 3
_TCP_RTO_MAX_MS = 44  # Since Linux 6.15. Without it, probes of a full window grow two minutes apart.
_MAX_PROBE_GAP_MS = 2000
# Of Linux's `struct tcp_info`: retransmits, probes, last_data_sent, last_data_recv and last_ack_recv.
_TCP_INFO = struct.Struct("2xBB40xI4xII")
_UNREACHABLE = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN)


def is_silence(cause: BaseException) -> bool:
    """Whether a connection ended for want of any answer, and not because its peer hung up."""
    return isinstance(cause, TimeoutError) or getattr(cause, "errno", None) in _UNREACHABLE


class SocketStream(Stream):
    """A stream on a connected socket: TCP, or a Unix socket for the handshake before shared memory."""

    transport = "tcp"

    def __init__(self, sock: socket.socket) -> None:
        self.socket = close_on_fork(sock)
        self._has_vanished = False
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            _configure(sock)

    def read(self, into: memoryview) -> int:
        """Receive what has come."""
        try:
            nbytes = self.socket.recv_into(into)
        except BlockingIOError:
            return 0
        if not nbytes:
            if self._has_vanished:
                raise TimeoutError(f"its host answered nothing for {SILENT_SECONDS:g} s")
            raise ConnectionResetError("it closed the connection")
        return nbytes

    def write(self, views: Sequence[Bytes]) -> int:
        """Send what fits, in one system call."""
        try:
            return self.socket.sendmsg(views)
        except BlockingIOError:
            return 0

    def fileno(self) -> int:
        """The socket's descriptor."""
        return self.socket.fileno()

    def check_liveness(self) -> None:
        """Shut the socket down if the kernel's probes or retransmissions have long had no answer."""
        if sys.platform != "linux":
            return
        with contextlib.suppress(OSError):  # It has ended already, and a poll shows that.
            info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            retransmits, probes, ms_since_sent, ms_since_data, ms_since_ack = _TCP_INFO.unpack(info)
            ms_since_answer = min(ms_since_data, ms_since_ack)
            is_ignored = probes >= _MIN_PROBES or (retransmits and ms_since_sent < ms_since_answer)
            if is_ignored and ms_since_answer >= 1000 * SILENT_SECONDS:
                self._has_vanished = True
                self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Close the socket."""
        self.socket.close()


def _configure(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, _MAX_PROBE_GAP_MS)
