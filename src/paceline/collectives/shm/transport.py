"""Collectives among ranks that share memory."""

import functools
import itertools
import mmap
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from paceline.cluster.deadline import Deadline
from paceline.cluster.rendezvous import Rendezvous
from paceline.collectives.call import DESCRIPTION_BYTES, Call, mismatch
from paceline.collectives.failures import Presence, refusal
from paceline.collectives.shm import rounds
from paceline.collectives.shm.p2p import Mailbox
from paceline.collectives.shm.plans import Plan, Slots
from paceline.errors import PeerError
from paceline.jit.compile import entry
from paceline.shm import segment as segments
from paceline.shm.peers import LocalPeers
from paceline.shm.segment import Segment, aligned

PLANS_KEPT = 512
_DIRECT_BYTES = 8 << 10  # Below this, a copy costs less than the second round that reading directly needs.


_address_of = torch.Tensor.data_ptr


class Route(NamedTuple):
    arguments: tuple[int, int, int, int]  # Of `rounds.run`. They point into the plan and the table.
    call: Call
    plan: Plan
    table: np.ndarray


class SharedTransport:
    """Runs one collective at a time; the group keeps them in order."""

    def __init__(self, meeting: Rendezvous, neighbours: LocalPeers) -> None:
        self._rank, self._size, self._names = meeting.rank, meeting.size, meeting.names
        self._neighbours, self._meeting = neighbours, meeting
        # A slot stays in the core's own cache, unless that would leave many ranks very thin lanes.
        capacity = aligned(min(max(256 << 10, self._size * (16 << 10)), 2 << 20))
        slots = Slots(self._rank, self._size, Presence.nbytes(self._size), capacity)
        mail = slots.address + 2 * self._size * slots.stride
        self._segment = self._pass_round(mail + Mailbox.nbytes(self._size))
        # By a call's fields and its buffers' addresses: all that there is to work out before it runs.
        self.routes: dict[tuple, Route] = {}
        self.presence = Presence(self._segment, neighbours, meeting, self.routes.clear)
        self.mailbox = Mailbox(self._segment, mail, meeting, self.presence)
        self._stamps = np.frombuffer(self._segment, np.int64, slots.stride * self._size // 4, slots.address)
        self._stamps = self._stamps.reshape(self._size, 2, -1)[:, :, rounds.STAMP]
        slots = slots._replace(address=self._segment.address + slots.address)
        self._table = np.zeros(2 * self._size + 1, np.int64)
        self._state = np.zeros(rounds.STATE_WORDS, np.int64)
        self._state[: rounds.ROUND] = *slots[:3], slots.stride, self._table.ctypes.data
        self._state_address: int = self._state.ctypes.data
        self.plan = functools.lru_cache(PLANS_KEPT)(lambda call, spacing: Plan(Call(*call), slots, spacing))
        self._allocations: weakref.WeakValueDictionary[int, Segment] = weakref.WeakValueDictionary()
        self._allocation_numbers = itertools.count(1)
        self._run = entry(rounds.run)
        self.calls = 0
        self.within: Call | None = None  # The call across hosts that this host's calls are part of.
        self.on_stall: Callable[[list[int]], None] | None = None  # Hears whom this rank is waiting for.

    def run(self, call: tuple, buffers: Sequence[torch.Tensor], timeout: float | None = None) -> None:
        """Run a `Call`, or a plain tuple of its fields, which is quicker to make."""
        key = (*call, *map(_address_of, buffers))
        self.follow(self.routes.get(key) or self._route(key, call, buffers), timeout)

    def follow(self, route: Route, timeout: float | None = None) -> None:
        self.calls += 1
        try:
            verdict = self._run(*route[0])
            if not verdict:
                return
            verdict = self._persist(verdict, route, timeout)
            if verdict == rounds.MISPLACED:  # Only some ranks brought shared tensors.
                route = self._staged(route)
                verdict = self._persist(self._run(*route.arguments), route, timeout)
        except BaseException as reason:
            self.presence.break_off(reason)
            raise
        if verdict == rounds.MISMATCHED:
            descriptions = torch.empty(self._size, DESCRIPTION_BYTES, dtype=torch.uint8, device="cpu")
            self.run(Call("all_gather", sizes=DESCRIPTION_BYTES), [route.call.description(), descriptions])
            self.calls -= 1
            raise mismatch(self.calls, self._names, descriptions)

    def _route(self, key: tuple, fields: tuple, buffers: Sequence[torch.Tensor]) -> Route:
        if self.presence.reason is not None:
            raise refusal(self.presence.reason)
        call, table = Call(*fields), np.array([0, *key[len(fields) :]], np.int64)
        is_large = bool(buffers) and buffers[0].nbytes >= _DIRECT_BYTES
        place, spacing = self._place(call, key[len(fields)]) if is_large and self._allocations else (0, 0)
        plan = self.plan(call, spacing)
        if len(self.routes) >= PLANS_KEPT:
            self.routes.clear()
        route = self.routes[key] = Route(
            (self._state_address, plan.address, place, table.ctypes.data), call, plan, table
        )
        return route

    def _staged(self, route: Route) -> Route:
        plan = self.plan(route.call, 0)
        return route._replace(arguments=(self._state_address, plan.address, 0, route.arguments[3]), plan=plan)

    def _persist(self, verdict: int, route: Route, timeout: float | None) -> int:
        """Run the plan to its end, looking after the peers whenever it stalls."""
        shown, stalled_at = str(self.within or route.call), None
        while verdict == rounds.STALLED:
            if stalled_at != self._state[rounds.ROUND]:
                stalled_at, self._told = self._state[rounds.ROUND], list[int]()
                patience = self._meeting.patience(shown, timeout)
            self._look_after(shown, patience)
            verdict = self._run(*route.arguments)
        return verdict

    def _look_after(self, call: str, patience: Deadline) -> None:
        if self.presence.reason is not None:
            raise refusal(self.presence.reason)
        # A rank may stamp and leave at any moment, so ask whether it is missing after whether it is gone.
        gone = self.presence.gone(self._missing())
        missing = self._missing()
        if gone := [rank for rank in gone if rank in missing]:
            raise self.presence.blame(gone, call)
        if missing:
            awaited = self.presence.awaited(missing)
            if self.on_stall and awaited != self._told:
                self.on_stall(awaited)
            self._told = awaited
            patience.check(awaited)

    def _missing(self) -> list[int]:
        current = self._state[rounds.ROUND]
        return np.flatnonzero(self._stamps[:, current & 1] <= current).tolist()

    def _place(self, call: Call, address: int) -> tuple[int, int]:
        """Where a buffer lies in shared memory, and how far apart the ranks' are; or zeros, to stage it."""
        is_even = len({*call.gets, *call.parts(0)}) <= 1
        if call.name in ("all_gather", "gather") or (is_even and not call.listed):
            for number, segment in self._allocations.items():
                spacing = len(segment) // self._size
                offset = address - segment.address - self._rank * spacing
                if 0 <= offset < spacing:
                    return number << 44 | offset, spacing
        return 0, 0

    def allocate(self, purpose: str, nbytes: int, per_rank: bool) -> Segment:
        """Zeroed memory that all ranks map: `nbytes` in all, or a whole number of pages for each rank."""
        self.run(Call(purpose), ())
        total = aligned(max(nbytes, 1), mmap.PAGESIZE) * (self._size if per_rank else 1)
        segment = self._pass_round(total, after=Call(purpose))
        if per_rank:
            self._allocations[next(self._allocation_numbers) % (1 << 18) + 1] = segment
            self.routes.clear()
            segment.on_unmap = self.routes.clear  # Its addresses may come back as private memory.
        return segment

    def _pass_round(self, nbytes: int, after: Call | None = None) -> Segment:
        """Rank 0 makes memory and sends it. Waiting in the barrier `after`, others see if it dies first."""
        if self._rank == 0:
            descriptor = segments.create(nbytes)
            self._neighbours.hand_out(descriptor)
            segment = Segment.take(descriptor)
        if after:
            self.run(after, ())
        return segment if self._rank == 0 else Segment.take(self._neighbours.receive(self._names[0]))

    def loss(self, ranks: Iterable[int], call: str) -> PeerError | None:
        gone = self.presence.gone(ranks)
        return self.presence.blame(gone, call) if gone else None

    def leave(self, fate: int | None, reason: BaseException) -> None:
        self.presence.leave(fate, reason)

    def close(self) -> None:
        self.mailbox.close()
        self._neighbours.close()
