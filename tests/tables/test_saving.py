"""Tables in checkpoints and in a server's directory."""

import contextlib
import resource
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from support import ranks
from support.killable import Killable
from support.servers import named_servers
from support.stores import connect, same
from support.tables import IDS, LEAST, MOST, contents, first_rows, learn, peek, some_ids, table
from torch import nn

import paceline

HERE = Path(__file__).parent


def make_model(seed=0):
    return paceline.EmbeddingDict(
        {
            "counted": paceline.Embedding("counted", 3, optimizer="adam", lr=0.1, min_count=3, seed=seed),
            "halves": paceline.Embedding("halves", 5, optimizer="rowwise_adagrad", dtype=torch.float16),
            "unused": paceline.Embedding("unused", 1),
        }
    )


def advance(model, steps):
    """Gradients are whole numbers, whose sums are the same on any number of workers."""
    for step in steps:
        ids = some_ids(30, step)[paceline.rank() :: paceline.world_size()]
        for rows in model({"counted": ids, "halves": ids}).values():
            rows.backward((ids[:, None] % 7 + torch.arange(rows.shape[1]) - step).to(rows.dtype))
        model.step()


def on(workers, servers, fn, *args):
    with named_servers(servers) as env:
        return ranks.run(fn, *args, ranks=workers, env=env)


def test_any_number_of_workers_and_servers_goes_on_with_the_same_update(tmp_path):
    def stage(number):
        model = make_model(seed=number)
        advance(model, [9] * (number > 0))
        schedule = torch.optim.lr_scheduler.ExponentialLR(model["counted"].optimizer, 0.5)
        if number:
            paceline.load(tmp_path, model=model, schedule=schedule)
        advance(model, [number])
        schedule.step()
        paceline.save(tmp_path, model=model, schedule=schedule)
        return outcome(model)

    def unbroken():
        model = make_model()
        for number in range(4):
            model["counted"].set_optimizer(lr=0.1 * 0.5**number)
            advance(model, [number])
        model["counted"].set_optimizer(lr=0.1 * 0.5**4)
        return outcome(model)

    def outcome(model):
        return {name: value for name, value in contents(model).items() if not name.endswith("ages")}

    for number, (workers, servers) in enumerate([(2, 0), (1, 3), (1, 0), (3, 2)]):
        resumed = on(workers, servers, stage, number)
    assert resumed == on(1, 0, unbroken) * 3


def test_all_ranks_load_a_state_dict():
    def round_trip():
        advance(model := make_model(), range(2))
        state, other = model.state_dict(), make_model(seed=1)
        other.load_state_dict(state)
        for each in (model, other):
            advance(each, [2])
        return peek(other["counted"], IDS), peek(model["counted"], IDS), len(other["halves"])

    for loaded, original, count in on(2, 0, round_trip):
        same(loaded, original)
        assert count == len(torch.cat([some_ids(30, step) for step in range(3)]).unique())


def test_a_checkpoint_that_does_not_fit_changes_no_table(tmp_path):
    def refuse():
        learn(saved := table(), range(9))
        paceline.save(tmp_path, first=saved, second=saved)
        for message, second in [("those saved 3", table(4)), ("do not fit", table(max_rows=8))]:
            learn(first := table(), [77])
            with pytest.raises(ValueError, match=message):
                paceline.load(tmp_path, first=first, second=second)
            assert first.export()[0].tolist() == [77]

    ranks.run(refuse, ranks=1)


def test_a_save_needs_under_a_tenth_more_memory(tmp_path):
    def growth():
        module = paceline.Embedding("t", 64)
        learn(module, [0])
        paceline.save(tmp_path, model=nn.Sequential(module))
        for ids in torch.arange(400_000).split(4000):
            learn(module, ids)
        Path("/proc/self/clear_refs").write_text("5")
        before = psutil.Process().memory_info().rss
        paceline.save(tmp_path, model=nn.Sequential(module))
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before

    assert ranks.run(growth, ranks=1)[0] < 400_000 * 2 * 64 * 4 / 10
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) > 400_000 * 2 * 64 * 4
    shutil.rmtree(tmp_path)


def stored_table(store):
    return table(2, store=store, lr=0.5, seed=7, max_rows=4, min_count=2, initial_accumulator_value=5.0)


def check_stored_table(module):
    """It was made by `learn` with [LEAST, LEAST, 3], then [MOST, MOST]; the server logged the second."""
    first = torch.tensor([[-0.027115, 0.012025], [-0.048244, -0.044739], [-0.014975, 0.018043]])
    torch.testing.assert_close(peek(module, [LEAST, 3, MOST]), first - torch.tensor([[1 / 3], [0], [1 / 3]]))
    learn(module, [LEAST, 3, 4])
    moved = torch.tensor([[1 / 3 + 0.5 / 10**0.5], [0.5 / 6**0.5], [1 / 3]])
    torch.testing.assert_close(module.export(), (torch.tensor([LEAST, 3, MOST]), first - moved))


def test_a_checkpoint_of_format_2_opens():
    def load():
        paceline.load(HERE / "checkpoint-2", table=(module := table(2, min_count=2)))
        check_stored_table(module)

    ranks.run(load, ranks=1)


def test_a_servers_directory_of_format_1_opens(tmp_path):
    with contextlib.closing(Killable()) as server:
        server.start(shutil.copytree(HERE / "server-1", tmp_path / "copy"))
        with connect([server.address]) as store:
            check_stored_table(stored_table(store))


def test_counted_ids_that_a_lower_min_count_admits_start_with_their_first_rows():
    counting, loading = table(2, min_count=5), table(2, min_count=2)
    counting(torch.tensor([4, 4, 4, 9]))
    loading.load_state_dict(counting.state_dict())
    same(loading.export()[0], torch.tensor([4]))
    same(loading.export()[1], first_rows([4], 2))
