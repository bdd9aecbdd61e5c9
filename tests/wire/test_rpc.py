"""The RPC client and server, through a small echo protocol on every transport."""

import contextlib
import socket
import threading
import time
from collections import deque

import pytest
from support.waiting import eventually

from paceline.wire.address import Address, bind
from paceline.wire.connection import BadFrame
from paceline.wire.driver import Driver
from paceline.wire.handshake import Refused
from paceline.wire.loop import Loop
from paceline.wire.rpc.client import PendingRequests, PollingClient, RpcClient
from paceline.wire.rpc.connector import Connector
from paceline.wire.rpc.server import RpcServer, RpcSession

SERVICE = "echo"
TCP = "tcp://127.0.0.1:0"
Message = tuple[int, str]


class EchoSession(RpcSession):
    def receive(self, message, lengths):
        number, text = message
        if text == "hang up":
            self.connection.close()
        elif text == "misnumber":
            self.connection.send((number + 100, text))
        elif text != "ignore":
            self.connection.send(message)
        return iter(())


class EchoClient(RpcClient):
    def __init__(self, loop):
        super().__init__(loop, Message)
        self.queue = deque()
        self.pending = PendingRequests()
        self.answered = []
        self.failed = []

    def post(self, *texts):
        with self.loop.lock:
            self.queue.extend(texts)
            self.flush()
        self.loop.wake()

    def send_next(self, connection):
        if self.queue:
            text = self.queue.popleft()
            number = next(self.pending.numbers)
            self.pending[number] = text
            if text == "interrupt":
                raise KeyboardInterrupt
            connection.send((number, text))
        return bool(self.queue)

    def receive(self, message, lengths):
        number, _ = message
        self.answered.append(self.pending[number])
        del self.pending[number]
        return iter(())

    def fail_pending(self, error):
        self.failed += [*self.pending.pop_all(), *self.queue]


@contextlib.contextmanager
def serving(address, bound=None):
    server = RpcServer(SERVICE, lambda stream: EchoSession(stream, server.loop, Message))
    server.listen(Address.parse(address), bound)
    driver = Driver(server.loop, "test-server")
    try:
        yield server
    finally:
        driver.stop()
        server.close()


@pytest.fixture
def server(listen):
    with serving(listen) as server:
        yield server


@pytest.fixture
def client():
    loop = Loop()
    driver = Driver(loop, "test-client")
    yield EchoClient(loop)
    driver.stop()
    loop.close()


