"""A store in the life of a process: deaths, Ctrl-C, forks, the garbage collector, exit and memory."""

import gc
import mmap
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.killable import Killable
from support.stores import TIMEOUT, connect, open_resources, same, servers, single_worker
from support.waiting import eventually

from paceline import PacelineError, PeerError, kvstore
from paceline.store.layout import BLOCK_BYTES
from paceline.store.server import service
from paceline.store.server.shard import DenseShard

TALL = (4500, 64)


def alone(fn, *args):
    """In the main thread of a fresh process."""
    return ranks.run(lambda _rank, _store: fn(*args), ranks=1, backend=None)[0]


def one_dies(addresses):
    service.RECONNECT_SECONDS = 0.2
    store = kvstore.create("dist_sync", servers=addresses)
    store.init("w", torch.zeros(TALL))
    store.pushpull("w", torch.ones(TALL))
    dist.barrier()
    if store.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    store.pushpull("w", torch.ones(TALL))


@pytest.mark.parametrize("count", [0, 2], ids=["embedded", "servers"])
def test_a_worker_that_dies_is_named(count, monkeypatch):
    monkeypatch.setattr(service, "RECONNECT_SECONDS", 0.2)
    with servers(count) as addresses:
        first, dead, third = ranks.outcomes(one_dies, addresses or None, ranks=3)
    assert dead is ranks.DIED
    for error in (first, third):
        assert isinstance(error, PeerError) and error.rank == 1 and "rank 1" in str(error), repr(error)


def test_a_lost_server_is_named_and_a_frozen_one_too():
    server = Killable()
    try:
        server.start(None)
        with connect([server.address], timeout=TIMEOUT) as store:
            store.init("w", torch.zeros(3))
            os.kill(server._process.pid, signal.SIGSTOP)
            eventually(lambda: "(stopped)" in Path(f"/proc/{server._process.pid}/status").read_text())
            store._client.timeout = 0.1
            with pytest.raises(TimeoutError, match=f"waiting for the server at {server.address}"):
                store.pull("w")
            store._client.timeout = TIMEOUT
            server.end()
            with pytest.raises(PeerError, match=f"Lost the server at {server.address}"):
                store.pull("w")
    finally:
        server.close()


@pytest.mark.slow
def test_embedded_servers_stay_for_the_last_worker_though_nobody_closes(tmp_path):
    (script := tmp_path / "uneven.py").write_text(
        "import torch, paceline\n"
        "store = paceline.kvstore.create('dist_sync')\n"
        "store.init('w', torch.zeros(50000))\n"
        "store.set_optimizer('sgd', lr=1.0)\n"
        "for _ in range(1 if store.rank else 300):\n"
        "    store.push('w', torch.ones(50000), async_op=True)\n"
        "if not store.rank:\n"
        "    print(store.pull('w').unique().tolist())\n"
    )
    command = [sys.executable, "-m", "paceline", "run", "-n", "2", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * TIMEOUT)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, "[-301.0]", "")


@pytest.mark.parametrize("dies", [False, True])
def test_an_embedded_server_ends_at_exit_where_no_thread_can_start(dies):
    """As in Python 3.12."""

    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    def work():
        store = kvstore.create("dist_sync")
        if store.rank == 0:
            store.close()
            threading.Thread.start = refuse
        dist.barrier()
        if store.rank == 1 and dies:
            os.kill(os.getpid(), signal.SIGKILL)
        store.close()
        return store._client._stopped.wait(TIMEOUT / 3)

    assert ranks.outcomes(work) == [True, ranks.DIED if dies else True]


def test_ctrl_c_ends_a_wait_and_the_push_still_counts():
    def work():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with kvstore.create("dist_sync") as store:
            store.init("w", torch.zeros(TALL))
            mine = torch.ones(TALL)
            if store.rank == 0:
                threading.Thread(target=interrupt_once_pushed, args=(store,)).start()
                with pytest.raises(KeyboardInterrupt):
                    store.pushpull("w", mine)
                mine.fill_(-1)
            dist.barrier()
            if store.rank == 1:
                store.push("w", mine)
            return store.pull("w").unique().tolist(), mine.unique().tolist()

    assert ranks.run(work) == [([2.0], [-1.0]), ([2.0], [1.0])]


def interrupt_once_pushed(store):
    eventually(lambda: store._client._scheduler.pending)
    os.kill(os.getpid(), signal.SIGINT)


def interrupted(store, times):
    """Each push adds one to every element of two keys, so one that is torn shows."""
    keys, shapes, rng = ["a", "b"], [TALL, (3,)], random.Random(0)
    store.init(keys, [torch.zeros(shape) for shape in shapes])
    store.set_optimizer("sgd", lr=1.0, maximize=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    delays, their_end = multiprocessing.Pipe()
    interrupter = multiprocessing.Process(
        target=interrupt_after_delays, args=(their_end, os.getpid()), daemon=True
    )
    interrupter.start()
    values = [torch.ones(shape) for shape in shapes]
    for _ in range(times):
        try:
            delays.send_bytes(str(rng.uniform(0.001, 0.005)).encode())
            while True:
                store.pushpull(keys, [value.fill_(1) for value in values])
        except KeyboardInterrupt:
            values[0].fill_(-1)
        if store.num_workers == 1:
            assert len(torch.cat([value.view(-1) for value in store.pull(keys)]).unique()) == 1
            assert (values[0] == -1).all()
    store.barrier()
    assert len(torch.cat([value.view(-1) for value in store.pull(keys)]).unique()) == 1
    interrupter.kill()


def interrupt_after_delays(pipe, process):
    while True:
        time.sleep(float(pipe.recv_bytes()))
        os.kill(process, signal.SIGINT)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["local", "shm", "tcp", "embedded"])
