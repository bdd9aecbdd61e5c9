"""Every registered update rule against its `torch.optim` optimizer. A new rule adds its `OPTIONS` here."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import optim

import paceline
from paceline.jit.compile import kernel
from paceline.jit.pointers import call
from paceline.kernels.optim.base import MAX_SETTINGS, MAX_STATE_BUFFERS
from paceline.kernels.optim.registry import RULES, RULES_BY_NAME, find_rule, rule_of, why_no_rule
from paceline.kernels.optim.row_updates import Rows, update_rows
from paceline.kernels.optim.settings import plain_setting, plain_settings

# For each rule, sets of options that together reach every branch of its kernel.
OPTIONS = {
    "sgd": [{}, {"momentum": 0.9, "dampening": 0.1}, {"momentum": 0.9, "nesterov": True}],
    "adam": [{}, {"amsgrad": True, "betas": (0.8, 0.5)}],
    "adamw": [{}],
    "adagrad": [{}, {"lr_decay": 0.1, "initial_accumulator_value": 0.3}],
    "rmsprop": [{}, {"momentum": 0.5, "centered": True, "alpha": 0.9}],
}
SHARED_OPTIONS = [{}, {"lr": 0.05, "weight_decay": 0.1, "maximize": True}]
CASES = [
    pytest.param(RULES_BY_NAME[name], own | shared, id=f"{name} {own | shared}")
    for name, options in OPTIONS.items()
    for own in options
    for shared in SHARED_OPTIONS
]
STEPS = 8


@kernel
def call_routine(address, *arguments):
    call(address, arguments)


def test_every_rule_is_tested_and_has_a_name_of_its_own():
    named = [rule for rule in RULES if not rule.is_sparse_only]
    assert len(named) == len(RULES_BY_NAME)
    assert {rule.name for rule in named if not rule.is_rowwise} == OPTIONS.keys()


@pytest.mark.parametrize(("rule", "options"), CASES)
def test_values_and_state_follow_torch(rule, options):
    torch.manual_seed(0)
    values = torch.randn(37, dtype=torch.float64)
    expected = values.clone()
    optimizer = rule.optimizer_class([expected], **options)
    assert rule_of(optimizer) is rule and why_no_rule(optimizer) is None
    group = rule.with_defaults(options)
    update = rule.dense_update(group)
    assert len(update.settings) <= MAX_SETTINGS and len(update.state_names) <= MAX_STATE_BUFFERS
    settings = np.array(update.settings)
    state = values.new_full((MAX_STATE_BUFFERS, len(values)), rule.initial_state(group))
    for step in range(1, STEPS + 1):
        # A second optimizer, which goes on from our state as after `load_state_dict`.
        resumed = values.clone()
        successor = rule.optimizer_class([resumed], **options)
        successor.state[resumed] = copy.deepcopy(rule.optimizer_state(group, step - 1, state))
        expected.grad = resumed.grad = gradient = torch.randn_like(values)
        optimizer.step()
        successor.step()
        memory = values.data_ptr(), gradient.data_ptr(), state.data_ptr(), state[0].nbytes
        call_routine(update.routine(values.dtype), *memory, len(values), settings.ctypes.data, step)
        torch.testing.assert_close(values, expected)
        torch.testing.assert_close(values, resumed)
        torch.testing.assert_close(rule.optimizer_state(group, step, state), optimizer.state[expected])


@pytest.mark.parametrize("strategy", ["reduce", "parameter_server"])
@pytest.mark.parametrize("name", OPTIONS)
def test_the_executor_has_every_rule(name, strategy):
    torch.manual_seed(0)
    model = torch.nn.Linear(5, 3)
    plain_model = copy.deepcopy(model)
    optimizer_class = RULES_BY_NAME[name].optimizer_class
    optimizer = optimizer_class(model.parameters(), **OPTIONS[name][-1])
    plain_optimizer = optimizer_class(plain_model.parameters(), **OPTIONS[name][-1])
    with paceline.ParallelExecutor(model, optimizer, strategy=strategy, kernels=False) as executor:
        for x in torch.randn(STEPS, 4, 5):
            executor.step(model(x).square().mean())
            plain_optimizer.zero_grad()
            plain_model(x).square().mean().backward()
            plain_optimizer.step()
        torch.testing.assert_close(optimizer.state_dict()["state"], plain_optimizer.state_dict()["state"])
    torch.testing.assert_close(model.state_dict(), plain_model.state_dict())


@pytest.mark.parametrize("name", OPTIONS)
def test_tables_have_every_rule(name):
    torch.manual_seed(0)
    table = paceline.Embedding(f"rule-{name}", 5, optimizer=name, **OPTIONS[name][-1])
    ids = torch.arange(7)
    expected = table(ids).detach().clone()
    optimizer = RULES_BY_NAME[name].optimizer_class([expected], **OPTIONS[name][-1])
    for gradient in torch.randn(STEPS, *expected.shape):
        table(ids).backward(gradient)
        table.step()
        expected.grad = gradient
        optimizer.step()
    torch.testing.assert_close(table(ids).detach(), expected)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("optimizer_class", [optim.SparseAdam, optim.Adagrad, optim.SGD])
def test_sparse_updates_follow_torch(optimizer_class):
    torch.manual_seed(0)
    values = torch.randn(9, 5)
    expected = values.clone()
    optimizer = optimizer_class([expected], lr=0.1)
    rule = rule_of(optimizer)
    (group,) = optimizer.param_groups
    assert rule.skips_absent_rows(group)
    state = torch.zeros(MAX_STATE_BUFFERS, *values.shape)
    row_bytes = values[0].nbytes
    layout = Rows(values.data_ptr(), row_bytes, state.data_ptr(), row_bytes, values.nbytes, width=5)
    for step in range(1, STEPS + 1):
        ids = torch.randperm(9)[:3]
        rows = torch.randn(3, 5)
        expected.grad = torch.sparse_coo_tensor(ids[None], rows, values.shape, check_invariants=True)
        optimizer.step()
        addresses = np.array([row.data_ptr() for row in rows])
        update_rows(rule.sparse_update(group, step), step, values.dtype, layout, ids.numpy(), addresses)
    torch.testing.assert_close(values, expected)
    torch.testing.assert_close(rule.optimizer_state(group, STEPS, state), optimizer.state[expected])


def test_an_optimizer_that_has_no_rule_is_told_why():
    class Subclass(optim.SGD):
        pass

    parameters = [torch.zeros(1)]
    assert find_rule(Subclass(parameters)) is None
    assert why_no_rule(Subclass(parameters)).startswith("Subclass is none of SGD, Adam, AdamW, ")
    assert why_no_rule(optim.SGD(parameters, differentiable=True)) == "this SGD is differentiable"
    assert why_no_rule(optim.SparseAdam(parameters)).startswith("SparseAdam is none of")
    assert why_no_rule(optim.SparseAdam(parameters), allow_sparse_only=True) is None


@pytest.mark.parametrize(
    ("settings", "error", "text"),
    [
        ({"lr": -1}, ValueError, "learning rate"),
        ({"momentum": 0.9}, TypeError, "momentum"),
        ({"betas": (0.9, 0.9, 0.9)}, ValueError, "two numbers"),
        ({"amsgrad": "yes"}, TypeError, "amsgrad must be a number or a bool"),
    ],
)
def test_bad_settings_are_named(settings, error, text):
    with pytest.raises(error, match=text):
        RULES_BY_NAME["adam"].with_defaults(settings)


def test_settings_become_plain_values():
    given = {"lr": torch.tensor(0.5), "betas": [np.float32(0.25), 0.5], "foreach": True}
    assert repr(plain_settings(given)) == "{'lr': 0.5, 'betas': (0.25, 0.5)}"
    for value, text in [(math.nan, "lr is NaN"), (1 << 63, "64 bits"), (object(), "not object")]:
        with pytest.raises((TypeError, ValueError), match=text):
            plain_setting("lr", value)
