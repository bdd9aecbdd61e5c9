"""What `Endpoint` promises while its peers live, on every transport."""

import pickle
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.endpoints import TRANSPORTS, child
from support.values import described, random_value
from support.waiting import eventually

from paceline import Endpoint, PacelineError
from paceline.wire.endpoint.protocol import OVERHEAD, WINDOW

MIB = 1 << 20


def echo(listen, parent):
    with Endpoint(listen) as endpoint:
        endpoint.send(parent, "address", endpoint.address)
        while True:
            endpoint.send(parent, "back", endpoint.recv("forth"))


def test_values_cross_to_another_process_and_back(listen, a):
    rng = random.Random(0)
    sizes = [16 * 1024 - 30, 16 * 1024, MIB - 1, MIB + 1, 5 * MIB + 3]
    values = [random_value(rng) for _ in range(300)] + [[rng.randbytes(size), "end"] for size in sizes]
    values += [[torch.full((at % 7 * 100,), at) for at in range(1000)], list(range(100_000))]
    with child(echo, listen, a.address):
        peer = a.recv("address", 60)
        for value in values:
            a.send(peer, "forth", value)
            assert described(a.recv("back", 30)) == described(value)
        assert {TRANSPORTS[each.stream.transport] for each in a._loop.connections} == {listen}


def test_keys_are_apart_and_each_is_in_order(a, b):
    keys = [1, "1", "", -(1 << 63), "é"]
    for number in range(20):
        for key in keys:
            a.send(b.address, key, (key, number))
    for key in reversed(keys):
        assert [b.recv(key) for _ in range(20)] == [(key, number) for number in range(20)]
    b.send(b.address, np.int64(1), None)
    assert b.recv(1) is None


def test_a_sender_may_reuse_and_a_receiver_owns(a, b):
    for count in 4, MIB:
        tensor = torch.zeros(count)
        for _ in range(3):
            a.send(b.address, "k", tensor.add_(1))
        tensor.zero_()
        assert [each.unique().item() for each in [b.recv("k") for _ in range(3)]] == [1, 2, 3]


@pytest.mark.parametrize("nbytes", [0, 3 * MIB, WINDOW + 1])
def test_a_full_key_blocks_its_sender_and_no_other_key(a, b, nbytes):
    padding = torch.empty(nbytes, dtype=torch.uint8)
    room = -(-WINDOW // (nbytes + OVERHEAD + 30))
    a.send(b.address, "other", "first")
    [sender] = a._senders.values()
    sent = 0
    while sender._outstanding.get("full", 0) < WINDOW and sent <= 2 * room:
        a.send(b.address, "full", (sent, padding))
        sent += 1
    assert max(1, room - 2) <= sent <= room + 2
    with pytest.raises(TimeoutError, match="no room for key 'full'"):
        a.send(b.address, "full", (sent, padding), timeout=0.05)
    waiting = a.isend(b.address, "full", ("last", padding))
    a.send(b.address, "other", "second")
    assert [b.recv("other"), b.recv("other")] == ["first", "second"] and not waiting.is_completed()
    assert b.recv("full")[0] == 0
    waiting.wait(30)
    assert [b.recv("full")[0] for _ in range(sent)] == [*range(1, sent), "last"]


def test_used_up_keys_leave_no_state(a, b):
    for key in range(1100):  # More than a window's worth.
        a.send(b.address, key, key)
        assert b.recv(key) == key
    with pytest.raises(TimeoutError, match="Nothing came"):
        b.recv("never", 0)
    [sender] = a._senders.values()
    [receiver] = b._inbox.peers.inbound
    assert not (sender._queues or sender._ready or b._inbox._arrivals or b._inbox._receives)
    eventually(lambda: len(sender._outstanding) == len(receiver._outstanding) <= 256)


def test_large_values_sent_at_each_other_and_at_oneself(a, b):
    def exchange(own, other, fill):
        own.send(other.address, "k", torch.full((10 * MIB,), fill))
        return own.recv("k").unique().item()

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(exchange, [a, b], [b, a], [1.0, 2.0])) == [2, 1]
    assert exchange(a, a, 3.0) == 3


def test_many_threads_and_short_timeouts_lose_and_repeat_nothing(a, b):
    def persist(call, rng):
        while True:
            try:
                return call(rng.choice([None, 0, 0.0005]))
            except TimeoutError:
                pass

    def send(thread):
        rng = random.Random(thread)
        for number in range(150):
            value = thread, number, torch.full((rng.choice([1, 1, 200_000]),), number)
            persist(lambda timeout, value=value: a.send(b.address, thread % 2, value, timeout), rng)
            value[2].fill_(-1)

    def receive(thread):
        rng = random.Random(thread)
        got = (persist(lambda timeout: b.recv(thread % 2, timeout), rng) for _ in range(150))
        return [(sender, number) for sender, number, tensor in got if (tensor == number).all()]

    with ThreadPoolExecutor(8) as pool:
        sends = pool.map(send, range(4))
        received = list(pool.map(receive, range(4)))
        list(sends)
    assert sorted(pair for got in received for pair in got) == [(t, n) for t in range(4) for n in range(150)]
    assert all(sorted(got, key=lambda pair: pair[0]) == sorted(got) for got in received)


