"""A parameter server in a process of its own, which a test kills and starts again at the same address."""

import resource
import signal
import socket

from paceline.errors import PacelineError
from paceline.store.persistence import journal
from paceline.store.server.server import StoreServer
from paceline.wire.address import Address
from support.ranks import CONTEXT

READING, SERVING = "reading", "serving"


class Killable:
    """A durable server's process, and the port that it has each time it starts."""

    def __init__(self, min_log_bytes=journal.MIN_LOG_BYTES):
        self._claim = socket.socket()  # Keeps others off the port between two servers.
        self._claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._claim.bind(("127.0.0.1", 0))
        self.port = self._claim.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self._min_log_bytes = min_log_bytes
        self._process = None

    def launch(self, folder, max_file_bytes=None):
        """Returns as the server begins to read its directory."""
        self._pipe, theirs = CONTEXT.Pipe(duplex=False)
        arguments = theirs, self.address, folder, self._min_log_bytes, max_file_bytes
        self._process = CONTEXT.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()
        assert self.status() == READING

    def start(self, folder, max_file_bytes=None):
        self.launch(folder, max_file_bytes)
        assert self.status() == SERVING

    def status(self):
        """READING, SERVING, the error that stopped it, or None if it has ended."""
        assert self._pipe.poll(120), "the server hangs"
        try:
            return self._pipe.recv()
        except EOFError:
            return None

    def end(self, how=signal.SIGKILL):
        """Stop the process, and return its last status."""
        if how == signal.SIGKILL:
            self._process.kill()
        else:
            self._process.terminate()
        self._process.join()
        with self._pipe:
            return self.status()

    def close(self):
        if self._process:
            self._process.kill()
            self._process.join()
        self._claim.close()


def _serve(pipe, address, folder, min_log_bytes, max_file_bytes):
    journal.MIN_LOG_BYTES = min_log_bytes
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    try:
        pipe.send(READING)
        server = StoreServer(Address.parse(address), folder)
        signal.signal(signal.SIGTERM, lambda *_: server.stop())
        pipe.send(SERVING)
        server.serve()
    except PacelineError as error:
        pipe.send(str(error))
