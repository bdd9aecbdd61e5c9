"""Tagged send and recv among ranks that share memory.

Messages from one rank with one tag arrive in order. A send is complete once its bytes are in the ring. A
ring is read only while a receive could be waiting for something in it; messages with other tags that come
first are set aside in private memory.
"""

import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from paceline.cluster.deadline import Deadline
from paceline.cluster.rendezvous import Rendezvous
from paceline.collectives.failures import Presence, refusal
from paceline.collectives.shm import rings
from paceline.errors import MismatchError, PacelineError
from paceline.kernels.dtypes import dtype_name
from paceline.shm.ring import CONTROL_BYTES
from paceline.shm.segment import LINE, Segment
from paceline.work import DONE, Progress, Work

ANYONE = -1
_LOOK_SECONDS = 0.05  # Between looks for dead peers and deadlines.
_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
_KINDS = {dtype: kind for kind, dtype in enumerate(_DTYPES)}


class _Ring(NamedTuple):
    control: int
    data: int
    capacity: int
    bell: int  # Of the rank at the other end.


@dataclass(slots=True, eq=False)
class _Transfer:
    """A send or a receive that the user asked for."""

    verb: str
    tensor: torch.Tensor
    peer: int
    tag: int
    work: Work
    finish: Callable[[], None] | None = None
    done: int = rings.UNSENT
    patience: Deadline | None = None


@dataclass(slots=True, eq=False)
class _Message:
    """A message that is arriving or has arrived: in its receiver's tensor, or else in one set aside."""

    source: int
    tag: int
    kind: int
    nbytes: int
    tensor: torch.Tensor
    receiver: _Transfer | None
    done: int = 0


def _capacity(size: int) -> int:
    return max(32 << 10, min(512 << 10, (4 << 20) >> (size - 1).bit_length()))


