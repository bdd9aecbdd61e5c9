"""What a worker process runs.

It receives a `WorkerConfig`, sets itself up, waits for the word to start, runs its task, and sends back a
`TaskReport`. Torch and NumPy size their thread pools when they load, so nothing here loads them before the
worker has taken its cores.
"""

import os
import signal
import sys
from dataclasses import dataclass

from paceline.cluster.exits import is_clean
from paceline.launcher import task
from paceline.launcher.child import LauncherConnection
from paceline.util import imports

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@dataclass
class WorkerConfig:
    """What a worker needs beside its environment variables.

    Attributes:
        task: Its pickled task.
        cpus: The CPUs to pin it to, if any.
        seed: The job's common seed.
        path: The launcher's `sys.path`, under which the task was pickled.
    """

    task: bytes
    cpus: list[int]
    seed: int
    path: list[str]


def main() -> None:
    """Run this worker, and exit with code 1 if its task fails."""
    launcher = LauncherConnection.open()
    config: WorkerConfig = launcher.recv()
    with imports.frozen_gc():
        _set_up(config)
    launcher.recv()  # The word to start, once this host's servers answer.
    launcher.exit_with_launcher()

    worker_pid = os.getpid()  # A process that the task forks may also come back here, and must not report.
    try:
        report = task.run(config.task)
    except BaseException as error:
        if os.getpid() != worker_pid or is_clean(error):
            raise
        sys.last_value = error  # As for any uncaught error: exit handlers can tell that this rank failed.
        report = task.TaskReport.from_error(error)
    if os.getpid() == worker_pid:
        launcher.send(report)
    sys.exit(0 if report.failure is None else 1)


def _set_up(config: WorkerConfig) -> None:
    if config.cpus:
        os.sched_setaffinity(0, config.cpus)
    _stop_ignoring_signals()
    sys.stdout.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    sys.path[:] = config.path

    from paceline.cluster import gpus
    from paceline.util.generators import seed_all

    seed_all(config.seed)
    gpus.take_own()


def _stop_ignoring_signals() -> None:
    """Undo what a launcher under `nohup` or in the background passes down, so that workers can be stopped."""
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
