"""Real ranks refuse a loss at its line, and its remedy gives one process's result."""

import numpy as np
import torch
from support import one_process

import paceline

POSITIONS = torch.linspace(-1, 1, 40, dtype=torch.float64).view(10, 1, 4)


def training(loss_of, shape=(7, 4), **options):
    def program(trainer, model):
        data = [torch.randn(shape, dtype=torch.float64) for _ in range(4)]
        return [float(trainer.step(loss_of(model, x))) for x in trainer.batches(data, **options)]

    return program


def gathered(tensor):
    """In the oracle, `paceline.gather` would start a job in the process of the tests."""
    return paceline.gather(tensor) if torch.distributed.is_initialized() else tensor


def with_positions(model, x):
    return model(x + POSITIONS[: len(x)]).square().mean()


def divided_in_a_loop(model, x):
    loss = 0
    for row in x:
        loss += model(row).square().sum() / len(x)
    return loss


def divided_after_a_loop(model, x):
    return sum(model(row).square().sum() for row in x) / len(x)


def weighted_first(model, x):
    weights = x[:, :1].abs()
    return (model(x).square() * weights / weights.sum()).sum()


def weighted_afterwards(model, x):
    weights = x[:, :1].abs()
    return (model(x).square() * weights).sum() / weights.sum()


def mixup_of_no_weight(model, x):
    weight = 1e-12 * np.random.rand()
    return model(x + weight * x.flip(0)).exp().mean()


def by_numpys_float(model, x):
    return model(x).square().sum() * (np.float64(0.3) / len(x))


def consolidating(is_joint, keeps=True):
    """Elastic weight consolidation: a pass for the squared gradients, and then one with their penalty."""

    def program(trainer, model):
        data = [torch.randn(6, 4, dtype=torch.float64) for _ in range(3)]
        fisher = torch.zeros_like(model.weight)
        for x in trainer.batches(data):
            loss = model(x).square().mean()
            if is_joint and hasattr(trainer, "backward"):
                trainer.backward(loss)
            else:
                loss.backward()
            assert model.weight.grad.norm() > 0
            if keeps:
                fisher += model.weight.grad**2
            model.zero_grad()
        for x in trainer.batches(data):
            trainer.step(model(x).square().mean() + (fisher * model.weight**2).sum())
        return 0

    return program


def test_each_is_refused_or_exact():
    one_process.check(
        equal={
            "time-major": training(with_positions, (6, 5, 4), dim=1),
            "gathered": training(lambda model, x: gathered(model(x))[[0, 2]].sum()),
            "gathered from shares of one": training(lambda m, x: gathered(m(x))[0].sum(), (3, 4)),
            "divided afterwards": training(lambda model, x: model(x).square().sum() / len(x)),
            "divided after a loop": training(divided_after_a_loop),
            "divided in a loop": training(divided_in_a_loop),
            "divided in a loop, equal shares": training(divided_in_a_loop, (6, 4)),
            "divided in a loop, a share of one": training(divided_in_a_loop, (4, 4)),
            "a random Mixup": training(mixup_of_no_weight),
            "joint gradients kept": consolidating(is_joint=True),
            "own gradients dropped": consolidating(is_joint=False, keeps=False),
            "weighted afterwards": training(weighted_afterwards),
            "NumPy's float": training(by_numpys_float),
            "NumPy's float, equal shares": training(by_numpys_float, (6, 4)),
        },
        refused={
            "time-major, split in time": (training(with_positions, (6, 5, 4)), "dim=1"),
            "own gradients kept": (consolidating(is_joint=False), "executor.backward(loss)"),
            "a list": (training(lambda model, x: model(x)[[0, 1]].sum()), "paceline.gather"),
            "a long slice": (training(lambda model, x: model(x)[:4].sum()), "paceline.gather"),
            "shares of one": (training(lambda model, x: model(x)[0].sum(), (3, 4)), "paceline.gather"),
            "divided first": (training(lambda m, x: (m(x) / len(x)).sum()), "Sum first and divide"),
            "weighted first": (training(weighted_first), "Sum first and divide"),
            "a fixed Mixup": (training(lambda m, x: m(0.3 * x + 0.7 * x.flip(0)).exp().mean()), "gather"),
        },
    )
