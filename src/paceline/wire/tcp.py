"""The socket carrier: gathering writes, and reads straight into the destination."""

import socket
from collections.abc import Sequence

from paceline.wire.stream import Bytes, Stream, private

# A host that answers nothing, not even from its kernel, is given up after about ten seconds.
_KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3}


class SocketStream(Stream):
    carrier = "tcp"

    def __init__(self, line: socket.socket) -> None:
        self.line = private(line)
        line.setblocking(False)
        if line.family != socket.AF_UNIX:
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in _KEEPALIVE.keys() & vars(socket).keys():
                line.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])

    def read(self, into: memoryview) -> int:
        try:
            nbytes = self.line.recv_into(into)
        except BlockingIOError:
            return 0
        if not nbytes:
            raise ConnectionResetError("it closed the connection")
        return nbytes

    def write(self, views: Sequence[Bytes]) -> int:
        try:
            return self.line.sendmsg(views)
        except BlockingIOError:
            return 0

    def fileno(self) -> int:
        return self.line.fileno()

    def close(self) -> None:
        self.line.close()
