"""`ShmPointToPoint`: tagged send and recv among ranks that share memory, with a ring for each ordered pair.

Messages from one rank with one tag arrive in order. A send is complete once its bytes are in the ring. A ring
is read only while a receive could be waiting for something in it. Messages with other tags that come first
are *unexpected*, as MPI says, and wait in private memory.
"""

import ctypes
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.cluster.deadline import Deadline
from paceline.cluster.rendezvous import Rendezvous
from paceline.collectives.failures import unusable_error
from paceline.collectives.shm import rings
from paceline.collectives.shm.liveness import LivenessMonitor
from paceline.collectives.transport import ANY_RANK, Finish
from paceline.errors import MismatchError, PacelineError
from paceline.kernels.dtypes import dtype_name
from paceline.shm.ring import CONTROL_BYTES
from paceline.shm.segment import LINE, Segment
from paceline.work import DONE, Progress, Work

_CHECK_SECONDS = 0.05  # Between checks for dead peers and deadlines.
_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}


class _Ring(NamedTuple):
    """The addresses of a ring's control words and data, its capacity, and the futex of its other end."""

    control: int
    data: int
    capacity: int
    futex: int


@dataclass(slots=True, eq=False)
class _Request:
    """A "send" or a "recv" that the user asked for. `done` counts the bytes of a send that are written."""

    verb: str
    tensor: Tensor
    peer: int
    tag: int
    work: Work
    finish: Finish | None = None
    done: int = rings.UNSENT
    deadline: Deadline | None = None


@dataclass(slots=True, eq=False)
class _Message:
    """A message of which `done` bytes have arrived in `tensor`: that of its receive, or a private one."""

    source: int
    nbytes: int
    tensor: Tensor
    receive: _Request | None
    done: int = 0


