import contextlib

import pytest
import torch

import paceline
from paceline.kernels.fast.adaptive import QUIET_STEPS, RECHECK_STEPS, AdaptiveKernels

LARGE = 1000


@pytest.fixture
def step():
    """`step(rows)` multiplies a matrix of that height, and returns whether the call came through Python."""
    calls = []

    def kernel(original, a, b):
        calls.append(len(a))
        return original(a, b) if len(a) < LARGE else original(a, b).clone()

    def run(*heights):
        calls.clear()
        for rows in heights:
            assert torch.mm(torch.ones(rows, 32), torch.ones(32, 2)).eq(32).all()
        kernels.end_step()
        return bool(calls)

    with contextlib.closing(AdaptiveKernels({"mm": kernel})) as kernels:
        yield run


def test_small_calls_go_back_to_pytorch_but_for_rare_checks(step):
    routed = [number for number in range(600) if step(100, 1 + number % 30)]
    check = QUIET_STEPS + RECHECK_STEPS
    assert routed == [*range(QUIET_STEPS), check, check + 1 + RECHECK_STEPS]


def test_an_operator_that_gains_once_stays(step):
    assert step(LARGE)
    assert all(step(10) for _ in range(50))


def test_shapes_that_keep_changing_stay(step):
    assert all(step(100 + number) for number in range(600))


def test_an_operator_that_is_first_called_late_is_rerouted(step):
    for _ in range(50):
        step()
    assert step(LARGE)


def test_calls_that_have_grown_are_found_at_the_next_check(step):
    for _ in range(QUIET_STEPS):
        step(10)
    assert [step(LARGE) for _ in range(RECHECK_STEPS + 50)] == [False] * RECHECK_STEPS + [True] * 50


@pytest.mark.parametrize(("width", "stays"), [(8, False), (256, True)])
def test_an_executor_keeps_only_what_its_model_gains_from(width, stays):
    def is_rerouted():
        return "overrides.py" in torch._C._dispatch_dump("aten::addmm")

    model = torch.nn.Linear(width, width)
    with paceline.ParallelExecutor(model, torch.optim.SGD(model.parameters(), 0.1)) as executor:
        for _ in range(QUIET_STEPS):
            assert is_rerouted()
            executor.step(model(torch.randn(64, width)).mean())
        assert is_rerouted() == stays
    assert not is_rerouted()
