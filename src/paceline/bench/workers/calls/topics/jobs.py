"""A job's calls and the less usual collectives, beside Gloo."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import paceline
from paceline.bench.models.networks import TINY_WIDTH
from paceline.bench.workers.calls.inputs import records, small_tensors
from paceline.bench.workers.calls.pairs import JOB, Calls, CallWithEffect, pair


def _broadcast(value: Any) -> Any:
    objects = [value]
    dist.broadcast_object_list(objects, 0)
    return objects[0]


@pair("job: rank and world_size", peer="dist.get_rank", unit="calls", small=1, large=113, ranks=JOB)
def _rank_and_world_size(is_ours: bool, count: int) -> Calls:
    rank = paceline.rank if is_ours else dist.get_rank
    size = paceline.world_size if is_ours else dist.get_world_size
    yield lambda: [(rank(), size()) for _ in range(count)]


@pair("job: once", peer="broadcast_object_list", unit="records", small=1, large=1_013, ranks=JOB)
def _once(is_ours: bool, count: int) -> Calls:
    value = records(count) if dist.get_rank() == 0 else None
    if is_ours:
        yield lambda: paceline.once(lambda: value)
    else:
        yield lambda: _broadcast(value)


@pair("job: shared_empty, filled", peer="share_memory_", unit="floats", small=7, large=500_009, ranks=JOB)
def _shared_empty(is_ours: bool, count: int) -> Calls:
    if is_ours:
        yield lambda: paceline.shared_empty(count).fill_(1)
    else:
        yield lambda: torch.empty(count).share_memory_().fill_(1)


@pair("job: new_group, used and destroyed", peer="Gloo", unit="groups", small=1, large=2, ranks=JOB)
def _new_group(_is_ours: bool, count: int) -> Calls:
    def call() -> Tensor:
        groups = [dist.new_group() for _ in range(count)]
        total = torch.ones(1, dtype=torch.int64)
        for group in groups:
            dist.all_reduce(total.remainder_(1009), group=group)
        for group in groups:
            dist.destroy_process_group(group)
        return total

    yield call


@pair("job: all_gather_object", peer="Gloo", unit="records", small=1, large=1_013, ranks=JOB)
def _objects(_is_ours: bool, count: int) -> Calls:
    value = records(count + dist.get_rank())
    gathered = [None] * dist.get_world_size()
    yield CallWithEffect(lambda: dist.all_gather_object(gathered, value), read=lambda: gathered)


@pair("job: asynchronous all_reduce", peer="Gloo", unit="tensors", small=2, large=11, ranks=JOB)
def _asynchronous(_is_ours: bool, count: int) -> Calls:
    tensors = [each + dist.get_rank() for each in small_tensors(count)]

    def call() -> list[Tensor]:
        works: list[Any] = [dist.all_reduce(each, dist.ReduceOp.MAX, async_op=True) for each in tensors]
        for work in works:
            work.wait()
        return tensors

    yield call


@pair("job: sparse all_reduce", peer="Gloo", unit="rows", small=3, large=1_013, ranks=JOB)
def _sparse(_is_ours: bool, count: int) -> Calls:
    ids = torch.randint(2 * count, (1, count)) + dist.get_rank() % 2
    shape = (2 * count + 1, TINY_WIDTH)
    rows = torch.sparse_coo_tensor(ids, torch.rand(count, TINY_WIDTH), shape, check_invariants=False)

    def call() -> Tensor:
        total = rows.clone()
        dist.all_reduce(total)
        return total

    yield call


@pair("job: batch_isend_irecv", peer="Gloo", unit="tensors", small=2, large=29, ranks=JOB)
def _ring(_is_ours: bool, count: int) -> Calls:
    rank = dist.get_rank()
    size = dist.get_world_size()
    sent = [each + rank for each in small_tensors(count)]
    received = small_tensors(count)
    calls = [dist.P2POp(dist.isend, each, (rank + 1) % size) for each in sent]
    calls += [dist.P2POp(dist.irecv, each, (rank - 1) % size) for each in received]
    yield CallWithEffect(
        lambda: [work.wait() for work in dist.batch_isend_irecv(calls)], read=lambda: received
    )
