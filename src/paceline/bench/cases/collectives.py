"""`paceline bench collectives`: each operation beside Gloo and MPI, with one memcpy as the limit."""

import importlib.util
import sys
from collections.abc import Iterable, Sequence

import click

from paceline.bench.harness.case import OURS, BenchmarkCase, Ratio
from paceline.bench.harness.columns import (
    Column,
    Printout,
    as_count,
    as_ratio,
    column,
    in_bytes,
    in_microseconds,
)
from paceline.bench.harness.pool import Candidate
from paceline.bench.harness.registry import Row, benchmark
from paceline.bench.harness.runner import Runner

SHARED = "shared_empty"
GLOO = "Gloo"
IDLE = "idle backend"

OPERATIONS = (
    *("all_reduce", "broadcast", "reduce", "all_gather", "gather", "scatter"),
    *("reduce_scatter", "all_to_all", "send_recv", "barrier"),
)
SIZES = (4, 1 << 10, 16 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20, 256 << 20)
_UNSPLIT_OPERATIONS = ("all_reduce", "broadcast", "reduce", "send_recv")  # Others have a part for each rank.
_ITEMSIZES = {"float32": 4, "bfloat16": 2}
_WORKER = "paceline.bench.workers.collectives:CollectiveWorker"
_REPETITION_SECONDS = 0.02


@benchmark()
@click.argument("operations", nargs=-1, type=click.Choice(OPERATIONS))
@click.option("-n", "--ranks", default=2, type=click.IntRange(2), show_default=True)
@click.option("--bytes", "sizes", multiple=True, type=click.IntRange(1), help="Default: 4 B to 256 MiB.")
@click.option("--dtype", default="float32", type=click.Choice(list(_ITEMSIZES)), show_default=True)
@click.option("--odd", is_flag=True, help="Use odd lengths.")
@click.option(
    "--mpi", multiple=True, type=click.Path(exists=True), help="A Python with mpi4py. Default: this one."
)
def collectives(
    runner: Runner,
    operations: Sequence[str],
    ranks: int,
    sizes: Sequence[int],
    dtype: str,
    odd: bool,
    mpi: Sequence[str],
) -> list[Row]:
    """Time each collective beside Gloo, MPI and memcpy."""
    sizes = sizes or SIZES
    rows = []
    with runner.start(_candidates(ranks)) as others, runner.start(_mpi_candidates(mpi, ranks, dtype)) as mpis:
        mpis_by_name = {pool.call("name")[0]: pool for pool in mpis.values()}
        pools = {**others, **mpis_by_name}
        for operation in operations or OPERATIONS:
            counts = [_count(operation, nbytes, dtype, ranks, odd) for nbytes in sizes]
            if operation == "barrier":
                counts = counts[:1]
            cases = [_case(operation, count, dtype, list(mpis_by_name)) for count in counts]
            measured = runner.measure(cases, pools)
            title = f"{operation} of {dtype}, {ranks} ranks, microseconds"
            runner.print(Printout(title, _columns(pools)), measured)
            rows += measured
    return rows


def _candidates(ranks: int) -> dict[str, Candidate]:
    return {
        OURS: Candidate(_WORKER, args=("paceline",), ranks=ranks),
        SHARED: Candidate(_WORKER, args=("paceline", True), ranks=ranks),
        GLOO: Candidate(_WORKER, args=("gloo",), ranks=ranks),
        IDLE: Candidate(_WORKER, args=("idle",), ranks=ranks),
        "memcpy": Candidate("paceline.bench.workers.collectives:MemcpyWorker", ranks=ranks),
    }


def _mpi_candidates(pythons: Sequence[str], ranks: int, dtype: str) -> dict[str, Candidate]:
    """A candidate for each interpreter. Only once it runs can it say which MPI it is."""
    if dtype != "float32":
        return {}
    if not pythons and importlib.util.find_spec("mpi4py"):
        pythons = [sys.executable]
    worker = "paceline.bench.workers.mpi:MpiWorker"
    return {f"MPI of {python}": Candidate(worker, ranks=ranks, python=python, mpi=True) for python in pythons}


def _count(operation: str, nbytes: int, dtype: str, ranks: int, odd: bool) -> int:
    """The elements of a message of about `nbytes`. With `odd`, they or each rank's part of them are odd."""
    count = max(1, nbytes // _ITEMSIZES[dtype])
    if not odd:
        return count
    if operation not in _UNSPLIT_OPERATIONS and count % (2 * ranks) == 0:
        return count + ranks
    return count | 1


def _case(operation: str, count: int, dtype: str, mpis: Sequence[str]) -> BenchmarkCase:
    nbytes = count * _ITEMSIZES[dtype]
    name = operation if operation == "barrier" else f"{operation}, {in_bytes(nbytes)}"
    return BenchmarkCase(
        name=name,
        seconds=_REPETITION_SECONDS,
        prepare_args=(operation, count, dtype),
        excluded=[] if operation == "all_reduce" else [IDLE],
        fields={"operation": operation, "bytes": nbytes},
        ratios={
            "over_Gloo": Ratio(name, OURS, [GLOO]),
            "over_MPI": Ratio(name, OURS, mpis),
            "shared_over_MPI": Ratio(f"{name}, {SHARED}", SHARED, mpis),
        },
    )


def _columns(candidates: Iterable[str]) -> list[Column]:
    return [
        column("bytes", "bytes", format=as_count),
        *(column(name, "seconds", name, format=in_microseconds) for name in candidates),
        column("over Gloo", "over_Gloo", format=as_ratio),
        column("over MPI", "over_MPI", format=as_ratio),
        column("shared over MPI", "shared_over_MPI", format=as_ratio),
    ]
