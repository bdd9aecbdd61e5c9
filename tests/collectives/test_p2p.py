"""Point-to-point messages."""

import os
import random
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import ranks

from paceline import MismatchError, PeerError

LARGE = 700_001  # Several times a ring.
both_transports = pytest.mark.parametrize("env", [{}, ranks.NO_SHM], ids=["shm", "gloo"])


def message(length, mark):
    return torch.arange(length, dtype=torch.int32) + 1000 * mark


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
@ranks.needs_shm
def test_a_batch_around_a_ring(size):
    def main():
        rank = dist.get_rank()
        for length in (0, 1, 15, 16, 17, LARGE):
            got = torch.zeros(length, 2, dtype=torch.int32)[:, 0]
            sends = dist.P2POp(dist.isend, message(length, rank), (rank + 1) % size)
            for work in dist.batch_isend_irecv([sends, dist.P2POp(dist.irecv, got, (rank - 1) % size)]):
                work.wait()
            assert got.equal(message(length, (rank - 1) % size))
        return dist.group.WORLD._gloo._get_sequence_number_for_group()

    assert ranks.run(main, ranks=size) == [0] * size


@both_transports
def test_tags_are_received_in_any_order_and_each_in_its_own(env):
    def main():
        generator = random.Random(0)
        sent = [(generator.randrange(4), generator.choice([1, 100, LARGE])) for _ in range(24)]
        if dist.get_rank() == 0:
            for work in [
                dist.isend(message(length, mark), 1, tag=tag) for mark, (tag, length) in enumerate(sent)
            ]:
                work.wait()
            return
        for mark, (tag, length) in sorted(enumerate(sent), key=lambda item: -item[1][0]):
            got = torch.empty(length, dtype=torch.int32)
            dist.recv(got, 0, tag=tag)
            assert got.equal(message(length, mark))

    ranks.run(main, env=env)


@both_transports
def test_receiving_from_any_source_names_it(env):
    def main():
        if rank := dist.get_rank():
            dist.send(message(LARGE, rank), 0, tag=5)
        sources = []
        for _ in range(0 if rank else 3):
            got = torch.empty(LARGE, dtype=torch.int32)
            sources.append(dist.recv(got, tag=5))
            assert got.equal(message(LARGE, sources[-1]))
        dist.barrier()
        return sorted(sources)

    assert ranks.run(main, ranks=4, env=env)[0] == [1, 2, 3]


@both_transports
def test_a_receive_that_is_only_polled_completes(env):
    def main():
        got = torch.empty(LARGE, dtype=torch.int32)
        if dist.get_rank():
            dist.send(message(LARGE, 3), 0)
        else:
            work = dist.irecv(got, 1)
            while not work.is_completed():
                time.sleep(0.001)
            assert got.equal(message(LARGE, 3))
        dist.barrier()

    ranks.run(main, env=env)


def test_a_receive_goes_on_while_its_rank_is_in_a_collective():
    def main():
        got = torch.empty(LARGE, dtype=torch.int32)
        work = dist.send(message(LARGE, 3), 0) if dist.get_rank() else dist.irecv(got, 1)
        dist.barrier()
        return work and work.wait() and got.equal(message(LARGE, 3))

    assert ranks.run(main)[0]


