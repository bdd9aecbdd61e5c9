"""`paceline bench train` runs and reports, and times all candidates on the same warm steps."""

import contextlib
import io
import math

import pytest
import torch
from rich.console import Console

from paceline._torch import compilation
from paceline.bench.cases import train, train_candidates
from paceline.bench.cases.train_candidates import COMPILED, DDP, OURS, SINGLE, TrainingJob
from paceline.bench.harness import fma_peak
from paceline.bench.harness.pool import Candidate
from paceline.bench.harness.runner import Runner
from paceline.bench.workers.train import _with_dynamic_length
from paceline.bench.workers.train_config import StepMode
from paceline.errors import Unavailable


class Scripted:
    """A pool of workers whose steps take the given times, and then the last of them."""

    def __init__(self, *seconds):
        self.seconds = list(seconds)
        self.steps = []

    def time(self, _mode, steps):
        self.steps.append(steps)
        return self.seconds.pop(0) if len(self.seconds) > 1 else self.seconds[0]

    def call(self, _method):
        pass


@pytest.mark.slow
def test_a_full_run(report):
    output, rows = report(
        "train", "small-mlp", "--seconds", "0", skip=["compiled", "kernels", "backend", "server"]
    )
    assert [row["contender"] for row in rows] == [OURS, DDP, SINGLE]
    assert rows[1]["over_ddp"] == 1 and all(row["seconds"] > 0 for row in rows) and "peak MiB" in output
    assert {"case": "small-mlp", "peer": DDP, "speed": rows[0]["over_ddp"]} in rows[0]["comparisons"]
    assert rows[0]["comparisons"][0]["speed"] == rows[0]["over_fastest"] <= rows[0]["over_ddp"]
    assert rows[1]["comparisons"] == rows[2]["comparisons"] == []


def test_a_brief_run(report):
    output, rows = report("train", "small-mlp", "--brief", "--steps", "3", skip=["compiled"])
    assert [(row["contender"], row["steps"]) for row in rows] == [(OURS, 3), (DDP, 3), (SINGLE, 3)]
    assert all(0 < row["of_peak"] < 1 and "memory" not in row for row in rows)
    assert f"{fma_peak.VECTOR_BITS}-bit vectors" in output


def test_only_padded_workloads_have_rows_about_lengths():
    by_layer = ["batch_norm", "channels_last"]  # These rows are dropped later, for a model without the layer.
    assert train_candidates.choose("llama", True, by_layer) == [OURS, DDP, COMPILED, SINGLE]
    padded = train_candidates.choose("distilbert", True, [*by_layer, "compiled", "one process"])
    assert padded == [OURS, "Paceline, cost=False", DDP, "DDP + Gloo, grouped by length"]


def test_all_take_the_same_steps_and_none_is_timed_while_it_compiles():
    fast, compiled = Scripted(0.01), Scripted(math.inf, 3)
    numbers = train.StepSchedule(repetitions=2, seconds=0.3, steps=None).step_numbers(0.1)
    jobs = {OURS: TrainingJob(fast), COMPILED: TrainingJob(compiled)}
    timings = train._TrainCase(name="gpt", jobs=jobs, step_numbers=numbers).time({}, repetitions=2)
    assert fast.steps == compiled.steps[1:] == [range(10, 13), range(13, 16)]
    assert timings[COMPILED].samples == [3, 3]


@pytest.mark.parametrize(
    ("seconds", "steps"), [((0.01,), 10), ((0.8,), 4), ((30,), 2), ((30, 0.01), 10), ((1, math.inf, 30), 3)]
)
def test_slow_models_warm_up_in_fewer_steps(seconds, steps):
    pool = Scripted(*seconds)
    TrainingJob(pool).warm_up(StepMode())
    assert len(pool.steps) == steps


def test_a_candidate_that_fails_is_left_out_and_the_others_of_its_setup_run(monkeypatch):
    class Failing(Scripted):
        def time(self, mode, steps):
            if mode.compiled:
                raise Unavailable("no compiler")
            return 1

    output = io.StringIO()
    runner = Runner(Console(file=output), repetitions=2)
    monkeypatch.setattr(Candidate, "start", lambda _: contextlib.nullcontext(Failing()))
    with train_candidates.start(runner, [DDP, COMPILED], "gpt", workers=2, share_jobs=True) as jobs:
        assert list(jobs) == [DDP]
    assert output.getvalue().splitlines() == [f"{COMPILED} cannot run gpt: no compiler"]


def test_compilations_are_counted_and_padded_lengths_need_only_one():
    double = torch.compile(lambda batch: batch["ids"] * 2, backend="eager")
    before = compilation.compiled_graphs()
    for length in (5, 9):
        double(_with_dynamic_length({"ids": torch.ones(3, length)}))
        assert compilation.compiled_graphs() == before + 1