@pytest.fixture
def silent_socket():
    """A socket that holds a port and does not listen, so that connections to it are refused."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held


def address_of(held):
    return Address("tcp", *held.getsockname())


def test_requests_queue_until_connected_and_answers_find_them(server, client):
    client.post("a", "b", "c")
    client.connect_in_background(Connector(server.address, SERVICE))
    eventually(lambda: client.answered == ["a", "b", "c"])
    assert not client.pending


def test_a_lost_connection_fails_all_pending_requests_once(server, client):
    client.connect(Connector(server.address, SERVICE))
    client.post("ignore", "hang up")
    eventually(lambda: client.failed)
    with client.loop.lock:
        client.fail(ValueError("a second failure"))
    assert client.failed == ["ignore", "hang up"]
    assert isinstance(client.failure, OSError)


def test_an_answer_to_no_request_ends_the_connection(server, client):
    client.connect(Connector(server.address, SERVICE))
    client.post("misnumber")
    eventually(lambda: client.failed)
    assert isinstance(client.failure, BadFrame)
    assert str(client.failure) == "it answered request 101, which is not open"


def test_an_interruption_in_mid_send_ends_the_connection(server, client):
    client.connect(Connector(server.address, SERVICE))
    with pytest.raises(KeyboardInterrupt):
        client.post("ignore", "interrupt", "queued")
    assert not client.is_connected
    assert client.failed == ["ignore", "interrupt", "queued"]


@pytest.mark.parametrize("is_lost", [False, True])
def test_an_interruption_while_the_connection_closes_still_fails_the_requests(server, client, is_lost):
    client.connect(Connector(server.address, SERVICE))
    client.post("ignore")
    stream = client.connection.stream
    close = stream.close

    def close_and_interrupt():
        close()
        raise KeyboardInterrupt

    stream.close = close_and_interrupt
    end = client.connection.abort if is_lost else client.fail
    with client.loop.lock, pytest.raises(KeyboardInterrupt):
        end(ConnectionResetError())
    assert client.failed == ["ignore"]


def test_a_failure_to_connect_fails_the_queue(client, silent_socket):
    client.post("a")
    client.connect_in_background(Connector(address_of(silent_socket), SERVICE))
    eventually(lambda: client.failed == ["a"])
    assert isinstance(client.failure, ConnectionRefusedError)


def test_a_connection_that_arrives_after_the_failure_is_closed(server, client):
    with client.loop.lock:
        client.fail(ValueError("closed first"))
    client.connect(Connector(server.address, SERVICE))
    assert client.connection is None
    eventually(lambda: not server.loop.connections)


def test_a_connector_retries_until_the_server_listens(silent_socket):
    attempts = []
    with contextlib.ExitStack() as stack:

        def start_at_third_attempt():
            attempts.append(None)
            if len(attempts) == 3:
                silent_socket.listen()
                stack.enter_context(serving(TCP, silent_socket))

        address = address_of(silent_socket)
        Connector(address, SERVICE, retry_seconds=30, before_attempt=start_at_third_attempt).open().close()
    assert len(attempts) == 3


def test_a_connector_gives_up_at_its_deadline(silent_socket):
    started = time.monotonic()
    with pytest.raises(ConnectionRefusedError, match="refused"):
        Connector(address_of(silent_socket), SERVICE, retry_seconds=0.05).open()
    assert time.monotonic() - started >= 0.05


def test_a_refused_port_may_be_final(silent_socket):
    with pytest.raises(ConnectionRefusedError, match="refused"):
        Connector(address_of(silent_socket), SERVICE, retry_seconds=3600, retry_refused=False).open()


@pytest.mark.parametrize(
    ("service", "key", "words"), [("other", b"", "not its other"), (SERVICE, b"x", "secret")]
)
def test_another_service_or_secret_is_never_retried(server, service, key, words):
    with pytest.raises(Refused, match=words):
        Connector(server.address, service, key=key, retry_seconds=3600).open()


def test_sessions_outlive_the_listener(client):
    with serving(TCP) as server:
        client.connect(Connector(server.address, SERVICE))
        eventually(lambda: server.loop.connections)
        server.stop_accepting()
        bind(server.address).close()
        client.post("a")
        eventually(lambda: client.answered == ["a"])


def test_a_client_that_waits_for_admission_is_dropped_when_the_server_stops(client):
    with serving(TCP) as server:
        with server.loop.lock:
            client.connect(Connector(server.address, SERVICE))
            server.stop_accepting()
        eventually(lambda: client.failure)
        assert not server.loop.connections


def test_a_stream_is_closed_if_its_session_cannot_be_made(client):
    tried = threading.Event()

    def accept(stream):
        tried.set()
        raise OSError("it has hung up")

    with contextlib.closing(RpcServer(SERVICE, accept)) as server:
        server.listen(Address.parse(TCP))
        client.connect(Connector(server.address, SERVICE))
        eventually(lambda: client.failure)
    assert tried.is_set()


def test_a_server_that_cannot_listen_leaves_a_shared_loop_open(client):
    with serving(TCP) as server:
        client.connect(Connector(server.address, SERVICE))
        with pytest.raises(OSError, match="in use"):
            RpcServer(SERVICE, print, client.loop).listen(server.address)
        assert client.is_connected


def test_a_polling_client_waits_for_each_message_and_can_reconnect(server):
    with contextlib.closing(PollingClient(Message)) as client:
        for _ in range(2):
            client.connect(Connector(server.address, SERVICE))
            client.send((1, "a"))
            assert client.recv(30) == (1, "a")
            with pytest.raises(TimeoutError, match=r"within 0\.01 s"):
                client.recv(0.01)
            client.send((2, "hang up"))
            with pytest.raises(ConnectionError):
                client.recv(30)
            assert not client.is_connected
