"""`paceline bench store` runs and reports. Its players check their results against NumPy."""

from paceline.bench.cases import store
from paceline.bench.harness.pool import Timing
from paceline.bench.workers.store.base import resnet_50, size


def test_every_case_runs(report, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "resnet_50", lambda: resnet_50()[:30])
    monkeypatch.setattr(store, "_TABLE_HEIGHT", 1000)
    monkeypatch.setattr(store, "_TURN_SECONDS", 0.001)
    output, rows = report(
        "store", "--bytes=1000", "--rows=10", "--dir", tmp_path, skip=["shm", "tcp", "grpc"]
    )
    assert [row["case"] for row in rows] == ["1,000 B", "10 rows", "ResNet-50", "as one tensor", "memory"]
    assert rows[2]["cost_over_one"]["Paceline durable"] > 0 and "161 over 1" in output


def test_resnet_50_has_its_published_size():
    assert (len(resnet_50()), size(resnet_50())) == (161, 25_557_032)


def test_each_carrier_meets_the_fastest_mxnet_that_could_stand_in_for_it():
    seconds = {"Paceline shm": 1, "Paceline tcp": 2, "MXNet": 12, "MXNet tuned": 8, "MXNet tuned, ipc": 6}
    row = store._row("case", {name: Timing([each] * 2) for name, each in seconds.items()})
    assert row["over_mxnet"] == {"Paceline shm": 6, "Paceline tcp": 4}
    assert [each["peer"] for each in row["comparisons"]] == ["MXNet tuned, ipc", "MXNet tuned"]
