"""Joining a job, and `paceline.once`."""

import subprocess
import sys
import threading

import pytest
import torch.distributed as dist
from support import ranks

import paceline


@pytest.mark.slow
def test_plain_python_is_a_job_of_one():
    program = "import paceline; print(paceline.rank(), paceline.world_size(), paceline.once(sum, [1, 2]))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "0 1 3\n"


def test_an_existing_group_is_adopted():
    def main():
        paceline.init()
        return dist.get_backend(), paceline.rank(), paceline.world_size(), paceline.shared_empty((2, 3)).shape

    assert ranks.run(main, backend="gloo") == [("gloo", 0, 2, (2, 3)), ("gloo", 1, 2, (2, 3))]


def test_once_runs_on_rank_0_and_all_get_its_result(tmp_path):
    def write():
        with (tmp_path / "log").open("a") as log:
            log.write(f"rank {paceline.rank()}")
        return {"written": True}

    results = ranks.run(lambda: (paceline.once(write), (tmp_path / "log").read_text()), ranks=3)
    assert results == [({"written": True}, "rank 0")] * 3


@pytest.mark.parametrize(
    ("fn", "kind"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: threading.Lock(), TypeError)]
)
def test_a_failure_in_once_reaches_every_rank(fn, kind):
    first, second = ranks.outcomes(lambda: paceline.once(fn))
    assert isinstance(first, kind) and isinstance(second, paceline.PeerError) and kind.__name__ in str(second)


def test_every_public_name_loads():
    plain = {name for name in paceline.__all__ if not callable(getattr(paceline, name))}
    assert plain == {"CLOSED", "k8s", "kvstore"}
