"""A term of random numbers alone counts once, although each rank draws its own."""

import pytest
import torch
import torch.nn.functional as F
from support import ranks
from torch import nn

import paceline

TINY = 1e-6  # The ranks' draws differ, and the results do not.


def noisy_weights(model, x, t):
    weight = model.weight + TINY * torch.randn_like(model.weight)
    return F.mse_loss(F.linear(x, weight), t) + 0.1 * weight.square().sum()


def fixed_batch_of_noise(model, x, t):
    return F.mse_loss(model(x), t) + 0.01 * model(1 + TINY * torch.randn(16, 4)).sum()


def train(loss_of, is_parallel):
    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    batches = [(torch.randn(7, 4), torch.randn(7, 3)) for _ in range(3)]
    if is_parallel:
        with paceline.ParallelExecutor(model, optimizer) as executor:
            for batch in executor.batches(batches):
                executor.step(loss_of(model, *batch))
    else:
        for batch in batches:
            loss_of(model, *batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


class NoisyLinear(nn.Linear):
    """With factorised noise, or else with independent noise that each forward pass draws."""

    def __init__(self, inputs, outputs, is_factorised):
        super().__init__(inputs, outputs)
        self.is_factorised = is_factorised
        self.register_buffer("epsilon", torch.zeros(outputs, inputs))

    def factor(self, size):
        noise = torch.randn(size)
        return noise.sign() * noise.abs().sqrt()

    def reset_noise(self):
        self.epsilon.copy_(self.factor(self.out_features).outer(self.factor(self.in_features)))

    def forward(self, x):
        if not self.is_factorised:
            self.epsilon.normal_()
        return F.linear(x + torch.randn(x.shape), self.weight + 0.1 * self.epsilon, self.bias)


@pytest.mark.slow
def test_a_noisy_layer_has_new_noise_in_each_step_and_the_same_on_all_ranks():
    def main():
        model = nn.Sequential(NoisyLinear(4, 3, True), NoisyLinear(3, 5, False))
        seen = []
        with paceline.ParallelExecutor(model, torch.optim.SGD(model.parameters(), 0.05)) as executor:
            for x in executor.batches([torch.randn(7, 4)] * 4):  # Shares are as long as a side.
                model[0].reset_noise()
                executor.step(model(x).square().mean())
                seen += [tuple(layer.epsilon.flatten().tolist()) for layer in model]
        return seen

    first, second = ranks.run(main)
    assert first == second
    assert len(set(first)) == 8


def test_sums_over_noise_of_a_fixed_size_count_once():
    def main():
        for loss_of in (noisy_weights, fixed_batch_of_noise):
            torch.testing.assert_close(train(loss_of, True), train(loss_of, False))

    ranks.run(main)
