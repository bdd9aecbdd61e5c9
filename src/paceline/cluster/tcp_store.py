"""The store at which ranks first meet, where no launcher keeps one: rank 0 opens it, and others find it."""

import contextlib
import errno
import ipaddress
import random
import socket
import threading
import time
from collections.abc import Callable

import torch.distributed as dist

from paceline.cluster.address import LOOPBACK
from paceline.cluster.deadline import Deadline
from paceline.errors import PacelineError

_SIGN_PORTS = range(15000, 30000)  # Below those that Linux hands out by itself.
_SIGNS, _LOOK_SECONDS = 8, 2.0

_stores: list[dist.TCPStore] = []  # They serve for as long as this process lives.


def open_store(host: str, port: int = 0) -> int:
    """Serve a store to ranks that know this machine as `host`, and return its port."""
    try:
        listener = _listen(host, port)
    except OSError as error:
        raise PacelineError(
            f"rank 0 cannot listen on port {port} ({error}). Give this job a MASTER_PORT of its own."
        ) from None
    port, near = listener.getsockname()[1], _loopback(host) or LOOPBACK
    _stores.append(
        dist.TCPStore(near, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    )
    return port


def await_store(host: str, port: int, patience: Deadline) -> int:
    """PyTorch's own wait for a store is deaf to Ctrl-C, and does not say who is missing."""

    def look() -> int:
        socket.create_connection((host, port), _LOOK_SECONDS).close()
        return port

    return _keep_looking([look], f"{host}:{port}", patience)


def put_up_sign(host: str, job: str, store_port: int) -> None:
    """Tell callers the job's name and its store's port, on the first free port of those that the name gives.

    Ranks can agree on such ports without a word, but only the sign shows that one is not another job's.
    """
    ports = _sign_ports(job)
    for port in ports:
        try:
            listener = _listen(host, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            sign = f"{job} {store_port}\n".encode()
            threading.Thread(target=_show, args=(listener, sign), name="paceline-sign", daemon=True).start()
            return
    raise PacelineError(f"rank 0 found all of the ports {ports} taken. Set MASTER_PORT to a free one.")


def read_sign(host: str, job: str, patience: Deadline) -> int:
    """The port of the job's store. Nothing is sent to whoever else listens on a port that is tried."""

    def look_at(port: int) -> Callable[[], int | None]:
        def look() -> int | None:
            with socket.create_connection((host, port), _LOOK_SECONDS) as line, line.makefile("rb") as sign:
                name, _, number = sign.readline(len(job) + 1024).rstrip().rpartition(b" ")
            return int(number) if name == job.encode() else None

        return look

    return _keep_looking([look_at(port) for port in _sign_ports(job)], host, patience)


def _keep_looking(looks: list[Callable[[], int | None]], where: str, patience: Deadline) -> int:
    pause = 0.01
    while True:
        cause = ""
        for look in looks:
            try:
                if port := look():
                    return port
            except OSError as error:
                cause = f" ({error.strerror or error})"
        patience.check(f"rank 0 at {where}{cause}")
        time.sleep(pause := min(1.5 * pause, 0.5))


def _sign_ports(job: str) -> list[int]:
    return random.Random(job).sample(_SIGN_PORTS, _SIGNS)


def _loopback(host: str) -> str:
    """A host's name may resolve to loopback here and not elsewhere, so only a literal loopback is trusted."""
    try:
        return host if ipaddress.ip_address(host).is_loopback else ""
    except ValueError:
        return LOOPBACK if host == "localhost" else ""


def _listen(host: str, port: int) -> socket.socket:
    near = _loopback(host)
    is_dual = not near and socket.has_dualstack_ipv6()
    return socket.create_server(
        (near, port),
        family=socket.AF_INET6 if is_dual or ":" in near else socket.AF_INET,
        backlog=socket.SOMAXCONN,
        dualstack_ipv6=is_dual,
    )


def _show(listener: socket.socket, sign: bytes) -> None:
    while True:
        with contextlib.suppress(ConnectionError), listener.accept()[0] as caller:
            caller.sendall(sign)