def test_threads_exchange_on_their_own_tags():
    def main():
        peer = 1 - dist.get_rank()
        faults = []

        def talk(tag):
            for iteration in range(100):
                length = LARGE if iteration % 25 == tag else 5
                got = torch.empty(length, dtype=torch.int32)
                sending = dist.isend(message(length, tag + iteration), peer, tag=tag)
                dist.recv(got, peer, tag=tag)
                sending.wait()
                faults.append(not got.equal(message(length, tag + iteration)))

        threads = [threading.Thread(target=talk, args=(tag,)) for tag in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return faults

    assert ranks.run(main) == [[False] * 300] * 2


@ranks.needs_shm
def test_a_message_that_does_not_fit_is_refused_and_the_next_arrives():
    def main():
        if dist.get_rank():
            return [dist.send(torch.ones(length), 0) for length in (LARGE, 2)]
        got = torch.zeros(2)
        with pytest.raises(
            MismatchError, match=rf"rank 1's send\(float32\[{LARGE}\].* rank 0's recv\(float32\[2\]"
        ):
            dist.recv(got, 1)
        assert not got.any()
        dist.recv(got, 1)
        return got.tolist()

    assert ranks.run(main)[0] == [1, 1]


def test_what_was_sent_outlives_its_sender_who_is_then_named():
    def main():
        if dist.get_rank():
            dist.send(torch.tensor([7.0]), 0)
            os._exit(0)
        time.sleep(0.3)
        got = torch.zeros(1)
        dist.recv(got, 1)
        assert got.item() == 7
        for call in (
            lambda: dist.recv(got, 1),
            lambda: dist.recv(got),
            lambda: dist.send(message(LARGE, 0), 1),
        ):
            with pytest.raises(PeerError, match="rank 1 died") as caught:
                call()
            assert caught.value.rank == 1
        return "checked"

    assert ranks.outcomes(main) == ["checked", ranks.DIED]


@ranks.needs_shm
def test_a_receive_that_timed_out_takes_nothing():
    def main():
        got, late = torch.zeros(1), torch.zeros(1)
        if dist.get_rank() == 0:
            work = dist.irecv(late, 1, tag=1)
            with pytest.raises(TimeoutError, match="did not complete"):
                work.wait(timedelta(seconds=0.05))
            dist.barrier()
            work.wait()
            dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
            with pytest.raises(
                TimeoutError, match=r"recv\(float32\[1\], from rank 1, tag=0\), waiting for rank 1"
            ):
                dist.recv(torch.zeros(1), 1)
            dist.group.WORLD.set_timeout(timedelta(seconds=60))
            dist.barrier()
            dist.recv(got, 1)
        else:
            for tag in (1, 0):
                dist.barrier()
                dist.send(torch.tensor([tag + 1.0]), 0, tag=tag)
        return got.item(), late.item()

    assert ranks.run(main)[0] == (1, 2)


@both_transports
def test_a_receive_posted_early_does_not_time_out_until_it_is_awaited(env):
    def main():
        got = torch.zeros(1)
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        work = dist.irecv(got, 1 - dist.get_rank())
        time.sleep(1.5)
        dist.send(torch.ones(1), 1 - dist.get_rank())
        return work.wait() and got.item()

    assert ranks.run(main, env=env) == [1, 1]


@both_transports
def test_a_receive_reaches_the_groups_timeout_and_names_its_sender(env):
    def main():
        if dist.get_rank() == 0:
            dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
            with pytest.raises(TimeoutError, match=r"timeout of 0.2 s in recv.*, waiting for rank 1"):
                dist.recv(torch.zeros(1), 1)
            dist.group.WORLD.set_timeout(timedelta(seconds=60))
        dist.barrier()

    ranks.run(main, env=env)


def test_tensors_of_inference_mode_in_the_background():
    @torch.inference_mode()
    def main():
        early, late = torch.empty(LARGE, dtype=torch.int32), torch.empty(LARGE, 2, dtype=torch.int32)[:, 0]
        sparse = torch.ones(3).to_sparse()
        if dist.get_rank():
            works = [dist.isend(message(LARGE, tag), 0, tag=tag) for tag in (1, 2)]
        else:
            works = [dist.irecv(late, 1, tag=2)]
            time.sleep(0.1)
            works.append(dist.irecv(early, 1, tag=1))
        works.append(dist.all_reduce(sparse, async_op=True))
        torch.futures.wait_all([work.get_future() for work in works])
        return early.equal(message(LARGE, 1)), late.equal(message(LARGE, 2)), sparse.to_dense().tolist()

    assert ranks.run(main)[0] == (True, True, [2, 2, 2])
