"""Serves any number of connections, of any carriers, from whichever one thread drives it."""

import contextlib
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from paceline.errors import PacelineError
from paceline.shm.wait import AWAKE_NS
from paceline.wire.stream import READS, private
from paceline.wire.transports.shm import Watch

if TYPE_CHECKING:
    from paceline.wire.connection import Connection

_AWAKE_BESIDE_SOCKETS_NS = 20_000  # A spin on rings is deaf to sockets.
CHECK_SECONDS = 1.0
_TURNS_BETWEEN_POLLS = 16  # Busy rings must not hide another ring's end.


class Loop:
    """`lock` guards the connections and all that their receivers touch. `turn` sleeps without it.

    A thread other than the driver may use a connection while it holds the lock, and must then `kick`.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._process = os.getpid()
        self._connections: dict[int, Connection] = {}
        self._shared: tuple[list[Connection], Watch | None] = [], None
        self._is_all_tcp, self._has_tcp, self._check_at = False, False, 0.0
        self._tasks: deque[Callable[[], object]] = deque()
        self._bell, self._clapper = map(private, socket.socketpair())
        self._clapper.setblocking(False)
        self._poll = select.poll()
        self._poll.register(self._bell, READS)
        self._counter = np.zeros(1, np.int64)
        self._kicks, self._seen, self._turns, self._is_polling = self._counter.data, 0, 0, False

    @property
    def connections(self) -> list["Connection"]:
        return list(self._connections.values())

    def has_unsent(self) -> bool:
        """Whether any connection still has bytes to write."""
        return any(connection.outbox for connection in self.connections)

    def is_forked(self) -> bool:
        return os.getpid() != self._process

    def refuse_fork(self, owner: str) -> None:
        if self.is_forked():
            raise PacelineError(f"This {owner} was made before a fork. Make a new one in this process.")

    def turn(self, timeout: float | None) -> bool:
        """Wait until something can be done, at most `timeout` seconds, and do it. False if nothing could.

        It may return early: TCP connections are checked between turns.
        """
        if self._has_tcp:
            self._check()
            timeout = CHECK_SECONDS if timeout is None else min(timeout, CHECK_SECONDS)
        ready = self._wait(timeout)
        was_kicked, self._seen = self._kicks[0] != self._seen, self._kicks[0]
        with self.lock:
            for connection in ready:
                connection.pump()
            while self._tasks:
                self._tasks.popleft()()
        return was_kicked or bool(ready)

    def kick(self) -> None:
        """From any thread: end the current or next turn's wait."""
        self._kicks[0] += 1
        if self._is_polling:
            with contextlib.suppress(OSError):
                self._clapper.send(b".")

    def soon(self, task: Callable[[], object]) -> None:
        """From any thread: have the driver run `task`."""
        self._tasks.append(task)
        self.kick()

    def close(self) -> None:
        with self.lock:
            for connection in self.connections:
                connection.close()
        self._bell.close()
        self._clapper.close()

    def watch(self, connection: "Connection", events: int) -> None:
        self._poll.register(connection.descriptor, events)
        if connection.descriptor not in self._connections:
            self._connections[connection.descriptor] = connection
            self._list_shared()

    def forget(self, connection: "Connection") -> None:
        self._poll.unregister(connection.descriptor)
        del self._connections[connection.descriptor]
        self._list_shared()

    def _list_shared(self) -> None:
        carriers = {each.stream.carrier for each in self._connections.values()}
        self._is_all_tcp, self._has_tcp = carriers == {"tcp"}, "tcp" in carriers
        shared = [connection for connection in self._connections.values() if connection.stream.rings]
        self._shared = shared, Watch([each.stream for each in shared], self._counter) if shared else None

    def _check(self) -> None:
        if (now := time.monotonic()) >= self._check_at:
            self._check_at = now + CHECK_SECONDS / 2
            with self.lock:
                for connection in self._connections.values():
                    connection.stream.check()

    def _wait(self, timeout: float | None) -> list["Connection"]:
        shared, watch = self._shared
        if watch is None:
            return self._spun(timeout) or self._polled(timeout)
        self._turns += 1
        has_sockets = len(shared) < len(self._connections)
        ready = self._polled(0) if has_sockets or not self._turns % _TURNS_BETWEEN_POLLS else []
        awake = 0 if ready or timeout == 0 else _AWAKE_BESIDE_SOCKETS_NS if has_sockets else AWAKE_NS
        found = watch.find(self._seen, awake)
        if found < 0 and not ready and self._kicks[0] == self._seen:
            watch.doze(True)
            found = watch.find(self._seen, 0)
            ready = self._polled(timeout) if found < 0 else []
            watch.doze(False)
        return [*ready, shared[found]] if found >= 0 else ready

    def _spun(self, timeout: float | None) -> list["Connection"]:
        """Stay awake on sockets as on rings. Not beside gRPC, whose threads need the interpreter."""
        if timeout == 0 or not self._is_all_tcp:
            return []
        until = time.monotonic_ns() + AWAKE_NS
        while not (ready := self._polled(0)) and self._kicks[0] == self._seen and time.monotonic_ns() < until:
            os.sched_yield()
        return ready

    def _polled(self, timeout: float | None) -> list["Connection"]:
        self._is_polling = timeout != 0
        if self._kicks[0] != self._seen:
            timeout = 0
        events = self._poll.poll(None if timeout is None else 1000 * min(max(timeout, 0), 3600))
        self._is_polling = False
        ready = []
        for descriptor, _ in events:
            if connection := self._connections.get(descriptor):
                connection.stream.woken()
                ready.append(connection)
            elif descriptor == self._bell.fileno():
                self._bell.recv(4096)
        return ready
