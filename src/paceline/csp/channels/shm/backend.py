"""The backend of a channel in shared memory. It needs no process but those that use it.

A call's token is the `id` of an object that lives as long as the call. Whatever an interrupted call leaves
in the memory is found by that token, and reclaimed.
"""

import functools
from typing import Any, cast

import numpy as np
from torch import Tensor

from paceline.csp.channels.core.backend import ITEM, BorrowSlot, RecvSlot
from paceline.csp.channels.core.states import ACCEPTED, OFFER, REFUSED
from paceline.csp.channels.core.waiter import Waiter, WaitQueueEntry
from paceline.csp.channels.messages import CLOSED, EncodedValue, duplicate, encode, send_refused
from paceline.csp.channels.shm import heap, layout, operations, zero_copy
from paceline.csp.channels.shm.attachment import ShmAttachment
from paceline.csp.channels.shm.entries import kernels
from paceline.csp.channels.shm.operations import NO_TOKEN
from paceline.shm.segment import Segment
from paceline.values.memory import is_plain
from paceline.values.recycling import fresh

_SPIN_NS = 100_000  # A receiver spins for this long before it joins the wait queue.
_MIN_NO_GIL_BYTES = 32 << 10  # Shorter copies are not worth releasing the GIL for.

# Indices of words in the first page, which are read without the mutex as hints.
_CAPACITY = heap.CAPACITY // 8
_IS_CLOSED = heap.IS_CLOSED // 8
_BUFFERED = (heap.QUEUE + heap.COUNT) // 8
_OFFERED = (heap.OFFERS + heap.COUNT) // 8


