"""A channel in memory that the processes of a host share. It needs no process but those that use it."""

import functools
from typing import Any, cast

import numpy as np
from torch import Tensor

from paceline.csp.channels.core.states import ACCEPTED, OFFER, REFUSED
from paceline.csp.channels.core.waiter import Seat, Waiter
from paceline.csp.channels.messages import CLOSED, Hand, Loan, Packed, duplicate, pack, refusal
from paceline.csp.channels.shm import heap, layout, zero_copy
from paceline.csp.channels.shm import operations as do
from paceline.csp.channels.shm.attachment import Holder
from paceline.csp.channels.shm.entries import kernels
from paceline.shm.segment import Segment
from paceline.values.memory import is_plain
from paceline.values.recycling import fresh

_SPIN_NS = 100_000  # A receiver waits this long before it takes a seat.
_WITH_GIL_BYTES = 32 << 10  # Shorter copies are not worth releasing it for.
_CAPACITY, _IS_CLOSED = heap.CAPACITY // 8, heap.IS_CLOSED // 8
_QUEUED, _OFFERED = ((head + heap.COUNT) // 8 for head in (heap.QUEUE, heap.OFFERS))


class SharedCore(Holder):
    address = None

    def wrap(self, value: Any, _move: bool) -> Any:
        return duplicate(value, True) if type(value) is Tensor else pack(value, self)

    def put(self, item: Any) -> bool:
        words = self._words
        if words[_IS_CLOSED]:
            raise refusal()
        return words[_QUEUED] < words[_CAPACITY] and (
            self._send_at_once(item, False) or self._publish(item, False)
        )

    def offer_briefly(self, item: Any) -> bool:
        """Whether a small value was accepted within a moment, which saves the cost of a seat."""
        is_large = type(item) is Tensor and item.nbytes >= zero_copy.MIN_BYTES
        return not (is_large or self._words[_OFFERED]) and self._send_at_once(item, True)

    def take(self, hand: Hand, spins: bool = False) -> bool:
        try:
            record = self._do(do.TAKE, id(hand), _SPIN_NS if spins else 0)
            if record == do.DRAINED:
                hand += CLOSED, self
            elif record:
                self._collect(record, hand)
            return record != 0
        except BaseException:
            if not hand:
                self._do(do.SWEEP, id(hand), True)
            raise

    def put_back(self, hand: Hand) -> None:
        if self._do(do.SWEEP, id(hand), True) != ACCEPTED:
            self._publish(hand[0], True)

    def end_loan(self, hand: Loan) -> None:
        self._do(do.SWEEP, id(hand))

    def enter(self, seat: Seat) -> None:
        head = heap.HELD if seat.role == OFFER else heap.RECEIVERS + heap.LIST_STEP * seat.role
        record = self._do(do.ALLOCATE, id(seat), 0, head, id(seat.waiter))
        if seat.role == OFFER:
            self._do(do.PROPOSE, 0, record, self._write(pack(seat.item, self), id(seat)))
        pokes = record + heap.POKES
        seat.address, seat.pokes = self._base + pokes, self._words[pokes // 8 :]
        seat.record = record

    def look(self, role: int, waiter: Waiter | None, seat: Seat | None = None) -> int:
        return self._do(do.LOOK, 0, role, id(waiter), seat.record if seat else 0)

    def leave(self, seat: Seat) -> bool:
        seat.record = 0
        return self._do(do.SWEEP, id(seat)) == ACCEPTED

    def close(self) -> None:
        self._do(do.CLOSE)

    def _send_at_once(self, item: Any, offers: bool) -> bool:
        """One compiled call, for a tensor or a value with no parts. False, with no effect, if that fails."""
        if type(item) is Tensor and is_plain(item) and (source := item.data_ptr()):
            head, start, stop = layout.to_write_tensor(item)
        elif type(item) is Packed and not item.parts:
            head, _, stop = layout.to_write(item)
            start, source = stop, 0
        else:
            return False
        token, is_sent = id(draft := object()), False
        try:
            is_sent = self._holder != 0 and self._send(
                self._base,
                self._size,
                self.descriptor,
                self._holder,
                token,
                head,
                start,
                stop,
                source,
                offers,
            )
        finally:
            is_sent = is_sent or self._do(do.SWEEP, id(draft)) == ACCEPTED
        return is_sent

    def _publish(self, item: Any, at_front: bool) -> bool:
        packed, outcome = pack(item, self), None
        token = id(draft := object())
        try:
            outcome = self._do(do.PUBLISH, 0, self._write(packed, token), at_front)
        finally:
            if outcome != ACCEPTED:
                self._do(do.SWEEP, id(draft))
        if outcome == REFUSED:
            raise refusal()
        return outcome == ACCEPTED

    def _write(self, packed: Packed, token: int) -> int:
        """Copy a value into a new record, which nobody else can see yet."""
        head, spans, nbytes = layout.to_write(packed)
        record = self._do(do.ALLOCATE, token, nbytes, heap.HELD)
        memory, base = self._memory, record + heap.RECORD
        memory[base : base + len(head)] = head
        for part, (start, stop) in zip(packed.parts, spans, strict=True):
            _copy(memory[base + start : base + stop], part)
        return record

    def _collect(self, record: int, hand: Hand) -> None:
        """Fill `hand` from a record: lent, kept where it lies, or copied."""
        memory, base = self._memory, record + heap.RECORD
        header, spans, nbytes, make_tensor = layout.to_read(
            memory[base : base + self._words[base // 8]].tobytes()
        )
        if type(hand) is Loan:
            hand += Packed(header, [memory[base + start : base + stop] for start, stop in spans]), self
        elif nbytes >= zero_copy.MIN_BYTES and zero_copy.has_room(nbytes):
            whole = (view := np.frombuffer(memory, np.uint8, nbytes, base)).data
            hand += Packed(header, [whole[start:stop] for start, stop in spans]), self
            self._do(do.KEEP, 0, record)
            zero_copy.keep(
                view, cast(Segment, memory.obj), base, functools.partial(self._do, do.FREE, 0, record)
            )
        elif make_tensor and nbytes < zero_copy.MIN_BYTES:
            hand += (tensor := make_tensor()), self
            if self._receive(self._base, self._size, self.descriptor, record, *spans[0], tensor.data_ptr()):
                self._do(do.FREE, 0, record)
        else:
            parts = []
            for start, stop in spans:
                parts.append(part := fresh(stop - start))
                _copy(part, memory[base + start : base + stop])
            hand += Packed(header, parts), self
            self._do(do.FREE, 0, record)


def _copy(target: memoryview, source: memoryview) -> None:
    if len(source) < _WITH_GIL_BYTES:
        target[:] = source
    else:
        kernels().copy(target, source)
