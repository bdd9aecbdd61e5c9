"""Turning whatever a malformed file trips over into one clear error."""

import contextlib
from collections.abc import Iterator

from paceline.errors import PacelineError


@contextlib.contextmanager
def reporting_damage(verdict: str, subject: str) -> Iterator[None]:
    """Around code that interprets stored data: raise any of its failures as the data's fault.

    A plain `ValueError` is taken to explain the damage. Errors of the system, and Paceline's own, pass.

    Args:
        verdict: How the message starts, such as "The checkpoint /runs/a is corrupt".
        subject: What to call malformed, where the error explains nothing.

    Raises:
        PacelineError: The block failed.
    """
    try:
        yield
    except (PacelineError, OSError, MemoryError):
        raise
    except Exception as error:
        if type(error) is ValueError:
            cause = str(error).rstrip(".")
        else:
            cause = f"{subject} is malformed ({error!r:.300})"
        raise PacelineError(f"{verdict}: {cause:.400}.") from error
