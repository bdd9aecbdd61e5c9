import mmap
import os
import secrets
import socket

import pytest

from paceline.shm import fd_passing, peers, segment
from paceline.shm.segment import Segment

pytestmark = pytest.mark.skipif(not peers.is_enabled(), reason="needs shared memory")


@pytest.fixture
def name():
    return secrets.token_hex(16)


@pytest.mark.parametrize("kind", [socket.SOCK_SEQPACKET, socket.SOCK_STREAM])
def test_a_descriptor_arrives_with_its_message_and_is_not_inherited(name, kind):
    with (
        fd_passing.listen(name, kind) as listener,
        fd_passing.connect(name, kind) as client,
        fd_passing.accept(listener) as server,
    ):
        sent = segment.create(mmap.PAGESIZE)
        fd_passing.send(client, sent, b"hello")
        message, received = fd_passing.receive(server, 5)
        assert message == b"hello"
        assert not os.get_inheritable(received)
        here, there = Segment.take(sent), Segment.take(received)
        here[0] = 7
        assert there[0] == 7

        fd_passing.send(client, None)
        assert fd_passing.receive(server) == (b".", None)
        client.close()
        assert fd_passing.receive(server) == (b"", None)


def test_connecting_fails_where_nothing_listens(name):
    with pytest.raises(ConnectionRefusedError, match="refused"):
        fd_passing.connect(name)


def test_both_ends_refuse_another_user(name, monkeypatch):
    with fd_passing.listen(name) as listener, fd_passing.connect(name, timeout=5) as early:
        other_user = os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: other_user)
        with pytest.raises(PermissionError, match="another user"):
            fd_passing.connect(name)
        listener.settimeout(0.05)
        with pytest.raises(TimeoutError, match="timed out"):
            fd_passing.accept(listener)
        assert early.recv(1) == b""
