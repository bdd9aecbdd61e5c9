"""This process's place in a job, as its launcher's environment describes it."""

import os
import secrets
from typing import Literal, NamedTuple

from paceline.cluster import slurm

SERVERS_VARIABLE = "PACELINE_SERVERS"


class Identity(NamedTuple):
    rank: int
    size: int
    source: Literal["launcher", "variables", "slurm"]


def described() -> Identity | None:
    """`RANK` and `WORLD_SIZE` come first, as whoever set them ran inside Slurm's task. None for no job."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        place = _read("RANK", "WORLD_SIZE")
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or "TORCHELASTIC_RUN_ID" in os.environ:
            return Identity(*place, "launcher")
        return Identity(*place, "variables")
    if slurm.is_task():
        return Identity(*_read("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), "slurm")
    return None


def coordinator() -> str | None:
    """The host at which the job's ranks meet, if one is named or Slurm has spread them over several."""
    if named := os.environ.get("MASTER_ADDR"):
        return named
    return slurm.first_node() if slurm.is_task() and slurm.spans_nodes() else None


def variables(rank: int, size: int, local_rank: int, local_size: int, host: str, port: int) -> dict[str, str]:
    """What torchrun would set for a rank whose job's store is already open at `host` and `port`."""
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(local_size),
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def _read(rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise ValueError(f"{rank_name}={rank!r} and {size_name}={size!r} do not describe a rank of a job.")
    return int(rank), int(size)


def hash_seed() -> int:
    """One order of sets on all ranks: a vocabulary made from one would otherwise differ between them."""
    chosen = os.environ.get("PYTHONHASHSEED", "")
    return int(chosen) if chosen.isdecimal() else secrets.randbits(32)
