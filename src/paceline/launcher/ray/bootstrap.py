"""Makes a job of Ray workers that are already running, and gives it its parameter servers."""

import hmac
import logging
import os
import secrets
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from importlib import import_module
from itertools import cycle, islice
from typing import Any, NamedTuple, Protocol

import ray
import torch.distributed as dist
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from paceline.cluster import gpus, identity, tcp_store
from paceline.cluster.address import LOOPBACK
from paceline.cluster.identity import SERVERS_VARIABLE
from paceline.errors import PacelineError
from paceline.register import NAME, register
from paceline.util.generators import seed_all
from paceline.wire.address import Address
from paceline.wire.secret import TOKEN_VARIABLE, secret

logger = logging.getLogger(__name__)


class SubmitToWorker(Protocol):
    """Starts `fn(*args)` in the worker of that rank, and returns Ray's reference to its result."""

    def __call__(self, rank: int, fn: Callable[..., Any], /, *args: Any) -> ray.ObjectRef: ...


class RayNode(NamedTuple):
    """One node of a Ray cluster."""

    node_id: str
    address: str


class RayJob:
    """The job that a group of Ray workers forms, and the owner of its servers.

    Attributes:
        server_exits: For each server, a reference that becomes ready if it ends, and its name in messages.
    """

    def __init__(self) -> None:
        self.server_exits: dict[ray.ObjectRef, str] = {}
        self._servers: list[ActorHandle] = []

    def start(self, submit: SubmitToWorker, size: int, server_count: int, timeout: float) -> None:
        """Start the servers, and return once every worker is a rank of an initialised job.

        Args:
            submit: How to run a function in a worker.
            size: The number of workers.
            server_count: How many parameter servers to start.
            timeout: That of the process group, in seconds.
        """
        nodes: list[RayNode] = ray.get([submit(rank, current_node) for rank in range(size)])
        local_sizes = Counter(node.node_id for node in nodes)
        if len(local_sizes) == 1:
            nodes = [node._replace(address=LOOPBACK) for node in nodes]
        logger.info("Making a job of %d Ray workers on %d nodes.", size, len(local_sizes))
        token = _choose_token(submit, size)

        # The workers load Paceline and open the store while the servers start.
        pending = [submit(rank, _import_paceline) for rank in range(size)]
        store_host = nodes[0].address
        pending_port = submit(0, tcp_store.serve_until_exit, store_host)
        common = {TOKEN_VARIABLE: token}
        if server_count:
            common[SERVERS_VARIABLE] = ",".join(self._start_servers(server_count, nodes, token))
        store_port = ray.get(pending_port)

        seed = secrets.randbits(32)
        next_local_rank = Counter[str]()
        for rank, node in enumerate(nodes):
            variables = {
                **common,
                **identity.job_variables(rank, size, store_host, store_port),
                **identity.local_variables(next_local_rank[node.node_id], local_sizes[node.node_id]),
            }
            next_local_rank[node.node_id] += 1
            pending.append(submit(rank, _join, variables, seed, timeout))
        ray.get(pending)

    def close(self) -> None:
        """Kill the servers."""
        for server in self._servers:
            ray.kill(server)

    def _start_servers(self, count: int, worker_nodes: list[RayNode], token: str) -> list[str]:
        """Spread the servers over the workers' nodes, and return their addresses."""
        pending_addresses = []
        for node in islice(cycle(dict.fromkeys(worker_nodes)), count):
            on_node = NodeAffinitySchedulingStrategy(node.node_id, soft=False)
            # It reserves no CPU: a server is busy when workers wait.
            server = ray.remote(_ServerActor).options(num_cpus=0, scheduling_strategy=on_node).remote()
            self._servers.append(server)
            pending_addresses.append(server.open.remote(node.address, token))
        addresses = ray.get(pending_addresses)
        for index, (server, address) in enumerate(zip(self._servers, addresses, strict=True)):
            self.server_exits[server.serve.remote()] = f"server {index} at {address}"
        return addresses


def _choose_token(submit: SubmitToWorker, size: int) -> str:
    """The workers' `PACELINE_TOKEN`: the user's; or "" if all can read the driver's secret; or a new one.

    The secret in the user's file must not travel, since Ray may send it unencrypted.
    """
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        return token
    nonce = secrets.token_bytes(16)
    own_proof = _prove_secret(nonce)
    proofs = ray.get([submit(rank, _prove_secret, nonce) for rank in range(size)])
    if own_proof is not None and all(proof == own_proof for proof in proofs):
        return ""
    logger.info("Not all workers can read the driver's secret, so the job gets a new one.")
    return secrets.token_hex(32)


# The rest runs in Ray's processes.


class _ServerActor:
    """A parameter server."""

    def open(self, host: str, token: str) -> str:
        """Listen on a free port of `host`, and return the address."""
        from paceline.store.server.server import StoreServer

        os.environ[TOKEN_VARIABLE] = token
        self._server = StoreServer(Address("", host, 0))
        return str(self._server.address)

    def serve(self) -> None:
        """Serve until the actor is killed."""
        self._server.serve()


def current_node() -> RayNode:
    """The node that this process runs on."""
    return RayNode(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())


def _prove_secret(nonce: bytes) -> bytes | None:
    """A digest that only holders of the same secret file give. None if this process would use no file."""
    if os.environ.get(TOKEN_VARIABLE):
        return None
    try:
        return hmac.digest(secret(), b"ray" + nonce, "sha256")
    except PacelineError:  # It has no home folder to keep one in.
        return None


def _import_paceline() -> None:
    import_module("paceline.job")


def _join(variables: dict[str, str], seed: int, timeout: float) -> None:
    os.environ.update(variables)
    gpus.keep_nccl_on_loopback()
    seed_all(seed)
    register()
    dist.init_process_group(NAME, timeout=timedelta(seconds=timeout))
