"""A server's state machine: everything that it holds, and how each request changes that.

`ServerState.handle` takes a request through these stages:

1. A change whose sequence number the worker has sent before is a retry. It skips to stage 4.
2. `_check_change` validates it. One that fails here alters nothing, and only its refusal is recorded.
3. `apply_change` applies it, and then hands it to the journal, if there is one.
4. `Responder.respond` answers it, at once or when other workers have caught up.

The machine is deterministic, and reads no clock or socket: the same changes in the same order give the same
state. That is what lets a journal be replayed (see recovery.py).
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from paceline.errors import PacelineError
from paceline.jit.buffers import allocate
from paceline.kernels.compress import Compression
from paceline.store import protocol
from paceline.store.layout import UNLIMITED_BLOCK_BYTES, ShardLayout
from paceline.store.persistence.journal import Journal
from paceline.store.rules import CustomRule, Updater
from paceline.store.server.groups import Namespace, WorkerSession, WorkerState
from paceline.store.server.membership import Membership
from paceline.store.server.metrics import ServerMetrics
from paceline.store.server.replies import Responder
from paceline.store.server.rounds import Rounds, rounds_of, table_of
from paceline.store.server.shard import DenseShard, Shard
from paceline.store.server.table_shard import TableShard
from paceline.values.memory import NOTHING, bytes_of, tensor_of

_MAX_REFUSALS = 4096  # That are remembered of one worker.


class ServerState:
    """All of a server's keys, optimizers and workers. Its owner does any locking.

    Args:
        block_bytes: The size of the blocks that its clients cut tensors into.
        custom_rules: The functions that clients may name as optimizers, beside the built-in ones.
        spill_folder: Where pushes go that wait for their round and do not fit in memory.
    """

    def __init__(
        self, block_bytes: int, custom_rules: Mapping[str, CustomRule], spill_folder: Path | None = None
    ) -> None:
        self.block_bytes = block_bytes
        self.custom_rules = dict(custom_rules)
        self.membership = Membership(spill_folder)
        self.metrics = ServerMetrics()
        self.journal: Journal | None = None  # Is given each change once it has been applied.
        self.is_mid_push = False  # Whether the last journalled change was part of a push, and not its last.
        self._responder = Responder(self.metrics, block_bytes)

    def handle(
        self,
        session: WorkerSession,
        number: int,
        request: protocol.Request,
        ids: memoryview,
        data: memoryview,
    ) -> None:
        """Process one request. Its reply, or its error, goes to `session.reply`, now or later.

        `ids` and `data` are borrowed for this call.
        """
        worker = session.worker
        try:
            if type(request) is protocol.Hello:
                self._handle_hello(session, number, request)
            elif type(request) is protocol.Status:
                report = self.metrics.report(self.membership.namespaces.values())
                session.reply(number, report | {"is_durable": self.journal is not None})
            elif worker is None or worker.has_left:
                raise PacelineError("This client has not joined the server, or has left it.")
            elif isinstance(request, protocol.BlockRequest) and type(request.key) is tuple:
                raise ValueError(f"Key {request.key!r} is a table's, which has no blocks.")
            else:
                if isinstance(request, protocol.Change):
                    self._apply_once(worker, number, request, ids, data)
                self._responder.respond(session, worker, number, request, ids)
        except Exception as error:
            session.reply(number, error)

    def apply_change(
        self,
        worker: WorkerState,
        number: int,
        change: protocol.Change | protocol.Refusal,
        ids: memoryview,
        data: memoryview,
    ) -> None:
        """Apply a change that has been checked, and journal it even if it raises, as a custom rule may."""
        worker.last_applied = number
        group = worker.group
        raised = None
        try:
            self._mutate(worker, change, ids, data)
        except Exception as error:
            raised = error
            if group.sums_pushes and isinstance(change, protocol.Push | protocol.PushRows | protocol.Leave):
                group.failure = error  # A round is half applied, so no later one can be right.
                for rounds in group.rounds.values():
                    rounds.advance()
            raise
        finally:
            if self.journal:
                self.is_mid_push = raised is None and _is_mid_push(worker, change)
                self.journal.append(worker.client_id, number, change, ids, data, raised)
            if group.namespace.blocked and (
                group.failure or isinstance(change, protocol.Barrier | protocol.Commit | protocol.Leave)
            ):
                self._responder.retry_blocked(group.namespace)

    def give_up(self, worker: WorkerState) -> None:
        """Make a worker that has not reconnected leave, as one that failed."""
        leave = protocol.Leave("died or was cut off")
        self.apply_change(worker, worker.last_applied, leave, NOTHING, NOTHING)

    def make_shard(self, namespace: Namespace, key: protocol.Key, spec: protocol.TensorSpec) -> Shard:
        """A new shard for this server's part of a key: zeros, or an empty table."""
        if isinstance(key, tuple) != (spec.table_options is not None):
            raise ValueError(f"Key {key!r} cannot be {spec}.")
        if spec.table_options:
            is_local = self.block_bytes == UNLIMITED_BLOCK_BYTES
            return TableShard(key, spec, namespace.server_index, namespace.num_servers, is_local)
        layout = ShardLayout(key, spec, namespace.num_servers, self.block_bytes)
        return DenseShard(layout, namespace.server_index)

    def _handle_hello(self, session: WorkerSession, number: int, hello: protocol.Hello) -> None:
        if session.worker and session.worker.client_id != hello.client_id:
            raise ValueError("This connection has joined already, as another client.")
        if hello.acknowledged is not None or hello.client_id in self.membership.workers:
            worker = self.membership.rejoin(hello)
        else:
            self.membership.check_join(hello)
            worker = self.membership.join(hello)
            if self.journal:
                self.is_mid_push = False
                self.journal.append(hello.client_id, number, hello, NOTHING, NOTHING, None)
        if worker.session and worker.session is not session:
            worker.session.disconnect()
        worker.session = session
        session.worker = worker
        session.reply(number, self.journal is not None)

    def _apply_once(
        self, worker: WorkerState, number: int, change: protocol.Change, ids: memoryview, data: memoryview
    ) -> None:
        """Check and apply a change, unless it is a retry. That ends as the first try did."""
        if number <= worker.last_applied:
            if number in worker.refusals:
                raise worker.refusals[number].error()
            return
        try:
            self._check_change(worker, change, ids, data)
            self.apply_change(worker, number, change, ids, data)
        except Exception as error:
            if not worker.has_left:
                refusal = protocol.Refusal(protocol.EncodedError.of(error))
                self.apply_change(worker, number, refusal, NOTHING, NOTHING)
            raise

    def _check_change(
        self, worker: WorkerState, change: protocol.Change, ids: memoryview, data: memoryview
    ) -> None:
        match change:
            case protocol.Push() | protocol.PushRows():
                _check_push(worker, change, ids, data)
            case protocol.Write():
                _writable_shard(worker, change.key).check_write(change, len(data))
            case protocol.SetRule(rule=protocol.Rule() as rule):
                Updater(rule, self.custom_rules)  # It raises for an unknown name or bad settings.
            case protocol.Admit() | protocol.Fill() | protocol.Clear():
                table_of(worker, change.key).check_change(change, ids, data)

    def _mutate(
        self,
        worker: WorkerState,
        change: protocol.Change | protocol.Refusal,
        ids: memoryview,
        data: memoryview,
    ) -> None:
        namespace = worker.group.namespace
        match change:
            case protocol.Push():
                rounds = rounds_of(worker, change.key)
                if not change.block:
                    self._count_push(worker, rounds)
                if change.encoding:
                    data = _decompress(rounds.dense_shard, change.block, change.encoding, data)
                rounds.push_block(worker, change.block, data)
            case protocol.PushRows():
                rounds = rounds_of(worker, change.key)
                if change.is_last:
                    self._count_push(worker, rounds)
                rounds.push_rows(worker, np.frombuffer(ids, np.int64), data, change.is_last, change.is_idle)
            case protocol.Write():
                _writable_shard(worker, change.key).write(change, data)
            case protocol.SetRule():
                updater = Updater(change.rule, self.custom_rules) if change.rule else None
                worker.updaters.assign(updater, change.keys)
                namespace.updaters.assign(updater, change.keys)
            case protocol.Declare():
                if change.creates and change.key not in namespace.shards:
                    namespace.shards[change.key] = self.make_shard(namespace, change.key, change.spec)
                    namespace.shards[change.key].creator_id = worker.client_id
            case protocol.Commit():
                shard = namespace.shards.get(change.key)
                if shard and shard.creator_id == worker.client_id:
                    shard.creator_id = None
                    if not change.keeps:
                        del namespace.shards[change.key]
            case protocol.Barrier():
                worker.num_barriers += 1
            case protocol.Refusal():
                worker.refusals[worker.last_applied] = change.failure
                if len(worker.refusals) > _MAX_REFUSALS:
                    oldest = next(iter(worker.refusals))
                    del worker.refusals[oldest]
            case protocol.Leave():
                self.membership.leave(worker, change.failure)
            case protocol.Admit() | protocol.Fill() | protocol.Clear():
                updater = rounds_of(worker, change.key).updater_for(worker)
                table_of(worker, change.key).apply_change(change, ids, data, updater)

    def _count_push(self, worker: WorkerState, rounds: Rounds) -> None:
        self.metrics.pushes += 1
        if not worker.hello.is_sync and worker.rank in rounds.pushes_at_last_pull:
            self.metrics.record_staleness(rounds.shard.num_pushes - rounds.pushes_at_last_pull[worker.rank])
        rounds.shard.num_pushes += 1


