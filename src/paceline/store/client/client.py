"""`StoreClient`: one worker's end of a store. It runs calls on the servers, waits for them, and leaves."""

import contextlib
import functools
import logging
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
from paceline.errors import PacelineError, WaitTimeout
from paceline.store import protocol
from paceline.store.client.interrupts import DeferSigint
from paceline.store.client.operations import RULE_VARIABLES, CallScheduler, PendingRequest, StoreCall
from paceline.store.client.remote import RemoteStub
from paceline.store.client.stubs import LocalStub, ServerStub
from paceline.store.layout import BLOCK_BYTES, UNLIMITED_BLOCK_BYTES
from paceline.store.server.rounds import table_of
from paceline.store.server.service import StoreService
from paceline.store.server.state import ServerState
from paceline.util.threads import start_daemon
from paceline.wire.address import Address
from paceline.wire.driver import Driver
from paceline.wire.loop import Loop
from paceline.work import Progress

logger = logging.getLogger(__name__)

_DIAGNOSE_SECONDS = 10.0  # How often a waiting call asks the servers whom it waits for,
_DIAGNOSIS_TIMEOUT_SECONDS = 1.0  # and how long they have to say.
_LEAVE_SECONDS = 2.0  # For the servers to hear that this worker is leaving.
_TOP_PRIORITY = sys.maxsize


class WorkerIdentity(NamedTuple):
    """Which of a store's workers this is, and the store's mode. The fields are those of `protocol.Hello`."""

    namespace: str
    group: str | None
    rank: int
    size: int
    is_sync: bool
    staleness: int | None


