"""Finds a new store's servers and its workers, and makes its client."""

import logging
import operator
import os
import secrets
from collections.abc import Sequence

from paceline import job
from paceline.cluster.identity import SERVERS_VARIABLE
from paceline.collectives.objects import agree_on_items, gather_json
from paceline.store.client.client import StoreClient, WorkerIdentity
from paceline.store.client.remote import CONNECT_SECONDS, STARTUP_SECONDS
from paceline.store.protocol import MAX_WORKERS, SHARED_NAMESPACE
from paceline.wire.address import Address

logger = logging.getLogger(__name__)

MAX_SERVERS = 1024


def in_process_client(is_sync: bool, timeout: float) -> StoreClient:
    """The client of a store that has one worker and one server, both in this process."""
    worker = WorkerIdentity("own", "own", rank=0, size=1, is_sync=is_sync, staleness=None)
    client = StoreClient(worker, timeout, is_networked=False)
    client.join([client.embed_server()], 0)
    return client


def distributed_client(
    *,
    is_sync: bool,
    staleness: int | None,
    servers: str | Sequence[str] | None,
    rank: int | None,
    num_workers: int | None,
    timeout: float,
) -> StoreClient:
    """The client of a `dist` store, from the arguments of `kvstore.create`.

    The servers are those named, or else the job's, or else one inside each worker. Named servers share their
    keys among all who name them. The others give each store a namespace of its own.
    """
    addresses = _server_addresses(servers)
    if rank is not None or num_workers is not None:
        rank, num_workers = _checked_rank_and_size(rank, num_workers)
        if not addresses and num_workers > 1:
            raise ValueError("Workers outside a job need servers=, the addresses at which they meet.")
        worker = WorkerIdentity(SHARED_NAMESPACE, None, rank, num_workers, is_sync, staleness)
    else:
        name = _agree_on_store(is_sync, staleness, len(addresses))
        namespace = name if servers is None else SHARED_NAMESPACE
        worker = WorkerIdentity(namespace, name, job.group().rank, job.group().size, is_sync, staleness)
    if not addresses and worker.size == 1:
        return in_process_client(is_sync, timeout)

    logger.info("Rank %d joins a store on %s.", worker.rank, addresses or "servers inside the workers")
    client = StoreClient(worker, timeout, is_networked=True)
    try:
        if addresses:
            client.join(addresses, STARTUP_SECONDS if servers is None else CONNECT_SECONDS)
        else:
            client.join(gather_json(job.group(), client.embed_server()), CONNECT_SECONDS)
            # An embedded server must know all workers, to stay for them and to notice their end.
            job.group().barrier("create")
    except BaseException as error:
        client.close(error)
        raise
    return client


def _agree_on_store(is_sync: bool, staleness: int | None, num_servers: int) -> str:
    """Check that all ranks of the job create the same store, and return a new name that they share."""
    if job.is_alone():
        raise ValueError("All ranks create a dist store together. For one alone, pass rank=0, num_workers=1.")
    group = job.group()
    settings = {"The store's mode": "sync" if is_sync else "async", "staleness": str(staleness)}
    agree_on_items(group, settings, "All ranks must create the same stores in the same order.")
    names, counts = zip(*gather_json(group, (secrets.token_hex(16), num_servers)), strict=True)
    if len(set(counts)) > 1:  # This raises, with each rank's count.
        agree_on_items(group, {"The number of servers": str(num_servers)}, "Name the same servers.")
    return names[0]


def _server_addresses(servers: str | Sequence[str] | None) -> list[str]:
    """The addresses of the servers that are named, or of the job's if none are."""
    if servers is None:
        servers = os.environ.get(SERVERS_VARIABLE)
        if not servers:
            return []
    if isinstance(servers, str):
        servers = servers.split(",")
    if not isinstance(servers, Sequence):
        raise TypeError(f'servers is a list of addresses such as "127.0.0.1:7000", not {servers!r}.')
    if not servers:
        raise ValueError("servers names no address.")
    addresses = [str(Address.parse(server)) for server in servers]
    if len(set(addresses)) < len(addresses) or len(addresses) > MAX_SERVERS:
        raise ValueError(f"servers must be at most {MAX_SERVERS} different addresses.")
    return addresses


def _checked_rank_and_size(rank: int | None, size: int | None) -> tuple[int, int]:
    if size is None or (rank is None and size != 1):
        raise ValueError("A worker outside a job gives both its rank and num_workers.")
    rank = operator.index(rank or 0)
    size = operator.index(size)
    if not 0 <= rank < size <= MAX_WORKERS:
        raise ValueError(f"There is no rank {rank} among {size} workers, which may be up to {MAX_WORKERS}.")
    return rank, size
