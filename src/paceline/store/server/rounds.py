"""One worker group's pushes to one key, and the pulls that wait for them.

A sync group's pushes are summed in rounds. A round takes one push from each worker that has not left, and
updates the shard once, block by block as the last worker's blocks arrive. An async group's pushes, and those
of a single worker, are applied as they come.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from torch import Tensor

from paceline.jit.buffers import address, allocate
from paceline.kernels.embedding.row_moves import Part
from paceline.kernels.reduce import fold_at
from paceline.store.protocol import Key
from paceline.store.rules import Updater
from paceline.store.server.groups import LazyReply, WorkerGroup, WorkerSession, WorkerState
from paceline.store.server.shard import DenseShard, Shard
from paceline.store.server.spill_buffer import Chunk
from paceline.store.server.table_shard import TableShard
from paceline.values.memory import bytes_of, tensor_of

_arrival_order = itertools.count()


@dataclass(eq=False)
class PendingPush:
    """One worker's push that has not been applied in full."""

    worker: WorkerState
    updater: Updater | None
    has_own_updater: bool  # Whether this worker set the optimizer itself.
    is_sparse: bool
    # In the worker's spill buffer: a dense push's blocks, or a sparse one's ids and rows in alternation.
    chunks: deque[Chunk] = field(default_factory=deque)
    step: int = 0  # Of a sparse push that is applied part by part, once its first part has been.
    sorted_rows: tuple[np.ndarray, Tensor] | None = None  # Of a sparse push that is being made dense.

    def take_parts(self) -> list[Part]:
        """Remove a sparse push's chunks from the spill buffer, as (ids, rows)."""
        chunks = list(map(self.worker.spill_buffer.take, self.chunks))
        self.chunks.clear()
        pairs = zip(chunks[::2], chunks[1::2], strict=True)
        return [(np.frombuffer(ids, np.int64), rows) for ids, rows in pairs]

    def dense_block(self, shard: DenseShard, block: int) -> memoryview:
        """One block of a sparse push, with zeros for the rows that it leaves out."""
        if self.sorted_rows is None:
            parts = self.take_parts()
            ids = np.concatenate([ids for ids, _ in parts])
            rows = torch.cat([tensor_of(data, shard.dtype) for _, data in parts])
            order = ids.argsort()
            self.sorted_rows = ids[order], rows.view(len(ids), shard.layout.width)[order]
        ids, rows = self.sorted_rows
        span = shard.rows_of(block)
        start, stop = ids.searchsorted((span.start, span.stop))
        dense = rows.new_zeros(len(span), shard.layout.width)
        dense[ids[start:stop] - span.start] = rows[start:stop]
        return bytes_of(dense)


# A heap entry: the progress that the pull needs, its order of arrival, its session, number and reply. It is
# a plain tuple, since a sync round makes one for each block of each worker.
_BlockedPull = tuple[int, int, WorkerSession, int, LazyReply]


