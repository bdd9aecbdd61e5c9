"""Passing a channel on: in a ticket, or by a fork. And what becomes of this process's channels as it ends."""

import multiprocessing.util
import os
import resource
import secrets
from collections.abc import Sequence
from typing import Any

import msgspec

from paceline.cluster import exits
from paceline.csp.channels.core import refs
from paceline.csp.channels.core.refs import Hold, Ticket
from paceline.csp.channels.fork import handed_to_child
from paceline.csp.channels.local import LocalCore
from paceline.csp.channels.remote import client
from paceline.csp.channels.remote.client import RemoteCore
from paceline.csp.channels.remote.protocol import Verb
from paceline.csp.channels.selection import dice
from paceline.csp.channels.server import open_home
from paceline.csp.channels.shm import attachment, fd_server, zero_copy
from paceline.csp.channels.shm.attachment import Holder, Membership
from paceline.csp.channels.shm.backend import SharedCore
from paceline.shm import peers

_MAX_HEIRS = 8


def issue(hold: Hold, carrier: Any = None) -> Ticket:
    """A ticket, for which the channel is kept: if this process ends first, by a holder of `carrier`."""
    number = secrets.randbits(62) + 1
    if type(core := hold.core) is RemoteCore:
        core.tell(Verb.PIN, ticket := msgspec.structs.replace(core.ticket, number=number))
        return ticket
    doors: Sequence[int] = ()
    if peers.is_enabled() and (near := _share(hold)):
        heirs = [*(carrier.doors() if type(carrier) is SharedCore else ()), *near.doors()]
        doors = near.door.it.name, *list(dict.fromkeys(heirs))[:_MAX_HEIRS]
    hold.pin(ticket := hold.ticket(_address(hold), tuple(doors), number), carrier)
    return ticket


def _address(hold: Hold) -> str:
    hold.home = hold.home or open_home()
    return hold.home.it.address


def _share(hold: Hold) -> SharedCore | None:
    with refs.lock:
        core = hold.core
        if type(core) is not LocalCore:
            return None if core.address else core
        if not core.successor:
            successor = SharedCore.create(hold.capacity, fd_server.open_door)
            successor.join()
            core.move_into(successor)
            hold.core = successor
        return core.successor


class _Fork:
    """The child may use any channel, so all become shared. It holds at once those that it was handed."""

    def __init__(self) -> None:
        self._holds: list[Hold] = []
        self._cores: dict[Holder, Membership | None] = {}
        self._tickets: dict[Hold, Ticket] = {}
        self._photographs: list[Any] = []

    def prepare(self) -> None:
        refs.lock.acquire()
        self._holds = refs.alive(refs.known)
        handed = handed_to_child(self._holds) if self._holds else set()
        # A shared channel takes a descriptor. Past a part of the limit, the child connects as a guest would.
        room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4 if peers.is_enabled() else 0
        for hold in sorted(self._holds, key=lambda hold: hold not in handed):
            if len(attachment.every) < room:
                _share(hold)
            if type(core := hold.core) is SharedCore:
                if hold in handed:
                    self._cores[core] = core.enrol_child()
            elif hold in handed and (core.address or not room):
                self._tickets[hold] = issue(hold)
            else:
                self._tickets[hold] = core.ticket if core.address else hold.ticket(_address(hold))
        self._cores = dict.fromkeys(refs.alive(attachment.every)) | self._cores
        self._photographs = zero_copy.photograph()

    def end_in_parent(self) -> None:
        for membership in filter(None, self._cores.values()):
            os.close(membership[0])
        self._end()

    def end_in_child(self) -> None:
        try:
            dice.seed()
            client.running.clear()
            refs.pinned.clear()
            for hold in self._holds:
                hold.guests, hold.issued, hold.home = [], {}, None
            for core, membership in self._cores.items():
                core.inherit(membership)
            zero_copy.make_private(self._photographs)
            for hold, ticket in self._tickets.items():
                hold.core = RemoteCore(ticket)
                if ticket.number:
                    hold.core.tell(Verb.JOIN, ticket)
            _watch_exit()
        finally:
            self._end()

    def _end(self) -> None:
        self._holds, self._cores, self._tickets, self._photographs = [], {}, {}, []
        refs.lock.release()


_kept: list[Hold] = []


def _at_exit(if_clean: bool) -> None:
    is_clean = exits.is_clean(exits.uncaught())
    if is_clean != if_clean:
        return
    _kept.extend(refs.alive(refs.known))  # Being collected from here on would be a farewell.
    near = [hold for hold in _kept if type(hold.core) is SharedCore]
    for hold in near:
        for ticket, _ in list(hold.issued.values()):
            fd_server.bequeath(ticket, hold.core)
    for home in {hold.home.it for hold in _kept if hold.home}:
        home.leave()
    for hold in near:
        hold.core.say_farewell() if is_clean else hold.core.admit_failure()
    if is_clean:
        for link in list(client.running):
            link.finish()


def _watch_exit(_: object = None) -> None:
    """A child of `multiprocessing` runs no `atexit`. Between these two, it waits for its own children."""
    multiprocessing.util.Finalize(None, _at_exit, (False,), exitpriority=0)
    multiprocessing.util.Finalize(None, _at_exit, (True,), exitpriority=-1)


_fork = _Fork()
os.register_at_fork(
    before=_fork.prepare, after_in_parent=_fork.end_in_parent, after_in_child=_fork.end_in_child
)
multiprocessing.util.register_after_fork(_fork, _watch_exit)
_watch_exit()
