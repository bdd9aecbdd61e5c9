"""Serves this process's channels to guests on other hosts. Each call that they make runs on a thread here."""

import math
import threading
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice

from paceline.csp.channels.core import refs
from paceline.csp.channels.core.element_types import named
from paceline.csp.channels.core.leases import Lender
from paceline.csp.channels.core.refs import Case, Hold, Ticket
from paceline.csp.channels.core.states import RECEIVER, SENDER
from paceline.csp.channels.core.waiter import Waiter
from paceline.csp.channels.messages import CLOSED, Hand, Packed, pack
from paceline.csp.channels.remote.client import RemoteCore
from paceline.csp.channels.remote.protocol import (
    SERVICE,
    Answer,
    Choose,
    Goodbye,
    Legacy,
    Order,
    Outcome,
    Verb,
    parts_of,
    room_for,
)
from paceline.csp.channels.selection import choose
from paceline.csp.channels.shm.fd_server import fetch
from paceline.errors import ChannelClosed
from paceline.shm import peers
from paceline.wire.address import Address
from paceline.wire.connection import BadFrame, Connection
from paceline.wire.listener import Listener
from paceline.wire.loop import Loop
from paceline.wire.stream import Stream
from paceline.wire.tcp import SILENT_SECONDS


def redeem(ticket: Ticket) -> Hold:
    """This process's hold on a ticket's channel: in shared memory if that can be had, else as a guest."""
    hold = refs.known.get(ticket.name)
    if hold and ticket.number in hold.issued:
        hold.unpin(ticket.number)
        return hold
    if hold and not ticket.number:
        return hold
    if peers.is_enabled() and (near := fetch(ticket)):
        return near
    with refs.lock:
        hold = refs.known.get(ticket.name) or Hold(
            RemoteCore(ticket), ticket.capacity, named(ticket.kinds), ticket.name
        )
    core = hold.core
    (core if core.address == ticket.address else RemoteCore(ticket)).tell(Verb.JOIN, ticket)
    return hold


class Home:
    def __init__(self) -> None:
        self.loop, self.guests, self.is_open, self.is_leaving = Loop(), set[Guest](), True, False
        try:
            self._listener = Listener(Address.own()._replace(scheme="tcp"), SERVICE, self._admit)
        except BaseException:
            self.loop.close()
            raise
        self.address = str(self._listener.address)
        threading.Thread(target=self._run, name="paceline-channel-home", daemon=True).start()

    def close(self) -> None:
        self.is_open = False
        self.loop.kick()

    def leave(self) -> None:
        """As the process ends: leave what channels hold to their guests, who could not fetch it later."""
        with self.loop.lock:
            self.is_leaving, guests = True, list(self.guests)
            calls = [call for guest in guests for call in guest.calls.values()]
            held = {hold for guest in guests for hold in guest.held.values()}
        for waiter, _ in calls:
            waiter.cancel()
        for _, thread in calls:
            thread.join()
        closed = []
        for hold in held:
            if hold.core.survey(at_once=True)[0] and (heirs := list(hold.guests)):
                hand: Hand = []
                while hold.core.take(hand) and hand[0] is not CLOSED:
                    self.loop.soon(partial(heirs[0].bequeath, hold.name, pack(hand[0])))
                    hand = []
                closed += [hold.name] if hand else []
        for guest in guests:
            self.loop.soon(partial(guest.connection.send, Goodbye(closed)))
        deadline = time.monotonic() + SILENT_SECONDS
        while self.guests.intersection(guests) and time.monotonic() < deadline:  # They hang up on reading it.
            time.sleep(0.005)

    def _admit(self, stream: Stream) -> None:
        with self.loop.lock:
            self.guests.add(Guest(stream, self)) if self.is_open else stream.close()
        self.loop.kick()

    def _run(self) -> None:
        while self.is_open:
            self.loop.turn(None)
        self._listener.close()
        self.loop.close()


open_home = Lender(Home)


def _living_here(ticket: Ticket) -> Hold | None:
    """A process that redeems its own ticket after the channel has gone is only its own guest."""
    hold = refs.known.get(ticket.name)
    return None if hold is None or hold.core.address else hold


