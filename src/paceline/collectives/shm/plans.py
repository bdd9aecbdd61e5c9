"""The shared-memory algorithms: each turns a call into the moves that one rank makes in every round.

Data is staged through the ranks' slots (see `rounds`), each of which is divided into lanes. A *move* copies
or reduces a range of bytes, one lane's width a round, so staging memory is the same whatever the message.
Tensors from `shared_empty` are not staged: ranks read each other's directly, between two rounds.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from paceline.collectives.call import DATA_CALLS, NO_ROOT, CollectiveCall
from paceline.collectives.shm import rounds
from paceline.kernels.reduce import fold_routine
from paceline.shm.segment import LINE, aligned

# Up to this many bytes from all ranks together, each rank reduces all of a message itself, to save a round.
_ONE_ROUND_BYTES = 64 << 10
# Data from one rank is cut into this many steps, so that its readers start before it has all been staged.
_PIPELINE_DEPTH = 8
_MIN_PIPELINE_BYTES = 32 << 10

_ABSOLUTE = 0  # In place of a buffer's number.


class Operand(NamedTuple):
    """The address of a move's source or target, in the layout of `rounds`.

    Attributes:
        buffer: 1 + the index of the call's buffer that the offsets count from, or 0 if they are addresses.
        even_offset: The offset in even rounds.
        odd_offset: The offset in odd rounds, which differs for a lane, since slots alternate.
        advances: Whether it moves on with each step, as in a buffer, and unlike a lane.
    """

    buffer: int
    even_offset: int
    odd_offset: int
    advances: bool

    @classmethod
    def in_buffer(cls, index: int, offset: int = 0) -> "Operand":
        """A position in the call's buffer with that index."""
        return cls(index + 1, offset, offset, advances=True)

    def plus(self, offset: int) -> "Operand":
        """The operand `offset` bytes further on."""
        return Operand(self.buffer, self.even_offset + offset, self.odd_offset + offset, self.advances)


class Region(NamedTuple):
    """A range of bytes in one of the call's buffers."""

    start: Operand
    nbytes: int


class SlotLayout(NamedTuple):
    """Where the slots of a group of `size` ranks lie in this process, and the bytes of data in each."""

    rank: int
    size: int
    address: int
    capacity: int

    @property
    def stride(self) -> int:
        """The bytes of one slot, with its header."""
        return LINE + self.capacity


class CollectivePlan:
    """One rank's moves for a call, encoded for `rounds.run`.

    Args:
        call: The collective.
        slots: Where to stage data.
        spacing: If the ranks' first buffers lie in shared memory, the bytes from one rank's to the next's.

    Attributes:
        address: That of the encoded plan, which lives as long as this object.
    """

    def __init__(self, call: CollectiveCall, slots: SlotLayout, spacing: int = 0) -> None:
        builder = _PlanBuilder(call, slots, spacing)
        if call.name in DATA_CALLS:
            _ALGORITHMS[call.name](builder)
        header = [0] * rounds.PLAN_WORDS
        header[rounds.PLAN_SIGNATURE] = call.signature()
        header[rounds.PLAN_ROUNDS] = builder.rounds
        header[rounds.PLAN_CHECKSUM] = call.checksum(slots.rank)
        header[rounds.PLAN_REDUCER] = fold_routine(call.dtype, call.op) if call.op and slots.size > 1 else 0
        header[rounds.MOVES_BEFORE] = len(builder.moves_before_wait)
        header[rounds.MOVES_AFTER] = len(builder.moves_after_wait)
        words = chain(header, *builder.moves_before_wait, *builder.moves_after_wait)
        self._words = np.array(list(words), np.int64)
        self.address: int = self._words.ctypes.data


