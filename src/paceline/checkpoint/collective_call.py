"""Keeps the ranks of a save or a load in agreement: they make the same call, and succeed or fail together."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from paceline import job
from paceline.checkpoint.objects import find_streamed, is_per_rank, label_of
from paceline.collectives.objects import agree_on_items, gather_json
from paceline.errors import ErrorKinds, PacelineError, PeerError, WaitTimeout, name_ranks

_ERROR_KINDS = ErrorKinds(
    {
        "KeyError": KeyError,
        "TypeError": TypeError,
        "ValueError": ValueError,
        "WaitTimeout": WaitTimeout,
        "TimeoutError": TimeoutError,
        "PeerError": PeerError,
    }
)


class _StageFailure(NamedTuple):
    """One rank's exception, as the other ranks receive it. Only an `OSError` has an errno and a file."""

    kind: str | None
    errno: int | None
    message: str
    filename: str | None

    @classmethod
    def of(cls, error: Exception) -> Self:
        """Describe `error`."""
        if isinstance(error, OSError) and error.errno is not None:
            filename = error.filename and str(error.filename)
            return cls(kind=None, errno=error.errno, message=str(error.strerror), filename=filename)
        kind, message = _ERROR_KINDS.describe(error)
        if kind is None and not isinstance(error, PacelineError):
            message = f"{type(error).__name__}: {message}"
        return cls(kind=kind, errno=None, message=message, filename=None)


class CheckpointCall:
    """One call of `save` or `load`. Making it checks that all ranks passed the same path and names.

    Attributes:
        group: All the ranks of the job.
        path: The checkpoint's folder, with links resolved.
        streamed: The streamed objects, by the name that was passed and then by their path in that module.
    """

    def __init__(
        self, function: Literal["save", "load"], path: str | os.PathLike[str], objects: Mapping[str, Any]
    ) -> None:
        if not os.fspath(path):
            raise ValueError(f"paceline.{function} needs a path, not an empty string.")
        self.group = job.group()
        self.path = Path(os.path.realpath(path))
        self.streamed = {name: found for name in sorted(objects) if (found := find_streamed(objects[name]))}
        self._function = function

        names = sorted(f"{name} (per rank)" if is_per_rank(each) else name for name, each in objects.items())
        arguments = ", ".join([repr(str(self.path)), *names])
        labels = [label_of(name, inner) for name, found in self.streamed.items() for inner in found]
        self.require_agreement(
            {
                "The call": f"paceline.{function}({arguments})",
                "The list of stores and tables": ", ".join(labels) or "none",
            }
        )

    def require_agreement(self, items: Mapping[str, str]) -> None:
        """Raise a `MismatchError` on every rank unless all give the same text for each subject."""
        advice = f"Every rank must {self._function} the same names, at one path that they all see."
        agree_on_items(self.group, items, advice)

    @contextlib.contextmanager
    def gc_paused(self) -> Iterator[None]:
        """Turn the garbage collector off: thousands of tensors set off collections that outlast the call.

        Streaming may make garbage without end, so with streamed objects the collector stays on.
        """
        with contextlib.ExitStack() as stack:
            if gc.isenabled() and not self.streamed:
                stack.callback(gc.enable)
                gc.disable()
            yield

    def run_collectively(self, stage: Callable[..., Any], *args: Any) -> list[Any]:
        """Run `stage(*args)` on every rank, and return the results by rank, after a round trip through JSON.

        If it raises on any rank, all ranks raise the same kind of error.
        """
        try:
            result = stage(*args)
        except Exception as error:
            outcomes = gather_json(self.group, (None, _StageFailure.of(error)))
            raise self._common_error(outcomes) from error
        outcomes = gather_json(self.group, (result, None))
        if any(failure for _, failure in outcomes):
            raise self._common_error(outcomes)
        return [result for result, _ in outcomes]

    def _common_error(self, outcomes: list[Any]) -> Exception:
        """The error of the first rank that failed. It names the ranks that had it, unless all did."""
        failures = {rank: _StageFailure(*failure) for rank, (_, failure) in enumerate(outcomes) if failure}
        first = failures[min(failures)]
        ranks = [rank for rank, failure in failures.items() if failure == first]
        message = first.message
        if len(ranks) < len(outcomes):
            message = f"paceline.{self._function} failed on {name_ranks(ranks)}: {message}"
        if first.errno is not None:
            return OSError(first.errno, message, first.filename or str(self.path))
        return _ERROR_KINDS.rebuild(first.kind, message)
