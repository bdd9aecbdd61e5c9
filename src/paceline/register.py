"""The entry point through which `import torch` learns of the "paceline" backend."""

import atexit
import os
import sys
from typing import Any

NAME = "paceline"


def register() -> None:
    """Make `init_process_group("paceline")` work. Nothing heavy loads until a group is made."""
    import torch.distributed as dist
    from torch.version import cuda

    if dist.is_available() and NAME not in dist.Backend.backend_list:
        devices = ["cpu", "cuda"] if cuda else ["cpu"]
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=devices)
        atexit.register(_leave)  # Now, so that a program's own exit handlers run first and can still talk.
        if "SLURM_STEP_ID" in os.environ:
            from paceline.cluster import bootstrap, slurm

            if slurm.is_task():
                bootstrap.expect()


def _leave() -> None:
    if groups := sys.modules.get("paceline.collectives.group"):
        groups.leave_all()


def _create(options: Any, _backend_options: Any) -> Any:
    from paceline.cluster import bootstrap
    from paceline.collectives.process_group import ProcessGroupPaceline

    made = ProcessGroupPaceline(
        options.store, options.group_rank, options.group_size, options.timeout, options.global_ranks_in_group
    )
    if bootstrap.settle(made.group.meeting):
        made.group.barrier("init")  # The store goes with rank 0, which must not end while others read it.
    return made
