"""The examples of channels, and their benchmark, each run as a script."""

import json
import multiprocessing
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from paceline.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"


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


def test_actors_and_a_learner_solve_cartpole(elsewhere, tmp_path):
    output = elsewhere.start(run, "cartpole.py", tmp_path / "output").result()
    assert float(re.search(r"100 new games: (\d+\.\d)", output)[1]) >= 475


def test_the_pipeline_trains_as_one_process_does(elsewhere, tmp_path):
    output = elsewhere.start(run, "pipeline.py", tmp_path / "output", "--steps", "20").result()
    example = runpy.run_path(str(EXAMPLES / "pipeline.py"))
    model = torch.nn.Sequential(*example["stages"]())
    optimizer = torch.optim.SGD(model.parameters(), example["LEARNING_RATE"])
    for points, labels in example["batches"](20):
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(points), labels)).backward()
        optimizer.step()
    assert float(re.search(r"step 20: ([\d.]+)", output)[1]) == pytest.approx(loss.item(), abs=1e-4)
    assert loss < 2.25


def test_the_benchmark_between_threads_reports(tmp_path):
    result = CliRunner().invoke(
        main, ["bench", "channel", "threads", "--turns", "2", "--json", tmp_path / "out"]
    )
    assert result.exit_code == 0, result.output
    rows = json.loads((tmp_path / "out").read_text())["rows"]
    assert len(rows) == 4 and all(row["seconds"].keys() == {"Channel", "queue.Queue"} for row in rows)


@pytest.mark.parametrize(
    "name", ["Channel", "Channel, borrowed", "multiprocessing.Pipe", "torch.multiprocessing"]
)
def test_each_contender_between_processes_gets_its_bytes_back(elsewhere, name):
    def play():
        import os

        from paceline.bench import channel, channel_player

        os.environ["RANK"] = "0"
        player = channel_player.Player(*channel._CONTENDERS[name])
        player.connect({1: None})
        player.prepare(200_000)  # It raises if they differ.
        return player.time(2)

    assert elsewhere.start(play).result() > 0
