"""Who waits for whom: rounds, staleness, priorities, workers that leave, and timeouts."""

import threading

import pytest
import torch
from support.stores import (
    TIMEOUT,
    connect,
    run_workers,
    same,
    server_status,
    servers,
    small_integers,
    worker_group,
)
from support.waiting import eventually

from paceline import MismatchError, PeerError
from paceline.store.server import spill_buffer
from paceline.store.server.service import RemoteSession

TALL, ONE = (4500, 64), torch.ones(1)


def adding(stores, shape=(1,), keys=("w",)):
    """Pushes are added to the values."""
    for store in stores:
        store.init(keys, [torch.zeros(shape)] * len(keys))
        store.set_optimizer("sgd", lr=1.0, maximize=True)
    return stores


def is_waiting(store, work):
    """Answers come in order where nothing holds them back, so one for another key settles the matter."""
    store.pull("idle")
    return not work.is_completed()


@pytest.mark.parametrize("memory", [spill_buffer.MAX_MEMORY_BYTES, 1 << 20], ids=["in memory", "spilled"])
def test_a_round_counts_each_sender_once_and_a_push_never_waits(memory, monkeypatch):
    monkeypatch.setattr(spill_buffer, "MAX_MEMORY_BYTES", memory)
    with worker_group(2, count=2) as stores:
        fast, slow = adding(stores, TALL, ["w", "idle"])
        for step in range(4):
            fast.push("w", small_integers(TALL, step))
        last = fast.pull("w", async_op=True)
        fast.push("w", reused := small_integers(TALL, 4))  # Behind a pull that waits.
        reused.fill_(-1)
        total = torch.zeros(TALL)
        same(slow.pull("w"), total)
        for step in range(5):
            assert step > 3 or is_waiting(fast, last)
            total += small_integers(TALL, step) + 1
            same(slow.pushpull("w", torch.ones(TALL)), total)
            if step == 3:
                same(last.result()[0], total)


def test_a_worker_that_finishes_leaves_the_round():
    with worker_group(3) as stores:
        first, second, third = adding(stores, keys=["w", "idle"])
        third.push("w", 100 * ONE, async_op=True)
        third.close()
        second.push("w", 10 * ONE)
        same(first.pushpull("w", ONE.clone()), [111.0])
        work = first.pushpull("w", ONE.clone(), async_op=True)
        assert is_waiting(first, work)
        second.close()
        same(work.result()[0], [112.0])
        first.barrier()


def test_a_worker_that_raises_is_named():
    with worker_group(3, count=2) as stores:
        first, second, third = adding(stores)
        work = first.pushpull("w", ONE.clone(), async_op=True)
        with pytest.raises(OSError, match="disk is full"), third:
            raise OSError("the disk is full")
        for call in (work.wait, second.barrier, lambda: second.push("w", ONE)):
            with pytest.raises(PeerError, match=r"rank 2 ended with OSError\('the disk is full") as caught:
                call()
            assert caught.value.rank == 2


def test_async_workers_go_on_without_one_that_fails_and_another_may_take_its_place():
    with servers() as addresses, connect(addresses, "dist_async", 0, 2, staleness=0) as first:
        with pytest.raises(OSError, match="a fault"), connect(addresses, "dist_async", 1, 2, staleness=0):
            work = adding([first])[0].pushpull("w", ONE.clone(), async_op=True)
            raise OSError("a fault")
        same(work.result()[0], [1.0])
        with pytest.raises(PeerError, match="rank 1"):
            first.barrier()
        with connect(addresses, "dist_async", 1, 2, staleness=0) as again:
            again.push("w", ONE)
            same(first.pushpull("w", ONE.clone()), [3.0])


def test_timeouts_name_the_missing_ranks_and_the_store_goes_on():
    with worker_group(4) as stores:
        first, second, *others = adding(stores)
        first._client.timeout = others[0]._client.timeout = 0.1
        second.push("w", ONE)
        with pytest.raises(TimeoutError, match=r"rank 0 .* pushpull, waiting for ranks 2-3"):
            first.pushpull("w", mine := ONE.clone())
        with pytest.raises(TimeoutError, match=r"rank 2 .* init, waiting for rank 0"):
            others[0].init("new", ONE)
        with pytest.raises(TimeoutError, match=r"barrier, waiting for ranks 1-3"):
            first.barrier()
        first._client.timeout = others[0]._client.timeout = TIMEOUT
        with pytest.raises(TimeoutError, match=r"pull did not complete within 0\.01 s"):
            (work := second.pull("w", async_op=True)).wait(0.01)
        for store in others:
            store.push("w", ONE)
        same(torch.cat([work.result()[0], first.pull("w"), mine]), [4.0, 4.0, 1.0])


