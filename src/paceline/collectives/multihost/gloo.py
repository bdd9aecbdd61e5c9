"""Gloo, which moves between hosts what the lines do not: large parcels, and a program's own messages."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.cluster.rendezvous import Rendezvous
from paceline.collectives.shm.p2p import ANYONE
from paceline.errors import WaitTimeout
from paceline.work import Work

Parcel = tuple[int, Tensor]  # A peer, and what goes to it or comes from it.
Pending = list[tuple[int, Any]]
Ending = Callable[["Broken | None"], None]

_FOR_EVER = 1e9  # Seconds.

# A backend's destructor joins its threads, which a forked child lacks. So there none may become garbage.
_backends: "weakref.WeakSet[Any]" = weakref.WeakSet()
_held: list[Any] = []
os.register_at_fork(before=lambda: _held.extend(_backends), after_in_parent=_held.clear)


def connect(meeting: Rendezvous, address: str, name: str = "gloo", is_lazy: bool = False) -> Any:
    """A Gloo backend that listens on `address`. A lazy one connects to a peer only on first use."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = timedelta(seconds=meeting.timeout)
    interfaces = "" if is_lazy else os.environ.get("GLOO_SOCKET_IFNAME", "")
    with _deferential_threads():
        named = [gloo.create_device(interface=name) for name in interfaces.split(",") if name]
        options._devices = named or [gloo.create_device(hostname=address, lazy_init=is_lazy)]
    backend = gloo(dist.PrefixStore(name, meeting.store), meeting.rank, meeting.size, options)
    _backends.add(backend)
    return backend


@contextlib.contextmanager
def _deferential_threads() -> Iterator[None]:
    """Threads started here do not take the core from a running thread when they wake.

    Gloo's poller spins while a sender holds a connection's lock. Were it to preempt that very sender, it
    would spin for a whole time slice: on a rank's own core, that doubled the time of an all-reduce.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # Not Linux, or a sandbox.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


class Broken(Exception):
    """A transfer with `peer` failed, or reached this `timeout`."""

    def __init__(self, peer: int, error: RuntimeError, timeout: float | None = None) -> None:
        super().__init__(str(error))
        self.peer, self.timeout = peer, timeout


class Courier:
    """Sends and receives, which pair up in their order.

    Nothing but its timeout ends Gloo's wait for a message that has partly crossed, not even the peer's death.
    So only threads of ours wait in Gloo, and those who wait for them can be let go.
    """

    def __init__(self, meeting: Rendezvous, address: str, name: str) -> None:
        self.backend, self._meeting = connect(meeting, address, name), meeting
        self.waiters: dict[Ending, int] = {}  # Each with a peer that it waits for.
        self._is_broken = False
        self._errands: SimpleQueue[Callable[[], None] | None] | None = None

    def post(self, sends: Iterable[Parcel], receives: Iterable[Parcel], tag: int = 0) -> Pending:
        pending, peer = [], ANYONE
        try:
            for start, parcels in ((self.backend.recv, receives), (self.backend.send, sends)):
                for peer, tensor in parcels:
                    if tensor.numel():
                        pending.append((peer, start([tensor], peer, tag)))
        except RuntimeError as error:
            raise Broken(peer, error) from None
        return pending

    def wait(self, pending: Pending, seconds: float) -> None:
        """From one thread at a time."""
        if not self._errands:
            self._errands = SimpleQueue()
            spawn(partial(_run_all, self._errands))
        answer = SimpleQueue[Broken | None]()
        self._errands.put(self.errand(pending, seconds, answer.put))
        if broken := answer.get():
            raise broken

    def errand(self, pending: Pending, seconds: float, end: Ending) -> Callable[[], None]:
        """A wait for another thread to do. `end` is called once: by that thread, or by `break_off`."""
        self.waiters[end] = pending[0][0]
        if self._is_broken:
            self._let_go()

        def errand() -> None:
            broken = _block(pending, seconds)
            if self.waiters.pop(end, None) is not None:
                end(broken)

        return errand

    def break_off(self) -> None:
        """From any thread: end all waits, and close the connections. Gloo does so when any wait times out."""
        was_broken, self._is_broken = self._is_broken, True
        for peer in () if was_broken else set(range(self._meeting.size)) - {self._meeting.rank}:
            with contextlib.suppress(Broken):
                _block(self.post([], [(peer, torch.empty(1, device="cpu"))], 2**31 - 1), 0)
        self._let_go()

    def close(self) -> None:
        if self._errands:
            self._errands.put(None)
        self.backend.shutdown()

    def _let_go(self) -> None:
        for end in list(self.waiters):
            if (peer := self.waiters.pop(end, None)) is not None:
                spawn(partial(end, Broken(peer, RuntimeError("the group was broken off"))))


def _block(pending: Pending, seconds: float) -> Broken | None:
    timeout = timedelta(seconds=max(seconds, 0.001))
    for peer, work in pending:
        try:
            work.wait(timeout)
        except RuntimeError as error:
            return Broken(peer, error, seconds if "Timed out" in str(error) else None)
    return None


def _run_all(errands: SimpleQueue[Callable[[], None] | None]) -> None:
    while errand := errands.get():
        errand()
        del errand  # It holds the program's tensors.


class Mailbox:
    """A program's own sends and receives. Gloo's end only inside a wait, so each gets a thread."""

    def __init__(
        self, courier: Courier, meeting: Rendezvous, explain: Callable[[Broken, str], Exception]
    ) -> None:
        self._courier, self._meeting, self._explain = courier, meeting, explain

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        return self._start(
            "send", lambda: self._courier.backend.send([tensor], peer, tag), tensor, peer, None
        )

    def receive(self, tensor: Tensor, peer: int, tag: int, finish: Callable[[], None] | None) -> Work:
        backend = self._courier.backend
        arguments = (backend.recv_anysource, [tensor]) if peer == ANYONE else (backend.recv, [tensor], peer)
        return self._start("recv", lambda: arguments[0](*arguments[1:], tag), tensor, peer, finish)

    def _start(
        self, verb: str, post: Callable[[], Any], tensor: Tensor, peer: int, finish: Callable[[], None] | None
    ) -> Work:
        try:
            pending = post()
        except RuntimeError as error:
            raise self._explain(Broken(peer, error), verb) from None

        def end(broken: Broken | None) -> None:
            try:
                if broken:
                    broken.timeout = work.reached
                    raise self._explain(broken, verb)
                if verb == "recv":
                    work.source = pending._source_rank()
                if finish:
                    finish()
            except Exception as error:
                work.complete(error)
            else:
                work.complete()

        work = _Message(tensor, self._courier, self._meeting)
        spawn(self._courier.errand([(peer, pending)], _FOR_EVER, end))
        return work


class _Message(Work):
    """The group's timeout counts from the wait. Gloo can take nothing back, so it ends the connections."""

    def __init__(self, tensor: Tensor, courier: Courier, meeting: Rendezvous) -> None:
        super().__init__(None, [tensor])
        self._courier, self._meeting = courier, meeting
        self.reached: float | None = None

    def _block(self, seconds: float | None) -> None:
        if seconds is None:
            with contextlib.suppress(WaitTimeout):
                return super()._block(min(self._meeting.timeout, _FOR_EVER))
            self.reached = self._meeting.timeout
            self._courier.break_off()
        return super()._block(seconds)


def spawn(task: Callable[[], None]) -> None:
    threading.Thread(target=task, name="paceline-gloo", daemon=True).start()
