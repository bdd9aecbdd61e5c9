"""The benchmarks run and report. How fast anything is, is not for a test to say."""

import json

import pytest
from click.testing import CliRunner

from paceline.bench.contest import Timing, interleave
from paceline.bench.models import MODELS
from paceline.cli import main
from paceline.cli.bench import MODELS as FIRST_MODELS
from paceline.cli.bench import MORE_MODELS, OPERATIONS


def report(tmp_path, *arguments):
    result = CliRunner().invoke(main, ["bench", *arguments, "--turns", "2", "--json", tmp_path / "out.json"])
    assert result.exit_code == 0, result.output
    return result.output, json.loads((tmp_path / "out.json").read_text())["rows"]


def test_train(tmp_path):
    skipped = [option for word in ("compiled", "kernels", "backend", "server") for option in ("--skip", word)]
    output, rows = report(tmp_path, "train", "small-mlp", "--seconds", "0.01", *skipped)
    assert [row["contender"] for row in rows] == ["Paceline", "DDP + Gloo", "one process, all cores"]
    assert rows[1]["over_ddp"] == 1 and all(row["seconds"] > 0 for row in rows) and "peak MiB" in output


def test_collectives(tmp_path):
    output, rows = report(tmp_path, "collectives", "--bytes", "20000", "--odd", "--dtype", "bfloat16")
    assert [row["operation"] for row in rows] == list(OPERATIONS) and "over Gloo" in output
    assert {"Paceline", "shared_empty", "Gloo", "memcpy"} <= rows[0]["seconds"].keys()


def test_checkpoint(tmp_path):
    output, rows = report(tmp_path, "checkpoint", "small", "-n", "1", "--dir", tmp_path)
    assert [row["call"] for row in rows] == ["save", "load"] and "over torch" in output
    assert [file.name for file in tmp_path.iterdir()] == ["out.json"]


def test_every_model_can_be_named():
    assert {*FIRST_MODELS, *MORE_MODELS, "tiny"} == MODELS.keys()


def test_turns_alternate_and_ratios_pair_them():
    calls = []
    timers = {name: lambda repeats, name=name: calls.append((name, repeats)) or 0.01 for name in "ab"}
    interleave(timers, turns=2, seconds=0.05)
    assert calls[-4:] == [("a", 5), ("b", 5), ("b", 5), ("a", 5)]
    assert Timing([1, 10, 2]).speed_over(Timing([3, 30, 100])) == pytest.approx(3)
