"""A job's calls and the less usual collectives, beside Gloo."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import paceline
from paceline.bench.workers.calls.pairs import JOB, WIDTH, Calls, case, records, small_tensors


def _broadcast(value: Any) -> Any:
    dist.broadcast_object_list(box := [value], 0)
    return box[0]


@case("job: rank and world_size", "dist.get_rank", "calls", 1, 113, JOB)
def _place(is_ours: bool, count: int) -> Calls:
    rank, size = (paceline.rank, paceline.world_size) if is_ours else (dist.get_rank, dist.get_world_size)
    yield lambda: [(rank(), size()) for _ in range(count)]


@case("job: once", "broadcast_object_list", "records", 1, 1_013, JOB)
def _once(is_ours: bool, count: int) -> Calls:
    value = None if dist.get_rank() else records(count)
    yield lambda: paceline.once(lambda: value) if is_ours else _broadcast(value)


@case("job: shared_empty, filled", "share_memory_", "floats", 7, 500_009, JOB)
def _shared_empty(is_ours: bool, count: int) -> Calls:
    yield lambda: (paceline.shared_empty(count) if is_ours else torch.empty(count).share_memory_()).fill_(1)


@case("job: new_group, used and destroyed", "Gloo", "groups", 1, 2, JOB)
def _new_group(_: bool, count: int) -> Calls:
    def call() -> Tensor:
        groups, total = [dist.new_group() for _ in range(count)], torch.ones(1, dtype=torch.int64)
        for group in groups:
            dist.all_reduce(total.remainder_(1009), group=group)
        for group in groups:
            dist.destroy_process_group(group)
        return total

    yield call


@case("job: all_gather_object", "Gloo", "records", 1, 1_013, JOB)
def _objects(_: bool, count: int) -> Calls:
    value, gathered = records(count + dist.get_rank()), [None] * dist.get_world_size()
    yield lambda: dist.all_gather_object(gathered, value), lambda: gathered


@case("job: asynchronous all_reduce", "Gloo", "tensors", 2, 11, JOB)
def _asynchronous(_: bool, count: int) -> Calls:
    tensors = [each + dist.get_rank() for each in small_tensors(count)]

    def call() -> list[Tensor]:
        works: list[Any] = [dist.all_reduce(each, dist.ReduceOp.MAX, async_op=True) for each in tensors]
        for work in works:
            work.wait()
        return tensors

    yield call


@case("job: sparse all_reduce", "Gloo", "rows", 3, 1_013, JOB)
def _sparse(_: bool, count: int) -> Calls:
    ids, shape = torch.randint(2 * count, (1, count)) + dist.get_rank() % 2, (2 * count + 1, WIDTH)
    rows = torch.sparse_coo_tensor(ids, torch.rand(count, WIDTH), shape, check_invariants=False)

    def call() -> Tensor:
        dist.all_reduce(total := rows.clone())
        return total

    yield call


@case("job: batch_isend_irecv", "Gloo", "tensors", 2, 29, JOB)
def _ring(_: bool, count: int) -> Calls:
    rank, size = dist.get_rank(), dist.get_world_size()
    sent, received = [each + rank for each in small_tensors(count)], small_tensors(count)
    calls = [dist.P2POp(dist.isend, each, (rank + 1) % size) for each in sent]
    calls += [dist.P2POp(dist.irecv, each, (rank - 1) % size) for each in received]
    yield lambda: [work.wait() for work in dist.batch_isend_irecv(calls)], lambda: received
