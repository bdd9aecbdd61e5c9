"""How long a rank waits for others before it prints a notice, and before it gives up."""

import sys
import time
from collections.abc import Iterable

from paceline.errors import WaitTimeout, name_ranks

NOTICE_SECONDS = 60.0
DEFAULT_TIMEOUT_SECONDS = 30 * 60  # That of PyTorch's process groups.


class Deadline:
    """The clock of one wait for other ranks. It starts when it is made.

    Args:
        rank: The global rank that waits.
        call: What it waits in, as messages show it.
        timeout: In seconds.
    """

    def __init__(self, rank: int, call: str, timeout: float) -> None:
        self._rank = rank
        self._call = call
        self._timeout = timeout
        self._start = time.monotonic()
        self._has_printed = False

    def check(self, missing: Iterable[int] | str) -> None:
        """Raise `WaitTimeout` if the time is up. Before that, print one notice after `NOTICE_SECONDS`.

        Args:
            missing: The global ranks that have not arrived, or a description of them.
        """
        waited = time.monotonic() - self._start
        if waited >= self._timeout:
            raise WaitTimeout(
                f"rank {self._rank} reached its timeout of {self._timeout:g} s in {self._call}, "
                f"waiting for {_describe(missing)}."
            )
        if waited >= NOTICE_SECONDS and not self._has_printed:
            self._has_printed = True
            print_notice(
                f"rank {self._rank} has waited {waited:.0f} s in {self._call} for {_describe(missing)}."
            )


def print_notice(text: str) -> None:
    """Show the user a message on standard error, however logging is configured."""
    print(f"paceline: {text}", file=sys.stderr, flush=True)


def _describe(missing: Iterable[int] | str) -> str:
    return missing if isinstance(missing, str) else name_ranks(missing)
