"""Threads that a store may need while its process exits."""

import threading


def started(thread: threading.Thread) -> bool:
    """Start it as a daemon. False once Python 3.12 is exiting, which then starts none."""
    thread.daemon = True
    try:
        thread.start()
    except RuntimeError:
        return False
    return True
