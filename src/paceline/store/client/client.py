"""One worker's links to the servers of a store: their opening, the calls on them, and their end."""

import contextlib
import functools
import multiprocessing.util
import secrets
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from paceline.cluster import exits
from paceline.cluster.deadline import Deadline
from paceline.errors import PacelineError, PeerError, WaitTimeout
from paceline.store import protocol
from paceline.store.client.connection import DirectLink, Link
from paceline.store.client.interrupts import Shield
from paceline.store.client.operations import RULES, Order, PendingRequest, StoreCall
from paceline.store.client.remote_link import RemoteLink, reach
from paceline.store.layout import BLOCK_BYTES, WHOLE
from paceline.store.server.rounds import table_of
from paceline.store.server.service import Service
from paceline.store.server.state import Keeper
from paceline.store.threads import started
from paceline.wire.address import Address
from paceline.wire.driver import Driver
from paceline.wire.loop import Loop
from paceline.work import Progress

_LOOK_SECONDS = 10.0  # Between looks at whom a call waits for.
_FAREWELL_SECONDS = 2.0  # For servers to hear that this worker is leaving.
_FIRST = sys.maxsize


class Place(NamedTuple):
    """A worker's place among those of a store. The fields are `Hello`'s."""

    space: str
    crew: str | None
    rank: int
    size: int
    is_sync: bool
    staleness: int | None


