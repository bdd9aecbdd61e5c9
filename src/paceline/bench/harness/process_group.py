"""How a player that uses PyTorch joins the other ranks of its contender."""

import os

import torch.distributed as dist

from paceline.cluster import cores


def join(backend: str, pinned: bool) -> None:
    """`paceline run` pins its workers to their cores and torchrun does not, and so it is here."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if pinned and (cpus := cores.divide(size)[rank].cpus):
        os.sched_setaffinity(0, cpus)
    store = dist.FileStore(os.environ["PACELINE_BENCH_STORE"], size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
