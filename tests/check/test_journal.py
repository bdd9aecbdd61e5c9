"""Whatever a process does to files under a journal is undone."""

import importlib.util
import os
import shutil
import sqlite3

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
    names = ["log", "weights", "tensors", "target", "first", "second", "truncated"]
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
