"""What only the gRPC transport has: TLS, an optional package, and a .proto for other languages."""

import hmac
import importlib.resources
import os
import queue
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import trustme
from msgspec import msgpack
from support import ranks

from paceline import Endpoint, PacelineError, PeerError
from paceline.wire import handshake
from paceline.wire.transports.grpc import calls
from paceline.wire.transports.grpc.tls import CA, CERT, KEY

LOCAL = "grpc://127.0.0.1:0"
SECRET = b"a test's secret"


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """Our authority's files are in use. The folder also has a stranger's, and some for another host."""
    ours, theirs = trustme.CA(), trustme.CA()
    ours.cert_pem.write_to_path(tmp_path / "ca")
    theirs.cert_pem.write_to_path(tmp_path / "other ca")
    for prefix, host in ("", "127.0.0.1"), ("other ", "other.example"):
        issued = ours.issue_cert(host)
        issued.cert_chain_pems[0].write_to_path(tmp_path / f"{prefix}cert")
        issued.private_key_pem.write_to_path(tmp_path / f"{prefix}key")
    for variable, name in (CA, "ca"), (CERT, "cert"), (KEY, "key"):
        monkeypatch.setenv(variable, str(tmp_path / name))
    return tmp_path


def test_tls_carries_values_and_only_to_a_trusted_listener(tls, monkeypatch):
    with Endpoint(LOCAL) as listener:
        with Endpoint() as caller:
            caller.send(listener.address, "k", torch.arange(1 << 19))
            assert torch.equal(listener.recv("k", 30), torch.arange(1 << 19))
        with monkeypatch.context() as patch, Endpoint() as caller:
            patch.setenv(CA, str(tls / "other ca"))
            with pytest.raises(PeerError, match=f"signed by the authority in {CA}"):
                caller.send(listener.address, "k", 1)
            for variable in CA, CERT, KEY:
                patch.delenv(variable)
            with pytest.raises(PeerError, match="without TLS"):
                caller.send(listener.address, "k", 1)
    monkeypatch.setenv(CERT, str(tls / "other cert"))
    monkeypatch.setenv(KEY, str(tls / "other key"))
    with Endpoint(LOCAL) as impostor, pytest.raises(PeerError, match=r"name 127\.0\.0\.1"):
        impostor.send(impostor.address, "k", 1)


