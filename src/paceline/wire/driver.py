"""Who turns a loop: a caller that waits, which saves two hand-offs, and otherwise a background thread."""

import math
import numbers
import threading
import time
from typing import Any

from paceline.errors import WaitTimeout
from paceline.wire.loop import Loop
from paceline.work import Progress, Work

_RETURN_SECONDS = 0.001  # A caller that drove this recently is likely to be back.


def check_timeout(timeout: float | None) -> None:
    if timeout is not None:
        if not isinstance(timeout, numbers.Real):
            raise TypeError(f"A timeout is a number of seconds or None, not {type(timeout).__name__}.")
        if not timeout >= 0:
            raise ValueError(f"A timeout cannot be {timeout}.")


class Driver:
    """One waiting caller leads: it takes the turn from the background thread. Other callers sleep."""

    def __init__(self, loop: Loop, name: str) -> None:
        self._loop, self._lead = loop, threading.RLock()
        self._is_running, self._is_in_background, self._led_at = True, False, 0.0
        self._sleepers: set[threading.Event] = set()
        self.progress = Progress(name, self._is_unattended, self._turn)
        self.progress.post()

    def wait(self, work: Work, seconds: float | None) -> bool:
        """Whether `work` ended within that time. Whoever ends it outside a turn must kick the loop."""
        self.progress.refuse_nesting()
        try:
            if self._lead.acquire(blocking=False):
                self._drive(work, time.monotonic() + (math.inf if seconds is None else seconds))
            else:
                self._sleep(work, seconds)
        finally:
            try:
                self._lead.release()  # Unasked and first, so that Ctrl-C finds no gap to leave it held.
            except RuntimeError:
                pass
            finally:
                self.progress.post()
                if self._sleepers:
                    self.progress.hurry()
        return work.done

    def stop(self) -> None:
        """Once all work has ended. Afterwards nobody is inside the loop."""
        self._is_running = False
        self._loop.kick()
        with self._lead:
            self.progress.stop()

    def _drive(self, work: Work, deadline: float) -> None:
        if self._is_in_background:
            self._loop.kick()
        with self.progress.turn:
            while not work.done:
                self._loop.turn(max(deadline - time.monotonic(), 0))
                self._led_at = time.monotonic()
                if self._led_at >= deadline:
                    break

    def _sleep(self, work: Work, seconds: float | None) -> None:
        self._sleepers.add(ended := threading.Event())
        try:
            self.progress.post()
            work._listen(ended.set)
            ended.wait(seconds and min(seconds, threading.TIMEOUT_MAX))
        finally:
            self._sleepers.remove(ended)

    def _is_unattended(self) -> bool:
        self._is_in_background = True  # Set before the lead is looked at, as a leader does the reverse.
        if self._is_running and self._lead.acquire(blocking=False):
            self._lead.release()
            if self._sleepers or time.monotonic() - self._led_at > _RETURN_SECONDS:
                return True
            self.progress.post()
        self._is_in_background = False
        return False

    def _turn(self) -> None:
        self._loop.turn(None)


class DrivenWork(Work):
    """Work whose waiter drives the loop, with or without a timeout."""

    def __init__(self, driver: Driver) -> None:
        super().__init__(driver.progress, [])
        self._driver = driver

    def result(self) -> Any:
        self.wait()

    def _block(self, seconds: float | None) -> None:
        if not self._driver.wait(self, seconds):
            raise WaitTimeout(f"The operation did not complete within {seconds:g} s.")
