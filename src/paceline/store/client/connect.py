"""Finds a new store's servers and its workers."""

import contextlib
import operator
import os
import secrets
from collections.abc import Sequence
from typing import Any

from paceline import job
from paceline.cluster.identity import SERVERS_VARIABLE
from paceline.collectives.objects import agree_on_items, gather_json
from paceline.store.client.client import Client, Place
from paceline.store.client.remote_link import BRIEF_SECONDS, PATIENT_SECONDS
from paceline.store.protocol import MAX_WORKERS
from paceline.store.server.membership import SHARED_SPACE
from paceline.wire.address import Address

MAX_SERVERS = 1024


def alone(is_sync: bool, timeout: float) -> Client:
    """A store of this process's own."""
    client = Client(Place("own", "own", 0, 1, is_sync, None), timeout, is_networked=False)
    client.join([client.host()], 0)
    return client


def join(
    is_sync: bool, staleness: int | None, servers: Any, rank: int | None, size: int | None, timeout: float
) -> Client:
    """Servers that are named share their keys among all who name them. A job's give each store its own."""
    addresses = _addresses(os.environ.get(SERVERS_VARIABLE) or [] if servers is None else servers)
    if servers is not None and not addresses:
        raise ValueError("servers names no address.")
    if rank is not None or size is not None:
        place = Place(SHARED_SPACE, None, *_outside(rank, size), is_sync, staleness)
        if not addresses and place.size > 1:
            raise ValueError("Workers outside a job need servers=, the addresses at which they meet.")
    else:
        if job.is_alone():
            raise ValueError(
                "All ranks create a dist store together. For one alone, pass rank=0, num_workers=1."
            )
        group = job.group()
        settings = {"The store's mode": "sync" if is_sync else "async", "staleness": str(staleness)}
        agree_on_items(group, settings, "All ranks must create the same stores in the same order.")
        crew, counts = zip(*gather_json(group, (secrets.token_hex(16), len(addresses))), strict=True)
        if len(set(counts)) > 1:
            agree_on_items(group, {"The number of servers": str(len(addresses))}, "Name the same servers.")
        space = crew[0] if servers is None else SHARED_SPACE
        place = Place(space, crew[0], group.rank, group.size, is_sync, staleness)
    if not addresses and place.size == 1:
        return alone(is_sync, timeout)
    client = Client(place, timeout, is_networked=True)
    with contextlib.ExitStack() as stack:
        stack.push(lambda _kind, error, _trace: client.close(error))
        if addresses:
            client.join(addresses, PATIENT_SECONDS if servers is None else BRIEF_SECONDS)
        else:
            client.join(gather_json(group, client.host()), BRIEF_SECONDS)
            group.barrier(
                "create"
            )  # A share must know all workers, to stay for them and to notice their end.
        stack.pop_all()
    return client


def _addresses(servers: Any) -> list[str]:
    if isinstance(servers, str):
        servers = servers.split(",")
    if not isinstance(servers, Sequence):
        raise TypeError(f'servers is a list of addresses such as "127.0.0.1:7000", not {servers!r}.')
    addresses = [str(Address.parse(each)) for each in servers]
    if len(set(addresses)) < len(addresses) or len(addresses) > MAX_SERVERS:
        raise ValueError(f"servers must be at most {MAX_SERVERS} different addresses.")
    return addresses


def _outside(rank: int | None, size: int | None) -> tuple[int, int]:
    if size is None or (rank is None and size != 1):
        raise ValueError("A worker outside a job gives both its rank and num_workers.")
    rank, size = operator.index(rank or 0), operator.index(size)
    if not 0 <= rank < size <= MAX_WORKERS:
        raise ValueError(f"There is no rank {rank} among {size} workers, which may be up to {MAX_WORKERS}.")
    return rank, size
