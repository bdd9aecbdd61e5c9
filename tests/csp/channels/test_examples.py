"""The examples of channels, each run as a script."""

import multiprocessing
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[3] / "examples"


def run(example, output, *arguments):
    multiprocessing.set_start_method("fork", force=True)
    with open(output, "w") as sys.stdout:
        sys.argv = [example, *arguments]
        runpy.run_path(str(EXAMPLES / example), run_name="__main__")
    sys.stdout = sys.__stdout__
    for child in multiprocessing.active_children():
        child.join()
        assert child.exitcode == 0
    return output.read_text()


@pytest.mark.slow
def test_actors_and_a_learner_solve_cartpole(subprocesses, tmp_path):
    output = subprocesses.start(run, "cartpole.py", tmp_path / "output").result()
    assert float(re.search(r"100 new games: (\d+\.\d)", output)[1]) >= 475


def test_the_pipeline_trains_as_one_process_does(subprocesses, tmp_path):
    output = subprocesses.start(run, "pipeline.py", tmp_path / "output", "--steps", "20").result()
    example = runpy.run_path(str(EXAMPLES / "pipeline.py"))
    model = torch.nn.Sequential(*example["stages"]())
    optimizer = torch.optim.SGD(model.parameters(), example["LEARNING_RATE"])
    for points, labels in example["batches"](20):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(points), labels)
        loss.backward()
        optimizer.step()
    assert float(re.search(r"step 20: ([\d.]+)", output)[1]) == pytest.approx(loss.item(), abs=1e-4)
    assert loss < 2.25
