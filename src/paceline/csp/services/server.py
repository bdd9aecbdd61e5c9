"""`listen_and_do`: a function that other threads, processes and hosts can `call`."""

import atexit
import contextlib
import contextvars
import socket
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

from paceline.csp.services.protocol import (
    MAX_CALLS,
    SERVICE,
    WINDOW,
    Answer,
    Closing,
    Failure,
    Request,
    incoming,
)
from paceline.csp.thread_state import Modes
from paceline.util import thread_pool
from paceline.values import codec
from paceline.wire.address import Address
from paceline.wire.connection import BadFrame, Connection
from paceline.wire.driver import DrivenWork, Driver
from paceline.wire.listener import Listener
from paceline.wire.loop import Loop
from paceline.wire.stream import Stream

LINGER_SECONDS = 10.0
_EXIT_SECONDS = 1.0

_answering: contextvars.ContextVar["Service"] = contextvars.ContextVar("answering")


def listen_and_do(fn: Callable[[Any], Any], address: str | None = None) -> "Service":
    """Answer each `call` to `address`, by default a free port, with `fn(value)`.

    Each request is a task, as if this caller had started it with `go`. What `fn` returns is read after it has
    returned, so return a copy of a tensor that another request may change.
    """
    if not callable(fn):
        raise TypeError(f"A service needs a function, not {type(fn).__name__}.")
    return Service(fn, Address.own() if address is None else Address.parse(address))


class Service:
    """One thread waits for a request and answers it, with no hand-off. If that takes more than a moment, the
    driver's background thread reads on, and gives further requests threads of their own.
    """

    def __init__(self, fn: Callable[[Any], Any], where: Address, bound: socket.socket | None = None) -> None:
        self._fn, self._modes, self._context = fn, Modes.current(), contextvars.copy_context()
        self._context.run(_answering.set, self)
        self._loop, self._ended = Loop(), threading.Event()
        self._is_open, self._running = True, 0
        self._vacancy: DrivenWork | None = None
        self._next: list[thread_pool.Job] = []
        with contextlib.ExitStack() as stack:
            stack.callback(self._loop.close)
            self._listener = Listener(where, SERVICE, self._admit, bound)
            stack.pop_all()
        self.address = str(self._listener.address)
        self._driver = Driver(self._loop, "paceline-service")
        thread_pool.start(self._lead)
        atexit.register(self._close_at_exit)

    def close(self, timeout: float = LINGER_SECONDS) -> None:
        """Take no more requests, and give those under way `timeout` seconds to be answered.

        Their callers then get a `PeerError`. A handler may close its own service, and still answers.
        """
        if self._loop.is_forked():
            return
        with self._loop.lock:
            was_open, self._is_open = self._is_open, False
        is_handler = _answering.get(None) is self
        if was_open:
            self._listener.close()
            thread_pool.start(partial(self._end, timeout)) if is_handler else self._end(timeout)
        elif not is_handler:
            self._ended.wait(timeout)

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the service has been closed. False if the time ran out first."""
        return self._ended.wait(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("A service stays in its process. Pass its .address instead.")

    def __repr__(self) -> str:
        return f"Service({self.address!r})"

    def _admit(self, stream: Stream) -> None:
        with self._loop.lock:
            _Caller(stream, self._loop, self._start) if self._is_open else stream.close()
        self._loop.kick()

    def _start(self, caller: "_Caller", number: int, value: Callable[[], Any]) -> None:
        if not self._is_open:
            return caller.answer(Closing(number), [])
        job = partial(self._context.copy().run, self._answer, caller, number, value)
        if vacancy := self._vacancy:
            self._vacancy = None
            self._next.append(job)
            vacancy.complete()
        else:
            try:
                thread_pool.start(job)
            except RuntimeError as error:
                return caller.answer(Failure.of(number, error), [])
        self._running += 1
        return None

    def _lead(self) -> None:
        while True:
            with self._loop.lock:
                if not self._is_open:
                    return
                vacancy = self._vacancy = DrivenWork(self._driver)
            self._driver.wait(vacancy, None)
            if self._next:
                self._next.pop()()

    def _answer(self, caller: "_Caller", number: int, value: Callable[[], Any]) -> None:
        try:
            header, parts = codec.encode(self._modes.run(self._fn, value()))
            answer: Answer | Failure = Answer(number, header)
        except BaseException as error:
            answer, parts = Failure.of(number, error), []
        with self._loop.lock:
            self._running -= 1
            caller.answer(answer, parts)
            if caller.connection.outbox:
                self._loop.kick()

    def _end(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        try:
            while self._owes_answers() and time.monotonic() < deadline:
                time.sleep(0.002)
        finally:
            with self._loop.lock:
                if vacancy := self._vacancy:
                    self._vacancy = None
                    vacancy.complete()
            atexit.unregister(self._close_at_exit)
            self._driver.stop()
            self._loop.close()
            self._ended.set()

    def _owes_answers(self) -> bool:
        with self._loop.lock:
            return bool(self._running) or any(each.outbox for each in self._loop.connections)

    def _close_at_exit(self) -> None:
        self.close(_EXIT_SECONDS)


class _Caller:
    """One process's connection. While it does not read its answers, its requests are not read either."""

    def __init__(self, stream: Stream, loop: Loop, start: Callable[["_Caller", int, Any], None]) -> None:
        self._start, self._held = start, 0
        self._sizes: dict[int, int] = {}
        self.connection = Connection(stream, loop, self, Request, pushes_back=True)

    def receive(self, message: Request, lengths: list[int]) -> Iterator[memoryview]:
        if len(self._sizes) >= MAX_CALLS or self._held >= WINDOW or message.number in self._sizes:
            raise BadFrame("it sent a request for which there is no room")
        value = yield from incoming(message.header, lengths)
        self._sizes[message.number] = size = len(message.header) + sum(lengths)
        self._held += size
        self._start(self, message.number, value)

    def answer(self, message: Answer | Failure | Closing, parts: list[memoryview]) -> None:
        self._held -= self._sizes.pop(message.number)
        self.connection.send(message, parts)

    def drained(self) -> None:
        pass

    def lost(self, cause: BaseException) -> None:
        """Its requests run on, and their answers are dropped."""
