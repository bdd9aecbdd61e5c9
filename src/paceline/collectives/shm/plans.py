"""The algorithms: each turns a call into the moves that one rank makes in every round.

A slot is cut into lanes. A move carries a stream of bytes, one lane's width a round, so staging memory is
the same whatever the message. Tensors from `shared_empty` are not staged: ranks read each other's directly,
between two rounds.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from paceline.collectives.call import DATA_CALLS, Call
from paceline.collectives.shm.rounds import SPARE
from paceline.kernels.reduce import fold_routine
from paceline.shm.segment import LINE, aligned

# Up to here every rank reduces all of a message itself, to save a round.
_ONE_ROUND_BYTES = 32 << 10
# A stream from one rank is cut at least this fine, so that its readers start before it has all been staged.
_PIPELINE_DEPTH, _PIPELINE_BYTES = 8, 32 << 10


class Operand(NamedTuple):
    """An address: a buffer's (0 for none) plus an offset, which may depend on the round's parity."""

    buffer: int
    even_offset: int
    odd_offset: int
    advances: bool

    def plus(self, offset: int) -> "Operand":
        return Operand(self.buffer, self.even_offset + offset, self.odd_offset + offset, self.advances)


class Part(NamedTuple):
    at: Operand
    nbytes: int


class Slots(NamedTuple):
    """Where the group's slots lie in this process."""

    rank: int
    size: int
    address: int
    capacity: int

    @property
    def stride(self) -> int:
        return LINE + self.capacity


class Plan:
    """One rank's moves, encoded for `rounds.run`.

    With a `spacing`, rank r's first buffer lies that many bytes after rank r - 1's, in memory all can reach.
    """

    def __init__(self, call: Call, slots: Slots, spacing: int = 0) -> None:
        builder = _Builder(call, slots, spacing)
        if call.name in DATA_CALLS:
            _ALGORITHMS[call.name](builder)
        fold = fold_routine(call.dtype, call.op) if call.op and slots.size > 1 else 0
        header = [call.signature(), builder.rounds, call.balance(slots.rank), fold, *map(len, builder.moves)]
        self._words = np.array([*header, *(w for moves in builder.moves for m in moves for w in m)], np.int64)
        self.address: int = self._words.ctypes.data


