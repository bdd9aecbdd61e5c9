"""The `TCPStore` at which a job's ranks first meet: opening it, and finding it where no launcher tells.

Slurm gives a step no port. So the store takes any free one, and its owner advertises that on one of a few
ports that all tasks derive from the step's name.
"""

import contextlib
import errno
import ipaddress
import logging
import random
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch.distributed as dist

from paceline.cluster.address import LOOPBACK
from paceline.cluster.deadline import Deadline
from paceline.errors import PacelineError
from paceline.util.retry import backoff
from paceline.util.threads import start_daemon

logger = logging.getLogger(__name__)

_ALL_INTERFACES = ""
_ADVERTISING_RANGE = range(15000, 30000)  # Below the ports that Linux hands out by itself.
_ADVERTISING_PORTS_PER_JOB = 8
_CONNECT_SECONDS = 2.0

_lasting_stores: list[dist.TCPStore] = []


def open_store(interface: str, port: int = 0) -> dist.TCPStore:
    """Start a store's server, which runs for as long as the result is referenced.

    Left to itself, a `TCPStore` listens on every interface, and on a port that another job may have.

    Args:
        interface: The local address to listen on, or "" for all.
        port: With 0, any free one.
    """
    listener = _listen(interface, port)
    port = listener.getsockname()[1]
    logger.debug("Opening a store on port %d of %s.", port, interface or "all interfaces")
    return dist.TCPStore(
        interface or LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def serve_until_exit(host: str, port: int = 0) -> int:
    """Serve a store to ranks that know this machine as `host`, while this process lives. Returns its port."""
    try:
        store = open_store(_interface_for(host), port)
    except OSError as error:
        raise PacelineError(
            f"rank 0 cannot listen on port {port} ({error}). Give this job a MASTER_PORT of its own."
        ) from None
    _lasting_stores.append(store)
    return store.port


def wait_for_store(host: str, port: int, deadline: Deadline) -> None:
    """Wait until the store listens. PyTorch's own wait ignores Ctrl-C, and does not say who is missing."""

    def probe() -> int:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
        return port

    _retry_probes([probe], f"{host}:{port}", deadline)


def advertise_port(host: str, job: str, store_port: int) -> None:
    """Tell whoever connects the job's name and its store's port, for as long as this process lives.

    It listens on the first free port of those that the name gives. Another job may have any of them, which
    is why the advertisement holds the name.
    """
    ports = _advertising_ports(job)
    for port in ports:
        try:
            listener = _listen(_interface_for(host), port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            start_daemon(partial(_send_to_all, listener, f"{job} {store_port}\n".encode()), "advertiser")
            return
    raise PacelineError(f"rank 0 found all of the ports {ports} taken. Set MASTER_PORT to a free one.")


def discover_port(host: str, job: str, deadline: Deadline) -> int:
    """The store's port that `advertise_port` gives on `host`. Nothing is sent to any port that is tried."""
    probes = [partial(_read_advertisement, host, port, job) for port in _advertising_ports(job)]
    return _retry_probes(probes, host, deadline)


def _advertising_ports(job: str) -> list[int]:
    return random.Random(job).sample(_ADVERTISING_RANGE, _ADVERTISING_PORTS_PER_JOB)


def _send_to_all(listener: socket.socket, advertisement: bytes) -> None:
    while True:
        with contextlib.suppress(ConnectionError), listener.accept()[0] as connection:
            connection.sendall(advertisement)


def _read_advertisement(host: str, port: int, job: str) -> int | None:
    """The store's port, or None if what listens here is not this job's."""
    with (
        socket.create_connection((host, port), _CONNECT_SECONDS) as connection,
        connection.makefile("rb") as reader,
    ):
        name, _, store_port = reader.readline(len(job) + 1024).rstrip().rpartition(b" ")
    return int(store_port) if name == job.encode() else None


def _retry_probes(probes: Sequence[Callable[[], int | None]], where: str, deadline: Deadline) -> int:
    """Try all the probes, with backoff, until one gives a port."""
    delays = backoff(0.015, 0.5)
    while True:
        cause = ""
        for probe in probes:
            try:
                if port := probe():
                    return port
            except OSError as error:
                cause = f" ({error.strerror or error})"
        deadline.check(f"rank 0 at {where}{cause}")
        time.sleep(next(delays))


def _interface_for(host: str) -> str:
    """Where to listen for ranks that know this machine as `host`.

    A name may resolve to loopback here and not elsewhere, so only a literal loopback keeps a port private.
    """
    if host == "localhost":
        return LOOPBACK
    try:
        return host if ipaddress.ip_address(host).is_loopback else _ALL_INTERFACES
    except ValueError:
        return _ALL_INTERFACES


def _listen(interface: str, port: int) -> socket.socket:
    is_dual_stack = interface == _ALL_INTERFACES and socket.has_dualstack_ipv6()
    return socket.create_server(
        (interface, port),
        family=socket.AF_INET6 if is_dual_stack or ":" in interface else socket.AF_INET,
        backlog=socket.SOMAXCONN,
        dualstack_ipv6=is_dual_stack,
    )
