"""Stores and tables are saved in pieces, by any number of ranks, and refused before they change."""

import itertools
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch
from support import ranks
from support.checkpoints import Store
from torch import nn

import paceline
from paceline.checkpoint import loading, streamed
from paceline.checkpoint.storage import manifest, piece_files

FORMAT_2 = Path(__file__).parent / "format-2"


class Table(Store, nn.Module):
    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        if not streamed.is_streaming():
            state[f"{prefix}rows"] = self.rows

    def _load_from_state_dict(self, state, prefix, *rest):
        if not streamed.is_streaming():
            self.rows = state.pop(f"{prefix}rows")
        super()._load_from_state_dict(state, prefix, *rest)


def model_of(outputs=2, **tables):
    return nn.ModuleDict({"head": nn.Linear(2, outputs), "inner": nn.ModuleDict(tables)})


def own_keys(count):
    return range(paceline.rank(), count, paceline.world_size())


def save_all(path, count=40):
    piece_files._HEADER_BYTES = 4096
    local, table = Store(range(5 + paceline.rank())), Table(own_keys(count))
    local.is_replicated = True
    paceline.save(path, store=Store(own_keys(7)), local=local, model=model_of(a=table, b=table), step=count)


def load_all(path):
    store, local, table = Store([99]), Store([99]), Table([99])
    local.is_replicated = True
    step = paceline.load(path, model=model_of(a=table, b=table), local=local, store=store)["step"]
    return step, store.rows, local.rows, table.rows, table.own


def assert_whole(results, is_same_size):
    steps, stores, replicas, tables, owns = zip(*results, strict=True)
    for shares, count in ((stores, 7), (tables, steps[0])):
        assert sorted(item for rows in shares for item in rows.items()) == [*Store(range(count)).rows.items()]
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
    assert all(rows == Store(range(5)).rows for rows in replicas)
    assert list(owns) == [rank if is_same_size else None for rank in range(len(results))]


def test_any_number_of_ranks_loads_what_any_other_saved(tmp_path):
    paths = {size: tmp_path / str(size) for size in (1, 2, 3)}
    for size, path in paths.items():
        ranks.run(save_all, path, ranks=size)
    for size in paths:
        results = ranks.run(lambda: [load_all(path) for path in (*paths.values(), FORMAT_2)], ranks=size)
        for saved_by, loaded in zip((*paths, 2), zip(*results, strict=True), strict=True):
            assert_whole(loaded, saved_by == size)


def test_small_pieces_share_files_that_safetensors_reads(tmp_path):
    paceline.save(tmp_path, store=Store(range(2000)))
    files = list(tmp_path.glob("*-pieces-*"))
    tensors = {name: each for file in files for name, each in safetensors.torch.load_file(file).items()}
    assert [tensors[f"store/{key}/row"].tolist() for key in range(2000)] == [
        *Store(range(2000)).rows.values()
    ]
    assert len(files) < 8 and (tmp_path / manifest.NAME).stat().st_size < 10_000


def test_pieces_without_tensors_and_larger_than_a_header(tmp_path):
    trees, store, loaded = [None, ['"\\é%s'] * 50_000, 1], Store(), []
    store.state_pieces, store.load_pieces = lambda *_: iter(trees), loaded.extend
    paceline.save(tmp_path, store=store)
    paceline.load(tmp_path, store=store)
    assert loaded == trees


def test_only_checkpoints_with_streamed_objects_have_version_2(tmp_path):
    for version, objects in ((2, {"store": Store()}), (1, {"model": model_of()})):
        paceline.save(tmp_path, **objects)
        assert json.loads((tmp_path / manifest.NAME).read_text())["version"] == version


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_modules_compiled_or_not_need_no_backup(tmp_path, monkeypatch):
    def compiled(module):
        return torch.compile(module, backend="eager")

    monkeypatch.setattr(loading, "backup", None)
    for saver, loader in itertools.product((compiled, lambda module: module), repeat=2):
        first, second, alone = model_of(a=saver(Table([1, 2]))), model_of(a=Table([9])), Table()
        paceline.save(tmp_path, model=saver(first), table=saver(Table([3])))
        paceline.load(tmp_path, model=loader(second), table=loader(alone))
        assert (list(second.inner.a.rows), list(alone.rows)) == ([1, 2], [3])
        assert second.head.weight.equal(first.head.weight)
    assert "inner.a.rows" in second.state_dict()


def test_what_lies_beside_or_around_a_table_is_not_left_out(tmp_path):
    class Wrapper:
        def __init__(self, table):
            self.state_dict, self.load_state_dict = table.state_dict, table.load_state_dict

    def objects(number):
        hidden, scaled = Table([number]), Table([number])
        scaled.scale = nn.Parameter(torch.tensor(float(number)))
        return hidden, scaled, {"wrapper": Wrapper(hidden), "scaled": scaled}

    paceline.save(tmp_path, **objects(1)[2])
    hidden, scaled, named = objects(2)
    paceline.load(tmp_path, **named)
    assert (list(hidden.rows), list(scaled.rows), scaled.scale.item()) == ([1], [1], 1)
    with pytest.raises(ValueError, match="that has scale too"):
        paceline.load(tmp_path, scaled=Table())


