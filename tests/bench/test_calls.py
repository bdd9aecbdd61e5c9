"""`paceline bench calls` runs and reports, and the two sides of every case do one job."""

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from paceline.bench.workers.calls.topics import CASES
from paceline.bench.cases import calls
from paceline.bench.harness.pool import Contender
from paceline.bench.workers.calls.pairs import agree, flattened
from paceline.cli import main
from paceline.errors import Unavailable


@pytest.mark.parametrize("ranks", [1, 2])
def test_both_sides_of_every_case_agree_at_its_small_size(ranks, quick_contenders, tmp_path):
    cases = {name: case for name, case in CASES.items() if (case.ranks or 2) == ranks}
    with (
        Contender(calls._PLAYER, (True,), ranks) as ours,
        Contender(calls._PLAYER, (False,), ranks) as peer,
    ):
        for name, case in cases.items():
            with calls._prepared(name, case.sizes[0], [ours, peer], str(tmp_path)):
                pass  # It raises if they differ.
    assert len(cases) > 20 and not any(tmp_path.iterdir())


def test_words_pick_cases_and_the_worst_is_first(report, tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "_TURN_SECONDS", 0)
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
        def ask(self, *_):
            return [(0, np.zeros(1)), (1, np.array([self]))]

    with (
        pytest.raises(Unavailable, match="job: once at size 1: its result is not that of broadcast"),
        calls._prepared("job: once", 1, [Side(1), Side(1.001)], str(tmp_path)),
    ):
        pass


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [([], []), ([1], [1, 1]), ({"a": 1}, {"b": 1}), (10**9, 10**9 + 1), (torch.tensor(torch.nan),) * 2],
)
def test_results_that_do_not_agree(ours, theirs):
    assert not agree(flattened(ours), flattened(theirs))
