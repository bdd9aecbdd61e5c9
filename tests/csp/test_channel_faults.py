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
from support.reaches import PATIENCE, await_blocked, eventually

from paceline import Channel, ChannelClosed, PeerError, go, select
from paceline.csp.channels.core import refs
from paceline.csp.channels.remote import client
from paceline.csp.channels.shm import heap, zero_copy
from paceline.wire.address import Address


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("end", ["exits", "is killed"])
def test_send_exit_then_receive(apart, end):
    def send(channel):
        channel.send(torch.arange(100_000))
        if end == "is killed":
            die()

    channel = Channel(1)
    apart.start(send, channel).process.join()
    assert torch.equal(channel.recv(0), torch.arange(100_000))
    with pytest.raises(TimeoutError if end == "exits" else PeerError):
        channel.recv(0.15 if end == "exits" else PATIENCE)


@pytest.mark.parametrize("closes", [False, True])
def test_values_outlive_the_channel_s_creator(apart, closes):
    def create(out):
        out.send(own := Channel(3))
        out.recv()
        for n in range(3):
            own.send(torch.tensor(n))
        if closes:
            own.close()

    out = Channel()
    creator = apart.start(create, out)
    theirs = out.recv(PATIENCE)
    out.send("held")
    creator.result()
    assert [theirs.recv(0).item() for _ in range(3)] == [0, 1, 2]
    with pytest.raises(ChannelClosed if closes else PeerError if apart.name == "hosts" else TimeoutError):
        theirs.recv(0.01)


def test_a_send_that_outlives_the_channel_s_home_still_delivers_a_copy(afar, monkeypatch):
    monkeypatch.setattr(refs.Hold, "check_company", lambda _: None)  # As if a receiver came within the nap.

    def create(out):
        own = Channel(1)
        own.send("first")
        out.send(own)
        await_blocked(own, senders=1)

    out, value = Channel(), torch.ones(3)
    creator, theirs = afar.start(create, out), out.recv(PATIENCE)
    sending = go(theirs.send, value)
    creator.result()
    assert theirs.recv(PATIENCE) == "first"
    received = theirs.recv(PATIENCE)
    sending.result(PATIENCE)
    value.zero_()
    assert received.tolist() == [1, 1, 1]


def test_a_channel_on_its_way_outlives_its_creator(beside):
    def create(out):
        own = Channel(1)
        own.send("inside")
        out.send(own)

    out = Channel(1)
    beside.start(create, out).result()
    assert out.recv(0).recv(0) == "inside"


def test_a_channel_that_nobody_holds_any_longer_says_so(apart):
    lost = pickle.loads(apart.start(lambda: pickle.dumps(Channel())).result())
    with pytest.raises(PeerError, match="may have ended"):
        lost.recv()


@pytest.mark.parametrize("call", ["recv", "send", "select"])
def test_waiting_raises_once_every_other_holder_is_gone_and_one_died(apart, call):
    def hold(channel, orders):
        orders.send(os.getpid())
        orders.recv()

    channel, orders = Channel(), [Channel(), Channel()]
    victim, survivor = (apart.start(hold, channel, each) for each in orders)
    pid, _ = (each.recv(PATIENCE) for each in orders)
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
    with pytest.raises(PeerError, match=f"process {pid} died" if apart.name == "processes" else "died"):
        waiting.result(PATIENCE)


def test_an_exception_that_ends_a_holder_is_a_death(apart):
    channel = Channel()
    apart.start(lambda _: 1 / 0, channel)
    with pytest.raises(PeerError):
        channel.recv(PATIENCE)


def test_a_parent_that_fails_does_not_wait_for_ever_for_a_child_that_waits_for_it(apart):
    def parent():
        channel = Channel()
        multiprocessing.get_context("fork").Process(target=list, args=(channel,)).start()
        channel.send("first")
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        apart.start(parent).result()


def test_a_lost_or_silent_home_is_a_peer_error(afar, monkeypatch):
    def create(out):
        out.send(own := Channel())
        out.recv()
        return own

    out = Channel()
    home, theirs = afar.start(create, out), out.recv(PATIENCE)
    waiting = go(theirs.recv)
    with pytest.raises(TimeoutError):
        theirs.recv(0.01)
    home.kill()
    with pytest.raises(PeerError, match="connection to its home was lost"):
        waiting.result(PATIENCE)
    out = Channel()
    home, theirs = afar.start(create, out), out.recv(PATIENCE)
    os.kill(home.process.pid, signal.SIGSTOP)
    eventually(lambda: psutil.Process(home.process.pid).status() == psutil.STATUS_STOPPED)
    monkeypatch.setattr(client, "SILENT_SECONDS", 0.1)
    with pytest.raises(PeerError, match="did not answer"):
        theirs.send(1, timeout=0)