class ShmBackend(ShmAttachment):
    """A `HostBackend` among the processes of one host."""

    address = None

    def to_item(self, value: Any, _move: bool) -> Any:
        """The value with no copy, since sending copies it. A tensor stays one, for `_send_in_one_call`."""
        return duplicate(value, True) if type(value) is Tensor else encode(value, self)

    def try_send(self, item: Any) -> bool:
        """Buffer an item if there is room."""
        words = self._words
        if words[_IS_CLOSED]:
            raise send_refused()
        if words[_BUFFERED] >= words[_CAPACITY]:
            return False
        return self._send_in_one_call(item, False) or self._publish(item, False)

    def offer_briefly(self, item: Any) -> bool:
        """Offer a small item for a moment, which saves the cost of a `Waiter`. Whether it was accepted."""
        is_large = type(item) is Tensor and item.nbytes >= zero_copy.MIN_BYTES
        return not (is_large or self._words[_OFFERED]) and self._send_in_one_call(item, True)

    def try_recv(self, slot: RecvSlot, spins: bool = False) -> bool:
        """Fill `slot` with the next buffered or offered item, or with `CLOSED`."""
        try:
            message = self._operate(operations.TAKE, id(slot), _SPIN_NS if spins else 0)
            if message == operations.DRAINED:
                slot += CLOSED, self
            elif message:
                self._read(message, slot)
            return message != 0
        except BaseException:
            if not slot:  # Once it is filled, the caller puts it back.
                self._untake(slot)
            raise

    def put_back(self, slot: RecvSlot) -> None:
        """Return an item to the front of the buffer."""
        if not self._untake(slot):
            self._publish(slot[ITEM], True)

    def end_borrow(self, slot: BorrowSlot) -> None:
        """Free the message that `slot` views."""
        self._operate(operations.RECLAIM, id(slot))

    def close(self) -> None:
        """Close the channel, and wake every blocked call."""
        self._operate(operations.CLOSE)

    def enqueue(self, entry: WaitQueueEntry) -> None:
        """Add an entry to its role's wait queue. An offer joins that only once its message is written."""
        token = id(entry)
        head = heap.IN_USE if entry.role == OFFER else heap.RECEIVERS + heap.LIST_STEP * entry.role
        record = self._operate(operations.ALLOCATE, token, 0, head, id(entry.waiter))
        if entry.role == OFFER:
            message = self._write(encode(entry.item, self), token)
            self._operate(operations.MAKE_OFFER, NO_TOKEN, record, message)
        counter = record + heap.NOTIFICATION
        entry.counter_address = self._base + counter
        entry.counter = self._words[counter // 8 :]
        entry.record = record

    def dequeue(self, entry: WaitQueueEntry) -> bool:
        """Remove an entry. Returns whether it was an offer that had been accepted."""
        entry.record = 0
        return self._operate(operations.RECLAIM, id(entry)) == ACCEPTED

    def poll(self, role: int, waiter: Waiter | None, entry: WaitQueueEntry | None = None) -> int:
        """The state of a call in `role`."""
        return self._operate(operations.POLL, NO_TOKEN, role, id(waiter), entry.record if entry else 0)

    def _untake(self, slot: RecvSlot) -> bool:
        """Put back the message that was taken for `slot`. False if it is no longer in the memory."""
        return self._operate(operations.RECLAIM, id(slot), True) == ACCEPTED

    def _send_in_one_call(self, item: Any, offers: bool) -> bool:
        """The fast path, for a tensor or a value with no parts. False, with no effect, if it fails."""
        if type(item) is Tensor and is_plain(item) and (source := item.data_ptr()):
            head, start, stop = layout.to_write_tensor(item)
        elif type(item) is EncodedValue and not item.parts:
            head, _, stop = layout.to_write(item)
            start = stop
            source = 0
        else:
            return False
        call = object()
        token = id(call)
        is_sent = False
        try:
            is_sent = self._holder != 0 and self._send_kernel(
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
            if not is_sent:
                is_sent = self._operate(operations.RECLAIM, token) == ACCEPTED
        return is_sent

    def _publish(self, item: Any, puts_back: bool) -> bool:
        """Write any item, and buffer it if there is room."""
        value = encode(item, self)
        call = object()
        token = id(call)
        result = None
        try:
            result = self._operate(operations.PUBLISH, NO_TOKEN, self._write(value, token), puts_back)
        finally:
            if result != ACCEPTED:
                self._operate(operations.RECLAIM, token)
        if result == REFUSED:
            raise send_refused()
        return result == ACCEPTED

    def _write(self, value: EncodedValue, token: int) -> int:
        """Copy a value into a new message, which nobody else can see yet."""
        head, spans, nbytes = layout.to_write(value)
        message = self._operate(operations.ALLOCATE, token, nbytes, heap.IN_USE)
        memory = self._memory
        payload = message + heap.PAYLOAD
        memory[payload : payload + len(head)] = head
        for part, (start, stop) in zip(value.parts, spans, strict=True):
            _copy(memory[payload + start : payload + stop], part)
        return message

    def _read(self, message: int, slot: RecvSlot) -> None:
        """Fill `slot` from a message that was taken."""
        memory = self._memory
        payload = message + heap.PAYLOAD
        head = memory[payload : payload + self._words[payload // 8]].tobytes()
        header, spans, nbytes, make_tensor = layout.to_read(head)
        if type(slot) is BorrowSlot:  # Lent until `end_borrow`.
            parts = [memory[payload + start : payload + stop] for start, stop in spans]
            slot += EncodedValue(header, parts), self
        elif nbytes >= zero_copy.MIN_BYTES and zero_copy.has_room(nbytes):  # Owned where it lies.
            view = np.frombuffer(memory, np.uint8, nbytes, payload)
            whole = view.data
            slot += EncodedValue(header, [whole[start:stop] for start, stop in spans]), self
            self._operate(operations.RETAIN, NO_TOKEN, message)
            free = functools.partial(self._operate, operations.FREE, NO_TOKEN, message)
            zero_copy.retain(view, cast(Segment, memory.obj), payload, free)
        elif make_tensor and nbytes < zero_copy.MIN_BYTES:  # Copied and freed in one call.
            tensor = make_tensor()
            slot += tensor, self
            [(start, stop)] = spans
            if self._receive_kernel(
                self._base, self._size, self.descriptor, message, start, stop, tensor.data_ptr()
            ):
                self._operate(operations.FREE, NO_TOKEN, message)
        else:
            parts = []
            for start, stop in spans:
                part = fresh(stop - start)
                _copy(part, memory[payload + start : payload + stop])
                parts.append(part)
            slot += EncodedValue(header, parts), self
            self._operate(operations.FREE, NO_TOKEN, message)


def _copy(target: memoryview, source: memoryview) -> None:
    if len(source) < _MIN_NO_GIL_BYTES:
        target[:] = source
    else:
        kernels().copy(target, source)
