"""This process's place in a job, as its launcher's environment describes it."""

import os
from typing import NamedTuple


class Identity(NamedTuple):
    rank: int
    size: int


def described() -> Identity | None:
    """What `paceline run`, torchrun or their like have set; None under plain `python`."""
    rank, size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if rank is None or size is None:
        return None
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise ValueError(f"RANK={rank!r} and WORLD_SIZE={size!r} do not describe a rank of a job.")
    return Identity(int(rank), int(size))
