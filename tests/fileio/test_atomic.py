import fcntl
import os
import subprocess
import sys

import pytest

from paceline.fileio.atomic import TEMPORARY_PREFIX, atomic_write, locked


@pytest.fixture
def old_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    return path


def test_the_file_changes_only_when_the_block_ends(old_file):
    with atomic_write(old_file) as temporary:
        temporary.write_text("new")
        assert temporary.name.startswith(TEMPORARY_PREFIX)
        assert old_file.read_text() == "old"
    assert old_file.read_text() == "new"
    assert os.listdir(old_file.parent) == ["file"]


@pytest.mark.parametrize("has_written", [False, True])
def test_an_interrupted_write_leaves_no_trace(old_file, has_written):
    with pytest.raises(KeyboardInterrupt), atomic_write(old_file) as temporary:
        if has_written:
            temporary.write_text("new")
        raise KeyboardInterrupt
    assert old_file.read_text() == "old"
    assert os.listdir(old_file.parent) == ["file"]


@pytest.mark.parametrize("durable", [False, True])
def test_only_a_durable_write_syncs_the_folder_and_after_the_rename(old_file, monkeypatch, durable):
    at_sync = []
    monkeypatch.setattr(os, "fsync", lambda _: at_sync.append(old_file.read_text()))
    with atomic_write(old_file, durable=durable) as temporary:
        temporary.write_text("new")
    assert at_sync == (["new"] if durable else [])


def test_shared_locks_keep_out_an_exclusive_one(tmp_path):
    with locked(tmp_path, fcntl.LOCK_SH) as first, locked(tmp_path, fcntl.LOCK_SH | fcntl.LOCK_NB) as second:
        assert first and second
        with pytest.raises(BlockingIOError), locked(tmp_path, fcntl.LOCK_EX | fcntl.LOCK_NB):
            pass


def test_a_missing_folder_is_not_in_place(tmp_path):
    with locked(tmp_path / "missing", fcntl.LOCK_EX) as is_in_place:
        assert not is_in_place


def test_writing_files_does_not_import_torch():
    code = (
        "import sys, paceline.fileio.atomic, paceline.fileio.checksummed; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
