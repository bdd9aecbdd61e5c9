"""Collectives among ranks that cannot all share memory: their meeting, and what happens when one is lost."""

import ctypes
import functools
import struct
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.cluster.deadline import Deadline
from paceline.cluster.rendezvous import Rendezvous
from paceline.collectives import failures
from paceline.collectives.call import DATA_CALLS, DESCRIPTION_BYTES, Call, mismatch
from paceline.collectives.failures import ABORTED, LEFT, TIMED_OUT, Words, refusal
from paceline.collectives.multihost import gloo
from paceline.collectives.multihost.connections import Lines, Parcels
from paceline.collectives.multihost.hierarchical import Crossing
from paceline.collectives.multihost.topology import Topology
from paceline.collectives.shm.p2p import ANYONE
from paceline.collectives.shm.transport import SharedTransport
from paceline.errors import PeerError, WaitTimeout
from paceline.jit.buffers import address
from paceline.kernels.reduce import fold_at
from paceline.shm.peers import LocalPeers
from paceline.shm.segment import Segment, aligned
from paceline.wire.tcp import SILENT_SECONDS

# Ranks meet with a row each: the call's signature and balance, and its data if that fits the row and table.
_MARKS, _ROW_BYTES, _TABLE_BYTES = struct.Struct("qq"), 512, 64 << 10
# A parcel up to this size takes the line to its peer, if there is one. One that comes early is held aside.
_LINE_BYTES = 4 << 20
_RIDERS = ("all_reduce", "all_gather", "broadcast")
_WATCH_SECONDS, _NEWS_SECONDS = 0.2, 1.0


