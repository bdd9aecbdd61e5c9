"""What a worker of `paceline check` runs: the script, with everything that records it."""

import contextlib
import enum
import functools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from paceline.check import equal_loading, output
from paceline.check.equal_draws import EqualDraws
from paceline.check.journal import FileJournal
from paceline.check.recorder import RunRecorder
from paceline.check.records import write_record
from paceline.cluster import identity
from paceline.launcher import task

_FAST_CLOCK = 10  # Times as fast.

_patches = contextlib.ExitStack()  # Never closed, since the script's exit handlers may still train or print.


class RunRole(enum.Enum):
    """Which of a check's runs this is."""

    FIRST = enum.auto()  # On one worker. The others are compared with it.
    SEVERAL = enum.auto()
    REPEAT = enum.auto()  # On one worker again, with a fast clock, so that every printed timing changes.


@dataclass(frozen=True)
class CheckOptions:
    """What all runs of one check have in common. `paceline check --help` describes it."""

    script: str
    arguments: tuple[str, ...]
    as_module: bool
    steps: int
    servers: int
    hash_seed: int = field(default_factory=identity.hash_seed)


def journal_folder(folder: Path) -> Path:
    """Where, in a run's folder, the copies of the user's files are."""
    return folder / "copies"


def run(options: CheckOptions, folder: Path, role: RunRole) -> None:
    """Run the script as `paceline run` does, and write this rank's records into `folder`."""
    rank = int(os.environ["RANK"])
    write = functools.partial(write_record, folder, rank)
    draws = EqualDraws(write)
    draws.install(_patches)
    equal_loading.install(write)
    RunRecorder(write, draws, options.steps, folder, is_first_run=role is RunRole.FIRST).install()
    output.install(write if rank == 0 else None)
    if role is RunRole.REPEAT:
        _speed_up_clocks()
    FileJournal(journal_folder(folder), exempt=folder.parent).watch()
    task.run_script(options.script, list(options.arguments), options.as_module)


def _speed_up_clocks() -> None:
    """`time.monotonic` stays, since timeouts depend on it."""
    for name in ("time", "perf_counter", "process_time"):
        clock = getattr(time, name)
        start = clock()
        setattr(time, name, functools.partial(_fast_time, clock, start))


def _fast_time(clock: Callable[[], float], start: float) -> float:
    return start + _FAST_CLOCK * (clock() - start)
