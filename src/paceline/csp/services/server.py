"""`listen_and_do`: a function that other threads, processes and hosts can `call`."""

import contextvars
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

from paceline.csp.services.protocol import (
    MAX_CALLS,
    SERVICE,
    WINDOW_BYTES,
    CallFailure,
    CallRejected,
    CallReply,
    CallRequest,
    CallResult,
    receive_value,
)
from paceline.csp.thread_state import Modes
from paceline.util import thread_pool
from paceline.util.lifecycle import ExitHook
from paceline.values import codec
from paceline.wire.address import Address
from paceline.wire.connection import BadFrame
from paceline.wire.driver import DrivenWork, Driver
from paceline.wire.loop import Loop
from paceline.wire.rpc.server import RpcServer, RpcSession
from paceline.wire.stream import Stream

logger = logging.getLogger(__name__)

LINGER_SECONDS = 10.0
_EXIT_LINGER_SECONDS = 1.0
_POLL_SECONDS = 0.002
_EXIT_THREAD_NAME = "paceline-service-exit"

# The service whose handler this code runs in, if any.
_current_service: contextvars.ContextVar["Service"] = contextvars.ContextVar("current_service")


def listen_and_do(fn: Callable[[Any], Any], address: str | None = None) -> "Service":
    """Start a service that answers each `call` with `fn(value)`.

    Each request is a task, as if this caller had started it with `go`, so handlers run side by side.

    Args:
        fn: The handler. Its result is read after it has returned, so it must return a copy of any tensor
            that another request may change.
        address: Where to listen. By default, on a free port.

    Returns:
        The running service. Callers need its `address`.

    Raises:
        TypeError: `fn` is not callable.
    """
    if not callable(fn):
        raise TypeError(f"A service needs a function, not {type(fn).__name__}.")
    return Service(fn, Address.own() if address is None else Address.parse(address))


