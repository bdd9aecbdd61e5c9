"""What all benchmarks share: interleaved timing, ratios, the registry and worker processes."""

import os
import subprocess
import sys

import pytest

from paceline.bench.harness.case import Ratio
from paceline.bench.harness.columns import Printout, column
from paceline.bench.harness.pool import Candidate
from paceline.bench.harness.registry import Registry
from paceline.bench.harness.timing import Timing, interleave
from paceline.errors import Unavailable


def test_the_fastest_peer_that_ran_is_the_one_compared():
    timings = {"ours": Timing([1, 1]), "slow": Timing([9, 9]), "fast": Timing([3, 3])}
    assert Ratio("a", "ours", ["slow", "fast", "absent"]).comparisons(timings) == [
        {"case": "a", "peer": "fast", "speed": 3}
    ]
    assert Ratio("a", "ours", ["absent"]).comparisons(timings) == []
    assert Ratio("a", "absent", ["fast"]).comparisons(timings) == []


def test_repetitions_alternate_and_ratios_pair_them():
    runs = []
    timers = {name: lambda calls, name=name: runs.append((name, calls)) or 0.01 for name in "ab"}
    interleave(timers, repetitions=2, seconds=0.05)
    assert runs[-4:] == [("a", 5), ("b", 5), ("b", 5), ("a", 5)]
    assert Timing([1, 10, 2]).speed_over(Timing([3, 30, 100])) == pytest.approx(3)


def test_a_column_without_figures_is_left_out():
    printout = Printout("", [column(name, "seconds", name) for name in "abc"])
    rows = [{"seconds": {"a": 1, "c": 2}}, {"seconds": {"a": 3}}]
    assert printout.cells(rows) == [("a", "c"), ("1", "2"), ("3", "")]
    assert printout._replace(transposed=True).cells(rows) == [("a", "1", "3"), ("c", "2", "")]


def test_a_name_is_registered_once():
    registry = Registry("a.package")
    registry.add("name", 1)
    with pytest.raises(ValueError, match="registers 'name' twice"):
        registry.add("name", 2)


def test_listing_the_benchmarks_loads_no_large_library():
    script = """if True:
        import sys
        from paceline.cli import main
        main(["bench", "--help"], standalone_mode=False)
        assert not {"torch", "numpy", "numba", "rich"} & sys.modules.keys()
    """
    assert "collectives" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_every_rank_answers_and_a_failure_brings_its_traceback():
    with Candidate("builtins:dict", args=({"key": 7},), ranks=2).start() as pool:
        assert pool.call("get", "key") == [7, 7]
        with pytest.raises(Unavailable, match="KeyError: 'absent'"):
            pool.call("pop", "absent")


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        (Candidate("builtins:absent"), "has no attribute 'absent'"),
        (Candidate("os:_exit", args=(1,)), "one of its processes died"),
        (Candidate("builtins:dict", environment={"PYTHONHOME": os.devnull}), "did not start"),
        (Candidate("builtins:dict", python="/absent/python"), "is not installed"),
    ],
)
def test_a_candidate_that_cannot_start_says_why(candidate, message):
    with pytest.raises(Unavailable, match=message), candidate.start():
        pass
