"""Clean-up at the exit of any process, including a child of `multiprocessing`, which skips `atexit`."""

import atexit
import multiprocessing.util
from collections.abc import Callable


class ExitHook:
    """Calls `callback` once when this process exits, unless it is cancelled. A forked child does not call it.

    Hooks run in the reverse order of their creation, as those of `atexit` do. In a child of
    `multiprocessing`, those of higher `priority` run first, and negative ones run after the child has
    joined its own children.
    """

    def __init__(self, callback: Callable[[], object], priority: int = 0) -> None:
        self._finalizer = multiprocessing.util.Finalize(None, callback, exitpriority=priority)
        atexit.register(self._finalizer)

    def cancel(self) -> None:
        """Never call the callback, and drop the reference to it."""
        self._finalizer.cancel()
        atexit.unregister(self._finalizer)
