"""What the candidates of `paceline bench embedding` share. It needs only PyTorch and NumPy."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.bench.harness.worker import seconds_per_call
from paceline.bench.models.networks import mlp
from paceline.bench.workers.embedding.workloads import DlrmWorkload, LookupWorkload, TableWorkload

LR = 0.01
EPSILON = 1e-6
SPARSE_FEATURES = 26
_DENSE_FEATURES = 13
_BATCHES = 32  # Together their rows fit in no cache.
_CHECKED_STEPS = 3
_ZIPF_EXPONENT = 1.05

ReadRows = Callable[[Tensor], Tensor]  # From ids to their rows.
LookupStep = Callable[[Tensor, Tensor, Tensor], None]  # Takes ids, the next ids and the output's gradient.
DlrmStep = Callable[[tuple], object]  # Takes the arguments of `Dlrm.forward`.


class DlrmHead(nn.Module):
    """All of a DLRM but its tables. Every instance starts with the same weights."""

    def __init__(self, workload: DlrmWorkload) -> None:
        super().__init__()
        torch.manual_seed(0)
        first, second = torch.tril_indices(SPARSE_FEATURES + 1, SPARSE_FEATURES + 1, -1)
        self.pairs = first * (SPARSE_FEATURES + 1) + second
        self.bottom = mlp(_DENSE_FEATURES, *workload.bottom, workload.dim).append(nn.ReLU())
        self.top = mlp(workload.dim + len(self.pairs), *workload.top, 1)

    def forward(self, rows: Sequence[Tensor], features: Tensor, clicks: Tensor) -> Tensor:
        """The loss. `rows` has the sparse features' rows side by side, in any number of pieces."""
        dense = self.bottom(features)
        vectors = torch.cat([dense, *rows], 1).view(len(dense), SPARSE_FEATURES + 1, -1)
        products = torch.bmm(vectors, vectors.mT).flatten(1).index_select(1, self.pairs)
        return F.binary_cross_entropy_with_logits(self.top(torch.cat([dense, products], 1)), clicks)


class Dlrm(nn.Module):
    """A DLRM on a candidate's own tables, which `look_up(tables, ids)` reads."""

    def __init__(
        self, workload: DlrmWorkload, tables: nn.Module, look_up: Callable[[Any, Any], Sequence[Tensor]]
    ) -> None:
        super().__init__()
        self.head = DlrmHead(workload)
        self.tables = tables
        self._look_up = look_up

    def rows(self, ids: Any) -> Sequence[Tensor]:
        """The rows of all sparse features."""
        return self._look_up(self.tables, ids)

    def forward(self, ids: Any, features: Tensor, clicks: Tensor) -> Tensor:
        """The loss on a batch."""
        return self.head(self.rows(ids), features, clicks)


def look_up_one_by_one(tables: Sequence[nn.Module], ids: Sequence[Tensor]) -> list[Tensor]:
    """Call each table on its own ids."""
    return [table(own) for table, own in zip(tables, ids, strict=True)]


def dense_optimizer(head: DlrmHead) -> torch.optim.Optimizer:
    """The optimizer of a DLRM's MLPs."""
    return torch.optim.SGD(head.parameters(), LR, fused=True)


