"""A group's collectives on GPUs: NCCL moves the data, while the hosts compare the calls in the background."""

import contextlib
import logging
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from paceline import gpu
from paceline.cluster import exits
from paceline.cluster.rendezvous import Rendezvous
from paceline.collectives.call import TEXT_BYTES, CallFields, CollectiveCall, pack_text, unpack_texts
from paceline.collectives.call_queue import CallQueue
from paceline.collectives.failures import ExitReason
from paceline.collectives.nccl import calls
from paceline.collectives.transport import Finish, Transport
from paceline.errors import PacelineError, PeerError, WaitTimeout, name_ranks
from paceline.util.threads import start_daemon
from paceline.work import DONE, Work

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.5
_GRACE_SECONDS = 5.0  # A rank may finish its part of the last collective, and leave, before this one has.
_NCCL_EXTRA_SECONDS = 60  # NCCL's own timeout ends the process and names nobody, so ours must come first.
_MAX_UNCOMPARED = 1024  # Calls that are launched and not yet compared.
_POLL_SECONDS = 0.001


class CpuGroup(Protocol):
    """What `GpuCollectives` needs of the `Group` that owns it."""

    rank: int
    size: int
    global_ranks: Sequence[int]
    rendezvous: Rendezvous
    transport: Transport
    queue: CallQueue

    def find_failure(self, global_ranks: Iterable[int], call: str) -> PeerError | None:
        """The error for a wait in `call` on these ranks, if one of them is known to be gone."""


class _Launch(NamedTuple):
    """A call that has been launched, and the CUDA event that follows it."""

    call: CollectiveCall
    event: Any


class GpuCollectives:
    """Launches a group's collectives on NCCL, and detects mismatches and dead ranks, which NCCL does not.

    NCCL is set up by the first call, which waits for all ranks. Later calls only launch, and put a comparison
    of the ranks' calls in the group's queue. One that fails aborts NCCL, which frees any thread that is
    waiting for the GPU, and every later call of the group raises.

    Attributes:
        failure: What the background has found, if anything.
    """

    def __init__(self, group: CpuGroup) -> None:
        self.failure: Exception | None = None
        self._group: CpuGroup = weakref.proxy(group)
        self._launch_lock = threading.RLock()
        self._ended = threading.Event()
        self._nccl: Any = None
        self._latest: _Launch | None = None
        self._launched = 0
        self._compared = 0

    def submit(
        self,
        fields: CallFields,
        buffers: list[Tensor],
        async_op: bool,
        outputs: list[Tensor],
        finish: Finish | None = None,
    ) -> Work:
        """`CallQueue.submit` for GPUs. It launches on the current stream, or if `async_op` on the group's."""
        call = CollectiveCall(*fields)
        device = buffers[0].device
        if call.op:
            calls.reduce_op(call)  # Raises before anything has happened.
        with self._launch_lock:
            self.check()
            self._check_devices(call, buffers)
            if self._nccl is None:
                self._group.queue.submit(_comparison(call), [], False, [])
                self._connect(device)
            elif self._group.size > 1 or self._ended.is_set():  # After the end, the queue refuses it.
                self._compare_in_background(call)
            if not async_op:
                self._launch(call, buffers, finish)
                return DONE
            self._stream.wait_stream(gpu.stream(device))
            with gpu.on(self._stream, [*buffers, *outputs]):
                event = self._launch(call, buffers, finish)
                return GpuWork(self, self._stream, event, outputs)

    def after_all(self, outputs: list[Tensor]) -> Work:
        """One `Work` for all that has been launched, on the group's stream and on the current one."""
        self._stream.wait_stream(gpu.stream(self._device))
        return GpuWork(self, self._stream, self._stream.record_event(), outputs)

    def check(self) -> None:
        """Raise `failure`, if there is one."""
        if self.failure is not None:
            raise self.failure

    def _check_devices(self, call: CollectiveCall, buffers: list[Tensor]) -> None:
        devices = {buffer.device for buffer in buffers}
        if self._nccl:
            devices.add(self._device)
        if len(devices) > 1:
            raise ValueError(
                f"{call.name} takes tensors on the one GPU that this rank uses in this group, but that "
                f"would be {' and '.join(sorted(map(str, devices)))}."
            )

    def _connect(self, device: torch.device) -> None:
        group = self._group
        self._refuse_shared_gpus(device)
        self._device: torch.device = device
        self._stream = gpu.new_stream(device)
        store = dist.PrefixStore("nccl", group.rendezvous.store)
        self._nccl = gpu.connect(
            store, group.rank, group.global_ranks, group.rendezvous.timeout + _NCCL_EXTRA_SECONDS
        )
        group.queue.before_leaving = self._leave
        if group.size > 1:
            start_daemon(self._watch, "nccl")
        logger.info("Rank %d of %d uses NCCL on %s.", group.rank, group.size, device)

    def _refuse_shared_gpus(self, device: torch.device) -> None:
        group = self._group
        rows = torch.empty(group.size, TEXT_BYTES, dtype=torch.uint8, device="cpu")
        gather = CollectiveCall("all_gather", sizes=TEXT_BYTES)
        group.queue.submit(gather, [pack_text(gpu.identity(device)), rows], False, [])
        users: dict[str, list[int]] = {}
        for global_rank, identity in zip(group.global_ranks, unpack_texts(rows), strict=True):
            users.setdefault(identity, []).append(global_rank)
        for identity, ranks in users.items():
            if len(ranks) > 1:
                raise PacelineError(
                    f"NCCL needs a GPU for each rank, but {name_ranks(ranks)} share {identity}. Start at "
                    'most one worker a GPU, and call paceline.init() before the first use of "cuda".'
                )

    def _launch(self, call: CollectiveCall, buffers: list[Tensor], finish: Finish | None) -> Any:
        """Launch on the current stream, and return the event that follows."""
        try:
            with torch.inference_mode():
                calls.launch(self._nccl, call, buffers)
        except RuntimeError:  # NCCL knows only that it was aborted, or that a connection closed.
            self._ended.wait(2 * _WATCH_SECONDS)
            self.check()
            raise
        if finish:
            finish()
        event = gpu.stream(self._device).record_event()
        self._latest = _Launch(call, event)
        return event

    def _compare_in_background(self, call: CollectiveCall) -> None:
        comparison = self._group.queue.enqueue(partial(self._compare, call), True, [])
        self._launched += 1
        if self._launched - self._compared >= _MAX_UNCOMPARED:
            comparison.wait()

    def _compare(self, call: CollectiveCall) -> None:
        try:
            self._group.transport.run(_comparison(call), [])
        except Exception as failure:
            self._fail(failure)
            raise
        finally:
            self._compared += 1

    def _watch(self) -> None:
        """The watchdog. A rank that dies after its call was compared leaves the others' kernels spinning."""
        group = self._group
        others = [rank for rank in group.global_ranks if rank != group.global_ranks[group.rank]]
        with contextlib.suppress(ReferenceError):  # The group was dropped without being closed.
            while not self._ended.wait(_WATCH_SECONDS):
                if not self._latest:
                    continue
                failure = group.find_failure(others, _comparison(self._latest.call).name)
                if failure and not self._wait_for_latest(_GRACE_SECONDS):
                    self._fail(failure)

    def _wait_for_latest(self, seconds: float) -> bool:
        """Whether the latest launch, or NCCL itself, ended within that time."""
        latest = self._latest
        return latest is None or _poll(lambda: self._ended.is_set() or latest.event.query(), seconds)

    def _fail(self, failure: Exception) -> None:
        if self.failure is None and not self._ended.is_set():
            self.failure = failure
            self._ended.set()
            # The program may make no further call to hear it from.
            print(f"paceline: results on the GPU are void from here: {failure}", file=sys.stderr, flush=True)
            self._group.transport.leave(ExitReason.after(failure), failure)
            self._nccl.abort()

    def _leave(self, *, abort: bool, is_exiting: bool) -> None:
        """End NCCL. The host runs ahead of its GPU, so it first waits for its last calls, or a failure."""
        if is_exiting and not exits.is_clean(exits.uncaught()):
            abort = True
        if not abort:
            _poll(lambda: self._ended.is_set() or self._compared == self._launched, math.inf)
            self._wait_for_latest(math.inf)
        if self._ended.is_set():
            return
        self._ended.set()
        if abort:
            self._nccl.abort()
        elif not is_exiting:  # At exit, groups end in any order, and a shutdown may wait for other ranks.
            self._nccl.shutdown()


