"""Real servers, killed under real clients. Pushes are whole numbers, so any lost or doubled one shows."""

import contextlib
import itertools
import os
import random
import select
import shutil
import signal
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.killable import SERVING, Killable

from paceline import PeerError, SparseRows, kvstore
from paceline.fileio.atomic import TEMPORARY_PREFIX

KILLS = int(os.environ.get("PACELINE_TEST_KILLS", 100))
HEIGHT, WIDTH = 4500, 64  # Three blocks.
ONES = torch.ones(HEIGHT, WIDTH)


@pytest.fixture
def server():
    with contextlib.closing(Killable(min_log_bytes=1 << 20)) as server:
        yield server


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(4)
    yield pool
    pool.shutdown(wait=False)


def connect(address, keys=("w",), kind="dist_async", rank=0, workers=1):
    """A store whose pushes are added to its values."""
    store = kvstore.create(kind, servers=[address], rank=rank, num_workers=workers, timeout=60)
    store.set_optimizer("sgd", lr=1.0, maximize=True)
    for key in keys:
        store.init(key, torch.zeros(HEIGHT, WIDTH))
    return contextlib.closing(store)


def gradient(rank, step):
    """A push that differs from its neighbours, and the same as a dense tensor."""
    rng = random.Random(f"{rank} {step}")
    if rng.random() < 0.5:
        return (dense := ONES * rng.randrange(1, 100)), dense
    ids = torch.tensor(rng.choices(range(HEIGHT), k=rng.choice([1, 50, 3000])))
    rows = torch.full((len(ids), WIDTH), float(rng.randrange(1, 100)))
    return SparseRows(ids, rows, HEIGHT), torch.zeros(HEIGHT, WIDTH).index_add_(0, ids, rows)


def train_alone(address, rank, steps, stop):
    """Checks its own key at every step, and returns what it added to the shared one."""
    total = torch.zeros(HEIGHT, WIDTH)
    with connect(address, ["shared", 0, 1], "dist_async", rank, 2) as store:
        while not stop.is_set():
            pushed, dense = gradient(rank, steps[rank])
            total += dense
            store.push("shared", pushed)
            if pushed is dense:
                store.pushpull(rank, pulled := dense.clone())  # In place, so a retry finds other bytes.
            else:
                store.push(rank, pushed)
                pulled = store.pull(rank)
            assert torch.equal(pulled, total)
            steps[rank] += 1
    return total


def train_together(address, rank, steps, stop):
    total = torch.zeros(HEIGHT, WIDTH)
    with connect(address, ["summed"], "dist_sync", rank, 2) as store:
        store.init("stops", stops := torch.zeros(1))
        while not stops:
            pushes = [gradient(2 + each, steps[2 + rank]) for each in range(2)]
            total += pushes[0][1] + pushes[1][1]
            store.push("summed", pushes[rank][0])
            if steps[2 + rank] % 3 == 0:
                store.barrier()
            store.pushpull("stops", stops.fill_(stop.is_set()))
            assert torch.equal(store.pull("summed"), total)
            steps[2 + rank] += 1


