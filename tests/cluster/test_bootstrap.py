"""Ranks that no launcher started: by hand, or with the variables of a Slurm step on one node."""

import os
import random
import socket

import numpy as np
import torch
from support import ranks
from support.scripts import slurm_step

import paceline
from paceline.cluster import seeding


def test_ranks_started_by_hand_join_or_name_the_missing_one():
    def join(*_):
        paceline.job.DEFAULT_TIMEOUT_SECONDS = float(os.environ["TIMEOUT"])
        return paceline.once(os.getenv, "RANK"), paceline.world_size()

    def outcomes(numbers, timeout):
        with socket.create_server(("127.0.0.1", 0)) as free:
            common = {
                "WORLD_SIZE": "2",
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(free.getsockname()[1]),
            }
        env = [common | {"RANK": number, "TIMEOUT": timeout} for number in numbers]
        return ranks.outcomes(join, ranks=len(env), backend=None, env=env)

    assert outcomes("10", "60") == [("0", 2)] * 2
    (error,) = outcomes("1", "0.1")
    assert isinstance(error, TimeoutError) and "waiting for rank 0 at 127.0.0.1:" in str(error)


def test_a_step_on_one_node_keeps_nccl_on_loopback():
    def join(*_):
        os.environ.pop("NCCL_SOCKET_IFNAME", None)
        paceline.gpu.count, paceline.gpu.select = lambda: 1, lambda number: None
        paceline.init()
        return os.environ.get("NCCL_SOCKET_IFNAME")

    assert ranks.outcomes(join, ranks=1, backend=None, env=slurm_step(1)) == ["lo"]


def test_tasks_go_on_from_rank_0s_streams_except_where_the_program_has_its_own():
    def join(rank, _store, own):
        torch.seed()  # As in a new process, which then imports torch.
        random.seed()
        np.random.set_bit_generator(np.random.MT19937())
        seeding.record_initial_states()
        {
            "nothing": lambda: torch.rand(rank + 1),
            "torch": lambda: torch.manual_seed(rank),
            "numpy seeded": lambda: np.random.seed(rank),
            "numpy drawn from": np.random.rand,
            "numpy replaced": lambda: np.random.set_bit_generator(np.random.MT19937(rank)),
            "random": random.random,
        }[own]()
        paceline.init()
        return {"torch": torch.rand(1).item(), "numpy": np.random.rand(), "random": random.random()}

    for own in ("nothing", "torch", "numpy seeded", "numpy drawn from", "numpy replaced", "random"):
        first, second = ranks.run(join, own, backend=None, env=slurm_step(2))
        assert {name for name in first if first[name] != second[name]} == {own.split()[0]} - {"nothing"}, own
