"""A small model, and its comparison with one plain PyTorch process."""

import torch
import torch.nn.functional as F
from torch import nn, optim

from paceline import ParallelExecutor

X, Y = torch.linspace(-1, 1, 24).view(8, 3).sin(), torch.tensor([0, 1, 1, 0, 1, 0, 0, 1])


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 2))


def made(kind=optim.Adam, model=None, **options):
    model = model or network()
    optimizer = kind(model.parameters(), lr=0.1)
    return model, optimizer, ParallelExecutor(model, optimizer, **options)


def plain_step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def assert_as_one_process(build, batches, loss_of=None, kind=optim.SGD, tolerance=1e-5, **options):
    loss_of = loss_of or (lambda model, x, y: F.cross_entropy(model(x), y))
    alone, model = build(), build()
    optimizer = kind(alone.parameters(), lr=0.1)
    expected = [plain_step(optimizer, loss_of(alone, x, y)) for x, y in batches]
    with made(kind, model, **options)[2] as executor:
        losses = [executor.step(loss_of(model, x, y)) for x, y in executor.batches(batches)]
    actual = losses, list(model.state_dict().values())
    torch.testing.assert_close(
        actual, (expected, list(alone.state_dict().values())), atol=tolerance, rtol=0, equal_nan=True
    )
