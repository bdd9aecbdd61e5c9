"""This process as a holder of a shared channel: its mapping of the memory, and its watch on the others.

Each holder locks one byte of the file through a description of its own. The kernel lifts that lock when the
process ends, however it does, and whoever notices sweeps its records away.
"""

import fcntl
import os
import secrets
import struct
import sys
import time
import weakref
from array import array
from collections.abc import Callable
from typing import Any, Self

from paceline.csp.channels.core import refs
from paceline.csp.channels.core.waiter import NAP_SECONDS
from paceline.csp.channels.shm import heap
from paceline.csp.channels.shm import operations as do
from paceline.csp.channels.shm.entries import kernels
from paceline.shm import segment
from paceline.shm.segment import Segment

_RETIRED = -1  # In place of a door.
_LOCK = struct.Struct("hhqqi4x")
_SIZE, _DEAD = heap.SIZE // 8, heap.DEAD // 8

Membership = tuple[int, int, int]  # A descriptor, the holder whose byte it locks, and that holder's record.


class Holder:
    """`open_door` gives this process's door, which is open for as long as anything refers to it."""

    def __init__(self, descriptor: int, open_door: Callable[[], Any], capacity: int | None = None) -> None:
        self.descriptor, self._process, self._open_door = descriptor, os.getpid(), open_door
        self._holder = self._record = self._size = 0
        self._mappings: list[Segment] = []  # Another thread may still be at work in an older one.
        self._surveyed, self._is_alone = 0.0, False
        self.door: Any = None
        self._operate, self._send, self._receive = kernels()[:3]
        self._map()
        every[id(self)] = self
        if capacity is not None:
            kernels().create(self._base, capacity)

    @classmethod
    def create(cls, capacity: int, open_door: Callable[[], Any]) -> Self:
        return cls(segment.create(heap.FIRST_BYTES), open_door, capacity)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            if self._record and self._process == os.getpid():
                self.retire()
                self._do(do.SWEEP)
            os.close(self.descriptor)

    def stir(self) -> None:
        self._do(do.STIR)

    def survey(self, at_once: bool = False) -> tuple[bool, str | None]:
        """Sweep away the holders that have ended. Whether none is left but this one, and who died."""
        if (now := time.monotonic()) > self._surveyed + NAP_SECONDS / 2 or at_once or self._is_alone:
            others = self._others()
            for holder in [holder for holder in others if not self._is_alive(holder)]:
                self._do(do.SWEEP, holder=holder)
                self.stir()
                del others[holder]
            self._surveyed, self._is_alone = now, all(door == _RETIRED for door in others.values())
        dead = self._words[_DEAD]
        return self._is_alone, None if not dead else f"process {dead}" if dead > 0 else "a forked process"

    def doors(self) -> list[int]:
        """Those of the other holders."""
        return [door for door in self._others().values() if door > 0]

    def join(self) -> None:
        """Become a holder."""
        with refs.lock:
            self.door = self._open_door()
            if not self._holder:
                self._holder, self._record = self._enrol(self.descriptor)
            self._do(do.DESCRIBE, 0, self._record, self._process, self.door.it.name)

    def say_farewell(self) -> None:
        """From now on this process's end is no death."""
        if self._record:
            self._do(do.DESCRIBE, 0, self._record)

    def admit_failure(self) -> None:
        """Count as dead from now on: this process may yet wait for children that wait for it."""
        if self._record:
            self._words[_DEAD] = self._process
            self.retire()

    def retire(self) -> None:
        """The channel is no longer held here, although values that were received may keep its memory."""
        if self._record and self._process == os.getpid():
            self._do(do.DESCRIBE, 0, self._record, 0, _RETIRED)
        self.door = None

    def enrol_child(self) -> Membership:
        """Before a fork, so that even a child that is killed at once was a holder."""
        descriptor = reopen(self.descriptor)
        return descriptor, *self._enrol(descriptor)

    def inherit(self, membership: Membership | None) -> None:
        """In a forked child. With no `membership` it becomes a holder when it first uses the channel."""
        inherited, self._process, self.door, self._surveyed = self.descriptor, os.getpid(), None, 0.0
        self.descriptor, self._holder, self._record = membership or (reopen(self.descriptor), 0, 0)
        os.close(inherited)
        self._mappings, self._size = [], 0  # See `keeping`.
        self._map()
        if membership:
            self.join()

    def _enrol(self, descriptor: int) -> tuple[int, int]:
        holder = secrets.randbits(62) + 1
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _LOCK.pack(fcntl.F_WRLCK, 0, holder, 1, 0))
        return holder, self._do(do.ALLOCATE, 0, 0, heap.HOLDERS, -1, holder)

    def _is_alive(self, holder: int) -> bool:
        found = fcntl.fcntl(self.descriptor, fcntl.F_OFD_GETLK, _LOCK.pack(fcntl.F_WRLCK, 0, holder, 1, 0))
        return _LOCK.unpack(found)[0] != fcntl.F_UNLCK

    def _others(self) -> dict[int, int]:
        room, count = 0, 16
        while count > room:
            room, rows = count, array("q", bytes(16 * count))
            count = self._do(do.LIST, 0, rows.buffer_info()[0], room)
        return {rows[at]: rows[at + 1] for at in range(0, 2 * count, 2) if rows[at] != self._holder}

    def _do(self, verb: int, token: int = 0, a: int = 0, b: int = 0, c: int = 0, holder: int = 0) -> int:
        if not (holder or self._holder):
            self.join()
        while True:
            outcome = self._operate(
                self._base, self._size, self.descriptor, holder or self._holder, verb, token, a, b, c
            )
            if outcome >= 0 or outcome == do.DRAINED:
                return outcome
            if outcome == do.NO_MEMORY:
                raise MemoryError(f"A channel's shared memory cannot grow by {a:,} bytes.")
            if self._words[_SIZE] > self._size:
                self._map()

    def _map(self) -> None:
        self._mappings.append(mapping := Segment.take(reopen(self.descriptor)))
        memory, size = memoryview(mapping), len(mapping)
        words = memory.cast("q")
        if size > self._size:
            self._memory, self._words, self._base, self._size = memory, words, mapping.address, size


every: "weakref.WeakValueDictionary[int, Holder]" = weakref.WeakValueDictionary()


def reopen(descriptor: int) -> int:
    """Another descriptor of a file, which shares no lock with the first."""
    return os.open(f"/proc/self/fd/{descriptor}", os.O_RDWR)
