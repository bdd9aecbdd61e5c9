"""One table of behaviours, on every type of store, in every place, over every transport."""

import functools
import hashlib
import itertools
import os
import random

import pytest
import torch
from support import ranks
from support.stores import (
    NaiveStore,
    as_array,
    noise,
    run_workers,
    same,
    servers,
    small_integers,
    some_rows,
    worker_group,
)

import paceline
from paceline import SparseRows, kvstore

TALL = (4500, 64)  # Three blocks on one server, and a shard on each of three.
DTYPES = ["float64", "float16", "bfloat16", "int8", "uint8", "int16", "int32", "int64"]
SHAPES = [(), (1,), (0,), (0, 3), (3, 0), (7, 1, 3), (30001,), (2, 140001), TALL]


def summed(store, make):
    return functools.reduce(torch.add, map(make, range(store.num_workers)))


def rank_zero_initialises(store):
    store.init([3, "3"], [given := small_integers(TALL, store.rank), torch.full((2,), store.rank + 5.0)])
    given.fill_(-1)
    same(store.pull(3), small_integers(TALL, 0))
    same(store.pull("3"), [5.0, 5.0])
    with pytest.raises(ValueError, match="Key 3 is already initialised"):
        store.init(3, given)
    same(store.broadcast("b", mine := small_integers(5, store.rank)), small_integers(5, 0))
    same(mine, small_integers(5, 0))
    store.broadcast("c", mine := small_integers(5, store.rank), outs := [torch.empty(5), torch.empty(5)])
    same(
        torch.stack([mine, *outs]),
        torch.stack([small_integers(5, store.rank), small_integers(5, 0), small_integers(5, 0)]),
    )


def keys_are_declared_in_any_order(store):
    keys = [f"order {n}" for n in range(4)]
    for n in range(4) if store.rank % 2 else reversed(range(4)):
        store.init(keys[n], torch.full((n + 1,), float(n)))
    same(torch.cat(store.pull(keys)), [0.0, 1, 1, 2, 2, 2, 3, 3, 3, 3])


def the_sum_over_devices_repeats_and_workers_replaces_the_value(store):
    store.init("sum", torch.ones(TALL))
    parts = [small_integers(TALL, store.rank, n) for n in range(3)]
    store.push(["sum", "sum"], [parts[:2], parts[2]])
    for part in parts:
        part.fill_(-1)
    expected = summed(store, lambda rank: sum(small_integers(TALL, rank, n) for n in range(3)))
    store.pull("sum").zero_()
    outs = [torch.empty(TALL), torch.empty(TALL)]
    assert store.pull("sum", outs) is outs
    same(torch.stack(outs), torch.stack([expected, expected]))


def pushpull_overwrites_its_value_or_its_out(store):
    store.init(["x", "y"], [torch.zeros(TALL)] * 2)
    x, y, out = small_integers(TALL, store.rank, 0), small_integers(TALL, store.rank, 1), torch.empty(TALL)
    sums = [summed(store, lambda rank, n=n: small_integers(TALL, rank, n)) for n in range(2)]
    same(store.pushpull("x", x, out), sums[0])
    same(x, small_integers(TALL, store.rank, 0))
    store.pushpull(["x", "y"], [x, y], [y, x])
    same(y, sums[0])
    same(x, sums[1])
    work = store.pushpull("x", y, async_op=True)
    assert isinstance(work, torch.distributed.Work)
    assert work.wait() and work.result()[0] is y
    same(y, sums[0] * store.num_workers)


def any_shape(store):
    keys = [f"shape {shape}" for shape in SHAPES]
    store.init(keys, [small_integers(shape, 9) for shape in SHAPES])
    for shape, pulled in zip(SHAPES, store.pull(keys), strict=True):
        same(pulled, small_integers(shape, 9))
    pulled = store.pushpull(keys, [small_integers(shape, store.rank) for shape in SHAPES])
    for shape, value in zip(SHAPES, pulled, strict=True):
        same(value, summed(store, functools.partial(small_integers, shape)))


def any_dtype(store):
    dtypes = [getattr(torch, name) for name in DTYPES]
    store.init(DTYPES, [torch.zeros(7, 3, dtype=dtype) for dtype in dtypes])
    pulled = store.pushpull(
        DTYPES, [[small_integers((7, 3), store.rank, dtype=d) for _ in "ab"] for d in dtypes]
    )
    for dtype, values in zip(dtypes, pulled, strict=True):
        same(values[1], 2 * summed(store, functools.partial(small_integers, (7, 3), dtype=dtype)))
    store.push(DTYPES, [some_rows((7, 3), 9, store.rank, dtype=dtype) for dtype in dtypes])
    for dtype, value in zip(dtypes, store.pull(DTYPES), strict=True):
        same(value, summed(store, lambda r: torch.from_numpy(as_array(some_rows((7, 3), 9, r)))).to(dtype))


