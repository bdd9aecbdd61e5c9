"""Every update rule, row by row, against `torch.optim` on each row as a parameter of its own."""

import math

import pytest
import torch
from support.stores import noise, same, single_worker
from support.tables import IDS, first_rows, learn, peek, some_ids, table
from torch.optim import lr_scheduler

from paceline import SparseRows

RULES = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
    ("sgd", {"momentum": 0.5, "maximize": True}),
    ("adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "weight_decay": 0.1}),
    ("rowwise_adagrad", {}),
    ("rowwise_adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "weight_decay": 0.1}),
    ("adam", {"eps": 0.01}),
    ("adam", {"amsgrad": True, "weight_decay": 0.1, "betas": (0.5, 0.6)}),
    ("adamw", {"weight_decay": 0.2}),
    ("rmsprop", {}),
    ("rmsprop", {"centered": True, "momentum": 0.5}),
]
TORCH = {name.lower(): getattr(torch.optim, name) for name in ("SGD", "Adagrad", "Adam", "AdamW", "RMSprop")}


class Row:
    """Its rule counts the table's steps, and Adam's epsilon is where `SparseAdam` has it."""

    def __init__(self, values, name, settings):
        self.values, self.name, self.settings = values.clone(), name, settings
        self.sum = settings.get("initial_accumulator_value", 0)
        self.optimizer = TORCH[name]([self.values], **settings) if name in TORCH else None

    def update(self, gradient, step):
        values, settings = self.values, self.settings
        if not self.optimizer:
            gradient = gradient + settings.get("weight_decay", 0) * values
            self.sum += gradient.square().mean()
            rate = settings["lr"] / (1 + (step - 1) * settings.get("lr_decay", 0))
            values -= rate * gradient / (self.sum.sqrt() + 1e-10)
            return
        group, state = self.optimizer.param_groups[0], self.optimizer.state[values]
        is_adam = self.name in ("adam", "adamw")
        if is_adam:
            group["eps"] = self.optimizer.defaults["eps"] / math.sqrt(1 - group["betas"][1] ** step)
            for plane in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"):
                state.setdefault(plane, torch.zeros_like(values))
        if is_adam or self.name == "adagrad":
            state["step"] = torch.tensor(step - 1.0)
        values.grad = gradient
        self.optimizer.step()


def follow(rows, ids, gradient, step):
    for each in ids.unique().tolist():
        rows[each].update(gradient[ids == each].sum(0), step)


def rows_of(ids, values, name, settings):
    return {each: Row(row, name, settings) for each, row in zip(ids.tolist(), values, strict=True)}


def stacked(rows):
    return torch.stack([row.values for row in rows.values()])


@pytest.mark.parametrize(("name", "settings"), RULES)
@pytest.mark.parametrize(("dim", "dtype"), [(1, torch.float64), (37, torch.float32)])
def test_only_touched_rows_follow_the_rule(name, settings, dim, dtype):
    settings = {"lr": 0.05, **settings}
    module = table(dim, optimizer=name, dtype=dtype, **settings)
    rows = rows_of(IDS, first_rows(IDS, dim, dtype=dtype), name, settings)
    for step in range(1, 7):
        ids, gradient = some_ids(20, step), noise((20, dim), step, dtype=dtype)
        learn(module, ids, gradient)
        follow(rows, ids, gradient, step)
    torch.testing.assert_close(peek(module, IDS), stacked(rows))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dim", [3, 64])
def test_half_width_rows_round_once_an_update(dtype, dim):
    with single_worker(2) as store:
        module = table(dim, store=store, dtype=dtype, lr=0.1)
        rows = rows_of(IDS, first_rows(IDS, dim).to(dtype).float(), "adagrad", {"lr": 0.1})
        for step in range(1, 5):
            ids, gradient = some_ids(30, step), noise((30, dim), step, dtype=dtype)
            learn(module, ids, gradient)
            follow(rows, ids, gradient.float(), step)
            for row in rows.values():
                row.values.copy_(row.values.to(dtype))
        torch.testing.assert_close(peek(module, IDS), stacked(rows).to(dtype))
        copy = table(dim, dtype=dtype)
        copy.load_state_dict(module.state_dict())
        for each in (module, copy):
            learn(each, IDS)
        same(peek(copy, IDS), peek(module, IDS))


@pytest.mark.parametrize("servers", [0, 2])
def test_rowwise_adagrad_in_the_kvstore(servers):
    settings, height = {"lr": 0.1, "initial_accumulator_value": 0.2}, 40
    first = noise((height, 5000), 0)
    rows = rows_of(torch.arange(height), first, "rowwise_adagrad", settings)
    with single_worker(servers) as store, single_worker(2 - servers) as other:
        store.init("w", first)
        store.set_optimizer("rowwise_adagrad", **settings)
        for step in range(1, 5):
            ids = torch.arange(height) if step % 2 else torch.tensor([39, 0, 7, 39])
            gradient = noise((len(ids), 5000), step)
            store.push("w", gradient if step % 2 else SparseRows(ids, gradient, height))
            follow(rows, ids, gradient, step)
            if step == 2:
                other.load_state_dict(store.state_dict())
                store = other
        torch.testing.assert_close(store.pull("w"), stacked(rows))


def test_other_settings_keep_the_state_and_another_optimizer_drops_it():
    module = table(1, lr=1.0, init_scale=0)

    def moved():
        before = peek(module, [5]).item()
        learn(module, [5])
        return before - peek(module, [5]).item()

    assert moved() == pytest.approx(1)
    module.set_optimizer(lr=2.0)
    assert moved() == pytest.approx(2 / 2**0.5)
    module.set_optimizer("adagrad", eps=1e-9)
    assert moved() == pytest.approx(2 / 3**0.5)
    module.set_optimizer("sgd", lr=0.0)
    assert moved() == 0
    module.set_optimizer(lr=1.0, momentum=0.5)
    assert [moved(), moved()] == pytest.approx([1, 1.5])
    module.set_optimizer("adagrad")
    assert moved() == pytest.approx(0.01, rel=1e-3)


def test_modules_of_one_name_each_step_with_their_own_settings():
    with single_worker(0) as store:
        slow, fast = (table(1, store=store, optimizer="sgd", lr=lr, init_scale=0) for lr in (1.0, 10.0))
        for module in (slow, fast, slow):
            learn(module, [5])
        assert peek(fast, [5]).item() == -12


def test_a_scheduler_that_cycles_momentum_drives_a_table():
    module, weight = table(optimizer="sgd", momentum=0.9), first_rows([1]).requires_grad_()
    optimizers = module.optimizer, torch.optim.SGD([weight], momentum=0.9)
    schedulers = [lr_scheduler.OneCycleLR(each, 0.5, total_steps=8) for each in optimizers]
    for _ in range(7):
        (module(torch.tensor([1])).square().sum() + weight.square().sum()).backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    torch.testing.assert_close(peek(module, [1]), weight.detach())
