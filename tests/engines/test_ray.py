"""A real Ray cluster of two nodes. One driver runs every case, and each test checks one."""

import importlib.util
import json
from pathlib import Path

import pytest
from support.regression import TRAINING, assert_one_process_result
from support.sandbox import sandbox

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def seen():
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs the ray extra")
    with sandbox() as box:
        box.write("training.txt", TRAINING)
        settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": str(box.folder)}
        driver = box.start(
            "python", Path(__file__).with_name("ray_driver.py"), env=settings, log="driver.log"
        )

        def seen(case):
            path = box.folder / f"{case}.json"
            box.eventually(lambda: path.exists() or driver.poll() is not None, 240)
            assert path.exists(), (box.folder / "driver.log").read_text()
            return json.loads(path.read_text())

        yield seen


@pytest.mark.parametrize(("case", "size"), [("train", 2), ("launch", 3)])
def test_a_job_trains_as_one_process_with_a_common_seed_and_its_server(seen, case, size):
    ranks = seen(case)
    assert [rank["rank"] for rank in ranks] == list(range(size))
    for rank in ranks:
        assert_one_process_result(rank["weights"])
        assert rank["draws"] == ranks[0]["draws"]
        assert rank["sum"] == [size * (size + 1) / 2] and rank["pushes_at_server"] == size


def test_launch_spans_nodes_and_keeps_a_nodes_ranks_together(seen):
    assert [rank["local"] for rank in seen("launch")] in (["0/2", "1/2", "0/1"], ["0/1", "0/2", "1/2"])
    assert len({rank["hash"] for rank in seen("launch")}) == 1


def test_workers_share_their_drivers_secret_where_they_can_read_it_and_it_never_travels(seen):
    at_home, elsewhere, drivers = seen("secrets")
    assert at_home == "" and len(elsewhere) == 64 and elsewhere != drivers


def test_a_failure_comes_with_its_rank_and_traceback(seen):
    kind, rank, message = seen("raises")
    assert (kind, rank) == ("PeerError", 1)
    assert "in raises" in message and "KeyError: 'lost key'" in message and "paceline/launcher" not in message


def test_a_killed_worker_is_named(seen):
    kind, rank, message = seen("dies")
    assert (kind, rank) == ("PeerError", 1) and message.startswith("rank 1 died")


def test_a_worker_that_returns_early_does_not_leave_others_waiting(seen):
    kind, rank, message = seen("leaves")
    assert (kind, rank) == ("PeerError", 1) and message.startswith("rank 0 failed")


def test_a_killed_server_ends_the_job(seen):
    kind, _, message = seen("server dies")
    assert kind == "PeerError" and message.startswith("server 0 at 127.0.0.1:")


def test_launch_needs_a_cluster_with_room_and_gives_it_back(seen):
    assert seen("unconnected")[0] == "PacelineError" and "ray.init()" in seen("unconnected")[2]
    assert seen("no room")[0] == "WaitTimeout" and "2 workers" in seen("no room")[2]
    assert seen("free CPUs") == 3
