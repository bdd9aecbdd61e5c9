"""A host that vanishes is given up, and a slow one never is. On a network of the test's own."""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
import time

import pytest
from support import ranks

from paceline.wire import loop
from paceline.wire.connection import Connection
from paceline.wire.transports import tcp

CLONE_NEWNET = 0x40000000
SECONDS = 0.3


class Handler:
    cause = None

    def lost(self, cause):
        self.cause = cause


def lose_the_network(*_):
    if ctypes.CDLL(None).unshare(CLONE_NEWNET):
        return None
    tcp.SILENT_SECONDS = SECONDS
    loop.LIVENESS_SECONDS = 0.02
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    event_loop = loop.Loop()
    slow, unanswered = Handler(), Handler()
    with socket.create_server(("127.0.0.1", 0)) as deaf:  # It accepts nothing, so it reads nothing.
        full, idle = (
            Connection(
                tcp.SocketStream(socket.create_connection(deaf.getsockname())), event_loop, handler, int
            )
            for handler in (slow, unanswered)
        )
        full.send(0, [bytes(32 << 20)])
        until = time.monotonic() + 4 * SECONDS
        while time.monotonic() < until:
            event_loop.run_once(0.05)
        kept = full.is_open and idle.is_open and bool(full.outbox)
        # Back to short gaps between probes, which have been doubling.
        with contextlib.suppress(OSError):
            full.stream.socket.setsockopt(socket.IPPROTO_TCP, tcp._TCP_RTO_MAX_MS, 1000)
        subprocess.run(["ip", "link", "set", "lo", "down"], check=True)
        idle.send(0)
        while event_loop.connections:
            event_loop.run_once(None)
    return kept, str(slow.cause), str(unanswered.cause)


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="makes a network namespace")
def test_a_slow_reader_is_kept_and_a_vanished_host_is_not():
    [outcome] = ranks.run(lose_the_network, ranks=1, backend=None)
    if outcome is None:
        pytest.skip("this process may not make a network namespace")
    assert outcome == (True, *[f"its host answered nothing for {SECONDS} s"] * 2)