class GpuWork(Work):
    """An asynchronous collective on a GPU, which has ended when `event` on `stream` has."""

    def __init__(self, owner: GpuCollectives, stream: Any, event: Any, outputs: list[Tensor]) -> None:
        super().__init__(None, outputs)
        self._owner = owner
        self._stream = stream
        self._event = event

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        """Make the current stream wait, as with NCCL. The host waits too only if it gives a timeout."""
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if seconds and seconds > 0 and not _poll(self.is_completed, seconds):
            raise WaitTimeout(f"The operation did not complete within {seconds:g} s.")
        self._owner.check()
        gpu.stream(self._stream.device).wait_event(self._event)
        return True

    def get_future(self) -> torch.futures.Future:
        """A future that is set at once, and makes its readers' streams wait for the collective."""
        self._owner.check()
        future = gpu.future(self._stream.device)
        with gpu.on(self._stream):
            future.set_result(self._outputs)
        return future

    def is_completed(self) -> bool:
        """Whether the GPU has finished it, or the group has failed."""
        return self.exception() is not None or self._event.query()

    def is_success(self) -> bool:
        """Whether the GPU has finished it, and the group has not failed."""
        return self.exception() is None and self._event.query()

    def exception(self) -> Any:
        """The group's failure, or None."""
        return self._owner.failure


def stage_for_receiving(tensor: Tensor) -> tuple[Tensor, Finish]:
    """Pinned memory to receive a message into, and what any thread then calls to fill the GPU's `tensor`.

    That waits only for what was launched before now. A later collective may be waiting for the sender.
    """
    staged = gpu.pinned(tensor.shape, tensor.dtype)
    stream = _receiving_stream(tensor.device)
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


def _comparison(call: CollectiveCall) -> CollectiveCall:
    """A barrier for the CPU transport, which carries what the ranks must agree on."""
    if call.recv_sizes:
        return call._replace(name="all_to_all on GPUs", is_list=False)
    return CollectiveCall(f"{call} on GPUs")


def _poll(is_done: Callable[[], bool], seconds: float) -> bool:
    """Whether `is_done` became true within that time. No backoff: the caller is waiting for a GPU."""
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