class ShmPointToPoint:
    """The `PointToPoint` of a `ShmTransport`. Requests move on in a thread that waits, or in the background.

    Its part of the segment, from `offset`, has a futex for each rank, and then each ring's control words and
    each ring's data.
    """

    def __init__(
        self, segment: Segment, offset: int, rendezvous: Rendezvous, liveness: LivenessMonitor
    ) -> None:
        self._segment = segment  # Keeps the rings mapped.
        self._rendezvous = rendezvous
        self._liveness = liveness
        self._rank = rank = rendezvous.rank
        self._size = size = rendezvous.size

        capacity = _ring_capacity(size)
        futexes = segment.address + offset
        controls = futexes + size * LINE
        data = controls + size * size * CONTROL_BYTES

        def ring_between(source: int, target: int, peer: int) -> _Ring:
            pair = source * size + target
            futex = futexes + peer * LINE
            return _Ring(controls + pair * CONTROL_BYTES, data + pair * capacity, capacity, futex)

        self._outgoing = [ring_between(rank, peer, peer) for peer in range(size)]
        self._incoming = [ring_between(peer, rank, peer) for peer in range(size)]
        self._futex = futexes + rank * LINE

        self._lock = threading.Lock()
        self._pending: set[_Request] = set()
        self._sends: dict[int, deque[_Request]] = {}  # By peer.
        self._receives: list[_Request] = []  # Those with no message yet.
        self._arriving: dict[int, _Message] = {}  # By source.
        self._unexpected: dict[int, deque[_Message]] = {}  # By tag.
        self._ended: list[tuple[_Request, BaseException | None]] = []  # To complete outside the lock.
        self._next_check = 0.0

        # What a sleeping thread waits for, as conditions of two words. The first is that a new request has
        # advanced the count of wake-ups. Then there is room for each ring.
        self._wakeup_counter = np.zeros(1, np.int64)
        self._wakeup_address: int = self._wakeup_counter.ctypes.data
        self._wakeups = 0
        self._conditions = np.zeros(2 * (1 + 2 * size), np.int64)
        self._conditions[0] = self._wakeup_address
        self._conditions_address: int = self._conditions.ctypes.data
        self._is_asleep = False
        self._progress = Progress("paceline-p2p", lambda: bool(self._pending), self._advance)

    @staticmethod
    def nbytes(size: int) -> int:
        """The room that it takes in the segment of a group of `size` ranks."""
        return size * LINE + size * size * (CONTROL_BYTES + _ring_capacity(size))

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        """Start a send. It is complete at once if the message fits in the ring."""
        if self._liveness.error is not None:
            raise unusable_error(self._liveness.error)
        with self._lock:
            done = rings.UNSENT if peer in self._sends else self._write(tensor, peer, tag, rings.UNSENT)
            if done == tensor.nbytes:
                return DONE
            request = _Request("send", tensor, peer, tag, Work(self._progress, [tensor]), done=done)
            self._sends.setdefault(peer, deque()).append(request)
            self._post(request)
        return request.work

    def receive(self, tensor: Tensor, peer: int, tag: int, finish: Finish | None) -> Work:
        """Start a receive. It takes the first matching message that was unexpected, or the next to come."""
        if self._liveness.error is not None:
            raise unusable_error(self._liveness.error)
        request = _Request("recv", tensor, peer, tag, Work(self._progress, [tensor]), finish)
        with self._lock:
            self._post(request)
            message = self._take_unexpected(peer, tag) if tag in self._unexpected else None
            if message is None:
                self._receives.append(request)
            else:
                message.receive = request
                if message.done == message.nbytes:
                    self._deliver(message, request)
        return request.work

    def close(self) -> None:
        """Stop the background thread, once no request is pending."""
        self._progress.stop()

    def _post(self, request: _Request) -> None:
        self._pending.add(request)
        if self._is_asleep:
            self._wakeups += 1
            rings.notify(self._wakeup_address, self._futex)
        self._progress.post()

    def _take_unexpected(self, peer: int, tag: int) -> _Message | None:
        messages = self._unexpected[tag]
        for message in messages:
            if peer in (ANY_RANK, message.source):
                messages.remove(message)
                if not messages:
                    del self._unexpected[tag]
                return message
        return None

    def _write(self, tensor: Tensor, peer: int, tag: int, done: int) -> int:
        dtype_code = _DTYPE_CODES[tensor.dtype]
        return rings.write(*self._outgoing[peer], tensor.data_ptr(), tensor.nbytes, done, tag, dtype_code)

    def _advance(self) -> None:
        """Move what can be moved. If that ends no request, sleep until a ring changes, and move again."""
        with self._lock:
            self._make_progress()
            condition_count = 0 if self._ended else self._prepare_to_sleep()
        if condition_count:
            rings.sleep(self._conditions_address, condition_count, self._futex)
            with self._lock:
                self._is_asleep = False
                self._make_progress()
        while self._ended:
            request, failure = self._ended.pop(0)
            try:
                if request.finish and not failure:
                    request.finish()
            except Exception as error:
                failure = error
            self._pending.remove(request)
            request.work.complete(failure)

    def _make_progress(self) -> None:
        try:
            if self._liveness.error is None and time.monotonic() < self._next_check:
                self._move_bytes()
            else:
                self._next_check = time.monotonic() + _CHECK_SECONDS
                self._move_bytes_and_check()
        except BaseException as error:  # A ring may be left in the middle of a message.
            self._liveness.fail(error)
            if not isinstance(error, Exception):
                raise

    def _awaited_sources(self) -> set[int]:
        """The ranks whose rings a receive is waiting on."""
        sources = {request.peer for request in self._receives}
        sources.update(source for source, message in self._arriving.items() if message.receive)
        return set(range(self._size)) if ANY_RANK in sources else sources

    def _move_bytes(self) -> None:
        """Write the sends as far as there is room, and read the awaited rings until they are empty."""
        for peer, queue in list(self._sends.items()):
            while queue:
                send = queue[0]
                send.done = self._write(send.tensor, peer, send.tag, send.done)
                if send.done < send.tensor.nbytes:
                    break
                self._ended.append((queue.popleft(), None))
            if not queue:
                del self._sends[peer]
        for source in self._awaited_sources():
            while message := self._arriving.pop(source, None) or self._begin_message(source):
                address = message.tensor.data_ptr() + message.done
                message.done += rings.read(*self._incoming[source], address, message.nbytes - message.done)
                if message.done < message.nbytes:
                    self._arriving[source] = message
                    break
                if message.receive:
                    self._deliver(message, message.receive)

    def _begin_message(self, source: int) -> _Message | None:
        """Take the next envelope from `source`, if a receive may want it, and choose where its bytes go."""
        peers = (ANY_RANK, source)
        if not any(request.peer in peers for request in self._receives):
            return None
        tag, nbytes, dtype_code = rings.read_envelope(*self._incoming[source])
        if nbytes == rings.NO_MESSAGE:
            return None
        dtype = _DTYPES[dtype_code]
        receive = next((each for each in self._receives if each.tag == tag and each.peer in peers), None)
        if receive and receive.tensor.nbytes == nbytes and receive.tensor.dtype is dtype:
            target = receive.tensor
        else:
            target = torch.empty(nbytes // dtype.itemsize, dtype=dtype, device="cpu")
        message = _Message(source, nbytes, target, receive)
        if receive:
            self._receives.remove(receive)
        else:
            self._unexpected.setdefault(tag, deque()).append(message)
        return message

    def _deliver(self, message: _Message, receive: _Request) -> None:
        """End a receive with its message, which has all arrived."""
        receive.work.source = message.source
        target = receive.tensor
        failure = None
        if message.tensor is not target:
            if target.dtype is message.tensor.dtype and target.nbytes == message.nbytes:
                ctypes.memmove(target.data_ptr(), message.tensor.data_ptr(), message.nbytes)
            else:
                send = _Request("send", message.tensor, self._rank, receive.tag, DONE)
                global_ranks = self._rendezvous.global_ranks
                failure = MismatchError(
                    f"rank {global_ranks[message.source]}'s {self._describe(send)} does not fit "
                    f"rank {global_ranks[self._rank]}'s {self._describe(receive)}."
                )
        self._ended.append((receive, failure))

    def _prepare_to_sleep(self) -> int:
        """Set the conditions under which a request could go on, and return how many there are."""
        self._conditions[1] = self._wakeups + 1
        self._is_asleep = True
        count = 1
        for peer in self._sends:
            outgoing = self._outgoing[peer]
            rings.watch(self._conditions_address, count, outgoing.control, outgoing.capacity, True)
            count += 1
        for source in self._awaited_sources():
            incoming = self._incoming[source]
            rings.watch(self._conditions_address, count, incoming.control, incoming.capacity, False)
            count += 1
        return count

    def _move_bytes_and_check(self) -> None:
        """`_move_bytes`, and fail the requests that can no longer end."""
        others = [rank for rank in range(self._size) if rank != self._rank]
        gone: list[int] = []
        if self._liveness.error is None:
            gone = self._liveness.gone(others)  # First, so that what they sent is still delivered.
            self._move_bytes()
        sources = {message.receive: source for source, message in self._arriving.items()}
        for request in self._pending - {request for request, _ in self._ended}:
            peer = sources.get(request, request.peer)
            try:
                self._check(request, others if peer == ANY_RANK else [peer], gone)
            except PacelineError as failure:
                self._fail(request, sources.get(request), failure)

    def _check(self, request: _Request, awaited: list[int], gone: list[int]) -> None:
        """Raise if a request that waits for one of the `awaited` ranks cannot end, or has timed out."""
        self._liveness.check_usable()
        lost = [rank for rank in awaited if rank in gone]
        if lost and (lost == awaited or self._liveness.any_failed(lost)):
            raise self._liveness.blame(lost, self._describe(request))
        if request.work.is_awaited:  # A receive may be posted long before it is needed.
            if request.deadline is None:
                request.deadline = self._rendezvous.deadline(self._describe(request))
            request.deadline.check(self._rendezvous.global_ranks[rank] for rank in awaited)

    def _fail(self, request: _Request, source: int | None, failure: PacelineError) -> None:
        """End a request with `failure`. `source` is the rank whose message it has begun to read, if any."""
        self._ended.append((request, failure))
        if request in self._receives:
            self._receives.remove(request)
            return
        if source is not None:
            del self._arriving[source]
        else:
            self._sends[request.peer].remove(request)
            if not self._sends[request.peer]:
                del self._sends[request.peer]
        if source is not None or request.done != rings.UNSENT:
            self._liveness.fail(failure)  # Half a message is in the ring.

    def _describe(self, request: _Request) -> str:
        tensor = f"{dtype_name(request.tensor.dtype)}[{request.tensor.numel()}]"
        peer = (
            "any rank" if request.peer == ANY_RANK else f"rank {self._rendezvous.global_ranks[request.peer]}"
        )
        direction = "to" if request.verb == "send" else "from"
        return f"{request.verb}({tensor}, {direction} {peer}, tag={request.tag})"


def _ring_capacity(size: int) -> int:
    """A power of two, such that a rank's rings take about 4 MiB, within 32 to 512 KiB for each."""
    return max(32 << 10, min(512 << 10, (4 << 20) >> (size - 1).bit_length()))
