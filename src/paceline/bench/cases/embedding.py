"""`paceline bench embedding`: tables beside PyTorch's sparse embeddings, FBGEMM and TorchRec."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import click

from paceline.bench.harness import options
from paceline.bench.harness.case import OURS, BenchmarkCase, Ratio
from paceline.bench.harness.columns import Column, Printout, as_ratio, column, in_milliseconds
from paceline.bench.harness.memory import KEEP_FREED_MEMORY
from paceline.bench.harness.pool import Candidate, Pools, scratch_folder
from paceline.bench.harness.registry import Row, benchmark, without
from paceline.bench.harness.runner import Runner
from paceline.bench.harness.timing import Timer
from paceline.bench.workers.embedding.workloads import DlrmWorkload, LookupWorkload, TableWorkload

PARTS = ("lookup", "variants", "dlrm", "scale")

_LOOKUPS = {
    "adagrad, uniform": LookupWorkload("adagrad"),
    "adagrad, Zipf": LookupWorkload("adagrad", is_zipf=True),
    "sgd, uniform": LookupWorkload("sgd"),
    "sgd, Zipf": LookupWorkload("sgd", is_zipf=True),
    "rowwise_adagrad, uniform": LookupWorkload("rowwise_adagrad"),
    "rowwise_adagrad, Zipf": LookupWorkload("rowwise_adagrad", is_zipf=True),
}
_VARIANTS = {
    "64 ids": LookupWorkload(batch=64),
    "dim 8": LookupWorkload(dim=8),
    "dim 256": LookupWorkload(dim=256),
    "bags of 16": LookupWorkload(bag=16),
    "bfloat16": LookupWorkload(dtype="bfloat16"),
    "max_rows of a tenth": LookupWorkload(max_rows=100_000),
    "a server apart": LookupWorkload(is_served=True),
    "a server apart, prefetch": LookupWorkload(is_served=True, prefetches=True),
}
_DLRMS = {
    "adagrad, uniform": DlrmWorkload(),
    "adagrad, Zipf": DlrmWorkload(is_zipf=True),
    "rowwise_adagrad, uniform": DlrmWorkload("rowwise_adagrad"),
    "adagrad, wide MLPs": DlrmWorkload(dim=16, bottom=(512, 256, 64), top=(512, 256)),
}
_SMALL = LookupWorkload()
_LARGE = LookupWorkload(rows=10_000_000)

_WORKER = "paceline.bench.workers.embedding.ours:PacelineEmbeddingWorker"
_PEERS = "paceline.bench.workers.embedding.peers"
# Peers' tables lie on huge pages, as ours do.
_tuned_peer = partial(Candidate, environment=KEEP_FREED_MEMORY | {"THP_MEM_ALLOC_ENABLE": "1"})
_LOOKUP_SECONDS = 0.06  # Of a repetition.
_DLRM_SECONDS = 0.2


@benchmark()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--torchrec", type=options.FILE, help="A Python with FBGEMM and TorchRec.")
@click.option("-n", "--workers", default=2, type=click.IntRange(1), show_default=True, help="Of the DLRM.")
@click.option("--threads", default=1, type=click.IntRange(1), show_default=True, help="Of one process.")
@options.skip
@options.folder
def embedding(
    runner: Runner,
    parts: Sequence[str],
    torchrec: str | None,
    workers: int,
    threads: int,
    skip: Sequence[str],
    folder: str,
) -> list[Row]:
    """Time embedding tables beside PyTorch's sparse ones, FBGEMM and TorchRec, and measure their memory."""
    parts = parts or PARTS
    lookups = {}
    if "lookup" in parts:
        lookups.update(_LOOKUPS)
    if "variants" in parts:
        lookups.update(_VARIANTS)
    rows = []
    if lookups:
        candidates = without(_lookup_candidates(threads, torchrec), skip)
        rows += _compare(runner, "Look-up and update", candidates, without(lookups, skip))
    if "dlrm" in parts:
        candidates = without(_dlrm_candidates(workers, torchrec), skip)
        rows += _compare(runner, f"A DLRM's step on {workers} workers", candidates, without(_DLRMS, skip))
    if "scale" in parts:
        rows += _scale(runner, threads, folder)
    return rows


def _lookup_candidates(threads: int, torchrec: str | None) -> dict[str, Candidate]:
    candidates = {OURS: Candidate(_WORKER, args=(threads,))}
    if torchrec:
        candidates["FBGEMM"] = _tuned_peer(f"{_PEERS}:FbgemmWorker", args=(threads,), python=torchrec)
    candidates["torch.nn"] = _tuned_peer(f"{_PEERS}:TorchEmbeddingWorker", args=(threads,))
    return candidates


