"""This process's place in a job, and the environment variables that describe it."""

import os
import secrets
from typing import Literal, NamedTuple

from paceline.cluster import slurm

SERVERS_VARIABLE = "PACELINE_SERVERS"


class Identity(NamedTuple):
    """A process's rank in its job, the job's size, and what told it those.

    The `source` is a launcher, which has opened the job's store; bare `RANK` and `WORLD_SIZE` variables; or
    Slurm's own.
    """

    rank: int
    size: int
    source: Literal["launcher", "variables", "slurm"]


def from_environment() -> Identity | None:
    """This process's identity, or None if the environment describes no job.

    `RANK` and `WORLD_SIZE` come before Slurm's variables, since whoever set them ran inside Slurm's task.

    Raises:
        ValueError: The variables are set, but do not describe a rank of a job.
    """
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank, size = _read_rank_and_size("RANK", "WORLD_SIZE")
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or "TORCHELASTIC_RUN_ID" in os.environ:
            return Identity(rank, size, "launcher")
        return Identity(rank, size, "variables")
    if slurm.is_task():
        rank, size = _read_rank_and_size("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
        return Identity(rank, size, "slurm")
    return None


def coordinator_host() -> str | None:
    """The host at which the job's ranks meet, if one is named or Slurm has spread them over several."""
    if named := os.environ.get("MASTER_ADDR"):
        return named
    return slurm.first_node() if slurm.is_task() and slurm.spans_nodes() else None


def job_variables(rank: int, size: int, host: str, port: int) -> dict[str, str]:
    """The variables with which `init_process_group` joins a job whose store is open at `host` and `port`."""
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # Or rank 0 would try to open the store again.
    }


def local_variables(local_rank: int, local_size: int) -> dict[str, str]:
    """The variables that give a rank its place among those of its host."""
    return {"LOCAL_RANK": str(local_rank), "LOCAL_WORLD_SIZE": str(local_size)}


def hash_seed() -> int:
    """A `PYTHONHASHSEED` for all of a new job's workers: the user's, or a random one.

    Sets must have one order on all ranks, or a vocabulary made from one would differ between them.
    """
    chosen = os.environ.get("PYTHONHASHSEED", "")
    return int(chosen) if chosen.isdecimal() else secrets.randbits(32)


def _read_rank_and_size(rank_name: str, size_name: str) -> tuple[int, int]:
    rank = os.environ.get(rank_name, "")
    size = os.environ.get(size_name, "")
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise ValueError(f"{rank_name}={rank!r} and {size_name}={size!r} do not describe a rank of a job.")
    return int(rank), int(size)
