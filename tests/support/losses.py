"""Trains a small model with a given loss, by the executor or by one plain process, and compares the two."""

from types import SimpleNamespace

import torch
from torch import nn

import paceline

WIDTH = 5
SIZES = (8, 8, 7, 2, 12)  # Equal shares first, where counts and constants look alike.


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, WIDTH))
    model.log_weights = nn.Parameter(torch.tensor([0.1, -0.2]))
    return model.double()


def batches(sizes=SIZES, seed=0):
    """Inputs, labels, targets and masks. Only the first sample is sure to have a mask or a rare label."""
    generator = torch.Generator().manual_seed(seed)
    for size in sizes:
        x, targets, noise = torch.randn(3, size, WIDTH, generator=generator, dtype=torch.float64)
        labels = torch.randint(WIDTH, (size,), generator=generator)
        mask = (noise > 0.8).double()
        mask[0, :2] = 1
        labels[0] = 0
        yield x[:, :3].clone(), labels, targets, mask


def view_of(model, batch, gather, step=0):
    x, y, t, mask = batch
    return SimpleNamespace(model=model, x=x, out=model(x), y=y, t=t, mask=mask, gather=gather, step=step)


def train_alone(loss_of, data, build=network, micro_batches=1):
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    losses = []
    for step, start in enumerate(range(0, len(data), micro_batches)):
        joined = list(map(torch.cat, zip(*data[start : start + micro_batches], strict=True)))
        loss = loss_of(view_of(model, joined, lambda tensor: tensor, step))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model.state_dict()


def train(loss_of, data, build=network, micro_batches=1, weight_of=lambda view: None, **options):
    model = build()
    losses = []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with paceline.ParallelExecutor(model, optimizer, kernels=False, **options) as executor:
        for index, batch in enumerate(executor.batches(data)):
            view = view_of(model, batch, paceline.gather, index // micro_batches)
            loss = loss_of(view)
            if (index + 1) % micro_batches:
                executor.accumulate(loss, weight_of(view))
            else:
                losses.append(executor.step(loss, weight_of(view)).item())
    return losses, model.state_dict()


def outcome(loss_of, data=None, build=network, micro_batches=1, **options):
    """ "equal", "WRONG" with the difference, or "refused" with the message."""
    data = list(batches()) if data is None else data
    expected = train_alone(loss_of, data, build, micro_batches)
    try:
        found = train(loss_of, data, build, micro_batches, **options)
    except paceline.PacelineError as error:
        return f"refused: {error}"
    try:
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-7, equal_nan=True)
    except AssertionError as error:
        return f"WRONG: {error}"
    return "equal"
