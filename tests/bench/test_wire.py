"""`paceline bench wire` runs and reports. Each candidate checks that its bytes come back."""

from paceline.bench.cases import wire


def test_wire(report, monkeypatch):
    monkeypatch.setattr(wire, "_REPETITION_SECONDS", 0)
    output, [row] = report("wire", "--bytes", "20480", skip=["rpc", "shm", "ray"])
    assert row["comparisons"][0]["case"] == "tcp, 20 KiB"
    assert {"Paceline grpc", "bare gRPC stream", "multiprocessing.Queue"} <= row["seconds"].keys()
    assert not {"torch RPC", "Paceline shm"} & row["seconds"].keys()
    assert row["speed"]["tcp over bare socket"] > 0 and "tcp over bare socket" in output
