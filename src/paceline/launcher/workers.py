"""This host's workers in one attempt: starting them, watching them, and stopping them."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import NoReturn

from paceline.cluster import cores, identity
from paceline.launcher import worker_main
from paceline.launcher.child import ChildProcess, ControlChannel
from paceline.launcher.rendezvous.messages import Attempt, JobSpec
from paceline.launcher.servers import Servers
from paceline.launcher.task import TaskReport
from paceline.launcher.worker_main import STOP_SIGNALS, WorkerConfig

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_EXIT_HANDLER_SECONDS = 0.5  # For a worker that has reported a failure, before all are stopped.
_FAILURE_GRACE_SECONDS = 1  # From SIGTERM to SIGKILL, after a failure.
_SIGNAL_GRACE_SECONDS = 30  # From a signal that the launcher passes on, to SIGKILL.


class LocalWorkers:
    """The workers of this host in one attempt. They are stopped together, soon after one fails.

    Args:
        task: The pickled function that each runs.
        attempt: It gives their ranks, their store and their seeds.
        spec: The job's options.
        servers: This host's servers. The task starts once they answer, and is stopped if one dies.
        shows_all_output: Whether to show every rank's standard output, and not only rank 0's.

    Attributes:
        failed_exits: By rank, the exit codes of the workers that failed before they were told to stop.
    """

    def __init__(
        self, task: bytes, attempt: Attempt, spec: JobSpec, servers: Servers, shows_all_output: bool
    ) -> None:
        self.failed_exits: dict[int, int] = {}
        self._task = task
        self._attempt = attempt
        self._spec = spec
        self._servers = servers
        self._shows_all_output = shows_all_output
        self._workers: dict[int, _WorkerProcess] = {}
        self._may_start: Future[bool] = Future()  # False if the attempt ends before the task can start.

    @property
    def reports(self) -> dict[int, TaskReport | None]:
        """Each worker's report, by rank. One that was killed or called `sys.exit(0)` has sent none."""
        return {rank: worker.report for rank, worker in self._workers.items()}

    def run(self, must_stop: Callable[[], bool]) -> bool:
        """Start the workers and wait until all have ended.

        A signal to the launcher is passed on to them. Once they have ended, it has its usual effect here.

        Args:
            must_stop: Polled, to learn whether another host has ended the attempt.

        Returns:
            Whether they all finished, with exit code 0.
        """
        try:
            with _raising_on_signals():
                return self._supervise(must_stop)
        except _StopSignal as received:
            number = received.number
        finally:
            self._disconnect()
        signal.raise_signal(number)
        raise KeyboardInterrupt  # The program's own handler returned, but the job is gone.

    def _supervise(self, must_stop: Callable[[], bool]) -> bool:
        try:
            self._start()
            return self._monitor(must_stop)
        except _StopSignal as received:
            self._stop(received.number, _SIGNAL_GRACE_SECONDS)
            raise
        finally:  # Workers are left here only after a second signal, or an error of the launcher's own.
            self._stop(signal.SIGTERM, _SIGNAL_GRACE_SECONDS)

    def _start(self) -> None:
        assignments = cores.divide(self._attempt.host.workers)
        for rank, assignment in zip(self._attempt.ranks, assignments, strict=True):
            config = WorkerConfig(self._task, assignment.cpus, self._attempt.state.seed, list(sys.path))
            worker = _WorkerProcess(
                config,
                self._environment(rank, assignment.threads),
                shows_output=rank == 0 or self._shows_all_output,
                may_start=self._may_start,
            )
            self._workers[rank] = worker
            logger.debug("Started rank %d as process %d, with %s.", rank, worker.process.pid, assignment)

    def _environment(self, rank: int, threads: int) -> dict[str, str]:
        defaults = {"OMP_NUM_THREADS": str(threads), "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
        variables = {
            **defaults,
            **os.environ,
            **_torchrun_variables(rank, self._attempt, self._spec),
            **self._servers.environment(),
            "PYTHONHASHSEED": str(self._attempt.state.hash_seed),
        }
        return {name: value for name, value in variables.items() if value is not None}

    def _monitor(self, must_stop: Callable[[], bool]) -> bool:
        while True:
            if self._may_start.done():
                time.sleep(_POLL_SECONDS)
            elif self._servers.wait_until_ready(_POLL_SECONDS):
                self._may_start.set_result(True)
            codes = {rank: worker.process.poll() for rank, worker in self._workers.items()}
            self.failed_exits = {rank: code for rank, code in codes.items() if code}
            if self.failed_exits or self._is_failure_overdue() or self._servers.have_failed() or must_stop():
                self._stop(signal.SIGTERM, _FAILURE_GRACE_SECONDS)
                for worker in self._workers.values():  # One that has died may have left its children.
                    worker.signal_group(signal.SIGKILL)
                return False
            if None not in codes.values():
                return True

    def _is_failure_overdue(self) -> bool:
        """Whether a worker has reported a failure and not exited, as when it waits for one of its threads."""
        latest_allowed = time.monotonic() - _EXIT_HANDLER_SECONDS
        reports = filter(None, self.reports.values())
        return any(report.failure and report.ended_at < latest_allowed for report in reports)

    def _stop(self, number: int, grace_seconds: float) -> None:
        """Signal the workers that are still running, and kill those that have not ended in time."""
        for each_signal in (number, signal.SIGKILL):
            running = [worker for worker in self._workers.values() if worker.process.poll() is None]
            for worker in running:
                logger.info("Sending %s to process %d.", signal.Signals(each_signal).name, worker.process.pid)
                worker.signal_group(each_signal)
            # The wait after SIGKILL is bounded too: a process that hangs in a GPU's driver cannot end.
            deadline = time.monotonic() + grace_seconds
            for worker in running:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    worker.process.wait(max(deadline - time.monotonic(), 0))

    def _disconnect(self) -> None:
        if not self._may_start.done():
            self._may_start.set_result(False)
        for worker in self._workers.values():
            worker.disconnect()


class _WorkerProcess(ChildProcess):
    """One worker. `worker_main` is the other side of its messages."""

    def __init__(
        self,
        config: WorkerConfig,
        environment: Mapping[str, str],
        shows_output: bool,
        may_start: Future[bool],
    ) -> None:
        self.report: TaskReport | None = None
        self._config = config
        self._may_start = may_start
        stdout = None if shows_output else subprocess.DEVNULL
        super().__init__(worker_main.__name__, environment, stdout=stdout)

    def communicate(self, channel: ControlChannel) -> None:
        """Send the configuration and the word to start, and wait for the report."""
        channel.send(self._config)
        if self._may_start.result():
            channel.send("start")
            self.report = channel.recv()
        else:  # If a signal interrupted this worker's start, nobody else knows of it to end it.
            channel.shutdown()


def _torchrun_variables(rank: int, attempt: Attempt, spec: JobSpec) -> dict[str, str]:
    """All that torchrun tells a worker about its job, since scripts and frameworks read any of it."""
    store = attempt.store_address
    return {
        **identity.job_variables(rank, attempt.size, store.host, store.port),
        **identity.local_variables(attempt.ranks.index(rank), attempt.host.workers),
        "GROUP_RANK": str(attempt.host_index),
        "GROUP_WORLD_SIZE": str(len(attempt.hosts)),
        "ROLE_NAME": "worker",
        "ROLE_RANK": str(rank),
        "ROLE_WORLD_SIZE": str(attempt.size),
        "TORCHELASTIC_RUN_ID": spec.run_id or "none",
        "TORCHELASTIC_RESTART_COUNT": str(attempt.state.restarts),
        "TORCHELASTIC_MAX_RESTARTS": str(spec.max_restarts),
        "TORCHELASTIC_ERROR_FILE": "",  # Errors come back on the control channel.
    }


class _StopSignal(BaseException):
    """The launcher has received a signal that it must pass on to its workers."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextlib.contextmanager
def _raising_on_signals() -> Iterator[None]:
    """Within the block, the signals that stop a job raise `_StopSignal`.

    One that is ignored, as under `nohup`, stays so. Only the main thread can handle any.
    """

    def raise_stop(number: int, _frame: object) -> NoReturn:
        raise _StopSignal(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in _signals_to_pass_on():
                previous = signal.getsignal(number)
                if previous is not signal.SIG_IGN:
                    signal.signal(number, raise_stop)
                    stack.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield


def _signals_to_pass_on() -> list[signal.Signals]:
    """The usual four, or those that torchrun's variable names, such as a scheduler's SIGUSR1."""
    names = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE")
    if names is None:
        return list(STOP_SIGNALS)
    named = {name.strip() for name in names.split(",")} - {"SIGKILL", "SIGSTOP"}
    return [number for number in signal.Signals if number.name in named]
