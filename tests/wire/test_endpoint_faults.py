"""`Endpoint` when peers exit, die, stall or misbehave."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from msgspec import msgpack
from support.endpoints import TRANSPORTS, child
from support.waiting import eventually

from paceline import Endpoint, PacelineError, PeerError
from paceline.wire import handshake
from paceline.wire.address import Address
from paceline.wire.endpoint.protocol import SERVICE, WINDOW, EndpointHello, KeyedValue
from paceline.wire.rpc.connector import Connector


def stay(listen, parent):
    endpoint = Endpoint(listen)
    endpoint.send(parent, "address", endpoint.address)
    while True:
        value = endpoint.recv("forth")
        endpoint.send(parent, "back", value.sum().item())


def send_and_end(listen, parent, error):
    endpoint = Endpoint(listen)
    endpoint.send(parent, "k", "small")
    endpoint.isend(parent, "k", torch.ones(WINDOW))
    if error:
        raise error


def test_send_then_exit_delivers_and_only_a_failure_is_an_error(listen, a):
    for error in None, SystemExit(0), KeyError("oops"):
        with child(send_and_end, listen, a.address, error) as process:
            process.join(60)
        assert a.recv("k", 0) == "small" and a.recv("k", 0).sum() == WINDOW
        with pytest.raises(PeerError if isinstance(error, KeyError) else TimeoutError, match=r"oops|Nothing"):
            a.recv("k", 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("listen", [TRANSPORTS["grpc"]])  # No kernel delivers for it afterwards.
def test_a_script_delivers_at_exit_and_tells_of_its_exception(listen, a):
    code = f"import paceline; paceline.Endpoint({listen!r}).isend({a.address!r}, 0, bytes(1 << 25)); 1 / 0"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ended.stderr.count("Traceback") == 1 and len(a.recv(0, 0)) == 1 << 25
    with pytest.raises(PeerError, match="ZeroDivisionError"):
        a.recv(0, 30)


def test_a_death_is_raised_once_when_no_peer_is_left(listen, a, b):
    b.send(a.address, "hello", None)
    with child(stay, listen, a.address):
        peer = a.recv("address", 60)
        a.send(peer, "forth", torch.ones(1))
        assert a.recv("back") == 1
    with pytest.raises(TimeoutError, match="Nothing came"):
        a.recv("back", 0.1)
    waiting = a.irecv("other")
    threading.Timer(0.02, b.close).start()
    with pytest.raises(PeerError, match=f"key 'back': {peer} was lost"):
        a.recv("back", 30)
    assert isinstance(waiting.exception(), PeerError)
    with pytest.raises(TimeoutError, match="Nothing came"):
        a.recv("back", 0.05)


def test_a_peer_that_dies_before_it_ever_answers(listen, a, b):
    with child(stay, listen, b.address):
        peer = b.recv("address", 60)
        a.send(peer, "question", 1)
    with pytest.raises(PeerError, match=f"{peer} was lost"):
        a.recv("answer", 30)


def test_a_lost_connection_fails_its_sends_and_the_next_one_reconnects(listen, a):
    with child(stay, listen, a.address):
        peer = a.recv("address", 60)
        a.send(peer, "full", bytes(WINDOW))
        waiting = a.isend(peer, "full", 1)
    with pytest.raises(PeerError, match=f"Cannot send to {peer}: the connection was lost"):
        waiting.wait(30)
    with pytest.raises(PeerError, match=f"Cannot send to {peer}: no endpoint answers"):
        a.send(peer, "k", 1)
    with Endpoint(peer) as successor:
        a.send(peer, "full", 2)
        assert successor.recv("full") == 2


def test_a_send_cut_short_by_a_timeout_or_ctrl_c_is_whole_or_nothing(listen, a):
    def interrupt(thread):
        eventually(lambda: sys._current_frames()[thread].f_code.co_name == "_poll")
        signal.pthread_kill(thread, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with child(stay, listen, a.address) as process:
        peer = a.recv("address", 60)
        tensor = torch.ones(WINDOW // 2)
        a.send(peer, "connect", None)
        os.kill(process.pid, signal.SIGSTOP)
        eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        a.send(peer, "forth", tensor, timeout=0.05)  # It has begun, so it is sent.
        tensor.fill_(5)
        for call in lambda: a.send(peer, "forth", tensor), lambda: a.recv("back"):
            threading.Timer(0.02, interrupt, [threading.get_ident()]).start()
            with pytest.raises(KeyboardInterrupt):
                call()
        os.kill(process.pid, signal.SIGCONT)
        a.send(peer, "forth", torch.ones(3))
        assert [a.recv("back", 30), a.recv("back", 30)] == [WINDOW // 2, 3]
    signal.signal(signal.SIGINT, previous)


def fork_and_go_on(listen, parent):
    with Endpoint(listen) as endpoint:
        endpoint.send(parent, "k", "before")
        if not (pid := os.fork()):
            try:
                endpoint.send(parent, "k", "from the child")
            except PacelineError as error:
                endpoint.close()
                os._exit("before a fork" in str(error))
        endpoint.send(parent, "k", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def test_a_forked_child_is_refused_and_leaves_its_parent_alone(listen, a):
    with child(fork_and_go_on, listen, a.address):
        assert [a.recv("k", 60), a.recv("k", 30)] == ["before", 1]


@pytest.mark.parametrize("listen", [None, TRANSPORTS["grpc"]])
def test_listens_on_loopback_only_and_leaves_nothing(listen, monkeypatch):
    def listening():
        sockets = [each for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
        return {(each.laddr.ip.removeprefix("::ffff:"), each.laddr.port) for each in sockets}

    monkeypatch.setenv("MASTER_ADDR", "localhost")
    before = listening()
    threads = set(threading.enumerate())
    with Endpoint(listen) as endpoint:
        assert listening() - before == {("127.0.0.1", Address.parse(endpoint.address).port)}
        endpoint.send(endpoint.address, "k", 1)
    eventually(lambda: listening() <= before and set(threading.enumerate()) <= threads)


def still_serves(endpoint):
    with Endpoint() as caller:
        caller.send(endpoint.address, "alive", 1)
    return endpoint.irecv("alive").result() == 1


def test_a_wrong_secret_is_refused(a, b, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(PeerError, match="PACELINE_TOKEN"):
        patch.setenv("PACELINE_TOKEN", "not the secret")
        a.send(b.address, "alive", "stranger")
    assert still_serves(b)


def connected(endpoint):
    return socket.create_connection(Address.parse(endpoint.address)[1:], 30)


def until_hung_up_on(sock):
    with sock, contextlib.suppress(ConnectionResetError):
        while sock.recv(4096):
            pass


def test_stray_bytes_are_hung_up_on_at_once(listen, monkeypatch):
    monkeypatch.setattr(handshake, "TIMEOUT_SECONDS", 3600)
    with Endpoint(listen) as endpoint, connected(endpoint):  # A silent client holds up nobody.
        for stray in b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 64, b"PACELINE\x02":
            sock = connected(endpoint)
            sock.sendall(stray)
            until_hung_up_on(sock)
        assert still_serves(endpoint)


def test_a_silent_client_is_timed_out(listen, monkeypatch):
    monkeypatch.setattr(handshake, "TIMEOUT_SECONDS", 0.1)
    with Endpoint(listen) as endpoint:
        until_hung_up_on(connected(endpoint))


def test_unauthenticated_clients_past_the_limit_are_turned_away_until_there_is_room(monkeypatch):
    monkeypatch.setattr("paceline.wire.rpc.listener.MAX_UNAUTHENTICATED", 3)
    with Endpoint() as endpoint:
        with contextlib.ExitStack() as stack:
            socks = [stack.enter_context(connected(endpoint)) for _ in range(4)]
            assert [sock.recv(1) for sock in socks] == [b"P", b"P", b"P", b""]
        eventually(lambda: endpoint._server._listener._handshake_slots._value == 3)
        assert still_serves(endpoint)


def frame(lengths, message):
    header = msgpack.encode((lengths, message))
    return len(header).to_bytes(4, "little") + header


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\xff\xff\xff\xff", "the limit is"),
        (b"\x03\0\0\0abc", "malformed header"),
        (frame([1 << 60], KeyedValue("k", msgpack.encode(["bytes", 1 << 60]))), "the limit is"),
        (frame([1 << 60], KeyedValue("k", b"\x01")), "0 parts, not 1"),
        (frame([], EndpointHello("again")), "out of turn"),
        (frame([], KeyedValue("flood", b"\x01")) * 1100, "without credit"),
    ],
    ids=range(6),
)
def test_a_peer_that_breaks_the_protocol_is_dropped(a, data, words):
    stream = Connector(Address.parse(a.address), SERVICE).open()
    data = frame([], EndpointHello("culprit")) + data
    while data := data[stream.write([data]) :]:
        time.sleep(0.001)
    with pytest.raises(PeerError, match=f"culprit was lost.*{words}"):
        a.recv("k", 30)
    stream.close()
    assert still_serves(a)
