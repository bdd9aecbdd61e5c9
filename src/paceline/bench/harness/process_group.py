"""How a worker joins the other ranks of its candidate in the default process group."""

import os

import torch.distributed as dist

from paceline.bench.harness.worker import STORE_FILE_VARIABLE
from paceline.cluster import cores


def join(backend: str, pinned: bool) -> None:
    """Initialise the default process group.

    Args:
        backend: The name of a `torch.distributed` backend.
        pinned: Whether to bind this process to its own cores. `paceline run` does that and torchrun does
            not, so each candidate runs as its launcher would run it.
    """
    rank = int(os.environ["RANK"])
    world_size = int(os.environ["WORLD_SIZE"])
    if pinned and (cpus := cores.divide(world_size)[rank].cpus):
        os.sched_setaffinity(0, cpus)
    store = dist.FileStore(os.environ[STORE_FILE_VARIABLE], world_size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
