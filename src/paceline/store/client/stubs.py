"""A client's proxy for one server: the base class, and the stub of a server in this process."""

import heapq
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

from paceline.store.client.operations import CallScheduler, PendingRequest, StoreCall
from paceline.store.layout import BLOCK_BYTES
from paceline.store.protocol import MAX_REQUESTS
from paceline.store.server.groups import WorkerState
from paceline.store.server.state import ServerState
from paceline.wire.rpc.client import PendingRequests

Defer = Callable[[Callable[[], object]], object]  # Has a task run soon, under the client's lock.
Frame = list[tuple[int, PendingRequest]]  # Requests that travel together, with their sequence numbers.

_arrival_order = itertools.count()


class ServerStub(ABC):
    """The queue of requests to one server. They leave by priority, many to a frame, and each ends once.

    Requests are numbered as they leave, so a server sees ascending numbers whatever their priorities. Sending
    is deferred, so that calls made together travel together. Everything runs under the client's lock.

    Attributes:
        name: What an error calls the server.
        failure: The error that ends all of its requests, once there is one.
    """

    def __init__(self, name: str, scheduler: CallScheduler, defer: Defer) -> None:
        self.name = name
        self.failure: BaseException | None = None
        self._scheduler = scheduler
        self._defer = defer
        # A heap of (-priority, order of arrival, one call's requests).
        self._queue: list[tuple[float, int, deque[PendingRequest]]] = []
        self._unanswered = PendingRequests[PendingRequest]()
        self._is_flush_scheduled = False

    def post(self, requests: list[PendingRequest], priority: float) -> None:
        """Queue one call's requests to this server."""
        heapq.heappush(self._queue, (-priority, next(_arrival_order), deque(requests)))
        self._schedule_flush()

    def has_requests_of(self, call: StoreCall) -> bool:
        """Whether any of a call's requests are queued or unanswered here."""
        queued = (requests[0] for _, _, requests in self._queue)
        return any(pending.call is call for pending in itertools.chain(self._unanswered.values(), queued))

    def fail(self, error: BaseException) -> None:
        """End all requests, and all later ones, with this error, or with an earlier one."""
        self.failure = self.failure or error
        self.fail_pending(self.failure)

    def fail_pending(self, error: BaseException) -> None:
        """End the requests that are unanswered or queued with this error."""
        while self._unanswered or self._take_frame():
            self._complete(next(iter(self._unanswered)), error, None)

    def release_memory(self) -> None:  # noqa: B027
        """Stop using any memory of requests that have been detached from their caller."""

    @abstractmethod
    def flush(self) -> None:
        """Send what may be sent now."""

    def _schedule_flush(self) -> None:
        if not self._is_flush_scheduled:
            self._is_flush_scheduled = True
            self._defer(self._flush_or_fail)

    def _flush_or_fail(self) -> None:
        self._is_flush_scheduled = False
        if self.failure:
            self.fail_pending(self.failure)
        else:
            self.flush()

    def _take_frame(self) -> Frame:
        """Take about a block's worth of requests from the queue. They then count as sent."""
        queue = self._queue
        unanswered = self._unanswered
        frame: Frame = []
        nbytes = 0
        while queue and nbytes < BLOCK_BYTES and len(frame) < MAX_REQUESTS:
            _, _, requests = queue[0]
            pending = requests.popleft()
            if not requests:
                heapq.heappop(queue)
            number = next(unanswered.numbers)
            unanswered[number] = pending
            frame.append((number, pending))
            nbytes += len(pending.data) + len(pending.ids)
            call = pending.call
            call.num_unsent -= 1
            if not call.num_unsent:
                self._scheduler.on_sent(call)
        return frame

    def _complete(self, number: int, failure: BaseException | None, result: Any) -> None:
        """End one request, and with the last of a call, the call."""
        pending = self._unanswered.pop(number)
        pending.result = result
        call = pending.call
        del pending.call  # No cycle is left to keep the caller's tensors.
        call.failure = call.failure or failure
        call.num_unanswered -= 1
        if not call.num_unanswered:
            call.client.end_call(call)


class LocalStub(ServerStub):
    """The stub of a server in this process. It calls the state machine directly, as its `WorkerSession`."""

    def __init__(self, scheduler: CallScheduler, defer: Defer, state: ServerState) -> None:
        super().__init__("this worker", scheduler, defer)
        self.worker: WorkerState | None = None
        self._state = state

    def flush(self) -> None:
        """Handle one frame, and defer the rest, so as to keep in step with what other workers send."""
        frame = self._take_frame()
        if self._queue:
            self._schedule_flush()
        try:
            for number, pending in frame:
                self._state.handle(self, number, pending.request, pending.ids, pending.data)
        except BaseException as interruption:
            for number, _ in frame:
                self.reply(number, interruption)
            raise

    def reply(self, number: int, outcome: Any) -> None:
        """End a request with an exception, a result or a `LazyReply`, unless it has ended already."""
        pending = self._unanswered.get(number)
        if pending is None:
            return
        if isinstance(outcome, BaseException):
            self._complete(number, outcome, None)
            return
        if callable(outcome):
            outcome, data = outcome(pending.into)
            if pending.into is None:
                pending.into = memoryview(bytearray(data))
            elif data is not pending.into:
                pending.into[:] = data
        self._complete(number, None, outcome)

    def disconnect(self) -> None:
        """Do nothing: there is no connection."""
