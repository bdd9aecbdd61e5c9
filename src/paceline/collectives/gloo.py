"""Gloo, which moves tensors between hosts."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.cluster.meeting import Meeting
from paceline.collectives.mailbox import ANYONE
from paceline.work import Work

Parcel = tuple[int, Tensor]  # A peer, and what goes to it or comes from it.
Pending = list[tuple[int, Any]]


def connect(meeting: Meeting, address: str, name: str = "gloo", is_lazy: bool = False) -> Any:
    """A Gloo backend that listens on `address`. A lazy one connects to a peer only on first use."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = timedelta(seconds=meeting.timeout)
    interfaces = "" if is_lazy else os.environ.get("GLOO_SOCKET_IFNAME", "")
    with _deferential_threads():
        named = [gloo.create_device(interface=name) for name in interfaces.split(",") if name]
        options._devices = named or [gloo.create_device(hostname=address, lazy_init=is_lazy)]
    return gloo(dist.PrefixStore(name, meeting.store), meeting.rank, meeting.size, options)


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
    """A transfer with `peer` failed."""

    def __init__(self, peer: int, error: RuntimeError) -> None:
        super().__init__(str(error))
        self.peer, self.is_timeout = peer, "Timed out" in str(error)


class Courier:
    """Sends and receives, which pair up in their order. `waiters` counts the threads that wait for any."""

    def __init__(self, meeting: Meeting, address: str, name: str) -> None:
        self.backend, self._meeting = connect(meeting, address, name), meeting
        self.waiters = 0
        self._is_broken = False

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
        timeout, peer = timedelta(seconds=max(seconds, 0.001)), ANYONE
        self.waiters += 1
        try:
            for peer, work in pending:  # noqa: B007
                work.wait(timeout)
        except RuntimeError as error:
            raise Broken(peer, error) from None
        finally:
            self.waiters -= 1

    def break_off(self) -> None:
        """From any thread: end all waits, here and at the peers. Gloo does so when any wait times out."""
        was_broken, self._is_broken = self._is_broken, True
        for peer in () if was_broken else set(range(self._meeting.size)) - {self._meeting.rank}:
            with contextlib.suppress(Broken):
                self.wait(self.post([], [(peer, torch.empty(1, device="cpu"))], 2**31 - 1), 0)


class Mailbox:
    """A program's own sends and receives. Gloo's end only inside a wait, so each gets a thread."""

    def __init__(
        self, courier: Courier, meeting: Meeting, explain: Callable[[Broken, str], Exception]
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

        def advance() -> None:
            try:
                self._courier.wait([(peer, pending)], self._meeting.timeout)
                if verb == "recv":
                    work.source = pending._source_rank()
                if finish:
                    finish()
            except Exception as error:
                work.complete(self._explain(error, verb) if isinstance(error, Broken) else error)
            else:
                work.complete()

        work = Work(None, [tensor])
        spawn(advance)
        return work


def spawn(task: Callable[[], None]) -> None:
    threading.Thread(target=task, name="paceline-gloo", daemon=True).start()