@pytest.mark.slow
def test_kills_under_load_lose_no_push_and_double_none(server, threads, tmp_path):
    rng, steps, stop, caught = random.Random(0), [0] * 4, threading.Event(), Counter()
    server.start(tmp_path)
    workers = [
        threads.submit(train, scheme + server.address, rank, steps, stop)
        for train in (train_alone, train_together)
        for rank, scheme in enumerate(["", "tcp://"])
    ]

    def until(is_so):
        deadline = time.monotonic() + 100
        while not is_so():
            assert not [worker.result() for worker in workers if worker.done()]
            assert time.monotonic() < deadline, f"The workers are stuck at steps {steps}."
            time.sleep(0.0002)

    def is_compacting():
        return any(tmp_path.glob(f"{TEMPORARY_PREFIX}*"))

    try:
        until(lambda: all(steps))
        server.end()
        for moment in itertools.islice(itertools.cycle(["load", "replay", "return", "snapshot"]), KILLS):
            server.launch(tmp_path)
            if moment != "replay":
                assert server.status() == SERVING
            if moment == "load":
                until(lambda before=list(steps): all(map(int.__gt__, steps, before)))
            elif moment == "snapshot":
                until(is_compacting)
            time.sleep(rng.uniform(0, {"replay": 0.02, "snapshot": 0.004}.get(moment, 0.05)))
            status = server.end()
            assert status in (None, SERVING)
            is_reading = moment == "replay" and not status
            caught["replay" if is_reading else "snapshot" if is_compacting() else "load"] += 1
        server.start(tmp_path)
    finally:
        stop.set()
    first, second, *_ = (worker.result(100) for worker in workers)
    assert server.end(signal.SIGTERM) is None
    server.start(tmp_path)
    with connect(server.address, ["shared"]) as store:
        assert torch.equal(store.pull("shared"), first + second)
    print(f"Kills during {dict(caught)}; steps {steps}")
    assert caught.keys() == {"load", "replay", "snapshot"}


@contextlib.contextmanager
def forgetful_relay(port):
    """Gives its address, and an event: once set, the server's next bytes are lost with the connection."""
    loses = threading.Event()

    def relay():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
                    while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 20):
                        if source is far and loses.is_set():
                            loses.clear()
                            break
                        (near if source is far else far).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        yield f"tcp://127.0.0.1:{listener.getsockname()[1]}", loses
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("is_durable", [False, True])
def test_a_push_whose_acknowledgement_is_lost_is_applied_once(server, tmp_path, is_durable):
    server.start(tmp_path if is_durable else None)
    total = torch.zeros(HEIGHT, WIDTH)
    with forgetful_relay(server.port) as (address, loses), connect(address) as store:
        for step in range(8):
            pushed, dense = gradient(0, step)
            loses.set()
            store.push("w", pushed)
            assert torch.equal(store.pull("w"), total.add_(dense))
            assert not loses.is_set()


def push(store, times):
    for _ in range(times):
        store.pushpull("w", value := ONES.clone())
    return value


def test_a_server_killed_after_ten_pushes_returns_with_them(server, tmp_path):
    server.start(tmp_path)
    with connect(server.address) as store:
        push(store, 10)
        server.end()
        server.start(tmp_path)
        assert torch.equal(store.pull("w"), 10 * ONES)
        assert torch.equal(push(store, 1), 11 * ONES)


@pytest.mark.parametrize("returns", [False, True])
def test_a_killed_server_without_a_directory_is_a_peer_error(server, returns):
    server.start(None)
    with connect(server.address) as store:
        push(store, 10)
        server.end()
        if returns:
            server.start(None)
        with pytest.raises(PeerError, match=f"{server.address}: (what it held is gone|it no longer knows)"):
            store.pull("w")


@pytest.mark.parametrize(
    ("name", "message"), [("old", "came back with older data"), ("empty", "no longer knows")]
)
def test_clients_are_told_what_another_directory_lacks(server, tmp_path, name, message):
    server.start(tmp_path / "live")
    with connect(server.address) as store:
        push(store, 9)
        shutil.copytree(tmp_path / "live", tmp_path / "old")
        push(store, 1)
        server.end()
        server.start(tmp_path / name)
        with pytest.raises(PeerError, match=f"{server.address}: .*{message}"):
            store.pull("w")


def test_a_full_disk_stops_the_server_before_it_acknowledges(server, threads, tmp_path):
    server.start(tmp_path)
    with connect(server.address) as store:
        server.end(signal.SIGTERM)
        server.start(tmp_path, max_file_bytes=int(2.5 * ONES.nbytes))
        push(store, 1)
        pushing = threads.submit(push, store, 1)
        assert f"cannot write to {tmp_path}: [Errno 27] File too large" in server.status()
        server.end()
        assert not pushing.done()
        server.start(tmp_path)
        assert torch.equal(pushing.result(100), 2 * ONES)
