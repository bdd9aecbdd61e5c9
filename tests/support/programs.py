"""Modules to capture."""

import torch
from torch import nn

from paceline import Program


class Function(nn.Module):
    """`fn(self, *inputs)`, where `self` has the given layers and tensors."""

    def __init__(self, fn, **members):
        super().__init__()
        self.fn = fn
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, *inputs):
        return self.fn(self, *inputs)


def captured(fn, *inputs, threads=None):
    """The program for a plain function."""
    return Program.capture(Function(lambda _, *given: fn(*given)), inputs, threads=threads)


def two_branches():
    """A module with two independent branches, each with dropout and a step in place."""
    left, right = (nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.ReLU(inplace=True)) for _ in range(2))
    return Function(lambda self, x: self.left(x) * self.right(x), left=left, right=right)


class Assorted(nn.Module):
    """Something of each kind that a file can hold."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.tied = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)
        self.tied.weight = self.first.weight
        self.offset = torch.arange(4.0)
        self.first.bias.requires_grad_(False)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("phase", torch.tensor([1j]), persistent=False)

    def forward(self, x, extras):
        y = torch.cond(x.sum() > 0, lambda x: self.first(x), lambda x: x.sin().view(x.shape[0], 4), (x,))
        with torch.no_grad():
            self.calls += 1
        with torch.autocast("cpu", enabled=False):
            y = y + self.offset + extras["bias"]
        _, power = torch.while_loop(lambda i, _: i < 3, lambda i, z: (i + 1, z * 2), (torch.tensor(0), x))
        y[:, 0] = extras["fill"]
        masked = y.masked_fill(y > 1, -torch.inf).to(torch.float64).reshape(2 * x.shape[0], 2)
        return {
            "y": self.tied(self.norm(y)) + power,
            "rest": (masked, (self.phase * 2j).real, None, x.shape[0]),
        }


def assorted_inputs(rows, sign=1):
    """Arguments for `Assorted`. The sign chooses its branch."""
    x = sign * torch.linspace(0.1, 1, 4 * rows).view(rows, 4)
    return x, {"bias": x.flip(0), "fill": 0.5}
