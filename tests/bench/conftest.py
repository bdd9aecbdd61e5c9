import json

import pytest
from bench import forked
from click.testing import CliRunner

from paceline.bench.harness.pool import Contender
from paceline.cli import main


@pytest.fixture
def quick_contenders(monkeypatch):
    """`paceline bench channel threads` is tested with a real interpreter."""
    monkeypatch.setattr(Contender, "_spawn", forked.spawn)


@pytest.fixture
def report(tmp_path, quick_contenders):
    """Runs a benchmark, and gives what it printed and its rows. It must leave nothing but its JSON."""

    def run(*arguments, skip=()):
        options = ["--turns", "2", "--json", tmp_path / "out.json", *(f"--skip={word}" for word in skip)]
        result = CliRunner().invoke(main, ["bench", *arguments, *options], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        assert {file.name for file in tmp_path.iterdir()} <= {"out.json", "out.svg"}
        written = json.loads((tmp_path / "out.json").read_text())
        assert (written["version"], written["benchmark"]) == (1, arguments[0])
        assert written["machine"]["cores"] >= 1 and written["versions"]["torch"].startswith("2.")
        return result.output, written["rows"]

    return run
