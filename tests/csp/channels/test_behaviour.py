"""The same behaviour of channels between threads, processes and hosts."""

import collections
import itertools
import os
import threading
import time

import numpy as np
import pytest
import torch
from support.placements import TIMEOUT, await_blocked

import paceline
from paceline import CLOSED, Channel, ChannelClosed, Ragged, SparseRows, go, select
from paceline.csp.channels import selection


def send_all(channel, values, closes=False):
    for value in values:
        channel.send(value)
    if closes:
        channel.close()


def echo(forth, back):
    send_all(back, forth, closes=True)


@pytest.mark.parametrize("capacity", [0, 3])
def test_each_sender_s_order_holds(placement, capacity):
    channel = Channel(capacity)
    senders = [placement.start(send_all, channel, [(name, n) for n in range(100)]) for name in "ab"]
    got = [channel.recv(TIMEOUT) for _ in range(200)]
    for name, sender in zip("ab", senders, strict=True):
        assert [n for by, n in got if by == name] == list(range(100))
        sender.result()


def test_values_arrive_as_they_were_sent(placement):
    forth, back = Channel(), Channel()
    echoer = placement.start(echo, forth, back)

    def trip(value):
        forth.send(value)
        return back.recv(TIMEOUT)

    for plain in (None, False, 2**80, -1.5, "é" * 5000, b"", [], {"a": (1, [2.0])}):
        assert (returned := trip(plain)) == plain and type(returned) is type(plain)
    column = torch.arange(12.0).view(3, 4).requires_grad_()[:, 1]
    for tensor in (
        column,
        torch.tensor([1 + 2j]).conj(),
        torch.rand(2, 3)[1],
        torch.empty(0, 3),
        torch.tensor(2),
        torch.rand(700, 1000).bfloat16(),
    ):
        returned = trip(tensor)
        assert torch.equal(returned, tensor) and returned.is_contiguous() and not returned.requires_grad
    ragged, rows = Ragged.from_lengths(torch.arange(3), [2, 1]), SparseRows([2], torch.ones(1, 2), 3)
    returned = trip([np.arange(5, dtype=np.int16), ragged, rows])
    assert returned[0].tolist() == [0, 1, 2, 3, 4] and returned[1].offsets.tolist() == [0, 2, 3]
    assert torch.equal(returned[2].to_dense(), rows.to_dense())
    with pytest.raises(TypeError, match=r"value\[1\]: it is of type set"):
        forth.send([1, {2}])
    forth.close()
    assert list(back) == []
    echoer.result()


@pytest.mark.parametrize("capacity", [0, 2])
def test_a_send_waits_for_room_or_a_receiver_and_a_timeout_leaves_nothing(placement, capacity):
    def fill(channel):
        send_all(channel, range(capacity))
        for timeout in (0, 0.03):
            with pytest.raises(TimeoutError, match="Nothing was sent"):
                channel.send("late", timeout)
            with pytest.raises(TimeoutError, match="No case"):
                select(channel.sending("late"), timeout=timeout)

    def starve(channel):
        for timeout in (0, 0.03):
            with pytest.raises(TimeoutError, match="No value came"):
                channel.recv(timeout)

    channel = Channel(capacity)
    placement.start(starve, channel).result()
    placement.start(fill, channel).result()
    sender = placement.start(send_all, channel, ["last"], True)
    await_blocked(channel, senders=1)
    assert not sender.done()
    assert list(channel) == [*range(capacity), "last"]


def test_blocked_senders_and_receivers_are_served_in_order(placement):
    channel, receivers = Channel(), []
    for count in range(3):
        placement.start(send_all, channel, [count])
        await_blocked(channel, senders=count + 1)
    assert [channel.recv() for _ in range(3)] == [0, 1, 2]
    for count in range(3):
        receivers.append(placement.start(Channel.recv, channel))
        await_blocked(channel, receivers=count + 1)
    for count, receiver in enumerate(receivers):
        channel.send(count)
        assert receiver.result() == count


def test_close_wakes_a_blocked_send_recv_and_select(placement):
    full, empty = Channel(1), Channel()
    full.send("kept")
    raising = [
        placement.start(Channel.send, full, "refused"),
        placement.start(lambda: select(full.sending("refused"), None)),
        placement.start(Channel.recv, empty),
    ]
    selecting = placement.start(lambda: select(Channel().receiving(), empty.receiving()))
    await_blocked(full, senders=2)
    await_blocked(empty, receivers=2)
    placement.start(lambda: (full.close(), empty.close(), empty.close())).result()
    for blocked in raising:
        with pytest.raises(ChannelClosed, match="closed"):
            blocked.result()
    assert selecting.result() == (1, CLOSED)
    with pytest.raises(ChannelClosed, match="closed"):
        placement.start(Channel.send, full, "after").result()
    assert placement.start(lambda: list(full)).result() == ["kept"]


