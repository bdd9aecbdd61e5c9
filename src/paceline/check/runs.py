"""Starts the runs of a script, and collects what they recorded."""

import contextlib
import shutil
import signal
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from paceline.check import worker
from paceline.check.journal import FileJournal
from paceline.check.records import read_records
from paceline.check.worker import CheckOptions, RunRole
from paceline.errors import PacelineError, PeerError
from paceline.launcher.agent import Agent
from paceline.launcher.rendezvous.handler import StandaloneHandler
from paceline.launcher.rendezvous.messages import JobState
from paceline.util import pickling

_SEED = 0  # Of all runs, so that a script which seeds nothing draws alike in each.


@dataclass
class Run:
    """A run that has ended.

    Attributes:
        records: Each rank's. Only rank 0's hold more than batches and draws.
        failure: The traceback, if a worker raised or died.
    """

    records: list[list[Any]]
    failure: str | None

    @property
    def name(self) -> str:
        """Its number of workers, in words."""
        return "1 worker" if len(self.records) == 1 else f"{len(self.records)} workers"

    def of_type(self, kind: type, rank: int = 0) -> list[Any]:
        """A rank's records of one class, in order."""
        return [record for record in self.records[rank] if type(record) is kind]


class ScriptRunner:
    """Runs one script several times. Its temporary folder lasts until `close`."""

    def __init__(self, options: CheckOptions) -> None:
        self._options = options
        self._signals = contextlib.ExitStack()
        self._signals.enter_context(_exiting_on_signals())
        self._folder = Path(tempfile.mkdtemp(prefix="paceline-check-"))
        self._has_only_copies = False  # Of files that are yet to be restored.

    def run(self, role: RunRole, workers: int) -> Run:
        """Run the script, and undo what it does to files, also after a failure or a signal.

        Raises:
            PacelineError: A file could not be restored.
        """
        folder = self._folder / role.name.lower()
        task = pickling.dumps(partial(worker.run, self._options, folder, role))
        state = JobState(seed=_SEED, hash_seed=self._options.hash_seed)
        rendezvous = StandaloneHandler(workers, state=state)
        failure = None
        with self._restoring_files(worker.journal_folder(folder)), contextlib.closing(rendezvous):
            try:
                Agent(task, rendezvous, self._options.servers, shows_all_output=False).run()
            except PeerError as error:
                failure = str(error)
        return Run([read_records(folder, rank) for rank in range(workers)], failure)

    def close(self) -> None:
        """Remove the folder, unless it has the only copy of a file of the user's."""
        with self._signals:
            if not self._has_only_copies:
                shutil.rmtree(self._folder)

    @contextlib.contextmanager
    def _restoring_files(self, copies: Path) -> Iterator[None]:
        copies.mkdir(parents=True)
        self._has_only_copies = True
        try:
            yield
        finally:
            try:
                FileJournal(copies, self._folder).undo()
            except (OSError, KeyboardInterrupt, SystemExit) as error:
                raise PacelineError(
                    f"Not every file that the script changed has been restored: {error!r}. The copies are in "
                    f"{copies}, each named by the SHA-256 of its path."
                ) from error
            self._has_only_copies = False
            shutil.rmtree(copies)


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """A block in which the signals that would end this process at once unwind its stack first."""

    def leave(number: int, _frame: FrameType | None) -> NoReturn:
        raise SystemExit(128 + number)

    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            if signal.getsignal(number) is signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, leave))
        yield
