"""Contenders in processes of their own, timed in turns: a machine's speed drifts, their ratio does not."""

import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import psutil

import paceline
from paceline.cluster import cores
from paceline.errors import Unavailable

_PLAYER = ("-P", "-m", "paceline.bench.harness.worker")

Row = dict[str, Any]
Sample = TypeVar("Sample")


class NoSuchCase(Exception):
    """A word picks nothing."""


class Contender:
    """Processes that each hold a `Player` of `module`. With `mpi_python`, its MPI starts them.

    With `python`, that interpreter runs them. They have `settings` in their environment.
    """

    def __init__(
        self,
        module: str,
        arguments: tuple,
        ranks: int,
        mpi_python: str | None = None,
        python: str | None = None,
        settings: Mapping[str, object] = {},
    ) -> None:
        self._stack = contextlib.ExitStack()
        self._processes: list[subprocess.Popen] = []
        self._lines: list[Connection] = []
        with self._stack as stack:
            folder = Path(stack.enter_context(scratch_folder()))
            listener = stack.enter_context(
                socket.create_server(str(folder / "referee"), family=socket.AF_UNIX)
            )
            stack.callback(self._stop)
            if mpi_python:
                self._start_mpi(folder, ranks, mpi_python)
            elif python and ranks == 1:
                self._spawn([python], folder, _finding_us(folder) | dict(settings))
            else:
                self._start(folder, ranks, python, settings)
            while len(self._lines) < ranks:
                if wait([listener], 0.1):
                    self._lines.append(Connection(listener.accept()[0].detach()))
                elif any(process.poll() is not None for process in self._processes):
                    raise Unavailable("its processes did not start")
            self._exchange((module, arguments))
            self._stack = stack.pop_all()

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of every rank's player."""
        return self._exchange((method, arguments))

    def time(self, *arguments: Any) -> float:
        """What the slowest rank's player says that a call takes."""
        return max(self.ask("time", *arguments))

    def memory(self) -> int:
        """The proportional set size of all ranks, in which memory that they share counts once."""
        return sum(psutil.Process(process.pid).memory_full_info().pss for process in self._processes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _start(self, folder: Path, ranks: int, python: str | None, given: Mapping[str, object]) -> None:
        shared = (_finding_us(folder) if python else {}) | {"PACELINE_BENCH_STORE": folder / "store", **given}
        for rank, share in enumerate(cores.divide(ranks)):
            settings = {
                "RANK": rank,
                "WORLD_SIZE": ranks,
                "OMP_NUM_THREADS": share.threads,
                "GLOO_SOCKET_IFNAME": "lo",
            }
            self._spawn([python or sys.executable], folder, settings | shared)

    def _start_mpi(self, folder: Path, ranks: int, python: str) -> None:
        path = f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"
        settings = _finding_us(folder) | {
            "PATH": path,
            "OMPI_ALLOW_RUN_AS_ROOT": 1,
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
            "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        }
        self._spawn(["mpiexec", "-n", str(ranks), python], folder, settings)

    def _spawn(self, command: list[str], folder: Path, settings: Mapping[str, object]) -> None:
        environment = os.environ | {name: str(value) for name, value in settings.items()}
        try:
            process = subprocess.Popen(
                [*command, *_PLAYER, folder / "referee"],
                env=environment,
                stdout=subprocess.DEVNULL,
                stdin=subprocess.DEVNULL,
            )
        except FileNotFoundError:
            raise Unavailable(f"{command[0]} is not installed") from None
        self._processes.append(process)

    def _exchange(self, request: tuple) -> list[Any]:
        answers = {}
        try:
            for line in self._lines:
                line.send(request)
            while unanswered := [line for line in self._lines if line not in answers]:
                ready: Any = wait(unanswered)[0]
                answers[ready], failure = ready.recv()
                if failure:
                    raise Unavailable(failure)
        except (EOFError, ConnectionError):
            raise Unavailable("one of its processes died") from None
        return list(answers.values())

    def _stop(self) -> None:
        for line in self._lines:
            with line, contextlib.suppress(ConnectionError):
                line.send(None)
        for process in self._processes:
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _finding_us(folder: Path) -> dict[str, object]:
    """The environment in which an interpreter that lacks this package can import it."""
    (folder / "paceline").symlink_to(Path(paceline.__file__).parent)
    return {"PYTHONPATH": folder}


class Timing(NamedTuple):
    """Seconds a call, from each turn."""

    turns: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.turns)

    @property
    def spread(self) -> float:
        """The interquartile range, as a part of the median."""
        low, _, high = statistics.quantiles(self.turns, n=4, method="inclusive")
        return (high - low) / self.median

    def speed_over(self, other: "Timing") -> float:
        """How many times faster this is: the median over turns, each against the other's turn next to it."""
        return statistics.median(theirs / ours for ours, theirs in zip(self.turns, other.turns, strict=True))


def interleave(timers: Mapping[str, Callable[[int], float]], turns: int, seconds: float) -> dict[str, Timing]:
    """Give each timer, a function of a number of repeats, `turns` turns of about `seconds`."""
    repeats = {}
    for name, timer in timers.items():
        repeats[name] = 1
        for _ in range(2):
            repeats[name] = max(1, min(round(seconds / timer(repeats[name])), 300 * repeats[name]))
    samples = take_turns({name: partial(timer, repeats[name]) for name, timer in timers.items()}, turns)
    return {name: Timing(times) for name, times in samples.items()}


def take_turns(runs: Mapping[str, Callable[[], Sample]], turns: int) -> dict[str, list[Sample]]:
    """Every other turn is in reverse order, so that none always follows the same one."""
    samples: dict[str, list[Sample]] = {name: [] for name in runs}
    for turn in range(turns):
        for name in reversed(list(runs)) if turn % 2 else runs:
            samples[name].append(runs[name]())
    return samples


def summary(timings: Mapping[str, Timing]) -> Row:
    """A row's `seconds` and `spread`, by contender."""
    return {
        "seconds": {name: timing.median for name, timing in timings.items()},
        "spread": {name: timing.spread for name, timing in timings.items()},
    }


def versus(case: str, timings: Mapping[str, Timing], ours: str, *peers: str) -> list[Row]:
    """An entry for a row's `comparisons`: our speed over the fastest of `peers`. None unless both raced."""
    speeds = {peer: timings[ours].speed_over(timings[peer]) for peer in peers if {ours, peer} <= set(timings)}
    return [
        {"case": case, "peer": peer, "speed": speeds[peer]}
        for peer in sorted(speeds, key=speeds.__getitem__)[:1]
    ]


def speeds(leads: Mapping[str, list[Row]]) -> dict[str, float]:
    """Of named results of `versus`."""
    return {name: lead["speed"] for name, found in leads.items() for lead in found}


def joined(leads: Mapping[str, list[Row]]) -> list[Row]:
    """Named results of `versus` as a row's `comparisons`. Several may have found the same peer."""
    return list({(lead["case"], lead["peer"]): lead for found in leads.values() for lead in found}.values())


def scratch_folder(parent: str | None = None) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="paceline-bench-", dir=parent)


def picked(cases: Mapping[str, Sample], words: Sequence[str]) -> dict[str, Sample]:
    """The cases that have one of `words` in their names, or with no words all."""
    if unknown := [word for word in words if not any(is_named(name, [word]) for name in cases)]:
        raise NoSuchCase("\n  ".join([f"No case has {unknown[0]!r} in its name. There are:", *cases]))
    return {name: case for name, case in cases.items() if not words or is_named(name, words)}


def is_named(name: str, words: Sequence[str]) -> bool:
    return any(word.lower() in name.lower() for word in words)
