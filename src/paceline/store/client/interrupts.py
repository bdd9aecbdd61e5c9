"""Keeps Ctrl-C from landing halfway through a change to a store."""

import importlib
import threading
from types import FrameType
from typing import Any

from paceline.wire.loop import Loop

_signal = importlib.import_module("_signal")  # `signal` adds enum conversions that cost more than the calls.


class Shield:
    """Around a call. Ctrl-C is put off while the main thread holds `lock`, but a second one is not.

    It then comes between two tasks of the `loop`, or at the end of the call.
    """

    __slots__ = ("_handler", "_is_due", "_lock", "_loop")

    def __init__(self, lock: Any, loop: Loop | None) -> None:
        self._lock, self._loop, self._is_due = lock, loop, False
        self._handler: Any = None

    def __enter__(self) -> None:
        handler = _signal.getsignal(_signal.SIGINT)
        if callable(handler) and type(handler) is not Shield and _is_main():
            self._handler = handler
            _signal.signal(_signal.SIGINT, self)

    def __exit__(self, *_: object) -> None:
        if self._handler:
            _signal.signal(_signal.SIGINT, self._handler)
            self._deliver()

    def __call__(self, _number: int, frame: FrameType | None) -> None:
        is_second, self._is_due = self._is_due, True
        if is_second or not self._lock._is_owned():
            self._deliver(frame)
        elif self._loop:
            self._loop.soon(self._deliver)

    def _deliver(self, frame: FrameType | None = None) -> None:
        if self._is_due and _is_main():
            handler, self._handler, self._is_due = self._handler, None, False
            _signal.signal(_signal.SIGINT, handler)  # The exception may come before `__exit__` can.
            if self._loop:
                self._loop.kick()  # For the tasks that this turn will not reach.
            handler(_signal.SIGINT, frame)


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()
