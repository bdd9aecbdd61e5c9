"""Whether a process is ending well, for the exit handlers that tell its peers."""

import sys


def uncaught() -> BaseException | None:
    """What is ending this process. An interactive session has outlived its last error."""
    return sys.exception() or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))


def is_clean(error: BaseException | None) -> bool:
    return error is None or (isinstance(error, SystemExit) and not error.code)
