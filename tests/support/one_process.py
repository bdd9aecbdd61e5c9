"""Runs small programs on the executor and, as their oracle, in one plain PyTorch process."""

import random

import numpy as np
import torch
from torch import nn

import paceline
from support import ranks


class OneProcess:
    """Plain PyTorch behind the executor's methods."""

    def __init__(self, model, optimizer):
        self.optimizer = optimizer

    def batches(self, data, **options):
        return data

    def fetch(self, tensor, **options):
        return tensor.detach()

    def sum(self, value):
        return value

    def step(self, loss, weight=None):
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def outcome(program, is_plain=False, **options):
    """What `program(trainer, model)` returns and the weights that it leaves, or the text of its refusal."""
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    model = nn.Linear(4, 3).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if is_plain:
        return program(OneProcess(model, optimizer), model), model.weight.detach()
    try:
        with paceline.ParallelExecutor(model, optimizer, kernels=False, **options) as executor:
            result = program(executor, model)
    except paceline.PacelineError as error:
        return " ".join(str(error).split())
    return result, model.weight.detach()


def check(equal=(), refused=(), size=3, **options):
    """Run named programs in one job.

    Args:
        equal: Programs that must give one process's result on every rank.
        refused: Pairs of a program and the words with which every rank must refuse it, at a test's line.
    """
    equal, refused = dict(equal), dict(refused)
    programs = equal | {name: program for name, (program, _) in refused.items()}

    def main():
        results = {}
        for name, program in programs.items():
            try:
                results[name] = outcome(program, **options)
            except Exception as error:
                raise AssertionError(name) from error
        return results

    expected = {name: outcome(program, is_plain=True) for name, program in equal.items()}
    for results in ranks.run(_by_value(main, programs), ranks=size):
        for name in equal:
            assert not isinstance(results[name], str), f"{name}: {results[name]}"
            torch.testing.assert_close(results[name], expected[name], msg=lambda text, n=name: f"{n}: {text}")
        for name, (_, words) in refused.items():
            assert isinstance(results[name], str), f"{name} was not refused"
            assert words in results[name] and "/test_" in results[name], f"{name}: {results[name]}"


def _by_value(main, programs):
    """Makes `ranks` send the programs' module by value, as it does for a function of a test's own."""
    main.__module__ = next(iter(programs.values())).__module__
    return main
