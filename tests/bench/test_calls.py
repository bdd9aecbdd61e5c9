"""`paceline bench calls` runs and reports, and the two sides of every case do one job."""

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from paceline.bench.cases import calls
from paceline.bench.harness.case import OURS
from paceline.bench.workers.calls.pairs import PAIRS, agree, flatten
from paceline.cli import main
from paceline.errors import Unavailable


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_both_sides_of_every_case_agree_at_its_small_size(ranks, forked_workers, tmp_path):
    pairs = [pair for pair in PAIRS.load().values() if (pair.ranks or 2) == ranks]
    candidates = calls._candidates(ranks)
    with candidates[OURS].start() as ours, candidates[calls.PEER].start() as peer:
        for pair in pairs:
            with calls._case(pair, pair.sizes[0], str(tmp_path)).timers({OURS: ours, calls.PEER: peer}):
                pass  # It raises if they differ.
    assert len(pairs) > 20 and not any(tmp_path.iterdir())


@pytest.mark.slow
def test_words_pick_cases_and_the_worst_is_first(report, tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "_REPETITION_SECONDS", 0)
    output, rows = report("calls", "sparserows", "to_padded", "--dir", tmp_path)
    assert {row["case"] for row in rows} == {"SparseRows: make", "SparseRows: to_dense", "Ragged: to_padded"}
    worst = [min(each["speed"] for each in row["comparisons"]) for row in rows]
    assert worst == sorted(worst) and output.index(rows[0]["case"]) < output.index(rows[-1]["case"])
    _, large, largest = rows[0]["sizes"]
    assert largest["size"] == 10 * large["size"]
    assert rows[0]["growth"]["peer"] == largest["seconds"]["peer"] / large["seconds"]["peer"]


@pytest.mark.parametrize("benchmark", ["calls", "startup"])
def test_a_word_that_picks_nothing_is_refused(benchmark):
    result = CliRunner().invoke(main, ["bench", benchmark, "server", "nonsense"])
    assert result.exit_code == 2 and "No case has 'nonsense'" in result.output


def test_a_side_with_another_result_is_refused(tmp_path):
    class Side(float):
        def call(self, *_):
            return [(0, np.zeros(1)), (1, np.array([self]))]

    case = calls._case(PAIRS.load()["job: once"], 1, str(tmp_path))
    with (
        pytest.raises(Unavailable, match="job: once at size 1: its result is not that of broadcast"),
        case.timers({OURS: Side(1), calls.PEER: Side(1.001)}),
    ):
        pass


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [([], []), ([1], [1, 1]), ({"a": 1}, {"b": 1}), (10**9, 10**9 + 1), (torch.tensor(torch.nan),) * 2],
)
def test_results_that_do_not_agree(ours, theirs):
    assert not agree(flatten(ours), flatten(theirs))
