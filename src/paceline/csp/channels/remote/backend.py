"""The backend of a channel that lives on another host, whose server runs each call."""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from paceline.csp.channels.core import refs
from paceline.csp.channels.core.backend import ITEM, ChannelBackend, RecvSlot
from paceline.csp.channels.core.leases import Lease, sharing_lock
from paceline.csp.channels.core.refs import ChannelHandle, SelectCase
from paceline.csp.channels.core.states import RECEIVER
from paceline.csp.channels.core.waiter import Waiter
from paceline.csp.channels.messages import CLOSED, EncodedValue, encode, send_refused
from paceline.csp.channels.remote.client import ChannelClient, ChannelMoved, ReplyFuture, clients
from paceline.csp.channels.remote.protocol import (
    ChannelOp,
    ChannelReply,
    RemoteCase,
    ReplyStatus,
    SelectRequest,
    parts_of,
)
from paceline.errors import PeerError
from paceline.wire.connection import BadFrame


class RemoteBackend:
    """A `ChannelBackend` that can do nothing at once: each call becomes a `RemoteSelect`.

    It connects when it is first used.
    """

    def __init__(self, handle: ChannelHandle) -> None:
        self.handle = msgspec.structs.replace(handle, serial=0)
        self.address = handle.address
        self._process = os.getpid()
        self._lease: Lease[ChannelClient] | None = None

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and self._lease and self._process == os.getpid():
            client = self._lease.resource
            client.joined.discard(self.handle.name)
            client.post(ChannelOp.LEAVE, self.handle)

    @property
    def client(self) -> ChannelClient:
        """The connection to the server, where this process joins the channel at first use."""
        if not self._lease:
            with sharing_lock:
                lease = clients.lease(self.address)
                lease.resource.joined.add(self.handle.name)
                lease.resource.post(ChannelOp.JOIN, self.handle)
                self._lease = lease
        return self._lease.resource

    def to_item(self, value: Any, _move: bool) -> EncodedValue:
        """The encoded value. It needs no copy, since a send waits for its reply."""
        return encode(value)

    def try_send(self, _item: Any) -> bool:
        """False: only the server can tell."""
        return False

    def try_recv(self, _slot: RecvSlot, _spins: bool = False) -> bool:
        """False: only the server can tell."""
        return False

    def put_back(self, slot: RecvSlot) -> None:
        """Send an item back to the server. It is lost if that is gone."""
        with contextlib.suppress(PeerError):
            try:
                self.client.command(ChannelOp.PUT_BACK, self.handle, slot[ITEM])
            except ChannelMoved:
                self._successor().put_back(slot)

    def close(self) -> None:
        """Close the channel at its server."""
        try:
            self.client.command(ChannelOp.CLOSE, self.handle)
        except ChannelMoved:
            self._successor().close()

    def pin(self, handle: ChannelHandle) -> None:
        """Have the server keep the channel for a handle that this process issues."""
        self._try_command(ChannelOp.PIN, handle)

    def redeem(self, handle: ChannelHandle) -> None:
        """Become a holder, in place of a pinned handle."""
        self._try_command(ChannelOp.JOIN, handle)

    def _try_command(self, op: ChannelOp, handle: ChannelHandle) -> None:
        with contextlib.suppress(ChannelMoved, PeerError):  # If the server is gone, the next call says so.
            self.client.command(op, handle)

    def _successor(self) -> ChannelBackend:
        """The local backend that replaced this one when the server exited."""
        return refs.by_name[self.handle.name].backend


class RemoteSelect(ReplyFuture):
    """A request to do one of several cases on remote channels.

    The first case's server makes the choice, and reaches the other channels for itself.

    Raises:
        ChannelMoved: One of the channels has just become local.
    """

    def __init__(self, cases: list[SelectCase], slot: RecvSlot, timeout: float, waiter: Waiter) -> None:
        self._backends = [backend for case in cases if type(backend := case.ref.backend) is RemoteBackend]
        if len(self._backends) < len(cases):
            raise ChannelMoved
        super().__init__(self._backends[0].client, waiter)
        self._cases = cases
        self._slot = slot
        self._timeout = timeout

    def start(self) -> None:
        """Send the request."""
        cases = []
        values = []
        for case, backend in zip(self._cases, self._backends, strict=True):
            if case.role == RECEIVER:
                cases.append(RemoteCase(backend.handle, None, 0))
            else:
                value = encode(case.item)
                values.append(value)
                cases.append(RemoteCase(backend.handle, value.header, len(value.parts)))
        request = SelectRequest(self.number, cases, self._timeout)
        self.client.loop.call_soon(partial(self.client.send_request, self, request, list(parts_of(*values))))

    def wait(self) -> None:
        """Block until the reply has come, or the waiter is cancelled."""
        self.wait_for_reply(time.monotonic() + self._timeout, is_cancellable=True)

    def is_done(self) -> bool:
        """Whether the reply has come."""
        return self.reply is not None

    def withdraw(self) -> None:
        """Cancel the request, and wait for the reply that tells whether it was done all the same."""
        if not self.reply:
            self.client.loop.call_soon(partial(self.client.cancel, self))
            self.wait_for_reply(time.monotonic())
            self.waiter.wake()  # In place of any wake-up that this wait took from the caller.

    def chosen(self) -> SelectCase | None:
        """The case that the server did, if any."""
        reply = self.checked_reply()
        if reply.status is ReplyStatus.REFUSED:
            raise send_refused()
        return None if reply.status is ReplyStatus.NOT_DONE else self._cases[reply.index]

    def set_reply(self, reply: ChannelReply, value: EncodedValue | None = None) -> None:
        """Fill the caller's slot with what was received, and wake the caller."""
        if not 0 <= reply.index < len(self._cases):
            raise BadFrame("it chose a case that was not offered")
        if value or reply.status is ReplyStatus.DRAINED:
            self._slot += value or CLOSED, self._backends[reply.index]
        super().set_reply(reply)
