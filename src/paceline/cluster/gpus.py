"""Which of a host's GPUs is this worker's, and where NCCL listens."""

import logging
import os

from paceline import gpu

logger = logging.getLogger(__name__)


def take_own() -> None:
    """Select the GPU with this worker's local rank, if each of this host's workers can have one."""
    count = gpu.count()
    if not count:
        return
    keep_nccl_on_loopback()
    local_rank = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID", "")
    local_size = os.environ.get("LOCAL_WORLD_SIZE", "")
    has_too_many_workers = local_size.isdecimal() and int(local_size) > count
    if local_rank.isdecimal() and int(local_rank) < count and not has_too_many_workers:
        logger.debug("Selecting GPU %s of %d.", local_rank, count)
        gpu.select(int(local_rank))


def keep_nccl_on_loopback() -> None:
    """In a job on one host, keep NCCL from listening on the network, unless the user names an interface."""
    local_size = os.environ.get("LOCAL_WORLD_SIZE")
    if gpu.count() and local_size and local_size == os.environ.get("WORLD_SIZE"):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
