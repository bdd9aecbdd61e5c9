"""`paceline bench store` runs and reports. Its workers check their results against NumPy."""

import pytest

from paceline.bench.cases import store
from paceline.bench.harness.timing import Timing
from paceline.bench.models.shapes import numel, resnet_50


@pytest.mark.slow
def test_every_case_runs(report, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "resnet_50", lambda: resnet_50()[:30])
    monkeypatch.setattr(store, "_SPARSE_HEIGHT", 1000)
    monkeypatch.setattr(store, "_REPETITION_SECONDS", 0.001)
    output, rows = report(
        "store", "--bytes=1000", "--rows=10", "--dir", tmp_path, skip=["shm", "tcp", "grpc"]
    )
    assert [row["case"] for row in rows] == ["1,000 B", "10 rows", "ResNet-50", "as one tensor", "memory"]
    assert rows[2]["cost_over_one"]["Paceline durable"] > 0 and "161 over 1" in output


def test_resnet_50_has_its_published_size():
    assert (len(resnet_50()), numel(resnet_50())) == (161, 25_557_032)


def test_each_transport_meets_the_fastest_mxnet_that_could_stand_in_for_it():
    seconds = {"Paceline shm": 1, "Paceline tcp": 2, "MXNet": 12, "MXNet tuned": 8, "MXNet tuned, ipc": 6}
    timings = {name: Timing([each] * 2) for name, each in seconds.items()}
    row = store._case("case", workload=None).row(timings)
    assert row["over_mxnet"] == {"Paceline shm": 6, "Paceline tcp": 4}
    assert [each["peer"] for each in row["comparisons"]] == ["MXNet tuned, ipc", "MXNet tuned"]
