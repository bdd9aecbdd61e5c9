"""The ways in which a channel reaches another process."""

import ctypes
import multiprocessing
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import time

import msgspec
import pytest
import torch
from support.placements import TIMEOUT, await_blocked

import paceline
from paceline import Channel, Endpoint, PeerError, go, select
from paceline.csp.channels.local import LocalBackend
from paceline.csp.channels.remote.backend import RemoteBackend
from paceline.csp.channels.shm import zero_copy
from paceline.values import codec

CLONE_NEWNET = 0x40000000
FORK = multiprocessing.get_context("fork")


def test_a_channel_among_threads_stays_a_plain_object():
    outer, inner, tensor = Channel(2), Channel(), torch.ones(3)
    outer.send({"reply": inner})
    outer.send(tensor, move=True)
    assert outer.recv()["reply"] is inner and outer.recv() is tensor
    assert type(outer._ref.backend) is type(inner._ref.backend) is LocalBackend and not inner._ref.server


def test_values_and_waiting_calls_move_with_a_channel_that_becomes_shared(same_host):
    full, empty, quiet = Channel(2), Channel(), Channel()
    full.send(torch.ones(2))
    full.send(full)
    senders = []
    for count in range(3):
        senders.append(go(full.send, count))
        await_blocked(full, senders=count + 1)
    receiver, selecting = go(empty.recv), go(select, quiet.receiving(), empty.receiving())
    await_blocked(empty, receivers=2)

    def other():
        empty.send("a")
        empty.send("a")
        return full.recv().tolist(), full.recv() == full, [full.recv() for _ in range(3)]

    assert same_host.start(other).result() == ([1, 1], True, [0, 1, 2])
    assert (receiver.result(), selecting.result()) == ("a", (1, "a"))
    assert [sender.result() for sender in senders] == [None] * 3


@pytest.mark.parametrize("capacity", [0, 2])
def test_sharing_in_the_middle_of_traffic_loses_nothing(capacity):
    def count(channel):
        for number in range(200):
            if number % 2:
                channel.send(number)
            else:
                select(channel.sending(number), None, Channel().receiving())
        channel.close()

    for iteration in range(10):
        channel = Channel(capacity)
        sender, receiver = go(count, channel), go(list, channel)
        time.sleep(iteration * 2e-4)
        assert pickle.loads(pickle.dumps(channel)) == channel
        assert receiver.result(TIMEOUT) == list(range(200)) and sender.result() is None


def test_a_forked_child_shares_channels_made_before(other_process):
    def parent():
        passed, hidden = Channel(1), Channel()
        sys.hidden = hidden
        passed.send("before")
        child = FORK.Process(target=lambda: passed.send(sys.hidden.recv() + passed.recv()))
        child.start()
        hidden.send("after ")
        child.join()
        value = passed.recv(0)
        with pytest.raises(TimeoutError, match="No value came"):
            passed.recv(0.01)
        return value

    assert other_process.start(parent).result() == "after before"


def test_only_a_forked_child_that_was_passed_a_channel_is_missed(same_host):
    def parent():
        passed, other = Channel(), Channel()
        child = FORK.Process(target=lambda _: signal.pause(), args=([passed],))
        child.start()
        with FORK.Pool(1):
            child.kill()
            with pytest.raises(PeerError, match="died"):
                passed.recv(TIMEOUT)
        with pytest.raises(TimeoutError, match="No value came"):
            other.recv(0.15)

    same_host.start(parent).result()


def test_a_fork_with_more_channels_than_descriptors(same_host):
    def parent():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        channels = [Channel(1) for _ in range(150)]
        child = FORK.Process(target=lambda: [channel.send(n) for n, channel in enumerate(channels)])
        child.start()
        return [channel.recv(TIMEOUT) for channel in channels]

    assert same_host.start(parent).result() == list(range(150))


def test_a_received_tensor_is_not_shared_with_a_forked_child(same_host):
    def parent():
        channel, orders = Channel(1), Channel()
        pickle.loads(pickle.dumps(channel))
        kept = [(channel.send(torch.full((100_000,), n)), channel.recv())[1] for n in (1, 2)]
        assert zero_copy._retained_bytes > 0

        def child():
            kept[0].zero_()
            orders.recv()
            channel.send(kept[1])

        forked = FORK.Process(target=child)
        forked.start()
        first = kept[0]
        kept.clear()
        channel.send(torch.full((100_000,), 3))  # Into the memory that the second had.
        orders.send("go")
        got = [channel.recv(TIMEOUT).unique().tolist() for _ in range(2)]
        forked.join()
        return first.unique().tolist(), got

    assert same_host.start(parent).result() == ([1], [[3], [2]])


