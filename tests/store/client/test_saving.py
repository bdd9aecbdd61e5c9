"""Checkpoints of stores, and files of optimizer states."""

from pathlib import Path

import pytest
import torch
from support import ranks
from support.stores import noise, same, single_worker, some_rows

import paceline
from paceline import PacelineError, kvstore

SHAPES = {"tall": (4500, 64), 3: (5,), "flat": (2, 140001), "empty": (0, 2), "scalar": ()}
FIXTURE = Path(__file__).parents[1] / "optimizer-states-1"


def started(store):
    store.init(list(SHAPES), [noise(shape, 0) for shape in SHAPES.values()])
    store.set_optimizer("adam", lr=0.1, amsgrad=True)
    store.set_optimizer("sgd", lr=0.5, momentum=0.9, keys=3)
    return store


def step(store, seed):
    """The same sums from any number of workers."""
    store.push(list(SHAPES), [noise(shape, seed) * (store.rank == 0) for shape in SHAPES.values()])
    store.push("tall", some_rows(SHAPES["tall"], 0 if store.rank else 100, seed))
    return store.pull(list(SHAPES))


@pytest.fixture(scope="module")
def second_step():
    store = started(kvstore.create())
    step(store, 1)
    return step(store, 2)


def all_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_any_number_of_servers_loads_what_two_saved(tmp_path, second_step):
    def work():
        with single_worker(2) as store:
            step(started(store), 1)
            paceline.save(tmp_path / "two", store=store, epoch=4)
        for count in (0, 1, 3):
            with single_worker(count) as store:
                if count == 1:
                    step(started(store), 9)
                assert paceline.load(tmp_path / "two", store=store) == {"epoch": 4}
                all_same(step(store, 2), second_step)

    ranks.run(work, ranks=1)


def test_any_number_of_workers_loads_what_two_saved(tmp_path, second_step):
    def save():
        step(store := started(kvstore.create("dist_sync")), 1)
        paceline.save(tmp_path / "two", store=store)

    def load():
        paceline.load(tmp_path / "two", store=(store := kvstore.create("dist_sync")))
        all_same(step(store, 2), second_step)

    ranks.run(save)
    ranks.run(load, ranks=3)


def test_residuals_are_saved_and_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    def work():
        first, second, other = stores = [kvstore.create() for _ in range(3)]
        for store, size in zip(stores, [1, 1, 2], strict=True):
            store.init("w", torch.full((size,), 7.0))
            store.set_gradient_compression({"type": "2bit"})
        same(first.pushpull("w", torch.tensor([0.3])), [0.0])
        paceline.save(tmp_path / "saved", store=first)
        paceline.load(tmp_path / "saved", store=second)
        same(second.pushpull("w", torch.tensor([0.3])), [0.5])
        with pytest.raises(ValueError, match=r"float32\[2\] in the store, but float32\[1\]"):
            paceline.load(tmp_path / "saved", store=other)
        same(other.pull("w"), [7.0, 7.0])

    ranks.run(work, ranks=1)


def test_a_state_dict_is_a_copy(second_step):
    step(store := started(kvstore.create()), 1)
    state = store.state_dict()
    step(store, 9)
    with single_worker(2) as other:
        other.load_state_dict(state)
        all_same(step(other, 2), second_step)


def test_optimizer_states_move_between_any_stores(tmp_path, second_step):
    with single_worker(2) as store:
        values = step(started(store), 1)
        store.save_optimizer_states(tmp_path / "states")
    for count in (0, 3):
        with single_worker(count) as store:
            store.init(list(SHAPES), values)
            store.load_optimizer_states(tmp_path / "states")
            all_same(step(store, 2), second_step)


def small(value=1.0, name=None, **settings):
    (store := kvstore.create()).init(["w", 7], [torch.full((2, 2), value), torch.zeros(())])
    store.set_optimizer(name, **settings)
    return store


@pytest.mark.parametrize(("dump_optimizer", "expected"), [(False, -1.0), (True, 0.5)])
def test_only_a_dumped_optimizer_overrides_the_hyperparameters(tmp_path, dump_optimizer, expected):
    (store := small(1.0, "sgd", lr=0.25, momentum=0.5)).push("w", torch.full((2, 2), 2.0))
    store.save_optimizer_states(tmp_path / "states", dump_optimizer)
    (store := small(1.0, "sgd", lr=1.0, momentum=0.5)).load_optimizer_states(tmp_path / "states")
    same(store.pushpull("w", torch.ones(2, 2)), torch.full((2, 2), expected))


def test_the_first_format_opens():
    """It holds Adam with lr=0.1 after one gradient of [[1, 2], [3, 4]] to "w"."""
    parameter = torch.ones(2, 2, requires_grad=True)
    optimizer, parameter.grad = torch.optim.Adam([parameter], lr=0.1), torch.tensor([[1.0, 2], [3, 4]])
    optimizer.step()
    (store := small(0.9)).load_optimizer_states(FIXTURE)
    parameter.grad = -torch.ones(2, 2)
    optimizer.step()
    torch.testing.assert_close(store.pushpull("w", -torch.ones(2, 2)), parameter.detach())


def test_a_damaged_or_unfit_file_changes_nothing(tmp_path):
    data, path, store = FIXTURE.read_bytes(), tmp_path / "states", small()
    cut = [data[:size] for size in range(0, len(data), 7)]
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(0, len(data), 7)]
    for damaged in cut + flipped:
        path.write_bytes(damaged)
        with pytest.raises((PacelineError, ValueError), match="states"):
            store.load_optimizer_states(path)
    assert store.read_state("w").step == 0
    same(store.pushpull("w", torch.ones(2, 2)), torch.ones(2, 2))
    with pytest.raises(ValueError, match="state of adam, not of sgd"):
        small(1.0, "sgd").load_optimizer_states(FIXTURE)
    with pytest.raises(KeyError, match="'w' has not been initialised"):
        kvstore.create().load_optimizer_states(FIXTURE)