def test_shapes_are_checked_across_workers():
    with worker_group(2) as (first, second):
        first.init("w", torch.zeros(3))
        with pytest.raises(MismatchError, match=r"'w' is float32\[3\] .* rank 1 has float32\[4\]"):
            second.init("w", torch.zeros(4))
        first.close()
        with pytest.raises(PeerError, match="was to initialise key 'v'"):
            second.init("v", torch.zeros(4))


def test_two_clients_cannot_be_one_rank():
    with (
        servers() as addresses,
        connect(addresses, workers=2),
        pytest.raises(ValueError, match="already rank 0"),
    ):
        connect(addresses, workers=2)


@pytest.mark.parametrize("staleness", [0, 2])
def test_staleness_bounds_the_lead(staleness):
    with worker_group(2, "dist_async", 2, staleness=staleness) as stores:
        fast, slow = adding(stores, TALL, ["w", "idle"])
        for step in range(staleness):
            same(fast.pushpull("w", torch.ones(TALL)), torch.full(TALL, step + 1.0))
        work = fast.pushpull("w", torch.ones(TALL), async_op=True)
        assert is_waiting(fast, work)
        slow.push("w", torch.ones(TALL))
        same(work.result()[0], torch.full(TALL, staleness + 2.0))


def test_without_a_bound_async_workers_never_wait():
    with worker_group(2, "dist_async") as stores:
        fast, slow = adding(stores)
        assert [fast.pushpull("w", ONE.clone()).item() for _ in range(3)] == [1, 2, 3]
        same(slow.pull("w"), [3.0])


@pytest.mark.parametrize("kind", ["dist_sync", "dist_async"])
def test_32_clients(kind):
    def work(store):
        adding([store], (300, 64))
        for _ in range(3):
            store.pushpull("w", torch.full((300, 64), store.rank + 1.0))
        store.barrier()
        return store.pull("w")

    with worker_group(32, kind) as stores:
        same(torch.stack(run_workers(work, stores)), torch.full((32, 300, 64), 3.0 * 32 * 33 / 2))


def test_threads_may_share_a_store():
    with worker_group(1, "dist_async", 2) as (store,):
        adding([store], (300, 64))
        threads = [
            threading.Thread(target=lambda: [store.pushpull("w", torch.ones(300, 64)) for _ in range(25)])
            for _ in range(4)
        ]
        for call in (threading.Thread.start, threading.Thread.join):
            list(map(call, threads))
        same(store.pull("w"), torch.full((300, 64), 100.0))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_higher_priority_overtakes_what_is_queued(transport):
    applied, gate = [], threading.Event()

    def note(key, summed, stored):
        gate.wait(TIMEOUT)
        applied.append(key)

    with worker_group(1, transport=transport, custom_rules={"note": note}) as (store,):
        values = {"bulk": torch.zeros(16 << 20), "low": ONE, "middle": ONE, "high": ONE}
        store.init(list(values), list(values.values()))
        store.set_optimizer("note")
        for priority, (key, value) in zip([0, -1, 1, 2], values.items(), strict=True):
            store.push(key, value, priority, async_op=True)
        gate.set()
        store.barrier()
    assert applied[-2:] == ["bulk", "low"] and {"middle", "high"} < set(applied[:100])


def test_small_keys_travel_together(monkeypatch):
    frames, receive = [], RemoteSession.receive
    monkeypatch.setattr(RemoteSession, "receive", lambda s, m, n: frames.append(len(m)) or receive(s, m, n))
    with worker_group(1) as (store,):
        adding([store], keys=range(200))
        frames.clear()
        same(torch.cat(store.pushpull(range(200), list(torch.arange(200.0)[:, None]))), torch.arange(200.0))
        assert frames == [200]


def test_large_values_are_cut_over_all_servers_and_two_bits_travel_as_two_bits():
    with servers(3) as addresses, connect(addresses) as store:
        store.init("w", torch.zeros(TALL))
        before = [server_status(address) for address in addresses]
        assert [each["value_bytes"] for each in before] == [1500 * 64 * 4] * 3
        store.set_gradient_compression({"type": "2bit"})
        store.push("w", torch.ones(TALL))
        assert [
            server_status(a)["bytes_in"] - b["bytes_in"] for a, b in zip(addresses, before, strict=True)
        ] == [1500 * 64 // 4] * 3


def test_a_work_completes_with_nobody_waiting():
    with worker_group(1) as (store,):
        work = adding([store])[0].pushpull("w", value := 3 * ONE, async_op=True)
        eventually(work.is_completed)
        same(value, [3.0])
        same(store.pull("w", async_op=True).get_future().wait()[0], [3.0])
