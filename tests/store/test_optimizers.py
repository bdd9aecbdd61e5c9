"""The store's optimizers against `torch.optim` in one process, and rules that users write."""

import pytest
import torch
from support.stores import noise, same, single_worker, some_rows, worker_group
from torch import optim

from paceline import PacelineError, kvstore

SHAPE = (2100, 64)
DENSE = [
    (optim.SGD, {}),
    (optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01}),
    (optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    (optim.Adam, {}),
    (optim.Adam, {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "amsgrad": True, "weight_decay": 0.1}),
    (optim.AdamW, {"lr": 0.1}),
    (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.2}),
    (optim.RMSprop, {}),
    (optim.RMSprop, {"momentum": 0.5, "centered": True, "eps": 0.01}),
]
SPARSE = [
    ("sgd", optim.SGD, {"lr": 0.1}),
    ("adam", optim.SparseAdam, {"lr": 0.1, "eps": 0.01}),
    ("adagrad", optim.Adagrad, {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.2}),
]


@pytest.fixture(scope="module", params=[(1, "dist_async", 1), (2, "dist_sync", 3)], ids=str)
def stores(request):
    with worker_group(*request.param) as stores:
        yield stores


def train(stores, key, name, kind, settings, gradient, dtype=torch.float32):
    """Halfway the learning rate changes, which must keep the state and the other settings."""
    parameter = noise(SHAPE, 0, dtype=dtype).requires_grad_()
    optimizer = kind([parameter], **settings)
    for store in stores:
        store.init(key, parameter)
        store.set_optimizer(None)
        store.set_optimizer(name, **settings)
    for step in range(4):
        for store in stores:
            if step == 2:
                store.set_optimizer(name, lr=0.05)
                optimizer.param_groups[0]["lr"] = 0.05
            store.push(key, pushed := gradient(step, store.rank))
            parameter.grad = parameter.grad + pushed if store.rank else pushed
        with torch.sparse.check_sparse_tensor_invariants():
            optimizer.step()
    torch.testing.assert_close(stores[-1].pull(key), parameter.detach())


@pytest.mark.parametrize(("kind", "settings"), DENSE)
def test_dense(stores, kind, settings):
    train(stores, f"{kind} {settings}", kind.__name__.lower(), kind, settings, lambda *s: noise(SHAPE, *s))


def test_float64(stores):
    train(stores, 64, "adam", optim.Adam, {}, lambda *s: noise(SHAPE, *s).double(), torch.float64)


@pytest.mark.parametrize(("name", "kind", "settings"), SPARSE)
def test_sparse(stores, name, kind, settings):
    def gradient(step, rank):
        return some_rows(SHAPE, [2500, 1, 40, 2500][step], step, rank, make=noise).to_sparse()

    train(stores, name, name, kind, settings, gradient)


@pytest.mark.parametrize(("kind", "settings"), [DENSE[2], DENSE[5], DENSE[8]])
def test_a_sparse_push_leaves_other_rows_and_their_state_alone(kind, settings):
    store, rows = kvstore.create(), noise((6, 4), 0)[:2].requires_grad_()
    optimizer = kind(
        [rows],
        **(settings := settings | {"weight_decay": 0.1, "eps": 0} if kind is optim.AdamW else settings),
    )
    store.init("w", noise((6, 4), 0))
    store.set_optimizer(kind.__name__, **settings)
    for step in range(3):
        rows.grad = noise((2, 4), step + 1)
        optimizer.step()
        store.push("w", torch.cat([rows.grad, torch.zeros(4, 4)]).to_sparse(1))
    torch.testing.assert_close(store.pull("w")[:2], rows.detach())
    same(store.pull("w")[2:], noise((6, 4), 0)[2:])
    assert not any(buffer[2:].any() for buffer in store.read_state("w").planes)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_half_floats_are_updated_in_float32_and_rounded_once_a_step(dtype, is_sparse):
    with single_worker(1) as store:
        parameter = noise(SHAPE, 0, dtype=dtype).float().requires_grad_()
        optimizer = optim.Adagrad([parameter], lr=0.1)
        store.init("w", parameter.to(dtype))
        store.set_optimizer("adagrad", lr=0.1)
        for step in range(1, 4):
            parameter.grad = (gradient := noise(SHAPE, step, dtype=dtype)).float()
            optimizer.step()
            store.push("w", gradient.to_sparse(1) if is_sparse else gradient)
            torch.testing.assert_close(store.pull("w"), parameter.detach().to(dtype))
            parameter.data = store.pull("w").float()
        torch.testing.assert_close(store.read_state("w").planes, [optimizer.state[parameter]["sum"]])


