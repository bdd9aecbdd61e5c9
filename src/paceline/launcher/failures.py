"""Which of a host's failures caused the others, and how to put it to the user."""

import signal
import time
from collections.abc import Mapping

from paceline.launcher.rendezvous.messages import FailureKind, JobFailure
from paceline.launcher.task import TaskReport


def first_failure(
    reports: Mapping[int, TaskReport | None], failed_exits: Mapping[int, int], where: str = ""
) -> JobFailure | None:
    """The failure that caused the others, if there is any.

    That is a worker that died without a report; else the first that raised an error of its own; else the
    first that lost a peer.

    Args:
        reports: The workers' reports, by rank.
        failed_exits: By rank, the exit codes of the workers that failed before they were told to stop.
        where: Words that follow the rank in the message, to name its host.
    """
    failed = {rank: report for rank, report in reports.items() if report and report.failure}
    for rank, code in failed_exits.items():
        if rank not in failed:
            return JobFailure(FailureKind.DEATH, f"rank {rank}{where} {describe_exit(code)}", rank)
    if not failed:
        return None
    rank = min(failed, key=lambda rank: (failed[rank].blamed_rank is not None, failed[rank].ended_at))
    report = failed[rank]
    text = f"rank {rank}{where} failed:\n{report.failure}"
    age = time.monotonic() - report.ended_at
    if report.blamed_rank is None:
        return JobFailure(FailureKind.ERROR, text, rank, age)
    return JobFailure(FailureKind.LOST_PEER, text, report.blamed_rank, age)


def describe_exit(code: int) -> str:
    """How a process ended, as the end of a sentence. A negative `code` is a signal's, as in `subprocess`."""
    if code >= 0:
        return f"exited with code {code}."
    names = {number.value: number.name for number in signal.Signals}
    name = names.get(-code, f"signal {-code}")
    hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
    return f"was killed by {name}.{hint}"
