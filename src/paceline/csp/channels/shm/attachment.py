"""This process as a holder of a shared channel: its mapping of the memory, and its watch on the others.

A holder has a random id, and locks the byte of the file at that offset through an open file description of
its own. The operating system lifts that lock when the process ends, however it does, and the first holder
to notice reclaims the dead one's records.
"""

import fcntl
import logging
import os
import secrets
import struct
import sys
import time
import weakref
from array import array
from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

from paceline.csp.channels.core.backend import HolderStatus, SharesMemory
from paceline.csp.channels.core.leases import Lease, Resource, sharing_lock
from paceline.csp.channels.core.waiter import CHECK_SECONDS
from paceline.csp.channels.shm import heap, operations
from paceline.csp.channels.shm.entries import kernels
from paceline.csp.channels.shm.operations import NO_TOKEN
from paceline.shm import segment
from paceline.shm.segment import Segment

logger = logging.getLogger(__name__)

_RELEASED = -1  # In place of a holder's descriptor server: it has dropped the channel.
_FORKING = -1  # In place of a holder's process id: a child that has yet to run.
_FLOCK = struct.Struct("hhqqi4x")  # Linux's `struct flock`: type, whence, start, length and process.

# Indices of words in the first page.
_FILE_SIZE = heap.FILE_SIZE // 8
_DEAD_PROCESS = heap.DEAD_PROCESS // 8


class ServesDescriptors(Resource, Protocol):
    """This process's `FdServer`."""

    name: int


class Registration(NamedTuple):
    """What makes a process a holder."""

    descriptor: int  # It holds the lock.
    holder: int
    record: int


