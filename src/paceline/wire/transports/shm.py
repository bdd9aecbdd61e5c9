"""The shared-memory carrier: a ring each way.

A sleeper is woken through a Unix socket and not a futex, so that one loop can wait for all carriers at once.
The socket also tells when the peer is gone. Each side has a line of two words: what it waits for, and the
same again while it sleeps.
"""

import contextlib
import functools
import os
import socket
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from paceline.jit.compile import entry, helper, kernel
from paceline.jit.pointers import at, start_of
from paceline.shm import segment
from paceline.shm.atomics import load, swap
from paceline.shm.peers import receive_with_descriptor
from paceline.shm.ring import CONTROL_BYTES, enter_condition, move_piece
from paceline.shm.segment import LINE, Segment
from paceline.shm.wait import spin
from paceline.wire.stream import READS, WRITES, Bytes, Stream

_CAPACITY = 1 << 20
_SIDE, _ASLEEP, _DATA = CONTROL_BYTES, CONTROL_BYTES + LINE, 4096  # Offsets from the ring that a side reads.
_HALF = _DATA + _CAPACITY


class SharedStream(Stream):
    carrier = "shm"

    def __init__(self, line: socket.socket, memory: Segment, side: int) -> None:
        self._line, self._memory, self._has_ended = line, memory, False
        self.rings = self._in, self._out = memory.address + side * _HALF, memory.address + (1 - side) * _HALF
        self._wishes = np.frombuffer(memory, np.int64, 1, side * _HALF + _SIDE).data
        self._move = _entries()[0]
        line.setblocking(False)

    @classmethod
    def offer(cls, line: socket.socket) -> Self:
        descriptor = segment.create(2 * _HALF)
        memory = Segment.take(os.dup(descriptor))
        try:
            socket.send_fds(line, [b"."], [descriptor])
        finally:
            os.close(descriptor)
        return cls(line, memory, 0)

    @classmethod
    def accept(cls, line: socket.socket) -> Self:
        _, descriptors = receive_with_descriptor(line, 1)
        if not descriptors:
            raise ConnectionResetError("its shared memory did not arrive")
        return cls(line, Segment.take(descriptors[0]), 1)

    def read(self, into: memoryview) -> int:
        outcome = self._move(self._in, self._out, into, False)
        if outcome & 1:
            self._wake()
        elif not outcome and self._has_ended:
            raise ConnectionResetError("it closed the connection")
        return outcome >> 1

    def write(self, views: Sequence[Bytes]) -> int:
        if self._has_ended:
            raise BrokenPipeError("it closed the connection")
        total = 0
        for view in views:
            outcome = self._move(self._out, self._out, view, True)
            total += outcome >> 1
            if outcome & 1:
                self._wake()
            if outcome >> 1 < len(view):
                break
        return total

    def fileno(self) -> int:
        return self._line.fileno()

    def want(self, wishes: int) -> int:
        self._wishes[0] = wishes
        return READS

    def woken(self) -> None:
        try:
            self._has_ended = not self._line.recv(4096)
        except BlockingIOError:
            pass
        except OSError:
            self._has_ended = True

    def close(self) -> None:
        self._line.close()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # If the peer is gone, the next poll shows it.
            self._line.send(b".")


class Watch:
    """Waits on several streams' rings, and on a counter of this process's own."""

    def __init__(self, streams: Sequence[Stream], counter: np.ndarray) -> None:
        self._kept = streams, counter, np.zeros(4 * len(streams) + 2, np.int64)
        self._table = np.array([len(streams), counter.ctypes.data, self._kept[2].ctypes.data, 0], np.int64)
        self._table = np.append(self._table, [stream.rings for stream in streams])
        _, find, doze = _entries()
        self.find: Callable[[int, int], int] = functools.partial(find, self._table.ctypes.data)
        self.doze: Callable[[bool], None] = functools.partial(doze, self._table.ctypes.data)


_COUNT, _COUNTER, _PAIRS, _LAST, _RINGS = range(5)  # The words of a watch's table.


@functools.cache
def _entries() -> tuple[Callable[..., int], Callable[..., int], Callable[..., None]]:
    return entry(_move), entry(_find), entry(_doze)


@kernel
def _move(control: int, peer: int, view: memoryview, writes: int) -> int:
    """Twice the bytes moved, plus one if the peer must be woken before more is."""
    address, moved = start_of(view), 0
    while moved < len(view):
        left = len(view) - moved
        nbytes = move_piece(control, control + _DATA, _CAPACITY, address + moved, left, writes != 0, 1)
        if nbytes == 0:
            break
        moved += nbytes
        if load(peer + _ASLEEP) & (READS if writes else WRITES) and swap(peer + _ASLEEP, 0):
            return 2 * moved + 1
    return 2 * moved


@helper
def _enter(pairs: int, index: int, inbound: int, outbound: int) -> int:
    wishes = load(inbound + _SIDE)
    if wishes & READS:
        enter_condition(pairs, index, inbound, _CAPACITY, False)
        index += 1
    if wishes & WRITES:
        enter_condition(pairs, index, outbound, _CAPACITY, True)
        index += 1
    return index


@kernel
def _find(table: int, seen: int, limit: int) -> int:
    """The next stream in turn that can go on; -1 after `limit` ns, or once the counter passes `seen`."""
    words = at(table, np.int64)
    count, pairs, entered = words[_COUNT], words[_PAIRS], 1
    at(pairs, np.int64)[0], at(pairs, np.int64)[1] = words[_COUNTER], seen + 1
    for stream in range(count):
        entered = _enter(pairs, entered, words[_RINGS + 2 * stream], words[_RINGS + 2 * stream + 1])
    if spin(pairs, entered, limit):
        for _ in range(count):
            stream = words[_LAST] = (words[_LAST] + 1) % count
            if spin(pairs, _enter(pairs, 0, words[_RINGS + 2 * stream], words[_RINGS + 2 * stream + 1]), 0):
                return stream
    return -1


@kernel
def _doze(table: int, sleeps: int) -> None:
    words = at(table, np.int64)
    for stream in range(words[_COUNT]):
        own = words[_RINGS + 2 * stream]
        swap(own + _ASLEEP, load(own + _SIDE) if sleeps else 0)
