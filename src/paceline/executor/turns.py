"""What this rank holds in the current turn of each open loop over `batches`."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from paceline.errors import PacelineError


@dataclass(eq=False)
class Turn:
    is_filler: bool = False
    samples: int | None = None  # None where the batch does not tell.


_open: list[Turn] = []

# Whether a forward pass has mixed the ranks' samples, so that this rank's gradient may matter to the others
# although its own loss counts for nothing.
entangled = False


@contextlib.contextmanager
def loop() -> Iterator[Turn]:
    turn = Turn()
    _open.append(turn)
    try:
        yield turn
    finally:
        _open.remove(turn)


def begin(turn: Turn, is_filler: bool, samples: int | None) -> None:
    turn.is_filler, turn.samples = is_filler, samples
    _open.remove(turn)
    _open.append(turn)


def current() -> Turn | None:
    """The turn of the loop that advanced last."""
    return _open[-1] if _open else None


def is_filler() -> bool:
    return bool(_open) and _open[-1].is_filler


def check_agreement() -> None:
    """A loss cannot count for one loop's batch and not for another's."""
    if len(_open) > 1 and len({turn.is_filler for turn in _open}) > 1:
        raise PacelineError(
            "This step runs inside two loops over executor.batches, and only one of them has samples left for "
            "this rank. Use drop_last=True, or one loop over batches that hold both."
        )