def test_a_receiver_that_died_waiting_takes_nothing(apart):
    channel = Channel()
    victim = apart.start(Channel.recv, channel)
    await_blocked(channel, receivers=1)
    survivor = apart.start(Channel.recv, channel)
    await_blocked(channel, receivers=2)
    victim.kill()
    channel.send("for the living")
    assert survivor.result() == "for the living"


def test_a_stopped_receiver_holds_up_neither_a_timeout_nor_a_select(beside):
    stuck, other = Channel(), Channel()
    stopped = beside.start(Channel.recv, stuck)
    await_blocked(stuck, receivers=1)
    os.kill(stopped.process.pid, signal.SIGSTOP)
    eventually(lambda: psutil.Process(stopped.process.pid).status() == psutil.STATUS_STOPPED)
    selecting = go(select, stuck.sending("no"), other.sending("yes"))
    with pytest.raises(TimeoutError):
        stuck.send("no", timeout=0.01)
    assert other.recv(PATIENCE) == "yes" and selecting.result() == (1, None)
    os.kill(stopped.process.pid, signal.SIGCONT)
    stuck.send("now")
    assert stopped.result() == "now"


def assert_sound(core):
    """Every list is doubly linked and counted, and the records in them and the free ones fill the heap."""
    core.stir()
    words, sizes = core._words, {}
    for head in range(heap.RECEIVERS, heap.QUEUE + 1, heap.LIST_STEP):
        before, record, count = head, words[head // 8], 0
        while record != head:
            assert words[record // 8 + 1] == before and words[record // 8 + 2] == head and record not in sizes
            sizes[record], before, record, count = (
                1 << words[record // 8 + 3],
                record,
                words[record // 8],
                count + 1,
            )
        assert words[head // 8 + 1] == before and words[head // 8 + 2] == count
    for order in range(7, 40):
        record = words[heap._FREE // 8 + order]
        while record:
            assert record not in sizes
            sizes[record], record = 1 << order, words[record // 8]
    assert sum(sizes.values()) == words[heap.TOP // 8] - heap.HEAP


@pytest.mark.parametrize("capacity", [0, 4])
def test_killing_senders_and_receivers_at_any_moment(beside, capacity):
    """Each victim notes in shared memory what it has been told, and is killed at a random moment."""

    def storm(channel):
        notes, dice, got, lives = torch.zeros(3, dtype=torch.int64).share_memory_(), random.Random(0), [], []

        def send(life):
            for number in itertools.count():
                channel.send((life, number, torch.full((dice.choice([1, 300, 50_000]),), number)))
                notes[0] = number + 1

        def receive_and_return(_):
            while True:  # Nearly all of this is spent under the lock.
                notes[0] += 1
                for _ in range(200):
                    channel._hold.core.stir()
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
            time.sleep(dice.random() * 0.002)
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            lives.append(notes[0].item() if life % 2 else 0)
        channel.close()
        collector.result(PATIENCE)
        for each in (channel, side):
            each._hold.core.survey(at_once=True)
            assert_sound(each._hold.core)
        return lives, got

    lives, got = beside.start(lambda: storm(Channel(capacity))).result()
    for life, acknowledged in enumerate(lives):
        numbers = [number for by, number in got if by == life]
        assert numbers == list(range(len(numbers))) and acknowledged <= len(numbers) <= acknowledged + 1


def test_a_process_killed_inside_the_lock_leaves_its_change_undone(beside):
    """Its kernels loop in compiled code, so that most kills fall inside a transaction."""

    def storm():
        from paceline.csp.channels.shm import operations as do

        channel, dice, repairs = Channel(1000), random.Random(1), 0
        for number in range(3):
            channel.send(number)
        pickle.dumps(channel)
        core, started = channel._hold.core, torch.zeros(()).share_memory_()
        for _ in range(200):
            started.zero_()
            if not (pid := os.fork()):
                while True:
                    for _ in range(300):
                        core._do(do.ALLOCATE, 1, dice.choice([0, 500]), heap.HELD)
                    started.fill_(1)
                    core._do(do.SWEEP, 1)
            eventually(lambda: started > 0)
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            repairs += core._words[heap._LOGGED // 8] > 0
            assert core.survey(at_once=True)[0]
            assert_sound(core)
            if repairs == 4:
                break
        return repairs, [channel.recv(0) for _ in range(3)]

    assert beside.start(storm).result() == (4, [0, 1, 2])


def test_ctrl_c_in_a_blocked_call_has_no_effect(reach, elsewhere):
    def interrupt_each(channel):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        quiet = Channel()
        calls = channel.recv, lambda: channel.send(1), lambda: select(channel.sending(1), quiet.receiving())
        for call in calls:
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.03)
                call()
        return select(channel.receiving(), channel.sending(1), default=True)

    if reach.name == "threads":
        assert elsewhere.start(lambda: interrupt_each(Channel())).result() == (None, None)
    else:
        assert reach.start(interrupt_each, Channel()).result() == (None, None)


def test_a_receive_that_is_interrupted_at_any_moment_loses_nothing(reach, elsewhere):
    def drain(channel, count):
        def interrupt(_, frame):
            while frame and frame.f_code is not Channel.recv.__code__:
                frame = frame.f_back
            if frame and armed:
                armed.clear()
                raise KeyboardInterrupt

        got, interruptions, armed, dice = [], 0, [], random.Random(0)
        signal.signal(signal.SIGALRM, interrupt)
        while len(got) < count:
            try:
                armed.append(True)
                signal.setitimer(
                    signal.ITIMER_REAL, dice.choice([1e-6, 1e-5, 1e-4, 5e-4]) * (1 + dice.random())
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

    count = 300 if reach.name == "hosts" else 3000
    if reach.name == "threads":
        got, interruptions = elsewhere.start(lambda: drain(*filled(count))).result()
    else:
        got, interruptions = reach.start(drain, *filled(count)).result()
    assert got == list(range(count)) and interruptions > 10


def test_waiters_on_shared_and_far_channels_use_no_cpu(apart):
    def idle(channel, ready):
        for _ in range(50):
            go(channel.recv)
        ready.recv()
        time.sleep(0.15)
        before = time.process_time()
        time.sleep(0.5)
        return (time.process_time() - before) / 0.5

    channel, ready = Channel(), Channel()
    idler = apart.start(idle, channel, ready)
    await_blocked(channel, receivers=50)
    ready.send(True)
    assert idler.result() < 0.02


def traces():
    gc.collect()
    descriptors = [os.readlink(entry) for entry in os.scandir("/proc/self/fd") if os.path.exists(entry)]
    with open("/proc/self/maps") as maps:
        segments = maps.read().count("memfd:paceline")
    threads = [thread.name for thread in threading.enumerate() if "paceline" in thread.name]
    return len(descriptors), segments, threads


def test_nothing_is_left_once_channels_are_forgotten(apart):
    def use(orders):
        before = traces()
        theirs = pickle.loads(orders)
        theirs.send(own := Channel(1))
        with pytest.raises(TimeoutError):
            theirs.send(Channel(), timeout=0.01)
        kept = own.recv(PATIENCE)
        carrier = pickle.loads(pickle.dumps(Channel(1)))
        carrier.send(Channel())
        del theirs, own, carrier
        assert kept.sum() == 100_000
        del kept
        eventually(lambda: traces() == before)
        return len(refs.known), len(refs.pinned), zero_copy._bytes

    orders = Channel()
    user = apart.start(use, pickle.dumps(orders))
    orders.recv(PATIENCE).send(torch.ones(100_000))
    assert user.result() == (0, 0, 0)


def test_pickles_that_are_never_loaded_keep_only_so_many_channels(apart):
    def litter():
        def pickled(number):
            (channel := Channel(1)).send(number)
            return pickle.dumps(channel)

        refs._MAX_STRAYS = 3
        young = [pickled(number) for number in range(6)]
        assert pickle.loads(young[0]).recv(0) == 0
        refs._TRAVEL_SECONDS = refs._next_sweep = 0
        pickles = [pickled(number) for number in range(50)]
        assert len(refs.known) == 3
        with pytest.raises(PeerError, match="is gone"):
            pickle.loads(pickles[0]).recv(0)
        return [pickle.loads(each).recv(0) for each in pickles[-3:]]

    assert apart.start(litter).result() == [47, 48, 49]


def test_a_drained_burst_gives_its_memory_back(shared_memory):
    channel, value = Channel(8), torch.empty(60 << 20, dtype=torch.uint8)
    pickle.loads(pickle.dumps(channel))
    for _ in range(6):
        channel.send(value)
    for _ in range(6):
        with channel.borrow():
            pass
    assert os.fstat(channel._hold.core.descriptor).st_blocks * 512 < 256 << 20


def test_a_stranger_at_the_home_s_port_is_turned_away(afar):
    channel = Channel(1)
    sender = afar.start(Channel.send, channel, "still served")
    with socket.create_connection(Address.parse(channel._hold.home.it.address)[1:], PATIENCE) as stranger:
        assert stranger.getpeername()[0] == "127.0.0.1"
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        with contextlib.suppress(ConnectionResetError):
            while stranger.recv(100):
                pass
    sender.result()
    assert channel.recv(0) == "still served"
