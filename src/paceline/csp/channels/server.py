"""Serves this process's channels to their holders on other hosts. `remote/` is the other end.

Each request that may block runs as an ordinary select, on a thread of its own. That is why the server lies
above `selection`, and not inside `remote/`.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from paceline.csp.channels.core import refs
from paceline.csp.channels.core.backend import ITEM, RecvSlot
from paceline.csp.channels.core.refs import ChannelHandle, ChannelRef, SelectCase
from paceline.csp.channels.core.states import RECEIVER, SENDER
from paceline.csp.channels.core.waiter import Waiter
from paceline.csp.channels.messages import CLOSED, EncodedValue, encode
from paceline.csp.channels.remote.protocol import (
    NO_REPLY,
    SERVICE,
    ChannelCommand,
    ChannelOp,
    ChannelReply,
    Leftover,
    ReplyStatus,
    SelectRequest,
    ServerExit,
    allocate_value,
    parts_of,
)
from paceline.csp.channels.selection import choose
from paceline.errors import ChannelClosed
from paceline.util.threads import start_daemon
from paceline.wire.address import Address
from paceline.wire.connection import BadFrame
from paceline.wire.rpc.server import RpcServer, RpcSession
from paceline.wire.stream import Stream
from paceline.wire.transports.tcp import SILENT_SECONDS

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.005


class RunningSelect(NamedTuple):
    """A client's request that has yet to be answered."""

    waiter: Waiter
    thread: threading.Thread


class ChannelServer:
    """One TCP listener and one thread for all the channels that this process has passed on.

    Args:
        redeem: Gives this process's reference to a channel of another server, which a select may name too.
    """

    def __init__(self, redeem: Callable[[ChannelHandle], ChannelRef]) -> None:
        self.redeem = redeem
        self.sessions: set[ClientSession] = set()
        self.is_open = True
        self.is_exiting = False
        self._rpc = RpcServer(SERVICE, self._accept)
        self.loop = self._rpc.loop
        self._rpc.listen(Address.own()._replace(scheme="tcp"))
        self.address = str(self._rpc.address)
        start_daemon(self._run, "channel-server")

    def close(self) -> None:
        """Have the thread end and close the connections."""
        self.is_open = False
        self.loop.wake()

    def hand_over(self) -> None:
        """As the process exits: cancel the selects, and give the clients what would be lost with it."""
        with self.loop.lock:
            self.is_exiting = True
            sessions = list(self.sessions)
            selects = [select for session in sessions for select in session.selects.values()]
            joined = {ref for session in sessions for ref in session.joined.values()}
        logger.debug("The channel server at %s exits, with %d clients.", self.address, len(sessions))
        for select in selects:
            select.waiter.cancel()
        for select in selects:
            select.thread.join()

        closed = []
        for ref in joined:
            if self._send_leftovers(ref):
                closed.append(ref.name)
        for session in sessions:
            self.loop.call_soon(partial(session.connection.send, ServerExit(closed)))
        deadline = time.monotonic() + SILENT_SECONDS
        while self.sessions.intersection(sessions) and time.monotonic() < deadline:  # They hang up on that.
            time.sleep(_POLL_SECONDS)

    def _send_leftovers(self, ref: ChannelRef) -> bool:
        """If no other process here holds a channel, empty it into its last receiver. True if closed."""
        is_alone, _ = ref.host_backend.check_holders(force=True)
        last_receiver = next(iter(ref.remote_holders), None)
        if not (is_alone and last_receiver):
            return False
        while True:
            slot: RecvSlot = []
            if not ref.backend.try_recv(slot):
                return False
            if slot[ITEM] is CLOSED:
                return True
            self.loop.call_soon(partial(last_receiver.send_leftover, ref.name, encode(slot[ITEM])))

    def _accept(self, stream: Stream) -> None:
        self.sessions.add(ClientSession(stream, self))

    def _run(self) -> None:
        while self.is_open:
            self.loop.run_once(None)
        self._rpc.close()


