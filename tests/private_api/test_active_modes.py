import contextlib

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from paceline._torch.operators import active_modes


def inside_vmap(question):
    answers = []
    torch.vmap(lambda x: answers.append(question()) or x)(torch.zeros(1))
    return answers[0]


def test_autocast_and_functorch_are_seen():
    assert not active_modes.is_autocast_or_functorch_active()
    assert inside_vmap(active_modes.is_autocast_or_functorch_active)
    with torch.autocast("cpu"):
        assert active_modes.is_autocast_or_functorch_active()


@pytest.mark.parametrize(
    ("mode", "is_intercepted"),
    [
        (contextlib.nullcontext, False),
        (lambda: FlopCounterMode(display=False), True),
        (lambda: torch.device("cpu"), True),
        (torch.autograd.graph.save_on_cpu, True),
    ],
    ids=["none", "dispatch", "function", "saved tensors"],
)
def test_each_kind_of_mode_is_seen(mode, is_intercepted):
    with mode():
        assert active_modes.are_operations_intercepted() == is_intercepted


def test_functorch_intercepts_operations():
    assert inside_vmap(active_modes.are_operations_intercepted)


def test_without_the_names_the_answers_are_cautious(monkeypatch):
    for api in (active_modes.TRANSFORMS, active_modes.MODE_STACKS):
        monkeypatch.setitem(vars(api), "is_available", False)
    assert active_modes.is_autocast_or_functorch_active()
    assert active_modes.are_operations_intercepted()


@pytest.mark.parametrize("is_available", [True, False])
def test_any_requires_grad(monkeypatch, is_available):
    monkeypatch.setitem(vars(active_modes.ANY_REQUIRES_GRAD), "is_available", is_available)
    assert not active_modes.any_requires_grad([])
    assert not active_modes.any_requires_grad((torch.zeros(1),))
    assert active_modes.any_requires_grad([torch.zeros(1), torch.zeros(1, requires_grad=True)])
