"""Serialises a `ServerState`, all but its connections, as a stream of small values.

The stream is a tree, flattened: each entry belongs to the nearest one before it that can own it. Entries are
MessagePack maps, whose tags and field names are part of the format (see docs/formats.md), so some differ
from the names in Python. Bulk data follows the entry that it belongs to.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Struct, field, msgpack

from paceline.store.protocol import EncodedError, Hello, Key, Rule, RuleList, TensorSpec
from paceline.store.rules import Updater, UpdaterMap, is_built_in
from paceline.store.server.groups import Namespace, WorkerGroup, WorkerState
from paceline.store.server.rounds import PendingPush, Rounds
from paceline.store.server.state import ServerState


class _ServerEntry(Struct, tag="keeper"):
    """The first entry."""

    block_bytes: int


class _NamespaceEntry(Struct, tag="space"):
    """A `Namespace`. It owns shards and groups."""

    name: str
    server_index: int = field(name="index")
    num_servers: int = field(name="servers")
    rules: RuleList


class _ShardEntry(Struct, tag="shard"):
    """A `Shard`. The values of its `dump` follow, and then None."""

    key: Key
    spec: TensorSpec = field(name="form")
    creator_id: str | None = field(name="filler")
    num_pushes: int = field(name="pushes")


class _GroupEntry(Struct, tag="crew"):
    """A `WorkerGroup`. It owns workers and rounds."""

    hello: Hello
    active_ranks: list[int] = field(name="active")
    rules: RuleList
    failure: EncodedError | None


class _WorkerEntry(Struct, tag="member"):
    """A `WorkerState`."""

    hello: Hello
    last_applied: int = field(name="applied")
    num_barriers: int = field(name="barriers")
    has_left: bool = field(name="is_gone")
    failure: str | None
    rules: RuleList
    refusals: dict[int, EncodedError] = {}


class _RoundsEntry(Struct, tag="rounds"):
    """The `Rounds` of a group on one key. It owns pushes."""

    key: Key
    received: list[int] = field(name="sent")
    summed: int


class _PushEntry(Struct, tag="contribution"):
    """A `PendingPush`. Its sorted rows or None follow, and then its chunks."""

    rank: int
    rule: Rule | None
    has_own_updater: bool = field(name="is_own")
    is_sparse: bool
    is_incomplete: bool = field(name="is_open")
    step: int
    num_chunks: int = field(name="held")


_Entry = _ServerEntry | _NamespaceEntry | _ShardEntry | _GroupEntry | _WorkerEntry | _RoundsEntry | _PushEntry
_encode = msgpack.Encoder().encode
_decode = msgpack.Decoder(_Entry).decode


def dump(state: ServerState) -> Iterator[Any]:
    """The values of a snapshot. They view the state's memory, so it must not change meanwhile."""
    yield _encode(_ServerEntry(state.block_bytes))
    for name, namespace in state.membership.namespaces.items():
        rules = namespace.updaters.as_rules()
        yield _encode(_NamespaceEntry(name, namespace.server_index, namespace.num_servers, rules))
        for key, shard in namespace.shards.items():
            yield _encode(_ShardEntry(key, shard.spec, shard.creator_id, shard.num_pushes))
            yield from shard.dump()
            yield None
        for group in namespace.groups:
            yield from _dump_group(group)


def restore(state: ServerState, values: Iterator[Any]) -> None:
    """Fill a new state from all the values of a snapshot. Raises `ValueError` if they do not fit it."""
    _Restorer(state, values).run()


def require_rule(state: ServerState, rule: Rule | None) -> None:
    """Raise `ValueError` if a saved rule is a custom one that this server was started without."""
    if rule and not is_built_in(rule.name) and rule.name not in state.custom_rules:
        raise ValueError(
            f"It needs the custom rule {rule.name!r}. Start it with the module that defines that."
        )


def _dump_group(group: WorkerGroup) -> Iterator[Any]:
    failure = EncodedError.of(group.failure) if group.failure else None
    yield _encode(_GroupEntry(group.hello, group.active_ranks, group.updaters.as_rules(), failure))
    for worker in group.workers.values():
        entry = _WorkerEntry(
            hello=worker.hello,
            last_applied=worker.last_applied,
            num_barriers=worker.num_barriers,
            has_left=worker.has_left,
            failure=worker.failure,
            rules=worker.updaters.as_rules(),
            refusals=worker.refusals,
        )
        yield _encode(entry)
    for key, rounds in group.rounds.items():
        if any(rounds.received) or rounds.incomplete:  # A key that was only pulled has nothing to save.
            yield _encode(_RoundsEntry(key, rounds.received, rounds.summed))
            yield from _dump_pushes(rounds)


