"""`paceline bench startup` runs and reports. Its launchers are slow to start, and have tests of their own."""

import contextlib
import io
from functools import partial

import pytest
from support import ranks

from paceline.bench.cases import startup
from paceline.bench.workers import startup_job
from paceline.errors import Unavailable


def test_a_command_is_timed(report):
    output, [row] = report("startup", "doctor")
    assert row["case"] == "paceline doctor --help" and row["case"] in output
    assert row["seconds"]["Paceline"] > 0 and row["comparisons"] == []


def test_a_job_has_a_row_for_each_milestone_and_one_result():
    def measure(theirs):
        commands = {
            name: partial(startup._run_job, "-c", f"print({result})")
            for name, result in {"Paceline": 1.5, "other": theirs}.items()
        }
        return startup._StartupCase(name="job", commands=commands).measure({}, repetitions=2)

    step, end = measure(1.5)
    assert [row["comparisons"][0]["case"] for row in (step, end)] == [
        "job, to the first step",
        "job, to exit",
    ]
    assert step["seconds"]["other"] < end["seconds"]["other"]
    with pytest.raises(Unavailable, match="different results"):
        measure(1.6)
    with pytest.raises(Unavailable, match="ZeroDivisionError"):
        measure("1 / 0")


def test_the_script_makes_the_same_step_both_ways():
    def printed(is_ours):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            startup_job.step(is_ours)
        return output.getvalue()

    ours, theirs = ranks.run(printed, True), ranks.run(printed, False, backend="gloo")
    assert float(ours[0]) == pytest.approx(float(theirs[0]), abs=1e-4) and ours[1] == theirs[1] == ""
