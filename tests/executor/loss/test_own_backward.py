"""Backward passes and gathers that the program arranges itself."""

import pytest
import torch
import torch.nn.functional as F
from support import ranks
from support.losses import batches, network, outcome
from torch import nn


def normalised():
    model = network()
    model[1] = nn.Sequential(nn.BatchNorm1d(7), nn.Tanh()).double()
    return model


def adversarial(inner_loss):
    def loss_of(v):
        x = v.x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(inner_loss(v.model(x), v.y), x)
        return F.cross_entropy(v.model(v.x + 0.5 * slope.sign()), v.y)

    return loss_of


def test_an_adversarial_example_through_batch_norm_on_unequal_shares():
    def main():
        data = list(batches([7, 8, 5, 4, 2, 10]))
        mean = adversarial(lambda out, y: F.cross_entropy(out, y, ignore_index=1))
        two_terms = adversarial(lambda out, y: F.cross_entropy(out, y) + out.mean())
        return [outcome(loss_of, data, normalised) for loss_of in (mean, two_terms)]

    for of_mean, of_two_terms in ranks.run(main, ranks=3):
        assert of_mean == "equal"
        assert "test_own_backward.py" in of_two_terms and "one mean or one sum" in of_two_terms


@pytest.mark.parametrize("gathers_each_view", [False, True])
def test_two_views_are_gathered_one_by_one(gathers_each_view):
    def loss_of(v):
        z = v.model(torch.cat([v.x, v.x.sin()]))
        z = torch.cat([v.gather(view) for view in z.chunk(2)]) if gathers_each_view else v.gather(z)
        first, second = z.chunk(2)
        return F.cross_entropy(first @ second.T, torch.arange(len(first)))

    for found in ranks.run(outcome, loss_of):
        assert found == "equal" if gathers_each_view else "for view in z.chunk(2)" in found
