"""`paceline bench wire` runs and reports. Each contender checks that its bytes come back."""

import json

from click.testing import CliRunner

from paceline.cli import main


def test_wire(tmp_path):
    options = [
        "--bytes",
        "20000",
        "--turns",
        "2",
        "--skip",
        "rpc",
        "--skip",
        "shm",
        "--json",
        tmp_path / "out.json",
    ]
    result = CliRunner().invoke(main, ["bench", "wire", *options])
    assert result.exit_code == 0, result.output
    [row] = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert {"Paceline grpc", "bare gRPC stream", "multiprocessing.Queue"} <= row["seconds"].keys()
    assert not {"torch RPC", "Paceline shm"} & row["seconds"].keys()
    assert row["speed"]["tcp over bare socket"] > 0 and "tcp over bare socket" in result.output
