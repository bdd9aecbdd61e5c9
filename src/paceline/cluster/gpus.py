"""Which of a host's GPUs is this worker's."""

import os

from paceline import gpu


def take_own() -> None:
    """Where each of this host's workers can have a GPU, select the one with this worker's local rank."""
    if not (count := gpu.count()):
        return
    place = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID", "")
    here = os.environ.get("LOCAL_WORLD_SIZE", "")
    keep_on_loopback()
    if place.isdecimal() and int(place) < count and not (here.isdecimal() and int(here) > count):
        gpu.select(int(place))


def keep_on_loopback() -> None:
    """In a job of one host, where NCCL would still listen on the network."""
    if gpu.count() and (here := os.environ.get("LOCAL_WORLD_SIZE")) and here == os.environ.get("WORLD_SIZE"):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
