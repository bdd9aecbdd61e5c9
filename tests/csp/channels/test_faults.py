"""Channels when processes exit, die, stop or are interrupted, and what channels leave behind."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import socket
import threading
import time

import psutil
import pytest
import torch
from support.placements import TIMEOUT, await_blocked
from support.waiting import eventually

from paceline import Channel, ChannelClosed, PeerError, go, select
from paceline.csp.channels.core import refs
from paceline.csp.channels.remote import client
from paceline.csp.channels.shm import heap, operations, zero_copy
from paceline.wire.address import Address


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("end", ["exits", "is killed"])
def test_send_exit_then_receive(other_process, end):
    def send(channel):
        channel.send(torch.arange(100_000))
        if end == "is killed":
            die()

    channel = Channel(1)
    other_process.start(send, channel).process.join()
    assert torch.equal(channel.recv(0), torch.arange(100_000))
    if end == "exits":
        with pytest.raises(TimeoutError, match="No value came"):
            channel.recv(0.15)
    else:
        with pytest.raises(PeerError, match="died"):
            channel.recv(TIMEOUT)


@pytest.mark.parametrize("closes", [False, True])
def test_values_outlive_the_channel_s_creator(other_process, closes):
    def create(out):
        out.send(own := Channel(3))
        out.recv()
        for n in range(3):
            own.send(torch.tensor(n))
        if closes:
            own.close()

    out = Channel()
    creator = other_process.start(create, out)
    theirs = out.recv(TIMEOUT)
    out.send("held")
    creator.result()
    assert [theirs.recv(0).item() for _ in range(3)] == [0, 1, 2]
    if closes:
        error, words = ChannelClosed, "has no more values"
    elif other_process.name == "hosts":
        error, words = PeerError, "has ended"
    else:
        error, words = TimeoutError, "No value came"
    with pytest.raises(error, match=words):
        theirs.recv(0.01)


def test_a_send_that_outlives_the_channel_s_server_still_delivers_a_copy(other_host, monkeypatch):
    monkeypatch.setattr(
        refs.ChannelRef, "check_abandoned", lambda _: None
    )  # As if a receiver came before the check.

    def create(out):
        own = Channel(1)
        own.send("first")
        out.send(own)
        await_blocked(own, senders=1)

    out, value = Channel(), torch.ones(3)
    creator = other_host.start(create, out)
    theirs = out.recv(TIMEOUT)
    sending = go(theirs.send, value)
    creator.result()
    assert theirs.recv(TIMEOUT) == "first"
    received = theirs.recv(TIMEOUT)
    sending.result(TIMEOUT)
    value.zero_()
    assert received.tolist() == [1, 1, 1]


def test_a_channel_on_its_way_outlives_its_creator(same_host):
    def create(out):
        own = Channel(1)
        own.send("inside")
        out.send(own)

    out = Channel(1)
    same_host.start(create, out).result()
    assert out.recv(0).recv(0) == "inside"


def test_a_channel_that_nobody_holds_any_longer_says_so(other_process):
    lost = pickle.loads(other_process.start(lambda: pickle.dumps(Channel())).result())
    with pytest.raises(PeerError, match="may have ended"):
        lost.recv()


@pytest.mark.parametrize("call", ["recv", "send", "select"])
def test_waiting_raises_once_every_other_holder_is_gone_and_one_died(other_process, call):
    def hold(channel, orders):
        orders.send(os.getpid())
        orders.recv()

    channel, orders = Channel(), [Channel(), Channel()]
    victim, survivor = (other_process.start(hold, channel, each) for each in orders)
    pid, _ = (each.recv(TIMEOUT) for each in orders)
    calls = {
        "recv": channel.recv,
        "send": lambda: channel.send(1),
        "select": lambda: select(channel.receiving(), Channel().receiving()),
    }
    waiting = go(calls[call])
    victim.kill()
    time.sleep(0.25)
    assert not waiting.done()
    orders[1].send("leave")
    survivor.result()
    with pytest.raises(
        PeerError, match=f"process {pid} died" if other_process.name == "processes" else "died"
    ):
        waiting.result(TIMEOUT)


def test_an_exception_that_ends_a_holder_is_a_death(other_process):
    channel = Channel()
    other_process.start(lambda _: 1 / 0, channel)
    with pytest.raises(PeerError, match="died"):
        channel.recv(TIMEOUT)


def test_a_parent_that_fails_does_not_wait_for_ever_for_a_child_that_waits_for_it(other_process):
    def parent():
        channel = Channel()
        multiprocessing.get_context("fork").Process(target=list, args=(channel,)).start()
        channel.send("first")
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        other_process.start(parent).result()


def test_a_lost_or_silent_server_is_a_peer_error(other_host, monkeypatch):
    def create(out):
        out.send(own := Channel())
        out.recv()
        return own

    out = Channel()
    server = other_host.start(create, out)
    theirs = out.recv(TIMEOUT)
    waiting = go(theirs.recv)
    with pytest.raises(TimeoutError):
        theirs.recv(0.01)
    server.kill()
    with pytest.raises(PeerError, match="connection to its server was lost"):
        waiting.result(TIMEOUT)
    out = Channel()
    server = other_host.start(create, out)
    theirs = out.recv(TIMEOUT)
    os.kill(server.process.pid, signal.SIGSTOP)
    eventually(lambda: psutil.Process(server.process.pid).status() == psutil.STATUS_STOPPED)
    monkeypatch.setattr(client, "SILENT_SECONDS", 0.1)
    with pytest.raises(PeerError, match="did not answer"):
        theirs.send(1, timeout=0)


def test_a_receiver_that_died_waiting_takes_nothing(other_process):
    channel = Channel()
    victim = other_process.start(Channel.recv, channel)
    await_blocked(channel, receivers=1)
    survivor = other_process.start(Channel.recv, channel)
    await_blocked(channel, receivers=2)
    victim.kill()
    channel.send("for the living")
    assert survivor.result() == "for the living"


def test_a_stopped_receiver_holds_up_neither_a_timeout_nor_a_select(same_host):
    stuck, other = Channel(), Channel()
    stopped = same_host.start(Channel.recv, stuck)
    await_blocked(stuck, receivers=1)
    os.kill(stopped.process.pid, signal.SIGSTOP)
    eventually(lambda: psutil.Process(stopped.process.pid).status() == psutil.STATUS_STOPPED)
    selecting = go(select, stuck.sending("no"), other.sending("yes"))
    with pytest.raises(TimeoutError):
        stuck.send("no", timeout=0.01)
    assert other.recv(TIMEOUT) == "yes" and selecting.result() == (1, None)
    os.kill(stopped.process.pid, signal.SIGCONT)
    stuck.send("now")
    assert stopped.result() == "now"


def assert_heap_is_consistent(backend):
    """Every list is doubly linked and counted, and the records in them and the free ones fill the heap."""
    backend.notify_all()

    def word(offset):
        return backend._words[offset // 8]

    sizes = {}
    for head in range(heap.RECEIVERS, heap.QUEUE + 1, heap.LIST_STEP):
        previous = head
        record = word(head + heap.NEXT)
        count = 0
        while record != head:
            assert word(record + heap._PREVIOUS) == previous
            assert word(record + heap._LIST) == head
            assert record not in sizes
            sizes[record] = 1 << word(record + heap._ORDER)
            previous = record
            record = word(record + heap.NEXT)
            count += 1
        assert word(head + heap._PREVIOUS) == previous
        assert word(head + heap.COUNT) == count
    for order in range(heap._MIN_ORDER, 40):
        record = word(heap._FREE_LISTS + 8 * order)
        while record:
            assert record not in sizes
            sizes[record] = 1 << order
            record = word(record + heap.NEXT)
    assert sum(sizes.values()) == word(heap.TOP) - heap.FIRST_RECORD


@pytest.mark.parametrize("capacity", [0, 4])
def test_killing_senders_and_receivers_at_any_moment(same_host, capacity):
    """Each victim notes in shared memory what it has been told, and is killed at a random moment."""

    def kill_repeatedly(channel):
        notes = torch.zeros(3, dtype=torch.int64).share_memory_()
        rng = random.Random(0)
        got, lives = [], []

        def send(life):
            for number in itertools.count():
                channel.send((life, number, torch.full((rng.choice([1, 300, 50_000]),), number)))
                notes[0] = number + 1

        def receive_and_return(_):
            while True:  # Nearly all of this is spent under the lock.
                notes[0] += 1
                for _ in range(200):
                    channel._ref.backend.notify_all()
                    select(side.sending(0), side.receiving(), default=True)

        def collect():
            while True:
                with contextlib.suppress(PeerError):
                    for life, number, tensor in channel:
                        assert (tensor == number).all(), "it is torn"
                        got.append((life, number))
                    return

        side, collector = Channel(2), go(collect)
        for life in range(24):
            notes.zero_()
            if not (pid := os.fork()):
                try:
                    (send if life % 2 else receive_and_return)(life)
                finally:
                    os._exit(1)
            eventually(lambda: notes[0] > 0)
            time.sleep(rng.random() * 0.002)
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            lives.append(notes[0].item() if life % 2 else 0)
        channel.close()
        collector.result(TIMEOUT)
        for each in (channel, side):
            each._ref.backend.check_holders(force=True)
            assert_heap_is_consistent(each._ref.backend)
        return lives, got

    lives, got = same_host.start(lambda: kill_repeatedly(Channel(capacity))).result()
    for life, acknowledged in enumerate(lives):
        numbers = [number for by, number in got if by == life]
        assert numbers == list(range(len(numbers))) and acknowledged <= len(numbers) <= acknowledged + 1


def test_a_process_killed_inside_the_lock_leaves_its_change_undone(same_host):
    """Its kernels loop in compiled code, so that most kills fall inside a transaction."""

    def kill_repeatedly():
        channel, rng, repairs = Channel(1000), random.Random(1), 0
        for number in range(3):
            channel.send(number)
        pickle.dumps(channel)
        backend, started = channel._ref.backend, torch.zeros(()).share_memory_()
        for _ in range(200):
            started.zero_()
            if not (pid := os.fork()):
                while True:
                    for _ in range(300):
                        backend._operate(operations.ALLOCATE, 1, rng.choice([0, 500]), heap.IN_USE)
                    started.fill_(1)
                    backend._operate(operations.RECLAIM, 1)
            eventually(lambda: started > 0)
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            repairs += backend._words[heap._LOG_LENGTH // 8] > 0
            assert backend.check_holders(force=True)[0]
            assert_heap_is_consistent(backend)
            if repairs == 4:
                break
        return repairs, [channel.recv(0) for _ in range(3)]

    assert same_host.start(kill_repeatedly).result() == (4, [0, 1, 2])


def test_ctrl_c_in_a_blocked_call_has_no_effect(placement, subprocesses):
    def interrupt_each(channel):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        quiet = Channel()
        calls = channel.recv, lambda: channel.send(1), lambda: select(channel.sending(1), quiet.receiving())
        for call in calls:
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.03)
                call()
        return select(channel.receiving(), channel.sending(1), default=True)

    if placement.name == "threads":
        assert subprocesses.start(lambda: interrupt_each(Channel())).result() == (None, None)
    else:
        assert placement.start(interrupt_each, Channel()).result() == (None, None)


def test_a_receive_that_is_interrupted_at_any_moment_loses_nothing(placement, subprocesses):
    def drain(channel, count):
        def interrupt(_, frame):
            while frame and frame.f_code is not Channel.recv.__code__:
                frame = frame.f_back
            if frame and armed:
                armed.clear()
                raise KeyboardInterrupt

        got, interruptions, armed, rng = [], 0, [], random.Random(0)
        signal.signal(signal.SIGALRM, interrupt)
        while len(got) < count:
            try:
                armed.append(True)
                signal.setitimer(
                    signal.ITIMER_REAL, rng.choice([1e-6, 1e-5, 1e-4, 5e-4]) * (1 + rng.random())
                )
                for _ in range(min(20, count - len(got))):
                    got.append(channel.recv(0)[0])
            except KeyboardInterrupt:
                interruptions += 1
        return [each.item() for each in got], interruptions

    def filled(count):
        channel = Channel(count)
        for number in range(count):
            channel.send(torch.full((40_000 if number % 10 == 0 else 1,), number))
        return channel, count

    count = 300 if placement.name == "hosts" else 3000
    if placement.name == "threads":
        got, interruptions = subprocesses.start(lambda: drain(*filled(count))).result()
    else:
        got, interruptions = placement.start(drain, *filled(count)).result()
    assert got == list(range(count)) and interruptions > 10


def test_waiters_on_shared_and_remote_channels_use_no_cpu(other_process):
    def idle(channel, ready):
        for _ in range(50):
            go(channel.recv)
        ready.recv()
        time.sleep(0.15)
        before = time.process_time()
        time.sleep(0.5)
        return (time.process_time() - before) / 0.5

    channel, ready = Channel(), Channel()
    idler = other_process.start(idle, channel, ready)
    await_blocked(channel, receivers=50)
    ready.send(True)
    assert idler.result() < 0.02


def resources_in_use():
    gc.collect()
    descriptors = [os.readlink(entry) for entry in os.scandir("/proc/self/fd") if os.path.exists(entry)]
    with open("/proc/self/maps") as maps:
        segments = maps.read().count("memfd:paceline")
    threads = [thread.name for thread in threading.enumerate() if "paceline" in thread.name]
    return len(descriptors), segments, threads


def test_nothing_is_left_once_channels_are_forgotten(other_process):
    def use(orders):
        before = resources_in_use()
        theirs = pickle.loads(orders)
        theirs.send(own := Channel(1))
        with pytest.raises(TimeoutError):
            theirs.send(Channel(), timeout=0.01)
        kept = own.recv(TIMEOUT)
        carrier = pickle.loads(pickle.dumps(Channel(1)))
        carrier.send(Channel())
        del theirs, own, carrier
        assert kept.sum() == 100_000
        del kept
        eventually(lambda: resources_in_use() == before)
        return len(refs.by_name), len(refs.pinned), zero_copy._retained_bytes

    orders = Channel()
    user = other_process.start(use, pickle.dumps(orders))
    orders.recv(TIMEOUT).send(torch.ones(100_000))
    assert user.result() == (0, 0, 0)


def test_pickles_that_are_never_loaded_keep_only_so_many_channels(other_process):
    def pickle_many():
        def pickled(number):
            (channel := Channel(1)).send(number)
            return pickle.dumps(channel)

        refs._MAX_STALE_HANDLES = 3
        young = [pickled(number) for number in range(6)]
        assert pickle.loads(young[0]).recv(0) == 0
        refs._IN_FLIGHT_SECONDS = refs._next_sweep = 0
        pickles = [pickled(number) for number in range(50)]
        assert len(refs.by_name) == 3
        with pytest.raises(PeerError, match="is gone"):
            pickle.loads(pickles[0]).recv(0)
        return [pickle.loads(each).recv(0) for each in pickles[-3:]]

    assert other_process.start(pickle_many).result() == [47, 48, 49]


def test_a_drained_burst_gives_its_memory_back(shared_memory):
    channel, value = Channel(8), torch.empty(60 << 20, dtype=torch.uint8)
    pickle.loads(pickle.dumps(channel))
    for _ in range(6):
        channel.send(value)
    for _ in range(6):
        with channel.borrow():
            pass
    assert os.fstat(channel._ref.backend.descriptor).st_blocks * 512 < 256 << 20


def test_an_unauthenticated_client_at_the_server_s_port_is_turned_away(other_host):
    channel = Channel(1)
    sender = other_host.start(Channel.send, channel, "still served")
    with socket.create_connection(
        Address.parse(channel._ref.server.resource.address)[1:], TIMEOUT
    ) as intruder:
        assert intruder.getpeername()[0] == "127.0.0.1"
        intruder.sendall(b"GET / HTTP/1.1\r\n\r\n")
        with contextlib.suppress(ConnectionResetError):
            while intruder.recv(100):
                pass
    sender.result()
    assert channel.recv(0) == "still served"
