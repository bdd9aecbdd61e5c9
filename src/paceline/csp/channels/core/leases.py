"""The sockets and threads behind channels, which last only as long as a channel refers to them."""

import os
import weakref
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from paceline.csp.channels.core import refs


class Service(Protocol):
    is_open: bool

    def close(self) -> None:
        """Called by the garbage collector, so in any thread at any moment. It must not wait."""


Leased = TypeVar("Leased", bound=Service)


class Lease(Generic[Leased]):
    def __init__(self, it: Leased) -> None:
        self.it = it
        weakref.finalize(self, _close, it, os.getpid()).atexit = False


class Lender(Generic[Leased]):
    """Gives one lease on `make(*key)` to all in this process who ask."""

    def __init__(self, make: Callable[..., Leased]) -> None:
        self._make = make
        self._leases: weakref.WeakValueDictionary[Any, Lease[Leased]] = weakref.WeakValueDictionary()

    def __call__(self, *key: Any) -> Lease[Leased]:
        with refs.lock:
            lease = self._leases.get((os.getpid(), key))
            if lease is None or not lease.it.is_open:
                lease = self._leases[os.getpid(), key] = Lease(self._make(*key))
            return lease


def _close(service: Service, process: int) -> None:
    if os.getpid() == process:
        service.close()
