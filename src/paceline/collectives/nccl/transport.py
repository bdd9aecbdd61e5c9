"""A group's collectives on GPUs: NCCL moves the data, while the hosts compare the calls in the background."""

import contextlib
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline import gpu
from paceline.cluster import exits
from paceline.collectives import failures
from paceline.collectives.call import Call
from paceline.collectives.nccl import calls
from paceline.errors import PacelineError, WaitTimeout, name_ranks
from paceline.work import DONE, Work

if TYPE_CHECKING:
    from paceline.collectives.group import Group

_WATCH_SECONDS = 0.5
_GRACE_SECONDS = 5.0  # A rank may finish its part of the last collective, and leave, before this one has.
_LATER_SECONDS = 60  # NCCL's own timeout ends the process and names nobody, so ours comes first.
_MAX_AHEAD = 1024  # Calls that are launched and not yet compared.


class GpuCollectives:
    """Nothing of NCCL exists until the first call, which waits for all ranks. Later ones only launch.

    Each comparison takes the call's place in the group's order. One that fails aborts NCCL, which frees any
    thread that is waiting for the GPU, and every later call of the group raises.
    """

    def __init__(self, group: "Group") -> None:
        self._group: Group = weakref.proxy(group)
        self._launching, self._ended = threading.RLock(), threading.Event()
        self._nccl: Any = None
        self._latest: tuple[Call, Any] | None = None  # With the event that follows it.
        self._launched = self._compared = 0
        self._failure: Exception | None = None

    def submit(
        self,
        fields: tuple,
        buffers: list[Tensor],
        later: bool,
        outputs: list[Tensor],
        finish: Callable[[], None] | None = None,
    ) -> Work:
        """Launch on the current stream; or if `later`, after that on the group's own stream."""
        call, device = Call(*fields), buffers[0].device
        if call.op:
            calls.reduction(call)
        with self._launching:
            self.check()
            devices = {buffer.device for buffer in buffers} | {self._device if self._nccl else device}
            if len(devices) > 1:
                raise ValueError(
                    f"{call.name} takes tensors on the one GPU that this rank uses in this group, but that "
                    f"would be {' and '.join(sorted(map(str, devices)))}."
                )
            if self._nccl is None:
                self._group.order.submit(_compared(call), [], False, [])
                self._connect(device)
            elif self._group.size > 1 or self._ended.is_set():
                comparison = self._group.enqueue(partial(self._compare, call), True, [])
                self._launched += 1
                if self._launched - self._compared >= _MAX_AHEAD:
                    comparison.wait()
            if not later:
                self._launch(call, buffers, finish)
                return DONE
            self._stream.wait_stream(gpu.stream(device))
            with gpu.on(self._stream, [*buffers, *outputs]):
                return GpuWork(self, self._stream, self._launch(call, buffers, finish), outputs)

    def after_all(self, outputs: list[Tensor]) -> Work:
        """One `Work` for all that has been launched, on the group's stream and on the current one."""
        self._stream.wait_stream(gpu.stream(self._device))
        return GpuWork(self, self._stream, self._stream.record_event(), outputs)

    def check(self) -> None:
        """Raise what the background has found."""
        if self._failure is not None:
            raise self._failure

    def _leave(self, abort: bool, is_exiting: bool) -> None:
        """A host is ahead of its GPU, so its last calls may still be under way. A failure ends the wait."""
        abort |= is_exiting and not exits.is_clean(exits.uncaught())
        if not abort:
            _poll(lambda: self._ended.is_set() or self._compared == self._launched, math.inf)
            self._wait_for_latest(math.inf)
        if not self._ended.is_set():
            self._ended.set()
            if abort:
                self._nccl.abort()
            elif not is_exiting:  # Then groups end in any order, and a shutdown may wait for other ranks.
                self._nccl.shutdown()

    def _connect(self, device: torch.device) -> None:
        from paceline.collectives.objects import gather_json

        group, meeting = self._group, self._group.meeting
        cards = gather_json(group, gpu.identity(device))
        for card in cards:
            if cards.count(card) > 1:
                sharers = name_ranks(
                    name for name, own in zip(group.names, cards, strict=True) if own == card
                )
                raise PacelineError(
                    f"NCCL needs a GPU for each rank, but {sharers} share {card}. Start at most one worker "
                    'a GPU, and call paceline.init() before the first use of "cuda".'
                )
        self._device, self._stream = device, gpu.new_stream(device)
        store = dist.PrefixStore("nccl", meeting.store)
        self._nccl = gpu.connect(store, group.rank, group.names, meeting.timeout + _LATER_SECONDS)
        group.order.before_leaving = self._leave
        if group.size > 1:
            threading.Thread(target=self._watch, name="paceline-nccl", daemon=True).start()

    def _launch(self, call: Call, buffers: list[Tensor], finish: Callable[[], None] | None) -> Any:
        try:
            with torch.inference_mode():
                calls.launch(self._nccl, call, buffers)
        except RuntimeError:  # NCCL knows only that it was aborted, or that a connection closed.
            self._ended.wait(2 * _WATCH_SECONDS)
            self.check()
            raise
        if finish:
            finish()
        self._latest = call, (event := gpu.stream(self._device).record_event())
        return event

    def _compare(self, call: Call) -> None:
        try:
            self._group.transport.run(_compared(call), [])
        except Exception as failure:
            self._fail(failure)
            raise
        finally:
            self._compared += 1

    def _watch(self) -> None:
        """A rank that dies after its call was compared leaves the others' kernels spinning."""
        group = self._group
        others = [name for name in group.names if name != group.names[group.rank]]
        with contextlib.suppress(ReferenceError):  # The group was dropped without being closed.
            while not self._ended.wait(_WATCH_SECONDS):
                loss = group.lost(others, _compared(self._latest[0]).name) if self._latest else None
                if loss and not self._wait_for_latest(_GRACE_SECONDS):
                    self._fail(loss)

    def _wait_for_latest(self, seconds: float) -> bool:
        return not (latest := self._latest) or _poll(
            lambda: self._ended.is_set() or latest[1].query(), seconds
        )

    def _fail(self, failure: Exception) -> None:
        if self._failure is None and not self._ended.is_set():
            self._failure = failure
            self._ended.set()
            # The program may make no further call to hear it from.
            print(f"paceline: results on the GPU are void from here: {failure}", file=sys.stderr, flush=True)
            self._group.transport.leave(failures.fate_after(failure), failure)
            self._nccl.abort()


