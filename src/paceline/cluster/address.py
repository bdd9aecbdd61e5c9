"""The IP address at which peers can reach this process.

It is found from the route to a peer, because a host's own name often resolves to loopback.
"""

import ipaddress
import os
import socket
from collections.abc import Iterable

from paceline.cluster import identity

LOOPBACK = "127.0.0.1"
RENDEZVOUS_PORT = 29400  # Where the launchers of a job meet, unless another is named.

_learned_address: str | None = None  # Set by `learn_from_peers`.


def own_address() -> str | None:
    """This host's address in a job that may span hosts. None in a job on one host, or outside any job."""
    if _learned_address:
        return _learned_address
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE", ""):
        return None
    coordinator = identity.coordinator_host()
    return route_to(coordinator) if coordinator else None


def for_other_hosts(coordinator: str | None) -> str:
    """The address on which to listen for collectives from other hosts.

    Args:
        coordinator: The host of the group's store, if it has one.

    Raises:
        ValueError: `GLOO_SOCKET_IFNAME` names an interface that has no address.
    """
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    if interface:
        return _interface_address(interface)
    try:
        return own_address() or route_to(coordinator or socket.gethostname())
    except socket.gaierror:
        return LOOPBACK


def route_to(host: str) -> str:
    """The local address from which the kernel would send to `host`."""
    family, kind, _, _, destination = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(destination)  # Only looks up the route: nothing is sent.
        address = probe.getsockname()[0]
    return LOOPBACK if ipaddress.ip_address(address).is_loopback else address


def learn_from_peers(own: str, all_addresses: Iterable[str]) -> str:
    """This host's address, given those of all ranks. If any is on another host, `own_address` keeps it.

    The coordinator's own host may know itself only as loopback. It then takes the route to a peer.
    """
    global _learned_address
    for peer in all_addresses:
        if peer not in (own, LOOPBACK):
            _learned_address = route_to(peer) if own == LOOPBACK else own
            return _learned_address
    return own


def _interface_address(interface: str) -> str:
    import psutil

    for entry in sorted(psutil.net_if_addrs().get(interface, ())):
        if entry.family in (socket.AF_INET, socket.AF_INET6):
            return entry.address
    raise ValueError(f"GLOO_SOCKET_IFNAME names {interface!r}, which is no interface with an address here.")