class Guest:
    """One process of another host."""

    def __init__(self, stream: Stream, home: Home) -> None:
        self.held: dict[str, Hold] = {}
        self.calls: dict[int, tuple[Waiter, threading.Thread]] = {}
        self._home, self._has_said_farewell = home, False
        self.connection = Connection(stream, home.loop, self, Order | Choose)

    def receive(self, message: Order | Choose, lengths: list[int]) -> Iterator[memoryview]:
        if isinstance(message, Order):
            yield from parts_of(value := room_for(message.header, lengths))
            if message.verb is Verb.CANCEL:
                if call := self.calls.get(message.number):
                    call[0].cancel()
            elif not self._home.is_leaving:
                answer = self._obey(message, value)
                if message.number:
                    self.connection.send(answer)
            return
        counts, left = [count for _, _, count in message.cases], iter(lengths)
        if min(counts, default=-1) < 0 or sum(counts) != len(lengths) or not message.timeout >= 0:
            raise BadFrame("it sent a malformed choice")
        values = [room_for(header, list(islice(left, count))) for _, header, count in message.cases]
        yield from parts_of(*values)
        if not self._home.is_leaving:
            arguments = message, values, (waiter := Waiter())
            thread = threading.Thread(target=self._serve, args=arguments, name="paceline-guest", daemon=True)
            self.calls[message.number] = waiter, thread
            thread.start()

    def drained(self) -> None:
        pass

    def lost(self, _cause: BaseException) -> None:
        for waiter, _ in self.calls.values():
            waiter.cancel()
        for name, hold in list(self.held.items()):
            if not self._has_said_farewell:
                hold.death = "a process on another host died, or its connection was lost"
            self._let_go(name)
        self._home.guests.discard(self)

    def bequeath(self, name: str, value: Packed) -> None:
        self.connection.send(Legacy(name, value.header), value.parts)

    def _obey(self, order: Order, value: Packed | None) -> Answer:
        verb, ticket = order.verb, order.ticket
        if verb is Verb.FAREWELL:
            self._has_said_farewell = True
        elif ticket is None or (verb is Verb.PUT_BACK and value is None):
            raise BadFrame("it sent an incomplete order")
        elif verb is Verb.LEAVE:
            self._let_go(ticket.name)
        elif (hold := _living_here(ticket)) is None:
            return Answer(order.number, Outcome.FAILED, failure=self._unknown())
        elif verb is Verb.JOIN:
            if hold.name not in self.held:
                self.held[hold.name] = hold
                hold.guests.append(self)
            hold.unpin(ticket.number)
        elif verb is Verb.PIN:
            hold.pin(ticket)
        elif verb is Verb.CLOSE:
            hold.core.close()
        else:
            hold.core.put_back([value])
        return Answer(order.number, Outcome.DONE)

    def _let_go(self, name: str) -> None:
        if hold := self.held.pop(name, None):
            hold.guests.remove(self)
            hold.core.stir()

    def _unknown(self) -> str:
        return f"The channel at {self._home.address} is gone: no process there holds it any longer."

    def _hold(self, ticket: Ticket) -> Hold:
        if ticket.address != self._home.address:
            return redeem(ticket)
        if (hold := _living_here(ticket)) is None:
            raise LookupError(self._unknown())
        return hold

    def _serve(self, message: Choose, values: list[Packed | None], waiter: Waiter) -> None:
        hand: Hand = []
        answer, chosen, value = Answer(message.number, Outcome.NOTHING), None, None
        try:
            cases = [
                Case(self._hold(ticket), SENDER if sent else RECEIVER, sent, index)
                for index, ((ticket, _, _), sent) in enumerate(zip(message.cases, values, strict=True))
            ]
            timeout = None if message.timeout == math.inf else message.timeout
            if chosen := cases[0] if cases[0].attempt(hand) else choose(cases, hand, timeout, waiter):
                answer.outcome, answer.index = Outcome.DONE, chosen.index
            if hand and hand[0] is CLOSED:
                answer.outcome = Outcome.DRAINED
            elif hand:
                answer.header = (value := pack(hand[0])).header
        except ChannelClosed:
            answer.outcome = Outcome.REFUSED
        except Exception as error:  # The caller must hear of it, whatever it is.
            answer.outcome, answer.failure = Outcome.FAILED, str(error) or repr(error)
        self._home.loop.soon(partial(self._reply, answer, chosen, value))

    def _reply(self, answer: Answer, chosen: Case | None, value: Packed | None) -> None:
        self.calls.pop(answer.number, None)
        if chosen and value:
            if not self.connection.is_open:
                return chosen.hold.core.put_back([value])
            if self in (guests := chosen.hold.guests):  # The last to receive is the heir.
                guests.insert(0, guests.pop(guests.index(self)))
        if answer.outcome is not Outcome.NOTHING or not self._home.is_leaving:
            self.connection.send(answer, list(parts_of(value)))
        return None
