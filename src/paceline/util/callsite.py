"""Finds the lines of the user's program that are running, for errors and to recognise a call again."""

import functools
import importlib.util
import inspect
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

_UNKNOWN = "an unknown line"


class SourceLine(NamedTuple):
    """One line of a source file."""

    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        place = f"{self.file}:{self.number}"
        return f"{place} (`{text}`)" if text else place


def caller() -> str:
    """The running line, as an error names it: the innermost one outside Paceline, PyTorch and Python itself.

    If that is in an installed library, the innermost line of the user's own files follows.
    """
    return describe((frame.f_code.co_filename, frame.f_lineno) for frame in program_frames())


def describe(calls: Iterable[tuple[str, int]]) -> str:
    """As `caller`, for the files and line numbers of a stack of calls, the innermost first."""
    lines = (SourceLine(*call) for call in calls)
    innermost = next(lines, None)
    if innermost is None:
        return _UNKNOWN
    if not is_installed(innermost.file):
        return str(innermost)
    own = next((line for line in lines if not is_installed(line.file)), None)
    return f"{innermost}, called from {own}" if own else str(innermost)


def program_frames() -> Iterator[FrameType]:
    """The running frames outside Paceline, PyTorch and the standard library, from the innermost outwards."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not is_runtime(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def local_variables(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's local variables, which leaves no trace in the frame.

    Before Python 3.13, reading them refills the dict that `locals()` returns. So none are read in a function
    that calls `locals()`, which may have kept that dict, as for its hyperparameters.
    """
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    if "locals" in code.co_names:
        return {}
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if sys.gettrace() is None:  # A debugger writes that dict back.
        snapshot.clear()  # It would keep this iteration's tensors alive.
    return variables


@functools.cache
def is_runtime(file: str) -> bool:
    """Whether a source file is Paceline's, PyTorch's or the standard library's."""
    packages = (importlib.util.find_spec(name) for name in ("paceline", "torch"))
    folders = tuple(os.path.dirname(spec.origin) + os.sep for spec in packages if spec and spec.origin)
    is_standard = file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen "))
    return file.startswith(folders) or (is_standard and not is_installed(file))


@functools.cache
def is_installed(file: str) -> bool:
    """Whether a source file is that of an installed package."""
    return not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
