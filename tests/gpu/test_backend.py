"""Collectives on GPUs: on real ones, and on their stand-in."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from support import gpus, ranks

from paceline import MismatchError, PacelineError, PeerError, gpu, job
from paceline.cluster import gpus as own
from paceline.launcher.api import count_workers


def _values(device):
    rank, size = dist.get_rank(), dist.get_world_size()

    def of(rank, count=6):
        return torch.arange(count, dtype=torch.float32, device=device) + 10 * rank

    def new(*shape):
        return torch.zeros(shape, device=device)

    everyone, total = range(size), sum(map(of, range(size)))
    for async_op in (False, True):

        def do(collective, *arguments, async_op=async_op, **options):
            if work := collective(*arguments, async_op=async_op, **options):
                work.wait()

        do(dist.all_reduce, x := of(rank))
        assert x.equal(total)
        do(dist.all_reduce, (x := of(rank))[::2], dist.ReduceOp.MAX)
        assert x[::2].equal(of(size - 1)[::2]) and x[1::2].equal(of(rank)[1::2])
        do(dist.all_reduce, x := of(rank), dist._make_nccl_premul_sum(2.0))
        assert x.equal(2 * total)
        do(dist.reduce, x := of(rank), 1)
        assert rank != 1 or x.equal(total)
        do(dist.broadcast, x := of(rank).view(2, 3).t(), 1)
        assert x.equal(of(1).view(2, 3).t())
        do(dist.all_gather, parts := [new(r) for r in everyone], of(rank, rank))
        assert all(part.equal(of(r, r)) for r, part in enumerate(parts))
        do(dist.gather, of(rank), parts := [new(6) for _ in everyone] if rank == 1 else None, 1)
        assert rank != 1 or all(part.equal(of(r)) for r, part in enumerate(parts))
        do(dist.scatter, x := new(6), list(map(of, everyone)) if rank == 1 else None, 1)
        assert x.equal(of(rank))
        do(dist.reduce_scatter, x := new(rank + 1), [of(rank, r + 1) for r in everyone])
        assert x.equal(total[: rank + 1])
        do(
            dist.all_to_all,
            parts := [new(rank + r) for r in everyone],
            [of(rank, rank + r) for r in everyone],
        )
        assert all(part.equal(of(r, rank + r)) for r, part in enumerate(parts))
        do(dist.all_to_all_single, x := new(size), of(rank, size))
        assert x.tolist() == [rank + 10 * r for r in everyone]
    world = dist.group.WORLD
    world._allgather_base(x := new(size, 6), of(rank)).wait()
    assert x.equal(torch.stack(list(map(of, everyone))))
    world._reduce_scatter_base(x := new(6 // size), of(rank)).wait()
    assert x.equal(total.chunk(size)[rank])
    assert all(x.equal(total) for x in world.allreduce_coalesced([of(rank), of(rank)]).get_future().wait())
    sending = dist.isend(of(rank), (rank + 1) % size)
    dist.recv((x := new(12))[::2], (rank - 1) % size)
    sending.wait()
    assert x[::2].equal(of((rank - 1) % size))

    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 1).to(device))
    model(of(rank)).sum().backward()
    torch.testing.assert_close(model.module.weight.grad[0], total / size)


@pytest.mark.parametrize("device", gpus.DEVICES)
def test_every_collective_and_ddp_give_the_right_values(device):
    gpus.run(_values, device, 3 if device == "cpu" else 2)


def _routes_and_mismatch(_):
    rank = dist.get_rank()
    dist.all_reduce(torch.ones(2, dtype=torch.int64))
    assert gpus.LOG == []
    dist.all_reduce(torch.ones(2))
    dist.all_reduce(torch.ones(2), async_op=True).wait()
    assert [
        *("connect", "allreduce on main"),
        *("side waits for main", "allreduce on side", "main waits for an event"),
    ] == gpus.LOG
    gpus.Nccl.is_deaf = True
    if rank:
        dist.recv(torch.zeros(1, dtype=torch.int64), 0)
    work = dist.all_reduce(torch.ones(2 + rank), async_op=True)
    if not rank:  # Its call has returned, though rank 1 has yet to make one.
        dist.send(torch.zeros(1, dtype=torch.int64), 1)
    while "abort on main" not in gpus.LOG:
        time.sleep(0.01)
    for call in (work.wait, lambda: dist.broadcast(torch.ones(1), 0)):
        with pytest.raises(MismatchError, match=r"rank 1: all_reduce\(float32\[3\], sum\) on GPUs"):
            call()
    with pytest.raises(PacelineError, match="differs between ranks"):
        dist.barrier()


def test_calls_are_routed_by_device_and_a_mismatch_found_in_the_background_aborts_nccl():
    gpus.run(_routes_and_mismatch, "cpu")


def _death(is_compared):
    from paceline.collectives.nccl import transport

    gpus.stand_in()
    transport._GRACE_SECONDS = transport._WATCH_SECONDS = 0.05
    dist.all_reduce(torch.ones(2))
    gpus.Nccl.is_deaf = gpus.Event.is_stuck = True
    if dist.get_rank() == 0 or is_compared:
        dist.all_reduce(torch.ones(2))
    if dist.get_rank():
        job.group().queue.enqueue(lambda: os._exit(1), False, [])
    while "abort on main" not in gpus.LOG:
        time.sleep(0.01)
    dist.all_reduce(torch.ones(2))


@pytest.mark.parametrize("is_compared", [False, True])
def test_a_dead_rank_is_named_and_frees_the_others_gpus(is_compared):
    error, _ = ranks.outcomes(_death, is_compared)
    assert isinstance(error, PeerError) and error.rank == 1
    assert "rank 1 died while rank 0 waited in all_reduce(float32[2], sum) on GPUs" in str(error)


def _one_card(_):
    with pytest.raises(PacelineError, match="ranks 0-1 share GPU 7"):
        dist.all_reduce(torch.ones(2))


def test_ranks_on_one_gpu_are_named():
    gpus.run(_one_card, "cpu", env={"CARD": "7"})


@pytest.mark.parametrize(("workers", "chosen"), [(12, [2]), (3, [2]), (13, [])])
def test_a_job_has_a_worker_for_each_gpu_and_each_takes_its_own(monkeypatch, workers, chosen):
    selected = []
    monkeypatch.setattr(gpu, "count", lambda: 12)
    monkeypatch.setattr(gpu, "select", selected.append)
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": str(workers)})
    own.take_own()
    assert (count_workers(None), count_workers(3), selected) == (12, 3, chosen)
