"""What a server answers to a request: at once, or when others have caught up."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.errors import PeerError
from paceline.jit.buffers import allocate
from paceline.store import protocol
from paceline.store.server.groups import Caller, Member, Space
from paceline.store.server.rounds import Rounds, rounds_of, table_of
from paceline.store.server.shard import Shard
from paceline.values.memory import NOTHING

if TYPE_CHECKING:
    from paceline.store.server.state import Keeper

# Makes an answer's result and data, given the memory that the data may go straight into.
Producer = Callable[[memoryview | None], tuple[Any, memoryview]]

_LATER = object()


def answer(
    keeper: "Keeper", caller: Caller, member: Member, number: int, request: Any, ids: memoryview
) -> None:
    """Whatever the request changes has been changed."""
    produce: Producer
    match request:
        case protocol.Push(pulls=True) | protocol.Pull() | protocol.Read():
            rounds = rounds_of(member, request.key)
            if request.block >= rounds.blocks:
                raise ValueError(f"Key {request.key!r} has no block {request.block} on this server.")
            keeper.figures.pulls += not request.block
            is_read = type(request) is protocol.Read
            produce = partial(_read if is_read else _pull, rounds.shard, request.block)
            if isinstance(request, protocol.Read) and not request.waits:
                caller.answer(number, produce)
            else:
                rounds.when_fresh(caller, number, member, produce)
        case protocol.PullRows():
            wanted = _wanted(keeper, rounds := rounds_of(member, request.key), ids)
            keeper.figures.pulls += 1
            rounds.when_fresh(caller, number, member, partial(_take, rounds.shard, wanted))
        case protocol.Describe() | protocol.Refresh() | protocol.ListIds() | protocol.Dump():
            wanted = _wanted(keeper, rounds := rounds_of(member, request.key), ids)
            produce = partial(table_of(member, request.key).produce, request, wanted)
            if isinstance(request, protocol.ListIds | protocol.Dump):
                caller.answer(number, produce)
            else:
                rounds.when_fresh(caller, number, member, produce)
        case protocol.Declare() | protocol.Barrier():
            if (outcome := _outcome(member, request)) is _LATER:
                member.crew.space.waiting.append((caller, number, request))
            else:
                caller.answer(number, outcome)
        case protocol.Catalog():
            shards = member.crew.space.shards
            keys = list(shards) if request.keys is None else request.keys
            keys = [key for key in keys if key in shards and not shards[key].filler]
            caller.answer(
                number, ([(key, shards[key].form) for key in keys], member.crew.space.rules.listed())
            )
        case protocol.Missing():
            caller.answer(number, _missing(caller, member))
        case _:
            caller.answer(number, None)


def _wanted(keeper: "Keeper", rounds: Rounds, ids: memoryview) -> np.ndarray:
    rounds.shard.check_ids(wanted := np.frombuffer(ids, np.int64).copy())
    if len(wanted) * rounds.shard.gradient_bytes > max(protocol.MAX_FRAME_BYTES, keeper.block_bytes):
        raise ValueError(f"{len(wanted)} rows are past the limit of one answer.")
    return wanted


def look_again(keeper: "Keeper", space: Space) -> None:
    for _ in range(len(space.waiting)):
        caller, number, request = space.waiting.popleft()
        if caller.member and caller.member.caller is caller:
            try:
                answer(keeper, caller, caller.member, number, request, NOTHING)
            except Exception as error:
                caller.answer(number, error)


def _outcome(member: Member, request: protocol.Declare | protocol.Barrier) -> Any:
    crew = member.crew
    if isinstance(request, protocol.Barrier):
        return None if not _late(member) and not crew.loss() else crew.loss() or _LATER
    shard, key = crew.space.shards.get(request.key), request.key
    if shard is None:
        if request.fills or 0 not in crew.active:
            raise PeerError(f"The worker that was to initialise key {key!r} has gone without doing so.", 0)
        return _LATER
    if shard.form != request.form:
        raise protocol.SpecMismatch(
            f"Key {key!r} is {shard.form} in the store, but rank {member.rank} has {request.form}."
        )
    return shard.filler is member if shard.filler in (None, member) else _LATER


def _late(member: Member) -> list[int]:
    members = member.crew.members
    return [r for r in member.crew.active if r not in members or members[r].barriers < member.barriers]


def _missing(caller: Caller, member: Member) -> list[int]:
    ranks = {rank for rounds in member.crew.rounds.values() for rank in rounds.missing(caller)}
    for who, _, request in member.crew.space.waiting:
        if who is caller:
            ranks.update(_late(member) if isinstance(request, protocol.Barrier) else [0])
    return sorted(ranks)


def _pull(shard: Shard, block: int, _into: memoryview | None) -> tuple[None, memoryview]:
    return None, shard.block(block)


def _read(shard: Shard, block: int, _into: memoryview | None) -> tuple[Any, memoryview]:
    result, parts = shard.read(block)
    return result, memoryview(bytearray().join(parts))


def _take(shard: Shard, ids: np.ndarray, into: memoryview | None) -> tuple[Any, memoryview]:
    into = allocate(len(ids) * shard.row_bytes) if into is None else into
    return shard.take_rows(ids, into), into
