"""What a process reads about its job from a launcher's or Slurm's variables."""

import os

import pytest

from paceline.cluster import address, identity, slurm

TASK = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "3", "SLURM_NTASKS": "9"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (TASK, (2, 3, "slurm")),
        (TASK | {"WORLD_SIZE": "8"}, (2, 3, "slurm")),
        (TASK | {"RANK": "5", "WORLD_SIZE": "8"}, (5, 8, "variables")),
        (TASK | {"RANK": "5", "WORLD_SIZE": "8", "TORCHELASTIC_RUN_ID": "none"}, (5, 8, "launcher")),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "9"}, None),
        (TASK | {"SLURM_STEP_ID": "4294967290"}, None),
        (TASK | {"SLURM_PTY_PORT": "40000", "SLURM_TASK_PID": str(os.getpid())}, (2, 3, "slurm")),
    ],
)
def test_a_launchers_variables_come_before_slurms(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", dict(variables))
    assert identity.from_environment() == expected


def test_an_impossible_rank_is_named(monkeypatch):
    monkeypatch.setenv("RANK", "4")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ValueError, match="RANK='4' and WORLD_SIZE='4'"):
        identity.from_environment()


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a7,b[1-2]", "a7"), ("n[008-011,20],m", "n008"), ("r[1,3]-n[05-06].lan,z", "r1-n05.lan")],
)
def test_the_first_node_of_a_list(monkeypatch, nodes, first):
    monkeypatch.setattr(os, "environ", {"SLURM_STEP_NODELIST": nodes})
    assert slurm.first_node() == first


@pytest.mark.parametrize(
    ("tasks", "asked", "cpus"), [("4,15", {}, 6), ("16", {}, 12), ("0,1", {"SLURM_CPUS_PER_TASK": "4"}, 4)]
)
def test_a_task_gets_its_part_of_its_nodes_cpus(monkeypatch, tasks, asked, cpus):
    monkeypatch.setattr(
        os, "environ", {"SLURM_GTIDS": tasks, "SLURM_CPUS_ON_NODE": "12", "SLURM_LOCALID": "0"} | asked
    )
    assert slurm.task_cpus() == cpus


def test_a_job_of_one_host_has_no_address_beyond_loopback(monkeypatch):
    monkeypatch.setattr(address, "_learned_address", None)
    for name, value in {"MASTER_ADDR": "localhost", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert address.own_address() is None
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert address.own_address() == "127.0.0.1"
