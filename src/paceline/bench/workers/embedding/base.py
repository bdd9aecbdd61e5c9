"""The workloads of `paceline bench embedding`, and their oracle. Any interpreter with PyTorch runs them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from paceline.bench.harness.worker import seconds_each
from paceline.bench.models.networks import mlp

RATE, EPSILON = 0.01, 1e-6
FEATURES, NUMBERS = 26, 13
_BATCHES = 32  # Together their rows fit in no cache.
_CHECKED_STEPS = 3
_ZIPF_EXPONENT = 1.05


class LookUp(NamedTuple):
    """A `batch` of ids among `rows`, summed in bags of `bag`. Peers lack the fields from `dtype` on."""

    optimizer: str = "adagrad"
    is_zipf: bool = False
    rows: int = 1_000_000
    batch: int = 16_384
    dim: int = 64
    bag: int = 1
    dtype: torch.dtype = torch.float32
    max_rows: int | None = None
    is_served: bool = False
    prefetches: bool = False

    @property
    def is_common(self) -> bool:
        return self.dtype is torch.float32 and not (self.max_rows or self.is_served)


class Clicks(NamedTuple):
    """A DLRM with the hidden widths of its two MLPs. `batch` is that of all ranks together."""

    optimizer: str = "adagrad"
    is_zipf: bool = False
    rows: int = 100_000
    batch: int = 2048
    dim: int = 64
    bottom: tuple[int, ...] = (128,)
    top: tuple[int, ...] = (128,)


def draw_ids(rows: int, is_zipf: bool, *shape: int) -> Tensor:
    """Frequent ids are scattered over the table, as hashed ones are."""
    random = np.random.default_rng(0)
    if not is_zipf:
        return torch.from_numpy(random.integers(rows, size=shape))
    odds = np.arange(1, rows + 1) ** -_ZIPF_EXPONENT
    return torch.from_numpy(random.choice(random.permutation(rows), shape, p=odds / odds.sum()))


class TableHeader(nn.Module):
    """All of a DLRM but its tables."""

    def __init__(self, case: Clicks) -> None:
        super().__init__()
        torch.manual_seed(0)
        first, second = torch.tril_indices(FEATURES + 1, FEATURES + 1, -1)
        self.pairs = first * (FEATURES + 1) + second
        self.bottom = mlp(NUMBERS, *case.bottom, case.dim).append(nn.ReLU())
        self.top = mlp(case.dim + len(self.pairs), *case.top, 1)

    def forward(self, rows: Sequence[Tensor], numbers: Tensor, clicks: Tensor) -> Tensor:
        """`rows` has the features' rows side by side, in any number of pieces."""
        own = self.bottom(numbers)
        vectors = torch.cat([own, *rows], 1).view(len(own), FEATURES + 1, -1)
        products = torch.bmm(vectors, vectors.mT).flatten(1).index_select(1, self.pairs)
        return functional.binary_cross_entropy_with_logits(self.top(torch.cat([own, products], 1)), clicks)


class Recommender(nn.Module):
    def __init__(self, case: Clicks, tables: nn.Module, look_up: Callable[[Any, Any], Sequence[Tensor]]):
        super().__init__()
        self.head, self.tables, self._look_up = TableHeader(case), tables, look_up

    def rows(self, ids: Any) -> Sequence[Tensor]:
        return self._look_up(self.tables, ids)

    def forward(self, ids: Any, numbers: Tensor, clicks: Tensor) -> Tensor:
        return self.head(self.rows(ids), numbers, clicks)


def one_by_one(tables: Sequence[nn.Module], ids: Sequence[Tensor]) -> list[Tensor]:
    return [table(own) for table, own in zip(tables, ids, strict=True)]


