"""Torchelastic's agent on each host: it starts the workers, and stops them all soon after one fails."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server import RunResult, Worker, WorkerGroup, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from paceline.launcher.desk import Desk
from paceline.launcher.rendezvous.messages import Attempt, Terms

_EXIT_SECONDS = 0.5  # For a worker that has reported a failure to run its exit handlers.
_TERMINATION_SECONDS = 1  # From SIGTERM to SIGKILL, after a failure.
_PROGRAM = "__import__('importlib').import_module('paceline.launcher.worker_main').main()"
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class _Settled(StaticTCPRendezvous):
    """The hosts have met already."""

    def next_rendezvous(self) -> RendezvousInfo:
        store = RendezvousStoreInfo(self.master_addr, self.master_port)
        return RendezvousInfo(dist.HashStore(), self.rank, self.world_size, store)


class Agent(LocalElasticAgent):
    """Runs one attempt, and waits for no other host: that one may be gone."""

    def __init__(self, attempt: Attempt, terms: Terms, desk: Desk, must_stop: Callable[[], bool]) -> None:
        _, host, port = attempt.store
        settings = (
            f"PYTHONHASHSEED={attempt.history.hash_seed}",
            f"TORCHELASTIC_RESTART_COUNT={attempt.history.restarts}",
            f"TORCHELASTIC_MAX_RESTARTS={terms.max_restarts}",
        )
        spec = WorkerSpec(
            "worker",
            attempt.host.workers,
            _Settled(host, port, attempt.position, len(attempt.hosts), terms.name or "none", timeout=0),
            entrypoint="env",
            args=(*settings, sys.executable, "-P", "-c", _PROGRAM, str(desk.port)),
            max_restarts=0,
            monitor_interval=0.05,
        )
        super().__init__(spec, DefaultLogsSpecs(log_dir=os.devnull))
        self._attempt, self._desk, self._must_stop = attempt, desk, must_stop
        self.failed = False
        self.exits: dict[int, int] = {}  # The ranks that ended badly by themselves, with their exit codes.

    def supervise(self) -> None:
        """Run the job to its end. A signal stops the workers, and then has its usual effect here."""
        try:
            with _undisturbed():
                self.run()
        except SignalException as stop:
            received = stop.sigval
        else:
            return
        signal.raise_signal(received)
        raise KeyboardInterrupt  # The program's own handler returned, but the job is gone.

    def _assign_worker_ranks(self, *_: Any) -> list[Worker]:
        size = self._attempt.size
        return [Worker(place, rank, rank, size, size) for place, rank in enumerate(self._attempt.ranks)]

    def _exit_barrier(self) -> None:
        pass

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        """Torchelastic takes over signals here, even those that `nohup` ignores."""
        ignored = [number for number in _SIGNALS if signal.getsignal(number) is signal.SIG_IGN]
        processes = super()._start_workers(worker_group)
        for number in ignored if threading.current_thread() is threading.main_thread() else ():
            signal.signal(number, signal.SIG_IGN)
        return processes

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        context: Any = self._pcontext
        processes = {place: handler.proc for place, handler in context.subprocess_handlers.items()}
        ranks = self._attempt.ranks
        self.exits = {ranks[place]: code for place, each in processes.items() if (code := each.poll())}
        failures = [report.time for report in list(self._desk.reports.values()) if report.failure]
        is_overdue = failures and time.monotonic() > min(failures) + _EXIT_SECONDS
        if self.exits or is_overdue or self._must_stop():
            self.failed = True
            context.close(signal.SIGTERM, _TERMINATION_SECONDS)
            for process in processes.values():  # Each leads a group, with its data loaders' workers.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        result = super()._monitor_workers(worker_group)
        if result.is_failed() and not self.failed:  # It ended between the two polls.
            self.failed = True
            codes = {rank: failure.exitcode for rank, failure in result.failures.items()}
            self.exits = {rank: code for rank, code in codes.items() if code != -signal.SIGTERM} or codes
        return result


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Keep torchelastic from logging what we report ourselves, and from keeping the program's signals."""
    logger = logging.getLogger("torch.distributed.elastic")
    loggers = [
        logger,
        *(
            logging.getLogger(name)
            for name in list(logger.manager.loggerDict)
            if name.startswith(logger.name)
        ),
    ]
    levels = [logger.level for logger in loggers]
    in_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in _SIGNALS if in_main}
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
