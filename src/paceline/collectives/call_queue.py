"""Keeps a group's collectives in the order of their calls, whichever threads make and run them."""

from collections import deque
from collections.abc import Callable

from torch import Tensor

from paceline.collectives.failures import ABORTED, LEFT, refusal
from paceline.collectives.multihost.transport import HostsTransport
from paceline.collectives.shm.transport import SharedTransport
from paceline.errors import PacelineError
from paceline.work import DONE, Progress, Work


class Order:
    def __init__(self, transport: SharedTransport | HostsTransport) -> None:
        self._transport = transport
        self._queue: deque[tuple[Callable[[], object], Work]] = deque()
        self._progress = Progress("paceline-collectives", lambda: bool(self._queue), self._run_next)
        self._turn, self._has_turn = self._progress.turn, self._progress.has_turn
        self._end: BaseException | None = None
        self.before_leaving: Callable[[bool, bool], None] | None = None  # Hears: aborting? exiting?

    def submit(
        self,
        call: tuple,
        buffers: list[Tensor],
        later: bool,
        outputs: list[Tensor],
        finish: Callable[[], None] | None = None,
    ) -> Work:
        """Run a call on the transport and then `finish`: at once, if it blocks and nothing is ahead of it."""
        if not (later or self._queue or finish or self._has_turn()) and self._turn.acquire(False):
            try:
                self._transport.run(call, buffers)
            finally:
                self._turn.release()
            return DONE

        def task() -> None:
            self._transport.run(call, buffers)
            if finish:
                finish()

        return self.enqueue(task, later, outputs)

    def enqueue(self, task: Callable[[], object], later: bool, outputs: list[Tensor]) -> Work:
        """Run `task`, which may use the transport, after all earlier calls."""
        if self._end is not None:
            raise refusal(self._end)
        self._progress.refuse_nesting()
        work = Work(self._progress, outputs)
        self._queue.append((task, work))
        self._progress.post()
        if not later:
            work.wait()
        return work

    def express(self) -> Callable[[Tensor, str], bool]:
        """A function that does a blocking all-reduce if its route is known, and says whether it did.

        It is `Group.all_reduce`, `submit` and `SharedTransport.run` in one frame: that saves a third of a
        small call.
        """
        transport, queue, has_turn = self._transport, self._queue, self._has_turn
        if not isinstance(transport, SharedTransport):
            return lambda tensor, op: False
        find, follow = transport.routes.get, transport.follow
        acquire, release = self._turn.acquire, self._turn.release

        def all_reduce_again(tensor: Tensor, op: str) -> bool:
            try:
                route = find(("all_reduce", tensor.dtype, tensor.numel(), op, -1, tensor.data_ptr()))
            except RuntimeError:  # A sparse tensor has no address.
                return False
            if (
                not route
                or queue
                or has_turn()
                or tensor.is_neg()
                or not tensor.is_contiguous()
                or not acquire(False)
            ):
                return False
            try:
                follow(route)
            finally:
                release()
            return True

        return all_reduce_again

    def close(self, abort: bool = False, reason: str = "it was destroyed.") -> None:
        """Leave the group: after the pending collectives, or with `abort` by making them fail."""
        if self._end is None:
            if self.before_leaving:
                self.before_leaving(abort, False)
            self._end = PacelineError("it was aborted." if abort else reason)
            if abort:
                self._transport.leave(ABORTED, self._end)
            self._progress.stop()
            self._transport.leave(LEFT, self._end)
            with self._turn:
                self._transport.close()

    def exit(self) -> None:
        """Leave without waiting for peers, which may be waiting for this process to end."""
        if self._end is None:
            if self.before_leaving:
                self.before_leaving(False, True)
            self._transport.leave(LEFT, PacelineError("the process is exiting."))
            self.close(reason="the process is exiting.")

    def disown(self) -> None:
        """In a forked child, whose use of the group would put its parent out of step."""
        self._end = PacelineError("it belongs to the process that this one was forked from.")
        self._transport.leave(None, self._end)

    def _run_next(self) -> None:
        task, work = self._queue.popleft()
        try:
            task()
        except BaseException as failure:
            work.complete(failure)
            if not isinstance(failure, Exception):
                raise
        else:
            work.complete()
