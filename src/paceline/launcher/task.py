"""A worker's task: the user's function or script as a pickle, and the report of how it ended.

Workers import this module before they have taken their cores, so it must not load torch or NumPy.
"""

import os
import pickle
import runpy
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from paceline.errors import PeerError
from paceline.util import pickling
from paceline.util.tracebacks import format_traceback

_OWN_FRAMES = ("paceline.launcher.", "paceline.check.")  # The modules that call a task.

_is_unpickling = False


@dataclass
class TaskReport:
    """How a task ended on one worker.

    Attributes:
        result: What it returned, pickled.
        failure: The traceback, if it raised.
        blamed_rank: If it raised because another rank had ended, that rank.
        ended_at: By `time.monotonic`.
    """

    result: bytes | None = None
    failure: str | None = None
    blamed_rank: int | None = None
    ended_at: float = field(default_factory=time.monotonic)

    @classmethod
    def from_error(cls, error: BaseException) -> "TaskReport":
        """The report of a task that raised. The traceback starts at the user's first frame."""
        blamed_rank = error.rank if isinstance(error, PeerError) else None
        return cls(failure=_describe(error), blamed_rank=blamed_rank)

    def load_result(self) -> Any:
        """What the task returned, or None if it did not return."""
        return pickle.loads(self.result) if self.result else None


def pickle_function(fn: Callable[..., Any], args: tuple) -> bytes:
    """The task that joins the job and calls `fn(*args)`."""
    if not callable(fn):
        raise TypeError(f"launch needs a function to run, but got {type(fn).__name__}.")
    return pickling.dumps(partial(_run_function, fn, args))


def pickle_script(script: str, arguments: Sequence[str], as_module: bool) -> bytes:
    """The task that does what `python SCRIPT ARGUMENTS` or `python -m SCRIPT ARGUMENTS` would."""
    return cloudpickle.dumps(partial(run_script, script, list(arguments), as_module))


def run(task: bytes) -> TaskReport:
    """Unpickle a task and run it. What it raises is left to the caller."""
    global _is_unpickling
    _is_unpickling = True
    try:
        fn = pickle.loads(task)
    finally:
        _is_unpickling = False
    return TaskReport(result=cloudpickle.dumps(fn()))


def is_unpickling() -> bool:
    """Whether this process is a worker that is unpickling its task, which imports the function's module."""
    return _is_unpickling


def _run_function(fn: Callable[..., Any], args: tuple) -> Any:
    from paceline import job

    if getattr(fn, "__module__", None) == "__main__":  # So that plain pickle finds a notebook's classes.
        for name, value in getattr(fn, "__globals__", {}).items():
            if not name.startswith("__"):
                setattr(sys.modules["__main__"], name, value)
    job.init()
    return fn(*args)


def run_script(script: str, arguments: list[str], as_module: bool) -> None:
    """Run a script in the real `__main__`, where exit handlers and pickles find its names afterwards."""
    sys.argv = [script, *arguments]
    if as_module:
        sys.path[0] = os.getcwd()
        runpy._run_module_as_main(script)  # type: ignore[attr-defined]
        return
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    path = Path(script).absolute()
    main_globals = vars(sys.modules["__main__"])
    main_globals["__file__"] = str(path)
    exec(compile(path.read_bytes(), path, "exec"), main_globals)


def _describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"It exited with code {error.code}." if isinstance(error.code, int) else str(error.code)
    return format_traceback(error, lambda module: module == "runpy" or module.startswith(_OWN_FRAMES))