def _dlrm_candidates(workers: int, torchrec: str | None) -> dict[str, Candidate]:
    candidates = {
        OURS: Candidate(_WORKER, ranks=workers),
        "Paceline, 26 modules": Candidate(_WORKER, args=(None, False), ranks=workers),
    }
    if torchrec:
        candidates["TorchRec"] = _tuned_peer(f"{_PEERS}:TorchRecWorker", ranks=workers, python=torchrec)
    candidates["DDP"] = _tuned_peer(f"{_PEERS}:DdpEmbeddingWorker", ranks=workers)
    return candidates


def _compare(
    runner: Runner, title: str, candidates: Mapping[str, Candidate], workloads: Mapping[str, TableWorkload]
) -> list[Row]:
    cases = [_case(name, workload, candidates) for name, workload in workloads.items()]
    columns = [column("", "case"), *(Column(name, partial(_cell, name)) for name in candidates)]
    return runner.run(
        candidates, cases, Printout(f"{title}, milliseconds (Paceline's speed over it)", columns)
    )


class _TablesCase(BenchmarkCase):
    """A case whose tables are freed as soon as it has been timed."""

    @contextlib.contextmanager
    def timers(self, pools: Pools) -> Iterator[Mapping[str, Timer]]:
        """Prepare the candidates, and afterwards release their tables."""
        with super().timers(pools) as timers:
            yield timers
        for pool in pools.values():
            pool.call("release")


def _case(name: str, workload: TableWorkload, candidates: Collection[str]) -> BenchmarkCase:
    excluded = set()
    if workload.optimizer == "rowwise_adagrad":
        excluded |= {"torch.nn", "DDP"}  # `torch.optim` lacks it.
    if isinstance(workload, DlrmWorkload):
        label = f"DLRM, {name}"
        seconds = _DLRM_SECONDS
    else:
        label = f"look-up and update, {name}"
        seconds = _LOOKUP_SECONDS
        if not workload.suits_peers:
            excluded |= {"torch.nn", "FBGEMM"}
    return _TablesCase(
        name=label,
        seconds=seconds,
        prepare_args=(name, workload),
        time_args=(name,),
        excluded=excluded,
        fields={"case": name},
        ratios={peer: Ratio(label, OURS, [peer]) for peer in candidates if peer != OURS},
        ratios_field="speed_over",
    )


def _cell(candidate: str, row: Row) -> str | None:
    if candidate not in row["seconds"]:
        return None
    text = in_milliseconds(row["seconds"][candidate])
    if candidate in row["speed_over"]:
        text += f" ({as_ratio(row['speed_over'][candidate])})"
    return text


def _scale(runner: Runner, threads: int, folder: str) -> list[Row]:
    columns = [
        Column("", lambda _: OURS),
        column(f"Time for an id, over that at {_SMALL.rows:,} rows", "time", format=as_ratio),
        column("Peak memory, over values, state and 24 bytes a row", "memory", format="{:.3f}x".format),
        column("More memory during a save", "save", format="{:.1%}".format),
        column(
            "Mean call that adds 16,384 rows", "mean_call", format=lambda seconds: f"{1e3 * seconds:.1f} ms"
        ),
        column("Longest such call", "longest_call", format=lambda seconds: f"{1e3 * seconds:.1f} ms"),
    ]
    printout = Printout(f"A table of {_LARGE.rows:,} rows", columns, transposed=True)
    case = _ScaleCase(name="a large table", seconds=_LOOKUP_SECONDS, folder=folder)
    return runner.run({OURS: Candidate(_WORKER, args=(threads,))}, [case], printout)


@dataclass(kw_only=True)
class _ScaleCase(BenchmarkCase):
    """What a large table costs Paceline: its memory as it grows and is saved in `folder`, and its time."""

    folder: str

    def measure(self, pools: Pools, repetitions: int) -> list[Row]:
        """One row, whose `time` is that of a step on the large table over one on the small."""
        with scratch_folder(self.folder) as scratch:
            (growth,) = pools[OURS].call("measure_growth", _LARGE, f"{scratch}/table")
        pools[OURS].call("release")
        timings = self.time(pools, repetitions)
        return [{"case": "scale", "time": timings["small"].speed_over(timings["large"]), **growth}]

    @contextlib.contextmanager
    def timers(self, pools: Pools) -> Iterator[Mapping[str, Timer]]:
        """A timer for each of the two tables."""
        workloads = {"small": _SMALL, "large": _LARGE}
        for name, workload in workloads.items():
            pools[OURS].call("prepare", name, workload)
        yield {name: partial(pools[OURS].time, name) for name in workloads}