class HostsTransport:
    """Every call starts with a meeting, through each host's first rank. Long waits happen there."""

    def __init__(self, meeting: Rendezvous, hosts: list[list[int]], neighbours: LocalPeers | None) -> None:
        self._meeting, self._names, self.topology = meeting, meeting.names, Topology(hosts, meeting.rank)
        topology, own = self.topology, meeting.locate()
        self._partners = frozenset(topology.partners())
        self._lines = Lines(meeting, own, topology.partners())
        self.local = SharedTransport(meeting.among(topology.neighbours), neighbours) if neighbours else None
        self._courier, self._post_office = (
            gloo.Courier(meeting, own, name) for name in ("collectives", "gloo")
        )
        self.backend, self.mailbox = (
            self._post_office.backend,
            gloo.Mailbox(self._post_office, meeting, self._explain),
        )
        self.crossing = Crossing(topology, self._here, self._post)
        self._leaders = [] if topology.place else [hosts[host][0] for host in topology.others]
        self._positions = np.argsort([rank for ranks in hosts for rank in ranks]).tolist()
        self._rows = functools.cache(_make_rows)
        self._call, self._timeout, self.calls = Call(""), meeting.timeout, 0
        self._patience: Deadline | None = None
        self._reason: BaseException | None = None
        self._is_closed = threading.Event()
        if self.local and self._leaders:
            self.local.on_stall = self._lines.tell_awaited
        self._watcher = threading.Thread(target=self._watch, name="paceline-hosts", daemon=True)
        self._watcher.start()

    def run(self, call: tuple, buffers: Sequence[Tensor], timeout: float | None = None) -> None:
        if self._reason is not None:
            raise refusal(self._reason)
        self.calls += 1
        self._call, self._timeout = Call(*call), self._meeting.timeout if timeout is None else timeout
        if self.local:
            self.local.within = self._call
        try:
            descriptions = self._run(self._call, [b.data.as_strided([b.numel()], [1]) for b in buffers])
        except BaseException as error:
            self._lines.abandon()
            reason = self._explain(error, str(self._call)) if isinstance(error, gloo.Broken) else error
            self.leave(failures.fate_after(reason), reason)
            raise reason from None
        if descriptions is not None:
            raise mismatch(self.calls, self._names, descriptions)

    def allocate(self, purpose: str, nbytes: int, per_rank: bool) -> Segment:
        """Memory of this host's ranks."""
        assert self.local
        self.run(Call(purpose), ())
        return self.local.allocate(purpose, nbytes, per_rank)

    def loss(self, ranks: Iterable[int], call: str) -> PeerError | None:
        gone = self._gone()
        return self._blame({rank: gone[rank] for rank in ranks if rank in gone}, call)

    def leave(self, fate: int | None, reason: BaseException) -> None:
        if self._reason is None:
            self._reason = reason
            fate = ABORTED if fate == LEFT and self._courier.waiters else fate
            if self.local:
                self.local.leave(fate, reason)
            if fate is not None:
                self._lines.tell_last_words(failures.last_words(fate, reason))
            if fate is not None and (fate != LEFT or self._post_office.waiters):
                self._courier.break_off()
                self._post_office.break_off()

    def close(self) -> None:
        self._is_closed.set()
        self._watcher.join()
        self._lines.close()
        if self.local:
            self.local.close()
        for courier in (self._courier, self._post_office):
            courier.close()

    def _run(self, call: Call, buffers: list[Tensor]) -> Tensor | None:
        """If the calls differ, their descriptions."""
        rank, size = self._meeting.rank, self._meeting.size
        count = call.sizes if isinstance(call.sizes, int) else max(call.sizes)
        width = _MARKS.size + aligned(count * call.dtype.itemsize, _MARKS.size)
        rides = call.name in _RIDERS and width <= _ROW_BYTES and width * size <= _TABLE_BYTES
        marks = _MARKS.pack(call.signature(), call.balance(rank))
        row = (marks + _bytes(buffers[0])).ljust(width) if rides else marks
        rows = self._meet(row, _ROW_BYTES)
        signatures, balances = np.ascontiguousarray(rows[:, : _MARKS.size]).view(np.int64).T
        if np.bitwise_xor.reduce(balances) or (signatures != signatures[0]).any():
            rows = self._meet(_bytes(call.description()), DESCRIPTION_BYTES)
            return torch.from_numpy(rows[self._positions])
        if rides:
            self._unload(call, buffers, [rows[position, _MARKS.size :].data for position in self._positions])
        elif call.name in DATA_CALLS:
            with torch.inference_mode():
                self.crossing.run(call, buffers)
        return None

    def _unload(self, call: Call, buffers: list[Tensor], data: list[memoryview]) -> None:
        if call.name == "all_reduce":
            return fold_at(
                buffers[0].data_ptr(), list(map(address, data)), buffers[0].nbytes, call.dtype, call.op
            )
        if call.name == "broadcast":
            targets, data = buffers, [data[call.root]]
        else:
            targets = buffers[1:] if call.listed else list(buffers[1].split(list(call.parts(len(data)))))
        for target, source in zip(targets, data, strict=True):
            ctypes.memmove(target.data_ptr(), address(source), target.nbytes)
        return None

    def _meet(self, row: bytes, room: int) -> np.ndarray:
        """All ranks' rows, host by host. They are equally long only if the calls agree, but fit in `room`."""
        topology, width, given = self.topology, len(row), row
        if has_neighbours := len(topology.neighbours) > 1:
            host, own, rows = self._rows(len(topology.neighbours), room, topology.place)
            rows[topology.place].data[:width] = row
            self._here(("all_gather", torch.uint8, room), [own, host])
            if room == _ROW_BYTES and len(set(rows.view(np.int64)[:, 0].tolist())) > 1:
                width = _MARKS.size
            given = rows[:, :width].tobytes()
        table, _, rows = self._rows(topology.size, width, -1)
        if not topology.place:
            answers: list[bytes | memoryview] = [*self._lines.exchange(self._leaders, given, self._stalled)]
            self._end_stall()
            answers.insert(topology.host, given)
            sizes = (len(ranks) * width for ranks in topology.hosts)
            rows.reshape(-1).data[:] = b"".join(  # Rows of another length show as zeros, which differ too.
                [answer if len(answer) == n else bytes(n) for answer, n in zip(answers, sizes, strict=True)]
            )
        if has_neighbours:
            self._here(("broadcast", torch.uint8, rows.size, "", 0), [table])
        return rows

    def _end_stall(self) -> None:
        if self._patience and self.local:
            self.local.presence.note_awaited(None)
        self._patience = None

    def _here(self, call: tuple, buffers: Sequence[Tensor]) -> None:
        assert self.local
        self.local.run(call, buffers, self._timeout)

    def _post(self, sends: list[gloo.Parcel], receives: list[gloo.Parcel]) -> Callable[[], None]:
        (small_sends, large_sends), (small_receives, large_receives) = self._sort(sends), self._sort(receives)
        pending = self._courier.post(large_sends, large_receives)
        wait_for_lines = self._lines.post(small_sends, small_receives, self._stalled)

        def wait() -> None:
            wait_for_lines()
            self._end_stall()
            if pending:
                self._courier.wait(pending, self._timeout)

        return wait

    def _sort(self, parcels: list[gloo.Parcel]) -> tuple[Parcels, list[gloo.Parcel]]:
        """Those for the lines, and those for Gloo."""
        small, large = [], []
        for peer, flat in parcels:
            if 0 < flat.nbytes <= _LINE_BYTES and peer in self._partners:
                small.append((peer, _view(flat)))
            else:
                large.append((peer, flat))
        return small, large

    def _stalled(self, late: list[int]) -> None:
        if self._reason is not None:
            raise refusal(self._reason)
        call, gone = str(self._call), self._gone()
        # A rank that came and then reached its timeout was waiting for the same ranks as this one.
        culprits = {r: words for r, words in gone.items() if r in late or words.fate not in (LEFT, TIMED_OUT)}
        if loss := self._blame(culprits, call):
            raise loss
        awaited = [name for rank in late for name in self._lines.awaits.get(rank) or [self._names[rank]]]
        if self.local:
            self.local.presence.note_awaited(awaited[0])
        self._patience = self._patience or self._meeting.patience(call, self._timeout)
        self._patience.check(awaited)

    def _gone(self) -> dict[int, Words]:
        self._lines.poll()
        gone, neighbours = dict(self._lines.words), self.topology.neighbours
        if self.local and not self._is_closed.is_set():
            others = (place for place in range(len(neighbours)) if place != self.topology.place)
            gone |= {
                neighbours[place]: self.local.presence.words(place)
                for place in self.local.presence.gone(others)
            }
        return gone

    def _blame(self, gone: dict[int, Words], call: str) -> PeerError | None:
        named = {self._names[rank]: words for rank, words in gone.items()}
        return failures.blame(named, self._meeting, call) if named else None

    def _explain(self, broken: gloo.Broken, call: str) -> Exception:
        """Gloo tells only that a connection failed. Why is known here already, or on its way."""
        own, peer = self._names[self._meeting.rank], broken.peer
        other = "any rank" if peer == ANYONE else f"rank {self._names[peer]}"
        deadline = time.monotonic() + _NEWS_SECONDS
        while self._reason is None:
            gone = {r: words for r, words in self._gone().items() if r == peer or words.fate != LEFT}
            if loss := self._blame(gone, call):
                return loss
            if broken.timeout is not None:
                limit = f"its timeout of {broken.timeout:g} s"
                return WaitTimeout(f"rank {own} reached {limit} in {call}, waiting for {other}.")
            if time.monotonic() > deadline:
                name = None if peer == ANYONE else self._names[peer]
                return PeerError(f"rank {own} lost its connection to {other} in {call}: {broken}", name)
            time.sleep(0.01)
        return refusal(self._reason)

    def _watch(self) -> None:
        """Gloo would go on waiting for a silent host, or a dead rank whose children hold its sockets."""
        post_office, left_at = self._post_office, dict[int, float]()
        while not self._is_closed.wait(_WATCH_SECONDS):
            if busy := [courier for courier in (self._courier, post_office) if courier.waiters]:
                gone, now = self._gone(), time.monotonic()
                for courier in busy if any(words.fate != LEFT for words in gone.values()) else ():
                    courier.break_off()
                # What a rank sent before it left may be on its way still, or may be half a message.
                awaited = gone.keys() & post_office.waiters.copy().values()
                if any(now - left_at.setdefault(peer, now) > SILENT_SECONDS for peer in awaited):
                    post_office.break_off()


def _make_rows(count: int, width: int, place: int) -> tuple[Tensor, Tensor, np.ndarray]:
    """As a tensor, its row at `place`, and as an array."""
    whole = torch.from_numpy(array := np.zeros((count, width), np.uint8))
    return whole, whole[place], array


def _view(flat: Tensor) -> memoryview:
    memory: Any = (ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())
    memory.owner = flat
    return memoryview(memory).cast("B")


def _bytes(flat: Tensor) -> bytes:
    return ctypes.string_at(flat.data_ptr(), flat.nbytes)  # After `numpy()`, FSDP could not resize it.