def _check_push(
    worker: WorkerState, push: protocol.Push | protocol.PushRows, ids: memoryview, data: memoryview
) -> None:
    """Raise unless this is the next part of the worker's push, with data of the right size."""
    rounds = rounds_of(worker, push.key)
    shard = rounds.shard
    updater = rounds.updater_for(worker)
    if worker.group.failure:
        raise worker.group.failure
    if updater is None and not worker.hello.is_sync:
        raise PacelineError(protocol.NO_OPTIMIZER)
    shard.check_updater(updater)

    next_block = rounds.received[worker.rank] % shard.num_blocks if shard.num_blocks else None
    if isinstance(push, protocol.PushRows):
        row_ids = np.frombuffer(ids, np.int64)
        shard.check_ids(row_ids)
        fits = next_block == 0 and len(data) == len(row_ids) * shard.gradient_row_bytes
        if push.is_idle:
            fits &= type(shard) is TableShard and not ids
    else:
        fits = next_block == push.block and worker.rank not in rounds.incomplete
        nbytes = len(rounds.dense_shard.block(push.block))
        if encoding := push.encoding:
            fits &= shard.dtype.is_floating_point
            compression = Compression.named(encoding.type, encoding.threshold)
            nbytes = encoding.devices * compression.code_bytes(nbytes // shard.dtype.itemsize)
        fits &= len(data) == nbytes
    if not fits:
        raise ValueError(f"{len(data)} bytes are not the next part of a push to key {push.key!r}.")


def _writable_shard(worker: WorkerState, key: protocol.Key) -> DenseShard:
    """A tensor's shard, if the key has been committed or this worker is creating it."""
    shard = worker.group.namespace.shards.get(key)
    if type(shard) is DenseShard and shard.creator_id == worker.client_id:
        return shard
    return rounds_of(worker, key).dense_shard


def _is_mid_push(worker: WorkerState, change: protocol.Change | protocol.Refusal) -> bool:
    if type(change) is protocol.Push:
        return change.block + 1 < worker.group.rounds[change.key].num_blocks
    return type(change) is protocol.PushRows and not change.is_last


def _decompress(shard: DenseShard, block: int, encoding: protocol.Encoding, data: memoryview) -> memoryview:
    """The sum of the devices' compressed gradients for one block."""
    total = tensor_of(allocate(len(shard.block(block))), shard.dtype)
    compression = Compression.named(encoding.type, encoding.threshold)
    compression.decode_sum(total, tensor_of(data, compression.code_dtype).view(encoding.devices, -1))
    return bytes_of(total)
