"""The launcher's private line to its workers: orders go out, reports come back."""

import contextlib
import os
import secrets
import socket
import threading
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from paceline.cluster.address import LOOPBACK
from paceline.launcher.worker_main import KEY_VARIABLE, Orders, Report


class Desk:
    """Listens on loopback. Nothing is sent or unpickled until a caller has proved that it knows the key."""

    def __init__(self, orders: Orders, wait_for_servers: Callable[[], None]) -> None:
        self.reports: dict[int, Report] = {}
        self._orders, self._wait_for_servers = orders, wait_for_servers
        # Torchelastic's workers inherit the environment, which only this user can read.
        self._key = bytes.fromhex(os.environ.setdefault(KEY_VARIABLE, secrets.token_hex(32)))
        self._listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
        self.port: int = self._listener.getsockname()[1]
        self._calls: list[tuple[socket.socket, threading.Thread]] = []
        self._greeter = threading.Thread(target=self._greet, name="paceline-desk", daemon=True)
        self._greeter.start()

    def close(self) -> None:
        """Read the reports still on their way, and hang up, which ends any worker that is left."""
        self._listener.shutdown(socket.SHUT_RDWR)
        self._greeter.join()
        self._listener.close()
        for line, clerk in self._calls:
            with line, contextlib.suppress(OSError):
                line.shutdown(socket.SHUT_RD)
                clerk.join()

    def _greet(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                line, _ = self._listener.accept()
                line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                clerk = threading.Thread(target=self._attend, args=(line,), name="paceline-desk", daemon=True)
                self._calls.append((line, clerk))
                clerk.start()

    def _attend(self, line: socket.socket) -> None:
        with (
            Connection(os.dup(line.fileno())) as worker,
            contextlib.suppress(OSError, EOFError, AuthenticationError),
        ):
            deliver_challenge(worker, self._key)
            answer_challenge(worker, self._key)
            rank = worker.recv()
            worker.send(self._orders)
            self._wait_for_servers()
            worker.send(None)
            self.reports[rank] = worker.recv()
            worker.send(None)
