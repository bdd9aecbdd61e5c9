"""Shares a socket or a thread among this process's channels, and closes it once none of them uses it."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

sharing_lock = threading.RLock()  # Held around each change to where channels live. A fork waits for it.


class Resource(Protocol):
    """A server or a connection that can be leased."""

    @property
    def is_open(self) -> bool:
        """Whether it still works. If not, the next lease gets a new one."""

    def close(self) -> None:
        """Stop it, without waiting: the garbage collector calls this, in any thread at any moment."""


Leased = TypeVar("Leased", bound=Resource, covariant=True)


class Lease(Generic[Leased]):
    """Keeps `resource` open for as long as anything refers to the lease.

    The resource's own thread refers to the resource, so that alone would never be collected.
    """

    def __init__(self, resource: Leased) -> None:
        self.resource = resource
        weakref.finalize(self, _close, resource, os.getpid()).atexit = False


class LeasePool(Generic[Leased]):
    """Gives the same lease on `make(*key)` to all in this process who ask with that key."""

    def __init__(self, make: Callable[..., Leased]) -> None:
        self._make = make
        self._leases: weakref.WeakValueDictionary[Any, Lease[Leased]] = weakref.WeakValueDictionary()

    def lease(self, *key: Any) -> Lease[Leased]:
        """The current lease for `key`, or one on a new resource. A forked child gets its own."""
        with sharing_lock:
            lease = self._leases.get((os.getpid(), key))
            if lease is None or not lease.resource.is_open:
                lease = self._leases[os.getpid(), key] = Lease(self._make(*key))
            return lease


def _close(resource: Resource, process: int) -> None:
    if os.getpid() == process:
        resource.close()
