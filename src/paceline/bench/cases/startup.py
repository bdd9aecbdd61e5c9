"""`paceline bench startup`: whole commands, from a new interpreter. A first run of each warms the caches."""

import contextlib
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import click

from paceline.bench.harness import options
from paceline.bench.harness.case import OURS, BenchmarkCase, Ratio, summarize
from paceline.bench.harness.columns import Column, Printout, as_percent, as_ratio, column, in_milliseconds
from paceline.bench.harness.pool import Pools
from paceline.bench.harness.registry import Row, benchmark, matching
from paceline.bench.harness.runner import Runner
from paceline.bench.harness.timing import Timing, alternate
from paceline.cluster.address import LOOPBACK
from paceline.errors import Unavailable

_PACELINE = ("-m", "paceline")
_TORCHRUN = ("-m", "torch.distributed.run")
_JOB = ("-m", "paceline.bench.workers.startup_job")
_TIME_PLUG_IN = """
import time, torch
start = time.perf_counter()
from paceline.register import register
register()
print(time.perf_counter() - start)
"""


class CommandRun(NamedTuple):
    """One run of a command: the seconds from its start to each named milestone, and what it computed."""

    milestones: dict[str, float]
    result: float = 0.0


Commands = Mapping[str, Callable[[], CommandRun]]  # By candidate.


@benchmark(repetitions=5)
@options.words
@click.option("-n", "--workers", default=2, type=click.IntRange(1), show_default=True)
@click.option("--torchrun", is_flag=True, help="Add torchrun, which listens on all interfaces while it runs.")
def startup(runner: Runner, words: Sequence[str], workers: int, torchrun: bool) -> list[Row]:
    """Time how soon commands and jobs start, beside PyTorch's launchers. Words pick cases by name."""
    main = click.get_current_context().find_root().command
    assert isinstance(main, click.Group)
    chosen = matching(_commands(main.commands, str(workers), torchrun), words)
    cases = [_StartupCase(name=name, commands=commands) for name, commands in chosen.items()]
    columns = [
        column("", "case"),
        column(OURS, "seconds", OURS, format=in_milliseconds),
        column("spread", "spread", OURS, format=as_percent),
        _peer_column("Peer", lambda row, comparison: in_milliseconds(row["seconds"][comparison["peer"]])),
        _peer_column("Which is", lambda _, comparison: comparison["peer"]),
        _peer_column("Speed", lambda _, comparison: as_ratio(comparison["speed"])),
    ]
    return runner.run({}, cases, Printout("Start-up, milliseconds", columns))


def _peer_column(heading: str, cell: Callable[[Row, Row], str]) -> Column:
    """A column of `cell(row, its comparison)`, which is blank for a case without a peer."""
    return Column(heading, lambda row: cell(row, *row["comparisons"]) if row["comparisons"] else "")


def _commands(subcommands: Iterable[str], workers: str, with_torchrun: bool) -> dict[str, Commands]:
    """Each case's commands, by its name."""
    run: dict[str, Callable[[], CommandRun]] = {
        OURS: partial(_run_job, *_PACELINE, "run", "-n", workers, *_JOB, "executor")
    }
    if with_torchrun:
        run["torchrun + DDP"] = partial(_run_torchrun, workers)
    return {
        "paceline --help": {
            OURS: partial(_run_to_exit, *_PACELINE, "--help"),
            "torchrun --help": partial(_run_to_exit, *_TORCHRUN, "--help"),
        },
        **{
            f"paceline {name} --help": {OURS: partial(_run_to_exit, *_PACELINE, name, "--help")}
            for name in subcommands
        },
        "import torch": {OURS: _run_plug_in},
        f"paceline run -n {workers}": run,
        "paceline.launch": {
            OURS: partial(_run_job, *_JOB, "launch", workers),
            "torch.multiprocessing.spawn + DDP": partial(_run_job, *_JOB, "spawn", workers),
        },
        "a new server": {OURS: _run_server},
    }


@dataclass(kw_only=True)
class _StartupCase(BenchmarkCase):
    """A case in which each repetition is one run of each candidate's command."""

    commands: Commands

    def measure(self, pools: Pools, repetitions: int) -> list[Row]:
        """Check that first runs of the commands agree, and then return a row for each milestone."""
        first = {name: command() for name, command in self.commands.items()}
        if not all(math.isclose(run.result, first[OURS].result, abs_tol=1e-3) for run in first.values()):
            raise Unavailable(f"the candidates of {self.name} compute different results")
        runs = alternate(self.commands, repetitions)
        peers = [name for name in self.commands if name != OURS]
        rows = []
        for milestone in first[OURS].milestones:
            timings = {name: Timing([run.milestones[milestone] for run in runs[name]]) for name in runs}
            label = f"{self.name}, {milestone}" if milestone else self.name
            comparisons = Ratio(label, OURS, peers).comparisons(timings)
            rows.append({"case": label, **summarize(timings), "comparisons": comparisons})
        return rows


@contextlib.contextmanager
def _python(*args: str, **variables: str) -> Iterator[tuple[subprocess.Popen, str]]:
    """Run a new interpreter, and give it with its first line of output. The block's end waits for its exit.

    Raises:
        Unavailable: It failed, or printed nothing.
    """
    command = [sys.executable, "-P", *args]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=errors, text=True
        ) as process,
    ):
        assert process.stdout
        try:
            line = process.stdout.readline()
            if line:
                yield process, line
            process.stdout.read()
        except BaseException:
            process.terminate()
            raise
        if process.wait() or not line:
            errors.seek(0)
            raise Unavailable(f"`python {' '.join(args)}` failed:\n{errors.read()}")


def _run_to_exit(*args: str) -> CommandRun:
    start = time.perf_counter()
    with _python(*args):
        pass
    return CommandRun({"": time.perf_counter() - start})


def _run_plug_in() -> CommandRun:
    """Our plug-in's part of `import torch` is timed from inside, since it is far less than the spread."""
    start = time.perf_counter()
    with _python("-c", _TIME_PLUG_IN, TORCH_DEVICE_BACKEND_AUTOLOAD="0") as (_, line):
        return CommandRun({"in all": time.perf_counter() - start, "our plug-in's part": float(line)})


def _run_job(*args: str) -> CommandRun:
    start = time.perf_counter()
    with _python(*args) as (_, line):
        milestones = {"to the first step": time.perf_counter() - start}
    milestones["to exit"] = time.perf_counter() - start
    return CommandRun(milestones, result=float(line))


def _run_torchrun(workers: str) -> CommandRun:
    """torchrun is given a port, which is quicker than the rendezvous of `--standalone`."""
    with socket.create_server((LOOPBACK, 0)) as placeholder:
        _, free_port = placeholder.getsockname()
    address = f"--master-addr={LOOPBACK}", f"--master-port={free_port}"
    return _run_job(*_TORCHRUN, *address, f"--nproc-per-node={workers}", *_JOB, "ddp")


def _run_server() -> CommandRun:
    import torch

    from paceline import kvstore

    start = time.perf_counter()
    with _python(*_PACELINE, "server") as (process, line):
        milestones = {"to its address": time.perf_counter() - start}
        with kvstore.create("dist_async", servers=[line.strip()], rank=0, num_workers=1) as store:
            store.init(0, torch.zeros(1))
            store.set_optimizer("sgd", lr=1.0)
            if store.pushpull(0, torch.ones(1)).item() != -1:
                raise Unavailable("the server's first update is wrong")
            milestones["to its first update"] = time.perf_counter() - start
        process.terminate()
    return CommandRun(milestones)