class StoreClient:
    """Without `is_networked` its one server is in this process, and every call ends before it returns."""

    def __init__(self, place: Place, timeout: float, is_networked: bool) -> None:
        self.place, self.timeout = place, timeout
        self.worker, self.is_networked = place, is_networked
        self.block_bytes = BLOCK_BYTES if is_networked else WHOLE
        self.links: list[Link] = []
        self.keeper: Keeper | None = None
        self._order, self._tasks = Order(), deque[Callable[[], object]]()
        self._loop = Loop() if is_networked else None
        self._driver = Driver(self._loop, "paceline-store") if self._loop else None
        self.progress: Progress | None = self._driver.progress if self._driver else None
        self._lock = self._loop.lock if self._loop else threading.RLock()
        self._service: Service | None = None
        self._is_open, self._is_stopping, self._stopped = True, False, threading.Event()
        self._unseen: BaseException | None = None
        self._at_exit = is_networked and multiprocessing.util.Finalize(None, self._exit, exitpriority=0)

    @property
    def num_servers(self) -> int:
        return len(self.links)

    def host(self) -> str:
        """Keep a share of the store here, and return the address at which other workers reach it."""
        self.keeper = Keeper(self.block_bytes, {})
        if not self._loop:
            return ""
        flush = functools.partial(self._loop.soon, self._flush)
        self._service = Service(self._loop, self.keeper, Address.own(), flush)
        return self._service.address

    def join(self, addresses: Sequence[str], seconds: float) -> None:
        """If this worker hosts a share, so do all, and the addresses are theirs."""
        for index, address in enumerate(addresses):
            self._link(address, index if self.keeper else None, seconds)
        name, count = secrets.token_hex(16), len(addresses)
        self.run(
            StoreCall(
                self,
                "create",
                [PendingRequest(i, protocol.Hello(name, *self.place, i, count)) for i in range(count)],
            )
        )

    def to_all(self, request: protocol.Request) -> list[PendingRequest]:
        return [PendingRequest(server, request) for server in range(len(self.links))]

    def post(self, call: StoreCall) -> StoreCall:
        """Begin a call, and leave it to complete by itself."""
        with Shield(self._lock, self._loop):
            self._post(call)
        return call

    def require_open(self) -> None:
        if not self._is_open:
            raise PacelineError("This store is closed.")

    def read_own(self, key: protocol.Key, ids: np.ndarray, target: int) -> bool:
        """Of a store that is not networked: copy a table's rows, and return whether all ids have one."""
        with self._lock:
            self.require_open()
            link = self.links[0]
            assert isinstance(link, DirectLink) and link.member
            return table_of(link.member, key).table.read(ids, target)

    read_local_rows = read_own

    def run(self, call: StoreCall, waits_for_others: bool = True) -> None:
        """Begin a call and wait for it. If it is interrupted it goes on, without the caller's tensors.

        So does one that must not wait for other workers, if it is behind a pull. The next call has its error.
        """
        try:
            with Shield(self._lock, self._loop):
                self._post(call)
                if waits_for_others or call.is_started or not any(e.pulls for e in list(self._order.pending)):
                    call.wait()
                else:
                    call._listen(lambda: setattr(self, "_unseen", self._unseen or call.failure))
        finally:
            if call in self._order.pending:
                self._detach(call)

    def settle(self) -> None:
        """Wait for all that is under way."""
        for call in list(self._order.pending):
            self.wait(call, None)

    def wait(self, call: StoreCall, seconds: float | None) -> None:
        with Shield(self._lock, self._loop):
            if not self._driver:
                self._post(StoreCall(self, "wait", []))  # The call is another thread's, which has the lock.
            elif seconds is not None:
                if not self._driver.wait(call, seconds):
                    raise WaitTimeout(f"The {call.name} did not complete within {seconds:g} s.")
            else:
                patience = Deadline(self.place.rank, f"the store's {call.name}", self.timeout)
                while not self._driver.wait(call, min(_LOOK_SECONDS, self.timeout / 2)):
                    if missing := self._missing(call):
                        patience.check(missing)

    def start(self, call: StoreCall) -> None:
        """For the order, once a call's turn has come."""
        if not call.asks:
            self._order.sent(call)
            return self.end(call)
        shares: dict[int, list[PendingRequest]] = {}
        for each in call.asks:
            each.call = call
            shares.setdefault(each.server, []).append(each)
        for server, asks in shares.items():
            self.links[server].post(asks, call.priority)
        return None

    def end(self, call: StoreCall) -> None:
        """For a link, with a call's last answer."""
        try:
            if call.finish and not call.failure:
                call.finish()
        except Exception as error:
            call.failure = error
        finally:
            call.finish = call.owner = None
            self._order.answered(call)
            call.complete(call.failure)

    def close(self, error: BaseException | None = None) -> None:
        """Deliver what was pushed, and leave. A share that this worker hosts stays until all have left."""
        if self._loop and self._loop.is_forked():
            return
        is_clean = exits.is_clean(error)
        with self._lock:
            if not self._is_open:
                return
            self._is_open = False
        try:
            if is_clean:
                self._deliver()
        except BaseException as failure:
            error, is_clean = failure, False
            raise
        finally:
            self._leave(None if is_clean else f"ended with {error!a:.300}")

    def close_soon(self) -> None:
        """For the garbage collector, which may run in a thread that holds any lock."""
        if self._loop and self._is_open and not self._loop.is_forked():
            started(threading.Thread(target=self.close, name="paceline-store-close"))
        elif not self._loop and self.keeper:
            self.keeper.roster.release()

    def _post(self, call: StoreCall) -> None:
        if self._loop and self.progress:
            self._loop.refuse_fork("store")
            self.progress.refuse_nesting()
        elif self._lock._is_owned():  # type: ignore[attr-defined]
            raise PacelineError(
                "An updater or a signal handler cannot use the store whose call it is inside."
            )
        with self._lock:
            self.require_open()
            if self._unseen:
                unseen, self._unseen = self._unseen, None
                raise unseen
            self._order.add(call)
            while self._tasks:
                self._tasks.popleft()()

    def _link(self, address: str, rank: int | None, seconds: float) -> None:
        if self.keeper and rank == self.place.rank:
            soon = self._loop.soon if self._loop else self._tasks.append
            self.links.append(DirectLink("this worker", self._order, soon, self.keeper))
        elif self._loop:
            where, seconds = Address.parse(address), min(seconds, self.timeout)
            try:
                stream = reach(where, seconds, may_be_starting=rank is None)
            except OSError as error:
                raise PeerError(
                    f"No server answered at {where} within {seconds:g} s ({error}).", rank
                ) from None
            with self._lock:
                self.links.append(RemoteLink(where, stream, rank, self._order, self._loop, self.timeout))

    def _detach(self, call: StoreCall) -> None:
        with self._lock:
            call.detach()
            for link in self.links:
                link.let_go()

    def _aside(self, name: str, asks: list[PendingRequest], seconds: float) -> None:
        """Ask ahead of everything, and wait a little for the answers."""
        with self._lock:
            self._order.add(call := StoreCall(self, name, asks, priority=_FIRST))
            while self._tasks:
                self._tasks.popleft()()
        if self._driver:
            self._driver.wait(call, seconds)

    def _missing(self, call: StoreCall) -> list[int] | str:
        self._aside("missing", asks := self.to_all(protocol.Missing()), 1.0)
        if ranks := {rank for each in asks for rank in getattr(each, "result", None) or ()}:
            return sorted(ranks)
        with self._lock:
            silent = [
                link for link, each in zip(self.links, asks, strict=True) if not hasattr(each, "result")
            ]
            return " and ".join(link.name for link in silent or self.links if silent or link.holds(call))

    def _deliver(self) -> None:
        """A server has all that was sent before it answers the call that follows."""
        if self._order.pending:
            with self._lock:
                self._order.add(
                    last := StoreCall(self, "close", self.to_all(protocol.Catalog([])), writes=RULES)
                )
            last.wait()
        if self._unseen:
            raise self._unseen

    def _leave(self, failure: str | None) -> None:
        with contextlib.suppress(PacelineError):
            self._aside("close", self.to_all(protocol.Leave(failure)), _FAREWELL_SECONDS)
        with self._lock:
            for link in self.links:
                link.fail(PacelineError("The store was closed first."))
            self._is_stopping = not self._service or bool(failure) or self._is_deserted()
            if not self._is_stopping:
                return
        self._stop()

    def _is_deserted(self) -> bool:
        return bool(self.keeper and not self.keeper.roster.spaces)

    def _flush(self) -> None:
        if self._service:
            self._service.flush()
        if self._is_deserted() and self.links and self.links[0].failure and not self._is_stopping:
            self._is_stopping = True
            if not started(threading.Thread(target=self._stop, name="paceline-store-close")):
                self._stopped.set()

    def _stop(self) -> None:
        if self._service:
            self._service.close()
        if self._driver and self._loop:
            self._driver.stop()
            self._loop.close()
        if self._at_exit:
            self._at_exit.cancel()
        if self.keeper:
            self.keeper.roster.release()
        self.links.clear()
        self.keeper = self._service = None
        self._stopped.set()

    def _exit(self) -> None:
        self.close(error := exits.uncaught())
        self._stopped.wait(None if exits.is_clean(error) else _FAREWELL_SECONDS)


Client = StoreClient