class Worker:
    """One rank of a contender. It prepares a case, holds its first steps to the oracle, and times it."""

    def __init__(self) -> None:
        self._steps: dict[str, Callable[[], object]] = {}

    def look_up(self, name: str, case: LookUp) -> None:
        ids = draw_ids(case.rows, case.is_zipf, _BATCHES, case.batch)
        gradient = torch.randn(case.batch // case.bag, case.dim).to(case.dtype)
        read, train = self.prepare_look_up(case)
        oracle = _Oracle(case.optimizer, ids[:_CHECKED_STEPS].flatten(), read)
        for batch in ids[:_CHECKED_STEPS]:
            train(batch, batch, gradient)
            oracle.rows(batch).view(-1, case.bag, case.dim).sum(1).backward(gradient.float())
            oracle.step()
        oracle.check(read, tolerance=1e-3 if case.dtype is torch.float32 else 0.03)
        batches = itertools.pairwise(itertools.cycle(ids))
        self._steps[name] = lambda: train(*next(batches), gradient)

    def clicks(self, name: str, case: Clicks) -> None:
        ids = draw_ids(case.rows, case.is_zipf, _BATCHES, FEATURES, case.batch)
        torch.manual_seed(0)
        numbers, clicks = torch.rand(case.batch, NUMBERS), torch.rand(case.batch, 1).round()
        rank, size = dist.get_rank(), dist.get_world_size()
        own = slice(case.batch * rank // size, case.batch * (rank + 1) // size)
        model, finish = self.prepare_clicks(case)
        starts = case.rows * torch.arange(FEATURES)[:, None]  # The oracle has one table for all.

        def read(joint: Tensor) -> Tensor:
            rows = torch.cat(list(model.rows(self.arrange(joint.view(-1, FEATURES).T - starts))), 1)
            return rows.view(-1, case.dim)

        checked, head = (ids[:_CHECKED_STEPS] + starts).mT, TableHeader(case)
        oracle = _Oracle(case.optimizer, checked.flatten(), read)
        optimizer = dense_optimizer(head)
        batches = itertools.cycle([(self.arrange(each[:, own]), numbers[own], clicks[own]) for each in ids])
        for joint in checked:
            finish(next(batches))
            optimizer.zero_grad()
            head([oracle.rows(joint).flatten(1)], numbers, clicks).backward()
            optimizer.step()
            oracle.step()
        oracle.check(read, tolerance=0.01)
        self._steps[name] = lambda: finish(next(batches))

    def time(self, name: str, repeats: int) -> float:
        if dist.is_initialized():
            dist.barrier()
        return seconds_each(self._steps[name], repeats)

    def forget(self) -> None:
        self._steps.clear()

    def prepare_look_up(
        self, case: LookUp
    ) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor, Tensor], None]]:
        """What reads ids' rows; and a step, given its ids, those of the next, and the output's gradient."""
        raise NotImplementedError

    def prepare_clicks(self, case: Clicks) -> tuple[Recommender, Callable[[tuple], object]]:
        """The model, and what trains it on a batch."""
        raise NotImplementedError

    def arrange(self, ids: Tensor) -> Any:
        """A line of ids for each feature, as this contender's tables take them."""
        return list(ids.contiguous())


def dense_optimizer(head: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(head.parameters(), RATE, fused=True)


class _Oracle:
    """A dense table of only these ids, which starts with a contender's rows."""

    def __init__(self, optimizer: str, ids: Tensor, read: Callable[[Tensor], Tensor]) -> None:
        self._optimizer, self._given = optimizer, ids
        self._ids, self._places = ids.unique(return_inverse=True)
        self._start = self._distinct(read)
        self._weight, self._sums = self._start.clone().requires_grad_(), torch.zeros_like(self._start)

    def rows(self, ids: Tensor) -> Tensor:
        return functional.embedding(torch.searchsorted(self._ids, ids.contiguous()), self._weight)

    @torch.no_grad()
    def step(self) -> None:
        gradient: Any = self._weight.grad
        squares = gradient.square()
        self._sums += squares.mean(1, keepdim=True) if self._optimizer == "rowwise_adagrad" else squares
        self._weight -= RATE * gradient / (1 if self._optimizer == "sgd" else self._sums.sqrt() + EPSILON)
        self._weight.grad = None

    def check(self, read: Callable[[Tensor], Tensor], tolerance: float) -> None:
        """The tolerance is a part of how far the rows have moved."""
        weight = self._weight.detach()
        if not (self._distinct(read) - weight).norm() < tolerance * (weight - self._start).norm():
            raise ValueError(f"The rows are not those of {self._optimizer}.")

    @torch.no_grad()
    def _distinct(self, read: Callable[[Tensor], Tensor]) -> Tensor:
        rows = read(self._given).float()
        return rows.new_empty(len(self._ids), rows.shape[1]).index_copy_(0, self._places, rows)
