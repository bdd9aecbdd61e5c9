"""A client's operations, and the order that the graph engine gives them."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from paceline.graph.ready_queue import ReadyQueue
from paceline.graph.ssa import Node, Operation, Versions
from paceline.store.protocol import Request
from paceline.values.memory import NOTHING
from paceline.work import Work

if TYPE_CHECKING:
    from paceline.store.client.client import Client

RULES = ("rules",)  # The variable that every push reads. Whatever writes it comes after all earlier pushes.


class PendingRequest:
    """One request to one server. Its answer's data goes `into` that memory, or else into new memory."""

    __slots__ = ("call", "data", "ids", "into", "request", "result", "server")
    call: "StoreCall"
    result: Any

    def __init__(
        self,
        server: int,
        request: Request,
        data: memoryview = NOTHING,
        into: memoryview | None = None,
        ids: memoryview = NOTHING,
    ) -> None:
        self.server, self.request, self.data, self.into, self.ids = server, request, data, into, ids


class StoreCall(Work):
    """Requests that succeed or fail together.

    It `writes` and `reads` variables until all are sent, since a server takes them in order. It reads those
    that it `pulls` until all are answered. `finish` runs then, unless one failed.
    """

    def __init__(
        self,
        client: "Client",
        name: str,
        asks: list[PendingRequest],
        writes: Sequence[str] = (),
        reads: Sequence[str] = (),
        pulls: Sequence[str] = (),
        priority: float = 0,
        outputs: Any = (),
        finish: Callable[[], object] | None = None,
    ) -> None:
        super().__init__(client.progress, outputs)
        self.client, self.name, self.asks, self.priority, self.finish = client, name, asks, priority, finish
        self.writes, self.reads, self.pulls = writes, reads, pulls
        self.unsent = self.unanswered = len(asks)
        self.is_started = False
        self.failure: BaseException | None = None
        self.nodes: list[Node] | None = None
        self.owner: object = None  # Kept from the garbage collector, which would close it.

    def start(self) -> None:
        if not self.is_started:
            self.is_started = True
            self.client.start(self)

    def detach(self) -> None:
        """Go on without the caller's memory."""
        self.finish = None
        for ask in self.asks:
            if not hasattr(ask, "result"):
                ask.ids, ask.data, ask.into = *map(_copy, (ask.ids, ask.data)), None

    def _block(self, seconds: float | None) -> None:
        self.client.wait(self, seconds)


def _copy(memory: memoryview) -> memoryview:
    return memoryview(bytearray(memory))


class Order:
    """Starts each call once those that it depends on allow it. A call that is alone needs no nodes."""

    def __init__(self) -> None:
        self.pending: dict[StoreCall, None] = {}
        self._versions, self._agenda = Versions(), ReadyQueue()

    def add(self, call: StoreCall) -> None:
        first = next(iter(self.pending), None)
        self.pending[call] = None
        if first is None:
            return call.start()
        if first.nodes is None:
            self._place(first)
            if not first.unsent:
                self.sent(first)
        return self._place(call)

    def sent(self, call: StoreCall) -> None:
        if call.nodes:
            self._finish(call.nodes[0])

    def answered(self, call: StoreCall) -> None:
        del self.pending[call]
        if call.nodes:
            self._finish(call.nodes[1])
            call.nodes = []

    def _place(self, call: StoreCall) -> None:
        reads, priority = (*call.reads, *call.pulls), int(call.priority)
        sending = Operation(call.name, call.start, reads, tuple(call.writes), priority, inline=True)
        answering = Operation(call.name, _nothing, tuple(call.pulls), inline=True)
        call.nodes = [self._versions.place(sending), self._versions.place(answering)]
        for node in call.nodes:
            self._agenda.add(node)
        self._run()

    def _finish(self, node: Node) -> None:
        self._agenda.finish(node)
        self._versions.retire(node)
        node.readers.clear()  # Or each node would keep all before it alive.
        self._run()

    def _run(self) -> None:
        while node := self._agenda.take(inline=True):
            node.operation.run()


def _nothing() -> None:
    pass
