"""One rank of Paceline in `paceline bench embedding`."""

import contextlib
import gc
import itertools
import os
import statistics
import time
from typing import Any

import torch
from torch import Tensor, nn

import paceline
from paceline.bench.harness import memory
from paceline.bench.harness.process_group import join
from paceline.bench.workers.embedding.base import (
    EPSILON,
    LR,
    SPARSE_FEATURES,
    Dlrm,
    DlrmStep,
    EmbeddingWorker,
    LookupStep,
    ReadRows,
    dense_optimizer,
    look_up_one_by_one,
)
from paceline.bench.workers.embedding.workloads import DlrmWorkload, LookupWorkload, TableWorkload
from paceline.cluster.identity import SERVERS_VARIABLE
from paceline.launcher.servers import Servers

_FILL_IDS = 16_384  # In each call that adds rows.
_OVERHEAD_BYTES = 24  # What a row may take beside its values and its optimizer's state.


class PacelineEmbeddingWorker(EmbeddingWorker):
    """Paceline's tables.

    Args:
        threads: PyTorch's threads. With None, this rank's part of the cores.
        in_dict: Whether a DLRM's tables are looked up together in an `EmbeddingDict`, or one by one.
    """

    def __init__(self, threads: int | None = None, in_dict: bool = True) -> None:
        super().__init__()
        self._in_dict = in_dict
        self._table_names = map(str, itertools.count())
        self._stack = contextlib.ExitStack()
        join("paceline", pinned=True)
        if threads:
            torch.set_num_threads(threads)

    def make_table(self, workload: LookupWorkload) -> tuple[ReadRows, LookupStep]:
        """A table that is full. With `max_rows` it is full of other ids, so that look-ups evict rows."""
        store = self._start_server() if workload.is_served else None
        is_bag = workload.bag > 1
        dtype = getattr(torch, workload.dtype)
        table = self._new_table(workload, is_bag, dtype=dtype, max_rows=workload.max_rows, store=store)
        if workload.max_rows:
            _fill(table, workload.max_rows, first_id=workload.rows)
        else:
            _fill(table, workload.rows)

        def step(ids: Tensor, next_ids: Tensor, gradient: Tensor) -> None:
            rows = table(ids.view(-1, workload.bag) if is_bag else ids)
            if workload.prefetches:
                table.prefetch(next_ids)
            rows.backward(gradient)
            table.step()

        return lambda ids: table(ids[:, None] if is_bag else ids), step

    def make_dlrm(self, workload: DlrmWorkload) -> tuple[Dlrm, DlrmStep]:
        """A DLRM under the executor, with full tables."""
        tables = [self._new_table(workload) for _ in range(SPARSE_FEATURES)]
        for table in tables[paceline.rank() :: paceline.world_size()]:
            _fill(table, workload.rows)
        if self._in_dict:
            by_name = paceline.EmbeddingDict({table.name: table for table in tables})
            model = Dlrm(workload, by_name, _look_up_together)
        else:
            model = Dlrm(workload, nn.ModuleList(tables), look_up_one_by_one)
        executor = self._stack.enter_context(paceline.ParallelExecutor(model, dense_optimizer(model.head)))
        return model, lambda batch: executor.step(model(*batch))

    def measure_growth(self, workload: LookupWorkload, path: str) -> dict[str, float]:
        """Fill a table and save it at `path`.

        Returns:
            `memory`, the peak over what the rows may take; `save`, how far a save raises it; and the seconds
            of the `mean_call` and the `longest_call` that added rows.
        """
        pid = os.getpid()
        for rows in (_FILL_IDS, workload.rows):  # The small table only loads the code.
            table = self._new_table(workload)
            empty = memory.reset_peak(pid)
            call_seconds = _fill(table, rows)
            peak = memory.peak(pid)
            full = memory.reset_peak(pid)
            paceline.save(path, table=table)
        state_floats = {"sgd": 0, "adagrad": workload.dim, "rowwise_adagrad": 1}[workload.optimizer]
        row_bytes = 4 * (workload.dim + state_floats) + _OVERHEAD_BYTES
        return {
            "memory": (peak - empty) / (workload.rows * row_bytes),
            "save": (memory.peak(pid) - full) / (full - empty),
            "mean_call": statistics.fmean(call_seconds),
            "longest_call": max(call_seconds),
        }

    def release(self) -> None:
        """Also close the executors and the servers."""
        super().release()
        self._stack.close()
        gc.collect()

    def _new_table(self, workload: TableWorkload, is_bag: bool = False, **options: Any) -> Any:
        name = next(self._table_names)
        options.update(optimizer=workload.optimizer, lr=LR)
        if workload.optimizer != "sgd":
            options["eps"] = EPSILON
        if is_bag:
            return paceline.EmbeddingBag(name, workload.dim, mode="sum", **options)
        return paceline.Embedding(name, workload.dim, **options)

    def _start_server(self) -> Any:
        """Start a server process, and return a store on it."""
        servers = self._stack.enter_context(contextlib.closing(Servers()))
        servers.start()
        servers.wait_until_ready()
        addresses = servers.environment()[SERVERS_VARIABLE]
        store = paceline.kvstore.create("dist_sync", servers=addresses, rank=0, num_workers=1)
        return self._stack.enter_context(store)


def _look_up_together(tables: Any, ids: list[Tensor]) -> list[Tensor]:
    return list(tables(dict(zip(tables, ids, strict=True))).values())


@torch.no_grad()
def _fill(table: nn.Module, rows: int, first_id: int = 0) -> list[float]:
    """Add rows of consecutive ids to a table by looking them up, and return the seconds of each call."""
    end = first_id + rows
    call_seconds = []
    for first in range(first_id, end, _FILL_IDS):
        start = time.perf_counter()
        table(torch.arange(first, min(first + _FILL_IDS, end))[:, None])
        call_seconds.append(time.perf_counter() - start)
    return call_seconds
