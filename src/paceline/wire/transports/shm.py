"""The shared-memory transport: a ring each way, in one segment.

A sleeper is woken through a Unix socket and not a futex, so that one loop can wait for all transports at
once. The socket also tells when the peer is gone.

Each end has half of the segment: the control words of the ring that it reads; its interest; its interest
again, but only while it sleeps; and that ring's data.
"""

import contextlib
import functools
import os
import socket
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from paceline.jit.compile import entry, helper, kernel
from paceline.jit.pointers import at, start_of
from paceline.shm import fd_passing, segment
from paceline.shm.atomics import load, swap
from paceline.shm.ring import CONTROL_BYTES, enter_condition, move_piece
from paceline.shm.segment import LINE, Segment
from paceline.shm.wait import spin
from paceline.wire.stream import READABLE, WRITABLE, Bytes, Stream

_CAPACITY = 1 << 20

# Offsets in one end's half.
_INTEREST = CONTROL_BYTES
_SLEEPING_INTEREST = CONTROL_BYTES + LINE
_DATA = 4096
_HALF_BYTES = _DATA + _CAPACITY

# The words of a watcher's state: how many streams it has, the addresses of the wake-up count and of its room
# for conditions, and the stream that it found last. Then come the addresses of each stream's two rings.
_STREAMS, _WAKEUPS, _CONDITIONS, _LAST_FOUND, _RINGS = range(5)


class ShmStream(Stream):
    """One end of a pair of rings. The server makes it with `offer`, and the client with `accept`."""

    transport = "shm"

    def __init__(self, sock: socket.socket, memory: Segment, half: int) -> None:
        self._socket = sock
        self._memory = memory
        self._inbound = memory.address + half * _HALF_BYTES
        self._outbound = memory.address + (1 - half) * _HALF_BYTES
        self.rings = (self._inbound, self._outbound)
        self._interest = np.frombuffer(memory, np.int64, count=1, offset=half * _HALF_BYTES + _INTEREST).data
        self._copy = _kernels().copy
        self._is_peer_gone = False
        sock.setblocking(False)

    @classmethod
    def offer(cls, sock: socket.socket) -> Self:
        """Make the segment, and send it over an authenticated Unix socket."""
        descriptor = segment.create(2 * _HALF_BYTES)
        memory = Segment.take(os.dup(descriptor))
        try:
            fd_passing.send(sock, descriptor)
        finally:
            os.close(descriptor)
        return cls(sock, memory, half=0)

    @classmethod
    def accept(cls, sock: socket.socket) -> Self:
        """Map the segment that the other end offers."""
        _, descriptor = fd_passing.receive(sock)
        if descriptor is None:
            raise ConnectionResetError("its shared memory did not arrive")
        return cls(sock, Segment.take(descriptor), half=1)

    def read(self, into: memoryview) -> int:
        """Copy out of the inbound ring."""
        outcome = self._copy(self._inbound, self._outbound, into, False)
        if outcome & 1:
            self._wake_peer()
        elif not outcome and self._is_peer_gone:
            raise ConnectionResetError("it closed the connection")
        return outcome >> 1

    def write(self, views: Sequence[Bytes]) -> int:
        """Copy into the outbound ring."""
        if self._is_peer_gone:
            raise BrokenPipeError("it closed the connection")
        total = 0
        for view in views:
            outcome = self._copy(self._outbound, self._outbound, view, True)
            nbytes = outcome >> 1
            total += nbytes
            if outcome & 1:
                self._wake_peer()
            if nbytes < len(view):
                break
        return total

    def fileno(self) -> int:
        """The descriptor of the Unix socket."""
        return self._socket.fileno()

    def set_interest(self, interest: int) -> int:
        """Publish the interest. Whatever it is, a wake-up comes as a byte to read."""
        self._interest[0] = interest
        return READABLE

    def on_event(self) -> None:
        """Take the wake-up bytes, or note that the socket has ended."""
        try:
            self._is_peer_gone = not self._socket.recv(4096)
        except BlockingIOError:
            pass
        except OSError:
            self._is_peer_gone = True

    def close(self) -> None:
        """Close the socket. The segment goes with its last reference."""
        self._socket.close()

    def _wake_peer(self) -> None:
        with contextlib.suppress(OSError):  # If the peer is gone, the next poll shows it.
            self._socket.send(b".")


