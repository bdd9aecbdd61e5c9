"""Whatever a process does to files under a journal is undone."""

import importlib.util
import os
import shutil
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from support import ranks

import paceline
from paceline.check.journal import FileJournal


def contents(folder):
    def held(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.is_dir() or (path.read_bytes(), path.stat().st_mtime_ns, path.stat().st_mode)

    return {path: held(path) for path in folder.rglob("*")}


def change_everything(folder, copies, has_safetensors):
    FileJournal(copies, exempt=copies).watch()
    os.chdir(folder)
    with open("log", "a") as log:  # Both ranks, at the same time.
        log.write("more")
    paceline.save("checkpoint", step=2)
    if paceline.rank():
        return
    torch.save(torch.ones(1), "weights")
    torch.save(torch.ones(1), f=folder / "new weights")
    torch.jit.trace(torch.nn.Tanh(), torch.ones(1)).save("traced")
    torch.jit.script(torch.nn.Tanh()).save("scripted")
    if has_safetensors:
        from safetensors.torch import save_file

        save_file({"a": torch.ones(1)}, "tensors")
    (folder / "link").write_text("through the link")
    os.remove("link")
    os.symlink("log", "link")
    (folder / "moved" / "inner" / "file").write_text("before the move")
    os.rename("moved", "elsewhere")
    (folder / "elsewhere" / "inner" / "file").write_text("after the move")
    shutil.rmtree("removed")
    os.makedirs("removed/again")
    os.makedirs("kept", exist_ok=True)
    os.replace("first", "second")
    os.truncate("truncated", 1)
    with sqlite3.connect("database") as database:
        database.execute("create table runs (loss)")


def test_every_change_is_undone(tmp_path):
    folder, copies = tmp_path / "user", tmp_path / "run" / "copies"
    copies.mkdir(parents=True)
    names = ["log", "weights", "tensors", "target", "first", "second", "truncated", "traced", "scripted"]
    for name in [*names, "moved/inner/file", "removed/inner/file", "kept/file"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "link").symlink_to("target")
    ranks.run(lambda: paceline.save(folder / "checkpoint", step=1))
    before = contents(folder)
    ranks.run(change_everything, folder, copies, importlib.util.find_spec("safetensors") is not None)
    assert contents(folder) != before
    FileJournal(copies, exempt=copies).undo()
    assert contents(folder) == before


def undone(tmp_path, folder, change, **options):
    """Run `change` in `folder` under a journal, and undo it."""
    copies = tmp_path / "copies"
    copies.mkdir()

    def main():
        FileJournal(copies, exempt=copies).watch()
        os.chdir(folder)
        change()

    ranks.run(main, ranks=1, **options)
    FileJournal(copies, exempt=copies).undo()


def make_files(folder, names):
    """Files that only their contents tell apart."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name.ljust(20))
        os.utime(folder / name, (1, 1))
    return contents(folder)


def test_links_and_rotated_checkpoints_destroy_nothing(tmp_path):
    def change():
        for name in ("best", "last"):
            os.remove(name)
            os.link("epoch", name)
        os.replace("newer", "older")
        os.mkdir("latest")
        Path("latest/weights").touch()
        os.rename("latest", "finished")
        os.symlink("earlier", "latest")
        os.remove("emptied/inner/file")
        os.removedirs("emptied/inner")  # It tries to remove the working folder's other folders too.

    folder = tmp_path / "user"
    names = [
        "best",
        "last",
        "epoch",
        "newer",
        "older",
        "earlier/weights",
        "emptied/inner/file",
        "emptied/file",
    ]
    before = make_files(folder, names)
    inode = (folder / "emptied/file").stat().st_ino
    undone(tmp_path, folder, change)
    assert contents(folder) == before
    assert (folder / "emptied/file").stat().st_ino == inode


def test_what_another_program_puts_in_a_new_folder_stays(tmp_path):
    def change():
        os.makedirs("backup/empty")
        Path("backup/log").touch()
        subprocess.run(["mv", "precious", "backup"], check=True)

    folder = tmp_path / "user"
    make_files(folder, ["precious"])
    undone(tmp_path, folder, change)
    assert set(contents(folder)) == {folder / "backup", folder / "backup/precious"}


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm")
def test_files_in_memory_and_beside_a_cache_are_restored(tmp_path):
    def change():
        Path("best").write_text("overwritten")
        Path("hub/download").touch()

    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        before = make_files(Path(name), ["best", "hub/model"])
        undone(tmp_path, name, change, env={"HF_HOME": name, "TRITON_CACHE_DIR": name})
        Path(name, "hub/download").unlink()
        assert contents(Path(name)) == before
