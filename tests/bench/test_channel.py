"""`paceline bench channel` runs and reports. Each candidate checks that its bytes come back."""

import json

import pytest
from click.testing import CliRunner

from paceline.bench.cases import channel, wire
from paceline.cli import main


@pytest.mark.slow
def test_between_threads(tmp_path):
    arguments = ["bench", "channel", "threads", "--turns", "2", "--json", tmp_path / "out"]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0, result.output
    rows = json.loads((tmp_path / "out").read_text())["rows"]
    assert len(rows) == 4 and all(row["seconds"].keys() == {"Channel", "queue.Queue"} for row in rows)


@pytest.mark.slow
def test_each_candidate_between_processes_gets_its_bytes_back(report, monkeypatch):
    monkeypatch.setattr(wire, "_REPETITION_SECONDS", 0)
    output, [row] = report("channel", "processes", "--bytes", "200000")
    assert row["seconds"].keys() == channel._CANDIDATES.keys() and min(row["seconds"].values()) > 0
    assert row["speed"]["owned over Pipe"] > 0 and "Channel, borrowed" in output
