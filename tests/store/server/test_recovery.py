"""A server's directory, driven without sockets. The oracle is a server that was never stopped."""

import errno
import itertools
import os
import random
import shutil
import tracemalloc
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch

from paceline.errors import PacelineError
from paceline.fileio.atomic import TEMPORARY_PREFIX
from paceline.store import protocol
from paceline.store.persistence import journal as journal_module
from paceline.store.persistence.journal import Journal
from paceline.store.rules import Updater, make_rule
from paceline.store.server import spill_buffer
from paceline.store.server.recovery import recover
from paceline.store.server.state import ServerState
from paceline.values.memory import NOTHING, bytes_of

FIXTURE = Path(__file__).parents[1] / "format-1"
BLOCK_BYTES, HEIGHT, BLOCKS = 32, 6, 3  # Of float32 rows of four.


def picky(key, summed, stored):
    stored += summed
    if summed.sum() > 4:
        raise ArithmeticError("too much")


def new_state():
    return ServerState(BLOCK_BYTES, {"picky": picky})


class FakeWorker:
    """A worker and its session in one, which keeps the replies."""

    def __init__(self, state, name, rank=0, size=1, is_sync=True, namespace="", after=None):
        self.state, self.worker, self.answers, self.number = state, None, {}, after or 0
        hello = protocol.Hello(name, namespace, None, rank, size, is_sync, None, 0, 1, after)
        state.handle(self, 0, hello, NOTHING, NOTHING)

    def reply(self, number, outcome):
        self.answers[number] = bytes(outcome(None)[1]) if callable(outcome) else outcome

    def disconnect(self):
        pass

    def ask(self, request, data=None, ids=None):
        self.number += 1
        parts = [NOTHING if part is None else bytes_of(part.clone()) for part in (ids, data)]
        self.state.handle(self, self.number, request, *parts)
        return self.answers.get(self.number)

    def init(self, key):
        self.ask(protocol.Declare(key, protocol.TensorSpec("float32", (HEIGHT, 4)), True))
        self.ask(protocol.Commit(key, True))

    def optimize(self, name, **settings):
        self.ask(protocol.SetRule(make_rule(name, settings, None), None))

    def push(self, key, value, blocks=range(BLOCKS)):
        return [
            self.ask(protocol.Push(key, block, False, None), value[2 * block : 2 * block + 2])
            for block in blocks
        ]

    def pull(self, key):
        data = bytearray().join(self.ask(protocol.Pull(key, block)) for block in range(BLOCKS))
        return torch.frombuffer(data, dtype=torch.float32).view(HEIGHT, 4)


def counting(state):
    """A client each of whose pushes of ONES adds one."""
    client = FakeWorker(state, "counter")
    client.init("w")
    client.optimize("sgd", lr=1.0, maximize=True)
    return client


ONES = torch.ones(HEIGHT, 4)
NOT_SAVED = {
    "session",
    "blocked",
    "_blocked_pulls",
    "pushes_at_last_pull",
    "spill_buffer",
    "spill_folder",
    "_values_address",
    "_state_address",
}


def describe(thing, seen):
    """Every attribute that can be reached, so that one which snapshots forget is noticed."""
    if isinstance(thing, BaseException):
        return protocol.EncodedError.of(thing)
    if isinstance(thing, Updater):
        return thing.name, np.hstack([0, *filter(None, thing.rule.settings.values())]).tolist()
    if isinstance(thing, torch.Tensor | np.ndarray | memoryview):
        return np.asarray(thing).tobytes()
    if isinstance(thing, list | tuple | deque):
        return [describe(each, seen) for each in thing]
    if isinstance(thing, dict):
        return {key: describe(thing[key], seen) for key in sorted(thing, key=repr)}
    if not hasattr(thing, "__dict__"):
        return thing
    if id(thing) in seen:
        return f"object {seen[id(thing)]}"
    seen[id(thing)] = len(seen)
    fields = {name: value for name, value in vars(thing).items() if name not in NOT_SAVED}
    if "chunks" in fields:
        fields["chunks"] = list(map(thing.worker.spill_buffer.peek, thing.chunks))
    if "queues" in fields:
        fields["queues"] = {rank: queue for rank, queue in thing.queues.items() if queue}
    if "rounds" in fields:
        fields["rounds"] = {key: it for key, it in thing.rounds.items() if any(it.received) or it.incomplete}
    return describe(fields, seen)


