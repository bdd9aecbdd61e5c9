"""`paceline bench hosts`: all-reduce and a training step across hosts, beside flat Gloo."""

import contextlib
import os
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import click

from paceline.bench.cases.collectives import GLOO, SIZES
from paceline.bench.harness.case import OURS, BenchmarkCase, Ratio
from paceline.bench.harness.columns import (
    Column,
    Printout,
    as_count,
    as_ratio,
    column,
    in_bytes,
    in_whole_microseconds,
)
from paceline.bench.harness.pool import Candidate, Pools, WorkerPool
from paceline.bench.harness.registry import Row, benchmark
from paceline.bench.harness.runner import Runner
from paceline.bench.harness.timing import Timer, Timings
from paceline.bench.models.catalog import DEFAULT_MODELS
from paceline.cluster.netns import Network

_WORKER = "paceline.bench.workers.hosts:HostsWorker"
_BACKENDS = {OURS: "paceline", GLOO: "gloo"}
_LAYOUT = re.compile(r"[1-9]\d?(\+[1-9]\d?){0,63}")
_DEFAULT_LAYOUTS = ("2", "1+1", "2+2")
_DEFAULT_SIZES = [nbytes for nbytes in SIZES if nbytes <= 64 << 20]
_REPETITION_SECONDS = 0.05
_WARM_UP_CALLS = 2
_CACHED_MIB = 4
_MIN_FITTED_BYTES = 512  # Smaller calls take a short cut.


def _ours_over_gloo(figures: Mapping[str, float]) -> str:
    return as_ratio(figures[OURS] / figures[GLOO])


_COLUMNS = (
    column(f"{OURS} µs", "seconds", OURS, format=in_whole_microseconds),
    column(f"{GLOO} µs", "seconds", GLOO, format=in_whole_microseconds),
    column("speed", "over_Gloo", format=as_ratio),
    column("CPU", "cpu_seconds", format=_ours_over_gloo),
    column("switches", "switches", format=lambda switches: f"{switches[OURS]:,.0f} / {switches[GLOO]:,.0f}"),
    Column("bytes between hosts", lambda row: _ours_over_gloo(row["sent"]) if "+" in row["hosts"] else ""),
    column("load", "load", format="{:.1f}".format),
)


@benchmark()
@click.argument("layouts", nargs=-1, metavar="[2+2]...")
@click.option("--bytes", "sizes", multiple=True, type=click.IntRange(1), help="Default: 4 B to 64 MiB.")
@click.option(
    "--model",
    "models",
    multiple=True,
    type=click.Choice([*DEFAULT_MODELS, "none"]),
    help="Default: both MLPs.",
)
@click.option("--gbits", type=click.FloatRange(0.01), help="Limit each link to this many Gbit/s.")
def hosts(
    runner: Runner, layouts: Sequence[str], sizes: Sequence[int], models: Sequence[str], gbits: float | None
) -> list[Row]:
    """Time all-reduce and a step beside Gloo, on hosts made of network namespaces. Needs root.

    A layout gives each host's number of ranks. By default: 2, 1+1 and 2+2.
    """
    if not all(map(_LAYOUT.fullmatch, layouts)):
        raise click.BadParameter("write each host's number of ranks, as in 2+1.", param_hint="LAYOUTS")
    models = [model for model in models or ("small-mlp", "wide-mlp") if model != "none"]
    rows = []
    for layout in layouts or _DEFAULT_LAYOUTS:
        rows += _run_layout(runner, layout, sizes or _DEFAULT_SIZES, models, gbits)
    return rows


def _run_layout(
    runner: Runner, layout: str, sizes: Sequence[int], models: Sequence[str], gbits: float | None
) -> list[Row]:
    ranks_by_host = [int(ranks) for ranks in layout.split("+")]
    if len(ranks_by_host) == 1:
        models = []  # A step on one host is for `paceline bench train`.
    with Network(len(ranks_by_host), gbits) as network:
        namespaces = []
        for host, ranks in zip(network.hosts, ranks_by_host, strict=True):
            namespaces += [host.namespace] * ranks
        job = Candidate(_WORKER, args=(namespaces,), ranks=len(namespaces))
        with runner.start({f"{layout} ranks": job}) as pools:
            reductions = runner.measure([_all_reduce_case(network, layout, size) for size in sizes], pools)
            steps = runner.measure([_step_case(network, layout, model) for model in models], pools)

    columns = [column("bytes", "bytes", format=as_count), *_COLUMNS]
    runner.print(Printout(f"{layout} ranks: all-reduce of float32", columns), reductions)
    fitted = [row for row in reductions if row["bytes"] >= _MIN_FITTED_BYTES]
    fits = [_print_fits(runner, layout, fitted)] if len(fitted) > 1 else []
    if steps:
        columns = [column("model", "model"), *_COLUMNS]
        runner.print(Printout(f"{layout} ranks: a step, beside DDP", columns), steps)
    return [*reductions, *fits, *steps]


