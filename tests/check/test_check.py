"""`paceline check` from end to end, on a script that commits each kind of fault on request."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.waiting import eventually

from paceline.cli import main

SCRIPT = Path(__file__).with_name("script.py")


@pytest.fixture
def temporary(tmp_path_factory, monkeypatch):
    """The check's temporary folder. A `DataLoader` hangs if its socket's path there is too long."""
    folder = tmp_path_factory.mktemp("tmp")
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.fixture
def project(tmp_path, temporary):
    """A folder with files that the script replaces and removes. Afterwards they and no others are there."""
    folder = tmp_path / "project"
    (folder / "old").mkdir(parents=True)
    files = {folder / "best.pt": b"precious", folder / "old" / "log": b"too"}
    for path, contents in files.items():
        path.write_bytes(contents)
    yield folder
    assert set(folder.rglob("*")) == {*files, folder / "old"}
    assert {path: path.read_bytes() for path in files} == files
    assert not list(temporary.glob("paceline-check-*"))
    eventually(lambda: not processes_in(folder))


def processes_in(folder):
    return [link for link in Path("/proc").glob("[0-9]*/cwd") if os.path.realpath(link) == str(folder)]


def start(project, *arguments):
    command = [sys.executable, "-m", "paceline", "check", *map(str, arguments)]
    return subprocess.Popen(command, cwd=project, stdout=subprocess.PIPE, text=True)


def check(project, *arguments):
    with start(project, *arguments) as process:
        return process.communicate(timeout=600)[0], process.returncode


@pytest.mark.slow
def test_nothing_differs_in_spite_of_draws_timings_fillers_and_checkpoints(project):
    output, status = check(project, "-n", 3, "--steps", 10, SCRIPT, "none")
    assert status == 0, output
    assert "Nothing differs between 1 worker and 3 workers (batches: 20, steps: 10," in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "status", "texts"),
    [
        (
            "batch",
            1,
            ["In batch 1, batch[0] differs", "executor.batches(loader)", "The loss of step 1 differs"],
        ),
        ("lr", 1, ["lr of parameter group 0 at step 1 differs", "0.001", "0.002"]),
        ("loss", 1, ["The loss of step 1 differs", "script.py:", "joint = executor.step("]),
        ("gradient", 1, ["The gradient of ", "at step 1 differs", "100% away"]),
        ("buffer", 1, ["The buffer seen after step 1 differs", "1 worker:  12\n", "exact=False"]),
        ("printed", 1, ["A printed number", "logging.info(", "epoch 0: total"]),
        ("draw", 1, ["by design", "torch.randn(4, len(x))"]),
        ("unseeded", 1, ["does not repeat itself"]),
        ("crash", 3, ["The run on 2 workers failed", "KeyError: 'only on rank 1'"]),
        ("refusal", 3, ["The run on 2 workers was refused", "MismatchError"]),
    ],
)
def test_each_kind_of_difference_is_named(project, fault, status, texts):
    output, returned = check(project, "--steps", 3, SCRIPT, fault)
    assert returned == status and all(text in output for text in texts), output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("print('no executor')", "Nothing was compared"),
        ("import argparse; argparse.ArgumentParser().parse_args()", "unrecognized arguments: -n 7"),
    ],
)
def test_a_script_that_does_not_train_is_no_success(project, source, text):
    (project.parent / "other.py").write_text(source)
    output, status = check(project, project.parent / "other.py", "-n", 7)
    assert status == 3 and text in output


@pytest.mark.slow
def test_files_are_restored_after_a_signal(project):
    with start(project, "--steps", 10_000, SCRIPT, "none") as process:
        eventually(lambda: (project / "resume").exists(), 120)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 128 + signal.SIGTERM


@pytest.mark.parametrize("arguments", [["-n", "1", __file__], ["--steps", "0", __file__], ["missing.py"]])
def test_a_bad_command_line_is_refused(arguments):
    assert CliRunner().invoke(main, ["check", *arguments]).exit_code == 2
