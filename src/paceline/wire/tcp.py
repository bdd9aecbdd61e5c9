"""The socket carrier: gathering writes, and reads straight into the destination."""

import contextlib
import errno
import socket
import struct
import sys
from collections.abc import Sequence

from paceline.wire.stream import Bytes, Stream, private

# A host that answers nothing, not even from its kernel, is given up after about ten seconds. Keepalive does
# that only while nothing waits to be acknowledged; then Linux tries for a quarter of an hour. Its remedy,
# TCP_USER_TIMEOUT, also drops a live peer that is slow to read. Hence `check`.
SILENT_SECONDS = 10
_KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3}
_MIN_PROBES = 3
_TCP_RTO_MAX_MS = 44  # Since Linux 6.15. Without it, probes of a full window grow two minutes apart.
_TCP_INFO = struct.Struct("2xBB40xI4xII")  # retransmits, probes; last_data_sent, _data_recv and _ack_recv.


def is_silence(cause: BaseException) -> bool:
    """Whether a connection ended for want of any answer, and not because its peer hung up."""
    unreachable = errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN
    return isinstance(cause, TimeoutError) or getattr(cause, "errno", None) in unreachable


class SocketStream(Stream):
    carrier = "tcp"

    def __init__(self, line: socket.socket) -> None:
        self.line = private(line)
        self._has_vanished = False
        line.setblocking(False)
        if line.family != socket.AF_UNIX:
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in _KEEPALIVE.keys() & vars(socket).keys():
                line.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
            if sys.platform == "linux":
                with contextlib.suppress(OSError):
                    line.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, 2000)

    def read(self, into: memoryview) -> int:
        try:
            nbytes = self.line.recv_into(into)
        except BlockingIOError:
            return 0
        if not nbytes:
            if self._has_vanished:
                raise TimeoutError(f"its host answered nothing for {SILENT_SECONDS:g} s")
            raise ConnectionResetError("it closed the connection")
        return nbytes

    def write(self, views: Sequence[Bytes]) -> int:
        try:
            return self.line.sendmsg(views)
        except BlockingIOError:
            return 0

    def fileno(self) -> int:
        return self.line.fileno()

    def check(self) -> None:
        if sys.platform != "linux":
            return
        with contextlib.suppress(OSError):  # It has ended already, and a poll shows that.
            info = self.line.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            retransmits, probes, since_sent, *since_heard = _TCP_INFO.unpack(info)
            since_answer = min(since_heard)
            is_ignored = probes >= _MIN_PROBES or (retransmits and since_sent < since_answer)
            if is_ignored and since_answer >= 1000 * SILENT_SECONDS:
                self._has_vanished = True
                self.line.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.line.close()
