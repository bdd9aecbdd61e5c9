"""Bad arguments raise at the call, and change nothing."""

import pickle
import socket

import pytest
import torch
from support.stores import connect, same, servers, single_worker

from paceline import PacelineError, PeerError, SparseRows, kvstore
from paceline.kvstore import State

GOOD, LONG = torch.ones(4, 2), torch.ones(5, 2)
BAD = [
    (KeyError, "'nope' has not been", lambda s: s.push(["w", "nope"], [GOOD, GOOD])),
    (KeyError, "'nope' has not been", lambda s: s.pull("nope")),
    (TypeError, "int or a string, not float", lambda s: s.push(1.0, GOOD)),
    (TypeError, "int or a string, not bool", lambda s: s.init(True, GOOD)),
    (ValueError, "64 bits", lambda s: s.init(1 << 63, GOOD)),
    (ValueError, "at most 4096 bytes", lambda s: s.init("k" * 4097, GOOD)),
    (ValueError, "surrogates", lambda s: s.init("\ud800", GOOD)),
    (ValueError, "initialised twice", lambda s: s.init(["new", "new"], [GOOD, GOOD])),
    (ValueError, "already initialised", lambda s: s.init(["new", "w"], [GOOD, GOOD])),
    (TypeError, "needs a tensor, not ndarray", lambda s: s.init("new", GOOD.numpy())),
    (TypeError, "not complex64", lambda s: s.init(["new", "z"], [GOOD, GOOD.cfloat()])),
    (ValueError, "64 dimensions", lambda s: s.init("new", torch.ones([1] * 65))),
    (ValueError, "meta", lambda s: s.init("new", GOOD.to("meta"))),
    (ValueError, r"shape \[4, 2\], not \[5, 2\]", lambda s: s.broadcast("new", GOOD, LONG)),
    (ValueError, r"shape \[4, 2\], not \[5, 2\]", lambda s: s.push(["w", "v"], [GOOD, LONG])),
    (ValueError, r"shape \[4, 2\], not \[5, 2\]", lambda s: s.pushpull("w", GOOD, LONG)),
    (ValueError, r"not \[9, 2\]", lambda s: s.push("w", SparseRows([0], GOOD[:1], 9))),
    (TypeError, "holds torch.float32, not torch.float64", lambda s: s.push("w", [GOOD, GOOD.double()])),
    (TypeError, "needs a tensor, not NoneType", lambda s: s.push("w", None)),
    (TypeError, "needs a dense tensor", lambda s: s.pushpull("w", GOOD.to_sparse())),
    (ValueError, "2 keys need a list of 2", lambda s: s.push(["w", "v"], [GOOD])),
    (ValueError, "cannot be empty", lambda s: s.push("w", [])),
    (ValueError, "expanded", lambda s: s.pushpull("w", GOOD, torch.ones(1).expand(4, 2))),
    (TypeError, "priority is an int", lambda s: s.push("w", GOOD, GOOD)),
    (TypeError, "sgd cannot update key 'count'", lambda s: s.push(["w", "count"], [GOOD, torch.tensor(1)])),
    (ValueError, "Row id 4 is outside", lambda s: s.row_sparse_pull("w", [0, 4])),
    (ValueError, "Row id -1 is outside", lambda s: s.row_sparse_pull("w", [-1])),
    (TypeError, "row_ids", lambda s: s.row_sparse_pull("w", torch.ones(2))),
    (ValueError, "needs rows", lambda s: s.row_sparse_pull("count", [0])),
    (ValueError, "no optimizer 'sdg'", lambda s: s.set_optimizer("sdg")),
    (TypeError, "by its name", lambda s: s.set_optimizer(torch.optim.SGD)),
    (TypeError, "by its name", lambda s: s.set_optimizer(0)),
    (TypeError, "learning_rate", lambda s: s.set_optimizer("sgd", learning_rate=1)),
    (ValueError, "learning rate", lambda s: s.set_optimizer("sgd", lr=-1)),
    (ValueError, "NaN", lambda s: s.set_optimizer("sgd", lr=float("nan"))),
    (ValueError, "64 bits", lambda s: s.set_optimizer("sgd", lr=10**30)),
    (ValueError, "surrogates", lambda s: s.set_optimizer("\ud800")),
    (ValueError, "two numbers", lambda s: s.set_optimizer("adam", betas=(0.9, 0.9, 0.9))),
    (ValueError, "two numbers", lambda s: s.set_optimizer("adam", betas=(0.9,))),
    (ValueError, "2bit", lambda s: s.set_gradient_compression({"type": "1bit"})),
    (ValueError, "threshold", lambda s: s.set_gradient_compression({"type": "2bit", "threshold": 0})),
    (ValueError, "must have its shape", lambda s: s.write_state("w", State("sgd", 1, [LONG]))),
    (ValueError, "not an optimizer's state", lambda s: s.write_state("w", State("sgd", -1, [GOOD]))),
    (ValueError, "not an optimizer's state", lambda s: s.write_state("w", State("sgd", 1, [GOOD] * 4))),
    (TypeError, "stays in its process", pickle.dumps),
]


