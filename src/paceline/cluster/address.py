"""The address at which peers can reach this process."""

import ipaddress
import os
import socket
from collections.abc import Iterable

from paceline.cluster import identity

LOOPBACK = "127.0.0.1"
RENDEZVOUS_PORT = 29400  # Where the launchers of a job meet, unless another is named.

_learned: list[str] = []


def own_address() -> str | None:
    """Ours on the route to the job's coordinator, if it may span hosts: a name often resolves to loopback."""
    is_one_host = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE", "")
    coordinator = None if is_one_host else identity.coordinator()
    return _learned[0] if _learned else route_to(coordinator) if coordinator else None


def for_other_hosts(coordinator: str | None) -> str:
    """`coordinator` is the host of a group's store, if it has one."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        return _on(interface)
    try:
        return own_address() or route_to(coordinator or socket.gethostname())
    except socket.gaierror:
        return LOOPBACK


def route_to(host: str) -> str:
    family, kind, _, _, destination = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(destination)  # Only looks up the route: nothing is sent.
        address = probe.getsockname()[0]
    return LOOPBACK if ipaddress.ip_address(address).is_loopback else address


def learn(own: str, everyone: Iterable[str]) -> str:
    """The coordinator's own host may know itself only as loopback. It then takes the route to a peer."""
    if peer := next((peer for peer in everyone if peer not in (own, LOOPBACK)), None):
        own = route_to(peer) if own == LOOPBACK else own
        _learned[:] = [own]
    return own


def _on(interface: str) -> str:
    import psutil

    entries = sorted(psutil.net_if_addrs().get(interface, ()))
    for entry in (entry for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)):
        return entry.address
    raise ValueError(f"GLOO_SOCKET_IFNAME names {interface!r}, which is no interface with an address here.")
