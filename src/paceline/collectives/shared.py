"""Collectives among ranks that share memory."""

import functools
import itertools
import mmap
import weakref
from collections.abc import Sequence

import numpy as np
import torch

from paceline.cluster.meeting import Meeting
from paceline.cluster.patience import Patience
from paceline.collectives import rounds
from paceline.collectives.call import DESCRIPTION_BYTES, Call, mismatch
from paceline.collectives.mailbox import Mailbox
from paceline.collectives.plans import Plan, Slots
from paceline.collectives.presence import Presence, refusal
from paceline.shm import segment as segments
from paceline.shm.neighbours import Neighbours
from paceline.shm.segment import Segment, aligned

PLANS_KEPT = 512
_DIRECT_BYTES = 8 << 10  # Below this, a copy costs less than the second round that reading directly needs.


class SharedTransport:
    """Runs one collective at a time; the group keeps them in order."""

    def __init__(self, meeting: Meeting, neighbours: Neighbours) -> None:
        self._rank, self._size, self._names = meeting.rank, meeting.size, meeting.names
        self._neighbours, self.timeout = neighbours, meeting.timeout
        # A slot stays in the core's own cache, unless that would leave many ranks very thin lanes.
        capacity = aligned(min(max(256 << 10, self._size * (16 << 10)), 2 << 20))
        slots = Slots(self._rank, self._size, Presence.nbytes(self._size), capacity)
        mail = slots.address + 2 * self._size * slots.stride
        self._segment = self._pass_round(mail + Mailbox.nbytes(self._size))
        self._presence = Presence(self._segment, neighbours, self._rank, self._names)
        self.mailbox = Mailbox(self._segment, mail, meeting, self._presence)
        self._stamps = np.frombuffer(self._segment, np.int64, slots.stride * self._size // 4, slots.address)
        self._stamps = self._stamps.reshape(self._size, 2, -1)[:, :, rounds.STAMP]
        slots = slots._replace(address=self._segment.address + slots.address)
        self._table = np.zeros(2 * self._size + 1, np.int64)
        self._state = np.zeros(rounds.STATE_WORDS, np.int64)
        self._state[: rounds.ROUND] = *slots[:3], slots.stride, self._table.ctypes.data
        self._state_address: int = self._state.ctypes.data
        self.plan = functools.lru_cache(PLANS_KEPT)(lambda call, spacing=0: Plan(Call(*call), slots, spacing))
        self._allocations: weakref.WeakValueDictionary[int, Segment] = weakref.WeakValueDictionary()
        self._allocation_numbers = itertools.count(1)
        self._has_allocated = False
        self.calls = 0

    def run(self, call: tuple, buffers: Sequence[torch.Tensor], timeout: float | None = None) -> None:
        """Run a `Call`, which may be a plain tuple of its fields: that saves a tenth of a small collective."""
        if self._presence.reason is not None:
            raise refusal(self._presence.reason)
        self.calls += 1
        count, first, second, listed, place = len(buffers), 0, 0, 0, 0
        if count == 1:
            first = buffers[0].data_ptr()
        elif count == 2:
            first, second = buffers[0].data_ptr(), buffers[1].data_ptr()
        elif count:
            table = np.array([0, *[buffer.data_ptr() for buffer in buffers]], np.int64)
            first, listed = int(table[1]), table.ctypes.data
        if self._has_allocated and count and buffers[0].nbytes >= _DIRECT_BYTES:
            place, plan = self._plan_in_place(Call(*call), first)
        else:
            plan = self.plan(call)
        try:
            verdict = rounds.run(self._state_address, plan.address, place, first, second, listed)
            if verdict == rounds.FINISHED:
                return
            verdict = self._persist(verdict, call, timeout, plan.address, place, first, second, listed)
            if verdict == rounds.MISPLACED:  # Only some ranks brought shared tensors.
                plan = self.plan(call)
                verdict = self._persist(None, call, timeout, plan.address, 0, first, second, listed)
        except BaseException as reason:
            self._presence.break_off(reason)
            raise
        if verdict == rounds.MISMATCHED:
            descriptions = torch.empty(self._size, DESCRIPTION_BYTES, dtype=torch.uint8)
            self.run(Call("all_gather", sizes=DESCRIPTION_BYTES), [Call(*call).description(), descriptions])
            self.calls -= 1
            raise mismatch(self.calls, self._names, descriptions)

    def _persist(self, verdict: int | None, call: tuple, timeout: float | None, *arguments: int) -> int:
        """Run the plan to its end, looking after the peers whenever it stalls."""
        shown, patience, stalled_at = str(Call(*call)), None, None
        while verdict is None or verdict == rounds.STALLED:
            if verdict is not None:
                if patience is None or stalled_at != self._state[rounds.ROUND]:
                    patience = Patience(self._names[self._rank], shown, timeout or self.timeout)
                    stalled_at = self._state[rounds.ROUND]
                self._look_after(shown, patience)
            verdict = rounds.run(self._state_address, *arguments)
        return verdict

    def _look_after(self, call: str, patience: Patience) -> None:
        if self._presence.reason is not None:
            raise refusal(self._presence.reason)
        # A rank may stamp and leave at any moment, so whether it is missing is asked after whether it is gone.
        gone = self._presence.gone(self._missing())
        missing = self._missing()
        if gone := [rank for rank in gone if rank in missing]:
            raise self._presence.blame(gone, call)
        if missing:
            patience.check(self._names[rank] for rank in missing)

    def _missing(self) -> list[int]:
        current = self._state[rounds.ROUND]
        return np.flatnonzero(self._stamps[:, current & 1] <= current).tolist()

    def _plan_in_place(self, call: Call, address: int) -> tuple[int, Plan]:
        """The plan that reads the peers' buffers directly, if ours is shared and theirs look like it."""
        alike = call.name in ("all_gather", "gather") or (not call.listed and len({*call.gets}) <= 1)
        for number, segment in self._allocations.items() if alike else ():
            spacing = len(segment) // self._size
            offset = address - segment.address - self._rank * spacing
            if 0 <= offset < spacing and (not call.gets or call.gets == call.sizes):
                return number << 44 | offset, self.plan(call, spacing)
        return 0, self.plan(call)

    def allocate(self, purpose: str, nbytes: int, per_rank: bool) -> Segment:
        """Zeroed memory that all ranks map: `nbytes` in all, or a whole number of pages for each rank."""
        self.run(Call(purpose), ())
        total = aligned(max(nbytes, 1), mmap.PAGESIZE) * (self._size if per_rank else 1)
        segment = self._pass_round(total, after=Call(purpose))
        if per_rank:
            self._allocations[next(self._allocation_numbers) % (1 << 18) + 1] = segment
            self._has_allocated = True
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

    def leave(self, fate: int | None, reason: BaseException) -> None:
        self._presence.leave(fate, reason)

    def close(self) -> None:
        self.mailbox.close()
        self._neighbours.close()
