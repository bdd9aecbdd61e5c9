"""A server's state machine. The same changes in the same order give the same state: a journal replays them.

A request is checked, then if it is a change and no retry it is applied and journalled, and then it is
answered, at once or when others have caught up. A refused request changes nothing.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paceline.errors import PacelineError
from paceline.jit.buffers import allocate
from paceline.kernels import compress
from paceline.store import protocol
from paceline.store.layout import WHOLE, Layout
from paceline.store.rules import Custom, Updater
from paceline.store.server.answers import answer, look_again
from paceline.store.server.groups import Caller, Member, Space
from paceline.store.server.membership import Roster
from paceline.store.server.metrics import Figures
from paceline.store.server.rounds import Rounds, rounds_of, table_of
from paceline.store.server.shard import Shard
from paceline.store.server.table_shard import TableShard
from paceline.values.memory import NOTHING, bytes_of, tensor_of

# Is told of a change once it has been applied, with what that raised.
Log = Callable[[str, int, protocol.Change, memoryview, memoryview, Exception | None], None]

_MAX_REFUSALS = 4096  # That are remembered of one client.


class Keeper:
    def __init__(self, block_bytes: int, customs: Mapping[str, Custom], folder: Path | None = None) -> None:
        self.block_bytes, self.customs = block_bytes, dict(customs)
        self.roster, self.figures = Roster(folder), Figures()
        self.log: Log | None = None

    def handle(self, caller: Caller, number: int, request: Any, ids: memoryview, data: memoryview) -> None:
        """`ids` and `data` are borrowed for this call."""
        member = caller.member
        try:
            if type(request) is protocol.Hello:
                self._greet(caller, number, request)
            elif type(request) is protocol.Status:
                report = self.figures.report(self.roster.spaces.values())
                caller.answer(number, report | {"is_durable": self.log is not None})
            elif member is None or member.is_gone:
                raise PacelineError("This client has not joined the server, or has left it.")
            elif isinstance(request, protocol.Dense) and type(request.key) is tuple:
                raise ValueError(f"Key {request.key!r} is a table's, which has no blocks.")
            else:
                if isinstance(request, protocol.Change):
                    self._change_once(member, number, request, ids, data)
                answer(self, caller, member, number, request, ids)
        except Exception as error:
            caller.answer(number, error)

    def give_up(self, member: Member) -> None:
        self.change(member, member.applied, protocol.Leave("died or was cut off"), NOTHING, NOTHING)

    def change(self, member: Member, number: int, request: Any, ids: memoryview, data: memoryview) -> None:
        member.applied, crew, space = number, member.crew, member.crew.space
        raised = None
        try:
            self._apply(member, request, ids, data)
        except Exception as error:
            raised = error
            if crew.sums and isinstance(
                request, protocol.Push | protocol.PushRows | protocol.Leave
            ):  # A round is half done.
                crew.failure = error
                for rounds in crew.rounds.values():
                    rounds.advance()
            raise
        finally:
            if self.log:
                self.log(member.hello.client, number, request, ids, data, raised)
            if space.waiting and (
                crew.failure or isinstance(request, protocol.Barrier | protocol.Commit | protocol.Leave)
            ):
                look_again(self, space)

    def make_shard(self, space: Space, key: protocol.Key, form: protocol.TensorSpec) -> Any:
        if isinstance(key, tuple) != (form.growth is not None):
            raise ValueError(f"Key {key!r} cannot be {form}.")
        if form.growth:
            return TableShard(key, form, space.index, space.servers, self.block_bytes == WHOLE)
        return Shard(Layout(key, form, space.servers, self.block_bytes), space.index)

    def _greet(self, caller: Caller, number: int, hello: protocol.Hello) -> None:
        if caller.member and caller.member.hello.client != hello.client:
            raise ValueError("This connection has joined already, as another client.")
        if hello.acknowledged is not None or hello.client in self.roster.members:
            member = self.roster.returning(hello, hello.acknowledged or 0)
        else:
            self.roster.check(hello)
            member = self.roster.admit(hello)
            if self.log:
                self.log(hello.client, number, hello, NOTHING, NOTHING, None)
        if member.caller and member.caller is not caller:
            member.caller.hang_up()
        member.caller, caller.member = caller, member
        caller.answer(number, self.log is not None)

    def _change_once(
        self, member: Member, number: int, request: Any, ids: memoryview, data: memoryview
    ) -> None:
        """A retry ends as the first try did, whose answer may have been lost."""
        if number > member.applied:
            try:
                self._check(member, request, ids, data)
                self.change(member, number, request, ids, data)
            except Exception as error:
                if not member.is_gone:
                    self.change(
                        member, number, protocol.Refusal(protocol.Failure.of(error)), NOTHING, NOTHING
                    )
                raise
        elif number in member.refusals:
            raise member.refusals[number].error()

    def _check(self, member: Member, request: Any, ids: memoryview, data: memoryview) -> None:
        match request:
            case protocol.Push() | protocol.PushRows():
                self._check_push(member, request, ids, data)
            case protocol.Write():
                shard = member.crew.space.shards.get(request.key)
                shard = shard if shard and shard.filler is member else rounds_of(member, request.key).shard
                shard.check_write(request, len(data))
            case protocol.SetRule(rule=protocol.Rule() as rule):
                Updater(rule, self.customs)
            case protocol.Admit() | protocol.Fill() | protocol.Clear():
                table_of(member, request.key).check(request, ids, data)

    def _check_push(
        self, member: Member, push: protocol.Push | protocol.PushRows, ids: memoryview, data: memoryview
    ) -> None:
        rounds = rounds_of(member, push.key)
        shard, updater = rounds.shard, rounds.updater_for(member)
        if member.crew.failure:
            raise member.crew.failure
        if updater is None and not member.hello.is_sync:
            raise PacelineError(protocol.NO_OPTIMIZER)
        shard.check_updater(updater)
        due = rounds.sent[member.rank] % shard.blocks if shard.blocks else -1
        if isinstance(push, protocol.PushRows):
            shard.check_ids(np.frombuffer(ids, np.int64))
            fits = due == 0 and len(data) == len(ids) // 8 * shard.gradient_bytes
            fits &= not push.is_idle or (isinstance(shard, TableShard) and not ids)
        else:
            nbytes = len(shard.block(push.block))
            if coding := push.coding:
                count = nbytes // shard.dtype.itemsize
                nbytes = coding.devices * (-(-count // 4) if coding.type == "2bit" else 2 * count)
            fits = due == push.block and member.rank not in rounds.open and len(data) == nbytes
            fits &= not coding or shard.dtype.is_floating_point
        if not fits:
            raise ValueError(f"{len(data)} bytes are not the next part of a push to key {push.key!r}.")

    def _apply(self, member: Member, request: Any, ids: memoryview, data: memoryview) -> None:
        space = member.crew.space
        match request:
            case protocol.Push():
                rounds = rounds_of(member, request.key)
                if not request.block:
                    self._count_push(member, rounds)
                if request.coding:
                    data = _decoded(rounds.shard, request.block, request.coding, data)
                rounds.push(member, request.block, data)
            case protocol.PushRows():
                rounds = rounds_of(member, request.key)
                if request.is_last:
                    self._count_push(member, rounds)
                rounds.push_rows(member, np.frombuffer(ids, np.int64), data, request.is_last, request.is_idle)
            case protocol.Write():
                space.shards[request.key].write(request, data)
            case protocol.SetRule():
                updater = Updater(request.rule, self.customs) if request.rule else None
                member.rules.assign(updater, request.keys)
                space.rules.assign(updater, request.keys)
            case protocol.Declare() if request.fills and request.key not in space.shards:
                space.shards[request.key] = self.make_shard(space, request.key, request.form)
                space.shards[request.key].filler = member
            case protocol.Commit() if (shard := space.shards.get(request.key)) and shard.filler is member:
                shard.filler = None
                if not request.keeps:
                    del space.shards[request.key]
            case protocol.Barrier():
                member.barriers += 1
            case protocol.Refusal():
                member.refusals[member.applied] = request.failure
                if len(member.refusals) > _MAX_REFUSALS:
                    del member.refusals[next(iter(member.refusals))]
            case protocol.Leave():
                self.roster.dismiss(member, request.failure)
            case protocol.Admit() | protocol.Fill() | protocol.Clear():
                updater = rounds_of(member, request.key).updater_for(member)
                table_of(member, request.key).apply(request, ids, data, updater)

    def _count_push(self, member: Member, rounds: Rounds) -> None:
        self.figures.pushes += 1
        if not member.hello.is_sync and member.rank in rounds.seen:
            self.figures.count_staleness(rounds.shard.pushes - rounds.seen[member.rank])
        rounds.shard.pushes += 1


def _decoded(shard: Shard, block: int, coding: protocol.Coding, data: memoryview) -> memoryview:
    total = tensor_of(allocate(len(shard.block(block))), shard.dtype)
    if halves := compress.HALVES.get(coding.type):
        torch.sum(tensor_of(data, halves).view(coding.devices, -1).to(shard.dtype), 0, out=total)
    else:
        compress.decode_sum(total, tensor_of(data, torch.uint8).view(coding.devices, -1), coding.threshold)
    return bytes_of(total)
