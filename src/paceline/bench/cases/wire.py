"""`paceline bench wire`: a round trip on each transport, beside the bare transport and other libraries."""

import contextlib
import importlib.util
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import click

from paceline.bench.harness import options
from paceline.bench.harness.case import BenchmarkCase, Ratio
from paceline.bench.harness.columns import Printout, as_count, as_ratio, column, in_bytes, in_microseconds
from paceline.bench.harness.pool import Candidate, WorkerPool
from paceline.bench.harness.registry import Row, benchmark
from paceline.bench.harness.runner import Runner

RAY = "Ray compiled graph"
WORKERS = "paceline.bench.workers.wire"
_REPETITION_SECONDS = 0.05


@dataclass(frozen=True)
class RoundTripCandidate(Candidate):
    """Two `RoundTripWorker`s. `needs` is a package without which the candidate is left out."""

    ranks: int = 2
    needs: str | None = None

    @contextlib.contextmanager
    def start(self) -> Iterator[WorkerPool]:
        """Start the two ranks, and connect them."""
        with super().start() as pool:
            addresses = dict(pool.call("rank_and_address"))
            spinning_pids = pool.call("connect", addresses)
            pool.suspend_between_calls(filter(None, spinning_pids))
            yield pool
            pool.call("close")


_CANDIDATES = {
    "Paceline shm": RoundTripCandidate(f"{WORKERS}:EndpointWorker", args=("",)),
    "Paceline tcp": RoundTripCandidate(f"{WORKERS}:EndpointWorker", args=("tcp://",)),
    "bare socket": RoundTripCandidate(f"{WORKERS}:SocketWorker"),
    "Paceline grpc": RoundTripCandidate(f"{WORKERS}:EndpointWorker", args=("grpc://",), needs="grpc"),
    "bare gRPC calls": RoundTripCandidate(f"{WORKERS}:GrpcWorker", args=(False,), needs="grpc"),
    "bare gRPC stream": RoundTripCandidate(f"{WORKERS}:GrpcWorker", args=(True,), needs="grpc"),
    "ZeroMQ": RoundTripCandidate(f"{WORKERS}:ZeroMqWorker", needs="zmq"),
    "Paceline call": RoundTripCandidate(f"{WORKERS}:ServiceWorker"),
    "torch RPC": RoundTripCandidate(f"{WORKERS}:TorchRpcWorker"),
    "multiprocessing.Queue": RoundTripCandidate(f"{WORKERS}:QueueWorker"),
    RAY: RoundTripCandidate(f"{WORKERS}:RayWorker", needs="ray"),
}
_PEERS = [name for name in _CANDIDATES if not name.startswith("Paceline")]
_RATIOS = {
    "tcp over bare socket": Ratio("tcp", "Paceline tcp", ["bare socket"]),
    "grpc over gRPC calls": Ratio("grpc", "Paceline grpc", ["bare gRPC calls"]),
    "grpc over gRPC stream": Ratio("grpc", "Paceline grpc", ["bare gRPC stream"]),
    "call over torch RPC": Ratio("call", "Paceline call", ["torch RPC"]),
    "shm over best other": Ratio("shm", "Paceline shm", _PEERS),
}


@benchmark()
@options.message_sizes
@options.skip
@click.option("--ray", is_flag=True, help="Add Ray, which listens on all interfaces while it runs.")
def wire(runner: Runner, sizes: Sequence[int], skip: Sequence[str], ray: bool) -> list[Row]:
    """Time a round trip on each transport beside a bare socket, bare gRPC and other libraries."""
    skipped = _whole_words(" ".join(skip))
    if not ray:
        skipped.add("ray")
    candidates = {}
    for name, candidate in _CANDIDATES.items():
        is_installed = candidate.needs is None or importlib.util.find_spec(candidate.needs)
        if is_installed and skipped.isdisjoint(_whole_words(name)):
            candidates[name] = candidate
    return run_round_trips(runner, candidates, _RATIOS, sizes)


def run_round_trips(
    runner: Runner,
    candidates: Mapping[str, RoundTripCandidate],
    ratios: Mapping[str, Ratio],
    sizes: Sequence[int],
) -> list[Row]:
    """Time a round trip of each size in bytes, and return a row for each. Ratios' labels gain the size."""
    columns = [
        column("bytes", "bytes", format=as_count),
        *(column(name, "seconds", name, format=in_microseconds) for name in candidates),
        *(column(name, "speed", name, format=as_ratio) for name in ratios),
    ]
    printout = Printout("Round trip between two processes, microseconds", columns, transposed=True)
    return runner.run(candidates, [_case(nbytes, ratios) for nbytes in sizes], printout)


def _case(nbytes: int, ratios: Mapping[str, Ratio]) -> BenchmarkCase:
    size = in_bytes(nbytes)
    return BenchmarkCase(
        name=f"round trips of {size}",
        seconds=_REPETITION_SECONDS,
        prepare_args=(nbytes,),
        fields={"bytes": nbytes},
        ratios={name: ratio._replace(label=f"{ratio.label}, {size}") for name, ratio in ratios.items()},
        ratios_field="speed",
    )


def _whole_words(text: str) -> set[str]:
    """The words of a name. Only whole ones match, so that skipping "rpc" keeps gRPC."""
    return set(re.findall(r"\w+", text.lower()))
