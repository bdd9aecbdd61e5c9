"""The options of `paceline run`. tests/launcher/ has what it does."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

from paceline.cli import main


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (["--nnodes", "3:2"], "is not N or MIN:MAX"),
        (["--nnodes", "2"], "need --rdzv-endpoint"),
        (["--rdzv-endpoint", "localhost:0"], "is not HOST or HOST:PORT"),
        (["--rdzv-conf", "timeout=5"], "takes join_timeout and last_call_timeout"),
        (["--node-rank", "1"], "no host 1 among 1"),
    ],
)
def test_a_bad_option_is_refused(options, text):
    result = CliRunner().invoke(main, ["run", *options, __file__])
    assert result.exit_code == 2 and text in result.output


@pytest.mark.slow
def test_a_script_that_leaves_its_executor_open_ends_silently(tmp_path):
    script = tmp_path / "open.py"
    script.write_text(
        "import paceline, torch\n"
        "model = torch.nn.Linear(2, 2)\n"
        "executor = paceline.ParallelExecutor(model, torch.optim.SGD(model.parameters(), 0.1))\n"
    )
    command = [sys.executable, "-m", "paceline", "run", "-n", "2", script]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""