def _dump_pushes(rounds: Rounds) -> Iterator[Any]:
    if rounds.group.sums_pushes:
        pushes = [push for queue in rounds.queues.values() for push in queue]
    else:
        pushes = list(rounds.incomplete.values())
    for push in pushes:
        rank = push.worker.rank
        entry = _PushEntry(
            rank=rank,
            rule=push.updater.rule if push.updater else None,
            has_own_updater=push.has_own_updater,
            is_sparse=push.is_sparse,
            is_incomplete=rounds.incomplete.get(rank) is push,
            step=push.step,
            num_chunks=len(push.chunks),
        )
        yield _encode(entry)
        yield push.sorted_rows
        for chunk in push.chunks:
            yield np.asarray(push.worker.spill_buffer.peek(chunk))


class _Restorer:
    """Reads one snapshot. It remembers the latest namespace, group and rounds, which own what follows."""

    _namespace: Namespace
    _group: WorkerGroup
    _rounds: Rounds

    def __init__(self, state: ServerState, values: Iterator[Any]) -> None:
        self._state = state
        self._values = values
        self._updaters: dict[bytes, Updater] = {}  # By encoded rule, so that equal rules share their kernels.

    def run(self) -> None:
        """Read all the entries."""
        for entry in map(_decode, self._values):
            match entry:
                case _ServerEntry():
                    self._check_server(entry)
                case _NamespaceEntry():
                    self._restore_namespace(entry)
                case _ShardEntry():
                    self._restore_shard(entry)
                case _GroupEntry():
                    self._restore_group(entry)
                case _WorkerEntry():
                    self._restore_worker(entry)
                case _RoundsEntry():
                    self._restore_rounds(entry)
                case _PushEntry():
                    self._restore_push(entry)

    def _check_server(self, entry: _ServerEntry) -> None:
        if entry.block_bytes != self._state.block_bytes:
            raise ValueError(f"It has blocks of {entry.block_bytes} bytes, not {self._state.block_bytes}.")

    def _restore_namespace(self, entry: _NamespaceEntry) -> None:
        self._namespace = Namespace(entry.server_index, entry.num_servers)
        self._namespace.updaters = self._updater_map(entry.rules)
        self._state.membership.namespaces[entry.name] = self._namespace

    def _restore_shard(self, entry: _ShardEntry) -> None:
        shard = self._state.make_shard(self._namespace, entry.key, entry.spec)
        shard.restore(itertools.takewhile(lambda piece: piece is not None, self._values))
        shard.creator_id = entry.creator_id
        shard.num_pushes = entry.num_pushes
        self._namespace.shards[entry.key] = shard

    def _restore_group(self, entry: _GroupEntry) -> None:
        self._group = WorkerGroup(self._namespace, entry.hello)
        self._group.active_ranks = entry.active_ranks
        self._group.updaters = self._updater_map(entry.rules)
        self._group.failure = entry.failure.error() if entry.failure else None
        self._namespace.groups.append(self._group)

    def _restore_worker(self, entry: _WorkerEntry) -> None:
        membership = self._state.membership
        worker = WorkerState(self._group, entry.hello, membership.spill_folder)
        worker.last_applied = entry.last_applied
        worker.num_barriers = entry.num_barriers
        worker.has_left = entry.has_left
        worker.failure = entry.failure
        worker.updaters = self._updater_map(entry.rules)
        worker.refusals = entry.refusals
        self._group.workers[worker.rank] = worker
        membership.workers[worker.client_id] = worker

    def _restore_rounds(self, entry: _RoundsEntry) -> None:
        self._rounds = Rounds(self._group, self._namespace.shards[entry.key])
        self._rounds.received = entry.received
        self._rounds.summed = entry.summed
        self._group.rounds[entry.key] = self._rounds

    def _restore_push(self, entry: _PushEntry) -> None:
        push = PendingPush(
            worker=self._group.workers[entry.rank],
            updater=self._updater(entry.rule),
            has_own_updater=entry.has_own_updater,
            is_sparse=entry.is_sparse,
            step=entry.step,
            sorted_rows=next(self._values),
        )
        for chunk in itertools.islice(self._values, entry.num_chunks):
            push.chunks.append(push.worker.spill_buffer.put(chunk.data))
        if self._group.sums_pushes:
            self._rounds.queues.setdefault(entry.rank, deque()).append(push)
        if entry.is_incomplete:
            self._rounds.incomplete[entry.rank] = push

    def _updater_map(self, rules: RuleList) -> UpdaterMap:
        return UpdaterMap({key: self._updater(rule) for key, rule in rules})

    def _updater(self, rule: Rule | None) -> Updater | None:
        if rule is None:
            return None
        encoded = _encode(rule)
        if encoded not in self._updaters:
            require_rule(self._state, rule)
            self._updaters[encoded] = Updater(rule, self._state.custom_rules)
        return self._updaters[encoded]
