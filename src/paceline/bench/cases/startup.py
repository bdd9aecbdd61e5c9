"""`paceline bench startup`: whole commands, from a new interpreter. A first run of each warms the caches."""

import contextlib
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from rich.console import Console

from paceline.bench.harness.columns import in_milliseconds, table
from paceline.bench.harness.pool import Row, Timing, picked, summary, take_turns, versus
from paceline.cluster.address import LOOPBACK
from paceline.errors import Unavailable

OURS = "Paceline"
_PACELINE, _TORCHRUN, _JOB = (
    ("-m", "paceline"),
    ("-m", "torch.distributed.run"),
    ("-m", "paceline.bench.workers.startup_job"),
)
_PLUG_IN = """
import time, torch
start = time.perf_counter()
from paceline.register import register
register()
print(time.perf_counter() - start)
"""


class Run(NamedTuple):
    """The seconds to each of its moments, and what it computed."""

    moments: dict[str, float]
    result: float = 0.0


Case = Mapping[str, Callable[[], Run]]


def run(
    words: Sequence[str],
    commands: Sequence[str],
    workers: int,
    has_torchrun: bool,
    turns: int,
    console: Console,
) -> list[Row]:
    """Print one table, and return a row for each moment of each case."""
    rows: list[Row] = []
    for name, case in picked(_cases(commands, str(workers), has_torchrun), words).items():
        with console.status(f"Timing {name}"):
            rows += _race(name, case, turns)
    cells = [
        (row["case"], in_milliseconds(row["seconds"][OURS]), f"{row['spread'][OURS]:.0%}", *_peer(row))
        for row in rows
    ]
    console.print(table("Start-up, milliseconds", ("", OURS, "spread", "Peer", "Which is", "Speed"), cells))
    return rows


def _cases(commands: Sequence[str], workers: str, has_torchrun: bool) -> dict[str, Case]:
    job = {OURS: partial(_job, *_PACELINE, "run", "-n", workers, *_JOB, "executor")}
    return {
        "paceline --help": {
            OURS: partial(_whole, *_PACELINE, "--help"),
            "torchrun --help": partial(_whole, *_TORCHRUN, "--help"),
        },
        **{
            f"paceline {name} --help": {OURS: partial(_whole, *_PACELINE, name, "--help")}
            for name in commands
        },
        "import torch": {OURS: _plug_in},
        f"paceline run -n {workers}": job
        | ({"torchrun + DDP": partial(_torchrun, workers)} if has_torchrun else {}),
        "paceline.launch": {
            OURS: partial(_job, *_JOB, "launch", workers),
            "torch.multiprocessing.spawn + DDP": partial(_job, *_JOB, "spawn", workers),
        },
        "a new server": {OURS: _server},
    }


def _race(name: str, case: Case, turns: int) -> Iterator[Row]:
    first = {contender: start() for contender, start in case.items()}
    if not all(math.isclose(each.result, first[OURS].result, abs_tol=1e-3) for each in first.values()):
        raise Unavailable(f"the contenders of {name} compute different results")
    runs = take_turns(case, turns)
    for moment in first[OURS].moments:
        timings = {
            contender: Timing([each.moments[moment] for each in own]) for contender, own in runs.items()
        }
        label = f"{name}, {moment}" if moment else name
        yield {"case": label, **summary(timings), "comparisons": versus(label, timings, *timings)}


def _peer(row: Row) -> list[str]:
    for lead in row["comparisons"]:
        return [in_milliseconds(row["seconds"][lead["peer"]]), lead["peer"], f"{lead['speed']:.2f}x"]
    return []


@contextlib.contextmanager
def _python(*arguments: str, **settings: str) -> Iterator[tuple[subprocess.Popen, str]]:
    """The process and its first line, once that has come. The block's end waits for the process's end."""
    command, environment = (
        [sys.executable, "-P", *arguments],
        os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | settings,
    )
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=errors, text=True
        ) as process,
    ):
        assert process.stdout
        try:
            if line := process.stdout.readline():
                yield process, line
            process.stdout.read()
        except BaseException:
            process.terminate()
            raise
        if process.wait() or not line:
            errors.seek(0)
            raise Unavailable(f"`python {' '.join(arguments)}` failed:\n{errors.read()}")


def _whole(*arguments: str) -> Run:
    start = time.perf_counter()
    with _python(*arguments):
        pass
    return Run({"": time.perf_counter() - start})


def _plug_in() -> Run:
    """Timed from inside, since it is far less than the spread of the whole import."""
    start = time.perf_counter()
    with _python("-c", _PLUG_IN, TORCH_DEVICE_BACKEND_AUTOLOAD="0") as (_, line):
        return Run({"in all": time.perf_counter() - start, "our plug-in's part": float(line)})


def _job(*arguments: str) -> Run:
    start = time.perf_counter()
    with _python(*arguments) as (_, line):
        stepped = time.perf_counter() - start
    return Run({"to the first step": stepped, "to exit": time.perf_counter() - start}, float(line))


def _torchrun(workers: str) -> Run:
    """On a given port, which is quicker than the rendezvous of --standalone."""
    with socket.create_server((LOOPBACK, 0)) as placeholder:
        place = f"--master-addr={LOOPBACK}", f"--master-port={placeholder.getsockname()[1]}"
    return _job(*_TORCHRUN, *place, f"--nproc-per-node={workers}", *_JOB, "ddp")


def _server() -> Run:
    import torch

    from paceline import kvstore

    start = time.perf_counter()
    with _python(*_PACELINE, "server") as (process, line):
        moments = {"to its address": time.perf_counter() - start}
        with kvstore.create("dist_async", servers=[line.strip()], rank=0, num_workers=1) as store:
            store.init(0, torch.zeros(1))
            store.set_optimizer("sgd", lr=1.0)
            if store.pushpull(0, torch.ones(1)).item() != -1:
                raise Unavailable("the server's first update is wrong")
            moments["to its first update"] = time.perf_counter() - start
        process.terminate()
    return Run(moments)
