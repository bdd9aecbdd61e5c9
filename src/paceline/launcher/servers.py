"""The parameter servers that a launcher starts on its own host, and what each of their processes runs."""

import logging
import os
import socket
import subprocess
import threading
import traceback

from paceline.cluster.address import LOOPBACK
from paceline.cluster.identity import SERVERS_VARIABLE
from paceline.errors import PacelineError
from paceline.launcher.child import ChildProcess, ControlChannel, LauncherConnection
from paceline.launcher.failures import describe_exit
from paceline.launcher.rendezvous.messages import FailureKind, JobFailure
from paceline.util import imports
from paceline.wire.address import Address, bind

logger = logging.getLogger(__name__)

# Equal to `PACELINE_SERVERS` where a launcher has set that, and not the user.
_LAUNCHED_SERVERS_VARIABLE = "PACELINE_LAUNCH_SERVERS"


class Servers:
    """This host's parameter servers in one attempt.

    They are not pinned: a server is busy when workers wait, so it takes whichever core is idle. No signal is
    passed on to them, since after Ctrl-C workers may still want to save.

    Attributes:
        job_addresses: The addresses of all hosts' servers. They are this host's, until they are replaced.
    """

    def __init__(self) -> None:
        self.job_addresses: list[str] = []
        self._servers: list[_ServerProcess] = []

    @property
    def addresses(self) -> list[str]:
        """The addresses of this host's servers."""
        return [server.address for server in self._servers]

    def start(self, host: str = LOOPBACK) -> None:
        """Start one more, on a free port of `host`. The port is open at once, long before it answers."""
        with bind(Address("", host, 0)) as listener:
            server = _ServerProcess(host, listener)
        self._servers.append(server)
        self.job_addresses.append(server.address)
        logger.debug("Started a server at %s as process %d.", server.address, server.process.pid)

    def environment(self) -> dict[str, str | None]:
        """The variables that lead workers to the job's servers. Those that are None must be unset.

        In a job without servers, the ones that the user has named stay. Those of an outer job do not.
        """
        is_users_choice = os.environ.get(SERVERS_VARIABLE) != os.environ.get(_LAUNCHED_SERVERS_VARIABLE)
        if is_users_choice and not self.job_addresses:
            return {}
        addresses = ",".join(self.job_addresses) or None
        return {SERVERS_VARIABLE: addresses, _LAUNCHED_SERVERS_VARIABLE: addresses}

    def wait_until_ready(self, timeout: float | None = None) -> bool:
        """Wait until each server answers or has ended, so that no client's timeout pays for a slow start.

        Returns:
            False if one of them is still starting after `timeout` seconds.
        """
        return all(server.is_past_start.wait(timeout) for server in self._servers)

    def have_failed(self) -> bool:
        """Whether any server has ended. None does so by itself."""
        return any(server.process.poll() is not None for server in self._servers)

    def failure(self) -> JobFailure | None:
        """The failure of the first server that has ended, if any has."""
        for server in self._servers:
            code = server.process.poll()
            if code is not None:
                server.disconnect()  # Now its last message has been read.
                how = f"failed:\n{server.error}" if server.error else describe_exit(code)
                number = self.job_addresses.index(server.address)
                return JobFailure(FailureKind.DEATH, f"server {number} at {server.address} {how}")
        return None

    def close(self) -> None:
        """Kill the servers. They hold nothing that outlasts the job, so they get no time to save."""
        for server in self._servers:
            server.process.kill()
        for server in self._servers:
            server.process.wait()
            server.disconnect()


class _ServerProcess(ChildProcess):
    """One server. `main` is the other side of its messages."""

    def __init__(self, host: str, listener: socket.socket) -> None:
        self.address = str(Address("", host, listener.getsockname()[1]))
        self.is_past_start = threading.Event()
        self.error: str | None = None
        self._listener_fd = listener.fileno()
        environment = {"OMP_NUM_THREADS": "1", **os.environ}
        super().__init__(__name__, environment, pass_fds=[self._listener_fd], stdin=subprocess.DEVNULL)

    def communicate(self, channel: ControlChannel) -> None:
        """Tell the server its socket. It answers None once it is ready, and with the cause if it fails."""
        try:
            channel.send(self._listener_fd)
            self.error = channel.recv()
        finally:
            self.is_past_start.set()
        self.error = channel.recv()


def main() -> None:
    """Serve on the socket that this process has inherited, until it is killed."""
    launcher = LauncherConnection.open()
    listener = socket.socket(fileno=launcher.recv())
    launcher.exit_with_launcher()
    try:
        with imports.frozen_gc():
            from paceline.store.server.server import StoreServer

        host, port, *_ = listener.getsockname()
        server = StoreServer(Address("", host, port), bound=listener)
        launcher.send(None)
        server.serve()
    except PacelineError as error:
        launcher.send(str(error))
    except Exception:
        launcher.send(traceback.format_exc().rstrip())
    os._exit(1)
