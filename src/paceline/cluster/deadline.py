"""How long a rank waits for others before it speaks up, and before it gives up."""

import sys
import time
from collections.abc import Iterable

from paceline.errors import WaitTimeout, name_ranks

NOTICE_SECONDS = 60.0


class Deadline:
    """The clock of one wait, of `rank` in `call`. It starts when it is made."""

    def __init__(self, rank: int, call: str, timeout: float) -> None:
        self._rank, self._call, self._timeout = rank, call, timeout
        self._start = time.monotonic()
        self._noticed = False

    def check(self, missing: Iterable[int] | str) -> None:
        """Name who is missing: once on standard error after a minute, and in an error at the timeout."""
        waited = time.monotonic() - self._start
        if waited >= self._timeout:
            raise WaitTimeout(
                f"rank {self._rank} reached its timeout of {self._timeout:g} s in {self._call}, "
                f"waiting for {_named(missing)}."
            )
        if waited >= NOTICE_SECONDS and not self._noticed:
            self._noticed = True
            print(
                f"paceline: rank {self._rank} has waited {waited:.0f} s in {self._call} "
                f"for {_named(missing)}.",
                file=sys.stderr,
                flush=True,
            )


def _named(missing: Iterable[int] | str) -> str:
    return missing if isinstance(missing, str) else name_ranks(missing)
