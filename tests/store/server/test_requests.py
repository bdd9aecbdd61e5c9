"""A server goes on serving, with its values whole, whatever arrives at its port."""

import contextlib
import ipaddress
import os
import random
import socket
from pathlib import Path

import msgspec
import pytest
import torch
from support import ranks
from support.stores import TIMEOUT, connect, noise, same, servers

from paceline import PeerError, kvstore
from paceline.store import protocol
from paceline.wire import handshake
from paceline.wire.address import Address
from paceline.wire.secret import secret
from paceline.wire.transports.tcp import SocketStream

VALUE = noise((10, 4), 0)
HELLO = protocol.Hello("raw", "", None, 0, 1, True, None, 0, 1)


@pytest.fixture
def address():
    """A server whose key, optimizer and client are as they were when the test ends."""
    with servers(1, "tcp") as addresses, connect(addresses) as store:
        store.init("w", VALUE)
        store.set_optimizer("sgd", lr=1.0)
        yield addresses[0]
        same(store.pushpull("w", torch.ones(10, 4)), VALUE - 1)
        connect(addresses).close()


class RawClient(contextlib.AbstractContextManager):
    """A client that writes its own frames."""

    def __init__(self, address, proves=True):
        _, host, port = Address.parse(address)
        self.sock, self.number = socket.create_connection((host, port)), 0
        if proves:
            handshake.respond(SocketStream(self.sock), secret(), protocol.SERVICE, TIMEOUT)
        self.sock.settimeout(TIMEOUT)
        self._file = self.sock.makefile("rb")
        self.read = self._file.read

    def __exit__(self, *_):
        self._file.close()
        self.sock.close()

    def send(self, lengths, message, data=b""):
        header = msgspec.msgpack.encode((lengths, message))
        self.sock.sendall(len(header).to_bytes(4, "little") + header + data)

    def ask(self, request, ids=b"", data=b""):
        """The failure's message, or None. Raises `ConnectionError` if the server hangs up."""
        self.number += 1
        self.send([len(ids), len(data)], [(self.number, request)], ids + data)
        if not (prefix := self.read(4)):
            raise ConnectionError
        lengths, [(_, failure, _)] = msgspec.msgpack.decode(self.read(int.from_bytes(prefix, "little")))
        self.read(sum(lengths))
        return failure and failure[1]

    def read_to_the_end(self):
        with contextlib.suppress(ConnectionError):
            return self.read()
        return b""


def ids(*numbers):
    return torch.tensor(numbers).numpy().tobytes()


def test_requests_that_do_not_fit_get_an_error(address):
    adam = torch.optim.Adam([torch.zeros(1)]).defaults
    with RawClient(address) as raw:
        assert "has not joined" in raw.ask(protocol.Pull("w", 0))
        assert "no rank 1 among 1" in raw.ask(msgspec.structs.replace(HELLO, rank=1))
        assert raw.ask(HELLO) is None
        for message, *request in [
            ("has joined already", msgspec.structs.replace(HELLO, client_id="other")),
            ("not been initialised", protocol.Push("nope", 0, False, None), b"", bytes(160)),
            ("not the next part", protocol.Push("w", 0, False, None), b"", bytes(159)),
            ("not the next part", protocol.Push("w", 1, True, None)),
            (
                "not the next part",
                protocol.Push("w", 0, False, protocol.Encoding("2bit", 1.0, 2)),
                b"",
                bytes(10),
            ),
            ("not the next part", protocol.PushRows("w", True), ids(1), bytes(15)),
            ("outside", protocol.PushRows("w", True), ids(10), bytes(16)),
            ("outside", protocol.PullRows("w"), ids(-1)),
            ("multiple", protocol.PullRows("w"), bytes(7)),
            ("no block 1", protocol.Pull("w", 1)),
            ("no block 1", protocol.Read("w", 1, False)),
            ("are not 2 rows", protocol.Write("w", 9, 2, True, None, 0, 0), b"", bytes(32)),
            ("no optimizer", protocol.SetRule(protocol.Rule("os.system", {}), None)),
            ("maximize", protocol.SetRule(protocol.Rule("sgd", {}), None)),
            ("two numbers", protocol.SetRule(protocol.Rule("adam", adam | {"betas": ()}), None)),
            ("not complex64", protocol.Declare("new", protocol.TensorSpec("complex64", (1,)), True)),
            ("in the store", protocol.Declare("w", protocol.TensorSpec("float32", (1,)), True)),
            ("", protocol.Declare("new", protocol.TensorSpec("float32", (1 << 62, 1 << 62)), True)),
        ]:
            assert message in raw.ask(*request)
        assert raw.ask(protocol.Leave(None)) is None
        assert "has left" in raw.ask(protocol.Pull("w", 0))


