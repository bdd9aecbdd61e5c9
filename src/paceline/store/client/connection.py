"""A client's way to one server: requests leave by priority, many to a frame, and each is answered once."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

from paceline.store.client.operations import Order, PendingRequest
from paceline.store.layout import BLOCK_BYTES
from paceline.store.protocol import MAX_REQUESTS
from paceline.store.server.groups import Member
from paceline.store.server.state import Keeper

Soon = Callable[[Callable[[], object]], object]

_arrivals = itertools.count()


class Link:
    """Requests are numbered as they leave. Sending is left for `soon`, so that calls can travel together."""

    def __init__(self, name: str, order: Order, soon: Soon) -> None:
        self.name, self.unanswered = name, dict[int, PendingRequest]()
        self.failure: BaseException | None = None
        self._order, self._soon, self._numbers = order, soon, itertools.count(1)
        self._queue: list[tuple[float, int, deque[PendingRequest]]] = []
        self._is_due = False

    def post(self, asks: list[PendingRequest], priority: float) -> None:
        heapq.heappush(self._queue, (-priority, next(_arrivals), deque(asks)))
        self._pump_soon()

    def holds(self, call: object) -> bool:
        queued = (asks[0] for _, _, asks in self._queue)
        return any(ask.call is call for ask in itertools.chain(self.unanswered.values(), queued))

    def fail(self, failure: BaseException) -> None:
        """End all requests, and all later ones, with this error."""
        self.failure = self.failure or failure
        while self.unanswered or self._take():
            self._settle(next(iter(self.unanswered)), self.failure, None)

    def let_go(self) -> None:
        """Stop using memory that requests have lent."""

    def _pump_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._soon(self._pump)

    def _pump(self) -> None:
        self._is_due = False
        if self.failure:
            self.fail(self.failure)
        else:
            self._send()

    def _send(self) -> None:
        raise NotImplementedError

    def _take(self) -> list[tuple[int, PendingRequest]]:
        """The next frame's requests."""
        queue, frame, total = self._queue, list[tuple[int, PendingRequest]](), 0
        while queue and total < BLOCK_BYTES and len(frame) < MAX_REQUESTS:
            asks = queue[0][2]
            ask = self.unanswered[number := next(self._numbers)] = asks.popleft()
            if not asks:
                heapq.heappop(queue)
            frame.append((number, ask))
            total += len(ask.data) + len(ask.ids)
            call = ask.call
            call.unsent -= 1
            if not call.unsent:
                self._order.sent(call)
        return frame

    def _settle(self, number: int, failure: BaseException | None, result: Any) -> None:
        ask = self.unanswered.pop(number)
        ask.result, call = result, ask.call
        del ask.call  # No cycle is left to keep the caller's tensors.
        call.failure = call.failure or failure
        call.unanswered -= 1
        if not call.unanswered:
            call.client.end(call)


class DirectLink(Link):
    """To a keeper in this process. It takes a frame at a time, to keep in step with what others send."""

    def __init__(self, name: str, order: Order, soon: Soon, keeper: Keeper) -> None:
        super().__init__(name, order, soon)
        self.keeper = keeper
        self.member: Member | None = None

    def answer(self, number: int, outcome: Any) -> None:
        if (ask := self.unanswered.get(number)) is None:
            return None
        if isinstance(outcome, BaseException):
            return self._settle(number, outcome, None)
        if callable(outcome):
            outcome, data = outcome(ask.into)
            if ask.into is None:
                ask.into = memoryview(bytearray(data))
            elif data is not ask.into:
                ask.into[:] = data
        return self._settle(number, None, outcome)

    def hang_up(self) -> None:
        pass

    def _send(self) -> None:
        frame = self._take()
        if self._queue:
            self._pump_soon()
        try:
            for number, ask in frame:
                self.keeper.handle(self, number, ask.request, ask.ids, ask.data)
        except BaseException as interruption:
            for number, _ in frame:
                self.answer(number, interruption)
            raise
