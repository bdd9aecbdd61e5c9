"""Whatever ends a save, the path holds a whole checkpoint, and nothing piles up."""

import errno
import itertools
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from support import ranks

import paceline
from paceline.checkpoint import saving
from paceline.checkpoint.storage import manifest, tensor_files

DISK_CALLS = ("mkdir", "fsync", "replace", "rename", "unlink")


def save(path, step):
    paceline.save(path, step=step, tensors=[torch.full([1000], step) for _ in range(2)])


def step_in(path):
    values = paceline.load(path)
    assert all(tensor.tolist() == [values["step"]] * 1000 for tensor in values["tensors"])
    return values["step"]


def on_disk_calls(action):
    """From now on, this process calls `action(name, path or descriptor)` before each change to the disk."""

    def watched(name, call):
        def wrapper(file, *args, **options):
            action(name, file)
            return call(file, *args, **options)

        return wrapper

    for name in DISK_CALLS:
        setattr(os, name, watched(name, getattr(os, name)))


def save_and_die(path, step, victim, at):
    calls = itertools.count()
    saving._MIN_SHARD_BYTES = 1
    if paceline.rank() == victim:
        on_disk_calls(lambda *_: next(calls) == at and os.kill(os.getpid(), signal.SIGKILL))
    save(path, step)


def kill_at_each_point(path_of, victim):
    """Yields the step of each save that was killed, at one more call each time, until one gets through."""
    for at in itertools.count():
        results = ranks.outcomes(save_and_die, path_of(at), at + 1, victim, at)
        if results == [None, None]:
            return
        assert results[victim] is ranks.DIED
        assert isinstance(results[1 - victim], paceline.PeerError) or results[1 - victim] is None
        yield at + 1


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_save_leaves_the_earlier_checkpoint_or_the_new_one(tmp_path, victim):
    last, was_new = 0, []
    save(tmp_path, last)
    for step in kill_at_each_point(lambda at: tmp_path, victim):
        assert step_in(tmp_path) in (last, step)
        last = step_in(tmp_path)
        was_new.append(last == step)
        assert len(set(map(manifest.generation_of, os.listdir(tmp_path))) - {None}) <= 2
    assert set(was_new) == ({False, True} if victim == 0 else {False})
    assert len(os.listdir(tmp_path)) == 5


@pytest.mark.slow
def test_a_killed_first_save_leaves_a_whole_checkpoint_or_no_folder(tmp_path):
    existed = set()
    for step in kill_at_each_point(lambda at: tmp_path / f"step-{at + 1}", victim=0):
        existed.add(exists := (tmp_path / f"step-{step}").exists())
        assert not exists or step_in(tmp_path / f"step-{step}") == step
        assert len(list(tmp_path.glob(".*"))) <= 2
    assert existed == {False, True}
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(("victim", "limit"), [(0, 4000), (1, 4000), (0, 30_000)], ids=["0", "1", "manifest"])
def test_a_full_disk_is_an_error_on_all_ranks_and_leaves_no_trace(tmp_path, victim, limit):
    def saves():
        room = resource.getrlimit(resource.RLIMIT_FSIZE)
        if paceline.rank() == victim:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, room[1]))
        for name in ("old", "new"):
            with pytest.raises(OSError, match=f"failed on rank {victim}: File too large") as caught:
                paceline.save(tmp_path / name, long="x" * 30_000)
            assert caught.value.errno == errno.EFBIG
        resource.setrlimit(resource.RLIMIT_FSIZE, room)
        return step_in(tmp_path / "old")

    save(tmp_path / "old", 1)
    files = sorted(tmp_path.rglob("*"))
    assert ranks.run(saves) == [1, 1]
    assert sorted(tmp_path.rglob("*")) == files


def test_everything_is_on_the_disk_before_it_is_named(tmp_path):
    def watch():
        def note(name, file):
            path = os.readlink(f"/proc/self/fd/{file}") if name == "fsync" else str(file)
            calls.append(
                f"{name} {'parent' if path == str(tmp_path) else os.path.splitext(path)[1] or 'folder'}"
            )

        calls = []
        on_disk_calls(note)
        save(tmp_path / "run", 1)
        return calls

    assert ranks.run(watch, ranks=1)[0][2:10] == [
        *["fsync .safetensors"] * 2,
        *[
            "fsync .pending",
            "fsync folder",
            "replace .pending",
            "fsync folder",
            "rename folder",
            "fsync parent",
        ],
    ]


def test_saving_again_replaces_the_checkpoint_and_nothing_else(tmp_path):
    mine = {"manifest.json", "model.safetensors", "paceline-notes.safetensors", "logs/a.txt"}
    (tmp_path / "run" / "logs").mkdir(parents=True)
    (tmp_path / "latest").symlink_to("run")
    for name in mine:
        (tmp_path / "run" / name).write_text(name)
    for step in (1, 1, 2):
        save(tmp_path / "latest", step)
        assert step_in(tmp_path / "run") == step
        assert len(os.listdir(tmp_path / "run")) == len(mine) + 3
        (tmp_path / "run" / manifest.NAME).write_text("damaged")
    assert all((tmp_path / "run" / name).read_text() == name for name in mine)
    assert (tmp_path / "latest").is_symlink()


def test_jobs_that_save_and_load_at_once_see_whole_checkpoints(tmp_path):
    def job(number):
        for step in range(15):
            save(tmp_path / "shared", 100 * number + step)
            save(tmp_path / f"{number}-{step}", step)
            step_in(tmp_path / "shared")

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda number: ranks.run(job, number, ranks=1), range(3)))
    assert len(os.listdir(tmp_path / "shared")) == 3
    assert len(os.listdir(tmp_path)) == 1 + 3 * 15


def test_ranks_share_the_writing_and_rank_0_s_values_are_stored(tmp_path):
    def saves():
        written = []
        write = tensor_files.write

        def recording_write(files, *rest):
            written.extend(itertools.chain(*files.values()))
            return write(files, *rest)

        tensor_files.write = recording_write
        saving._MIN_SHARD_BYTES = 1
        paceline.save(tmp_path / "same", a=torch.ones(9), b=torch.ones(9), c=torch.ones(9))
        shared = [name for name in written if len(name) == 1]
        paceline.save(
            tmp_path / "apart", x=[torch.full([9], paceline.rank()) for _ in range(3 - paceline.rank())]
        )
        return shared

    assert ranks.run(saves, ranks=3) == [["a"], ["b"], ["c"]]
    assert torch.stack(paceline.load(tmp_path / "apart")["x"]).tolist() == [[0] * 9] * 3


def test_neither_saving_nor_loading_a_model_copies_it(tmp_path):
    def growth():
        model = torch.nn.Linear(2048, 4096)
        model.register_buffer("transposed", torch.ones(2048, 4096).t())
        paceline.save(tmp_path, warm=torch.ones(600, 600).t())
        with open("/proc/self/clear_refs", "w") as peak:
            peak.write("5")
        before = psutil.Process().memory_info().rss
        paceline.save(tmp_path, model=model)
        peaks = [resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before]
        paceline.load(tmp_path, model=model)
        return [*peaks, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before]

    saving_bytes, loading_bytes = ranks.run(growth, ranks=1)[0]
    assert saving_bytes < 16 << 20
    assert loading_bytes < (64 + 16) << 20  # The mapped file counts.
