"""A server's directory, driven without sockets. The oracle is a keeper that was never stopped."""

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
from paceline.store import protocol
from paceline.store.persistence import journal, records
from paceline.store.persistence.journal import Journal
from paceline.store.persistence.records import read_records, write_records
from paceline.store.rules import Updater, make_rule
from paceline.store.server import backlog
from paceline.store.server.state import Keeper
from paceline.values.memory import NOTHING, bytes_of

FIXTURE = Path(__file__).parent / "format-1"
BLOCK_BYTES, HEIGHT, BLOCKS = 32, 6, 3  # Of float32 rows of four.


def picky(key, summed, stored):
    stored += summed
    if summed.sum() > 4:
        raise ArithmeticError("too much")


def new_keeper():
    return Keeper(BLOCK_BYTES, {"picky": picky})


class Client:
    def __init__(self, keeper, name, rank=0, size=1, is_sync=True, space="", after=None):
        self.keeper, self.member, self.answers, self.number = keeper, None, {}, after or 0
        hello = protocol.Hello(name, space, None, rank, size, is_sync, None, 0, 1, after)
        keeper.handle(self, 0, hello, NOTHING, NOTHING)

    def answer(self, number, outcome):
        self.answers[number] = bytes(outcome(None)[1]) if callable(outcome) else outcome

    def hang_up(self):
        pass

    def ask(self, request, data=None, ids=None):
        self.number += 1
        parts = [NOTHING if part is None else bytes_of(part.clone()) for part in (ids, data)]
        self.keeper.handle(self, self.number, request, *parts)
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


def counting(keeper):
    """A client each of whose pushes of ONES adds one."""
    client = Client(keeper, "counter")
    client.init("w")
    client.optimize("sgd", lr=1.0, maximize=True)
    return client


ONES = torch.ones(HEIGHT, 4)
PASSING = {"caller", "waiting", "_parked", "seen", "backlog", "_address", "_state_address", "folder"}


def picture(thing, seen):
    """Every attribute that can be reached, so that one which snapshots forget is noticed."""
    if isinstance(thing, BaseException):
        return protocol.Failure.of(thing)
    if isinstance(thing, Updater):
        return thing.name, np.hstack([0, *filter(None, thing.rule.settings.values())]).tolist()
    if isinstance(thing, torch.Tensor | np.ndarray | memoryview):
        return np.asarray(thing).tobytes()
    if isinstance(thing, list | tuple | deque):
        return [picture(each, seen) for each in thing]
    if isinstance(thing, dict):
        return {key: picture(thing[key], seen) for key in sorted(thing, key=repr)}
    if not hasattr(thing, "__dict__"):
        return thing
    if id(thing) in seen:
        return f"object {seen[id(thing)]}"
    seen[id(thing)] = len(seen)
    fields = {name: value for name, value in vars(thing).items() if name not in PASSING}
    if "held" in fields:
        fields["held"] = list(map(thing.member.backlog.peek, thing.held))
    if "queues" in fields:
        fields["queues"] = {rank: queue for rank, queue in thing.queues.items() if queue}
    if "rounds" in fields:
        fields["rounds"] = {key: it for key, it in thing.rounds.items() if any(it.sent) or it.open}
    return picture(fields, seen)


def state(keeper):
    return picture(keeper.roster, {})


def doings(rank, rng):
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
    monkeypatch.setattr(backlog, "MEMORY_BYTES", 64)
    rng, oracle, keeper = random.Random(seed), new_keeper(), new_keeper()
    book = Journal(tmp_path / "0", keeper)
    places = [(rank, 3, True, "") for rank in range(3)] + [(rank, 2, False, "") for rank in range(2)]
    workers = {}
    for name, place in zip("abcdef", [*places, (0, 1, True, "own")], strict=True):
        twins = [Client(each, name, *place) for each in (oracle, keeper)]
        workers[name] = twins, doings(place[0], rng), [None]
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
            book.close() if rng.random() < 0.4 else book.commit()
            left = shutil.copytree(book._folder, tmp_path / str(next(restarts)))
            book.close()
            book = Journal(left, keeper := new_keeper())
            assert state(keeper) == state(oracle)
            for name, (twins, *_) in workers.items():
                twins[1].keeper, twins[1].member = keeper, keeper.roster.members.get(name)
    book.close()


@pytest.fixture
def crashed(tmp_path):
    """The file of a server killed after five pushes, and its length after each."""
    with Journal(tmp_path / "live", keeper := new_keeper()) as book:
        client, ends = counting(keeper), []
        book.commit()
        for _ in range(5):
            client.push("w", ONES)
            book.commit()
            ends.append(book._writer.end)
        return (tmp_path / "live/state").read_bytes()[: ends[-1]], ends


