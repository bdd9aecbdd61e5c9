"""A launcher's child process, be it a worker or a server, and the control channel between the two.

The channel is a socket pair that the child inherits. Nothing listens, so no other process can connect, and
messages can safely be pickles. The child kills itself when the channel closes, so it cannot outlive its
launcher, even one that was killed.
"""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from paceline.util.threads import start_daemon
from paceline.wire.stream import close_on_fork

_LENGTH_BYTES = 8
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # The program may have made that signal fatal.
# It binds no name in `__main__`, where the user's script will run.
_ENTRY_POINT = "__import__('importlib').import_module({module!r}).main()"


class ControlChannel:
    """One end of a control channel. Its calls block, and raise `OSError` once the other end has gone."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        end.set_inheritable(False)
        self._socket = close_on_fork(end)

    def send(self, message: object) -> None:
        """Send one picklable message."""
        pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._socket.sendall(len(pickled).to_bytes(_LENGTH_BYTES, "little"), _NO_SIGPIPE)
        self._socket.sendall(pickled, _NO_SIGPIPE)

    def recv(self) -> Any:
        """The next message."""
        length = int.from_bytes(self._read(_LENGTH_BYTES), "little")
        return pickle.loads(self._read(length))

    def shutdown(self) -> None:
        """End the channel for both sides. What has been sent to this end can still be received."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Release the socket."""
        self._socket.close()

    def _read(self, nbytes: int) -> bytearray:
        buffer = bytearray(nbytes)
        unfilled = memoryview(buffer)
        while unfilled:
            count = self._socket.recv_into(unfilled)
            if not count:
                raise ConnectionResetError("the control channel has closed")
            unfilled = unfilled[count:]
        return buffer


class ChildProcess:
    """The launcher's side of one child. A subclass implements `communicate`, which runs on its own thread.

    The child leads a new session. So a terminal's Ctrl-C reaches only the launcher, which decides whom to
    pass it to, and a signal to the child's process group also reaches its data loaders' workers.

    Args:
        module: The module whose `main()` the child runs. That calls `LauncherConnection.open`.
        environment: All of the child's variables.
        pass_fds: More descriptors for it to inherit.
        stdin: As for `subprocess.Popen`.
        stdout: Likewise.
    """

    def __init__(
        self,
        module: str,
        environment: Mapping[str, str],
        *,
        pass_fds: Sequence[int] = (),
        stdin: int | None = None,
        stdout: int | None = None,
    ) -> None:
        own_end, child_end = socket.socketpair()
        self._channel = ControlChannel(own_end)
        with child_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _ENTRY_POINT.format(module=module), str(child_end.fileno())],
                env=environment,
                pass_fds=[child_end.fileno(), *pass_fds],
                stdin=stdin,
                stdout=stdout,
                start_new_session=True,
            )
        self._thread = start_daemon(self._communicate_until_closed, "child")

    def communicate(self, channel: ControlChannel) -> None:
        """Exchange this kind of child's messages. The `OSError` of a closed channel ends that quietly."""
        raise NotImplementedError

    def signal_group(self, number: int) -> None:
        """Send a signal to the child and to its own children, if any of them are left."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def disconnect(self) -> None:
        """Let `communicate` read what the child has sent, and close the channel. A living child then ends."""
        self._channel.shutdown()
        self._thread.join()
        self._channel.close()

    def _communicate_until_closed(self) -> None:
        with contextlib.suppress(OSError):
            self.communicate(self._channel)


class LauncherConnection(ControlChannel):
    """A child's end of its control channel. If the launcher has gone, any call kills the child's group."""

    @classmethod
    def open(cls) -> "LauncherConnection":
        """The channel that this process inherited."""
        return cls(socket.socket(fileno=int(sys.argv[1])))

    def send(self, message: object) -> None:
        """Send one picklable message."""
        try:
            super().send(message)
        except OSError:
            os.killpg(0, signal.SIGKILL)

    def recv(self) -> Any:
        """The next message."""
        try:
            return super().recv()
        except OSError:
            os.killpg(0, signal.SIGKILL)

    def exit_with_launcher(self) -> None:
        """From now on, watch for the launcher's end in the background. Call it after the last `recv`."""
        start_daemon(self.recv, "launcher")
