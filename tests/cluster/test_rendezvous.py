"""How the ranks of a new group find each other through a store."""

import gc
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from support import ranks

from paceline import PeerError, job
from paceline.cluster.rendezvous import Rendezvous


def test_ranks_meet_in_a_store_that_other_attempts_have_left_their_keys_in():
    store = dist.HashStore()

    def meet(rank, value, timeout=60):
        rendezvous = Rendezvous(store, rank, [0, 1, 2], timeout)
        return rendezvous.exchange(value), rendezvous.exchange(rank)

    for value in ("old", "new"):
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(meet, range(3), [value] * 3)) == [([value] * 3, [0, 1, 2])] * 3
        for rank, missing in ((0, "ranks 1-2"), (2, "rank 0"), (2, "rank 0")):
            with pytest.raises(TimeoutError, match=f"waiting for {missing}"):
                meet(rank, "alone", timeout=0.01)


def test_ranks_with_different_secrets_are_all_told():
    env = [{"PACELINE_HOST": token, "PACELINE_TOKEN": token} for token in "aab"]
    for error in ranks.outcomes(os.getpid, ranks=3, env=env):
        assert isinstance(error, PeerError) and "Give both the same PACELINE_TOKEN" in str(error)


def test_a_forked_child_can_collect_garbage_that_holds_a_closed_group():
    def main():
        gc.disable()
        job.another_group().close()
        child = multiprocessing.Process(target=gc.collect)
        child.start()
        child.join(30)
        code = child.exitcode
        child.kill()
        return code

    assert ranks.run(main, env=ranks.on_hosts("ab")) == [0, 0]
