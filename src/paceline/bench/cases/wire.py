"""`paceline bench wire`: a round trip on each carrier, beside the bare carrier and other libraries."""

import contextlib
import importlib.util
import os
import re
import signal
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console

from paceline.bench.harness.columns import in_bytes, table
from paceline.bench.harness.pool import Contender, interleave, joined, speeds, summary, versus

Rivals = dict[str, tuple[str, list[str]]]

# Each contender's player, and the package that it needs.
_CONTENDERS: dict[str, tuple[tuple, str]] = {
    "Paceline shm": (("paceline", ""), "torch"),
    "Paceline tcp": (("paceline", "tcp://"), "torch"),
    "bare socket": (("socket",), "socket"),
    "Paceline grpc": (("paceline", "grpc://"), "grpc"),
    "bare gRPC calls": (("grpc", False), "grpc"),
    "bare gRPC stream": (("grpc", True), "grpc"),
    "ZeroMQ": (("zmq",), "zmq"),
    "Paceline call": (("service",), "torch"),
    "torch RPC": (("rpc",), "torch"),
    "multiprocessing.Queue": (("queue",), "multiprocessing"),
    "Ray compiled graph": (("ray",), "ray"),
}
# Each carrier is held against the fastest of its rivals.
_RIVALS = {
    "tcp over bare socket": ("Paceline tcp", ["bare socket"]),
    "grpc over gRPC calls": ("Paceline grpc", ["bare gRPC calls"]),
    "grpc over gRPC stream": ("Paceline grpc", ["bare gRPC stream"]),
    "call over torch RPC": ("Paceline call", ["torch RPC"]),
    "shm over best other": ("Paceline shm", [name for name in _CONTENDERS if "Paceline" not in name]),
}
_TURN_SECONDS = 0.05


class Ends:
    """A contender's two ends. Its processes that spin while idle are stopped during the others' turns."""

    def __init__(
        self, module: str, arguments: tuple, stack: contextlib.ExitStack, python: str | None = None
    ) -> None:
        self._contender = stack.enter_context(Contender(module, arguments, 2, python=python))
        addresses = dict(self._contender.ask("address"))
        self._spinners = list(filter(None, self._contender.ask("connect", addresses)))
        stack.callback(self._signal, signal.SIGCONT)
        self._signal(signal.SIGSTOP)

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        self._signal(signal.SIGCONT)
        answers = self._contender.ask(method, *arguments)
        self._signal(signal.SIGSTOP)
        return answers

    def time(self, repeats: int) -> float:
        return max(self.ask("time", repeats))

    def _signal(self, number: int) -> None:
        for process in self._spinners:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, number)


def run(sizes: Sequence[int], turns: int, skip: Sequence[str], console: Console) -> Iterator[dict[str, Any]]:
    """Print one table, and yield a row for each size."""
    with contextlib.ExitStack() as stack:
        contenders = {}
        for name, (arguments, package) in _CONTENDERS.items():
            if importlib.util.find_spec(package) and not _words(name) & _words(" ".join(skip)):
                contenders[name] = Ends("paceline.bench.workers.wire", arguments, stack)
        yield from compare(contenders, _RIVALS, sizes, turns, console)


def compare(
    contenders: dict[str, Ends], rivals: Rivals, sizes: Sequence[int], turns: int, console: Console
) -> list[dict[str, Any]]:
    rows = []
    for size in sizes:
        with console.status(f"Timing round trips of {size} bytes"):
            rows.append(_row(contenders, rivals, size, turns))
    for contender in contenders.values():
        contender.ask("close")
    cells = [(name, *(f"{1e6 * row['seconds'][name]:,.1f}" for row in rows)) for name in contenders]
    cells += [(name, *(f"{row['speed'][name]:.2f}x" for row in rows)) for name in rows[0]["speed"]]
    headings = ("bytes", *(f"{size:,}" for size in sizes))
    console.print(table("Round trip between two processes, microseconds", headings, cells))
    return rows


def _words(text: str) -> set[str]:
    """Whole ones, so that skipping "rpc" keeps gRPC."""
    return set(re.findall(r"\w+", text.lower()))


def _row(contenders: dict[str, Ends], rivals: Rivals, size: int, turns: int) -> dict[str, Any]:
    for contender in contenders.values():
        contender.ask("prepare", size)
    timers = {name: each.time for name, each in contenders.items()}
    timings = interleave(timers, turns, _TURN_SECONDS)
    leads = {
        title: versus(f"{ours.removeprefix('Paceline ')}, {in_bytes(size)}", timings, ours, *theirs)
        for title, (ours, theirs) in rivals.items()
    }
    return {"bytes": size, **summary(timings), "speed": speeds(leads), "comparisons": joined(leads)}