def test_a_receiver_may_keep_more_than_stays_in_shared_memory(shared_memory, monkeypatch):
    monkeypatch.setattr(zero_copy, "MAX_BYTES", zero_copy._retained_bytes + (3 << 20))
    channel = pickle.loads(pickle.dumps(Channel(1)))
    kept = [(channel.send(torch.full((100_000,), n)), channel.recv())[1] for n in range(10)]
    assert [tensor.unique().tolist() for tensor in kept] == [[n] for n in range(10)]
    assert 0 < zero_copy._retained_bytes <= zero_copy.MAX_BYTES


def test_launch_takes_channels():
    def work(results):
        results.send(paceline.rank() + jobs.recv())

    jobs, results = Channel(2), Channel(2)
    jobs.send(10)
    jobs.send(10)
    paceline.launch(work, results, workers=2)
    assert sorted(results.recv(0) for _ in range(2)) == [10, 11]
    with pytest.raises(TimeoutError, match="No value came"):
        results.recv(0.01)


def test_a_channel_travels_over_an_endpoint(other_process):
    def answer(address):
        with Endpoint() as own:
            own.send(address, "channel", channel := Channel())
            return channel.recv(TIMEOUT)

    with Endpoint() as endpoint:
        other = other_process.start(answer, endpoint.address)
        endpoint.recv("channel", TIMEOUT).send("through")
        assert other.result() == "through"


def test_a_select_spans_this_host_and_two_processes_of_another(other_host, same_host):
    def create(out, value):
        out.send(own := Channel())
        own.send(value)

    out, got = Channel(), []
    others = [
        other_host.start(create, out, 0),
        other_host.start(create, out, 1),
        same_host.start(create, out, 2),
    ]
    channels = [out.recv(TIMEOUT) for _ in others] + [Channel()]
    go(channels[-1].send, 3)
    while channels:
        index, value = select(*(channel.receiving() for channel in channels))
        got.append(value)
        del channels[index]
    assert sorted(got) == [0, 1, 2, 3]


def test_a_select_refuses_two_other_hosts():
    def remote_case(host):
        channel = Channel()
        channel._ref.backend = RemoteBackend(channel._ref.handle(f"tcp://{host}:1"))
        return channel.receiving()

    with pytest.raises(ValueError, match="one other host at most"):
        select(remote_case("127.0.0.1"), remote_case("127.0.0.2"))


@pytest.mark.parametrize("contents", [0, ["x"], ["0" * 32, -1, [], "tcp://127.0.0.1:1", [], 0], None])
def test_a_malformed_handle_is_refused(contents):
    def node(value):
        return ["list", *map(node, value)] if isinstance(value, list) else value

    with pytest.raises(codec.CodecError, match="not a valid value"):
        codec.view(msgspec.msgpack.encode(["channel", node(contents)]), [])


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="makes network namespaces")
def test_between_network_namespaces(same_host):
    def leave_the_network():
        assert not ctypes.CDLL(None).unshare(CLONE_NEWNET)

    def client(pipe):
        leave_the_network()
        pipe.send("apart")
        channel = pickle.loads(pipe.recv())
        channel.send((channel.recv() + 1, channel._ref.backend.address))

    def server():
        leave_the_network()
        ours, theirs = FORK.Pipe()
        child = FORK.Process(target=client, args=(theirs,), daemon=True)
        child.start()
        ours.recv()
        for command in (
            f"ip link add v0 type veth peer name v1 netns {child.pid}",
            "ip addr add 10.9.0.1/24 dev v0",
            "ip link set v0 up",
            f"nsenter -t {child.pid} -n ip addr add 10.9.0.2/24 dev v1",
            f"nsenter -t {child.pid} -n ip link set v1 up",
        ):
            subprocess.run(command.split(), check=True)
        os.environ["MASTER_ADDR"] = "10.9.0.2"
        ours.send(pickle.dumps(channel := Channel()))
        channel.send(torch.zeros(500_000))
        tensor, address = channel.recv(TIMEOUT)
        return tensor.sum().item(), address.rpartition(":")[0]

    assert same_host.start(server).result() == (500_000, "tcp://10.9.0.1")
