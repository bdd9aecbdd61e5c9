"""Runs a function or a script as a job on this host."""

import contextlib
import pickle
import secrets
import signal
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

Result = TypeVar("Result")

MOST_WORKERS = 1024
_DEFAULT_MOST = 8


def launch(fn: Callable[..., Result], *args: Any, workers: int | None = None) -> list[Result]:
    """Run `fn(*args)` on every rank of a new, initialised job, and return the results by rank.

    `fn` may be a closure, or defined in a notebook. A worker's failure ends the job, and is raised as a
    `PeerError` with its rank and traceback.
    """
    if worker.is_loading:
        raise PacelineError(
            "A worker imported a module that calls paceline.launch, and would launch for ever. Put that call "
            'in a function, or under `if __name__ == "__main__":`.'
        )
    if not callable(fn):
        raise TypeError(f"launch needs a function to run, but got {type(fn).__name__}.")
    return _run(partial(worker.run_function, fn, args), workers, shows_all_output=False)


def run_script(
    script: str, arguments: Sequence[str], workers: int | None, as_module: bool, shows_all_output: bool
) -> None:
    _run(partial(worker.run_script, script, list(arguments), as_module), workers, shows_all_output)


def _run(task: Callable[[], Any], workers: int | None, shows_all_output: bool) -> list[Any]:
    workers = min(cores.usable(), _DEFAULT_MOST) if workers is None else workers
    if not isinstance(workers, int) or not 1 <= workers <= MOST_WORKERS:
        raise ValueError(f"workers must be a whole number from 1 to {MOST_WORKERS}, but is {workers!r}.")
    seed = secrets.randbits(32)
    orders = worker.Orders(cloudpickle.dumps(task), cores.divide(workers), seed, sys.path, shows_all_output)
    with contextlib.closing(Desk(orders)) as desk:
        agent = Agent(workers, desk)
        agent.supervise()
    if agent.failed:
        raise _first_failure(desk.reports, agent.exits)
    reports = [desk.reports.get(rank) for rank in range(workers)]
    return [pickle.loads(report.result) if report and report.result else None for report in reports]


def _first_failure(reports: Mapping[int, worker.Report], exits: Mapping[int, int]) -> PeerError:
    """The failure that began it: a rank that died without a word, else the first that blames no other."""
    failures = {rank: report for rank, report in reports.items() if report.failure}
    for rank, code in exits.items():
        if rank not in failures:
            how = f"exited with code {code}" if code > 0 else f"was killed by {_signal_name(-code)}"
            hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
            return PeerError(f"rank {rank} {how}.{hint}", rank)
    rank = min(failures, key=lambda rank: (failures[rank].blames is not None, failures[rank].time))
    culprit = failures[rank].blames
    return PeerError(f"rank {rank} failed:\n{failures[rank].failure}", rank if culprit is None else culprit)


def _signal_name(number: int) -> str:
    return {member.value: member.name for member in signal.Signals}.get(number, f"signal {number}")
