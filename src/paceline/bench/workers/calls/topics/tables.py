"""Embedding tables, beside PyTorch's sparse ones. Both start from the same rows, and train with Adagrad."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import paceline
from paceline.bench.workers.calls.pairs import Calls, CallWithEffect, pair
from paceline.bench.workers.checkpoint import save_durably

_DIM = 23
_ROWS = 50_021
_BAG = 7
_by_rows = partial(pair, unit="rows", small=11, large=20_011)
_by_ids = partial(pair, unit="ids", small=11, large=5_003)


class _EitherTable:
    """Paceline's table, or PyTorch's with its optimizer. `stateful` is what a checkpoint of it holds."""

    def __init__(self, is_ours: bool, rows: int, is_bag: bool = False) -> None:
        self.ids = torch.arange(rows)
        self.module: Any
        self._is_ours = is_ours
        weights = torch.rand(rows, _DIM)
        options: dict[str, Any] = {"mode": "sum"} if is_bag else {}
        if is_ours:
            ours = paceline.EmbeddingBag if is_bag else paceline.Embedding
            self.module = ours("rows", _DIM, eps=0.1, **options)
            self.module.import_rows(self.ids, weights)
            self.stateful = {"table": self.module}
        else:
            torch.sparse.check_sparse_tensor_invariants.disable()
            theirs: Any = nn.EmbeddingBag if is_bag else nn.Embedding
            self.module = theirs.from_pretrained(weights.clone(), freeze=False, sparse=True, **options)
            self._optimizer = torch.optim.Adagrad(self.module.parameters(), eps=0.1)
            self.stateful = {"table": self.module, "optimizer": self._optimizer}

    def train(self, *inputs: Any, **options: Any) -> Tensor:
        """Make a step on a gradient of ones, and return the look-up's output."""
        output = self.module(*inputs, **options)
        output.backward(torch.ones_like(output))
        if self._is_ours:
            self.module.step()
        else:
            self._optimizer.step()
            self._optimizer.zero_grad()
        return output

    def export(self) -> tuple[Tensor, Tensor]:
        """Copies of all ids and rows."""
        if self._is_ours:
            return self.module.export()
        return self.ids.clone(), self.module.weight.detach().clone()

    def save(self) -> None:
        """Write a checkpoint."""
        if self._is_ours:
            paceline.save("table", **self.stateful)
        else:
            save_durably({name: each.state_dict() for name, each in self.stateful.items()}, "table")

    def load(self) -> None:
        """Read that checkpoint."""
        if self._is_ours:
            paceline.load("table", **self.stateful)
        else:
            for name, state in torch.load("table").items():
                self.stateful[name].load_state_dict(state)


def _trained(is_ours: bool, rows: int) -> _EitherTable:
    table = _EitherTable(is_ours, rows)
    table.train(table.ids)
    return table


@_by_rows("table: make, fill and step once", peer="nn.Embedding")
def _making(is_ours: bool, rows: int) -> Calls:
    yield lambda: _EitherTable(is_ours, rows).train(torch.arange(11))


@_by_rows("table: import_rows", peer="index_copy_")
def _import(is_ours: bool, rows: int) -> Calls:
    table = _EitherTable(is_ours, rows)
    ids = torch.randperm(rows)
    weights = torch.rand(rows, _DIM)
    call = table.module.import_rows if is_ours else partial(table.module.weight.detach().index_copy_, 0)
    yield CallWithEffect(partial(call, ids, weights), read=table.export)


@_by_rows("table: export", peer="clone")
def _export(is_ours: bool, rows: int) -> Calls:
    yield _trained(is_ours, rows).export


@_by_rows("table: state_dict and load_state_dict", peer="nn.Embedding's, copied")
def _state_dict(is_ours: bool, rows: int) -> Calls:
    table = _trained(is_ours, rows)

    def call() -> None:
        for each in table.stateful.values():
            each.load_state_dict(each.state_dict() if is_ours else copy.deepcopy(each.state_dict()))

    yield CallWithEffect(call, read=table.export)


@_by_rows("table: save", peer="torch.save")
def _save(is_ours: bool, rows: int) -> Calls:
    table = _trained(is_ours, rows)

    def read() -> tuple[Tensor, Tensor]:
        table.train(table.ids)
        table.load()
        return table.export()

    yield CallWithEffect(table.save, read=read)


@_by_rows("table: load", peer="torch.load")
def _load(is_ours: bool, rows: int) -> Calls:
    table = _trained(is_ours, rows)
    table.save()
    table.train(table.ids)
    yield CallWithEffect(table.load, read=table.export)


@_by_ids("table: look-up in eval mode", peer="nn.Embedding")
def _eval(is_ours: bool, count: int) -> Calls:
    module = _EitherTable(is_ours, _ROWS).module.eval()
    ids = torch.randint(_ROWS, (count,))
    with torch.no_grad():
        yield partial(module, ids)


@_by_ids("table: bags of a Ragged in eval mode", peer="nn.EmbeddingBag")
def _ragged(is_ours: bool, count: int) -> Calls:
    module = _EitherTable(is_ours, _ROWS, is_bag=True).module.eval()
    ids = torch.randint(_ROWS, (count,))
    bags = paceline.Ragged(ids, [*range(0, count, _BAG), count])
    with torch.no_grad():
        yield partial(module, bags) if is_ours else partial(module, ids, bags.offsets[:-1])


@_by_ids("table: step of weighted bags with offsets", peer="nn.EmbeddingBag")
def _bags(is_ours: bool, count: int) -> Calls:
    table = _EitherTable(is_ours, _ROWS, is_bag=True)
    ids = torch.randint(_ROWS, (count,))
    yield CallWithEffect(
        partial(table.train, ids, torch.arange(0, count, _BAG), per_sample_weights=torch.rand(count)),
        read=table.export,
    )
