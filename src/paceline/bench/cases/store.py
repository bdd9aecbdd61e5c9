"""`paceline bench store`: one worker and one server, on each transport and durable, beside MXNet's."""

import contextlib
import importlib.util
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import click

from paceline.bench.harness import memory, options
from paceline.bench.harness.case import BenchmarkCase, Ratio
from paceline.bench.harness.columns import Column, Printout, as_ratio, column, in_bytes, in_whole_microseconds
from paceline.bench.harness.pool import Candidate, Pools, WorkerPool, scratch_folder
from paceline.bench.harness.registry import Row, benchmark, without
from paceline.bench.harness.runner import Runner
from paceline.bench.harness.timing import Timer
from paceline.bench.models.shapes import numel, resnet_50
from paceline.bench.workers.store.workloads import DensePushPull, SparsePushPull

CASES = ("dense", "sparse", "many", "memory")

_WORKER = "paceline.bench.workers.store.ours:PacelineStoreWorker"
_MXNET_WORKER = "paceline.bench.workers.store.mxnet:MxnetStoreWorker"
_DURABLE = "Paceline durable"
_SCHEMES = {"Paceline shm": "", "Paceline tcp": "tcp://", "Paceline grpc": "grpc://", _DURABLE: ""}
_MXNET_IPC = "MXNet tuned, ipc"
_MXNET_TUNING = memory.KEEP_FREED_MEMORY | {"OMP_NUM_THREADS": "1"}
_MXNET_ENVIRONMENTS = {
    "MXNet": {},
    "MXNet tuned": _MXNET_TUNING,
    _MXNET_IPC: _MXNET_TUNING | {"DMLC_LOCAL": "1"},
}
_SPARSE_HEIGHT = 1_000_000
_SPARSE_WIDTH = 64
_DEFAULT_SPARSE_ROWS = 16_384
_REPETITION_SECONDS = 0.08


@benchmark()
@click.argument("cases", nargs=-1, type=click.Choice(CASES))
@options.message_sizes
@click.option(
    "--rows", multiple=True, type=click.IntRange(1, _SPARSE_HEIGHT), help="Of a sparse push. Default: 16,384."
)
@click.option(
    "--mxnet", type=options.FILE, help="A Python with MXNet, which listens on all interfaces while it runs."
)
@options.skip
@options.folder
def store(
    runner: Runner,
    cases: Sequence[str],
    sizes: Sequence[int],
    rows: Sequence[int],
    mxnet: str | None,
    skip: Sequence[str],
    folder: str,
) -> list[Row]:
    """Time a parameter server on each transport beside MXNet's, and measure its memory."""
    cases = cases or CASES
    over_data = {}
    with scratch_folder(folder) as scratch, runner.start(without(_candidates(mxnet, scratch), skip)) as pools:
        if "memory" in cases:  # First, while no server has freed memory to use again.
            with runner.console.status("Measuring memory"):
                over_data = {name: _memory_over_data(pool) for name, pool in pools.items()}
        results = runner.measure(_timed_cases(cases, sizes, rows or [_DEFAULT_SPARSE_ROWS]), pools)
    if results:
        _print_times(runner, pools, results)
    if over_data:
        columns = [column("", "name"), column("ResNet-50 with momentum", "ratio", format=as_ratio)]
        lines = [{"name": name, "ratio": ratio} for name, ratio in over_data.items()]
        runner.print(Printout("Server's memory over its data", columns), lines)
        results.append({"case": "memory", "over_data": over_data})
    return results


def _candidates(mxnet: str | None, scratch: str) -> dict[str, Candidate]:
    candidates = {}
    for name, scheme in _SCHEMES.items():
        if scheme != "grpc://" or importlib.util.find_spec("grpc"):
            folder = scratch if name == _DURABLE else None
            candidates[name] = Candidate(_WORKER, args=(scheme, folder))
    if mxnet:
        for name, environment in _MXNET_ENVIRONMENTS.items():
            candidates[name] = Candidate(_MXNET_WORKER, python=mxnet, environment=environment)
    return candidates


