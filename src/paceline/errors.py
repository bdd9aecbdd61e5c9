"""Paceline's errors, and the wording that they share."""

from collections.abc import Iterable, Mapping
from itertools import groupby


class PacelineError(RuntimeError):
    """The base of every error of Paceline's own that its public functions raise."""


class MismatchError(PacelineError):
    """Ranks disagree on something that must be the same on all of them."""

    @classmethod
    def between(cls, subject: str, views: Mapping[int, str], advice: str) -> "MismatchError":
        """The error that shows each rank's view of `subject`, with equal views on one line."""
        holders: dict[str, list[int]] = {}
        for rank, view in views.items():
            holders.setdefault(view, []).append(rank)
        labels = {view: f"{name_ranks(ranks)}:" for view, ranks in holders.items()}
        width = max(map(len, labels.values()))
        lines = [f"  {label:{width}} {view}" for view, label in labels.items()]
        return cls("\n".join([f"{subject} differs between ranks.", *lines, advice]))


class PeerError(PacelineError):
    """Another process of the job died, failed or left. `rank` is its rank, where that is known."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class ChannelClosed(PacelineError):
    """A send on a closed channel, or a receive from one that is closed and drained."""


class WaitTimeout(PacelineError, TimeoutError):
    """Other ranks did not arrive in time. Code written for Gloo can still catch it as a `RuntimeError`."""


class Unavailable(Exception):
    """This machine lacks what a benchmark or a network namespace needs: a program, a GPU, a permission."""


class ErrorKinds:
    """The exception classes that one protocol can send to another process, by their names in it.

    The names are part of the protocol, and of any file that stores its messages. They are spelled out, so
    that renaming a class changes neither.

    Args:
        kinds: The classes by name. A subclass must come before its base.
    """

    def __init__(self, kinds: Mapping[str, type[Exception]]) -> None:
        self.kinds = dict(kinds)

    def describe(self, error: BaseException) -> tuple[str | None, str]:
        """The name of the first class that `error` is an instance of, or None; and its message."""
        name = next((name for name, kind in self.kinds.items() if isinstance(error, kind)), None)
        message = error.args[0] if len(error.args) == 1 else error  # `str` of a KeyError adds quotes.
        return name, str(message)

    def rebuild(self, name: str | None, message: str) -> Exception:
        """The exception that `describe` described. An unknown name gives a `PacelineError`."""
        return self.kinds.get(name or "", PacelineError)(message)


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks as a message shows them: "rank 3", or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    consecutive = groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in run] for _, run in consecutive]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {spans}" if len(ordered) == 1 else f"ranks {spans}"
