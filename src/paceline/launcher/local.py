"""Runs a function or a script as a job, or as this host's part of one."""

import contextlib
import pickle
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import cloudpickle

from paceline import gpu
from paceline.cluster import cores
from paceline.errors import PacelineError, PeerError
from paceline.launcher import worker_main
from paceline.launcher.agent import Agent
from paceline.launcher.desk import Desk
from paceline.launcher.failures import describe_exit
from paceline.launcher.rendezvous.messages import (
    DEATH,
    ERROR,
    LOST_PEER,
    Alone,
    Attempt,
    Failure,
    Outcome,
    Rendezvous,
    Verdict,
    tell,
)
from paceline.launcher.servers import MAX_SERVERS, Servers

Result = TypeVar("Result")

MAX_WORKERS = 1024
_DEFAULT_MOST = 8


def launch(
    fn: Callable[..., Result], *args: Any, workers: int | None = None, servers: int = 0, on: str = "host"
) -> list[Result]:
    """Run `fn(*args)` on every rank of a new, initialised job, and return the results by rank.

    `fn` may be a closure, or defined in a notebook. A worker's failure ends the job, and is raised as a
    `PeerError` with its rank and traceback. The job's `dist` stores use its `servers`, which end with it.
    It runs `on` this "host", or on the "ray" cluster that this process is connected to.
    """
    if worker_main.is_loading:
        raise PacelineError(
            "A worker imported a module that calls paceline.launch, and would launch for ever. Put that call "
            'in a function, or under `if __name__ == "__main__":`.'
        )
    if not callable(fn):
        raise TypeError(f"launch needs a function to run, but got {type(fn).__name__}.")
    if on == "ray":
        from paceline.launcher.ray import launch as ray_launch

        return ray_launch.launch(fn, *args, workers=workers, servers=servers)
    if on != "host":
        raise ValueError(f'on must be "host" or "ray", but is {on!r}.')
    with contextlib.closing(Alone(count_workers(workers))) as rendezvous:
        return _run(partial(worker_main.run_function, fn, args), rendezvous, servers, shows_all_output=False)


def run_script(
    script: str,
    arguments: Sequence[str],
    rendezvous: Rendezvous,
    servers: int,
    as_module: bool,
    shows_all_output: bool,
) -> None:
    _run(
        partial(worker_main.run_script, script, list(arguments), as_module),
        rendezvous,
        servers,
        shows_all_output,
    )


def count_workers(asked: int | None, room: int | None = None) -> int:
    """By default as many as there is `room` for, which on this host is one a GPU, or else one a core."""
    if asked is None and room is None:
        asked = gpu.count() or None
    workers = min(cores.usable() if room is None else max(room, 1), _DEFAULT_MOST) if asked is None else asked
    check_count("workers", workers, 1, MAX_WORKERS)
    return workers


def _run(task: Callable[[], Any], rendezvous: Rendezvous, servers: int, shows_all_output: bool) -> list[Any]:
    check_count("servers", servers, 0, MAX_SERVERS)
    pickled, reports = cloudpickle.dumps(task), list[worker_main.Report | None]()
    while isinstance(news := rendezvous.next_attempt(), Attempt):
        if news.history.attempts > 1:
            used, most = news.history.restarts, rendezvous.terms.max_restarts
            tell(f"starting again with a world size of {news.size}; {used} of {most} restarts used.")
        news, reports = _attempt(pickled, news, rendezvous, servers, shows_all_output)
        if news.is_final:
            break
        tell(news.failure.text if news.failure else "another host has come.")
    if news.failure:
        raise PeerError(news.failure.text, news.failure.rank)
    return [pickle.loads(report.result) if report and report.result else None for report in reports]


def _attempt(
    task: bytes, attempt: Attempt, rendezvous: Rendezvous, servers: int, shows_all_output: bool
) -> tuple[Verdict, list[worker_main.Report | None]]:
    with contextlib.ExitStack() as last, contextlib.closing(Servers()) as started:
        for _ in range(servers):
            started.start(attempt.host.address)
        started.addresses = rendezvous.pool_servers(started.addresses)
        if rendezvous.must_stop():
            return rendezvous.conclude(Outcome(None, is_finished=False), started.failure), []
        shares, seed = cores.divide(attempt.host.workers), attempt.history.seed
        orders = worker_main.Orders(task, shares, seed, sys.path, started.environment(), shows_all_output)
        desk = Desk(orders, started.wait_until_ready)
        last.callback(desk.close)  # After the servers, for which it may be waiting.
        agent = Agent(
            attempt, rendezvous.terms, desk, lambda: started.have_failed() or rendezvous.must_stop()
        )
        agent.supervise()
        reports, where = dict(desk.reports), f" on {attempt.host}" if len(attempt.hosts) > 1 else ""
        failure = started.failure() or first_failure(reports, agent.exits, where)
        verdict = rendezvous.conclude(Outcome(failure, is_finished=not agent.failed), started.failure)
    return verdict, [reports.get(rank) for rank in attempt.ranks]


def check_count(name: str, count: int, least: int, most: int) -> None:
    if not isinstance(count, int) or not least <= count <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, but is {count!r}.")


def first_failure(
    reports: Mapping[int, worker_main.Report], exits: Mapping[int, int], where: str
) -> Failure | None:
    """The failure that began it: a rank that died without a word, else the first that blames no other."""
    failures = {rank: report for rank, report in reports.items() if report.failure}
    for rank, code in exits.items():
        if rank not in failures:
            return Failure(DEATH, f"rank {rank}{where} {describe_exit(code)}", rank)
    if not failures:
        return None
    rank = min(failures, key=lambda rank: (failures[rank].blames is not None, failures[rank].time))
    report = failures[rank]
    kind, culprit = (ERROR, rank) if report.blames is None else (LOST_PEER, report.blames)
    return Failure(
        kind, f"rank {rank}{where} failed:\n{report.failure}", culprit, time.monotonic() - report.time
    )