def reopened(folder, content=None):
    folder.mkdir(exist_ok=True)
    if content is not None:
        (folder / "state").write_bytes(content)
    with Journal(folder, keeper := new_keeper()):
        return np.frombuffer(keeper.roster.spaces[""].shards["w"].values, np.float32)[::8].tolist()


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
    with Journal(tmp_path, keeper := new_keeper()) as book:
        client = Client(keeper, "counter", after=keeper.roster.members["counter"].applied)
        client.push("w", 3 * ONES, [0])
        book.commit()
        assert reopened(tmp_path / "next", (tmp_path / "state").read_bytes()) == [7, 4, 4]


def test_damage_before_the_last_commit_is_refused_and_left_as_it_is(tmp_path, crashed):
    content, ends = crashed
    for at in range(0, ends[3], 7):
        (tmp_path / "state").write_bytes(damaged := flipped(content, at))
        with pytest.raises(
            PacelineError, match=r"cannot start from .*state (is damaged|is not a|holds|has format)"
        ):
            Journal(tmp_path, new_keeper())
        assert (tmp_path / "state").read_bytes() == damaged


def test_a_second_server_is_refused_until_the_first_has_closed(tmp_path):
    with (
        Journal(tmp_path / "a/b", new_keeper()),
        pytest.raises(PacelineError, match="Another server is using"),
    ):
        Journal(tmp_path / "a/b", new_keeper())
    Journal(tmp_path / "a/b", new_keeper()).close()


@pytest.mark.parametrize("end", [Journal.commit, Journal.close])
def test_a_directory_that_does_not_fit_the_server_is_refused(tmp_path, end):
    with Journal(tmp_path / "live", keeper := new_keeper()) as book:
        Client(keeper, "a").optimize("picky")
        end(book)
        left = shutil.copytree(tmp_path / "live", tmp_path / "left")
    with pytest.raises(PacelineError, match="needs the custom rule 'picky'"):
        Journal(left, Keeper(BLOCK_BYTES, {}))
    with pytest.raises(PacelineError, match="blocks of 32 bytes, not 64"):
        Journal(left, Keeper(64, {"picky": picky}))
    Journal(left, new_keeper()).close()


def test_an_acknowledged_change_that_fails_in_the_replay_is_not_skipped(tmp_path):
    with Journal(tmp_path / "live", keeper := new_keeper()) as book:
        (client := counting(keeper)).optimize("picky")
        client.push("w", 0.25 * ONES)
        book.commit()
        left = shutil.copytree(tmp_path / "live", tmp_path / "left")
    with pytest.raises(PacelineError, match=r"cannot start .* ZeroDivisionError"):
        Journal(left, Keeper(BLOCK_BYTES, {"picky": lambda *_: 1 / 0}))


def test_a_change_that_failed_for_lack_of_memory_stays_failed(tmp_path):
    def starved(key, summed, stored):
        raise MemoryError

    with Journal(tmp_path / "live", keeper := Keeper(BLOCK_BYTES, {"picky": starved})) as book:
        (client := counting(keeper)).optimize("picky")
        assert all(isinstance(answer, MemoryError) for answer in client.push("w", 0.25 * ONES))
        client.optimize("sgd", lr=1.0, maximize=True)
        client.push("w", ONES)
        book.commit()
        assert reopened(shutil.copytree(tmp_path / "live", tmp_path / "left")) == [1, 1, 1]


def test_an_interrupted_change_is_not_kept_by_half(tmp_path):
    def interrupted(key, summed, stored):
        stored += 100
        raise KeyboardInterrupt

    keeper = Keeper(BLOCK_BYTES, {"picky": interrupted})
    with pytest.raises(KeyboardInterrupt), Journal(tmp_path, keeper):
        (client := counting(keeper)).optimize("picky")
        client.push("w", 0.25 * ONES)
    assert reopened(tmp_path) in ([0, 0, 0], [0.25, 0, 0])


def test_a_commit_syncs_once_and_only_if_something_was_logged(tmp_path, monkeypatch):
    with Journal(tmp_path, keeper := new_keeper()) as book:
        client, synced = counting(keeper), []
        monkeypatch.setattr(os, "fdatasync", lambda _: synced.append((tmp_path / "state").read_bytes()))
        client.push("w", ONES)
        book.commit()
        client.pull("w")
        book.commit()
        assert len(synced) == 1
    assert reopened(tmp_path / "left", synced[0]) == [1, 1, 1]


def test_a_failed_sync_is_never_forgotten(tmp_path, monkeypatch):
    def failing(descriptor):
        monkeypatch.undo()  # Linux reports a lost write once.
        raise OSError(errno.EIO, "Input/output error")

    with Journal(tmp_path, keeper := new_keeper()) as book:
        counting(keeper)
        monkeypatch.setattr(os, "fdatasync", failing)
        for _ in range(2):
            with pytest.raises(PacelineError, match=r"cannot write to .*Input/output error"):
                book.commit()