def _all_reduce_case(network: Network, layout: str, nbytes: int) -> BenchmarkCase:
    count = max(1, nbytes // 4)
    name = f"{layout} ranks, all_reduce, {in_bytes(4 * count)}"
    return _case(network, name, count, {"hosts": layout, "bytes": 4 * count})


def _step_case(network: Network, layout: str, model: str) -> BenchmarkCase:
    return _case(network, f"{layout} ranks, a step of {model}", model, {"hosts": layout, "model": model})


def _case(network: Network, name: str, job: int | str, fields: Row) -> BenchmarkCase:
    return _HostsCase(
        name=name,
        seconds=_REPETITION_SECONDS,
        prepare_args=(job,),
        fields=fields,
        ratios={"over_Gloo": Ratio(name, OURS, [GLOO])},
        network=network,
    )


@dataclass(kw_only=True)
class _HostsCase(BenchmarkCase):
    """A case on a network of hosts, for which one job runs both candidates. It records what calls cost."""

    network: Network
    _costs: dict[str, list[Row]] = field(default_factory=dict)  # By candidate, from each run of its timer.

    @contextlib.contextmanager
    def timers(self, pools: Pools) -> Iterator[Mapping[str, Timer]]:
        """A warm timer for each backend."""
        (pool,) = pools.values()
        pool.call("prepare", *self.prepare_args or ())
        timers = {name: partial(self._time, pool, name) for name in _BACKENDS}
        for timer in timers.values():
            timer(_WARM_UP_CALLS)
        yield timers

    def row(self, timings: Timings) -> Row:
        """Adds the machine's `load`, and each cost's median over the repetitions."""
        row = super().row(timings)
        row["load"], *_ = os.getloadavg()
        repetitions = len(timings[OURS].samples)  # The runs before those were the warm-up.
        for cost in ("cpu_seconds", "switches", "sent"):
            row[cost] = {
                name: statistics.median(run[cost] for run in runs[-repetitions:])
                for name, runs in self._costs.items()
            }
        return row

    def _time(self, pool: WorkerPool, name: str, calls: int) -> float:
        """CPU seconds and context switches are the mean of the ranks; bytes sent are those of all hosts."""
        sent_before = self._bytes_sent()
        ranks = pool.call("time", _BACKENDS[name], calls)
        costs = {
            "sent": (self._bytes_sent() - sent_before) / calls,
            "cpu_seconds": statistics.mean(rank["cpu_seconds"] for rank in ranks),
            "switches": statistics.mean(rank["switches"] for rank in ranks),
        }
        self._costs.setdefault(name, []).append(costs)
        return max(rank["seconds"] for rank in ranks)

    def _bytes_sent(self) -> int:
        return sum(host.sent() for host in self.network.hosts)


class AllReduceFit(NamedTuple):
    """An all-reduce's seconds: for the call, for each MiB that fits the caches, and for each further MiB.

    `--json` stores it as a list, in this order.
    """

    call: float
    cached_mib: float
    further_mib: float
    worst_error: float  # Relative.


def fit(sizes: Sequence[int], seconds: Sequence[float]) -> AllReduceFit:
    """Fit the seconds of messages of these sizes, by least squares of the relative errors."""
    import numpy as np

    mibs = np.array(sizes) / 2**20
    cached = np.minimum(mibs, _CACHED_MIB)
    terms = np.stack([np.ones_like(mibs), cached, mibs - cached], 1) / np.array(seconds)[:, None]
    solution, *_ = np.linalg.lstsq(terms, np.ones(len(terms)), rcond=None)
    call, cached_mib, further_mib = solution.tolist()
    return AllReduceFit(call, cached_mib, further_mib, worst_error=float(abs(terms @ solution - 1).max()))


def _print_fits(runner: Runner, layout: str, rows: Sequence[Row]) -> Row:
    """Fit Paceline's time and its CPU time, print both fits, and return them as a row."""
    sizes = [row["bytes"] for row in rows]
    fits = {}
    for key, label in (("seconds", "time"), ("cpu_seconds", "CPU time of a rank")):
        fitted = fits[key] = fit(sizes, [row[key][OURS] for row in rows])
        terms = (
            f"{in_whole_microseconds(fitted.call)} µs + {in_whole_microseconds(fitted.cached_mib)} µs a MiB"
        )
        if max(sizes) > _CACHED_MIB << 20:
            terms += f" up to {_CACHED_MIB} MiB and {in_whole_microseconds(fitted.further_mib)} beyond"
        line = f"Fit of {label} on {layout}: {terms}, at worst {fitted.worst_error:.0%} off"
        runner.console.print(line, highlight=False)
    runner.console.print()
    return {"hosts": layout, "fit": fits}