def bools_add_as_or(store):
    store.init("flags", torch.zeros(3, 1, dtype=torch.bool))
    flags = torch.tensor([[True], [False], [store.rank == 0]])
    for pushed in ([flags, flags], SparseRows([0, 2, 0], flags[[0, 2, 0]], 3)):
        store.push("flags", pushed)
        assert store.pull("flags").view(torch.uint8).tolist() == [[1], [0], [1]]


def any_strides(store):
    store.init("strided", small_integers((6, 5), 1).T)
    same(store.pull("strided"), small_integers((6, 5), 1).T)
    store.push("strided", [small_integers((5, 12), 2)[:, ::2], torch.ones(1).expand(5, 6).requires_grad_()])
    expected, around = (small_integers((5, 12), 2)[:, ::2] + 1) * store.num_workers, torch.zeros(6, 10)
    store.pull("strided", [around[:, 1::2].T, parameter := torch.nn.Parameter(torch.zeros(5, 6))])
    same(around, torch.stack([torch.zeros(6, 5), expected.T], 2).view(6, 10))
    same(parameter.detach(), expected)


def sparse_rows(store):
    store.init("rows", start := small_integers(TALL, 7))
    rows = store.row_sparse_pull("rows", [4499, 3, 2000, 3, 0])
    assert isinstance(rows, SparseRows) and (rows.ids.tolist(), rows.height) == ([0, 3, 2000, 4499], 4500)
    same(rows.values, start[rows.ids])
    assert store.row_sparse_pull("rows", []).values.shape == (0, 64)
    store.set_optimizer("sgd", lr=1.0, keys="rows")
    model = NaiveStore({"rows": start})
    model.lr = 1.0
    for step, count in enumerate([5, 0, 6000, 40]):
        pushes = [[some_rows(TALL, count, step, rank)] for rank in range(store.num_workers)]
        if step == 3:
            pushes[-1] = [small_integers(TALL, step)]
        mine = pushes[store.rank][0]
        store.push("rows", mine if step else mine.to_sparse())
        model.round("rows", pushes)
        same(store.row_sparse_pull("rows", torch.arange(4500).flip(0)).values, model.values["rows"])


def a_learning_rate_of_zero_keeps_the_value(store):
    store.init("still", start := noise(9, 1))
    store.set_optimizer("sgd", lr=0.5, keys=["still"])
    store.set_optimizer("sgd", lr=0, keys=["still"])
    same(store.pushpull("still", torch.ones(9)), start)


def compression(store):
    model = NaiveStore({"packed": torch.zeros(140001)})
    store.init("packed", torch.zeros(140001))
    kinds = [{"type": "2bit"}] * 2 + [{"type": "2bit", "threshold": 0.75}, {"type": "fp16"}, {"type": "bf16"}]
    for step, model.compression in enumerate([*kinds, None]):
        store.set_gradient_compression(model.compression)
        pushes = [[noise(140001, step, r, device) for device in range(2)] for r in range(store.num_workers)]
        pushes[0][0][:2] = torch.tensor([0.5, -0.5])
        store.push("packed", pushes[store.rank])
        model.round("packed", pushes)
        same(store.pull("packed"), model.values["packed"])


def training(store):
    """Returns a digest of the bits, which depend on the number of workers alone."""
    store.init("trained", noise(TALL, 0))
    store.set_optimizer("adam", lr=0.01, weight_decay=0.1, keys="trained")
    for step in range(4):
        rows = some_rows(TALL, 3000, step, store.rank, make=noise)
        store.push("trained", rows if step % 2 else noise(TALL, step, store.rank))
    return hashlib.sha256(store.pull("trained").numpy()).hexdigest()


def behave(store):
    for behaviour in (
        rank_zero_initialises,
        keys_are_declared_in_any_order,
        the_sum_over_devices_repeats_and_workers_replaces_the_value,
        pushpull_overwrites_its_value_or_its_out,
        any_shape,
        any_dtype,
        bools_add_as_or,
        any_strides,
        sparse_rows,
        a_learning_rate_of_zero_keeps_the_value,
        compression,
    ):
        behaviour(store)
        store.barrier()
    return training(store)


@functools.cache
def digests(workers):
    with worker_group(workers) as stores:
        return run_workers(training, stores)


@pytest.mark.parametrize("kind", ["local", "Device"])
def test_in_one_process(kind):
    with kvstore.create(kind) as store:
        assert (store.type, store.rank, store.num_workers) == (kind.lower(), 0, 1)
        assert [behave(store)] == digests(1)


