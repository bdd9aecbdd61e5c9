"""All that a keeper holds but its connections, as a stream of small values."""

import functools
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Struct, msgpack

from paceline.store.protocol import Failure, Hello, Key, Rule, TensorSpec
from paceline.store.rules import TORCH_OPTIMIZERS, Rules, Updater
from paceline.store.server.groups import Crew, Member, Space
from paceline.store.server.rounds import Contribution, Rounds
from paceline.store.server.state import Keeper

_Listed = list[tuple[Key | None, Rule | None]]


class _Entry(Struct):
    """Each belongs to the nearest entry before it that can own it."""


class _Keeper(_Entry, tag="keeper"):
    block_bytes: int


class _Space(_Entry, tag="space"):
    name: str
    index: int
    servers: int
    rules: _Listed


class _Shard(_Entry, tag="shard"):
    """Followed by the shard's pieces, and None."""

    key: Key
    form: TensorSpec
    filler: str | None
    pushes: int


class _Crew(_Entry, tag="crew"):
    hello: Hello
    active: list[int]
    rules: _Listed
    failure: Failure | None


class _Member(_Entry, tag="member"):
    hello: Hello
    applied: int
    barriers: int
    is_gone: bool
    failure: str | None
    rules: _Listed
    refusals: dict[int, Failure] = {}


class _Rounds(_Entry, tag="rounds"):
    key: Key
    sent: list[int]
    summed: int


class _Contribution(_Entry, tag="contribution"):
    """Followed by its joined rows or None, and by what it holds."""

    rank: int
    rule: Rule | None
    is_own: bool
    is_sparse: bool
    is_open: bool
    step: int
    held: int


_pack = msgpack.Encoder().encode
_unpack = msgpack.Decoder(_Keeper | _Space | _Shard | _Crew | _Member | _Rounds | _Contribution).decode


def dump(keeper: Keeper) -> Iterator[Any]:
    """The values view the keeper's memory, so it must not change meanwhile."""
    yield _pack(_Keeper(keeper.block_bytes))
    for name, space in keeper.roster.spaces.items():
        yield _pack(_Space(name, space.index, space.servers, space.rules.listed()))
        for key, shard in space.shards.items():
            filler = shard.filler.hello.client if isinstance(shard.filler, Member) else None
            yield _pack(_Shard(key, shard.form, filler, shard.pushes))
            yield from shard.dump()
            yield None
        for crew in space.crews:
            yield from _dump_crew(crew)


def _dump_crew(crew: Crew) -> Iterator[Any]:
    failure = Failure.of(crew.failure) if crew.failure else None
    yield _pack(_Crew(crew.hello, crew.active, crew.rules.listed(), failure))
    for it in crew.members.values():
        rules = it.rules.listed()
        yield _pack(_Member(it.hello, it.applied, it.barriers, it.is_gone, it.failure, rules, it.refusals))
    for key, rounds in crew.rounds.items():
        if any(rounds.sent) or rounds.open:  # A pull alone makes one, which holds nothing.
            yield _pack(_Rounds(key, rounds.sent, rounds.summed))
            for each in itertools.chain(*rounds.queues.values()) if crew.sums else rounds.open.values():
                rank, rule = each.member.rank, each.updater.rule if each.updater else None
                is_open = rounds.open.get(rank) is each
                yield _pack(
                    _Contribution(rank, rule, each.is_own, each.is_sparse, is_open, each.step, len(each.held))
                )
                yield each.joined
                yield from (np.asarray(each.member.backlog.peek(held)) for held in each.held)


def require_rule(keeper: Keeper, rule: Rule | None) -> None:
    if rule and rule.name not in TORCH_OPTIMIZERS and rule.name not in keeper.customs:
        raise ValueError(
            f"It needs the custom rule {rule.name!r}. Start it with the module that defines that."
        )


def restore(keeper: Keeper, values: Iterator[Any]) -> None:
    @functools.cache
    def make_updater(packed: bytes) -> Updater:
        require_rule(keeper, rule := msgpack.decode(packed, type=Rule))
        return Updater(rule, keeper.customs)

    def updater(rule: Rule | None) -> Updater | None:
        return make_updater(_pack(rule)) if rule else None

    def rules(listed: _Listed) -> Rules:
        return Rules({key: updater(rule) for key, rule in listed})

    roster, unfilled = keeper.roster, []
    for entry in map(_unpack, values):
        match entry:
            case _Keeper() if entry.block_bytes != keeper.block_bytes:
                raise ValueError(f"It has blocks of {entry.block_bytes} bytes, not {keeper.block_bytes}.")
            case _Space():
                space = roster.spaces[entry.name] = Space(entry.index, entry.servers)
                space.rules = rules(entry.rules)
            case _Shard():
                shard = space.shards[entry.key] = keeper.make_shard(space, entry.key, entry.form)
                shard.restore(itertools.takewhile(lambda piece: piece is not None, values))
                shard.pushes = entry.pushes
                if entry.filler is not None:
                    unfilled.append((shard, entry.filler))
            case _Crew():
                space.crews.append(crew := Crew(space, entry.hello))
                crew.active, crew.rules = entry.active, rules(entry.rules)
                crew.failure = entry.failure.error() if entry.failure else None
            case _Member():
                member = Member(crew, entry.hello, roster.folder)
                crew.members[member.rank] = roster.members[entry.hello.client] = member
                member.applied, member.barriers, member.rules = (
                    entry.applied,
                    entry.barriers,
                    rules(entry.rules),
                )
                member.is_gone, member.failure, member.refusals = entry.is_gone, entry.failure, entry.refusals
            case _Rounds():
                rounds = crew.rounds[entry.key] = Rounds(crew, space.shards[entry.key])
                rounds.sent, rounds.summed = entry.sent, entry.summed
            case _Contribution():
                _restore_contribution(rounds, entry, updater(entry.rule), values)
    for shard, client in unfilled:
        shard.filler = roster.members[client]


def _restore_contribution(
    rounds: Rounds, entry: _Contribution, updater: Updater | None, values: Iterator[Any]
) -> None:
    member = rounds.crew.members[entry.rank]
    contribution = Contribution(
        member, updater, entry.is_own, entry.is_sparse, step=entry.step, joined=next(values)
    )
    contribution.held += (member.backlog.keep(held.data) for held in itertools.islice(values, entry.held))
    if rounds.crew.sums:
        rounds.queues.setdefault(entry.rank, deque()).append(contribution)
    if entry.is_open:
        rounds.open[entry.rank] = contribution
