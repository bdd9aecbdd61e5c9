"""`Agent`: one host's part in a job, from the first attempt to the last."""

import contextlib
import logging
from typing import Any

from paceline.cluster.deadline import print_notice
from paceline.errors import PeerError
from paceline.launcher.failures import first_failure
from paceline.launcher.limits import check_servers
from paceline.launcher.rendezvous.handler import RendezvousHandler
from paceline.launcher.rendezvous.messages import Attempt, AttemptResult, HostResult
from paceline.launcher.servers import Servers
from paceline.launcher.task import TaskReport
from paceline.launcher.workers import LocalWorkers

logger = logging.getLogger(__name__)


class Agent:
    """Runs this host's servers and workers for each attempt, until the job finishes or fails for good.

    Args:
        task: The pickled function that each worker runs.
        rendezvous: Tells when an attempt starts and stops, and whether another follows.
        server_count: How many parameter servers to start for each attempt.
        shows_all_output: Whether to show every rank's standard output, and not only rank 0's.
    """

    def __init__(
        self, task: bytes, rendezvous: RendezvousHandler, server_count: int, shows_all_output: bool
    ) -> None:
        check_servers(server_count)
        self._task = task
        self._rendezvous = rendezvous
        self._server_count = server_count
        self._shows_all_output = shows_all_output
        self._reports: dict[int, TaskReport | None] = {}  # Of the latest attempt, by rank.

    def run(self) -> list[Any]:
        """Run the job to its end, and return what this host's workers returned.

        Raises:
            PeerError: The job failed, on this host or another, with no restart left.
        """
        while True:
            attempt = self._rendezvous.next_attempt()
            result = self._run_attempt(attempt) if isinstance(attempt, Attempt) else attempt
            if result.is_final:
                break
            print_notice(result.failure.text if result.failure else "another host has come.")
        if result.failure:
            raise PeerError(result.failure.text, result.failure.rank)
        return [report.load_result() if report else None for report in self._reports.values()]

    def _run_attempt(self, attempt: Attempt) -> AttemptResult:
        state = attempt.state
        logger.info("Attempt %d has ranks %s of %d here.", state.attempts, list(attempt.ranks), attempt.size)
        if state.attempts > 1:
            print_notice(
                f"starting again with a world size of {attempt.size}; "
                f"{state.restarts} of {self._rendezvous.spec.max_restarts} restarts used."
            )
        self._reports = {}
        with contextlib.closing(Servers()) as servers:
            for _ in range(self._server_count):
                servers.start(attempt.host.address)
            servers.job_addresses = self._rendezvous.gather_servers(servers.addresses)
            if self._rendezvous.must_stop():
                host_result = HostResult(failure=None, is_finished=False)
            else:
                host_result = self._run_workers(attempt, servers)
            return self._rendezvous.finish_attempt(host_result, servers.failure)

    def _run_workers(self, attempt: Attempt, servers: Servers) -> HostResult:
        workers = LocalWorkers(self._task, attempt, self._rendezvous.spec, servers, self._shows_all_output)
        is_finished = workers.run(must_stop=self._rendezvous.must_stop)
        self._reports = workers.reports
        where = f" on {attempt.host}" if len(attempt.hosts) > 1 else ""
        failure = servers.failure() or first_failure(self._reports, workers.failed_exits, where)
        return HostResult(failure, is_finished)
