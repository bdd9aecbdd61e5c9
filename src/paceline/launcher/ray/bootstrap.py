"""Makes a job of Ray workers that are already running, and gives it its servers."""

import hmac
import os
import secrets
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from importlib import import_module
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from paceline.cluster import gpus, identity
from paceline.cluster.address import LOOPBACK
from paceline.cluster.identity import SERVERS_VARIABLE
from paceline.errors import PacelineError
from paceline.launcher.worker_main import seed_all
from paceline.register import NAME, register
from paceline.wire.address import Address
from paceline.wire.secret import VARIABLE as TOKEN_VARIABLE
from paceline.wire.secret import secret

# `submit(rank, fn, *args)` starts `fn` in that worker, and gives Ray's reference.
Submit = Callable[..., Any]

TIMEOUT_SECONDS = 30 * 60


class Crew:
    """`serving` has a reference for each server that becomes ready if it ends, with the server's name."""

    def __init__(self) -> None:
        self._servers: list[Any] = []
        self.serving: dict[Any, str] = {}

    def assemble(self, submit: Submit, size: int, servers: int, timeout: float) -> None:
        """Returns once every worker is a rank of an initialised job."""
        nodes, addresses = zip(*ray.get([submit(rank, locate) for rank in range(size)]), strict=True)
        sizes = Counter(nodes)
        hosts = {
            node: address if len(sizes) > 1 else LOOPBACK
            for node, address in zip(nodes, addresses, strict=True)
        }
        token = _token_for(submit, size)
        loading = [submit(rank, _load) for rank in range(size)]  # While the servers start.
        opening = submit(0, _open_store, hosts[nodes[0]])
        common = {TOKEN_VARIABLE: token, **self._start_servers(servers, hosts, token)}
        port, seed, seen, joining = ray.get(opening), secrets.randbits(32), Counter[str](), []
        for rank, node in enumerate(nodes):
            own = identity.variables(rank, size, seen[node], sizes[node], hosts[nodes[0]], port)
            joining.append(submit(rank, _join, common | own, seed, timeout))
            seen[node] += 1
        ray.get(loading + joining)

    def close(self) -> None:
        for server in self._servers:
            ray.kill(server)

    def _start_servers(self, count: int, hosts: dict[str, str], token: str) -> dict[str, str]:
        """On the workers' nodes in turn. They reserve no CPU: a server is busy when workers wait."""
        nodes, opening = list(hosts), []
        for node in (nodes[index % len(nodes)] for index in range(count)):
            beside = NodeAffinitySchedulingStrategy(node, soft=False)
            self._servers.append(ray.remote(_Server).options(num_cpus=0, scheduling_strategy=beside).remote())
            opening.append(self._servers[-1].open.remote(hosts[node], token))
        addresses = ray.get(opening)
        for index, (server, address) in enumerate(zip(self._servers, addresses, strict=True)):
            self.serving[server.serve.remote()] = f"server {index} at {address}"
        return {SERVERS_VARIABLE: ",".join(addresses)} if addresses else {}


def _token_for(submit: Submit, size: int) -> str:
    """Empty where all can read the user's own secret, which must not travel: Ray may send it in clear."""
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        return token
    nonce = secrets.token_bytes(16)
    proofs = {_proof(nonce), *ray.get([submit(rank, _proof, nonce) for rank in range(size)])}
    return "" if len(proofs) == 1 and None not in proofs else secrets.token_hex(32)


def _proof(nonce: bytes) -> bytes | None:
    try:
        return None if os.environ.get(TOKEN_VARIABLE) else hmac.digest(secret(), b"ray" + nonce, "sha256")
    except PacelineError:  # It has no home folder to keep one in.
        return None


class _Server:
    def open(self, host: str, token: str) -> str:
        from paceline.store.server.server import Server

        os.environ[TOKEN_VARIABLE] = token
        self._server = Server(Address("", host, 0))
        return str(self._server.address)

    def serve(self) -> None:
        self._server.serve()


def locate() -> tuple[str, str]:
    return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()


def _load() -> None:
    import_module("paceline.job")


def _open_store(host: str) -> int:
    from paceline.cluster.tcp_store import open_store

    return open_store(host)


def _join(variables: dict[str, str], seed: int, timeout: float) -> None:
    import torch.distributed as dist

    os.environ.update(variables)
    gpus.keep_on_loopback()
    seed_all(seed)
    register()
    dist.init_process_group(NAME, timeout=timedelta(seconds=timeout))