@pytest.mark.parametrize(
    ("workers", "count", "transport"),
    [(1, 3, "shm"), (3, 1, "shm"), (3, 2, "tcp"), (2, 3, "tcp"), (2, 1, "grpc"), (1, 2, "grpc")],
)
def test_on_servers(workers, count, transport):
    with worker_group(workers, "dist_sync", count, transport) as stores:
        assert run_workers(behave, stores) == digests(workers)


def behave_in_a_job(kind):
    with kvstore.create(kind) as store:
        assert (store.rank, store.num_workers) == (paceline.rank(), paceline.world_size())
        return behave(store)


@pytest.mark.parametrize(("workers", "kind"), [(1, "dist_sync"), (2, "dist_device_sync"), (3, "DIST_SYNC")])
def test_inside_the_workers(workers, kind):
    assert ranks.run(behave_in_a_job, kind, ranks=workers) == digests(workers)


def two_stores():
    assert os.environ["PACELINE_SERVERS"]
    with kvstore.create("dist_sync") as first, kvstore.create("dist_sync") as second:
        second.init("trained", torch.ones(1))
        return training(first), second.pull("trained").item()


def test_on_the_servers_of_a_job_each_store_has_its_own_keys():
    with servers(2) as addresses:
        results = ranks.run(two_stores, env={"PACELINE_SERVERS": ",".join(addresses)})
    assert results == [(digest, 1.0) for digest in digests(2)]


def random_calls(seed, store):
    """All workers make the same calls, each with its own values, priorities and moments of waiting."""
    shapes = {"tall": (2500, 64), "wide": (40, 500), 0: (5, 2), 1: (3,), "scalar": ()}
    common, own = random.Random(seed), random.Random(f"{seed} {store.rank}")
    model, later = NaiveStore({key: torch.zeros(shape) for key, shape in shapes.items()}), []
    store.init(list(shapes), [torch.zeros(shape) for shape in shapes.values()])

    def values(key, *seed):
        rng = random.Random(repr(seed))
        if shapes[key] and not model.compression and rng.random() < 0.4:
            return [some_rows(shapes[key], rng.choice([0, 3, 3000]), *seed)]
        return [small_integers(shapes[key], *seed, device) for device in range(rng.choice([1, 1, 2]))]

    for step in range(70):
        call = common.choice(["push"] * 4 + ["pull", "pushpull"] * 2 + ["rows", "rule", "compress"])
        keys = common.sample(list(shapes), common.randint(1, 3))
        options = {"priority": own.randint(-3, 3), "async_op": own.random() < 0.7}
        if call == "rule":
            model.lr = common.choice([None, 0.5, 1.0, 2.0])
            store.set_optimizer("sgd", lr=model.lr) if model.lr else store.set_optimizer(None)
            continue
        if call == "compress":
            model.compress(common.choice([None, {"type": "2bit", "threshold": 4}]))
            store.set_gradient_compression(model.compression)
            continue
        mine, outs = [], [torch.empty(shapes[key]) for key in keys]
        for n, key in enumerate(keys if "push" in call else []):
            model.round(key, pushes := [values(key, step, n, rank) for rank in range(store.num_workers)])
            mine.append(pushes[store.rank])
        expected = [model.values[key] for key in keys]
        if call == "push":
            work, outs, expected = store.push(keys, mine, **options), [], []
            for value in [] if options["async_op"] else itertools.chain(*mine):
                (value.values if isinstance(value, SparseRows) else value).fill_(-77)
        elif call == "rows":
            ids = own.choices(range(2500), k=50)
            work = store.row_sparse_pull("tall", ids, **options)
            outs, expected = None, [model.values["tall"][sorted(set(ids))]]
        else:
            work = getattr(store, call)(keys, *[mine] * (call == "pushpull"), outs, **options)
        later.append((work, options["async_op"], outs, expected))
        while later and (own.random() < 0.1 or step == 69):
            check(*later.pop(own.randrange(len(later))))
    for each in later:
        check(*each)
    for key, value in zip(shapes, store.pull(list(shapes)), strict=True):
        same(value, model.values[key])


def check(result, is_work, outs, expected):
    if is_work:
        result.wait()
    if outs is None:
        outs = [(result.result()[0] if is_work else result).values]
    for out, value in zip(outs, expected, strict=True):
        same(out, value)


SEEDS = range(int(os.environ.get("PACELINE_TEST_SEEDS", 4)))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_calls_give_what_their_order_gives(seed):
    random_calls(seed, kvstore.create())
    with worker_group(1 + seed % 3, "dist_sync", 1 + seed // 2 % 3, ["shm", "tcp"][seed % 2]) as stores:
        run_workers(functools.partial(random_calls, seed), stores)


def test_random_calls_inside_the_workers():
    def work():
        for seed in SEEDS[::4]:
            with kvstore.create("dist_sync") as store:
                random_calls(seed, store)

    ranks.run(work, ranks=3)