class EmbeddingWorker:
    """One rank of a candidate. A subclass gives `make_table` and `make_dlrm`."""

    def __init__(self) -> None:
        self._steps: dict[str, Callable[[], object]] = {}

    def prepare(self, name: str, workload: TableWorkload) -> None:
        """Make a workload's step, check its first results against a dense table, and keep it under `name`."""
        if isinstance(workload, DlrmWorkload):
            self._steps[name] = self._prepare_dlrm(workload)
        else:
            self._steps[name] = self._prepare_lookup(workload)

    def time(self, name: str, calls: int) -> float:
        """The seconds of one step of a prepared workload."""
        if dist.is_initialized():
            dist.barrier()
        return seconds_per_call(self._steps[name], calls)

    def release(self) -> None:
        """Free the tables of all prepared workloads."""
        self._steps.clear()

    def make_table(self, workload: LookupWorkload) -> tuple[ReadRows, LookupStep]:
        """Make one table, and return what reads its rows and what trains it."""
        raise NotImplementedError

    def make_dlrm(self, workload: DlrmWorkload) -> tuple[Dlrm, DlrmStep]:
        """Make a DLRM, and return it and what trains it on a batch."""
        raise NotImplementedError

    def format_ids(self, ids: Tensor) -> Any:
        """Convert ids of shape (sparse features, samples) to what this candidate's tables take."""
        return list(ids.contiguous())

    def _prepare_lookup(self, workload: LookupWorkload) -> Callable[[], object]:
        ids = _draw_ids(workload, _BATCHES, workload.batch)
        gradient = torch.randn(workload.batch // workload.bag, workload.dim)
        gradient = gradient.to(getattr(torch, workload.dtype))
        read, step = self.make_table(workload)
        reference = _DenseReference(workload.optimizer, ids[:_CHECKED_STEPS].flatten(), read)
        for batch in ids[:_CHECKED_STEPS]:
            step(batch, batch, gradient)
            reference.rows(batch).view(-1, workload.bag, workload.dim).sum(1).backward(gradient.float())
            reference.step()
        reference.check(tolerance=1e-3 if workload.dtype == "float32" else 0.03)
        batches = itertools.pairwise(itertools.cycle(ids))
        return lambda: step(*next(batches), gradient)

    def _prepare_dlrm(self, workload: DlrmWorkload) -> Callable[[], object]:
        ids = _draw_ids(workload, _BATCHES, SPARSE_FEATURES, workload.batch)
        torch.manual_seed(0)
        features = torch.rand(workload.batch, _DENSE_FEATURES)
        clicks = torch.rand(workload.batch, 1).round()
        rank = dist.get_rank()
        world_size = dist.get_world_size()
        share = slice(workload.batch * rank // world_size, workload.batch * (rank + 1) // world_size)
        model, step = self.make_dlrm(workload)

        # The reference has one table for all features, in which each feature's ids start at an offset.
        offsets = workload.rows * torch.arange(SPARSE_FEATURES)[:, None]

        def read(offset_ids: Tensor) -> Tensor:
            own_ids = self.format_ids(offset_ids.view(-1, SPARSE_FEATURES).T - offsets)
            return torch.cat(list(model.rows(own_ids)), 1).view(-1, workload.dim)

        checked_ids = (ids[:_CHECKED_STEPS] + offsets).mT
        head = DlrmHead(workload)
        reference = _DenseReference(workload.optimizer, checked_ids.flatten(), read)
        optimizer = dense_optimizer(head)
        shares = [(self.format_ids(batch[:, share]), features[share], clicks[share]) for batch in ids]
        batches = itertools.cycle(shares)
        for joint_ids in checked_ids:
            step(next(batches))
            optimizer.zero_grad()
            head([reference.rows(joint_ids).flatten(1)], features, clicks).backward()
            optimizer.step()
            reference.step()
        reference.check(tolerance=0.01)
        return lambda: step(next(batches))


def _draw_ids(workload: TableWorkload, *shape: int) -> Tensor:
    """Random ids, the same in every process. Frequent ones are scattered over the table, as hashes are."""
    rng = np.random.default_rng(0)
    if not workload.is_zipf:
        return torch.from_numpy(rng.integers(workload.rows, size=shape))
    odds = np.arange(1, workload.rows + 1) ** -_ZIPF_EXPONENT
    return torch.from_numpy(rng.choice(rng.permutation(workload.rows), shape, p=odds / odds.sum()))


class _DenseReference:
    """A dense table of only these ids, with a textbook optimizer. It starts from a candidate's rows."""

    def __init__(self, optimizer: str, ids: Tensor, read: ReadRows) -> None:
        self._optimizer = optimizer
        self._ids = ids
        self._read = read
        self._unique_ids, self._inverse = ids.unique(return_inverse=True)
        self._initial = self._candidates_rows()
        self._weight = self._initial.clone().requires_grad_()
        self._sums = torch.zeros_like(self._initial)

    def rows(self, ids: Tensor) -> Tensor:
        """Look ids up, with a gradient."""
        return F.embedding(torch.searchsorted(self._unique_ids, ids.contiguous()), self._weight)

    @torch.no_grad()
    def step(self) -> None:
        """Apply the gradient, and clear it."""
        gradient = self._weight.grad
        assert gradient is not None
        squares = gradient.square()
        if self._optimizer == "rowwise_adagrad":
            squares = squares.mean(1, keepdim=True)
        self._sums += squares
        divisor = 1 if self._optimizer == "sgd" else self._sums.sqrt() + EPSILON
        self._weight -= LR * gradient / divisor
        self._weight.grad = None

    def check(self, tolerance: float) -> None:
        """Raise unless the candidate's rows are these, within `tolerance` of how far they have moved."""
        weight = self._weight.detach()
        error = (self._candidates_rows() - weight).norm()
        if not error < tolerance * (weight - self._initial).norm():  # NaN fails too.
            raise ValueError(f"The rows are not those of {self._optimizer}.")

    @torch.no_grad()
    def _candidates_rows(self) -> Tensor:
        rows = self._read(self._ids).float()
        return rows.new_empty(len(self._unique_ids), rows.shape[1]).index_copy_(0, self._inverse, rows)
