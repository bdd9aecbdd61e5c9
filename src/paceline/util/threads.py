"""Background threads that never keep a process from exiting."""

import threading
from collections.abc import Callable


def start_daemon(target: Callable[[], object], name: str) -> threading.Thread:
    """Run `target` on a new daemon thread called `paceline-<name>`.

    Raises:
        RuntimeError: No thread can start. From Python 3.12 on, that includes the interpreter's shutdown.
    """
    thread = threading.Thread(target=target, name=f"paceline-{name}", daemon=True)
    thread.start()
    return thread