class ClientSession(RpcSession):
    """The server's end of the connection from one process on another host.

    Attributes:
        joined: The channels that the client holds, by name.
        selects: Its running requests, by number.
    """

    def __init__(self, stream: Stream, server: ChannelServer) -> None:
        self.joined: dict[str, ChannelRef] = {}
        self.selects: dict[int, RunningSelect] = {}
        self._server = server
        self._exits_cleanly = False
        super().__init__(stream, server.loop, ChannelCommand | SelectRequest)

    def receive(self, message: ChannelCommand | SelectRequest, lengths: list[int]) -> Iterator[memoryview]:
        """Read one request, and do it or start it. A server that is exiting only cancels."""
        if isinstance(message, ChannelCommand):
            return self._receive_command(message, lengths)
        return self._receive_select(message, lengths)

    def lost(self, cause: BaseException) -> None:
        """Cancel the client's selects, and stop counting it as a holder."""
        logger.debug("A client of the channel server at %s has gone: %r", self._server.address, cause)
        for select in self.selects.values():
            select.waiter.cancel()
        for name, ref in list(self.joined.items()):
            if not self._exits_cleanly:
                ref.remote_death = "a process on another host died, or its connection was lost"
            self._leave(name)
        self._server.sessions.discard(self)

    def send_leftover(self, name: str, value: EncodedValue) -> None:
        """Give the client a value that is still in a channel as the server exits."""
        self.connection.send(Leftover(name, value.header), value.parts)

    def _receive_command(self, command: ChannelCommand, lengths: list[int]) -> Iterator[memoryview]:
        value = allocate_value(command.header, lengths)
        yield from parts_of(value)
        if command.op is ChannelOp.CANCEL:
            if select := self.selects.get(command.number):
                select.waiter.cancel()
        elif not self._server.is_exiting:
            reply = self._run_command(command, value)
            if command.number != NO_REPLY:
                self.connection.send(reply)

    def _run_command(self, command: ChannelCommand, value: EncodedValue | None) -> ChannelReply:
        op = command.op
        handle = command.handle
        if op is ChannelOp.CLEAN_EXIT:
            self._exits_cleanly = True
        elif handle is None or (op is ChannelOp.PUT_BACK and value is None):
            raise BadFrame("it sent an incomplete command")
        elif op is ChannelOp.LEAVE:
            self._leave(handle.name)
        elif (ref := _hosted(handle)) is None:
            return ChannelReply(command.number, ReplyStatus.FAILED, failure=self._channel_is_gone())
        elif op is ChannelOp.JOIN:
            if ref.name not in self.joined:
                self.joined[ref.name] = ref
                ref.remote_holders.append(self)
            ref.unpin(handle.serial)
        elif op is ChannelOp.PIN:
            ref.pin(handle)
        elif op is ChannelOp.CLOSE:
            ref.backend.close()
        else:
            ref.backend.put_back([value])
        return ChannelReply(command.number, ReplyStatus.DONE)

    def _leave(self, name: str) -> None:
        if ref := self.joined.pop(name, None):
            ref.remote_holders.remove(self)
            ref.host_backend.notify_all()  # A blocked call may now be the last one.

    def _receive_select(self, request: SelectRequest, lengths: list[int]) -> Iterator[memoryview]:
        counts = [case.part_count for case in request.cases]
        if min(counts, default=-1) < 0 or sum(counts) != len(lengths) or not request.timeout >= 0:
            raise BadFrame("it sent a malformed select")
        remaining = iter(lengths)
        values = [
            allocate_value(case.header, list(islice(remaining, case.part_count))) for case in request.cases
        ]
        yield from parts_of(*values)
        if not self._server.is_exiting:
            waiter = Waiter()
            thread = start_daemon(partial(self._run_select, request, values, waiter), "channel-select")
            self.selects[request.number] = RunningSelect(waiter, thread)

    def _run_select(self, request: SelectRequest, values: list[EncodedValue | None], waiter: Waiter) -> None:
        """On the request's own thread. `values` has what each case would send, or None for a receive."""
        reply = ChannelReply(request.number, ReplyStatus.NOT_DONE)
        slot: RecvSlot = []
        chosen = received = None
        try:
            cases = [
                SelectCase(self._resolve(case.handle), SENDER if value else RECEIVER, value, index)
                for index, (case, value) in enumerate(zip(request.cases, values, strict=True))
            ]
            timeout = None if request.timeout == math.inf else request.timeout
            chosen = cases[0] if cases[0].attempt(slot) else choose(cases, slot, timeout, waiter)
            if chosen:
                reply.status = ReplyStatus.DONE
                reply.index = chosen.index
            if slot and slot[ITEM] is CLOSED:
                reply.status = ReplyStatus.DRAINED
            elif slot:
                received = encode(slot[ITEM])
                reply.header = received.header
        except ChannelClosed:
            reply.status = ReplyStatus.REFUSED
        except Exception as error:  # The caller must hear of it, whatever it is.
            reply.status = ReplyStatus.FAILED
            reply.failure = str(error) or repr(error)
        self._server.loop.call_soon(partial(self._finish_select, reply, chosen, received))

    def _finish_select(
        self, reply: ChannelReply, chosen: SelectCase | None, received: EncodedValue | None
    ) -> None:
        self.selects.pop(reply.number, None)
        if chosen and received:
            if not self.connection.is_open:
                chosen.ref.backend.put_back([received])
                return
            holders = chosen.ref.remote_holders
            if self in holders:  # The last to receive gets the leftovers.
                holders.insert(0, holders.pop(holders.index(self)))
        # A select that `hand_over` cancelled gets no reply: the client makes it again after `ServerExit`.
        if reply.status is not ReplyStatus.NOT_DONE or not self._server.is_exiting:
            self.connection.send(reply, list(parts_of(received)))

    def _resolve(self, handle: ChannelHandle) -> ChannelRef:
        if handle.address != self._server.address:
            return self._server.redeem(handle)
        ref = _hosted(handle)
        if ref is None:
            raise LookupError(self._channel_is_gone())
        return ref

    def _channel_is_gone(self) -> str:
        return f"The channel at {self._server.address} is gone: no process there holds it any longer."


def _hosted(handle: ChannelHandle) -> ChannelRef | None:
    """This process's reference to a channel that lives on this host.

    A process that redeems its own handle after the channel has gone has a remote reference, to itself.
    """
    ref = refs.by_name.get(handle.name)
    return None if ref is None or ref.backend.address else ref
