"""What counts as a difference between two runs' records."""

import pytest
import torch

from paceline.check.comparison import RunComparison
from paceline.check.records import BatchRecord, ExecutorRecord, PrintRecord, Sketch, StepRecord, Totals
from paceline.check.runs import Run


def differences(single, *ranks):
    return list(RunComparison(Run([single], None), Run(list(ranks), None)).differences())


@pytest.mark.parametrize(
    ("single", "several", "differs"),
    [
        ("loss 0.5312", "loss 0.5313", False),
        ("loss 0.5312", "loss 0.5316", True),
        ("loss 0.5", "loss 0.54", True),
        ("loss 1.25e-03", "loss 1.26e-03", False),
        ("loss 1.25e-03", "loss 1.35e-03", True),
        ("loss nan", "loss 0.1", True),
        ("loss nan", "loss nan", False),
        ("tensor([-0.5000,  1.0000])", "tensor([0.5000, 1.0000])", True),
        ("seen 100,000", "seen 100,001", True),
        ("hits 25/50", "hits 26/50", True),
        ("loss:0.52 acc:91.5", "loss:0.52 acc:45.5", True),
        ("epoch 1 s=3", "epoch 2 s=3", True),
        ("on 1 workers", "on 2 workers", False),
        ("took 3.1, 12 ms, 40 tokens/s, 2 GiB", "took 9.2, 55 ms, 97 tokens/s, 3 GiB", False),
        ("{'train_runtime': 3.1}", "{'train_runtime': 9.2}", False),
        ("2027-01-03 02:14:59,120 [00:03] done", "2027-01-04 02:15:10,7 [00:09] done", False),
        ("only here 1", "other words 5", False),
    ],
)
def test_printed_numbers(single, several, differs):
    found = differences([PrintRecord("line", single)], [PrintRecord("line", several)], [])
    assert bool(found) == differs


def test_a_sketch_estimates_a_distance_and_notices_what_is_not_finite():
    first = torch.randn(1500, 1000)
    for second in (first + 1e-3 * torch.randn_like(first), first.flip(0), -first):
        assert 0.5 < Sketch.of(first).distance(Sketch.of(second)) / (first - second).norm() < 2
    assert Sketch.of(first.relu().to_sparse()).distance(Sketch.of(first.relu())) == 0
    assert Sketch.of(torch.tensor(torch.nan)).distance(Sketch.of(torch.tensor(0.0))) == torch.inf
    assert Sketch.of(torch.empty(0)).norm == 0


def test_shares_add_up_to_the_batch_whatever_their_padding_and_fillers():
    def share(samples, width, ones, padding=0):
        padded = samples * width - ones
        totals = Totals((samples, width), ones + padded * padding, ones + padded * padding**2)
        return [BatchRecord("line", samples, {"batch": totals})]

    filler = [BatchRecord("line", 0, {})]
    assert not differences(share(3, 5, 9), share(2, 5, 4), share(1, 5, 5), filler)
    assert not differences(share(3, 5, 6, -100), share(2, 5, 4, -100), share(1, 2, 2, -100))
    assert differences(share(3, 5, 6), share(2, 5, 4), share(1, 2, 1))
    assert [each.is_conclusive for each in differences(share(3, 5, 9), share(2, 5, 4), share(1, 5, 1))] == [
        False
    ]
    assert [each.subject for each in differences(share(3, 5, 9), share(3, 5, 9), share(3, 5, 9))] == [
        "The size of batch 1"
    ]


def test_a_step_that_moves_the_parameters_otherwise_or_is_missing_differs():
    def run(*weights):
        def sketches(value):
            return {"weight": Sketch.of(torch.full((3,), value))}

        steps = [StepRecord("line", 0, {}, sketches(each), False, 1.0, sketches(1.0)) for each in weights]
        return [ExecutorRecord("line", sketches(weights[0]), []), *steps]

    assert not differences(run(1.0, 0.9), run(1.0, 0.900001), [])
    assert [each.kind for each in differences(run(1.0, 0.9), run(1.0, 0.8), [])] == ["parameter"]
    assert [each.kind for each in differences(run(1.0, 0.9), run(1.0), [])] == ["length"]
