import pytest

from paceline import PacelineError
from paceline.fileio.damage import reporting_damage


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ValueError("it is too short."), r"^F is corrupt: it is too short\.$"),
        (KeyError("size"), r"^F is corrupt: its header is malformed \(KeyError\('size'\)\)\.$"),
    ],
)
def test_a_failure_is_the_files_fault(error, message):
    with pytest.raises(PacelineError, match=message), reporting_damage("F is corrupt", "its header"):
        raise error


@pytest.mark.parametrize("kind", [OSError, MemoryError, PacelineError])
def test_errors_that_are_not_the_files_fault_pass(kind):
    with pytest.raises(kind, match=r"^why$"), reporting_damage("F is corrupt", "its header"):
        raise kind("why")
