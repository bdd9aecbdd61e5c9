"""The entry point through which `import torch` learns of the "paceline" backend."""

import atexit
import sys
from typing import Any

NAME = "paceline"


def register() -> None:
    """Make `init_process_group("paceline")` work. Nothing heavy loads until a group is made."""
    import torch.distributed as dist

    if dist.is_available() and NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
        atexit.register(_leave)  # Now, so that a program's own exit handlers run first and can still talk.


def _leave() -> None:
    if groups := sys.modules.get("paceline.collectives.group"):
        groups.leave_all()


def _create(options: Any, _backend_options: Any) -> Any:
    from paceline.collectives.backend import ProcessGroupPaceline

    return ProcessGroupPaceline(
        options.store, options.group_rank, options.group_size, options.timeout, options.global_ranks_in_group
    )