class Rounds:
    """The progress of one group on one shard.

    Progress is counted in blocks since the first push: `received` from each rank, and `summed`. A sparse push
    counts as all of the shard's blocks. Sums are taken in the order of the ranks, so their bits do not depend
    on who came first.
    """

    def __init__(self, group: WorkerGroup, shard: Shard) -> None:
        self.group = group
        self.shard = shard
        # The same shard, for operations on blocks. The checks of requests keep those from reaching a table.
        self.dense_shard = cast(DenseShard, shard)
        self.num_blocks = shard.num_blocks
        self.received = [0] * group.size
        self.summed = 0
        self.queues: dict[int, deque[PendingPush]] = {}  # By rank: the pushes that wait for their rounds.
        self.incomplete: dict[int, PendingPush] = {}  # By rank: a sparse push whose last part is to come.
        self.pushes_at_last_pull: dict[int, int] = {}  # By rank, to measure staleness.
        self._blocked_pulls: list[_BlockedPull] = []

    def min_received(self) -> int:
        """The progress of the slowest rank that has not left, or of the fastest if all have."""
        ranks = self.group.active_ranks
        return min(map(self.received.__getitem__, ranks)) if ranks else max(self.received)

    def lead(self) -> int:
        """How many pushes the fastest rank is ahead of the slowest."""
        if not self.num_blocks:
            return 0
        return (max(self.received) - self.min_received()) // self.num_blocks

    def is_mid_push(self, rank: int) -> bool:
        """Whether only part of a rank's latest push has arrived."""
        return rank in self.incomplete or bool(self.num_blocks and self.received[rank] % self.num_blocks)

    def restart_rank(self, rank: int) -> None:
        """Put a worker that replaces a lost one level with the slowest of the others."""
        whole_pushes = self.min_received() // self.num_blocks if self.num_blocks else 0
        self.received[rank] = whole_pushes * self.num_blocks
        self.incomplete.pop(rank, None)

    def updater_for(self, worker: WorkerState) -> Updater | None:
        """The optimizer that goes with this worker's next push."""
        key = self.shard.key
        if not self.group.hello.is_sync:
            return self.group.namespace.updaters.of(key)
        if worker.updaters.covers(key):
            return worker.updaters.of(key)
        return self.group.updaters.of(key)

    def push_block(self, worker: WorkerState, block: int, data: memoryview) -> None:
        """Take the next block of a worker's dense push. `data` is borrowed for this call."""
        self.received[worker.rank] += 1
        if not self.group.sums_pushes:
            self.dense_shard.update_block(block, data, self.updater_for(worker))
            if self._blocked_pulls:
                self.advance()
            return
        push = self.queues[worker.rank][-1] if block else self._begin_push(worker, is_sparse=False)
        is_last_to_arrive = self.min_received() == self.received[worker.rank] == self.summed + 1
        if is_last_to_arrive:
            self._sum_next_block(push, data)
        else:
            push.chunks.append(worker.spill_buffer.put(data))
        self.advance()

    def push_rows(
        self, worker: WorkerState, ids: np.ndarray, data: memoryview, is_last: bool, is_idle: bool
    ) -> None:
        """Take the next part of a worker's sparse push. `ids` and `data` are borrowed for this call."""
        push = self.incomplete.pop(worker.rank, None) or self._begin_push(worker, is_sparse=True)
        if is_last:
            self.received[worker.rank] += self.num_blocks
        else:
            self.incomplete[worker.rank] = push

        updater = push.updater
        if is_idle:
            pass
        elif not self.group.sums_pushes and updater and not updater.custom:
            push.step = push.step or self.shard.begin_sparse_step(updater)
            self.shard.update_rows([(ids, data)], updater, push.step)
        elif is_last and self._completes_sparse_round(worker):
            self._sum_sparse_round(self._current_round(), push, (ids, data))
        else:
            push.chunks += map(worker.spill_buffer.put, (ids.data.cast("B"), data))
            if is_last and not self.group.sums_pushes:  # A custom rule, or none, takes the push as dense.
                for block in range(self.num_blocks):
                    self.dense_shard.update_block(block, push.dense_block(self.dense_shard, block), updater)
        self.advance()

    def reply_when_fresh(
        self, session: WorkerSession, number: int, worker: WorkerState, reply: LazyReply
    ) -> None:
        """Answer a pull once no worker is more than the group's staleness behind this one."""
        group = self.group
        self.pushes_at_last_pull[worker.rank] = self.shard.num_pushes
        if group.size == 1 or group.staleness is None:
            session.reply(number, reply)
            return
        needed = self.received[worker.rank] - group.staleness * self.num_blocks
        applied = self.summed if group.sums_pushes else self.min_received()
        if needed <= applied:
            session.reply(number, reply)
        elif group.failure:
            session.reply(number, group.failure)
        else:
            heapq.heappush(self._blocked_pulls, (needed, next(_arrival_order), session, number, reply))

    def advance(self) -> None:
        """Sum the blocks that all workers have sent, and answer the pulls that waited for them."""
        progress = self.min_received()
        failure = self.group.failure
        while self.group.sums_pushes and self.summed < progress and not failure:
            self._sum_next_block()
        while self._blocked_pulls:
            needed, _, session, number, reply = self._blocked_pulls[0]
            if needed > progress and not failure:
                break
            heapq.heappop(self._blocked_pulls)
            if session.worker:
                self.pushes_at_last_pull[session.worker.rank] = self.shard.num_pushes
            session.reply(number, failure or reply)

    def awaited_ranks(self, session: WorkerSession) -> Iterator[int]:
        """The ranks that this session's blocked pulls wait for."""
        needed = max((needed for needed, _, owner, *_ in self._blocked_pulls if owner is session), default=0)
        return (rank for rank in self.group.active_ranks if self.received[rank] < needed)

    def _begin_push(self, worker: WorkerState, is_sparse: bool) -> PendingPush:
        has_own_updater = worker.updaters.covers(self.shard.key)
        push = PendingPush(worker, self.updater_for(worker), has_own_updater, is_sparse)
        if self.group.sums_pushes:
            self.queues.setdefault(worker.rank, deque()).append(push)
        return push

    def _current_round(self) -> list[PendingPush]:
        """Each rank's oldest push, in the order of the ranks."""
        return [queue[0] for _, queue in sorted(self.queues.items()) if queue]

    def _sum_next_block(self, last: PendingPush | None = None, data: memoryview | None = None) -> None:
        """Sum and apply the current round's next block, or all of the round if it is sparse.

        `data` is the block of the `last` push to arrive, which then need not be copied to a spill buffer.
        """
        pushes = self._current_round()
        if _is_sparse_round(pushes):
            self._sum_sparse_round(pushes)
            return
        shard = self.dense_shard
        block = self.summed % self.num_blocks
        terms = []
        for push in pushes:
            if push is last and data:
                terms.append(data)
            elif push.is_sparse:
                terms.append(push.dense_block(shard, block))
            else:
                terms.append(push.worker.spill_buffer.take(push.chunks.popleft()))
        total = allocate(len(terms[0]))
        fold_at(address(total), list(map(address, terms)), len(total), shard.dtype, shard.layout.sum_op)
        shard.update_block(block, total, _updater_of(pushes))
        self._count_summed(pushes, 1)

    def _completes_sparse_round(self, worker: WorkerState) -> bool:
        if not self.group.sums_pushes:
            return False
        is_last = self.min_received() == self.received[worker.rank] == self.summed + self.num_blocks
        return is_last and _is_sparse_round(self._current_round())

    def _sum_sparse_round(
        self, pushes: list[PendingPush], last: PendingPush | None = None, *last_parts: Part
    ) -> None:
        """Sum and apply a sparse round. `last_parts` end the `last` push to arrive, and are not buffered."""
        parts: list[Part] = []
        for push in pushes:
            parts += push.take_parts()
            if push is last:
                parts += last_parts
        updater = _updater_of(pushes)
        if parts and updater:
            self.shard.update_rows(parts, updater, self.shard.begin_sparse_step(updater))
        self._count_summed(pushes, self.num_blocks)

    def _count_summed(self, pushes: list[PendingPush], num_blocks: int) -> None:
        self.summed += num_blocks
        if not self.summed % self.num_blocks:  # The round is complete.
            for push in pushes:
                self.queues[push.worker.rank].popleft()


def _updater_of(pushes: Sequence[PendingPush]) -> Updater | None:
    """A round's optimizer: that of the lowest rank that has set one, or else the group's."""
    return next((push for push in pushes if push.has_own_updater), pushes[0]).updater


def _is_sparse_round(pushes: Sequence[PendingPush]) -> bool:
    """Whether a round updates only the rows that it names."""
    updater = _updater_of(pushes)
    return bool(updater and not updater.custom and all(push.is_sparse for push in pushes))


def rounds_of(worker: WorkerState, key: Key) -> Rounds:
    """The rounds of a worker's group on a key. Raises `KeyError` unless the key has been committed."""
    group = worker.group
    if key not in group.rounds:
        shard = group.namespace.shards.get(key)
        if shard is None or shard.creator_id is not None:
            raise KeyError(f"Key {key!r} has not been initialised.")
        group.rounds[key] = Rounds(group, shard)
    return group.rounds[key]


def table_of(worker: WorkerState, key: Key) -> TableShard:
    """The shard of an embedding table. Raises `KeyError` or `ValueError` if the key is not one."""
    shard = rounds_of(worker, key).shard
    if type(shard) is not TableShard:
        raise ValueError(f"Key {key!r} is not a table.")
    return shard
