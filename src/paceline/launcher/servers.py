"""A job's parameter servers: processes on this host that live as long as their line to the launcher."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from typing import NamedTuple

from paceline.cluster.address import LOOPBACK
from paceline.cluster.identity import SERVERS_VARIABLE
from paceline.errors import PacelineError
from paceline.launcher.failures import describe_exit
from paceline.launcher.rendezvous.messages import DEATH, Failure
from paceline.util import imports
from paceline.wire.address import Address, bind
from paceline.wire.stream import private

MAX_SERVERS = 256
_OWNED = "PACELINE_LAUNCH_SERVERS"  # Equal to it where a launcher set it, and not the user.
_PROGRAM = "import paceline.launcher.servers as servers; servers.main()"
_MAX_CAUSE_BYTES = 8192  # The line holds that much unread.
_READY = b"\0"  # What a server writes on its line. Anything else is its failure.


class _Started(NamedTuple):
    address: str
    process: subprocess.Popen
    line: socket.socket


class Servers:
    """They are not pinned: a server is busy when workers wait, so it takes whichever core is idle."""

    def __init__(self) -> None:
        self._started: list[_Started] = []
        self.addresses: list[str] = []  # Of the job's servers: these, until other hosts' are added.

    def start(self, host: str = LOOPBACK) -> None:
        """Start one more. Its port is open at once, long before it answers."""
        line, far_end = socket.socketpair()
        with far_end, bind(Address("", host, 0)) as bound:
            descriptors = bound.fileno(), far_end.fileno()
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *map(str, descriptors)],
                pass_fds=descriptors,
                env={"OMP_NUM_THREADS": "1", **os.environ},
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # After Ctrl-C, workers may still want to save.
            )
            self.addresses.append(str(Address("", host, bound.getsockname()[1])))
            self._started.append(_Started(self.addresses[-1], process, private(line)))

    def environment(self) -> dict[str, str | None]:
        """What workers must set, or unset. Those of a nested job do not get the outer job's servers."""
        if not self.addresses and os.environ.get(SERVERS_VARIABLE) != os.environ.get(_OWNED):
            return {}
        return dict.fromkeys((SERVERS_VARIABLE, _OWNED), ",".join(self.addresses) or None)

    def wait_until_ready(self) -> None:
        """Or until they have ended. A slow start must not count against a client's timeout."""
        for each in self._started:
            each.line.recv(1, socket.MSG_PEEK)

    def have_failed(self) -> bool:
        return any(each.process.poll() is not None for each in self._started)

    def failure(self) -> Failure | None:
        for address, process, line in self._started:
            if process.poll() is not None:
                with line.makefile(errors="replace") as said:
                    cause = said.read().removeprefix(_READY.decode())
                how = f"failed:\n{cause}" if cause else describe_exit(process.returncode)
                return Failure(DEATH, f"server {self.addresses.index(address)} at {address} {how}")
        return None

    def close(self) -> None:
        """They hold nothing that outlasts the job, so there is nothing to wait for."""
        for each in self._started:
            each.process.kill()
        for each in self._started:
            each.process.wait()
            each.line.close()


def main() -> None:
    """What a server's process runs."""
    bound, line = (socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:])
    threading.Thread(target=_follow, args=(line,), name="paceline-launcher", daemon=True).start()
    try:
        with imports.frozen_gc():
            from paceline.store.server.server import Server

        server = Server(Address("", *bound.getsockname()[:2]), bound=bound)
        line.sendall(_READY)
        server.serve()
    except Exception as error:
        cause = str(error) if isinstance(error, PacelineError) else traceback.format_exc().rstrip()
        line.sendall(cause.encode()[-_MAX_CAUSE_BYTES:])
    os._exit(1)


def _follow(line: socket.socket) -> None:
    """End this server when the launcher is gone, even if that was killed."""
    with contextlib.suppress(OSError):
        line.recv(1)
    signal.raise_signal(signal.SIGKILL)