class StoreClient:
    """Runs one worker's calls on a store's servers, with one `ServerStub` for each.

    A networked client has a loop, which is driven by a caller that waits, or else by a background thread.
    One that is not networked has a single server, in this process, and each call ends before it returns.
    Any thread may make calls.

    Args:
        worker: This worker's identity.
        timeout: The seconds that a call may wait.
        is_networked: Whether any server or worker is in another process.

    Attributes:
        block_bytes: The size of the blocks that tensors are cut into.
        embedded: The state of the server inside this worker, if there is one.
    """

    def __init__(self, worker: WorkerIdentity, timeout: float, is_networked: bool) -> None:
        self.worker = worker
        self.timeout = timeout
        self.is_networked = is_networked
        self.block_bytes = BLOCK_BYTES if is_networked else UNLIMITED_BLOCK_BYTES
        self.embedded: ServerState | None = None
        self._embedded_service: StoreService | None = None
        self._stubs: list[ServerStub] = []
        self._scheduler = CallScheduler()
        self._deferred: deque[Callable[[], object]] = deque()  # In place of the loop's tasks, without one.
        self._unreported_error: BaseException | None = None  # Of a call that returned before it ended.
        self._is_open = True
        self._is_stopping = False
        self._stopped = threading.Event()

        self._loop = Loop() if is_networked else None
        self._lock = self._loop.lock if self._loop else threading.RLock()
        self._driver = Driver(self._loop, "paceline-store") if self._loop else None
        self.progress: Progress | None = self._driver.progress if self._driver else None
        self._exit_hook = None
        if is_networked:
            # Not an `ExitHook`, which would run before the hooks that were made earlier. Those may still use
            # the store, or tell the other ranks that this one has left, and this hook waits for those ranks.
            self._exit_hook = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=0)

    @property
    def num_servers(self) -> int:
        """How many servers the store's keys are cut over."""
        return len(self._stubs)

    # Opening.

    def embed_server(self) -> str:
        """Run one of the store's servers inside this worker. Returns its address, if it is networked."""
        self.embedded = ServerState(self.block_bytes, {})
        if not self._loop:
            return ""
        on_replies = functools.partial(self._loop.call_soon, self._flush_embedded)
        self._embedded_service = StoreService(self._loop, self.embedded, Address.own(), on_replies)
        return self._embedded_service.address

    def join(self, addresses: Sequence[str], connect_seconds: float) -> None:
        """Connect to the servers and join them. If this worker embeds one, they are the workers', by rank."""
        for index, address in enumerate(addresses):
            rank = index if self.embedded else None
            self._stubs.append(self._open_stub(address, rank, connect_seconds))
        hello = functools.partial(
            protocol.Hello, secrets.token_hex(16), num_servers=len(addresses), **self.worker._asdict()
        )
        requests = [PendingRequest(index, hello(server_index=index)) for index in range(len(addresses))]
        self.run(StoreCall(self, "create", requests))

    def _open_stub(self, address: str, rank: int | None, connect_seconds: float) -> ServerStub:
        if self.embedded and rank == self.worker.rank:
            defer = self._loop.call_soon if self._loop else self._deferred.append
            return LocalStub(self._scheduler, defer, self.embedded)
        assert self._loop
        stub = RemoteStub(Address.parse(address), rank, self._scheduler, self._loop, self.timeout)
        stub.open(connect_seconds)
        return stub

    # Making calls.

    def require_open(self) -> None:
        """Raise a `PacelineError` if the store has been closed."""
        if not self._is_open:
            raise PacelineError("This store is closed.")

    def to_all(self, request: protocol.Request) -> list[PendingRequest]:
        """The same request for each server."""
        return [PendingRequest(server, request) for server in range(len(self._stubs))]

    def post(self, call: StoreCall) -> StoreCall:
        """Begin a call and return it. It completes by itself, and borrows its memory until then."""
        with DeferSigint(self._lock, self._loop):
            self._submit(call)
        return call

    def run(self, call: StoreCall, waits_for_others: bool = True) -> None:
        """Begin a call, wait for it, and raise its error.

        After Ctrl-C or a timeout the call goes on in the background, without the caller's memory.

        Args:
            call: A call that has not begun.
            waits_for_others: False for a call that must not wait for other workers, such as a push. If it
                is queued behind a pull it goes on in the background too, and the next call raises its error.
        """
        try:
            with DeferSigint(self._lock, self._loop):
                self._submit(call)
                if waits_for_others or call.is_started or not self._has_pending_pull():
                    call.wait()
                else:
                    call._listen(functools.partial(self._report_later, call))
        finally:
            if call in self._scheduler.pending:
                self._detach(call)

    def wait(self, call: StoreCall, seconds: float | None) -> None:
        """Wait until a call has ended, without raising its error.

        Raises:
            WaitTimeout: `seconds` have passed, or without them the store's timeout. The call goes on.
        """
        with DeferSigint(self._lock, self._loop):
            if not self._driver:
                # The call is another thread's, which holds the lock until it ends.
                self._submit(StoreCall(self, "wait", []))
            elif seconds is not None:
                if not self._driver.wait(call, seconds):
                    raise WaitTimeout(f"The {call.name} did not complete within {seconds:g} s.")
            else:
                deadline = Deadline(self.worker.rank, f"the store's {call.name}", self.timeout)
                while not self._driver.wait(call, min(_DIAGNOSE_SECONDS, self.timeout / 2)):
                    if awaited := self._diagnose(call):
                        deadline.check(awaited)

    def wait_all(self) -> None:
        """Wait for all calls that are under way."""
        for call in list(self._scheduler.pending):
            self.wait(call, None)

    def read_local_rows(self, key: protocol.Key, ids: np.ndarray, target: int) -> bool:
        """Copy a table's rows to the address `target` with no request, in a store that is not networked.

        Returns:
            Whether all the ids have a row.
        """
        with self._lock:
            self.require_open()
            stub = self._stubs[0]
            assert type(stub) is LocalStub and stub.worker
            return table_of(stub.worker, key).table.read(ids, target)

    def dispatch(self, call: StoreCall) -> None:
        """Hand a call's requests to their stubs. The call does this when the scheduler starts it."""
        if not call.requests:
            self._scheduler.on_sent(call)
            self.end_call(call)
            return
        by_server: dict[int, list[PendingRequest]] = {}
        for pending in call.requests:
            pending.call = call
            by_server.setdefault(pending.server, []).append(pending)
        for server, requests in by_server.items():
            self._stubs[server].post(requests, call.priority)

    def end_call(self, call: StoreCall) -> None:
        """Complete a call. A stub does this with its last reply."""
        try:
            if call.finish and not call.failure:
                call.finish()
        except Exception as error:
            call.failure = error
        finally:
            call.finish = call.owner = None
            self._scheduler.on_answered(call)
            call.complete(call.failure)

    def _submit(self, call: StoreCall) -> None:
        if self._loop and self.progress:
            self._loop.refuse_fork("store")
            self.progress.refuse_nesting()
        elif self._lock._is_owned():  # type: ignore[attr-defined]
            raise PacelineError(
                "An updater or a signal handler cannot use the store whose call it is inside."
            )
        with self._lock:
            self.require_open()
            if error := self._unreported_error:
                self._unreported_error = None
                raise error
            self._scheduler.add(call)
            while self._deferred:
                self._deferred.popleft()()

    def _has_pending_pull(self) -> bool:
        return any(call.pulls for call in list(self._scheduler.pending))

    def _report_later(self, call: StoreCall) -> None:
        self._unreported_error = self._unreported_error or call.failure

    def _detach(self, call: StoreCall) -> None:
        with self._lock:
            call.detach()
            for stub in self._stubs:
                stub.release_memory()

    def _run_urgently(self, name: str, requests: list[PendingRequest], seconds: float) -> None:
        """Send requests ahead of all others, and wait at most `seconds` for their replies."""
        call = StoreCall(self, name, requests, priority=_TOP_PRIORITY)
        with self._lock:
            self._scheduler.add(call)
            while self._deferred:
                self._deferred.popleft()()
        if self._driver:
            self._driver.wait(call, seconds)

    def _diagnose(self, call: StoreCall) -> list[int] | str:
        """Whom a call waits for: the ranks that the servers name, or else some of the servers themselves."""
        requests = self.to_all(protocol.Missing())
        self._run_urgently("missing", requests, _DIAGNOSIS_TIMEOUT_SECONDS)
        ranks = {rank for pending in requests if pending.is_answered for rank in pending.result or ()}
        if ranks:
            return sorted(ranks)
        with self._lock:
            silent = [self._stubs[pending.server] for pending in requests if not pending.is_answered]
            suspects = silent or [stub for stub in self._stubs if stub.has_requests_of(call)]
        return " and ".join(stub.name for stub in suspects)

    # Closing.

    def close(self, error: BaseException | None = None) -> None:
        """Deliver what was pushed, and leave. An embedded server stays until all workers have left.

        Args:
            error: What is ending this worker. Nothing more is delivered, and the others are told of it.
        """
        if self._loop and self._loop.is_forked():
            return
        with self._lock:
            if not self._is_open:
                return
            self._is_open = False
        if not exits.is_clean(error):
            self._leave(error)
            return
        try:
            self._deliver_pending()
        except BaseException as failure:
            self._leave(failure)
            raise
        self._leave(None)

    def close_in_background(self) -> None:
        """Close without blocking. It is for the garbage collector, which may run under any lock."""
        if not self._loop:
            if self.embedded:
                self.embedded.membership.free_values()
        elif self._is_open and not self._loop.is_forked():
            with contextlib.suppress(RuntimeError):  # Python is exiting, and the exit hook closes it.
                start_daemon(self.close, "store-close")

    def _deliver_pending(self) -> None:
        """Wait until the servers have every push. A server has them once it answers a later request."""
        if self._scheduler.pending:
            last = StoreCall(self, "close", self.to_all(protocol.Catalog([])), writes=RULE_VARIABLES)
            with self._lock:
                self._scheduler.add(last)
            last.wait()
        if self._unreported_error:
            raise self._unreported_error

    def _leave(self, error: BaseException | None) -> None:
        failure = None if error is None else f"ended with {error!a:.300}"
        logger.debug("Rank %d leaves the store%s.", self.worker.rank, f": it {failure}" if failure else "")
        with contextlib.suppress(PacelineError):
            self._run_urgently("close", self.to_all(protocol.Leave(failure)), _LEAVE_SECONDS)
        with self._lock:
            for stub in self._stubs:
                stub.fail(PacelineError("The store was closed first."))
            if self._embedded_service and not failure and not self._have_all_workers_left():
                return  # `_flush_embedded` stops this client after the last of them.
            self._is_stopping = True
        self._stop()

    def _have_all_workers_left(self) -> bool:
        return bool(self.embedded and not self.embedded.membership.namespaces)

    def _flush_embedded(self) -> None:
        """Send the embedded server's replies, and stop it if this worker and all others have left."""
        if self._embedded_service:
            self._embedded_service.flush()
        if self._have_all_workers_left() and self._stubs and self._stubs[0].failure and not self._is_stopping:
            self._is_stopping = True
            try:
                start_daemon(self._stop, "store-close")  # This thread drives the loop, so cannot stop it.
            except RuntimeError:  # Python is exiting, and only waits to hear that all have left.
                self._stopped.set()

    def _stop(self) -> None:
        """Free the threads, the sockets and the embedded server."""
        if self._embedded_service:
            self._embedded_service.close()
        if self._driver and self._loop:
            self._driver.stop()
            self._loop.close()
        if self._exit_hook:
            self._exit_hook.cancel()
        if self.embedded:
            self.embedded.membership.free_values()
        self._stubs.clear()
        self.embedded = None
        self._embedded_service = None
        self._stopped.set()

    def _close_at_exit(self) -> None:
        error = exits.uncaught()
        self.close(error)
        self._stopped.wait(None if exits.is_clean(error) else _LEAVE_SECONDS)