class _PlanBuilder:
    """Collects one rank's moves. The algorithms below are written in its terms."""

    def __init__(self, call: CollectiveCall, slots: SlotLayout, spacing: int) -> None:
        self.call = call
        self.rank = slots.rank
        self.size = slots.size
        self.ranks = range(self.size)
        # Each rank starts with its successor, so that no slot is read by all at once.
        self.peers = [(self.rank + distance) % self.size for distance in range(1, self.size)]
        self.is_direct = spacing > 0
        self.rounds = 2 if self.is_direct else 1  # A second round keeps a buffer until all have read it.
        self.moves_before_wait: list[list[int]] = []
        self.moves_after_wait: list[list[int]] = []
        self._slots = slots
        self._spacing = spacing
        self._part_bytes = [size * call.dtype.itemsize for size in call.part_sizes(self.size)]
        self.use_lanes(1)

    def use_lanes(self, count: int, max_width: int | None = None) -> None:
        """Divide each slot into `count` lanes, for the moves that follow."""
        # A lone scalar goes in the header, which saves fetching a second cache line from the peer.
        is_scalar = count == 1 and max(self._part_bytes) <= 8
        self._first_lane = 8 * rounds.INLINE_DATA if is_scalar else LINE
        capacity = self._slots.capacity
        self._lane_width = min(capacity // count // LINE * LINE, max_width or capacity)

    def use_pipelined_lanes(self, count: int) -> None:
        """`use_lanes`, with lanes narrow enough for the writer and its readers to work at once."""
        self.use_lanes(count, max(_MIN_PIPELINE_BYTES, aligned(max(self._part_bytes) // _PIPELINE_DEPTH)))

    def whole(self, buffer: int) -> Region:
        """All of a buffer that is as large as this rank's part."""
        return Region(Operand.in_buffer(buffer), self._part_bytes[self.rank])

    def parts(self, buffer: int, part_bytes: Sequence[int] | None = None) -> list[Region]:
        """A region for each rank: parts of one flat buffer, or for a list the buffers from `buffer` on."""
        if part_bytes is None:
            part_bytes = self._part_bytes
        if self.call.is_list:
            starts = [Operand.in_buffer(buffer + rank) for rank in self.ranks]
        else:
            starts = [Operand.in_buffer(buffer, offset) for offset in accumulate(part_bytes[:-1], initial=0)]
        return list(map(Region, starts, part_bytes))

    def buffer_after_parts(self) -> int:
        """The index of the first output, in a call whose input has a part for each rank."""
        return self.size if self.call.is_list else 1

    def lane(self, rank: int, lane: int, of_previous_round: bool = False) -> Operand:
        """A lane of a rank's slot."""
        even = (
            self._slots.address + 2 * rank * self._slots.stride + self._first_lane + lane * self._lane_width
        )
        odd = even + self._slots.stride
        if of_previous_round:
            even, odd = odd, even
        return Operand(_ABSOLUTE, even, odd, advances=False)

    def publish(self, region: Region, lane: int) -> None:
        """Let the other ranks read a region, which they find with `published`."""
        if not self.is_direct:
            self.move([region.start], [self.lane(self.rank, lane)], region.nbytes, before_wait=True)

    def published(self, rank: int, region: Region, lane: int) -> Operand:
        """Where this rank finds a region that `rank` has published: in place, or else in that lane."""
        if self.is_direct or rank == self.rank:
            return region.start.plus((rank - self.rank) * self._spacing)
        return self.lane(rank, lane)

    def fetch(self, rank: int, region: Region, lane: int, target: Region) -> None:
        """Copy a region that `rank` has published into `target`."""
        self.move([self.published(rank, region, lane)], [target.start], target.nbytes)

    def reduce(self, region: Region, lane: int, targets: Sequence[Operand]) -> None:
        """Reduce a region that every rank has published, in the order of the ranks."""
        self.move([self.published(rank, region, lane) for rank in self.ranks], targets, region.nbytes)

    def move(
        self,
        sources: Sequence[Operand],
        targets: Sequence[Operand],
        nbytes: int,
        delay: int = 0,
        before_wait: bool = False,
    ) -> None:
        """Copy one source to one target, or reduce several into the targets, from round `delay` on."""
        if not nbytes:
            return
        width = nbytes if self.is_direct else self._lane_width
        moves = self.moves_before_wait if before_wait else self.moves_after_wait
        moves.append([nbytes, width, delay, len(sources), len(targets), *chain(*sources, *targets)])
        self.rounds = max(self.rounds, delay + -(-nbytes // width))


def _all_reduce(plan: _PlanBuilder) -> None:
    """An all-reduce, or a reduce: each rank reduces one slice, and the others take the result a round later.

    A rank writes the result over the lanes that it read. Those lines are in its cache already, which makes
    this a fifth faster than a lane of its own.
    """
    if plan.size == 1:
        return
    whole = plan.whole(0)
    root = plan.call.root
    gets_result = root in (NO_ROOT, plan.rank)
    if not plan.is_direct and whole.nbytes * plan.size <= _ONE_ROUND_BYTES:
        plan.publish(whole, lane=0)
        if gets_result:
            plan.reduce(whole, lane=0, targets=[whole.start])
        return

    step = aligned(-(-whole.nbytes // plan.size))
    slices = plan.parts(0, [max(0, min(step, whole.nbytes - rank * step)) for rank in plan.ranks])
    plan.use_lanes(plan.size)
    if not plan.is_direct:
        for peer in plan.peers:
            plan.publish(slices[peer], lane=peer)
            if gets_result:
                result = plan.lane(plan.rank, lane=peer, of_previous_round=True)
                plan.move([result], [slices[peer].start], slices[peer].nbytes, delay=1)
    own = slices[plan.rank]
    receivers = plan.ranks if root == NO_ROOT else [root]
    targets = [plan.published(rank, own, lane=plan.rank) for rank in receivers]
    plan.reduce(own, lane=plan.rank, targets=targets)


def _reduce_scatter(plan: _PlanBuilder) -> None:
    inputs = plan.parts(0)
    output = plan.whole(plan.buffer_after_parts())
    plan.use_lanes(plan.size)
    for peer in plan.peers:
        plan.publish(inputs[peer], lane=peer)
    plan.reduce(inputs[plan.rank], lane=plan.rank, targets=[output.start])


def _broadcast(plan: _PlanBuilder) -> None:
    whole = plan.whole(0)
    plan.use_pipelined_lanes(1)
    if plan.rank != plan.call.root:
        plan.fetch(plan.call.root, whole, lane=0, target=whole)
    elif plan.peers:
        plan.publish(whole, lane=0)


def _gather(plan: _PlanBuilder) -> None:
    """A gather, or without a root an all-gather."""
    own = plan.whole(0)
    root = plan.call.root
    if root != NO_ROOT:
        plan.use_pipelined_lanes(1)
    if plan.rank != root and plan.peers:
        plan.publish(own, lane=0)
    if root in (NO_ROOT, plan.rank):
        outputs = plan.parts(1)
        for rank in (plan.rank, *plan.peers):
            plan.fetch(rank, own, lane=0, target=outputs[rank])


def _scatter(plan: _PlanBuilder) -> None:
    """The root's buffers are the parts and then its own output. Another rank has only its output."""
    inputs = plan.parts(0)
    is_root = plan.rank == plan.call.root
    output = plan.whole(plan.size if is_root else 0)
    plan.use_pipelined_lanes(plan.size)
    if is_root:
        for peer in plan.peers:
            plan.publish(inputs[peer], lane=peer)
    plan.fetch(plan.call.root, inputs[plan.rank], lane=plan.rank, target=output)


def _all_to_all(plan: _PlanBuilder) -> None:
    inputs = plan.parts(0)
    recv_bytes = [size * plan.call.dtype.itemsize for size in plan.call.recv_sizes]
    outputs = plan.parts(plan.buffer_after_parts(), recv_bytes)
    plan.use_lanes(plan.size)
    for peer in plan.peers:
        plan.publish(inputs[peer], lane=peer)
    for rank in (plan.rank, *plan.peers):
        plan.fetch(rank, inputs[plan.rank], lane=plan.rank, target=outputs[rank])


_ALGORITHMS: dict[str, Callable[[_PlanBuilder], None]] = {
    "all_gather": _gather,
    "all_reduce": _all_reduce,
    "all_to_all": _all_to_all,
    "broadcast": _broadcast,
    "gather": _gather,
    "reduce": _all_reduce,
    "reduce_scatter": _reduce_scatter,
    "scatter": _scatter,
}
