"""The entry points through which PyTorch learns of the "paceline" backend.

`import torch` runs `register` in every program, so that must be quick and must change nothing for programs
that do not use Paceline. It only reserves the name. The backend is registered when a program first asks for
it, because any registered plug-in changes the default backend of groups such as `"cpu:gloo"`.
"""

import atexit
import functools
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

NAME = "paceline"


def register() -> None:
    """Make `init_process_group("paceline")` work. Nothing more is loaded or changed until that call."""
    import torch.distributed as dist

    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
    dist.Backend.backend_list.append(NAME)
    dist.Backend.backend_capability[NAME] = _devices()
    setattr(dist.Backend, NAME.upper(), _RegisterOnAccess())
    atexit.register(_leave_groups)  # Now, so that a program's own exit handlers run first and can still talk.
    if "SLURM_STEP_ID" in os.environ:
        from paceline.cluster import seeding

        seeding.record_initial_states()


@functools.cache
def register_backend() -> None:
    """Register the backend with `torch.distributed`, once. The program has asked for it by name."""
    import torch.distributed as dist

    from paceline.cluster import bootstrap

    register()
    setattr(dist.Backend, NAME.upper(), NAME)
    dist.Backend.register_backend(NAME, _create_process_group, extended_api=True, devices=_devices())
    bootstrap.extend_env_rendezvous()


class _RegisterOnAccess:
    """Stands for `Backend.PACELINE` until it is first read.

    PyTorch parses a backend's name by reading that attribute, and does so before the rendezvous.
    """

    def __get__(self, instance: object, owner: type | None = None) -> str:
        register_backend()
        return NAME


def _devices() -> list[str]:
    from torch.version import cuda

    return ["cpu", "cuda"] if cuda else ["cpu"]


def _create_process_group(options: Any, _backend_options: object) -> "ProcessGroup":
    """What PyTorch calls for each new group. The class of its `options` has no public name."""
    from paceline.cluster import bootstrap
    from paceline.collectives.process_group import ProcessGroupPaceline

    process_group = ProcessGroupPaceline(
        options.store, options.group_rank, options.group_size, options.timeout, options.global_ranks_in_group
    )
    if bootstrap.finish_joining(process_group.group.rendezvous):
        # The store lives in one of the tasks, which must not exit while others still read it.
        process_group.group.barrier("init")
    return process_group


def _leave_groups() -> None:
    if groups := sys.modules.get("paceline.collectives.group"):
        groups.leave_all()
