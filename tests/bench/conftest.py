import json

import pytest
from bench import forked
from click.testing import CliRunner

from paceline.bench.harness import pool
from paceline.cli import main


@pytest.fixture
def forked_workers(monkeypatch):
    """Forks the workers. `paceline bench channel threads` is tested without this, on a new interpreter."""
    monkeypatch.setattr(pool, "_spawn", forked.spawn)


@pytest.fixture
def report(tmp_path, forked_workers):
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