class ShmAttachment(SharesMemory):
    """A shared channel's memory, as one process has it.

    Args:
        descriptor: Of the memory, with a file description that nothing else uses. This object closes it.
        lease_fd_server: Gives a lease on the server through which other processes get the descriptor.
        capacity: If the memory is new, the capacity of the channel to make in it.
    """

    def __init__(
        self,
        descriptor: int,
        lease_fd_server: Callable[[], Lease[ServesDescriptors]],
        capacity: int | None = None,
    ) -> None:
        self.descriptor = descriptor
        self._process = os.getpid()
        self._holder = self._record = 0  # Until `join`.
        self._lease_fd_server = lease_fd_server
        self._fd_server: Lease[ServesDescriptors] | None = None
        self._checked_at = 0.0
        self._is_alone = False

        compiled = kernels()
        self._operate_kernel = compiled.operate
        self._send_kernel = compiled.send
        self._receive_kernel = compiled.receive

        self._mappings: list[Segment] = []  # Another thread may still be at work in an older one.
        self._size = 0
        self._map()
        attachments[id(self)] = self
        if capacity is not None:
            compiled.create(self._base, capacity)

    @classmethod
    def create(cls, capacity: int, lease_fd_server: Callable[[], Lease[ServesDescriptors]]) -> Self:
        """An empty channel in new memory."""
        return cls(segment.create(heap.INITIAL_BYTES), lease_fd_server, capacity)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            if self._record and self._process == os.getpid():
                self.release()
                self._operate(operations.RECLAIM)
            os.close(self.descriptor)

    @property
    def fd_server(self) -> int | None:
        """The name of this process's descriptor server, from `join` until `release`."""
        lease = self._fd_server
        return lease.resource.name if lease else None

    def other_fd_servers(self) -> list[int]:
        """The names of the other holders' descriptor servers."""
        return [name for name in self._other_holders().values() if name > 0]

    def notify_all(self) -> None:
        """Make every blocked call poll again, in every process."""
        self._operate(operations.NOTIFY_ALL)

    def check_holders(self, force: bool = False) -> HolderStatus:
        """Reclaim the records of the holders that have ended, and say who is left."""
        now = time.monotonic()
        if force or self._is_alone or now > self._checked_at + CHECK_SECONDS / 2:
            others = self._other_holders()
            for holder in [holder for holder in others if not self._is_alive(holder)]:
                logger.debug("Reclaiming the records of holder %x, whose process has ended.", holder)
                self._operate(operations.RECLAIM, holder=holder)
                self.notify_all()
                del others[holder]
            self._checked_at = now
            self._is_alone = all(fd_server == _RELEASED for fd_server in others.values())
        process = self._words[_DEAD_PROCESS]
        if not process:
            return HolderStatus(self._is_alone, dead=None)
        return HolderStatus(
            self._is_alone, "a forked process" if process == _FORKING else f"process {process}"
        )

    def join(self) -> None:
        """Become a holder."""
        with sharing_lock:
            self._fd_server = lease = self._lease_fd_server()
            if not self._holder:
                _, self._holder, self._record = self._register(self.descriptor)
            self._set_holder(process=self._process, fd_server=lease.resource.name)

    def release(self) -> None:
        """Stop counting as a holder. Values that were received may still keep the memory."""
        if self._record and self._process == os.getpid():
            self._set_holder(process=0, fd_server=_RELEASED)
        self._fd_server = None

    def mark_clean_exit(self) -> None:
        """From now on this process's end is no death."""
        if self._record:
            self._set_holder(process=0, fd_server=0)

    def mark_failed(self) -> None:
        """Count as dead from now on: this process may yet wait for children that wait for it."""
        if self._record:
            self._words[_DEAD_PROCESS] = self._process
            self.release()

    def register_child(self) -> Registration:
        """Before a fork: make the child a holder, so that it is missed even if it is killed at once."""
        return self._register(reopen(self.descriptor))

    def reattach_in_child(self, registration: Registration | None) -> None:
        """After a fork. With no `registration`, the child becomes a holder when it first uses the channel."""
        inherited = self.descriptor
        self._process = os.getpid()
        self._fd_server = None
        self._checked_at = 0.0
        self.descriptor, self._holder, self._record = registration or (reopen(inherited), 0, 0)
        os.close(inherited)  # It would keep the parent's lock after the parent's death.
        self._mappings = []  # `zero_copy.make_private` replaces pages of these.
        self._size = 0
        self._map()
        if registration:
            self.join()

    def _register(self, descriptor: int) -> Registration:
        holder = secrets.randbits(62) + 1
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _byte_lock(holder))
        record = self._operate(operations.ALLOCATE, NO_TOKEN, 0, heap.HOLDERS, _FORKING, holder=holder)
        return Registration(descriptor, holder, record)

    def _set_holder(self, process: int, fd_server: int) -> None:
        self._operate(operations.SET_HOLDER, NO_TOKEN, self._record, process, fd_server)

    def _is_alive(self, holder: int) -> bool:
        lock_type, *_ = _FLOCK.unpack(fcntl.fcntl(self.descriptor, fcntl.F_OFD_GETLK, _byte_lock(holder)))
        return lock_type != fcntl.F_UNLCK

    def _other_holders(self) -> dict[int, int]:
        """The descriptor server of each other holder, by its id."""
        room = 0
        count = 16
        while count > room:
            room = count
            rows = array("q", (0, 0)) * room
            address, _ = rows.buffer_info()
            count = self._operate(operations.LIST_HOLDERS, NO_TOKEN, address, room)
        return {rows[at]: rows[at + 1] for at in range(0, 2 * count, 2) if rows[at] != self._holder}

    def _operate(
        self, opcode: int, token: int = NO_TOKEN, a: int = 0, b: int = 0, c: int = 0, holder: int = 0
    ) -> int:
        """Run one of `operations`, as this holder or on behalf of `holder`."""
        if not (holder or self._holder):
            self.join()
        while True:
            result = self._operate_kernel(
                self._base, self._size, self.descriptor, holder or self._holder, opcode, token, a, b, c
            )
            if result >= 0 or result == operations.DRAINED:
                return result
            if result == operations.NO_MEMORY:
                raise MemoryError(f"A channel's shared memory cannot grow by {a:,} bytes.")
            if self._words[_FILE_SIZE] > self._size:
                self._map()

    def _map(self) -> None:
        """Map the whole file, at its present size."""
        mapping = Segment.take(reopen(self.descriptor))
        self._mappings.append(mapping)
        memory = memoryview(mapping)
        words = memory.cast("q")
        size = len(mapping)
        if size > self._size:
            # No call comes between these lines, so no other thread sees only some of them.
            self._memory = memory
            self._words = words
            self._base = mapping.address
            self._size = size


attachments: "weakref.WeakValueDictionary[int, ShmAttachment]" = weakref.WeakValueDictionary()


def reopen(descriptor: int) -> int:
    """Another descriptor of a file, which shares no lock with the first."""
    return os.open(f"/proc/self/fd/{descriptor}", os.O_RDWR)


def _byte_lock(offset: int) -> bytes:
    return _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0)
