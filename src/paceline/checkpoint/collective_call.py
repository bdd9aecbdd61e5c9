"""Keeps the ranks of a save or a load in step: they make the same call, and succeed or fail as one."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from paceline import job
from paceline.checkpoint.objects import is_per_rank, label_of, streamed_in
from paceline.collectives.objects import agree_on_items, gather_json
from paceline.errors import PacelineError, PeerError, WaitTimeout, name_ranks

_KINDS = (KeyError, TypeError, ValueError, WaitTimeout, TimeoutError, PeerError)


class Call:
    """One call of `save` or `load`, which every rank has made with the same path and names."""

    def __init__(self, verb: str, path: str | os.PathLike[str], objects: Mapping[str, Any]) -> None:
        if not os.fspath(path):
            raise ValueError(f"paceline.{verb} needs a path, not an empty string.")
        self.group, self.path, self._verb = job.group(), Path(os.path.realpath(path)), verb
        names = sorted(f"{name} (per rank)" if is_per_rank(each) else name for name, each in objects.items())
        self.streamed = {name: found for name in sorted(objects) if (found := streamed_in(objects[name]))}
        labels = [label_of(name, path) for name, found in self.streamed.items() for path in found]
        call = f"paceline.{verb}({', '.join([repr(str(self.path)), *names])})"
        self.agree({"The call": call, "The list of stores and tables": ", ".join(labels) or "none"})

    def agree(self, views: Mapping[str, str]) -> None:
        advice = f"Every rank must {self._verb} the same names, at one path that they all see."
        agree_on_items(self.group, views, advice)

    @contextlib.contextmanager
    def sparing_collections(self) -> Iterator[None]:
        """Thousands of tensors set off full garbage collections that take longer than the call itself.

        Streaming may make garbage without end, so there the collector stays on.
        """
        with contextlib.ExitStack() as stack:
            if gc.isenabled() and not self.streamed:
                stack.callback(gc.enable)
                gc.disable()
            yield

    def together(self, stage: Callable[[], Any]) -> list[Any]:
        """Every rank's JSON result of `stage`. If it raises anywhere, all ranks raise that kind of error."""
        try:
            result = stage()
        except Exception as error:
            raise self._joint_error(gather_json(self.group, (None, _describe(error)))) from error
        outcomes = gather_json(self.group, (result, None))
        if any(failure for _, failure in outcomes):
            raise self._joint_error(outcomes)
        return [result for result, _ in outcomes]

    def _joint_error(self, outcomes: list[Any]) -> Exception:
        failures = [failure for _, failure in outcomes]
        kind, number, message, file = first = next(filter(None, failures))
        ranks = [rank for rank, failure in enumerate(failures) if failure == first]
        if len(ranks) < len(failures):
            message = f"paceline.{self._verb} failed on {name_ranks(ranks)}: {message}"
        if number is not None:
            return OSError(number, message, file or str(self.path))
        return next((each for each in _KINDS if each.__name__ == kind), PacelineError)(message)


def _describe(error: Exception) -> tuple[str | None, int | None, str, str | None]:
    if isinstance(error, OSError) and error.errno is not None:
        return None, error.errno, str(error.strerror), error.filename and str(error.filename)
    message = str(error.args[0] if len(error.args) == 1 else error)
    kind = next((kind.__name__ for kind in _KINDS if isinstance(error, kind)), None)
    is_plain = kind or isinstance(error, PacelineError)
    return kind, None, message if is_plain else f"{type(error).__name__}: {message}", None
