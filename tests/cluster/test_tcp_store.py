"""Where a job's store listens, and how Slurm's tasks learn its port."""

import socket

import psutil
import pytest

import paceline
from paceline.cluster import tcp_store
from paceline.cluster.deadline import Deadline


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.1.1", "localhost"])
def test_a_store_at_any_loopback_address_listens_only_there(host):
    port = tcp_store.serve_until_exit(host)
    connections = psutil.Process().net_connections()
    listening = {each.laddr.ip for each in connections if each.status == "LISTEN" and each.laddr.port == port}
    assert listening == {host.replace("localhost", "127.0.0.1")}


def test_two_jobs_that_try_the_same_ports_find_their_own_stores(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = [one.getsockname()[1], other.getsockname()[1]]
    monkeypatch.setattr(tcp_store, "_advertising_ports", lambda name: ports)
    tcp_store.advertise_port("127.0.0.1", "first", 1111)
    with pytest.raises(TimeoutError, match=r"waiting for rank 0 at 127\.0\.0\.1"):
        tcp_store.discover_port("127.0.0.1", "second", Deadline(1, "init", 0.05))
    tcp_store.advertise_port("127.0.0.1", "second", 2222)
    found = [
        tcp_store.discover_port("127.0.0.1", name, Deadline(1, "init", 30)) for name in ("first", "second")
    ]
    assert found == [1111, 2222]
    with pytest.raises(paceline.PacelineError, match="Set MASTER_PORT"):
        tcp_store.advertise_port("127.0.0.1", "third", 3333)
    with pytest.raises(paceline.PacelineError, match=f"cannot listen on port {ports[0]}"):
        tcp_store.serve_until_exit("127.0.0.1", ports[0])
