"""Passing a channel on: in a ticket, or by a fork. And what becomes of this process's channels as it ends."""

import multiprocessing.util
import os
import resource
import secrets
import sys
from collections.abc import Sequence
from typing import Any

import msgspec

from paceline.csp import door, holds, remote
from paceline.csp.choice import dice
from paceline.csp.handed import handed_to_child
from paceline.csp.holds import Hold, Ticket
from paceline.csp.home import open_home
from paceline.csp.local import LocalCore
from paceline.csp.protocol import Verb
from paceline.csp.remote import RemoteCore
from paceline.csp.shared import Membership, SharedCore
from paceline.shm import neighbours

_MOST_HEIRS = 8


def issue(hold: Hold, carrier: Any = None) -> Ticket:
    """A ticket, for which the channel is kept. Should this process end first, a `carrier`'s holder keeps it."""
    number = secrets.randbits(62) + 1
    if type(core := hold.core) is RemoteCore:
        core.tell(Verb.PIN, ticket := msgspec.structs.replace(core.ticket, number=number))
        return ticket
    doors: Sequence[int] = ()
    if neighbours.is_enabled() and (shared := _share(hold)):
        heirs = [*(carrier.doors() if type(carrier) is SharedCore else ()), *shared.doors()]
        doors = shared.door.it.name, *list(dict.fromkeys(heirs))[:_MOST_HEIRS]
    hold.pin(ticket := hold.ticket(_address(hold), tuple(doors), number))
    return ticket


def _address(hold: Hold) -> str:
    hold.home = hold.home or open_home()
    return hold.home.it.address


def _share(hold: Hold) -> SharedCore | None:
    with holds.lock:
        core = hold.core
        if type(core) is not LocalCore:
            return core
        if not core.successor:
            shared = SharedCore.create(hold.capacity, door.open_door)
            shared.join()
            core.move_into(shared)
            hold.core = shared
        return core.successor


class _Fork:
    """Any channel may be used by the child, so all become shared. It holds at once those that it was handed."""

    def __init__(self) -> None:
        self._plan: dict[Hold, Membership | Ticket | None] = {}

    def prepare(self) -> None:
        holds.lock.acquire()
        if not (every := holds.every()):
            return
        handed = handed_to_child(every)
        # A shared channel takes a descriptor. Past a part of the limit, the child connects as a guest would.
        room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4 if neighbours.is_enabled() else 0
        room -= sum(type(hold.core) is SharedCore for hold in every)
        for hold in sorted(every, key=lambda hold: hold not in handed):
            if room > 0 and type(hold.core) is LocalCore:
                room -= 1
                _share(hold)
            if type(core := hold.core) is SharedCore:
                self._plan[hold] = core.enrol_child() if hold in handed else None
            elif hold in handed and (core.address or not neighbours.is_enabled()):
                self._plan[hold] = issue(hold)
            else:
                self._plan[hold] = core.ticket if core.address else hold.ticket(_address(hold))

    def end_in_parent(self) -> None:
        plan, self._plan = self._plan, {}
        holds.lock.release()
        for share in plan.values():
            if type(share) is tuple:
                os.close(share[0])

    def end_in_child(self) -> None:
        plan, self._plan = self._plan, {}
        holds.lock.release()
        dice.seed()
        remote.running.clear()
        holds.pinned.clear()
        for hold, share in plan.items():
            hold.guests, hold.issued, hold.home = [], {}, None
            if isinstance(share, Ticket):
                hold.core = RemoteCore(share)
                if share.number:
                    hold.core.tell(Verb.JOIN, share)
            else:
                hold.core.inherit(share)
                if share:
                    hold.core.join()
        _watch_exit()


_kept: list[Hold] = []


def _at_exit() -> None:
    error = sys.exception() or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
    _kept.extend(holds.every())  # Being collected from here on would be a farewell.
    for hold in _kept:
        if type(hold.core) is SharedCore:
            for ticket, _ in list(hold.issued.values()):
                door.bequeath(ticket, hold.core)
    for home in {hold.home.it for hold in _kept if hold.home}:
        home.leave()
    if is_clean:
        for hold in _kept:
            if type(hold.core) is SharedCore:
                hold.core.say_farewell()
        for link in list(remote.running):
            link.finish()


def _watch_exit(_: object = None) -> None:
    """A child of `multiprocessing` runs no `atexit`. This comes after the process's own children have ended."""
    multiprocessing.util.Finalize(None, _at_exit, exitpriority=-1)


_fork = _Fork()
os.register_at_fork(
    before=_fork.prepare, after_in_parent=_fork.end_in_parent, after_in_child=_fork.end_in_child
)
multiprocessing.util.register_after_fork(_fork, _watch_exit)
_watch_exit()
