"""`CallQueue`: keeps a group's collectives in the order of their calls, whichever threads run them."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from paceline.collectives.call import NO_ROOT, CallFields
from paceline.collectives.failures import ExitReason, unusable_error
from paceline.collectives.shm.transport import ShmTransport
from paceline.collectives.transport import Finish, Transport
from paceline.errors import PacelineError
from paceline.work import DONE, Progress, Work

logger = logging.getLogger(__name__)


class LeaveHook(Protocol):
    """Called just before a rank leaves its group."""

    def __call__(self, *, abort: bool, is_exiting: bool) -> None: ...


class CallQueue:
    """Runs tasks on a transport one at a time, first in, first out.

    A thread that waits for a task runs the queue itself. Otherwise a background thread does.

    Attributes:
        before_leaving: Lets the GPU collectives finish or abort while the transport still works.
    """

    def __init__(self, transport: Transport) -> None:
        self.before_leaving: LeaveHook | None = None
        self._transport = transport
        self._tasks: deque[tuple[Callable[[], object], Work]] = deque()
        self._progress = Progress("paceline-collectives", lambda: bool(self._tasks), self._run_next)
        self._lock = self._progress.lock  # Held by the thread that is using the transport.
        self._holds_lock = self._progress.is_driving
        self._closed_by: BaseException | None = None

    def submit(
        self,
        call: CallFields,
        buffers: list[Tensor],
        async_op: bool,
        outputs: list[Tensor],
        finish: Finish | None = None,
    ) -> Work:
        """Run a call on the transport, and then `finish`. `outputs` are the result of its `Work`.

        A blocking call with nothing ahead of it skips the queue.
        """
        if not (async_op or self._tasks or finish or self._holds_lock()) and self._lock.acquire(False):
            try:
                self._transport.run(call, buffers)
            finally:
                self._lock.release()
            return DONE

        def task() -> None:
            self._transport.run(call, buffers)
            if finish:
                finish()

        return self.enqueue(task, async_op, outputs)

    def enqueue(self, task: Callable[[], object], async_op: bool, outputs: list[Tensor]) -> Work:
        """Run `task`, which may use the transport, after all earlier ones. Unless `async_op`, wait for it."""
        if self._closed_by is not None:
            raise unusable_error(self._closed_by)
        self._progress.refuse_nesting()
        work = Work(self._progress, outputs)
        self._tasks.append((task, work))
        self._progress.post()
        if not async_op:
            work.wait()
        return work

    def all_reduce_fast_path(self) -> Callable[[Tensor, str], bool]:
        """A function that repeats a blocking all-reduce whose plan is cached, and returns whether it did.

        It is `Group.all_reduce`, `submit` and `ShmTransport.run` in one frame: that saves a third of a small
        call.
        """
        transport = self._transport
        if not isinstance(transport, ShmTransport):
            return lambda tensor, op: False
        # Closure variables, to save the attribute look-ups.
        find_plan = transport.bound_plans.get
        execute = transport.execute
        tasks = self._tasks
        holds_lock = self._holds_lock
        acquire = self._lock.acquire
        release = self._lock.release

        def try_all_reduce(tensor: Tensor, op: str) -> bool:
            try:
                # The key that `ShmTransport.run` makes: the call's fields, and the buffer's address.
                plan = find_plan(("all_reduce", tensor.dtype, tensor.numel(), op, NO_ROOT, tensor.data_ptr()))
            except RuntimeError:  # A sparse tensor has no address.
                return False
            if (
                plan is None
                or tasks
                or holds_lock()
                or tensor.is_neg()
                or not tensor.is_contiguous()
                or not acquire(False)
            ):
                return False
            try:
                execute(plan)
            finally:
                release()
            return True

        return try_all_reduce

    def close(self, abort: bool = False, reason: str = "it was destroyed.") -> None:
        """Leave the group: after the pending collectives, or with `abort` by making them fail.

        Later calls raise an error that ends with `reason`.
        """
        if self._closed_by is not None:
            return
        if self.before_leaving:
            self.before_leaving(abort=abort, is_exiting=False)
        self._closed_by = PacelineError("it was aborted." if abort else reason)
        logger.debug("Leaving a process group: %s", self._closed_by)
        if abort:
            self._transport.leave(ExitReason.ABORTED, self._closed_by)
        self._progress.stop()
        self._transport.leave(ExitReason.LEFT, self._closed_by)
        with self._lock:
            self._transport.close()

    def close_at_exit(self) -> None:
        """Leave without waiting for the peers, which may be waiting for this process to end."""
        if self._closed_by is not None:
            return
        if self.before_leaving:
            self.before_leaving(abort=False, is_exiting=True)
        reason = "the process is exiting."
        self._transport.leave(ExitReason.LEFT, PacelineError(reason))
        self.close(reason=reason)

    def disown(self) -> None:
        """Refuse all calls in a forked child, which would put its parent out of step. No peer is told."""
        self._closed_by = PacelineError("it belongs to the process that this one was forked from.")
        self._transport.leave(None, self._closed_by)

    def _run_next(self) -> None:
        task, work = self._tasks.popleft()
        try:
            task()
        except BaseException as failure:
            work.complete(failure)
            if not isinstance(failure, Exception):
                raise
        else:
            work.complete()
