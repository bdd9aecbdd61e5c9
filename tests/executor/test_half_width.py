"""The "reduce" strategy on bfloat16 and float16 parameters, beside `torch.optim` in one process."""

import copy
import math

import pytest
import torch
from support import ranks
from support.training import OPTIMIZERS
from torch import nn, optim

import paceline
from paceline import ParallelExecutor

DTYPES = (torch.bfloat16, torch.float32, torch.float16, torch.bfloat16, torch.float64)
SIZES = (9001, 37, 5003, 1, 5)

pytestmark = ranks.needs_shm


def mixed():
    torch.manual_seed(0)
    return nn.ParameterList(torch.randn(size).to(dtype) for size, dtype in zip(SIZES, DTYPES, strict=True))


def gradients(step, rank):
    """Multiples of 1/16, whose sums over ranks are exact in every dtype."""
    generator = torch.Generator().manual_seed(10 * step + rank)
    return [torch.randint(-32, 33, (size,), generator=generator) / 16 for size in SIZES]


def joint_gradients(step):
    return list(map(sum, zip(*(gradients(step, rank) for rank in range(paceline.world_size())), strict=True)))


def take_step(executor, model, given):
    executor.step(sum((p * gradient).sum() for p, gradient in zip(model, given, strict=True)))


def tensors_of(model, optimizer):
    return [{"value": p.detach(), **optimizer.state.get(p, {})} for p in model]


def rounded_once(kind, model, optimizer, given, limit):
    """What `torch.optim` makes of these parameters and their state in a step in float32, or float64."""
    wide = [
        nn.Parameter(p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True)) for p in model
    ]
    plain = OPTIMIZERS[kind](wide)
    plain.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for parameter, gradient in zip(wide, given, strict=True):
        parameter.grad = gradient.to(parameter.dtype)
    if limit:
        nn.utils.clip_grad_norm_(wide, limit)
    plain.step()
    return [
        {name: tensor if name == "step" else tensor.to(dtype) for name, tensor in tensors.items()}
        for tensors, dtype in zip(tensors_of(wide, plain), DTYPES, strict=True)
    ]


def assert_rounded_alike(actual, expected):
    """A half-width result that lies close to a tie may go either way, which is rare."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name, tensor in ours.items():
            tolerance = max(torch.finfo(tensor.dtype).eps, 1e-5)
            torch.testing.assert_close(tensor, theirs[name], rtol=tolerance, atol=1e-6, equal_nan=True)
            if tensor.itemsize == 2:
                assert (~tensor.isclose(theirs[name], 0, 0, equal_nan=True)).sum() <= 1 + len(tensor) // 50


def check_steps(kind, limit):
    model = mixed()
    optimizer = OPTIMIZERS[kind](model.parameters())
    with ParallelExecutor(model, optimizer, gradient_scale="sum", max_grad_norm=limit) as executor:
        for step in range(3):
            expected = rounded_once(kind, model, optimizer, joint_gradients(step), limit)
            take_step(executor, model, gradients(step, paceline.rank()))
            assert_rounded_alike(tensors_of(model, optimizer), expected)


@pytest.mark.parametrize("limit", [None, 20.0])
def test_every_optimizer_rounds_each_value_once(limit):
    def main():
        for kind in sorted(OPTIMIZERS.keys() - {"nadam"}):
            check_steps(kind, limit)

    ranks.run(main, timeout=200)


def test_across_hosts():
    ranks.run(check_steps, "adamw", 20.0, ranks=3, env=ranks.on_hosts("aab"))


def test_infinities_and_nans_stay_in_their_elements():
    def main():
        model = mixed()
        optimizer = OPTIMIZERS["adamw"](model.parameters())
        given = gradients(0, 0)
        for gradient in given[0], given[2]:
            gradient[:3] = torch.tensor([math.inf, -math.inf, math.nan])
        model[0].data[3:5] = torch.tensor([0x7FFF, -1], dtype=torch.int16).view(torch.bfloat16)
        with ParallelExecutor(model, optimizer, gradient_scale="sum") as executor:
            for _ in range(2):
                expected = rounded_once("adamw", model, optimizer, [2 * each for each in given], None)
                take_step(executor, model, given)
                assert_rounded_alike(tensors_of(model, optimizer), expected)
        assert [p.isnan().sum() for p in model] == [5, 0, 3, 0, 0]

    ranks.run(main)


def test_a_state_dict_resumes_here_bit_for_bit_and_in_pytorchs_fused_optimizer():
    def train(steps, saved=None):
        model = mixed()
        optimizer = optim.AdamW(model.parameters(), 0.01, fused=True)
        if saved:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(copy.deepcopy(saved[1]))
        with ParallelExecutor(model, optimizer, gradient_scale="sum") as executor:
            for step in steps:
                take_step(executor, model, gradients(step, paceline.rank()))
            return model, optimizer, copy.deepcopy((model.state_dict(), optimizer.state_dict()))

    def main():
        model, optimizer, saved = train(range(2))
        resumed = tensors_of(*train([2], saved)[:2])
        torch.testing.assert_close(resumed, tensors_of(*train(range(3))[:2]), rtol=0, atol=0)
        for parameter, gradient in zip(model, joint_gradients(2), strict=True):
            parameter.grad = gradient.to(parameter.dtype)
        optimizer.step()
        assert_rounded_alike(resumed, tensors_of(model, optimizer))

    ranks.run(main)
