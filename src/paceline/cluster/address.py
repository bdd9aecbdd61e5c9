"""The address at which peers can reach this process."""

import ipaddress
import os
import socket

LOOPBACK = "127.0.0.1"


def own_address() -> str | None:
    """Ours on the route to the job's coordinator, if it has one. A host's name often resolves to loopback."""
    coordinator = os.environ.get("MASTER_ADDR")
    if not coordinator:
        return None
    family, kind, _, _, destination = socket.getaddrinfo(coordinator, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(destination)  # Only looks up the route: nothing is sent.
        address = probe.getsockname()[0]
    return LOOPBACK if ipaddress.ip_address(address).is_loopback else address
