"""Embedding tables, beside PyTorch's sparse ones. Both start from the same rows, and train with Adagrad."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import paceline
from paceline.bench.workers.calls.pairs import Calls, case
from paceline.bench.workers.checkpoint import save_durably

_DIM, _ROWS, _BAG = 23, 50_021, 7
_by_rows = partial(case, unit="rows", small=11, large=20_011)
_by_ids = partial(case, unit="ids", small=11, large=5_003)


class _Table:
    """`stateful` is what a checkpoint of it holds."""

    def __init__(self, is_ours: bool, rows: int, is_bag: bool = False) -> None:
        self.ids, self.weights = torch.arange(rows), torch.rand(rows, _DIM)
        self.module: Any
        self._is_ours, options = is_ours, dict[str, Any](mode="sum") if is_bag else {}
        if is_ours:
            self.module = (paceline.EmbeddingBag if is_bag else paceline.Embedding)(
                "rows", _DIM, eps=0.1, **options
            )
            self.module.import_rows(self.ids, self.weights)
            self.stateful = {"table": self.module}
        else:
            torch.sparse.check_sparse_tensor_invariants.disable()
            kind: Any = nn.EmbeddingBag if is_bag else nn.Embedding
            self.module = kind.from_pretrained(self.weights.clone(), freeze=False, sparse=True, **options)
            self._optimizer = torch.optim.Adagrad(self.module.parameters(), eps=0.1)
            self.stateful = {"table": self.module, "optimizer": self._optimizer}

    def train(self, *inputs: Any, **options: Any) -> Tensor:
        (output := self.module(*inputs, **options)).backward(torch.ones_like(output))
        if self._is_ours:
            self.module.step()
        else:
            self._optimizer.step()
            self._optimizer.zero_grad()
        return output

    def export(self) -> tuple[Tensor, Tensor]:
        return (
            self.module.export() if self._is_ours else (self.ids.clone(), self.module.weight.detach().clone())
        )

    def save(self) -> None:
        if self._is_ours:
            paceline.save("table", **self.stateful)
        else:
            save_durably({name: each.state_dict() for name, each in self.stateful.items()}, "table")

    def load(self) -> None:
        if self._is_ours:
            paceline.load("table", **self.stateful)
        else:
            for name, state in torch.load("table").items():
                self.stateful[name].load_state_dict(state)


def _trained(is_ours: bool, rows: int) -> _Table:
    (table := _Table(is_ours, rows)).train(table.ids)
    return table


@_by_rows("table: make, fill and step once", "nn.Embedding")
def _making(is_ours: bool, rows: int) -> Calls:
    yield lambda: _Table(is_ours, rows).train(torch.arange(11))


@_by_rows("table: import_rows", "index_copy_")
def _import(is_ours: bool, rows: int) -> Calls:
    table, ids, weights = _Table(is_ours, rows), torch.randperm(rows), torch.rand(rows, _DIM)
    call = table.module.import_rows if is_ours else partial(table.module.weight.detach().index_copy_, 0)
    yield partial(call, ids, weights), table.export


@_by_rows("table: export", "clone")
def _export(is_ours: bool, rows: int) -> Calls:
    yield _trained(is_ours, rows).export


@_by_rows("table: state_dict and load_state_dict", "nn.Embedding's, copied")
def _state_dict(is_ours: bool, rows: int) -> Calls:
    table = _trained(is_ours, rows)

    def call() -> None:
        for each in table.stateful.values():
            each.load_state_dict(each.state_dict() if is_ours else copy.deepcopy(each.state_dict()))

    yield call, table.export


@_by_rows("table: save", "torch.save")
def _save(is_ours: bool, rows: int) -> Calls:
    table = _trained(is_ours, rows)

    def read() -> tuple[Tensor, Tensor]:
        table.train(table.ids)
        table.load()
        return table.export()

    yield table.save, read


@_by_rows("table: load", "torch.load")
def _load(is_ours: bool, rows: int) -> Calls:
    (table := _trained(is_ours, rows)).save()
    table.train(table.ids)
    yield table.load, table.export


@_by_ids("table: look-up in eval mode", "nn.Embedding")
def _eval(is_ours: bool, count: int) -> Calls:
    module, ids = _Table(is_ours, _ROWS).module.eval(), torch.randint(_ROWS, (count,))
    with torch.no_grad():
        yield partial(module, ids)


@_by_ids("table: bags of a Ragged in eval mode", "nn.EmbeddingBag")
def _ragged(is_ours: bool, count: int) -> Calls:
    module, ids = _Table(is_ours, _ROWS, is_bag=True).module.eval(), torch.randint(_ROWS, (count,))
    bags = paceline.Ragged(ids, [*range(0, count, _BAG), count])
    with torch.no_grad():
        yield partial(module, bags) if is_ours else partial(module, ids, bags.offsets[:-1])


@_by_ids("table: step of weighted bags with offsets", "nn.EmbeddingBag")
def _bags(is_ours: bool, count: int) -> Calls:
    table, ids = _Table(is_ours, _ROWS, is_bag=True), torch.randint(_ROWS, (count,))
    yield (
        partial(table.train, ids, torch.arange(0, count, _BAG), per_sample_weights=torch.rand(count)),
        table.export,
    )