def test_a_place_in_a_named_group_is_checked(address):
    hello = msgspec.structs.replace(HELLO, group="named", size=2)
    with RawClient(address) as first, RawClient(address) as second:
        assert first.ask(hello) is None
        for change in ({"rank": 0}, {"rank": 2, "size": 3}):
            assert "no free place" in second.ask(msgspec.structs.replace(hello, client_id="other", **change))


@pytest.mark.parametrize(
    "frame",
    [([], "text"), ([0], [(1, ["Barrier"])]), ([0, 0], [(1, ["Eval"])]), ([0, 1 << 40], [(1, ["Barrier"])])],
)
def test_a_malformed_frame_or_a_huge_length_ends_its_connection(address, frame):
    with RawClient(address) as raw:
        raw.send(*frame)
        assert raw.read_to_the_end() == b""


@pytest.mark.parametrize("seed", range(int(os.environ.get("PACELINE_TEST_SEEDS", 4))))
def test_random_requests_are_answered_and_refused_ones_change_nothing(address, seed):
    rng, answers = random.Random(seed), []
    settings = torch.optim.Adagrad([torch.zeros(1)]).defaults

    def count():
        return rng.choice([0, 0, 0, 1, 1, 2, 9, 10, 1 << 40, (1 << 63) - 1])

    def flag():
        return rng.random() < 0.5

    def request():
        key, odd = rng.choice(["w"] * 6 + [0, "", ("table",)]), rng.choice([None, "", -1, 0.5, [], {}])
        form = protocol.TensorSpec(
            rng.choice(["float32", "int8", "?"]), tuple(count() for _ in range(rng.randrange(3)))
        )
        coding = protocol.Encoding(rng.choice(["2bit", "fp16"]), 0.5, rng.choice([1, 2])) if flag() else None
        return rng.choice(
            [
                protocol.Push(key, count(), flag(), coding),
                protocol.PushRows(key, flag()),
                protocol.Pull(key, count()),
                protocol.PullRows(key),
                protocol.Read(key, count(), flag()),
                protocol.Write(
                    key, count(), count(), flag(), rng.choice([None, "adagrad"]), rng.randrange(4), count()
                ),
                protocol.Declare(key, form, True),
                protocol.Commit(key, flag()),
                protocol.SetRule(
                    protocol.Rule("adagrad", settings | {rng.choice(list(settings)): odd}), None
                ),
                protocol.Catalog([key]),
                protocol.Barrier(),
                protocol.Missing(),
            ]
        )

    def held():
        raw.number += 1
        raw.send([0, 0], [(raw.number, protocol.Read("w", 0, False))])
        lengths, [(_, *answer)] = msgspec.msgpack.decode(raw.read(int.from_bytes(raw.read(4), "little")))
        return answer, raw.read(sum(lengths))

    with RawClient(address) as raw:
        raw.ask(msgspec.structs.replace(HELLO, namespace="other"))
        raw.ask(protocol.Declare("w", protocol.TensorSpec("float32", (10, 4)), True))
        raw.ask(protocol.Commit("w", True))
        for _ in range(400):
            before, asked, rows = (
                held(),
                request(),
                rng.choice([b"", b"", b"x", ids(3), ids(3, 3), ids(count())]),
            )
            answers.append(raw.ask(asked, rows, rng.randbytes(rng.choice([0, 10, 16, 16, 32, 80, 160]))))
            assert not answers[-1] or held() == before, (asked, answers[-1])
    assert 50 < answers.count(None) < 350


def test_a_wrong_secret_stray_bytes_and_a_silent_client(address, monkeypatch):
    with RawClient(address, proves=False) as raw:
        raw.sock.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert len(raw.read_to_the_end()) <= len(handshake.MAGIC) + 16
    with RawClient(address) as raw:
        raw.sock.sendall(b"\xff" * 4)
        assert raw.read_to_the_end() == b""
    with RawClient(address, proves=False), RawClient(address) as halfway:
        halfway.sock.sendall(b"\x10\0\0\0..")
        connect([address]).close()
    with monkeypatch.context() as patch:
        patch.setenv("PACELINE_TOKEN", "not the server's")
        with pytest.raises(PeerError, match="its secret is not ours"):
            connect([address])
        patch.setattr(handshake, "TIMEOUT_SECONDS", 0.05)
        with RawClient(address, proves=False) as silent:
            assert silent.read_to_the_end().startswith(handshake.MAGIC)


def listening():
    """The addresses of this process's own listening sockets."""
    own = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(int(descriptor.name))) as sock:
            if sock.family != socket.AF_UNIX and sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                own.add(sock.getsockname()[:2])
    return own


def test_the_embedded_servers_of_a_job_on_one_host_listen_on_loopback():
    def work():
        before = listening()
        with kvstore.create("dist_sync"):
            return [ipaddress.ip_address(host).is_loopback for host, _ in listening() - before]

    assert ranks.run(work) == [[True], [True]]
