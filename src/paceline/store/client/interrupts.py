"""Keeps Ctrl-C from landing halfway through a change to a store."""

import importlib
import threading
from types import FrameType
from typing import Any

from paceline.wire.loop import Loop

_signal = importlib.import_module("_signal")  # `signal` adds enum conversions that cost more than the calls.


class DeferSigint:
    """A context in which Ctrl-C is put off while the main thread holds `lock`, a `threading.RLock`.

    The signal then comes between two tasks of `loop`, or at the end of the context. A second Ctrl-C is not
    put off, so that a stuck updater can be ended. The object is itself the temporary signal handler.
    """

    __slots__ = ("_is_pending", "_lock", "_loop", "_original_handler")

    def __init__(self, lock: Any, loop: Loop | None) -> None:
        self._lock = lock
        self._loop = loop
        self._is_pending = False
        self._original_handler: Any = None

    def __enter__(self) -> None:
        handler = _signal.getsignal(_signal.SIGINT)
        if callable(handler) and type(handler) is not DeferSigint and _is_main_thread():
            self._original_handler = handler
            _signal.signal(_signal.SIGINT, self)

    def __exit__(self, *_: object) -> None:
        if self._original_handler:
            _signal.signal(_signal.SIGINT, self._original_handler)
            self._deliver()

    def __call__(self, _number: int, frame: FrameType | None) -> None:
        is_second = self._is_pending
        self._is_pending = True
        if is_second or not self._lock._is_owned():
            self._deliver(frame)
        elif self._loop:
            self._loop.call_soon(self._deliver)

    def _deliver(self, frame: FrameType | None = None) -> None:
        """Pass a pending signal on to the original handler, which usually raises `KeyboardInterrupt`."""
        if not (self._is_pending and _is_main_thread()):
            return
        handler = self._original_handler
        self._original_handler = None
        self._is_pending = False
        _signal.signal(_signal.SIGINT, handler)  # Now, as the exception may come before `__exit__` can.
        if self._loop:
            self._loop.wake()  # For the tasks that this iteration of the loop will not reach.
        handler(_signal.SIGINT, frame)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
