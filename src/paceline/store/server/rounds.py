"""One crew's pushes to one key: summed in rounds or applied as they come, and the pulls that wait."""

import heapq
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.jit.buffers import address, allocate
from paceline.kernels.embedding.row_moves import Part
from paceline.kernels.reduce import fold_at
from paceline.store.protocol import Key
from paceline.store.rules import Updater
from paceline.store.server.backlog import Held
from paceline.store.server.groups import Caller, Crew, Member
from paceline.store.server.shard import Shard
from paceline.store.server.table_shard import TableShard
from paceline.values.memory import bytes_of, tensor_of

_arrivals = itertools.count()


@dataclass(eq=False)
class Contribution:
    """One worker's push. It holds a dense one's blocks, or a sparse one's ids and rows."""

    member: Member
    updater: Updater | None
    is_own: bool  # Whether this worker set the optimizer itself.
    is_sparse: bool
    held: deque[Held] = field(default_factory=deque)
    step: int = 0
    joined: tuple[np.ndarray, Tensor] | None = None


class Rounds:
    """Progress is counted in blocks, from the first push: `sent` by each rank, and `summed`.

    Sums are taken in the order of the ranks, so their bits do not depend on who came first.
    """

    def __init__(self, crew: Crew, shard: Shard) -> None:
        self.crew, self.shard, self.blocks = crew, shard, shard.blocks
        self.sent, self.summed = [0] * crew.size, 0
        self.queues: dict[int, deque[Contribution]] = {}
        self.open: dict[int, Contribution] = {}  # Pushes of which more parts are to come.
        self.seen: dict[int, int] = {}  # How many pushes the key had when a rank last pulled it.
        self._parked: list[tuple[int, int, Caller, int, Any]] = []

    def floor(self) -> int:
        active = self.crew.active
        return min(map(self.sent.__getitem__, active)) if active else max(self.sent)

    def updater_for(self, member: Member) -> Updater | None:
        key, crew = self.shard.key, self.crew
        if not crew.hello.is_sync:
            return crew.space.rules.of(key)
        return member.rules.of(key) if member.rules.covers(key) else crew.rules.of(key)

    def push(self, member: Member, block: int, data: memoryview) -> None:
        self.sent[member.rank] += 1
        if not self.crew.sums:
            self.shard.update_block(block, data, self.updater_for(member))
        else:
            contribution = self.queues[member.rank][-1] if block else self._begin(member, is_sparse=False)
            if self.floor() == self.sent[member.rank] == self.summed + 1:
                self._sum_next(contribution, data)
            else:
                contribution.held.append(member.backlog.keep(data))
        if self._parked or self.crew.sums:
            self.advance()

    def push_rows(
        self, member: Member, ids: np.ndarray, data: memoryview, is_last: bool, is_idle: bool
    ) -> None:
        contribution = self.open.pop(member.rank, None) or self._begin(member, is_sparse=True)
        if is_last:
            self.sent[member.rank] += self.blocks
        else:
            self.open[member.rank] = contribution
        updater = contribution.updater
        if is_idle:
            return self.advance()
        if not self.crew.sums and updater and not updater.custom:
            contribution.step = contribution.step or self.shard.begin_rows(updater)
            self.shard.update_rows([(ids, data)], updater, contribution.step)
        elif is_last and self._ends_sparse_round(member):
            self._sum_rows(self._heads(), contribution, (ids, data))
        else:
            contribution.held += map(member.backlog.keep, (ids.data.cast("B"), data))
            for block in range(self.blocks if is_last and not self.crew.sums else 0):
                self.shard.update_block(block, self._spread(contribution, block), updater)
        return self.advance()

    def when_fresh(self, caller: Caller, number: int, member: Member, outcome: Any) -> None:
        """Answer once every worker's pushes are within the staleness of this one's."""
        crew = self.crew
        self.seen[member.rank] = self.shard.pushes
        if crew.size == 1 or crew.staleness is None:
            caller.answer(number, outcome)
            return
        needed = self.sent[member.rank] - crew.staleness * self.blocks
        if needed <= (self.summed if crew.sums else self.floor()):
            caller.answer(number, outcome)
        elif crew.failure:
            caller.answer(number, crew.failure)
        else:
            heapq.heappush(self._parked, (needed, next(_arrivals), caller, number, outcome))

    def advance(self) -> None:
        """Sum what all have sent, and answer those who waited for that."""
        floor, failure = self.floor(), self.crew.failure
        while self.crew.sums and self.summed < floor and not failure:
            self._sum_next()
        while self._parked and (failure or self._parked[0][0] <= floor):
            _, _, caller, number, outcome = heapq.heappop(self._parked)
            if caller.member:
                self.seen[caller.member.rank] = self.shard.pushes
            caller.answer(number, failure or outcome)

    def missing(self, caller: Caller) -> Iterator[int]:
        needed = max((needed for needed, _, who, *_ in self._parked if who is caller), default=0)
        return (rank for rank in self.crew.active if self.sent[rank] < needed)

    def _begin(self, member: Member, is_sparse: bool) -> Contribution:
        is_own = member.rules.covers(self.shard.key)
        contribution = Contribution(member, self.updater_for(member), is_own, is_sparse)
        if self.crew.sums:
            self.queues.setdefault(member.rank, deque()).append(contribution)
        return contribution

    def _sum_next(self, last: Contribution | None = None, data: memoryview | None = None) -> None:
        """`data` is the block of the `last` worker to arrive, which need not be held."""
        shard, block = self.shard, self.summed % self.blocks
        heads = self._heads()
        if _are_rows(heads):
            return self._sum_rows(heads)
        blocks = [data if head is last and data else self._next_block(head, block) for head in heads]
        total = allocate(len(blocks[0]))
        fold_at(address(total), list(map(address, blocks)), len(total), shard.dtype, shard.layout.addition)
        shard.update_block(block, total, _updater(heads))
        return self._count(heads, 1)

    def _ends_sparse_round(self, member: Member) -> bool:
        is_last = self.crew.sums and self.floor() == self.sent[member.rank] == self.summed + self.blocks
        return is_last and _are_rows(self._heads())

    def _sum_rows(self, heads: list[Contribution], last: Contribution | None = None, *unheld: Part) -> None:
        """`unheld` is the end of the push of the `last` worker to arrive."""
        parts = [part for head in heads for part in (*_parts(head), *(unheld if head is last else ()))]
        if parts and (updater := _updater(heads)):
            self.shard.update_rows(parts, updater, self.shard.begin_rows(updater))
        self._count(heads, self.blocks)

    def _heads(self) -> list[Contribution]:
        return [queue[0] for _, queue in sorted(self.queues.items()) if queue]

    def _count(self, heads: list[Contribution], blocks: int) -> None:
        self.summed += blocks
        if not self.summed % self.blocks:
            for head in heads:
                self.queues[head.member.rank].popleft()

    def _next_block(self, contribution: Contribution, block: int) -> memoryview:
        if contribution.is_sparse:
            return self._spread(contribution, block)
        return contribution.member.backlog.take(contribution.held.popleft())

    def _join(self, contribution: Contribution) -> tuple[np.ndarray, Tensor]:
        parts = _parts(contribution)
        ids = np.concatenate([ids for ids, _ in parts])
        dtype = self.shard.gradient_dtype
        rows = torch.cat([tensor_of(data, dtype) for _, data in parts])
        return ids, rows.view(len(ids), self.shard.gradient_bytes // dtype.itemsize)

    def _spread(self, contribution: Contribution, block: int) -> memoryview:
        """One block of a sparse push, with zeros for the rows that it leaves out."""
        if contribution.joined is None:
            ids, rows = self._join(contribution)
            order = ids.argsort()
            contribution.joined = ids[order], rows[order]
        (ids, rows), span = contribution.joined, self.shard.rows_of(block)
        start, stop = ids.searchsorted((span.start, span.stop))
        dense = rows.new_zeros(len(span), rows.shape[1])
        dense[ids[start:stop] - span.start] = rows[start:stop]
        return bytes_of(dense)


def _updater(heads: list[Contribution]) -> Updater | None:
    return next((head for head in heads if head.is_own), heads[0]).updater


def _are_rows(heads: list[Contribution]) -> bool:
    """Whether a round updates only the rows that it names."""
    updater = _updater(heads)
    return bool(updater and not updater.custom and all(head.is_sparse for head in heads))


def _parts(sparse: Contribution) -> list[Part]:
    """Take what it holds."""
    held = list(map(sparse.member.backlog.take, sparse.held))
    sparse.held.clear()
    return [(np.frombuffer(ids, np.int64), data) for ids, data in zip(held[::2], held[1::2], strict=True)]


def rounds_of(member: Member, key: Key) -> Rounds:
    crew = member.crew
    if key not in crew.rounds:
        shard = crew.space.shards.get(key)
        if shard is None or shard.filler:
            raise KeyError(f"Key {key!r} has not been initialised.")
        crew.rounds[key] = Rounds(crew, shard)
    return crew.rounds[key]


def table_of(member: Member, key: Key) -> TableShard:
    if not isinstance(shard := rounds_of(member, key).shard, TableShard):
        raise ValueError(f"Key {key!r} is not a table.")
    return shard
