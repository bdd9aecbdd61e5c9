"""One rank of Paceline in `paceline bench embedding`."""

import contextlib
import gc
import itertools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import paceline
from paceline.bench.harness import memory
from paceline.bench.harness.process_group import join
from paceline.bench.harness.worker import seconds_each
from paceline.bench.workers.embedding.base import (
    EPSILON,
    FEATURES,
    RATE,
    Clicks,
    LookUp,
    Recommender,
    Worker,
    dense_optimizer,
    one_by_one,
)
from paceline.cluster.identity import SERVERS_VARIABLE
from paceline.launcher.servers import Servers

_FILL_IDS = 16_384


class Player(Worker):
    """A DLRM's tables travel `together` in an `EmbeddingDict`, or else are called one by one."""

    def __init__(self, together: bool, threads: int | None) -> None:
        super().__init__()
        self._together, self._names, self._open = (
            together,
            map(str, itertools.count()),
            contextlib.ExitStack(),
        )
        join("paceline", pinned=True)
        if threads:
            torch.set_num_threads(threads)

    def prepare_look_up(self, case: LookUp) -> tuple[Callable[..., Tensor], Callable[..., None]]:
        store = self._served() if case.is_served else None
        table = self._table(case, case.bag > 1, dtype=case.dtype, max_rows=case.max_rows, store=store)
        _fill(table, case.max_rows or case.rows, start=case.rows if case.max_rows else 0)

        def train(ids: Tensor, coming: Tensor, gradient: Tensor) -> None:
            rows = table(ids.view(-1, case.bag) if case.bag > 1 else ids)
            if case.prefetches:
                table.prefetch(coming)
            rows.backward(gradient)
            table.step()

        return lambda ids: table(ids[:, None] if case.bag > 1 else ids), train

    def prepare_clicks(self, case: Clicks) -> tuple[Recommender, Callable[[tuple], object]]:
        tables = [self._table(case) for _ in range(FEATURES)]
        for table in tables[paceline.rank() :: paceline.world_size()]:
            _fill(table, case.rows)
        if self._together:
            model = Recommender(case, paceline.EmbeddingDict({t.name: t for t in tables}), _all_at_once)
        else:
            model = Recommender(case, nn.ModuleList(tables), one_by_one)
        executor = self._open.enter_context(paceline.ParallelExecutor(model, dense_optimizer(model.head)))
        return model, lambda batch: executor.step(model(*batch))

    def grow(self, case: LookUp, path: str) -> dict[str, float]:
        """Fill a table and save it, after a small one that loads the code."""
        for rows in (_FILL_IDS, case.rows):
            table, pid = self._table(case), os.getpid()
            empty = memory.forget_peak(pid)
            calls = _fill(table, rows)
            grown, full = memory.peak(pid), memory.forget_peak(pid)
            paceline.save(path, table=table)
        states = {"sgd": 0, "adagrad": case.dim, "rowwise_adagrad": 1}[case.optimizer]
        return {
            "memory": (grown - empty) / (case.rows * (4 * (case.dim + states) + 24)),
            "save": (memory.peak(pid) - full) / (full - empty),
            "mean_call": sum(calls) / len(calls),
            "longest_call": max(calls),
        }

    def forget(self) -> None:
        super().forget()
        self._open.close()
        gc.collect()

    def _table(self, case: LookUp | Clicks, pools: bool = False, **options: Any) -> Any:
        options |= {"optimizer": case.optimizer, "lr": RATE} | ({"mode": "sum"} if pools else {})
        options |= {} if case.optimizer == "sgd" else {"eps": EPSILON}
        return (paceline.EmbeddingBag if pools else paceline.Embedding)(
            next(self._names), case.dim, **options
        )

    def _served(self) -> Any:
        servers = self._open.enter_context(contextlib.closing(Servers()))
        servers.start()
        servers.wait_until_ready()
        addresses: Any = servers.environment()[SERVERS_VARIABLE]
        store = paceline.kvstore.create("dist_sync", servers=addresses, rank=0, num_workers=1)
        return self._open.enter_context(store)


def _all_at_once(tables: Any, ids: list[Tensor]) -> list[Tensor]:
    return list(tables(dict(zip(tables, ids, strict=True))).values())


@torch.no_grad()
def _fill(table: Any, rows: int, start: int = 0) -> list[float]:
    """Give the table these rows, and return the seconds of each call."""
    batches = (
        torch.arange(start + first, start + min(first + _FILL_IDS, rows))[:, None]
        for first in range(0, rows, _FILL_IDS)
    )
    return [seconds_each(lambda: table(next(batches)), 1) for _ in range(0, rows, _FILL_IDS)]
