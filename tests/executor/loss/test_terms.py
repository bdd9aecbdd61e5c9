"""Reading counts from a loss's autograd graph."""

import pytest
import torch
import torch.nn.functional as F

from paceline.executor.loss.autograd_terms import UnreadableLossError, read

LABELS = torch.tensor([0, -100, 2, 1, -100])
MASK = LABELS >= 0
WEIGHT = torch.nn.Parameter(torch.ones(3, 3))


class Mean(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.sum()


READABLE = {
    "cross entropy": (lambda x: F.cross_entropy(x, LABELS), [(3, 1)]),
    "images": (lambda x: F.cross_entropy(x.t()[None], LABELS[None]), [(3, 1)]),
    "class weights": (lambda x: F.cross_entropy(x, LABELS, torch.tensor([1.0, 2, 4])), [(7, 1)]),
    "smoothing": (lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.3), [(3, 0.7), (3, 0.1)]),
    "soft labels": (lambda x: F.cross_entropy(x, torch.ones(5, 3) / 3), [(5, -1)]),
    "summed by hand": (lambda x: F.cross_entropy(x, LABELS, reduction="sum") / 3, [(3, 1)]),
    "squares": (lambda x: F.mse_loss(x, torch.ones(5, 3)), [(15, 1)]),
    "absolute": (lambda x: F.l1_loss(x, torch.ones(5, 3)), [(15, 1)]),
    "huber": (
        lambda x: F.huber_loss(x, torch.ones(5, 3)) - F.smooth_l1_loss(x, torch.ones(5, 3)),
        [(15, 1), (15, -1)],
    ),
    "binary": (lambda x: F.binary_cross_entropy_with_logits(x[:, 0], torch.ones(5)), [(5, 1)]),
    "probabilities": (lambda x: F.binary_cross_entropy(x.sigmoid(), torch.ones(5, 3)), [(15, 1)]),
    "margin": (lambda x: F.multi_margin_loss(x, LABELS.clamp(0)), [(5, 1)]),
    "divergence": (lambda x: F.kl_div(x, torch.ones(5, 3), reduction="batchmean"), [(5, 1)]),
    "masked": (lambda x: 0.5 * (x[:, 0] * MASK).sum() / MASK.sum(), [(3, 0.5)]),
    "no positives": (lambda x: (x[:, 0] * MASK.logical_and(~MASK)).sum() / MASK.sum().clamp(max=1), [(0, 1)]),
    "samples' means by hand": (lambda x: x.mean(1).sum() / 5, [(5, 1)]),
    "by pixels": (lambda x: x.sum() / (5 * 784), [(3920, 1)]),
    "halved first": (lambda x: x.sum() / 2 / 5, [(10, 1)]),
    "selected": (lambda x: x[MASK].mean().float().mean().view(1), [(9, 1)]),
    "divided mean": (lambda x: 1 - x.mean() / 4, [(15, -0.25)]),
    "sum of means": (lambda x: x.mean(0).sum(), [(5, 1)]),
    "mean of sums": (lambda x: x.sum(1).mean(), [(5, 1)]),
    "mean of means": (lambda x: x.mean(1).mean(), [(15, 1)]),
    "one sample's own mean": (lambda x: (x[:1].sum(1) / torch.tensor([3])).mean(), [(1, 1)]),
    "one squeezed sample": (lambda x: x[0, 0].square().mean(), [(1, 1)]),
    "stacked": (lambda x: torch.stack([x.mean(), x[0].mean()]).sum(), [(15, 1), (3, 1)]),
    "penalty": (lambda x: x.mean() + 0.1 * WEIGHT.abs().sum(), [(15, 1), (None, 0.1)]),
    "long": (lambda x: sum(x.mean() for _ in range(3000)), [(15, 1)] * 3000),
}
UNREADABLE = {
    "sum": (lambda x: x.sum(), "not divided by a count"),
    "summed labels": (lambda x: F.cross_entropy(x, LABELS, reduction="sum"), "not divided by a count"),
    "reciprocal": (lambda x: x.sum() * (1 / 15), "not divided by a count"),
    "sum of samples' means": (lambda x: x.mean(-1).sum(), "not divided by a count"),
    "mean of features' sums": (lambda x: x.sum(-2).mean(), "not divided by a count"),
    "mean of a root": (lambda x: x.square().mean().sqrt().mean(), "SqrtBackward0"),
    "mean of an opaque loss": (lambda x: Mean.apply(x).mean(), "which is not a mean"),
    "weighted stack": (lambda x: (torch.stack([x.mean(), x[0].mean()]) * MASK[:2]).mean(), "stack of losses"),
    "broadcast loss": (lambda x: (WEIGHT[0] * x.mean()).mean(), "stack of losses"),
    "root": (lambda x: x.square().mean().sqrt(), "SqrtBackward0"),
    "ratio": (lambda x: x.sum() / x.abs().sum(), "DivBackward0"),
    "learned weight": (lambda x: x.mean() * WEIGHT[0, 0], "MulBackward0"),
    "stack": (lambda x: torch.stack([x.mean(), x[0].mean()]).mean(), "stack of losses"),
    "own function": (Mean.apply, "MeanBackward, which is not a mean"),
    "data in a penalty's shape": (lambda x: (x.detach() @ WEIGHT).square().sum(), "not divided by a count"),
}


@pytest.mark.parametrize("name", READABLE)
def test_counts_and_factors(name):
    loss_of, expected = READABLE[name]
    terms = read(loss_of(torch.randn(5, 3, requires_grad=True) * 2))
    assert [(term.weight, round(term.factor, 6)) for term in terms] == expected


@pytest.mark.parametrize("name", UNREADABLE)
def test_what_cannot_be_read_is_never_guessed(name):
    loss_of, reason = UNREADABLE[name]
    with pytest.raises(UnreadableLossError, match=f"{reason}.*weight="):
        read(loss_of(torch.randn(5, 3, requires_grad=True) * 2))
