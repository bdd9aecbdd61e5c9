"""`paceline bench channel`: channels beside queues, between threads and between processes."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import click

from paceline.bench.cases import wire
from paceline.bench.cases.wire import RAY, RoundTripCandidate
from paceline.bench.harness import options
from paceline.bench.harness.case import BenchmarkCase, Ratio
from paceline.bench.harness.columns import Printout, as_ratio, column
from paceline.bench.harness.pool import Candidate, Pools
from paceline.bench.harness.registry import Row, benchmark
from paceline.bench.harness.runner import Runner
from paceline.bench.harness.timing import Timer

CHANNEL = "Channel"
BORROWED = "Channel, borrowed"
THREAD_QUEUE = "queue.Queue"

_WORKERS = "paceline.bench.workers.channel"
_CANDIDATES = {
    CHANNEL: RoundTripCandidate(f"{_WORKERS}:ChannelWorker", args=(1,)),
    "Channel, rendezvous": RoundTripCandidate(f"{_WORKERS}:ChannelWorker", args=(0,)),
    BORROWED: RoundTripCandidate(f"{_WORKERS}:BorrowingChannelWorker", args=(1,)),
    "multiprocessing.Queue": RoundTripCandidate(f"{wire.WORKERS}:QueueWorker"),
    "multiprocessing.Pipe": RoundTripCandidate(f"{_WORKERS}:PipeWorker"),
    "torch.multiprocessing": RoundTripCandidate(f"{_WORKERS}:TorchQueueWorker"),
}
_QUEUES = ["multiprocessing.Queue", "torch.multiprocessing", RAY]
_RATIOS = {
    "owned over best queue": Ratio(CHANNEL, CHANNEL, _QUEUES),
    "borrowed over best queue": Ratio(BORROWED, BORROWED, _QUEUES),
    "owned over torch.multiprocessing": Ratio(CHANNEL, CHANNEL, ["torch.multiprocessing"]),
    "owned over Pipe": Ratio(CHANNEL, CHANNEL, ["multiprocessing.Pipe"]),
}
_THREADS_PRINTOUT = Printout(
    "Between two threads, microseconds",
    [
        column("", "case"),
        column(CHANNEL, "seconds", CHANNEL, format=lambda seconds: f"{1e6 * seconds:.2f}"),
        column(THREAD_QUEUE, "seconds", THREAD_QUEUE, format=lambda seconds: f"{1e6 * seconds:.2f}"),
        column("speed", "speed", format=as_ratio),
    ],
)
_REPETITION_SECONDS = 0.05


@benchmark()
@click.argument("reaches", nargs=-1, type=click.Choice(["threads", "processes"]))
@options.message_sizes
@click.option(
    "--ray", type=options.FILE, help="A Python with Ray, which listens on all interfaces while it runs."
)
def channel(runner: Runner, reaches: Sequence[str], sizes: Sequence[int], ray: str | None) -> list[Row]:
    """Time channels beside queue.Queue, multiprocessing, torch.multiprocessing and Ray."""
    reaches = reaches or ("threads", "processes")
    rows = []
    if "threads" in reaches:
        process = {"threads": Candidate("paceline.bench.workers.channel_threads:ThreadsWorker")}
        rows += runner.run(process, _threads_cases(), _THREADS_PRINTOUT)
    if "processes" in reaches:
        candidates = dict(_CANDIDATES)
        if ray:
            candidates[RAY] = RoundTripCandidate(f"{wire.WORKERS}:RayWorker", python=ray)
        rows += wire.run_round_trips(runner, candidates, _RATIOS, sizes)
    return rows


class _ThreadsCase(BenchmarkCase):
    """A case between threads, for which one process runs both candidates."""

    @contextlib.contextmanager
    def timers(self, pools: Pools) -> Iterator[Mapping[str, Timer]]:
        """Timers that tell the one worker which candidate to run."""
        (pool,) = pools.values()
        yield {name: partial(pool.time, name, *self.time_args) for name in (CHANNEL, THREAD_QUEUE)}


def _threads_cases() -> Iterator[BenchmarkCase]:
    for pattern in ("round trip", "stream"):
        for kind in ("int", "moved tensor"):
            name = f"{pattern}, {kind}"
            yield _ThreadsCase(
                name=name,
                seconds=_REPETITION_SECONDS,
                time_args=(pattern, kind),
                fields={"case": name},
                ratios={"speed": Ratio(f"threads, {name}", CHANNEL, [THREAD_QUEUE])},
            )