def test_a_value_that_comes_just_after_the_timeout_is_not_put_back(monkeypatch):
    def too_late(receive, _):
        for number in range(2):
            a.isend(a.address, "k", number)
        eventually(lambda: receive.done)
        return False

    with Endpoint() as a:
        with monkeypatch.context() as patch:
            patch.setattr(a._driver, "wait", too_late)
            assert a.recv("k", 0) == 0
        assert a.recv("k", 30) == 1


def test_work_completes_with_nobody_waiting(a, b):
    first, second = b.irecv("k"), b.irecv("k")
    with pytest.raises(TimeoutError, match="did not complete"):
        first.wait(0.01)
    future = second.get_future().then(lambda done: done.value() + 1)
    sends = [a.isend(b.address, "k", torch.ones(2 * MIB)), a.isend(b.address, "k", 41)]
    eventually(lambda: all(work.is_completed() for work in [*sends, first, second]))
    assert first.result().sum() == 2 * MIB and first.result() is first.result() and future.wait() == 42


def test_close_wakes_waiting_calls_and_refuses_new_ones(a, b):
    a.send(b.address, "full", bytes(WINDOW))
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(a.recv, key) for key in (1, 2)] + [pool.submit(a.send, b.address, "full", 1)]
        eventually(lambda: len(a._driver._followers) == 2)
        a.close()
        calls += [pool.submit(a.irecv, 1), pool.submit(a.isend, b.address, 1, 1)]
        for call in calls:
            with pytest.raises(PacelineError, match=f"{a.address} is closed"):
                call.result(30)
    assert len(b.recv("full")) == WINDOW
    with pytest.raises(TimeoutError, match="Nothing came"):
        b.recv("full", 0.02)


def test_close_delivers_what_waits_for_room_or_says_that_it_did_not(a, b, monkeypatch):
    for number in range(3):
        a.isend(b.address, "k", (number, bytes(WINDOW)))
    closing = threading.Thread(target=a.close)
    closing.start()
    assert [b.recv("k", 30)[0] for _ in range(3)] == [0, 1, 2]
    closing.join()
    monkeypatch.setattr("paceline.wire.endpoint.endpoint.LINGER_SECONDS", 0.05)
    with pytest.warns(RuntimeWarning, match="may be lost"), Endpoint() as c:
        c.send(b.address, "k", bytes(WINDOW))
        stuck = c.isend(b.address, "k", 1)
    assert "was closed first" in str(stuck.exception())


def idle(listen, parent):
    with Endpoint(listen) as endpoint:
        endpoint.send(parent, "address", endpoint.address)
        endpoint.recv("go")
        start = time.process_time()
        time.sleep(0.3)
        with pytest.raises(TimeoutError, match="Nothing came"):
            endpoint.recv("never", 0.3)
        endpoint.send(parent, "seconds", time.process_time() - start)


def test_waiting_uses_no_core(listen, a):
    with child(idle, listen, a.address):
        a.send(a.recv("address", 60), "go", None)
        assert a.recv("seconds", 30) < 0.1


@pytest.mark.slow
def test_a_value_just_over_2_gib(a, b):
    count = (1 << 28) + 1
    tensor = torch.empty(count, dtype=torch.int64)  # Pages that are never written cost nothing to read.
    marks = torch.arange(0, count, 1 << 24)
    tensor[marks] = marks
    a.send(b.address, "k", tensor)
    got = b.recv("k")
    assert got.shape == (count,) and torch.equal(got[marks], marks) and got[-1] == count - 1


def test_bad_arguments_change_nothing():
    with Endpoint() as a:
        for call, error, words in [
            (lambda: a.send(a.address, 1.5, 0), TypeError, "key is an int or a string"),
            (lambda: a.send(a.address, 1 << 64, 0), ValueError, "64 bits"),
            (lambda: a.recv("k" * 5000), ValueError, "at most 4096"),
            (lambda: a.send(a.address, "k", [set()]), TypeError, r"value\[0\]"),
            (lambda: a.send("nowhere", "k", 0), ValueError, "not an address"),
            (lambda: a.send(a, "k", 0), TypeError, "address is a string"),
            (lambda: a.recv("k", -1), ValueError, "timeout"),
            (lambda: a.recv("k", "1"), TypeError, "timeout"),
            (lambda: pickle.dumps(a), TypeError, "Pass its .address"),
            (lambda: Endpoint(a.address), OSError, "in use"),
        ]:
            with pytest.raises(error, match=words):
                call()
        a.send(a.address, "k", "only")
        assert a.recv("k") == "only"
