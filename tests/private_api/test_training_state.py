"""What the executor reads from parameters, modules and optimizers."""

import contextlib
import warnings

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from paceline._torch import tensors
from paceline._torch.training import autograd, buffers, grad_hooks
from paceline._torch.training.optim import has_own_step, mark_stepped, step_hooks


@pytest.mark.parametrize("is_private", [True, False])
def test_gradient_hooks_are_listed_and_can_be_suspended(is_private, monkeypatch):
    monkeypatch.setitem(vars(grad_hooks.GRAD_HOOKS), "is_available", is_private)
    plain, first, second = (nn.Parameter(torch.ones(1)) for _ in range(3))
    calls = []
    first.register_hook(calls.append)
    second.register_post_accumulate_grad_hook(calls.append)
    assert grad_hooks.find_hooked([plain, first, second]) == [1, 2]
    assert (grad_hooks.tensor_hooks(first), grad_hooks.post_accumulate_hooks(first)) == ([calls.append], [])
    assert (grad_hooks.tensor_hooks(second), grad_hooks.post_accumulate_hooks(second)) == ([], [calls.append])
    with contextlib.ExitStack() as stack:
        grad_hooks.suspend(first, stack)
        grad_hooks.suspend(second, stack)
        (first + second).backward()
    assert calls == []
    (first + second).backward()
    assert len(calls) == 2


def test_every_kind_of_step_hook_is_seen():
    optimizer = optim.SGD(nn.Linear(1, 1).parameters())
    assert step_hooks(optimizer) == []
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(print):
            assert step_hooks(optimizer) == [print]


def test_a_scheduler_is_no_step_of_the_optimizers_own_and_hears_of_our_update():
    optimizer = optim.SGD(nn.Linear(1, 1).parameters())
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1)
    assert not has_own_step(optimizer)
    mark_stepped(optimizer)
    with warnings.catch_warnings(action="error"):
        scheduler.step()
    optimizer.step = lambda: None
    assert has_own_step(optimizer)


@pytest.mark.parametrize("is_private", [True, False])
def test_buffers_are_read_as_they_then_are(is_private, monkeypatch):
    monkeypatch.setitem(vars(buffers.BUFFER_DICT), "is_available", is_private)
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    read = buffers.buffer_reader(model.modules())
    model[1].running_mean = torch.ones(1)
    assert [id(buffer) for buffer in read() if buffer is not None] == list(map(id, model.buffers()))
    model[0].register_buffer("cache", None)
    assert buffers.buffer_reader([model[0]])() == [None]


def test_saved_buffers_are_told_from_others():
    layer = nn.BatchNorm1d(1)
    layer.register_buffer("cache", torch.ones(1), persistent=False)
    assert buffers.is_persistent(layer, "running_mean") and not buffers.is_persistent(layer, "cache")


def test_a_custom_functions_backward_pass_can_be_wrapped():
    events = []

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, gradient: events.append("backward") or 2 * gradient)

    @contextlib.contextmanager
    def noting():
        events.append("enter")
        yield
        events.append("exit")

    x = torch.ones((), requires_grad=True)
    before = Double.apply(x)
    after = Double.apply(before).neg()
    for node in autograd.nodes_between([after], [before]):
        autograd.wrap_custom_backward(node, noting)
    after.backward()
    assert (events, x.grad) == (["enter", "backward", "exit", "backward"], -4)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="it has no such swap")
def test_swapped_memory_takes_its_views_along():
    first, second = torch.zeros(2), torch.ones(2)
    view, address = first[1:], second.data_ptr()
    tensors.swap_memory(first.untyped_storage(), second.untyped_storage())
    assert (first.data_ptr(), view.item(), second.tolist()) == (address, 1, [0, 0])