@pytest.mark.parametrize("count", [0, 2])
def test_bad_calls(count):
    with single_worker(count) as store:
        store.init(["w", "v", "count"], [GOOD * 0, GOOD * 0, torch.tensor(0)])
        store.set_optimizer("sgd", lr=1.0, maximize=True)
        for done, (kind, message, call) in enumerate(BAD):
            with pytest.raises(kind, match=message):
                call(store)
            same(store.pushpull("w", GOOD.clone()), GOOD * (done + 1))
        assert [key for key, *_ in store.state_outline()["keys"]] == ["w", "v", "count"]


@pytest.mark.parametrize("count", [0, 1])
def test_a_closed_store(count):
    with single_worker(count) as store:
        store.init("w", GOOD)
    store.close()
    for call in (
        lambda: store.init("new", GOOD),
        lambda: store.broadcast("new", GOOD),
        lambda: store.push("w", GOOD),
        lambda: store.pull("other"),
        lambda: store.set_optimizer("sgd"),
        store.barrier,
        store.state_dict,
    ):
        with pytest.raises(PacelineError, match="is closed"):
            call()


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        ("dist", {}, ValueError, "no store of type 'dist'"),
        (None, {}, TypeError, "is a string"),
        ("local", {"rank": 0}, ValueError, "lives in one process"),
        ("local", {"timeout": 0}, ValueError, "positive"),
        ("dist_sync", {"staleness": 1}, ValueError, "is for dist_async"),
        ("dist_async", {"staleness": -1}, ValueError, "cannot be -1"),
        ("dist_sync", {"rank": 0}, ValueError, "both its rank and num_workers"),
        ("dist_sync", {"rank": 2, "num_workers": 2}, ValueError, "no rank 2 among 2"),
        ("dist_sync", {"rank": 0, "num_workers": 2}, ValueError, "need servers="),
        ("dist_sync", {"servers": []}, ValueError, "no address"),
        ("dist_sync", {"servers": "nowhere"}, ValueError, "not an address"),
        ("dist_sync", {"servers": 7000}, TypeError, "list of addresses"),
    ],
)
def test_bad_creation(kind, options, error, message):
    with pytest.raises(error, match=message):
        kvstore.create(kind, **options)


def test_no_server_at_the_address():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(PeerError, match=f"No server answered at {address}"):
            connect([address], timeout=0.1)


def test_a_server_keeps_a_trained_value_and_checks_who_comes_for_it():
    with servers(2) as addresses:
        with connect(addresses) as store:
            store.init("w", GOOD)
            store.push("w", 2 * GOOD)
        with pytest.raises(ValueError, match="same servers in the same order"):
            connect(addresses[::-1])
        with connect(addresses) as store:
            with pytest.raises(ValueError, match=r"float32\[4, 2\] in the store, but rank 0 has float64"):
                store.init(["new", "w"], [GOOD, GOOD.double()])
            store.init(["new", "w"], [LONG, GOOD])
            same(store.pull("w"), 2 * GOOD)


def test_async_pushes_need_an_optimizer_and_a_refused_one_leaves_no_residual():
    with servers() as addresses, connect(addresses, "dist_async") as store:
        store.init(["w", "v"], [GOOD, GOOD])
        store.set_gradient_compression({"type": "2bit"})
        store.set_optimizer("sgd", lr=1.0, keys="w")
        with pytest.raises(PacelineError, match="Call set_optimizer first"):
            store.push(["w", "v"], [0.7 * GOOD, 0.4 * GOOD])
        store.set_optimizer("sgd", lr=1.0)
        same(torch.stack(store.pushpull(["w", "v"], [0.4 * GOOD, 0.4 * GOOD])), torch.stack([GOOD, GOOD]))