def contents(state):
    return describe(state.membership, {})


def worker_script(rank, rng):
    """What a worker asks, one request a step."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    for key in ("a", 7):
        if (yield (protocol.Declare(key, protocol.TensorSpec("float32", (HEIGHT, 4)), rank == 0),)):
            yield protocol.Write(key, 2, 2, True, None, 0, 0), torch.randn(2, 4, generator=generator)
            yield (protocol.Commit(key, True),)
    yield (protocol.SetRule(make_rule("adam", {"lr": 0.1}, None), None),)
    for _ in range(rng.randrange(4, 12)):
        key, value = rng.choice(["a", 7]), torch.randn(HEIGHT, 4, generator=generator)
        match rng.choice(["dense"] * 4 + ["sparse"] * 4 + ["rule", "rule", "barrier"]):
            case "dense":
                for block in range(BLOCKS):
                    yield (
                        protocol.Push(key, block, rng.random() < 0.5, None),
                        value[2 * block : 2 * block + 2],
                    )
            case "sparse":
                ids = torch.tensor(rng.sample(range(HEIGHT), 3))
                yield protocol.PushRows(key, False), value[:2], ids[:2]
                yield protocol.PushRows(key, True), value[2:3], ids[2:]
            case "rule":
                name, settings = rng.choice([("sgd", {"momentum": 0.9}), ("adagrad", {}), ("picky", {})])
                yield (protocol.SetRule(make_rule(name, settings, None), rng.choice([None, [key]])),)
            case "barrier":
                yield (protocol.Barrier(),)
    yield (protocol.Leave(rng.choice([None, None, "crashed"])),)


@pytest.mark.parametrize("seed", range(8))
def test_a_restart_at_any_step_changes_nothing(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(spill_buffer, "MAX_MEMORY_BYTES", 64)
    rng, oracle, state = random.Random(seed), new_state(), new_state()
    journal = recover(tmp_path / "0", state)
    places = [(rank, 3, True, "") for rank in range(3)] + [(rank, 2, False, "") for rank in range(2)]
    workers = {}
    for name, place in zip("abcdef", [*places, (0, 1, True, "own")], strict=True):
        twins = [FakeWorker(each, name, *place) for each in (oracle, state)]
        workers[name] = twins, worker_script(place[0], rng), [None]
    restarts = itertools.count(1)
    while workers:
        twins, script, answer = workers[name := rng.choice(sorted(workers))]
        try:
            step = script.send(answer[0] is True or None)
        except StopIteration:
            del workers[name]
            continue
        answer[0], again = (twin.ask(*step) for twin in twins)
        assert (
            repr(again) == repr(answer[0])
            or isinstance(again, Exception) is isinstance(answer[0], Exception) is True
        )
        if rng.random() < 0.3:
            if rng.random() < 0.4:
                journal.close()
            else:
                journal.commit()
            left = shutil.copytree(journal._folder, tmp_path / str(next(restarts)))
            journal.close()
            journal = recover(left, state := new_state())
            assert contents(state) == contents(oracle)
            for name, (twins, *_) in workers.items():
                twins[1].state, twins[1].worker = state, state.membership.workers.get(name)
    journal.close()


@pytest.fixture
def crashed(tmp_path):
    """The file of a server killed after five pushes, and its length after each."""
    with recover(tmp_path / "live", state := new_state()) as journal:
        client, ends = counting(state), []
        journal.commit()
        for _ in range(5):
            client.push("w", ONES)
            journal.commit()
            ends.append(journal._writer.end)
        return (tmp_path / "live/state").read_bytes()[: ends[-1]], ends


def reopened(folder, content=None):
    folder.mkdir(exist_ok=True)
    if content is not None:
        (folder / "state").write_bytes(content)
    with recover(folder, state := new_state()):
        return np.frombuffer(state.membership.namespaces[""].shards["w"].values, np.float32)[::8].tolist()


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 0x10]) + content[at + 1 :]


def test_a_torn_tail_is_dropped(tmp_path, crashed):
    content, ends = crashed
    record = (ends[4] - ends[3]) // BLOCKS
    for at in range(ends[3], ends[4], 11):
        whole = (at - ends[3]) // record
        expected = [5] * whole + [4] * (BLOCKS - whole)
        assert reopened(tmp_path / "cut", content[:at]) == expected
        # After a power cut, later sectors of the last write may be there without earlier ones.
        assert reopened(tmp_path / "hole", flipped(content, at) + bytes(100)) == expected


def test_the_log_goes_on_after_a_torn_tail(tmp_path, crashed):
    content, ends = crashed
    (tmp_path / "state").write_bytes(flipped(content, ends[3] + 50))
    with recover(tmp_path, state := new_state()) as journal:
        client = FakeWorker(state, "counter", after=state.membership.workers["counter"].last_applied)
        client.push("w", 3 * ONES, [0])
        journal.commit()
        assert reopened(tmp_path / "next", (tmp_path / "state").read_bytes()) == [7, 4, 4]


def test_damage_before_the_last_commit_is_refused_and_left_as_it_is(tmp_path, crashed):
    content, ends = crashed
    for at in range(0, ends[3], 7):
        (tmp_path / "state").write_bytes(damaged := flipped(content, at))
        with pytest.raises(
            PacelineError, match=r"cannot start from .*state (is damaged|is not a|holds|has format)"
        ):
            recover(tmp_path, new_state())
        assert (tmp_path / "state").read_bytes() == damaged


def test_a_second_server_is_refused_until_the_first_has_closed(tmp_path):
    with (
        recover(tmp_path / "a/b", new_state()),
        pytest.raises(PacelineError, match="Another server is using"),
    ):
        recover(tmp_path / "a/b", new_state())
    recover(tmp_path / "a/b", new_state()).close()


@pytest.mark.parametrize("end", [Journal.commit, Journal.close])
def test_a_directory_that_does_not_fit_the_server_is_refused(tmp_path, end):
    with recover(tmp_path / "live", state := new_state()) as journal:
        FakeWorker(state, "a").optimize("picky")
        end(journal)
        left = shutil.copytree(tmp_path / "live", tmp_path / "left")
    with pytest.raises(PacelineError, match="needs the custom rule 'picky'"):
        recover(left, ServerState(BLOCK_BYTES, {}))
    with pytest.raises(PacelineError, match="blocks of 32 bytes, not 64"):
        recover(left, ServerState(64, {"picky": picky}))
    recover(left, new_state()).close()


def test_an_acknowledged_change_that_fails_in_the_replay_is_not_skipped(tmp_path):
    with recover(tmp_path / "live", state := new_state()) as journal:
        (client := counting(state)).optimize("picky")
        client.push("w", 0.25 * ONES)
        journal.commit()
        left = shutil.copytree(tmp_path / "live", tmp_path / "left")
    with pytest.raises(PacelineError, match=r"cannot start .* ZeroDivisionError"):
        recover(left, ServerState(BLOCK_BYTES, {"picky": lambda *_: 1 / 0}))


def test_a_change_that_failed_for_lack_of_memory_stays_failed(tmp_path):
    def starved(key, summed, stored):
        raise MemoryError

    with recover(tmp_path / "live", state := ServerState(BLOCK_BYTES, {"picky": starved})) as journal:
        (client := counting(state)).optimize("picky")
        assert all(isinstance(answer, MemoryError) for answer in client.push("w", 0.25 * ONES))
        client.optimize("sgd", lr=1.0, maximize=True)
        client.push("w", ONES)
        journal.commit()
        assert reopened(shutil.copytree(tmp_path / "live", tmp_path / "left")) == [1, 1, 1]


def test_an_interrupted_change_is_not_kept_by_half(tmp_path):
    def interrupted(key, summed, stored):
        stored += 100
        raise KeyboardInterrupt

    state = ServerState(BLOCK_BYTES, {"picky": interrupted})
    with pytest.raises(KeyboardInterrupt), recover(tmp_path, state):
        (client := counting(state)).optimize("picky")
        client.push("w", 0.25 * ONES)
    assert reopened(tmp_path) in ([0, 0, 0], [0.25, 0, 0])


def test_a_commit_syncs_once_and_only_if_something_was_logged(tmp_path, monkeypatch):
    with recover(tmp_path, state := new_state()) as journal:
        client, synced = counting(state), []
        monkeypatch.setattr(os, "fdatasync", lambda _: synced.append((tmp_path / "state").read_bytes()))
        client.push("w", ONES)
        journal.commit()
        client.pull("w")
        journal.commit()
        assert len(synced) == 1
    assert reopened(tmp_path / "left", synced[0]) == [1, 1, 1]


def test_a_failed_sync_is_never_forgotten(tmp_path, monkeypatch):
    def failing(descriptor):
        monkeypatch.undo()  # Linux reports a lost write once.
        raise OSError(errno.EIO, "Input/output error")

    with recover(tmp_path, state := new_state()) as journal:
        counting(state)
        monkeypatch.setattr(os, "fdatasync", failing)
        for _ in range(2):
            with pytest.raises(PacelineError, match=r"cannot write to .*Input/output error"):
                journal.commit()


def test_the_log_is_compacted_and_temporary_files_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(journal_module, "MIN_LOG_BYTES", 4000)
    (tmp_path / f"{TEMPORARY_PREFIX}0123").write_text("what a killed compaction left")
    with recover(tmp_path, state := new_state()) as journal:
        client = counting(state)
        for _ in range(50):
            client.push("w", ONES)
            journal.commit()
            assert len((content := (tmp_path / "state").read_bytes()).rstrip(b"\0")) < 6000
    assert os.listdir(tmp_path) == ["state"]
    assert reopened(tmp_path, content) == [50, 50, 50]


def test_snapshots_need_no_second_copy_of_the_values(tmp_path):
    nbytes = 32 << 20
    tracemalloc.start()
    try:
        with recover(tmp_path, state := ServerState(512 << 10, {})):
            FakeWorker(state, "a").ask(protocol.Declare("w", protocol.TensorSpec("uint8", (nbytes,)), True))
        with recover(tmp_path, ServerState(512 << 10, {})):
            assert 2 * nbytes < tracemalloc.get_traced_memory()[1] < 2.1 * nbytes  # Both servers'.
    finally:
        tracemalloc.stop()


def write_fixture(folder):
    """Half a round in the snapshot, and more of it in the log."""
    with recover(folder, state := new_state()) as journal:
        first, second = (FakeWorker(state, name, rank, 2) for rank, name in enumerate("ab"))
        first.init("w")
        first.optimize("adam", lr=0.5)
        first.push("w", ONES)
        second.push("w", ONES)
        first.push("w", 2 * ONES)
        journal._compact()
        second.ask(protocol.PushRows("w", False), ONES[:1], torch.tensor([4]))
        journal.commit()
        content = (folder / "state").read_bytes()[: journal._writer.end]
    (folder / "state").write_bytes(content)


def test_format_1_opens_and_its_round_goes_on(tmp_path):
    with recover(shutil.copytree(FIXTURE, tmp_path / "copy"), state := new_state()):
        second = FakeWorker(state, "b", 1, 2, after=4)
        second.ask(protocol.PushRows("w", True), -5 * ONES[:1], torch.tensor([0]))
        pulled = second.pull("w")
    weight = torch.zeros(HEIGHT, 4)
    optimizer = torch.optim.Adam([weight], lr=0.5)
    for gradient in (2 * ONES, ONES * torch.tensor([-3.0, 2, 2, 2, 3, 2])[:, None]):
        weight.grad = gradient
        optimizer.step()
    torch.testing.assert_close(pulled, weight)


def test_the_retry_of_a_refused_change_is_refused_again_after_a_restart(tmp_path):
    journal = recover(tmp_path / "before", state := new_state())
    client = counting(state)
    refused, number = client.push("unknown", ONES, [0])[0], client.number
    client.init("unknown")
    journal.commit()
    left = shutil.copytree(tmp_path / "before", tmp_path / "after")
    journal.close()
    for folder in (left, tmp_path / "before"):  # The log, and the snapshot.
        with recover(folder, state := new_state()):
            again = FakeWorker(state, "counter", after=number - 1).push("unknown", ONES, [0])[0]
            assert isinstance(again, KeyError) and again.args == refused.args
