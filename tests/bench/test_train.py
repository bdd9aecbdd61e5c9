import contextlib
import math
from types import SimpleNamespace

import pytest
import torch

from paceline.bench.cases import train, train_candidates
from paceline.bench.cases.train_candidates import COMPILED, DDP, ONE, OURS, Trainer
from paceline.bench.harness import fma_peak
from paceline.bench.workers import train as train_player
from paceline.bench.workers.train import Mode


class Scripted:
    """A contender whose steps take the given times, and then the last of them."""

    def __init__(self, *seconds):
        self.seconds, self.steps = list(seconds), []

    def time(self, _mode, steps):
        self.steps.append(steps)
        return self.seconds.pop(0) if len(self.seconds) > 1 else self.seconds[0]

    def ask(self, _method):
        pass


def test_a_full_run(report):
    output, rows = report(
        "train", "small-mlp", "--seconds", "0", skip=["compiled", "kernels", "backend", "server"]
    )
    assert [row["contender"] for row in rows] == [OURS, DDP, ONE]
    assert rows[1]["over_ddp"] == 1 and all(row["seconds"] > 0 for row in rows) and "peak MiB" in output
    assert {"case": "small-mlp", "peer": DDP, "speed": rows[0]["over_ddp"]} in rows[0]["comparisons"]
    assert rows[0]["comparisons"][0]["speed"] == rows[0]["over_fastest"] <= rows[0]["over_ddp"]
    assert rows[1]["comparisons"] == rows[2]["comparisons"] == []


def test_a_brief_run(report):
    output, rows = report("train", "small-mlp", "--brief", "--steps", "3", skip=["compiled"])
    assert [(row["contender"], row["steps"]) for row in rows] == [(OURS, 3), (DDP, 3), (ONE, 3)]
    assert all(0 < row["of_peak"] < 1 and "memory" not in row for row in rows)
    assert f"{fma_peak.VECTOR_BITS}-bit vectors" in output


def test_only_padded_workloads_have_rows_about_lengths():
    by_layer = ["batch_norm", "channels_last"]  # These rows are dropped later, for a model without the layer.
    assert train_candidates.chosen("llama", True, by_layer) == [OURS, DDP, COMPILED, ONE]
    padded = train_candidates.chosen("distilbert", True, [*by_layer, "compiled", "one process"])
    assert padded == [OURS, "Paceline, cost=False", DDP, "DDP + Gloo, grouped by length"]


def test_all_take_the_same_steps_and_none_is_timed_while_it_compiles():
    fast, compiled = Scripted(0.01), Scripted(math.inf, 3)
    turns = train.Schedule(2, 0.3, None).steps_of_turns(0.1)
    timings = train._time({OURS: Trainer(fast), COMPILED: Trainer(compiled)}, turns)
    assert fast.steps == compiled.steps[1:] == [range(10, 13), range(13, 16)]
    assert timings[COMPILED].turns == [3, 3]


@pytest.mark.parametrize(
    ("seconds", "steps"), [((0.01,), 10), ((0.8,), 4), ((30,), 2), ((30, 0.01), 10), ((1, math.inf, 30), 3)]
)
def test_slow_models_warm_up_in_fewer_steps(seconds, steps):
    contender = Scripted(*seconds)
    Trainer(contender).warm_up(Mode())
    assert len(contender.steps) == steps


def test_an_entry_that_fails_is_left_out_and_the_others_of_its_way_run(monkeypatch):
    class Failing(Scripted):
        def time(self, mode, steps):
            if mode.compiled:
                raise train_candidates.Unavailable("no compiler")
            return 1

    lines = []
    console = SimpleNamespace(print=lambda line, markup: lines.append(line))
    monkeypatch.setattr(train_candidates, "Contender", lambda *_: contextlib.nullcontext(Failing()))
    with train_candidates.started([DDP, COMPILED], "gpt", 2, True, console) as trainers:
        assert list(trainers) == [DDP]
    assert lines == [f"{COMPILED} cannot run gpt: no compiler"]


def test_compilations_are_counted_and_padded_lengths_need_only_one():
    double = torch.compile(lambda batch: batch["ids"] * 2, backend="eager")
    before = train_player._compiled_graphs()
    for length in (5, 9):
        double(train_player._with_dynamic_length({"ids": torch.ones(3, length)}))
        assert train_player._compiled_graphs() == before + 1