def _timed_cases(kinds: Sequence[str], sizes: Sequence[int], rows: Sequence[int]) -> Iterator[BenchmarkCase]:
    if "dense" in kinds:
        for nbytes in sizes:
            yield _case(f"{nbytes:,} B", DensePushPull([(math.ceil(nbytes / 4),)]), label=in_bytes(nbytes))
    if "sparse" in kinds:
        for count in rows:
            yield _case(f"{count:,} rows", SparsePushPull(count, _SPARSE_HEIGHT, _SPARSE_WIDTH))
    if "many" in kinds:
        shapes = resnet_50()
        yield _ManyTensorsCase(
            name="ResNet-50",
            seconds=_REPETITION_SECONDS,
            many=_case("ResNet-50", DensePushPull(shapes)),
            one=_case("as one tensor", DensePushPull([(numel(shapes),)])),
        )


def _case(name: str, workload: DensePushPull | SparsePushPull, label: str | None = None) -> BenchmarkCase:
    """Each of ours is compared with MXNet's fastest setting that could take its place."""
    ratios = {}
    for ours, scheme in _SCHEMES.items():
        peers = list(_MXNET_ENVIRONMENTS)
        if scheme:
            peers.remove(_MXNET_IPC)  # Unlike TCP and gRPC, its Unix sockets do not reach other hosts.
        ratios[ours] = Ratio(f"{ours.removeprefix('Paceline ')}, {label or name}", ours, peers)
    return BenchmarkCase(
        name=name,
        seconds=_REPETITION_SECONDS,
        prepare_args=(name, workload),
        time_args=(name,),
        fields={"case": name},
        ratios=ratios,
        ratios_field="over_mxnet",
    )


@dataclass(kw_only=True)
class _ManyTensorsCase(BenchmarkCase):
    """Many tensors, and one of the same total size. They are timed in the same repetitions, for a ratio."""

    many: BenchmarkCase
    one: BenchmarkCase

    def measure(self, pools: Pools, repetitions: int) -> list[Row]:
        """A row for each. The first also has each candidate's time for many over its time for one."""
        timings = self.time(pools, repetitions)
        many = {name: timings[f"{self.many.name}/{name}"] for name in pools}
        one = {name: timings[f"{self.one.name}/{name}"] for name in pools}
        costs = {name: one[name].speed_over(many[name]) for name in pools}
        return [self.many.row(many) | {"cost_over_one": costs}, self.one.row(one)]

    @contextlib.contextmanager
    def timers(self, pools: Pools) -> Iterator[Mapping[str, Timer]]:
        """Two timers for each candidate, next to each other."""
        timers = {}
        for name, pool in pools.items():
            for case in (self.many, self.one):
                with case.timers({name: pool}) as prepared:
                    timers[f"{case.name}/{name}"] = prepared[name]
        yield timers


def _memory_over_data(pool: WorkerPool) -> float:
    """How far the server's peak resident size grows, over the bytes of the values and their momentum."""
    (pid,) = pool.call("server_pid")
    pool.call("prepare", "memory", DensePushPull([(16,)], momentum=0.9))  # This only loads the code.
    before = memory.reset_peak(pid)
    shapes = resnet_50()
    pool.call("prepare", "memory", DensePushPull(shapes, momentum=0.9))
    return (memory.peak(pid) - before) / (2 * 4 * numel(shapes))


def _print_times(runner: Runner, candidates: Iterable[str], rows: Sequence[Row]) -> None:
    """Print a line for each candidate and a column for each case, with the cost of many tensors last."""
    costs = [{"case": "161 over 1", "costs": row["cost_over_one"]} for row in rows if "cost_over_one" in row]
    columns = [column("", "case"), *(Column(name, partial(_cell, name)) for name in candidates)]
    title = "Push, SGD and pull, microseconds (speed over MXNet)"
    runner.print(Printout(title, columns, transposed=True), [*rows, *costs])


def _cell(candidate: str, row: Row) -> str:
    if "costs" in row:
        return as_ratio(row["costs"][candidate])
    text = in_whole_microseconds(row["seconds"][candidate])
    if candidate in row["over_mxnet"]:
        text += f" ({row['over_mxnet'][candidate]:.1f}x)"
    return text