def test_bad_tls_files_are_named(tls, monkeypatch):
    for variable, name, words in [
        (KEY, "other key", "is not the key of the certificate"),
        (CERT, "key", "holds no certificate"),
        (CERT, "absent", "cannot be read"),
        (KEY, None, "needs TLS, because a PACELINE_TLS_ variable is set"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(PacelineError, match=f"{words}.*Set {variable}"):
            patch.setenv(variable, str(tls / name) if name else "")
            Endpoint(LOCAL)


def test_tls_is_required_off_loopback(monkeypatch):
    for opener in "insecure_channel", "server":  # Were the check to fail, nothing could be opened.
        monkeypatch.delattr(calls._grpc(), opener)
    with pytest.raises(PacelineError, match=f"not on loopback. Set {CERT}"):
        Endpoint("grpc://host.invalid:0")
    with Endpoint() as caller, pytest.raises(PacelineError, match=f"not on loopback. Set {CA}"):
        caller.send("grpc://host.invalid:1", "k", 1)


def without_grpc(*_):
    with Endpoint() as endpoint:
        endpoint.send(f"tcp://{endpoint.address}", "k", 1)
        assert endpoint.recv("k", 30) == 1 and "grpc" not in sys.modules
        sys.modules["grpc"] = None
        for call in lambda: Endpoint(LOCAL), lambda: endpoint.send(f"grpc://{endpoint.address}", "k", 1):
            with pytest.raises(PacelineError, match="pip install grpcio"):
                call()


def test_grpc_is_imported_only_when_used_and_its_absence_is_explained():
    ranks.run(without_grpc, ranks=1, backend=None)


@pytest.fixture(scope="module")
def stubs():
    """What protoc generates from the shipped file."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(importlib.resources.files("paceline.wire"))
        return calls._grpc().protos_and_services("wire.proto")


class ForeignClient:
    """A client that knows docs/protocol.md and the generated stubs, and nothing of Paceline's code."""

    def __init__(self, stubs, channel):
        messages, services = stubs
        self._chunk = messages.Chunk
        self._requests = queue.SimpleQueue()
        self._unread = b""
        self.answers = services.WireStub(channel).Connect(iter(self._requests.get, None), timeout=30)

    def write(self, data):
        self._requests.put(self._chunk(data=data))

    def read(self, nbytes):
        while len(self._unread) < nbytes:
            self._unread += next(self.answers).data
        data, self._unread = self._unread[:nbytes], self._unread[nbytes:]
        return data

    def prove(self):
        assert self.read(9) == b"PACELINE\x01"
        nonces = self.read(16) + os.urandom(16)
        self.write(b"PACELINE\x01" + nonces[16:] + hmac.digest(SECRET, b"caller" + nonces, "sha256"))
        assert self.read(33) == b"\x01" + hmac.digest(SECRET, b"listener" + nonces, "sha256")
        assert self.read(48) == b"endpoint".ljust(48)

    def send(self, message, *parts):
        header = msgpack.encode([list(map(len, parts)), message])
        data = len(header).to_bytes(4, "little") + header + b"".join(parts)
        for piece in data[:3], b"", *(data[at : at + (2 << 20)] for at in range(3, len(data), 2 << 20)):
            self.write(piece)

    def receive(self):
        return msgpack.decode(self.read(int.from_bytes(self.read(4), "little")))


@contextmanager
def foreign_client(stubs, endpoint):
    target = endpoint.address.removeprefix("grpc://")
    options = [("grpc.enable_http_proxy", 0)]
    with calls._grpc().insecure_channel(target, options) as channel:
        client = ForeignClient(stubs, channel)
        try:
            yield client
        finally:
            client._requests.put(None)


@pytest.fixture
def endpoint(monkeypatch):
    monkeypatch.setenv("PACELINE_TOKEN", SECRET.decode())
    with Endpoint(LOCAL) as made:
        yield made


def test_a_client_made_from_the_proto_speaks_to_an_endpoint(stubs, endpoint):
    weights = np.arange(4 << 20, dtype="<f4")
    header = msgpack.encode(["dict", "step", 3, "w", ["tensor", "float32", [2, 2 << 20]]])
    with foreign_client(stubs, endpoint) as client:
        client.prove()
        client.send([0, "a foreign client"])
        client.send([1, "weights", header], weights.tobytes())
        assert client.receive() == [[], [0, endpoint.address]]
        value = endpoint.recv("weights", 30)
        assert value["step"] == 3 and np.array_equal(value["w"], weights.reshape(2, -1))
        assert client.receive() == [[], [2, [["weights", 16384 + len(header) + weights.nbytes]]]]
        client.send([3, None])
        assert list(client.answers) == []


def test_calls_that_are_silent_stray_or_oversized_are_ended(stubs, endpoint, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(handshake, "TIMEOUT_SECONDS", 0.1)
        with foreign_client(stubs, endpoint) as client:
            assert client.read(25) and list(client.answers) == []
    with foreign_client(stubs, endpoint) as client:
        client.write(b"GET /")
        assert client.read(25) and list(client.answers) == []
    with foreign_client(stubs, endpoint) as client:
        client.prove()
        client.send([0, "culprit"])
        client.write(bytes((2 << 20) + 1))
        with pytest.raises(PeerError, match="culprit was lost"):
            endpoint.recv("k", 30)
    endpoint.send(endpoint.address, "k", 1)
    assert endpoint.recv("k", 30) == 1