class RingWatcher:
    """Waits without a system call on several streams' rings, and on a loop's count of wake-ups.

    Attributes:
        find_ready: `find_ready(wakeups_seen, spin_ns)` is the index of a stream that can go on, or -1.
        set_asleep: `set_asleep(True)` asks the peers for a byte on the socket when a stream can go on.
    """

    def __init__(self, streams: Sequence[Stream], wakeups: np.ndarray) -> None:
        # A condition takes two words. There are up to two for each stream, and one for the wake-ups.
        conditions = np.zeros(2 * (2 * len(streams) + 1), np.int64)
        state = np.zeros(_RINGS + 2 * len(streams), np.int64)
        state[_STREAMS] = len(streams)
        state[_WAKEUPS] = wakeups.ctypes.data
        state[_CONDITIONS] = conditions.ctypes.data
        state[_RINGS:] = [ring for stream in streams for ring in stream.rings]
        self._keep_alive = (streams, wakeups, conditions, state)  # The kernels have only their addresses.
        kernels = _kernels()
        self.find_ready: Callable[[int, int], int] = functools.partial(kernels.find_ready, state.ctypes.data)
        self.set_asleep: Callable[[bool], None] = functools.partial(kernels.set_asleep, state.ctypes.data)


class _Kernels(NamedTuple):
    """The kernels' direct entry points, which skip Numba's dispatcher."""

    copy: Callable[..., int]
    find_ready: Callable[..., int]
    set_asleep: Callable[..., None]


@functools.cache
def _kernels() -> _Kernels:
    return _Kernels(copy=entry(_copy), find_ready=entry(_find_ready), set_asleep=entry(_set_asleep))


@kernel
def _copy(ring: int, peer_half: int, view: memoryview, writes: int) -> int:
    """Copy into or out of a ring. Returns twice the bytes moved, plus one if the peer must be woken."""
    address = start_of(view)
    moved = 0
    while moved < len(view):
        nbytes = move_piece(ring, ring + _DATA, _CAPACITY, address + moved, len(view) - moved, writes != 0, 1)
        if nbytes == 0:
            break
        moved += nbytes
        made_possible = READABLE if writes else WRITABLE
        if load(peer_half + _SLEEPING_INTEREST) & made_possible and swap(peer_half + _SLEEPING_INTEREST, 0):
            return 2 * moved + 1
    return 2 * moved


@helper
def _add_conditions(state: int, stream: int, count: int) -> int:
    """Put the conditions that a stream waits for after the first `count`, and return the new count."""
    words = at(state, np.int64)
    inbound = words[_RINGS + 2 * stream]
    outbound = words[_RINGS + 2 * stream + 1]
    interest = load(inbound + _INTEREST)
    if interest & READABLE:
        enter_condition(words[_CONDITIONS], count, inbound, _CAPACITY, False)
        count += 1
    if interest & WRITABLE:
        enter_condition(words[_CONDITIONS], count, outbound, _CAPACITY, True)
        count += 1
    return count


@kernel
def _find_ready(state: int, wakeups_seen: int, spin_ns: int) -> int:
    """The next stream, round robin, that can go on. -1 after `spin_ns`, or once there is a new wake-up."""
    words = at(state, np.int64)
    streams = words[_STREAMS]
    conditions = words[_CONDITIONS]
    first_condition = at(conditions, np.int64)
    first_condition[0] = words[_WAKEUPS]
    first_condition[1] = wakeups_seen + 1
    count = 1
    for stream in range(streams):
        count = _add_conditions(state, stream, count)
    if spin(conditions, count, spin_ns):
        for _ in range(streams):
            stream = (words[_LAST_FOUND] + 1) % streams
            words[_LAST_FOUND] = stream
            if spin(conditions, _add_conditions(state, stream, 0), 0):
                return stream
    return -1


@kernel
def _set_asleep(state: int, is_asleep: int) -> None:
    words = at(state, np.int64)
    for stream in range(words[_STREAMS]):
        own_half = words[_RINGS + 2 * stream]
        swap(own_half + _SLEEPING_INTEREST, load(own_half + _INTEREST) if is_asleep else 0)