def test_a_mismatch_or_damage_changes_no_table(tmp_path):
    def flip(file, at):
        data = bytearray(file.read_bytes())
        data[at] ^= 1
        file.write_bytes(data)

    damage = [*(lambda file, at=at: flip(file, at) for at in (0, 7, 20, 4090, -1)), Path.unlink, Path.touch]
    ranks.run(save_all, tmp_path / "whole")
    for number, harm in enumerate(damage):
        file = next(shutil.copytree(tmp_path / "whole", tmp_path / str(number)).glob("*-pieces-1-1.*"))
        if harm is Path.touch:
            file.unlink()
        harm(file)

    def loads():
        table, store, wide = Table([99]), Store([99]), Table(width=3 + paceline.rank())
        cases = [
            ("whole", model_of(a=table), "model.inner.b is a table in the checkpoint, not in model"),
            ("whole", model_of(a=table, b=table, c=Table()), "model.inner.c is a table in model, not in the"),
            ("whole", model_of(a=table, b=wide), "rank 1: model.inner.b does not fit .* another width"),
            ("whole", model_of(3, a=table, b=table), "size mismatch for head.weight"),
            *(
                (str(number), model_of(a=table, b=table), "corrupt.*pieces-1-1")
                for number in range(len(damage))
            ),
        ]
        for name, model, cause in cases:
            before = repr(model.state_dict())
            with pytest.raises(ValueError if name == "whole" else paceline.PacelineError, match=cause):
                paceline.load(tmp_path / name, store=store, model=model)
            assert (repr(model.state_dict()), list(store.rows), store.own) == (before, [99], "untouched")
        with pytest.raises(paceline.MismatchError, match=r"rank 1: model\.inner\.t1"):
            paceline.save(tmp_path / "whole", model=model_of(**{f"t{paceline.rank()}": table}))

    ranks.run(loads)


def test_tables_that_were_two_do_not_load_into_one(tmp_path):
    paceline.save(tmp_path, a=Table([1]), b=Table([2]))
    with pytest.raises(ValueError, match="a and b are not one"):
        paceline.load(tmp_path, a=(table := Table()), b=table)


def test_a_lost_server_is_an_error_on_all_ranks(tmp_path):
    def lose(*_):
        raise paceline.PeerError("the server died")

    def calls():
        store = Store()
        if paceline.rank():
            store.state_pieces = store.load_pieces = lose
        with pytest.raises(paceline.PeerError, match="rank 1: the server died"):
            paceline.save(tmp_path, store=store)
        with pytest.raises(paceline.PeerError, match="may be incomplete until a load succeeds: store"):
            paceline.load(tmp_path, store=store)

    ranks.run(save_all, tmp_path)
    files = sorted(tmp_path.iterdir())
    ranks.run(calls)
    assert sorted(tmp_path.iterdir()) == files


@pytest.mark.parametrize("victim", [0, 1])
def test_a_kill_among_the_pieces_leaves_the_earlier_checkpoint(tmp_path, victim):
    def save_and_die():
        def dying(*rank_and_size):
            yield from Store(range(2000)).state_pieces(*rank_and_size)
            os.kill(os.getpid(), signal.SIGKILL)

        store = Store(range(50))
        if paceline.rank() == victim:
            store.state_pieces = dying
        paceline.save(tmp_path, store=store)

    ranks.run(save_all, tmp_path)
    results = ranks.outcomes(save_and_die)
    assert results[victim] is ranks.DIED and isinstance(results[1 - victim], paceline.PeerError)
    assert_whole(ranks.run(lambda: (load_all(tmp_path), save_all(tmp_path))[0]), is_same_size=True)
    assert len(set(map(manifest.generation_of, os.listdir(tmp_path))) - {None}) == 1


def test_memory_does_not_grow_with_the_state(tmp_path):
    def growth():
        store, buffer, seen = Store(), torch.zeros(1 << 18), []
        piece_files._FILE_BYTES = 48 << 20
        store.load_pieces = lambda loaded: seen.extend(piece.max().item() for piece in loaded)
        for count in (2, 128):
            Path("/proc/self/clear_refs").write_text("5")
            before = psutil.Process().memory_info().rss
            store.state_pieces = lambda *_, count=count: map(buffer.fill_, range(count))
            paceline.save(tmp_path, store=store)
            paceline.load(tmp_path, store=store)
        assert seen[2:] == list(range(128)) and len(list(tmp_path.glob("*-pieces-*"))) == 3
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before

    assert ranks.run(growth, ranks=1)[0] < 12 << 20


def test_the_names_that_the_manual_gives_can_be_imported():
    from paceline.checkpoint.streamed import Streamed, Wary, is_streaming

    assert hasattr(Wary, "check_pieces") and hasattr(Streamed, "state_pieces") and not is_streaming()
