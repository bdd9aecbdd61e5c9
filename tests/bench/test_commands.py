"""The benchmarks run and report. How fast anything is, is not for a test to say."""

import pytest

from paceline.bench.cases import checkpoint, collectives
from paceline.bench.harness.pool import Timing, interleave, versus
from paceline.bench.models import MODELS, PRETRAINED
from paceline.cli.bench import MODELS as FIRST_MODELS
from paceline.cli.bench import MORE_MODELS, OPERATIONS


def test_collectives(report, monkeypatch):
    monkeypatch.setattr(collectives, "_TURN_SECONDS", 0)
    output, rows = report("collectives", "--bytes", "20000", "--odd", "--dtype", "bfloat16")
    assert [row["operation"] for row in rows] == list(OPERATIONS) and "over Gloo" in output
    assert {"Paceline", "shared_empty", "Gloo", "memcpy"} <= rows[0]["seconds"].keys()
    assert rows[0]["comparisons"] == [
        {"case": "all_reduce, 20,002 B", "peer": "Gloo", "speed": rows[0]["over_Gloo"]}
    ]


def test_checkpoint(report, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_TURN_SECONDS", 0)
    output, rows = report("checkpoint", "small", "-n", "1", "--dir", tmp_path, "--plot", tmp_path / "out.svg")
    assert [row["call"] for row in rows] == ["save", "load"] and "over torch" in output
    assert ">load, 16 tensors of 62,500 bytes over torch<" in (tmp_path / "out.svg").read_text()


def test_the_fastest_peer_that_raced_is_the_one_compared():
    timings = {"ours": Timing([1, 1]), "slow": Timing([9, 9]), "fast": Timing([3, 3])}
    assert versus("a", timings, "ours", "slow", "fast", "absent") == [
        {"case": "a", "peer": "fast", "speed": 3}
    ]
    assert versus("a", timings, "ours", "absent") == versus("a", timings, "absent", "fast") == []


def test_every_model_can_be_named():
    assert {*FIRST_MODELS, *MORE_MODELS, "tiny"} == {*MODELS, *PRETRAINED}


def test_turns_alternate_and_ratios_pair_them():
    calls = []
    timers = {name: lambda repeats, name=name: calls.append((name, repeats)) or 0.01 for name in "ab"}
    interleave(timers, turns=2, seconds=0.05)
    assert calls[-4:] == [("a", 5), ("b", 5), ("b", 5), ("a", 5)]
    assert Timing([1, 10, 2]).speed_over(Timing([3, 30, 100])) == pytest.approx(3)
