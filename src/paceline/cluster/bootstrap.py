"""Joining a job that has no launcher: ranks that Slurm or a person started do the launcher's work themselves.

`prepare_environment` runs before the first process group is made, and `finish_joining` inside that group.
"""

import logging
import os
from datetime import timedelta

import torch

from paceline._torch.rendezvous import before_env_rendezvous
from paceline.cluster import cores, identity, seeding, slurm, tcp_store
from paceline.cluster.address import LOOPBACK
from paceline.cluster.deadline import DEFAULT_TIMEOUT_SECONDS, Deadline
from paceline.cluster.identity import Identity
from paceline.cluster.rendezvous import SET_UP, Rendezvous
from paceline.util.generators import RngState

logger = logging.getLogger(__name__)

_joining_task: Identity | None = None  # A Slurm task, from `prepare_environment` until `finish_joining`.


def extend_env_rendezvous() -> None:
    """In a Slurm task, make `init_process_group` join the step where it would fail for want of `RANK`."""

    def prepare(timeout: timedelta | None) -> None:
        task = identity.from_environment()
        if task and task.source == "slurm":
            prepare_environment(task, DEFAULT_TIMEOUT_SECONDS if timeout is None else timeout.total_seconds())

    if slurm.is_task():
        before_env_rendezvous(prepare)


def prepare_environment(process: Identity, timeout: float) -> None:
    """Open or find the job's store, and set the variables that torchrun would have set.

    Raises:
        ValueError: `MASTER_ADDR` or `MASTER_PORT` is needed, and is missing or malformed.
        WaitTimeout: The store did not open within `timeout` seconds.
    """
    global _joining_task
    if process.source == "launcher":
        return
    deadline = Deadline(process.rank, SET_UP, timeout)
    if process.source == "slurm":
        host = identity.coordinator_host() or LOOPBACK
        port = _find_step_store(process, host, deadline)
        os.environ.update(identity.local_variables(slurm.local_rank(), slurm.local_size()))
        _joining_task = process
    else:  # Only whoever started these ranks knows which of them share a host.
        host = identity.coordinator_host() or ""
        port = _find_store_at_master_port(host, process.rank == 0, deadline)
        _joining_task = None
    os.environ.update(identity.job_variables(process.rank, process.size, host, port))
    logger.info("Rank %d of %d found its job's store at %s:%d.", process.rank, process.size, host, port)


def finish_joining(rendezvous: Rendezvous) -> bool:
    """In a Slurm step's first group of all tasks: limit this task's threads, and take common random streams.

    All ranks call it for each new group.

    Returns:
        Whether this was that group.
    """
    global _joining_task
    if _joining_task is None or rendezvous.size != _joining_task.size:
        return False
    is_source = _joining_task.rank == 0
    _joining_task = None
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), cores.usable(), slurm.task_cpus()))
    states = rendezvous.exchange(RngState.capture().to_json() if is_source else None)
    seeding.install_where_untouched(RngState.from_json(states[0]))
    return True


def _find_step_store(task: Identity, host: str, deadline: Deadline) -> int:
    """The port of a Slurm step's store. A `MASTER_ADDR` of the user's is the address of rank 0."""
    is_owner = task.rank == 0 if os.environ.get("MASTER_ADDR") else slurm.leads_first_node()
    if os.environ.get("MASTER_PORT"):
        return _find_store_at_master_port(host, is_owner, deadline)
    if not is_owner:
        return tcp_store.discover_port(host, slurm.step_name(), deadline)
    port = tcp_store.serve_until_exit(host)
    tcp_store.advertise_port(host, slurm.step_name(), port)
    return port


def _find_store_at_master_port(host: str, is_owner: bool, deadline: Deadline) -> int:
    port = os.environ.get("MASTER_PORT", "")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise ValueError(f"MASTER_ADDR={host!r} and MASTER_PORT={port!r} do not tell where rank 0 listens.")
    if is_owner:
        return tcp_store.serve_until_exit(host, int(port))
    tcp_store.wait_for_store(host, int(port), deadline)
    return int(port)