class GpuWork(Work):
    """As with NCCL, `wait` makes the current stream wait; the host waits only if given a timeout."""

    def __init__(self, owner: GpuCollectives, stream: Any, event: Any, outputs: list[Tensor]) -> None:
        super().__init__(None, outputs)
        self._owner, self._stream, self._event = owner, stream, event

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if seconds and seconds > 0 and not _poll(self.is_completed, seconds):
            raise WaitTimeout(f"The operation did not complete within {seconds:g} s.")
        self._owner.check()
        gpu.stream(self._stream.device).wait_event(self._event)
        return True

    def get_future(self) -> torch.futures.Future:
        self._owner.check()
        future = gpu.future(self._stream.device)
        with gpu.on(self._stream):
            future.set_result(self._outputs)
        return future

    def is_completed(self) -> bool:
        return self.exception() is not None or self._event.query()

    def is_success(self) -> bool:
        return self.exception() is None and self._event.query()

    def exception(self) -> Any:
        return self._owner._failure


def stage_for_receiving(tensor: Tensor) -> tuple[Tensor, Callable[[], None]]:
    """Pinned memory to receive into, and what any thread then calls to fill the tensor.

    That waits only for what was launched before now. A later collective may be waiting for the sender.
    """
    staged, stream = gpu.pinned(tensor.shape, tensor.dtype), _receiving_stream(tensor.device)
    posted = gpu.stream(tensor.device).record_event()

    def finish() -> None:
        with gpu.on(stream), torch.inference_mode():
            posted.synchronize()
            tensor.data.copy_(staged, non_blocking=True)
            stream.synchronize()

    return staged, finish


@cache
def _receiving_stream(device: torch.device) -> Any:
    return gpu.new_stream(device)


def _compared(call: Call) -> Call:
    """A barrier that carries what ranks must agree on."""
    if call.gets:
        return call._replace(name="all_to_all on GPUs", listed=False)
    return Call(f"{call} on GPUs")


def _poll(is_done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (done := is_done()) and time.monotonic() < deadline:
        time.sleep(0.001)
    return done