def test_ctrl_c_at_any_moment_tears_nothing(place):
    times = int(os.environ.get("PACELINE_TEST_INTERRUPTS", 40))
    if place == "local":
        alone(lambda: interrupted(kvstore.create(), times))
    elif place == "embedded":
        ranks.run(lambda: interrupted(kvstore.create("dist_async", timeout=TIMEOUT / 3), times))
    else:
        with servers(2, place) as addresses:
            alone(lambda: interrupted(connect(addresses, timeout=TIMEOUT / 3), times))


def test_a_second_ctrl_c_ends_an_updater_that_is_stuck():
    def stuck(*_):
        while True:
            signal.raise_signal(signal.SIGINT)

    def work():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        (store := kvstore.create()).init("w", torch.zeros(1))
        store.set_updater(stuck)
        with pytest.raises(KeyboardInterrupt):
            store.push("w", torch.ones(1))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return store.pull("w").item()

    assert alone(work) == 0


def test_a_forked_child_is_refused_and_its_end_harms_nobody():
    def child(store):
        with pytest.raises(PacelineError, match="before a fork"):
            store.pull("w")
        store.close()

    def work():
        with kvstore.create("dist_sync") as store:
            store.init("w", torch.zeros(TALL))
            (process := multiprocessing.Process(target=child, args=(store,))).start()
            process.join()
            return process.exitcode, store.pushpull("w", torch.ones(TALL)).unique().tolist()

    assert ranks.run(work) == [(0, [2.0])] * 2


@pytest.mark.parametrize("count", [0, 1], ids=["embedded", "servers"])
def test_closed_and_forgotten_stores_leave_no_threads_or_descriptors(count):
    def work(addresses):
        dist.barrier()
        before = None
        for ending in ("close", "close", "forget", "forget while busy"):
            store = kvstore.create("dist_sync", servers=addresses)
            store.init("w", torch.zeros(TALL))
            work = store.pushpull("w", value := torch.ones(TALL), async_op=True)
            if ending != "forget while busy":
                work.wait()
            if ending == "close":
                store.close()
            del store
            same(work.result()[0].unique(), [2.0])
            if before is None:
                eventually(lambda: not any("store" in each.name for each in threading.enumerate()))
                before = open_resources()
            eventually(
                lambda b=before: all(now <= then for now, then in zip(open_resources(), b, strict=True))
            )
        return value.sum().item()

    with servers(count) as addresses:
        assert ranks.run(work, addresses or None) == [2.0 * 4500 * 64] * 2


@pytest.mark.parametrize("closes", [True, False])
def test_values_are_freed_without_the_cycle_collector(closes, monkeypatch):
    shards, make = weakref.WeakSet(), DenseShard.__init__
    monkeypatch.setattr(DenseShard, "__init__", lambda shard, *args: shards.add(shard) or make(shard, *args))
    gc.disable()
    try:
        (store := kvstore.create()).init("w", torch.zeros(TALL))
        store.push("w", torch.ones(TALL))
        assert len(shards) == 1
        store.close() if closes else (store := None)
        assert not shards
    finally:
        gc.enable()


def resident(process):
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1]) << 10


@pytest.mark.slow
def test_a_server_needs_little_more_memory_than_its_values_and_state():
    server, value, peak = Killable(), torch.ones(1 << 18, 64), 0
    try:
        server.start(None)
        with (
            connect([server.address], workers=2) as fast,
            connect([server.address], rank=1, workers=2) as slow,
        ):
            for key, pushed in enumerate([value[:4500], value]):
                before = resident(server._process.pid)
                fast.init(key, pushed)
                fast.set_optimizer("adam")
                for store in (fast, fast, fast, slow, slow, slow):
                    store.push(key, pushed)
                    peak = max(peak, resident(server._process.pid))
                fast.pull(key)
        for_each_client = (32 << 20) + 8 * BLOCK_BYTES
        assert 3 * value.nbytes * 0.9 < peak - before < 1.2 * 3 * value.nbytes + for_each_client
    finally:
        server.close()


@pytest.mark.slow
def test_a_value_just_over_2_gib():
    """Pages of zeros that are only read take no memory."""
    size = (1 << 31) + 4096
    value = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.int64).view(-1, 512)
    rows = [0, len(value) // 2, len(value) - 2, len(value) - 1]
    value[rows] = torch.arange(1, 5)[:, None]
    with single_worker(1) as store:
        store.init("huge", value)
        same(store.row_sparse_pull("huge", rows).values, value[rows])
        value[rows] += 4
        store.push("huge", value)
        same(store.row_sparse_pull("huge", rows).values[:, -1], [5, 6, 7, 8])


@ranks.needs_shm
def test_an_ended_connection_gives_its_memory_back_without_a_collection():
    def rings():
        return Path("/proc/self/maps").read_text().count("memfd:paceline")

    def main():
        gc.disable()
        with servers() as addresses, connect(addresses) as store:
            store.init("w", torch.zeros(3))
            before = rings()
            for _ in range(5):
                with store._client._lock:
                    store._client._stubs[0].connection.abort(ConnectionResetError())
                store.pull("w")
            eventually(lambda: rings() == before > 0)

    alone(main)
