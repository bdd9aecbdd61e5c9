"""`Loop`: an event loop that serves connections of any transports, from whichever thread drives it.

It is not asyncio's, because it spins on rings in shared memory, and lets a waiting caller run it.
"""

import contextlib
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from paceline.errors import PacelineError
from paceline.shm.wait import AWAKE_NS
from paceline.wire.connection import Connection
from paceline.wire.stream import READABLE, close_on_fork
from paceline.wire.transports.shm import RingWatcher

LIVENESS_SECONDS = 1.0  # At most this long passes between checks of the TCP connections.
_AWAKE_BESIDE_SOCKETS_NS = 20_000  # A spin on rings does not see sockets, so it must be short.
_ITERATIONS_BETWEEN_POLLS = 16  # Only a poll shows that a ring's peer is gone, and busy rings need none.
_MAX_POLL_SECONDS = 3600


class Loop:
    """A set of connections and a queue of tasks. One thread at a time drives it, by calling `run_once`.

    Attributes:
        lock: Guards the connections and all that their handlers touch. The driver sleeps without it. Another
            thread may use a connection while it holds the lock, and must then call `wake`.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._pid = os.getpid()
        self._tasks: deque[Callable[[], object]] = deque()
        self._connections: dict[int, Connection] = {}  # By descriptor.
        # One attribute, so that a driver without the lock never pairs a list with another list's watcher.
        self._rings: tuple[list[Connection], RingWatcher | None] = [], None
        self._has_tcp = False
        self._is_all_tcp = False
        self._next_liveness_check = 0.0
        self._iterations = 0

        # A wake-up is a count for a driver that spins, and also a byte for one that sleeps in `poll`.
        self._wakeup_array = np.zeros(1, np.int64)
        self._wakeups = self._wakeup_array.data  # A memoryview is quicker to index.
        self._wakeups_seen = 0
        self._wakeup_reader, self._wakeup_writer = map(close_on_fork, socket.socketpair())
        self._wakeup_writer.setblocking(False)
        self._is_polling = False
        self._poller = select.poll()
        self._poller.register(self._wakeup_reader, READABLE)

    @property
    def connections(self) -> list[Connection]:
        """The open connections."""
        return list(self._connections.values())

    def has_unsent(self) -> bool:
        """Whether any connection still has bytes to write."""
        return any(connection.outbox for connection in self.connections)

    def is_forked(self) -> bool:
        """Whether this process is a forked child of the one that made the loop."""
        return os.getpid() != self._pid

    def refuse_fork(self, owner: str) -> None:
        """Raise a `PacelineError` in a forked child. `owner` is what users call the loop's owner."""
        if self.is_forked():
            raise PacelineError(f"This {owner} was made before a fork. Make a new one in this process.")

    def run_once(self, timeout: float | None) -> bool:
        """Run one iteration: wait at most `timeout` seconds for something to do, and do it.

        It may return early, since TCP connections are checked between iterations.

        Returns:
            Whether a connection was ready or the loop was woken.
        """
        if self._has_tcp:
            self._check_liveness()
            timeout = LIVENESS_SECONDS if timeout is None else min(timeout, LIVENESS_SECONDS)
        ready = self._wait(timeout)
        was_woken = self._wakeups[0] != self._wakeups_seen
        self._wakeups_seen = self._wakeups[0]
        with self.lock:
            for connection in ready:
                connection.process()
            while self._tasks:
                self._tasks.popleft()()
        return was_woken or bool(ready)

    def wake(self) -> None:
        """End the wait of the current or the next iteration, from any thread."""
        self._wakeups[0] += 1
        if self._is_polling:
            with contextlib.suppress(OSError):
                self._wakeup_writer.send(b".")

    def call_soon(self, task: Callable[[], object]) -> None:
        """Have the driver run `task` under the lock. Any thread may call this."""
        self._tasks.append(task)
        self.wake()

    def close(self) -> None:
        """Close all connections, without telling their handlers. No thread may be driving the loop."""
        with self.lock:
            for connection in self.connections:
                connection.close()
        self._wakeup_reader.close()
        self._wakeup_writer.close()

    def register(self, connection: Connection, events: int) -> None:
        """Start to serve a connection, or change the events that it waits for."""
        self._poller.register(connection.descriptor, events)
        if connection.descriptor not in self._connections:
            self._connections[connection.descriptor] = connection
            self._classify_connections()

    def unregister(self, connection: Connection) -> None:
        """Stop serving a connection."""
        self._poller.unregister(connection.descriptor)
        del self._connections[connection.descriptor]
        self._classify_connections()

    def _classify_connections(self) -> None:
        """Note which transports are in use, since that decides how to wait."""
        connections = self._connections.values()
        transports = {connection.stream.transport for connection in connections}
        self._has_tcp = "tcp" in transports
        self._is_all_tcp = transports == {"tcp"}
        in_shm = [connection for connection in connections if connection.stream.rings]
        streams = [connection.stream for connection in in_shm]
        watcher = RingWatcher(streams, self._wakeup_array) if streams else None
        self._rings = in_shm, watcher

    def _check_liveness(self) -> None:
        now = time.monotonic()
        if now >= self._next_liveness_check:
            self._next_liveness_check = now + LIVENESS_SECONDS / 2
            with self.lock:
                for connection in self._connections.values():
                    connection.stream.check_liveness()

    def _wait(self, timeout: float | None) -> list[Connection]:
        """The connections that can go on. Spins first, and then sleeps in a poll."""
        in_shm, watcher = self._rings
        if watcher is None:
            return self._spin_on_sockets(timeout) or self._poll(timeout)

        self._iterations += 1
        has_sockets = len(in_shm) < len(self._connections)
        ready = self._poll(0) if has_sockets or not self._iterations % _ITERATIONS_BETWEEN_POLLS else []
        if ready or timeout == 0:
            spin_ns = 0
        elif has_sockets:
            spin_ns = _AWAKE_BESIDE_SOCKETS_NS
        else:
            spin_ns = AWAKE_NS
        index = watcher.find_ready(self._wakeups_seen, spin_ns)

        if index < 0 and not ready and self._wakeups[0] == self._wakeups_seen:
            watcher.set_asleep(True)
            index = watcher.find_ready(self._wakeups_seen, 0)  # A peer may have written just before that.
            if index < 0:
                ready = self._poll(timeout)
            watcher.set_asleep(False)
        return [*ready, in_shm[index]] if index >= 0 else ready

    def _spin_on_sockets(self, timeout: float | None) -> list[Connection]:
        """Stay awake on sockets as on rings. Not beside gRPC, whose threads need the interpreter."""
        if timeout == 0 or not self._is_all_tcp:
            return []
        until = time.monotonic_ns() + AWAKE_NS
        while True:
            ready = self._poll(0)
            if ready or self._wakeups[0] != self._wakeups_seen or time.monotonic_ns() >= until:
                return ready
            os.sched_yield()

    def _poll(self, timeout: float | None) -> list[Connection]:
        self._is_polling = timeout != 0  # Set before the count is read. `wake` does the reverse.
        if self._wakeups[0] != self._wakeups_seen:
            timeout = 0
        milliseconds = None if timeout is None else 1000 * min(max(timeout, 0), _MAX_POLL_SECONDS)
        events = self._poller.poll(milliseconds)
        self._is_polling = False
        ready = []
        for descriptor, _ in events:
            if connection := self._connections.get(descriptor):
                connection.stream.on_event()
                ready.append(connection)
            elif descriptor == self._wakeup_reader.fileno():
                self._wakeup_reader.recv(4096)
        return ready
