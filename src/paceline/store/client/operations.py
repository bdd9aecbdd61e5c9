"""A client's requests and calls, and the scheduler that starts each call when its dependencies allow."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from paceline.graph.online import OnlineScheduler
from paceline.graph.ssa import Node
from paceline.store.protocol import Request
from paceline.values.memory import NOTHING
from paceline.work import Work

if TYPE_CHECKING:
    from paceline.store.client.client import StoreClient

# The scheduler's one variable for all the optimizers, as `reads` and `writes` take it. Every push reads it,
# so a call that writes it, such as a barrier, comes after all earlier pushes.
RULE_VARIABLES = ("rules",)


class PendingRequest:
    """One request to one server, with the memory that it borrows.

    Args:
        server: The server's index.
        request: The message.
        data: The bytes that go with it.
        into: Where the reply's data goes. If it is None, it is set to new memory when there is any data.
        ids: The row ids that go with it, as bytes.

    Attributes:
        call: The call that it is part of, from that call's start until the reply.
        result: The reply's result, or None after a failure. It is unset until then.
    """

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
        self.server = server
        self.request = request
        self.data = data
        self.into = into
        self.ids = ids

    @property
    def is_answered(self) -> bool:
        """Whether it has ended, with a reply or a failure."""
        return hasattr(self, "result")


class StoreCall(Work):
    """Requests that succeed or fail together, as the `Work` that a user waits for.

    Calls are ordered by the variables that they touch: `RULE_VARIABLES`, and one for each key.

    Args:
        client: The client that will run it.
        name: What an error calls it, such as "push".
        requests: Each server gets its own in this order.
        writes: Variables that it writes until all requests are *sent*, since a server takes them in order.
        reads: Variables that it reads until then.
        pulls: Variables that it reads until all requests are *answered*.
        priority: Among calls that may go, the highest is sent first.
        outputs: What `result` returns.
        finish: Runs after the last reply, unless a request failed.
    """

    def __init__(
        self,
        client: "StoreClient",
        name: str,
        requests: list[PendingRequest],
        writes: Sequence[str] = (),
        reads: Sequence[str] = (),
        pulls: Sequence[str] = (),
        priority: float = 0,
        outputs: Any = (),
        finish: Callable[[], object] | None = None,
    ) -> None:
        super().__init__(client.progress, outputs)
        self.client = client
        self.name = name
        self.requests = requests
        self.writes = writes
        self.reads = reads
        self.pulls = pulls
        self.priority = priority
        self.finish = finish
        self.num_unsent = self.num_unanswered = len(requests)
        self.is_started = False
        self.failure: BaseException | None = None  # That of the first request to fail.
        self.send_node: Node | None = None  # These two are None unless the call has overlapped another.
        self.reply_node: Node | None = None
        self.owner: object = None  # The `KVStore`, kept from the garbage collector, which would close it.

    def start(self) -> None:
        """Queue the requests on their servers' stubs, unless that has been done."""
        if not self.is_started:
            self.is_started = True
            self.client.dispatch(self)

    def detach(self) -> None:
        """Go on without the caller's memory: copy what is still to be sent, and discard what is pulled."""
        self.finish = None
        for pending in self.requests:
            if not pending.is_answered:
                pending.ids = memoryview(bytearray(pending.ids))
                pending.data = memoryview(bytearray(pending.data))
                pending.into = None

    def _block(self, seconds: float | None) -> None:
        self.client.wait(self, seconds)


class CallScheduler:
    """Starts each of a client's calls once the earlier calls that it depends on allow it.

    A call is two operations of an `OnlineScheduler`: one ends when its requests have been sent, and the other
    when they have been answered. The usual call is alone, and skips that: it gets its nodes only if another
    call comes before it has ended.

    Attributes:
        pending: The calls that have not ended, oldest first.
    """

    def __init__(self) -> None:
        self.pending: dict[StoreCall, None] = {}
        self._scheduler = OnlineScheduler()

    def add(self, call: StoreCall) -> None:
        """Take a new call, and start it if it depends on none that is pending."""
        oldest = next(iter(self.pending), None)
        self.pending[call] = None
        if oldest is None:
            call.start()
            return
        if oldest.send_node is None:  # It was alone until now.
            self._add_nodes(oldest)
            if not oldest.num_unsent:
                self.on_sent(oldest)
        self._add_nodes(call)

    def on_sent(self, call: StoreCall) -> None:
        """Note that a call's last request has left."""
        if call.send_node:
            self._scheduler.finish(call.send_node)
            self._scheduler.start_ready()

    def on_answered(self, call: StoreCall) -> None:
        """Note that a call has ended."""
        del self.pending[call]
        if call.reply_node:
            self._scheduler.finish(call.reply_node)
            self._scheduler.start_ready()
            call.send_node = call.reply_node = None  # They refer back to the call.

    def _add_nodes(self, call: StoreCall) -> None:
        scheduler = self._scheduler
        reads = (*call.reads, *call.pulls)
        call.send_node = scheduler.add(call.name, reads, tuple(call.writes), int(call.priority), call.start)
        call.reply_node = scheduler.add(call.name, tuple(call.pulls))
        scheduler.start_ready()