def test_the_log_is_compacted_and_drafts_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MIN_LOG_BYTES", 4000)
    (tmp_path / f"{records.UNFINISHED}0123").write_text("what a killed compaction left")
    with Journal(tmp_path, keeper := new_keeper()) as book:
        client = counting(keeper)
        for _ in range(50):
            client.push("w", ONES)
            book.commit()
            assert len((content := (tmp_path / "state").read_bytes()).rstrip(b"\0")) < 6000
    assert os.listdir(tmp_path) == ["state"]
    assert reopened(tmp_path, content) == [50, 50, 50]


def test_snapshots_need_no_second_copy_of_the_values(tmp_path):
    nbytes = 32 << 20
    tracemalloc.start()
    try:
        with Journal(tmp_path, keeper := Keeper(512 << 10, {})):
            Client(keeper, "a").ask(protocol.Declare("w", protocol.TensorSpec("uint8", (nbytes,)), True))
        with Journal(tmp_path, Keeper(512 << 10, {})):
            assert 2 * nbytes < tracemalloc.get_traced_memory()[1] < 2.1 * nbytes  # Both keepers'.
    finally:
        tracemalloc.stop()


def write_fixture(folder):
    """Half a round in the snapshot, and more of it in the log."""
    with Journal(folder, keeper := new_keeper()) as book:
        first, second = (Client(keeper, name, rank, 2) for rank, name in enumerate("ab"))
        first.init("w")
        first.optimize("adam", lr=0.5)
        first.push("w", ONES), second.push("w", ONES), first.push("w", 2 * ONES)
        book._compact()
        second.ask(protocol.PushRows("w", False), ONES[:1], torch.tensor([4]))
        book.commit()
        content = (folder / "state").read_bytes()[: book._writer.end]
    (folder / "state").write_bytes(content)


def test_format_1_opens_and_its_round_goes_on(tmp_path):
    with Journal(shutil.copytree(FIXTURE, tmp_path / "copy"), keeper := new_keeper()):
        second = Client(keeper, "b", 1, 2, after=4)
        second.ask(protocol.PushRows("w", True), -5 * ONES[:1], torch.tensor([0]))
        pulled = second.pull("w")
    weight = torch.zeros(HEIGHT, 4)
    optimizer = torch.optim.Adam([weight], lr=0.5)
    for gradient in (2 * ONES, ONES * torch.tensor([-3.0, 2, 2, 2, 3, 2])[:, None]):
        weight.grad = gradient
        optimizer.step()
    torch.testing.assert_close(pulled, weight)


def test_records_return_as_they_were_written(tmp_path):
    write_records(tmp_path / "f", "things", iter([None, {"a": ONES.bfloat16()}, b"", torch.ones(0)]))
    nothing, tree, empty, tensor = read_records(tmp_path / "f", "things")
    assert (nothing, empty, tensor.shape) == (None, b"", (0,))
    assert torch.equal(tree["a"], ONES.bfloat16())


def test_any_cut_or_changed_byte_of_a_record_file_is_refused(tmp_path):
    write_records(path := tmp_path / "f", "things", [1, ONES[0]])
    content = path.read_bytes()
    with pytest.raises(ValueError, match="f holds things, not others"):
        list(read_records(path, "others"))
    path.write_bytes(content.replace(b"things 1", b"things 2"))
    with pytest.raises(ValueError, match="f has format 2, but"):
        list(read_records(path, "things"))
    for at in range(len(content)):
        for damaged in (content[:at], flipped(content, at)):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=str(path)):
                list(read_records(path, "things"))


def test_a_failed_write_leaves_the_old_record_file(tmp_path):
    write_records(tmp_path / "f", "things", [1])
    with pytest.raises(TypeError, match="of type object"):
        write_records(tmp_path / "f", "things", [2, object()])
    assert (os.listdir(tmp_path), list(read_records(tmp_path / "f", "things"))) == (["f"], [1])


def test_the_retry_of_a_refused_change_is_refused_again_after_a_restart(tmp_path):
    book = Journal(tmp_path / "before", keeper := new_keeper())
    client = counting(keeper)
    refused, number = client.push("unknown", ONES, [0])[0], client.number
    client.init("unknown")
    book.commit()
    left = shutil.copytree(tmp_path / "before", tmp_path / "after")
    book.close()
    for folder in (left, tmp_path / "before"):  # The log, and the snapshot.
        with Journal(folder, keeper := new_keeper()):
            again = Client(keeper, "counter", after=number - 1).push("unknown", ONES, [0])[0]
            assert isinstance(again, KeyError) and again.args == refused.args