def test_another_optimizer_starts_afresh_and_keys_may_have_their_own():
    store = kvstore.create()
    store.init(["a", "b"], [torch.zeros(1)] * 2)
    store.set_optimizer("adagrad", lr=1.0)
    store.push(["a", "b"], [torch.full((1,), 3.0)] * 2)
    store.set_optimizer("sgd", lr=1.0, momentum=0.5, keys="a")
    store.push(["a", "b"], [torch.full((1,), 4.0)] * 2)
    torch.testing.assert_close(torch.cat(store.pull(["a", "b"])), torch.tensor([-1 - 4, -1 - 4 / 5]))


def test_rank_zero_alone_may_set_the_optimizer():
    with worker_group(2) as (first, second):
        first.init("w", torch.zeros(1))
        second.push("w", torch.ones(1))
        first.set_optimizer("sgd", lr=1.0)
        same(first.pushpull("w", torch.ones(1)), [-2.0])
        first.close()
        same(second.pushpull("w", torch.ones(1)), [-3.0])


def test_an_updater_gets_the_key_the_sum_and_the_value():
    store, seen = kvstore.create(), []
    store.init(["w", 7], [torch.ones(SHAPE), torch.tensor(1)])

    def update(key, summed, stored):
        seen.append((key, summed.shape))
        stored += summed.mul_(2)

    store.set_updater(update)
    store.push(["w", 7], [[torch.ones(SHAPE)] * 2, pushed := torch.tensor(5)])
    store.push("w", rows := some_rows(SHAPE, 9, 0))
    assert seen == [("w", SHAPE), (7, ()), ("w", SHAPE)] and pushed == 5 and store.pull(7) == 11
    same(store.pull("w"), 5 + 2 * rows.to_dense())


def test_an_updater_that_raises_or_uses_its_store_leaves_it_working():
    store = kvstore.create()
    store.init(["a", "b"], [torch.zeros(1)] * 2)
    store.set_updater(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="division by zero"):
        store.push("a", torch.ones(1))
    store.set_updater(lambda key, summed, stored: key == "a" and store.push("b", summed))
    with pytest.raises(PacelineError, match="cannot use the store"):
        store.push(["a", "b"], [torch.ones(1)] * 2)
    store.set_optimizer(None)
    same(store.pushpull("a", torch.ones(1)), [1.0])


def signed(key, summed, stored, lr):
    stored -= lr * summed.sign()


def broken(key, summed, stored):
    raise OverflowError(f"no {key} today")


def test_the_rules_of_a_server():
    with worker_group(2, count=2, custom_rules={"signed": signed, "broken": broken}) as stores:
        with pytest.raises(ValueError, match=r"no optimizer 'sined'.* signed, broken"):
            stores[0].set_optimizer("sined")
        with pytest.raises(TypeError, match="lr"):
            stores[0].set_optimizer("signed", rate=1)
        with pytest.raises(PacelineError, match="runs no code of its clients"):
            stores[0].set_updater(signed)
        for store in stores:
            store.init("w", torch.zeros(4500, 64))
            store.set_optimizer("signed", lr=0.5)
            store.push("w", noise((4500, 64), store.rank))
        same(stores[1].pull("w"), -0.5 * (noise((4500, 64), 0) + noise((4500, 64), 1)).sign())
        stores[0].set_optimizer("broken")
        works = [store.pushpull("w", torch.ones(4500, 64), async_op=True) for store in stores]
        for work in works:
            with pytest.raises(PacelineError, match="OverflowError: no w today"):
                work.wait()
