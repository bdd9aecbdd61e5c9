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
            is_buffer = type(member) is torch.Tensor
            self.register_buffer(name, member) if is_buffer else setattr(self, name, member)

    def forward(self, *inputs):
        return self.fn(self, *inputs)


def captured(fn, *inputs, threads=None):
    return Program.capture(Function(lambda _, *given: fn(*given)), inputs, threads=threads)


class Assorted(nn.Module):
    """Something of each kind that a file can hold."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.tied.weight, self.offset = self.first.weight, torch.arange(4.0)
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
    x = sign * torch.linspace(0.1, 1, 4 * rows).view(rows, 4)
    return x, {"bias": x.flip(0), "fill": 0.5}