class _Builder:
    def __init__(self, call: Call, slots: Slots, spacing: int) -> None:
        self.call, self.rank, self.size, self.direct = call, slots.rank, slots.size, spacing > 0
        self.ranks = range(self.size)
        # Each rank starts with its successor, so that no slot is read by all at once.
        self.peers = [(self.rank + distance) % self.size for distance in range(1, self.size)]
        self.moves: tuple[list[list[int]], list[list[int]]] = ([], [])
        self.rounds = 2 if self.direct else 1
        self._slots, self._spacing = slots, spacing
        self.sizes = [size * call.dtype.itemsize for size in call.parts(self.size)]
        self.cut(1)

    def cut(self, lanes: int, at_most: int | None = None) -> None:
        # A lone scalar rides in the header's spare word, which saves fetching a second line from the peer.
        self._start = 8 * SPARE if lanes == 1 and max(self.sizes) <= 8 else LINE
        self._width = min(self._slots.capacity // lanes // LINE * LINE, at_most or self._slots.capacity)

    def pipeline(self, lanes: int) -> None:
        self.cut(lanes, max(_PIPELINE_BYTES, aligned(max(self.sizes) // _PIPELINE_DEPTH)))

    def whole(self, buffer: int) -> Part:
        return Part(Operand(buffer, 0, 0, True), self.sizes[self.rank])

    def parts(self, buffer: int, sizes: Sequence[int] | None = None) -> list[Part]:
        """A part for each rank: of one flat buffer, or of the buffers from `buffer` on."""
        sizes = self.sizes if sizes is None else sizes
        if self.call.listed:
            return [Part(Operand(buffer + rank, 0, 0, True), size) for rank, size in enumerate(sizes)]
        starts = accumulate(sizes, initial=0)
        return [Part(Operand(buffer, at, at, True), size) for at, size in zip(starts, sizes, strict=False)]

    def lane(self, rank: int, lane: int, last_round: bool = False) -> Operand:
        even = self._slots.address + 2 * rank * self._slots.stride + self._start + lane * self._width
        odd = even + self._slots.stride
        return Operand(0, odd, even, False) if last_round else Operand(0, even, odd, False)

    def offer(self, part: Part, lane: int) -> None:
        """Let the others read `part`, which they know as `offered(rank, part, lane)`."""
        if not self.direct:
            self.move([part.at], [self.lane(self.rank, lane)], part.nbytes, before_wait=True)

    def offered(self, rank: int, part: Part, lane: int) -> Operand:
        if self.direct or rank == self.rank:
            return part.at.plus((rank - self.rank) * self._spacing)
        return self.lane(rank, lane)

    def move(
        self,
        sources: Sequence[Operand],
        targets: Sequence[Operand],
        nbytes: int,
        delay: int = 0,
        before_wait: bool = False,
    ) -> None:
        """Copy one source to one target, or reduce several sources into the targets."""
        if nbytes:
            width = nbytes if self.direct else self._width
            operands = [word for operand in (*sources, *targets) for word in operand]
            self.moves[not before_wait].append([nbytes, width, delay, len(sources), len(targets), *operands])
            self.rounds = max(self.rounds, delay + -(-nbytes // width))

    def reduce(self, part: Part, lane: int, targets: Sequence[Operand]) -> None:
        self.move([self.offered(rank, part, lane) for rank in self.ranks], targets, part.nbytes)


def _all_reduce(plan: _Builder) -> None:
    """Each rank reduces one slice, and writes the result over what it read, for the owner to take next round.

    Those lines are in its cache already, which makes this a fifth faster than a lane of its own.
    """
    whole, root = plan.whole(1), plan.call.root
    wants = root in (-1, plan.rank)
    if plan.size == 1:
        return
    if not plan.direct and whole.nbytes * plan.size <= 2 * _ONE_ROUND_BYTES:
        plan.offer(whole, 0)
        if wants:
            plan.reduce(whole, 0, [whole.at])
        return
    each = aligned(-(-whole.nbytes // plan.size))
    slices = plan.parts(1, [max(0, min(each, whole.nbytes - rank * each)) for rank in plan.ranks])
    mine = slices[plan.rank]
    plan.cut(plan.size)
    for peer in () if plan.direct else plan.peers:
        plan.offer(slices[peer], peer)
        if wants:
            reduced = plan.lane(plan.rank, peer, last_round=True)
            plan.move([reduced], [slices[peer].at], slices[peer].nbytes, delay=1)
    owners = plan.ranks if root < 0 else [root]
    plan.reduce(mine, plan.rank, [plan.offered(rank, mine, plan.rank) for rank in owners])


def _reduce_scatter(plan: _Builder) -> None:
    given = plan.parts(1)
    plan.cut(plan.size)
    for peer in plan.peers:
        plan.offer(given[peer], peer)
    plan.reduce(given[plan.rank], plan.rank, [plan.whole(1 + (plan.size if plan.call.listed else 1)).at])


def _broadcast(plan: _Builder) -> None:
    whole, root = plan.whole(1), plan.call.root
    plan.pipeline(1)
    if plan.rank != root:
        plan.move([plan.offered(root, whole, 0)], [whole.at], whole.nbytes)
    elif plan.peers:
        plan.offer(whole, 0)


def _gather(plan: _Builder) -> None:
    given, root = plan.whole(1), plan.call.root
    if root >= 0:
        plan.pipeline(1)
    if plan.rank != root and plan.peers:
        plan.offer(given, 0)
    if root in (-1, plan.rank):
        got = plan.parts(2)
        for rank in (plan.rank, *plan.peers):
            plan.move([plan.offered(rank, given, 0)], [got[rank].at], got[rank].nbytes)


def _scatter(plan: _Builder) -> None:
    """The root's buffers are the parts and then its own output; another rank has only its output."""
    given, root = plan.parts(1), plan.call.root
    plan.pipeline(plan.size)
    if plan.rank == root:
        for peer in plan.peers:
            plan.offer(given[peer], peer)
    got = plan.whole(1 + plan.size if plan.rank == root else 1)
    plan.move([plan.offered(root, given[plan.rank], plan.rank)], [got.at], got.nbytes)


def _all_to_all(plan: _Builder) -> None:
    given = plan.parts(1)
    sizes = [size * plan.call.dtype.itemsize for size in plan.call.gets]
    got = plan.parts(1 + (plan.size if plan.call.listed else 1), sizes)
    plan.cut(plan.size)
    for peer in plan.peers:
        plan.offer(given[peer], peer)
    for rank in (plan.rank, *plan.peers):
        plan.move([plan.offered(rank, given[plan.rank], plan.rank)], [got[rank].at], got[rank].nbytes)


_ALGORITHMS: dict[str, Callable[[_Builder], None]] = {
    "all_gather": _gather,
    "all_reduce": _all_reduce,
    "all_to_all": _all_to_all,
    "broadcast": _broadcast,
    "gather": _gather,
    "reduce": _all_reduce,
    "reduce_scatter": _reduce_scatter,
    "scatter": _scatter,
}
