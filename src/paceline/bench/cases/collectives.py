"""`paceline bench collectives`: each operation beside Gloo and MPI, with one memcpy as the limit."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console

from paceline.bench.harness.columns import in_bytes, table
from paceline.bench.harness.pool import Contender, Timing, interleave, joined, speeds, summary, versus

OURS, SHARED, GLOO, IDLE, MEMCPY = "Paceline", "shared_empty", "Gloo", "idle backend", "memcpy"
_ITEMSIZES = {"float32": 4, "bfloat16": 2}
_TURN_SECONDS = 0.02


def run(
    operations: Sequence[str],
    sizes: Sequence[int],
    ranks: int,
    dtype: str,
    odd: bool,
    turns: int,
    mpi_pythons: Sequence[str],
    console: Console,
) -> Iterator[dict[str, Any]]:
    """Print a table for each operation, and yield its rows."""
    if not mpi_pythons and importlib.util.find_spec("mpi4py"):
        mpi_pythons = [sys.executable]
    with contextlib.ExitStack() as stack:

        def start(module: str, arguments: tuple, ranks: int, python: str | None = None) -> Contender:
            return stack.enter_context(Contender(f"paceline.bench.{module}", arguments, ranks, python))

        backends = {OURS: "paceline", SHARED: "paceline", GLOO: "gloo", IDLE: "idle", MEMCPY: "idle"}
        contenders = {
            name: start("workers.collectives", (backend, name == SHARED), ranks)
            for name, backend in backends.items()
        }
        mpis = [start("workers.mpi", (), ranks, python) for python in mpi_pythons if dtype == "float32"]
        named_mpis = {mpi.ask("name")[0]: mpi for mpi in mpis}
        for operation in operations:
            racing = {
                name: each
                for name, each in (contenders | named_mpis).items()
                if name != IDLE or operation == "all_reduce"
            }
            rows = []
            for size in sizes[:1] if operation == "barrier" else sizes:
                count = max(1, size // _ITEMSIZES[dtype])
                count += odd * (
                    ranks
                    if count % (2 * ranks) == 0
                    and operation not in ("all_reduce", "broadcast", "reduce", "send_recv")
                    else 1 - count % 2
                )
                with console.status(f"Timing {operation} of {size} bytes"):
                    for name, contender in racing.items():
                        contender.ask("prepare", "memcpy" if name == MEMCPY else operation, count, dtype)
                    timings = interleave(
                        {name: each.time for name, each in racing.items()}, turns, _TURN_SECONDS
                    )
                rows.append(_row(operation, count * _ITEMSIZES[dtype], timings, list(named_mpis)))
            ratios = [name for name in rows[0] if "over" in name]
            cells = [
                (
                    f"{row['bytes']:,}",
                    *(f"{1e6 * row['seconds'][name]:,.1f}" for name in racing),
                    *(f"{row[name]:.2f}x" for name in ratios),
                )
                for row in rows
            ]
            headings = ("bytes", *racing, *(name.replace("_", " ") for name in ratios))
            console.print(table(f"{operation} of {dtype}, {ranks} ranks, microseconds", headings, cells))
            yield from rows


def _row(operation: str, nbytes: int, timings: dict[str, Timing], mpis: Sequence[str]) -> dict[str, Any]:
    case = operation if operation == "barrier" else f"{operation}, {in_bytes(nbytes)}"
    leads = {
        "over_Gloo": versus(case, timings, OURS, GLOO),
        "over_MPI": versus(case, timings, OURS, *mpis),
        "shared_over_MPI": versus(f"{case}, {SHARED}", timings, SHARED, *mpis),
    }
    return {
        "operation": operation,
        "bytes": nbytes,
        **summary(timings),
        **speeds(leads),
        "comparisons": joined(leads),
    }
