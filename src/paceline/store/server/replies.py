"""What a server answers to each request, and when: at once, or when other workers have caught up."""

from functools import partial
from typing import Any

import numpy as np

from paceline.errors import PeerError
from paceline.jit.buffers import allocate
from paceline.store import protocol
from paceline.store.server.groups import BlockedRequest, LazyReply, Namespace, WorkerSession, WorkerState
from paceline.store.server.metrics import ServerMetrics
from paceline.store.server.rounds import rounds_of, table_of
from paceline.store.server.shard import DenseShard, Shard
from paceline.values.memory import NOTHING

_NOT_YET = object()  # In place of the outcome of a request that must wait for another worker.


class Responder:
    """Answers requests whose changes, if any, have been applied. It changes nothing that a journal keeps."""

    def __init__(self, metrics: ServerMetrics, block_bytes: int) -> None:
        self._metrics = metrics
        self._max_reply_bytes = max(protocol.MAX_FRAME_BYTES, block_bytes)

    def respond(
        self,
        session: WorkerSession,
        worker: WorkerState,
        number: int,
        request: protocol.Request,
        ids: memoryview,
    ) -> None:
        """Answer a request now, or arrange for it to be answered later. Raises if it is invalid."""
        reply: LazyReply
        match request:
            case protocol.Push(pulls=True) | protocol.Pull() | protocol.Read():
                rounds = rounds_of(worker, request.key)
                if request.block >= rounds.num_blocks:
                    raise ValueError(f"Key {request.key!r} has no block {request.block} on this server.")
                if not request.block:
                    self._metrics.pulls += 1
                if type(request) is protocol.Read:
                    reply = partial(_read_block, rounds.dense_shard, request.block)
                    waits = request.waits
                else:
                    reply = partial(_pull_block, rounds.dense_shard, request.block)
                    waits = True
                if waits:
                    rounds.reply_when_fresh(session, number, worker, reply)
                else:
                    session.reply(number, reply)
            case protocol.PullRows():
                rounds = rounds_of(worker, request.key)
                reply = partial(_pull_rows, rounds.shard, self._checked_ids(rounds.shard, ids))
                self._metrics.pulls += 1
                rounds.reply_when_fresh(session, number, worker, reply)
            case protocol.Describe() | protocol.Refresh() | protocol.ListIds() | protocol.Dump():
                rounds = rounds_of(worker, request.key)
                wanted = self._checked_ids(rounds.shard, ids)
                reply = partial(table_of(worker, request.key).answer_query, request, wanted)
                if isinstance(request, protocol.ListIds | protocol.Dump):
                    session.reply(number, reply)
                else:
                    rounds.reply_when_fresh(session, number, worker, reply)
            case protocol.Declare() | protocol.Barrier():
                if isinstance(request, protocol.Declare):
                    outcome = _declare_outcome(worker, request)
                else:
                    outcome = _barrier_outcome(worker)
                if outcome is _NOT_YET:
                    worker.group.namespace.blocked.append(BlockedRequest(session, number, request))
                else:
                    session.reply(number, outcome)
            case protocol.Catalog():
                session.reply(number, _catalog(worker.group.namespace, request.keys))
            case protocol.Missing():
                session.reply(number, _awaited_ranks(session, worker))
            case _:
                session.reply(number, None)

    def retry_blocked(self, namespace: Namespace) -> None:
        """Answer the barriers and declarations that can now be. Those of lost connections are dropped."""
        for _ in range(len(namespace.blocked)):
            session, number, request = namespace.blocked.popleft()
            if session.worker and session.worker.session is session:
                try:
                    self.respond(session, session.worker, number, request, NOTHING)
                except Exception as error:
                    session.reply(number, error)

    def _checked_ids(self, shard: Shard, ids: memoryview) -> np.ndarray:
        """A copy of a request's row ids, since its reply may be made after their memory has been reused."""
        wanted = np.frombuffer(ids, np.int64).copy()
        shard.check_ids(wanted)
        if len(wanted) * shard.gradient_row_bytes > self._max_reply_bytes:
            raise ValueError(f"{len(wanted)} rows are past the limit of one answer.")
        return wanted


def _declare_outcome(worker: WorkerState, declare: protocol.Declare) -> object:
    """Whether this worker is to write the key's value, or `_NOT_YET` until its creator has committed it."""
    key = declare.key
    shard = worker.group.namespace.shards.get(key)
    if shard is None:
        if declare.creates or 0 not in worker.group.active_ranks:
            raise PeerError(f"The worker that was to initialise key {key!r} has gone without doing so.", 0)
        return _NOT_YET
    if shard.spec != declare.spec:
        raise protocol.SpecMismatch(
            f"Key {key!r} is {shard.spec} in the store, but rank {worker.rank} has {declare.spec}."
        )
    if shard.creator_id is None:
        return False
    return True if shard.creator_id == worker.client_id else _NOT_YET


def _barrier_outcome(worker: WorkerState) -> object:
    """None if all have arrived, an error if a worker was lost, and otherwise `_NOT_YET`."""
    if error := worker.group.lost_worker_error():
        return error
    return _NOT_YET if _late_for_barrier(worker) else None


def _late_for_barrier(worker: WorkerState) -> list[int]:
    """The ranks that have yet to reach this worker's latest barrier."""
    workers = worker.group.workers
    return [
        rank
        for rank in worker.group.active_ranks
        if rank not in workers or workers[rank].num_barriers < worker.num_barriers
    ]


def _awaited_ranks(session: WorkerSession, worker: WorkerState) -> list[int]:
    """The ranks that this session's blocked pulls, barriers and declarations wait for."""
    ranks = {rank for rounds in worker.group.rounds.values() for rank in rounds.awaited_ranks(session)}
    for blocked in worker.group.namespace.blocked:
        if blocked.session is not session:
            continue
        if isinstance(blocked.request, protocol.Barrier):
            ranks.update(_late_for_barrier(worker))
        else:
            ranks.add(0)  # Rank 0 creates the keys.
    return sorted(ranks)


def _catalog(
    namespace: Namespace, keys: list[protocol.Key] | None
) -> tuple[list[tuple[protocol.Key, protocol.TensorSpec]], protocol.RuleList]:
    shards = namespace.shards
    if keys is None:
        keys = list(shards)
    specs = [(key, shards[key].spec) for key in keys if key in shards and shards[key].creator_id is None]
    return specs, namespace.updaters.as_rules()


def _pull_block(shard: DenseShard, block: int, _into: memoryview | None) -> tuple[None, memoryview]:
    return None, shard.block(block)


def _read_block(shard: DenseShard, block: int, _into: memoryview | None) -> tuple[Any, memoryview]:
    return shard.read(block)


def _pull_rows(shard: Shard, ids: np.ndarray, into: memoryview | None) -> tuple[Any, memoryview]:
    if into is None:
        into = allocate(len(ids) * shard.row_bytes)
    return shard.read_rows(ids, into), into
