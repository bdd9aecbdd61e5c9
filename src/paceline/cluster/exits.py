"""Whether a process is exiting cleanly, for the exit handlers that tell its peers."""

import sys


def uncaught() -> BaseException | None:
    """The exception that is being handled, or else the one that is ending this process, if any."""
    if error := sys.exception():
        return error
    if hasattr(sys, "ps1"):  # An interactive session has outlived its last error.
        return None
    return getattr(sys, "last_value", None)


def is_clean(error: BaseException | None) -> bool:
    """Whether a process that ends with `error` has succeeded: there is none, or it is `sys.exit(0)`."""
    return error is None or (isinstance(error, SystemExit) and not error.code)