class Service:
    """A running service, as `listen_and_do` returns it. Leaving its `with` block closes it.

    One thread, the *leader*, waits for a request and runs the handler itself, with no hand-off. If that takes
    more than a moment, the driver's background thread reads on, and gives further requests to pool threads.

    Attributes:
        address: What callers pass to `call`.
    """

    def __init__(self, fn: Callable[[Any], Any], where: Address, bound: socket.socket | None = None) -> None:
        self._fn = fn
        self._modes = Modes.current()
        self._context = contextvars.copy_context()
        self._context.run(_current_service.set, self)
        self._is_open = True
        self._closed = threading.Event()
        self._running_handlers = 0
        self._idle_leader: DrivenWork | None = None  # What the leader waits for, while it has no job.
        self._leader_jobs: list[thread_pool.Job] = []  # One at most.

        self._rpc = RpcServer(SERVICE, self._accept)
        self._loop = self._rpc.loop
        self._rpc.listen(where, bound)
        self.address = str(self._rpc.address)
        self._driver = Driver(self._loop, "paceline-service")
        # In a child of `multiprocessing`, after its own children have ended: they may be callers.
        self._exit_hook = ExitHook(self._close_at_exit, priority=-1)
        thread_pool.start(self._run_leader)

    def close(self, timeout: float = LINGER_SECONDS) -> None:
        """Take no more requests, and wait for those under way to be answered.

        A handler may close its own service: the call then returns at once, and the handler still answers.

        Args:
            timeout: The most seconds to wait. Callers that are still unanswered then get a `PeerError`.
        """
        if self._loop.is_forked():
            return
        with self._loop.lock:
            was_open = self._is_open
            self._is_open = False
        is_handler = _current_service.get(None) is self
        if was_open:
            self._rpc.stop_accepting()
            if is_handler:
                thread_pool.start(partial(self._shut_down, timeout))
            else:
                self._shut_down(timeout)
        elif not is_handler:
            self._closed.wait(timeout)

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the service has been closed.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Returns:
            False if the time ran out first. The service then runs on.
        """
        return self._closed.wait(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("A service stays in its process. Pass its .address instead.")

    def __repr__(self) -> str:
        return f"Service({self.address!r})"

    def _accept(self, stream: Stream) -> None:
        CallerSession(stream, self._loop, self._dispatch)  # The loop keeps it.

    def _dispatch(self, caller: "CallerSession", number: int, make_value: Callable[[], Any]) -> None:
        """Under the loop's lock: give a request to the leader if that is idle, or else to a pool thread."""
        if not self._is_open:
            caller.reply(CallRejected(number), [])
            return
        job = partial(self._context.copy().run, self._handle, caller, number, make_value)
        if self._idle_leader:
            self._leader_jobs.append(job)
            self._wake_leader()
        else:
            try:
                thread_pool.start(job)
            except RuntimeError as error:
                caller.reply(CallFailure.of(number, error), [])
                return
        self._running_handlers += 1

    def _wake_leader(self) -> None:
        idle_leader = self._idle_leader
        if idle_leader:
            self._idle_leader = None
            idle_leader.complete()

    def _run_leader(self) -> None:
        while True:
            with self._loop.lock:
                if not self._is_open:
                    return
                wakeup = self._idle_leader = DrivenWork(self._driver)
            self._driver.wait(wakeup, None)
            if self._leader_jobs:
                self._leader_jobs.pop()()

    def _handle(self, caller: "CallerSession", number: int, make_value: Callable[[], Any]) -> None:
        """Run the handler for one request, and reply."""
        reply: CallReply
        try:
            header, parts = codec.encode(self._modes.run(self._fn, make_value()))
            reply = CallResult(number, header)
        except BaseException as error:
            reply = CallFailure.of(number, error)
            parts = []
        with self._loop.lock:
            self._running_handlers -= 1
            caller.reply(reply, parts)
            if caller.connection.outbox:
                self._loop.wake()

    def _shut_down(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        try:
            while self._owes_replies() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        finally:
            with self._loop.lock:
                self._wake_leader()
            self._exit_hook.cancel()
            self._driver.stop()
            self._rpc.close()
            self._closed.set()
            logger.debug("The service at %s has closed.", self.address)

    def _close_at_exit(self) -> None:
        """A child of `multiprocessing` may run this before it joins its threads. It serves until they end."""
        if threading.main_thread().is_alive() and _program_threads():
            threading.Thread(target=self._close_after_threads, name=_EXIT_THREAD_NAME, daemon=False).start()
        else:
            self.close(_EXIT_LINGER_SECONDS)

    def _close_after_threads(self) -> None:
        while threads := _program_threads():
            threads[0].join()
        self.close(_EXIT_LINGER_SECONDS)

    def _owes_replies(self) -> bool:
        with self._loop.lock:
            return bool(self._running_handlers) or self._loop.has_unsent()


def _program_threads() -> list[threading.Thread]:
    """The threads that keep this process running once its main thread has ended."""
    return [
        thread
        for thread in threading.enumerate()
        if thread is not threading.main_thread()
        and thread.is_alive()
        and not thread.daemon
        and thread.name != _EXIT_THREAD_NAME
    ]


class CallerSession(RpcSession):
    """The service's end of one process's connection.

    While the caller does not read its replies, its requests are not read either. If it is lost, its requests
    run on, and their replies are dropped.
    """

    def __init__(
        self, stream: Stream, loop: Loop, dispatch: Callable[["CallerSession", int, Callable[[], Any]], None]
    ) -> None:
        self._dispatch = dispatch
        self._unanswered: dict[int, int] = {}  # Each request's size, by its number.
        self._unanswered_bytes = 0
        super().__init__(stream, loop, CallRequest, backpressure=True)

    def receive(self, message: CallRequest, lengths: list[int]) -> Iterator[memoryview]:
        """Read one request, and start it."""
        is_full = len(self._unanswered) >= MAX_CALLS or self._unanswered_bytes >= WINDOW_BYTES
        if is_full or message.number in self._unanswered:
            raise BadFrame("it sent a request for which there is no room")
        make_value = yield from receive_value(message.header, lengths)
        nbytes = len(message.header) + sum(lengths)
        self._unanswered[message.number] = nbytes
        self._unanswered_bytes += nbytes
        self._dispatch(self, message.number, make_value)

    def reply(self, message: CallReply, parts: list[memoryview]) -> None:
        """Answer a request, under the loop's lock."""
        self._unanswered_bytes -= self._unanswered.pop(message.number)
        self.connection.send(message, parts)
