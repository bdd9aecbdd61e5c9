"""The stores on GPUs, against a `local` store with the same values on the host."""

import pytest
import torch
from support import gpus

from paceline import PacelineError, SparseRows, gpu, kvstore
from paceline.store.nccl import launch_queue

SHAPES = {"a": (5, 3), "b": (7,), "c": (), "empty": (0, 2)}
KEYS = list(SHAPES)


@pytest.fixture
def stand_in(monkeypatch):
    gpus.stand_in(monkeypatch.setattr)
    monkeypatch.setattr(gpu, "count", lambda: 3)


@pytest.fixture(params=gpus.DEVICES)
def place(request):
    if request.param == "cuda":
        return lambda tensor, number: tensor.to(gpu.device(number), copy=True)
    request.getfixturevalue("stand_in")
    return _place


def _place(tensor, number):
    tensor = tensor.clone()
    tensor.gpu = number
    return tensor


def _ones(count=4, numbers=(0, 1)):
    return [_place(torch.ones(count), number) for number in numbers]


def _halve(_, summed, stored):
    stored.add_(summed, alpha=0.5)


SETTINGS = {
    "replace": lambda store: None,
    "updater": lambda store: store.set_updater(_halve),
    "sgd": lambda store: store.set_optimizer("sgd", lr=0.1, momentum=0.9, dampening=0.5),
    "adamw": lambda store: store.set_optimizer("adamw", lr=0.1, amsgrad=True),
    "adagrad": lambda store: store.set_optimizer("adagrad", lr=0.1, initial_accumulator_value=1.0),
    "rmsprop": lambda store: store.set_optimizer("rmsprop", centered=True),
    "2bit": lambda store: store.set_gradient_compression({"type": "2bit", "threshold": 0.3}),
    "fp16": lambda store: store.set_gradient_compression({"type": "fp16"}),
}


@pytest.mark.parametrize(
    ("kind", "setting"), [*(("nccl", name) for name in SETTINGS), ("device", "sgd"), ("device", "2bit")]
)
def test_a_store_on_gpus_equals_one_on_the_host_through_saving(place, kind, setting):
    torch.manual_seed(0)
    with kvstore.create(kind) as store, kvstore.create("local") as oracle:
        first = [torch.randn(shape) for shape in SHAPES.values()]
        for each in (store, oracle):
            each.init(KEYS, first)
            SETTINGS[setting](each)
        for step in range(4):
            host = [[torch.randn(shape) for _ in range(gpu.count())] for shape in SHAPES.values()]
            given = [[place(value, number) for number, value in enumerate(values)] for values in host]
            for each, values in ((store, given), (oracle, host)):
                each.push("b", values[1], async_op=True)
                each.pushpull(KEYS, values, priority=step)
            torch.testing.assert_close(given, host, check_device=False)
            if step == 1:
                store.load_state_dict(store.state_dict())
        torch.testing.assert_close(store.pull(KEYS), oracle.pull(KEYS))
        torch.testing.assert_close(store.read_state("a")[1:], oracle.read_state("a")[1:])


def test_rows_are_pushed_and_pulled_between_dense_pushes(stand_in):
    with kvstore.create("nccl") as store:
        store.init(0, torch.zeros(4))
        store.set_optimizer("sgd", lr=1)
        store.push(0, _ones())
        store.push(0, SparseRows(torch.tensor([1]), torch.ones(1), 4))
        store.push(0, _ones())
        assert store.row_sparse_pull(0, [0, 1]).values.tolist() == [-4, -5]


def test_keys_launch_by_priority_in_batches_with_one_wait_for_each_gpu(stand_in, monkeypatch):
    monkeypatch.setattr(launch_queue, "MAX_LAUNCH_BYTES", 4 * 100)
    sizes = {"low": 1, "late": 2, "high": 60, "higher": 30, "middle": 20}
    with kvstore.create("nccl") as store:
        store.init(list(sizes), [torch.zeros(size) for size in sizes.values()])
        with store._queue.progress.lock:  # As while an earlier launch is under way.
            store._queue.progress.refuse_nesting = lambda: None
            for key, priority in {"low": 0, "high": 5, "higher": 9, "middle": 3, "late": 0}.items():
                store.push(key, _ones(sizes[key]), priority, async_op=True)
            pulled = store.pull("low", _ones(1), priority=99, async_op=True)  # Yet after that key's push.
        assert [out.item() for out in pulled.result()] == [2, 2]
    waits = ["synchronize"] * 2
    assert [("reduce", 90), *waits, ("reduce", 23), *waits, ("broadcast", 1), *waits] == gpus.LOG


def test_a_changed_set_of_gpus_is_refused_and_changes_nothing(stand_in):
    with kvstore.create("nccl") as store:
        store.init([0, 1], [torch.zeros(4)] * 2)
        with pytest.raises(ValueError, match="given one that is not"):
            store.push(0, torch.ones(4))
        store.push(0, _ones(numbers=(2, 1)))
        with pytest.raises(ValueError, match=r"works on GPUs \[1, 2\].* key 1 is pushed from GPUs \[1\]"):
            store.push([0, 1], [_ones(numbers=(1, 2, 2)), _ones(numbers=(1,))])
        with pytest.raises(ValueError, match=r"pulled to GPUs \[0, 1\]"):
            store.pull(0, _ones())
        assert [value.tolist() for value in store.pull([0, 1])] == [[2] * 4, [0] * 4]


def test_an_updaters_error_reaches_its_call(stand_in):
    with kvstore.create("nccl") as store:
        store.init(0, torch.zeros(4))
        store.set_updater(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError, match="division by zero"):
            store.push(0, _ones())
        assert not store.pull(0).any()


def test_without_a_gpu_the_nccl_store_is_refused(monkeypatch):
    monkeypatch.setattr(gpu, "count", lambda: 0)
    with pytest.raises(PacelineError, match="needs CUDA"):
        kvstore.create("NCCL")