class Mailbox:
    def __init__(self, segment: Segment, offset: int, meeting: Rendezvous, presence: Presence) -> None:
        rank, size, capacity = meeting.rank, meeting.size, _capacity(meeting.size)
        bells = segment.address + offset
        controls = bells + size * LINE
        data = controls + size * size * CONTROL_BYTES

        def ring(source: int, target: int, other: int) -> _Ring:
            pair = source * size + target
            return _Ring(
                controls + pair * CONTROL_BYTES, data + pair * capacity, capacity, bells + other * LINE
            )

        self._outgoing = [ring(rank, peer, peer) for peer in range(size)]
        self._incoming = [ring(peer, rank, peer) for peer in range(size)]
        self._segment, self._bell = segment, bells + rank * LINE
        self._rank, self._names, self._presence = rank, meeting.names, presence
        self._meeting, self._next_look = meeting, 0.0
        self._lock = threading.Lock()
        self._sends: dict[int, deque[_Transfer]] = {}
        self._receives: list[_Transfer] = []  # Those with no message yet.
        self._arriving: dict[int, _Message] = {}
        self._set_aside: dict[int, deque[_Message]] = {}  # By tag.
        self._pending: set[_Transfer] = set()
        self._ended: list[tuple[_Transfer, BaseException | None]] = []
        # Word 0 counts new transfers, which wake a sleeping driver; the rest is the table that it watches.
        self._words = np.zeros(4 * size + 3, np.int64)
        self._counter: int = self._words.ctypes.data
        self._words[1], self._posts, self._asleep = self._counter, 0, False
        self._progress = Progress("paceline-mailbox", lambda: bool(self._pending), self._advance)

    @staticmethod
    def nbytes(size: int) -> int:
        return size * LINE + size * size * (CONTROL_BYTES + _capacity(size))

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Work:
        if self._presence.reason is not None:
            raise refusal(self._presence.reason)
        with self._lock:
            done = rings.UNSENT if peer in self._sends else self._write(tensor, peer, tag, rings.UNSENT)
            if done == tensor.nbytes:
                return DONE
            transfer = _Transfer("send", tensor, peer, tag, Work(self._progress, [tensor]), done=done)
            self._sends.setdefault(peer, deque()).append(transfer)
            return self._post(transfer)

    def receive(self, tensor: torch.Tensor, peer: int, tag: int, finish: Callable[[], None] | None) -> Work:
        if self._presence.reason is not None:
            raise refusal(self._presence.reason)
        transfer = _Transfer("recv", tensor, peer, tag, Work(self._progress, [tensor]), finish)
        with self._lock:
            self._post(transfer)
            early = self._set_aside.get(tag)
            message = next((m for m in early if peer in (ANYONE, m.source)), None) if early else None
            if early is None or message is None:
                self._receives.append(transfer)
            else:
                early.remove(message)
                if not early:
                    del self._set_aside[tag]
                message.receiver = transfer
                if message.done == message.nbytes:
                    self._deliver(message)
        return transfer.work

    def close(self) -> None:
        self._progress.stop()

    def _post(self, transfer: _Transfer) -> Work:
        self._pending.add(transfer)
        if self._asleep:
            self._posts += 1
            rings.nudge(self._counter, self._bell)
        self._progress.post()
        return transfer.work

    def _write(self, tensor: torch.Tensor, peer: int, tag: int, done: int) -> int:
        return rings.write(
            *self._outgoing[peer], tensor.data_ptr(), tensor.nbytes, done, tag, _KINDS[tensor.dtype]
        )

    def _advance(self) -> None:
        with self._lock:
            self._proceed()
            watched = 0 if self._ended else self._watch()
        if watched:
            rings.sleep(self._counter + 8, watched, self._bell)
            with self._lock:
                self._asleep = False
                self._proceed()
        while self._ended:
            transfer, failure = self._ended.pop(0)
            try:
                if transfer.finish and not failure:
                    transfer.finish()
            except Exception as error:
                failure = error
            self._pending.remove(transfer)
            transfer.work.complete(failure)

    def _proceed(self) -> None:
        try:
            if self._presence.reason is None and time.monotonic() < self._next_look:
                self._move()
            else:
                self._next_look = time.monotonic() + _LOOK_SECONDS
                self._look_after()
        except BaseException as reason:  # A ring may be left in the middle of a message.
            self._presence.break_off(reason)
            if not isinstance(reason, Exception):
                raise

    def _sources(self) -> set[int]:
        """The ranks whose rings a receive is waiting on."""
        sources = {transfer.peer for transfer in self._receives}
        sources.update(source for source, message in self._arriving.items() if message.receiver)
        return set(range(len(self._names))) if ANYONE in sources else sources

    def _move(self) -> None:
        for peer, queue in list(self._sends.items()):
            while queue:
                first = queue[0]
                first.done = self._write(first.tensor, peer, first.tag, first.done)
                if first.done < first.tensor.nbytes:
                    break
                self._ended.append((queue.popleft(), None))
            else:
                del self._sends[peer]
        for source in self._sources():
            while message := self._arriving.pop(source, None) or self._open(source):
                address, left = message.tensor.data_ptr() + message.done, message.nbytes - message.done
                message.done += rings.read(*self._incoming[source], address, left)
                if message.done < message.nbytes:
                    self._arriving[source] = message
                    break
                if message.receiver:
                    self._deliver(message)

    def _open(self, source: int) -> _Message | None:
        waiting = (ANYONE, source)
        if not any(transfer.peer in waiting for transfer in self._receives):
            return None
        tag, nbytes, kind = rings.open_next(*self._incoming[source])
        if nbytes < 0:
            return None
        receiver = next((t for t in self._receives if t.tag == tag and t.peer in waiting), None)
        if receiver and receiver.tensor.nbytes == nbytes and _KINDS[receiver.tensor.dtype] == kind:
            message = _Message(source, tag, kind, nbytes, receiver.tensor, receiver)
        else:
            aside = torch.empty(nbytes // _DTYPES[kind].itemsize, dtype=_DTYPES[kind], device="cpu")
            message = _Message(source, tag, kind, nbytes, aside, receiver)
        if receiver:
            self._receives.remove(receiver)
        else:
            self._set_aside.setdefault(tag, deque()).append(message)
        return message

    def _deliver(self, message: _Message) -> None:
        receiver, failure = message.receiver, None
        assert receiver is not None
        receiver.work.source, target = message.source, receiver.tensor
        if message.tensor is not target:
            if (target.dtype, target.nbytes) == (message.tensor.dtype, message.nbytes):
                ctypes.memmove(target.data_ptr(), message.tensor.data_ptr(), message.nbytes)
            else:
                sent = _Transfer("send", message.tensor, self._rank, message.tag, DONE)
                failure = MismatchError(
                    f"rank {self._names[message.source]}'s {self._describe(sent)} does not fit "
                    f"rank {self._names[self._rank]}'s {self._describe(receiver)}."
                )
        self._ended.append((receiver, failure))

    def _watch(self) -> int:
        self._words[2], self._asleep, count = self._posts + 1, True, 1
        ends = [(self._outgoing[peer], True) for peer in self._sends]
        for ring, writes in ends + [(self._incoming[source], False) for source in self._sources()]:
            rings.watch(self._counter + 8, count, ring.control, ring.capacity, writes)
            count += 1
        return count

    def _look_after(self) -> None:
        """Fail the transfers that can no longer end. What a peer sent before it left is still delivered."""
        others = [rank for rank in range(len(self._names)) if rank != self._rank]
        gone = [] if self._presence.reason else self._presence.gone(others)
        if self._presence.reason is None:
            self._move()
        senders = {message.receiver: source for source, message in self._arriving.items()}
        for transfer in self._pending - {transfer for transfer, _ in self._ended}:
            peer = senders.get(transfer, transfer.peer)
            try:
                self._check(transfer, others if peer == ANYONE else [peer], gone)
            except PacelineError as failure:
                self._withdraw(transfer, senders.get(transfer), failure)

    def _check(self, transfer: _Transfer, awaited: list[int], gone: list[int]) -> None:
        if self._presence.reason is not None:
            raise refusal(self._presence.reason)
        lost = [rank for rank in awaited if rank in gone]
        if lost and (lost == awaited or self._presence.any_died(lost)):
            raise self._presence.blame(lost, self._describe(transfer))
        if transfer.work.is_awaited:  # A receive may be posted long before it is needed.
            transfer.patience = transfer.patience or self._meeting.patience(self._describe(transfer))
            transfer.patience.check(self._names[rank] for rank in awaited)

    def _withdraw(self, transfer: _Transfer, source: int | None, failure: PacelineError) -> None:
        self._ended.append((transfer, failure))
        if transfer in self._receives:
            self._receives.remove(transfer)
            return
        if source is not None:
            del self._arriving[source]
        else:
            self._sends[transfer.peer].remove(transfer)
            if not self._sends[transfer.peer]:
                del self._sends[transfer.peer]
        if source is not None or transfer.done != rings.UNSENT:
            self._presence.break_off(failure)  # Half a message is in the ring.

    def _describe(self, transfer: _Transfer) -> str:
        tensor = f"{dtype_name(transfer.tensor.dtype)}[{transfer.tensor.numel()}]"
        peer = "any rank" if transfer.peer == ANYONE else f"rank {self._names[transfer.peer]}"
        way = "to" if transfer.verb == "send" else "from"
        return f"{transfer.verb}({tensor}, {way} {peer}, tag={transfer.tag})"