def test_a_sender_may_reuse_and_a_receiver_may_keep_more_than_the_capacity(placement):
    def count_up(channel):
        small, large = torch.zeros(3), torch.zeros(100_000)
        for _ in range(20):
            channel.send(small.add_(1))
            channel.send({"large": large.add_(1)})
        channel.close()

    channel = Channel(2)
    placement.start(count_up, channel)
    kept = [value if type(value) is torch.Tensor else value["large"] for value in channel]
    assert [tensor.unique().tolist() for tensor in kept] == [[n // 2 + 1] for n in range(40)]


def test_borrowed_and_moved_values(placement):
    def add_up(channel):
        with channel.borrow() as first:
            sums = [channel.recv().sum().item() for _ in range(5)]
            sums.append(first.sum().item())
        with pytest.raises(ChannelClosed, match="closed"), channel.borrow():
            pass
        return sums

    channel = Channel(1)
    adder = placement.start(add_up, channel)
    for n in range(6):
        channel.send(torch.full((1000,), float(n)), move=True)
    channel.close()
    assert adder.result() == [1000, 2000, 3000, 4000, 5000, 0]


def test_a_typed_channel_refuses_other_values_everywhere(placement):
    def send_both(channel):
        for wrong in ("1", torch.zeros(1, dtype=torch.int64)):
            with pytest.raises(TypeError, match=r"carries int or torch\.float32, not"):
                channel.send(wrong)
            with pytest.raises(TypeError, match="carries"):
                channel.sending(wrong)
        send_all(channel, [1, torch.zeros(())], closes=True)

    channel = Channel(4, type=(int, torch.float32))
    placement.start(send_both, channel).result()
    assert list(channel) == [1, 0]


def test_channels_travel_over_channels(placement):
    def serve(requests):
        for number, reply in requests:
            reply.send((number + 1, reply, onward := Channel(1)))
            reply.send(2 * onward.recv())

    requests = Channel()
    server = placement.start(serve, requests)
    for number in range(3):
        requests.send((number, reply := Channel()))
        answer, same, onward = reply.recv(TIMEOUT)
        assert answer == number + 1 and same == reply != onward and onward.capacity == 1
        onward.send(number)
        assert reply.recv(TIMEOUT) == 2 * number
    requests.close()
    server.result()


def test_select_is_fair_among_ready_cases(placement):
    def count_choices(buffered, roomy, closed, waiting, idle):
        own = Channel(1000)
        cases = (
            *(buffered.receiving(), roomy.sending(1), closed.receiving(), waiting.sending(1), own.sending(1)),
            *(idle.receiving(), idle.sending(1), None),
        )
        return collections.Counter(select(*cases)[0] for _ in range(500))

    buffered, roomy, closed, waiting, idle = Channel(1000), Channel(1000), Channel(), Channel(), Channel()
    send_all(buffered, range(1000))
    closed.close()
    drains = [go(next, waiting, 0) for _ in range(170)]
    await_blocked(waiting, receivers=170)
    counts = placement.start(count_choices, buffered, roomy, closed, waiting, idle).result()
    assert sorted(counts) == [0, 1, 2, 3, 4] and all(45 < count < 170 for count in counts.values())
    for channel in (buffered, roomy, waiting):
        channel.close()
    assert len(list(buffered)) == 1000 - counts[0] and len(list(roomy)) == counts[1]
    assert sum(drain.result() for drain in drains) == counts[3]


def test_a_select_with_a_default_meets_a_blocked_partner_and_no_other(placement, monkeypatch):
    monkeypatch.setattr(selection, "GRACE_SECONDS", TIMEOUT)  # On a busy machine a partner is slow to wake.

    def poll(channel, sends):
        selection.GRACE_SECONDS = TIMEOUT
        return select(channel.sending("polled") if sends else channel.receiving(), None, default=True)

    channel, quiet = Channel(), Channel()
    assert (
        placement.start(lambda: (poll(channel, True), poll(channel, False))).result() == ((None, None),) * 2
    )
    partner = go(select, quiet.receiving(), channel.receiving())
    await_blocked(channel, receivers=1)
    assert placement.start(poll, channel, True).result() == (0, None) and partner.result() == (1, "polled")
    partner = go(select, quiet.sending(0), channel.sending("offered"))
    await_blocked(channel, selects=1)
    assert placement.start(poll, channel, False).result() == (0, "offered") and partner.result() == (1, None)


def exchange(out, into, rounds=300):
    never = Channel()
    cases = (
        select(out.sending(n), into.receiving(), never.receiving(), timeout=TIMEOUT) for n in range(rounds)
    )
    return list(cases)


def assert_exchanged(ours, theirs):
    for n, pair in enumerate(zip(ours, theirs, strict=True)):
        assert sorted(pair, key=lambda outcome: outcome[0]) == [(0, None), (1, n)]
    assert {index for index, _ in ours} == {0, 1}


@pytest.mark.parametrize("layout", ["one channel", "two channels", "one made by each"])
def test_two_selects_that_send_to_each_other(placement, layout):
    def make_and_exchange(out):
        out.send(into := Channel())
        outcomes = exchange(out, into)
        out.recv()
        return outcomes

    ours = Channel()
    if layout == "one made by each":
        other, theirs = placement.start(make_and_exchange, ours), ours.recv(TIMEOUT)
    else:
        theirs = ours if layout == "one channel" else Channel()
        other = placement.start(exchange, ours, theirs)
    outcomes = exchange(theirs, ours)
    if layout == "one made by each":
        ours.send("done")
    assert_exchanged(outcomes, other.result())


def test_the_prime_sieve(placement):
    def sift(source, target, prime):
        send_all(target, (n for n in source if n % prime), closes=True)

    def sift_on_request(orders):
        for task in [go(sift, *order) for order in orders]:
            task.result()

    orders, source, primes = Channel(), Channel(), []
    sifters = [placement.start(sift_on_request, orders) for _ in range(2)]
    go(send_all, source, range(2, 100), True)
    while (prime := next(source, None)) is not None:
        primes.append(prime)
        orders.send((source, source := Channel(), prime))
    orders.close()
    assert primes == [n for n in range(2, 100) if all(n % d for d in range(2, n))]
    for sifter in sifters:
        sifter.result()


def test_many_messages_among_four_senders_and_four_receivers(placement):
    """PACELINE_TEST_MESSAGES=1000000 runs it in full."""

    def send_by_select(channels, numbers):
        for number in numbers:
            select(*(channel.sending(number) for channel in channels))

    def receive_by_select(channels):
        cases, got = [channel.receiving() for channel in channels], []
        while any(cases):
            index, value = select(*cases)
            if value is CLOSED:
                cases[index] = None
            else:
                got.append(value)
        return got

    count = int(os.environ.get("PACELINE_TEST_MESSAGES", 1000 if placement.name == "hosts" else 10_000))
    channels = [Channel(0), Channel(1), Channel(64)]
    receivers = [placement.start(receive_by_select, channels) for _ in range(4)]
    for sender in [placement.start(send_by_select, channels, range(first, count, 4)) for first in range(4)]:
        sender.result(3600)
    for channel in channels:
        channel.close()
    assert sorted(itertools.chain(*(receiver.result() for receiver in receivers))) == list(range(count))


def test_timeouts_that_race_with_partners_lose_and_double_nothing(placement):
    def insist(channel):
        sent = []
        for number in itertools.count():
            try:
                channel.send(number, timeout=1e-4 * (number % 3))
                sent.append(number)
            except TimeoutError:
                if len(sent) >= 150:
                    break
        channel.close()
        return sent

    channel, got = Channel(), []
    sender = placement.start(insist, channel)
    for iteration in itertools.count():
        try:
            got.append(channel.recv(timeout=1e-4 * (iteration % 3)))
        except TimeoutError:
            time.sleep(3e-4)
        except ChannelClosed:
            break
    assert got == sender.result()


def test_a_daisy_chain_of_a_thousand_tasks_waits_without_cpu():
    def relay(left, right):
        clocks.append(time.pthread_getcpuclockid(threading.get_ident()))
        right.send(left.recv() + 1)

    chain, clocks = [Channel() for _ in range(1001)], []
    tasks = [go(relay, *pair) for pair in itertools.pairwise(chain)]
    for channel in chain[:-1]:
        await_blocked(channel, receivers=1)
    before = sum(map(time.clock_gettime, clocks))
    time.sleep(0.5)
    assert sum(map(time.clock_gettime, clocks)) - before < 0.01
    chain[0].send(0)
    assert chain[-1].recv(TIMEOUT) == 1000
    assert paceline.parallel_for(tasks, lambda task: task.result()) == [None] * 1000


def test_bad_arguments():
    for capacity, error in ((-1, ValueError), (1 << 63, ValueError), (1.0, TypeError), (True, TypeError)):
        with pytest.raises(error, match="capacity"):
            Channel(capacity)
    for kind in (set, "int", (), list[int]):
        with pytest.raises(TypeError, match="type"):
            Channel(type=kind)
    channel = Channel(1, type=int | None)
    for call in (
        channel.recv,
        lambda timeout: channel.send(1, timeout),
        lambda timeout: select(timeout=timeout),
    ):
        for timeout, error in ((-1, ValueError), (float("nan"), ValueError), ("1", TypeError)):
            with pytest.raises(error, match="timeout"):
                call(timeout)
    with pytest.raises(TypeError, match="case 1 is a Channel"):
        select(channel.sending(1), channel)
    with pytest.raises(ValueError, match="for ever"):
        select(None)
    with pytest.raises(TimeoutError, match="No case"):
        select(None, timeout=0.001)
    assert select(channel.receiving(), default=True) == (None, None)
