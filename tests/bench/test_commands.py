"""The benchmarks run and report. How fast anything is, is not for a test to say."""

import pytest

from paceline import gpu
from paceline.bench.cases import checkpoint, collectives
from paceline.bench.harness.timing import Timing
from paceline.bench.workers import gpu as gpu_worker


def test_collectives(report, monkeypatch):
    monkeypatch.setattr(collectives, "_REPETITION_SECONDS", 0)
    output, rows = report("collectives", "--bytes", "20000", "--odd", "--dtype", "bfloat16")
    assert [row["operation"] for row in rows] == list(collectives.OPERATIONS) and "over Gloo" in output
    assert {"Paceline", "shared_empty", "Gloo", "memcpy"} <= rows[0]["seconds"].keys()
    assert rows[0]["comparisons"] == [
        {"case": "all_reduce, 20,002 B", "peer": "Gloo", "speed": rows[0]["over_Gloo"]}
    ]


@pytest.mark.slow
def test_checkpoint(report, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_REPETITION_SECONDS", 0)
    output, rows = report("checkpoint", "small", "-n", "1", "--dir", tmp_path, "--plot", tmp_path / "out.svg")
    assert [row["call"] for row in rows] == ["save", "load"] and "over torch" in output
    assert ">load, 16 tensors of 62,500 bytes over torch<" in (tmp_path / "out.svg").read_text()


@pytest.mark.slow
def test_program(report):
    output, rows = report("program", "chain", "--seconds", "0")
    assert len(rows) == 3 and all(row["speed"]["eager"] > 0 and row["model"] in output for row in rows)


def test_gpu_reports_each_case_against_its_peer(report, monkeypatch):
    timings = {"Paceline": Timing([0.001, 0.001]), "the peer": Timing([0.003, 0.003])}
    monkeypatch.setattr(gpu, "count", lambda: 1)
    monkeypatch.setattr(gpu_worker, "describe_machine", lambda: "a stand-in")
    for name in ("time_training", "time_cuda_graph", "time_pushes", "time_compression"):
        monkeypatch.setattr(gpu_worker, name, lambda *_: timings)
    output, rows = report("gpu", "gpt")
    assert [row["target"] for row in rows] == [1, 2, 2, 3] and output.count("3.00x") == 4
    assert rows[0]["comparisons"] == [{"case": "a step of gpt", "peer": "the peer", "speed": 3.0}]
