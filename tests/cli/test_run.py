"""The options of `paceline run`. tests/launcher/ has what it does."""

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
