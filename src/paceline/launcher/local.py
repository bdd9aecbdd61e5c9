"""Runs a function or a script as a job on this host."""

import contextlib
import pickle
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import cloudpickle

from paceline.cluster import cores
from paceline.errors import PacelineError, PeerError
from paceline.launcher import worker
from paceline.launcher.agent import Agent
from paceline.launcher.desk import Desk
from paceline.launcher.exits import describe_exit
from paceline.launcher.servers import MOST_SERVERS, Servers

Result = TypeVar("Result")

MOST_WORKERS = 1024
_DEFAULT_MOST = 8


def launch(
    fn: Callable[..., Result], *args: Any, workers: int | None = None, servers: int = 0
) -> list[Result]:
    """Run `fn(*args)` on every rank of a new, initialised job, and return the results by rank.

    `fn` may be a closure, or defined in a notebook. A worker's failure ends the job, and is raised as a
    `PeerError` with its rank and traceback. The job's `dist` stores use its `servers`, which end with it.
    """
    if worker.is_loading:
        raise PacelineError(
            "A worker imported a module that calls paceline.launch, and would launch for ever. Put that call "
            'in a function, or under `if __name__ == "__main__":`.'
        )
    if not callable(fn):
        raise TypeError(f"launch needs a function to run, but got {type(fn).__name__}.")
    return _run(partial(worker.run_function, fn, args), workers, servers, shows_all_output=False)


def run_script(
    script: str,
    arguments: Sequence[str],
    workers: int | None,
    servers: int,
    as_module: bool,
    shows_all_output: bool,
) -> None:
    _run(partial(worker.run_script, script, list(arguments), as_module), workers, servers, shows_all_output)


def _run(task: Callable[[], Any], workers: int | None, servers: int, shows_all_output: bool) -> list[Any]:
    workers = min(cores.usable(), _DEFAULT_MOST) if workers is None else workers
    _check_count("workers", workers, 1, MOST_WORKERS)
    _check_count("servers", servers, 0, MOST_SERVERS)
    pickled, seed = cloudpickle.dumps(task), secrets.randbits(32)
    with contextlib.ExitStack() as last, contextlib.closing(Servers()) as started:
        for _ in range(servers):
            started.start()
        orders = worker.Orders(
            pickled, cores.divide(workers), seed, sys.path, started.environment(), shows_all_output
        )
        desk = Desk(orders, started.wait_until_ready)
        last.callback(desk.close)  # After the servers, for which it may be waiting.
        agent = Agent(workers, desk, started.have_failed)
        agent.supervise()
        if failure := started.failure():
            raise failure
    if agent.failed:
        raise _first_failure(desk.reports, agent.exits)
    reports = [desk.reports.get(rank) for rank in range(workers)]
    return [pickle.loads(report.result) if report and report.result else None for report in reports]


def _check_count(name: str, count: int, least: int, most: int) -> None:
    if not isinstance(count, int) or not least <= count <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, but is {count!r}.")


def _first_failure(reports: Mapping[int, worker.Report], exits: Mapping[int, int]) -> PeerError:
    """The failure that began it: a rank that died without a word, else the first that blames no other."""
    failures = {rank: report for rank, report in reports.items() if report.failure}
    for rank, code in exits.items():
        if rank not in failures:
            return PeerError(f"rank {rank} {describe_exit(code)}", rank)
    rank = min(failures, key=lambda rank: (failures[rank].blames is not None, failures[rank].time))
    culprit = failures[rank].blames
    return PeerError(f"rank {rank} failed:\n{failures[rank].failure}", rank if culprit is None else culprit)
