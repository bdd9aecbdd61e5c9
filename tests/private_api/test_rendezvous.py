"""PyTorch's table of rendezvous handlers, and the fall-back without it."""

import os
from datetime import timedelta

import pytest
import torch.distributed as dist
from support import ranks
from support.scripts import slurm_step

import paceline
from paceline._torch import rendezvous
from paceline.cluster import bootstrap


def test_the_hook_runs_before_env_reads_its_variables_unless_the_program_passes_a_rank(monkeypatch):
    from torch.distributed.rendezvous import _rendezvous_handlers as handlers

    monkeypatch.setitem(handlers, "env", handlers["env"])  # So that it is restored.
    monkeypatch.setattr(os, "environ", {})
    timeouts = []

    def prepare(timeout):
        timeouts.append(timeout)
        os.environ["RANK"] = "0"

    rendezvous.before_env_rendezvous(prepare)
    with pytest.raises(ValueError, match="MASTER_ADDR expected"):
        dist.init_process_group("gloo", rank=0, world_size=1)
    assert timeouts == []
    with pytest.raises(ValueError, match="WORLD_SIZE expected"):
        dist.init_process_group("gloo", timeout=timedelta(seconds=7))
    assert timeouts == [timedelta(seconds=7)]


def test_without_the_table_a_slurm_task_still_joins_through_init():
    def join(*_):
        from torch.distributed.rendezvous import _rendezvous_handlers

        original = _rendezvous_handlers["env"]
        vars(rendezvous.HANDLERS).pop("is_available", None)
        rendezvous.HANDLERS.problem = "it is gone"
        bootstrap.extend_env_rendezvous()
        paceline.init()
        return paceline.world_size(), _rendezvous_handlers["env"] is original

    assert ranks.run(join, backend=None, env=slurm_step(2)) == [(2, True)] * 2
